//! The configuration as JSON.

use std::io::Read;
use std::path::Path;

use bellows_devices::mmds::Store;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::json::{line_of_key, nearest};
use super::*;

/// Far more than any configuration, and little enough to read whatever file was named by mistake.
const LONGEST: u64 = 1 << 20;
/// Those of [`Sections`].
const KEYS: [&str; 19] = [
    "boot-source",
    "machine-config",
    "cpu-config",
    "vcpu-hotplug",
    "numa",
    "drives",
    "pmem",
    "network-interfaces",
    "mmds-config",
    "vsock",
    "agent",
    "pci",
    "entropy",
    "serial",
    "balloon",
    "memory-hotplug",
    "memory",
    "logger",
    "metrics",
];

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", expecting = "an object")]
#[schemars(rename = "Config", description = "What a config file would hold.", extend("required" = KEYS))]
pub(crate) struct Sections {
    boot_source: Option<BootSource>,
    machine_config: Option<MachineConfig>,
    /// In a file, it may also be the path of a file that holds it.
    #[schemars(with = "Option<CpuConfig>")]
    cpu_config: Option<Value>,
    vcpu_hotplug: Option<VcpuHotplugConfig>,
    numa: Option<NumaConfig>,
    balloon: Option<BalloonConfig>,
    memory_hotplug: Option<HotplugConfig>,
    memory: Option<MemorySection>,
    drives: Option<Vec<DriveConfig>>,
    pmem: Option<Vec<PmemConfig>>,
    network_interfaces: Option<Vec<NetworkConfig>>,
    mmds_config: Option<MmdsConfig>,
    vsock: Option<VsockConfig>,
    agent: Option<bool>,
    pci: Option<bool>,
    entropy: Option<EntropyConfig>,
    serial: Option<SerialConfig>,
    logger: Option<LoggerConfig>,
    metrics: Option<MetricsConfig>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// A second reading of the same text, so that a mistake in the template gets its line.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
struct InlineTemplate {
    cpu_config: Option<CpuConfig>,
}

pub(super) fn lossy<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&path.to_string_lossy())
}

pub(super) fn lossy_if_any<S: Serializer>(path: &Option<PathBuf>, to: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(to)
}

pub(super) fn null_if_empty<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    Some(path.to_string_lossy()).filter(|path| !path.is_empty()).serialize(to)
}

/// Clients write `null` for a field that they leave unset.
pub(super) fn or_default<'de, T: Default + Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// A key that Bellows does not know, with its line and what may have been meant.
fn unknown(text: &[u8], key: &str) -> String {
    let place = line_of_key(text, key).map(|line| format!(" at line {line}")).unwrap_or_default();
    match nearest(key, KEYS) {
        Some(meant) => format!("{key:?}{place}: did you mean `{meant}`?"),
        None => format!("{key:?}{place}: Bellows knows {}", KEYS.join(", ")),
    }
}

fn read<T>(
    role: &'static str,
    path: &Path,
    longest: u64,
    parse: fn(&[u8]) -> Result<T, ConfigError>,
) -> Result<T, ConfigError> {
    let mut text = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(longest.saturating_add(1)).read_to_end(&mut text));
    read.map_err(|cause| ConfigError::File { role, path: path.into(), cause })?;
    if text.len() as u64 > longest {
        let flaw = format!("{path:?} is longer than a {role} may be, {longest} bytes: is it the right file?");
        return Err(ConfigError::Syntax(flaw));
    }
    parse(&text).map_err(|error| match error {
        ConfigError::Syntax(flaw) => ConfigError::Syntax(format!("in {path:?}: {flaw}")),
        other => other,
    })
}

/// Reads what a metadata service starts with, into a `store` that has this `limit`.
pub(crate) fn metadata_from_file(path: &Path, limit: usize, store: &Store) -> Result<(), ConfigError> {
    // Indentation does not count towards the limit.
    let document = read("metadata file", path, LONGEST.max((limit as u64).saturating_mul(8)), any_json)?;
    store.put(document).map_err(|error| ConfigError::Value(format!("in {path:?}: {error}")))
}

impl VmConfig {
    /// Reads and checks a config file. An unknown top-level key is logged as a warning.
    pub fn from_file(path: &Path) -> Result<Self, ConfigError> {
        Self::from_file_for(path, false)
    }

    /// The same for a VM that may have `pci` whatever the file says.
    pub(crate) fn from_file_for(path: &Path, pci: bool) -> Result<Self, ConfigError> {
        let parse = |text: &[u8]| Self::parse_with(text, |path| read("CPU template", path, LONGEST, from_json));
        let mut config = read("config file", path, LONGEST, parse)?;
        config.pci |= pci;
        config.check().map(|()| config)
    }

    /// It opens no file that the text names.
    pub(crate) fn parse(text: &[u8]) -> Result<Self, ConfigError> {
        Self::parse_with(text, |_| Err(ConfigError::Syntax("only a config file may give cpu-config as a path".into())))
            .and_then(|config| config.check().map(|()| config))
    }

    fn parse_with(
        text: &[u8],
        open_template: fn(&Path) -> Result<CpuConfig, ConfigError>,
    ) -> Result<Self, ConfigError> {
        let sections: Sections = from_json(text)?;
        let boot_source = sections.boot_source.ok_or_else(|| {
            let misspelt = sections.others.keys().find(|key| nearest(key, KEYS) == Some("boot-source"));
            ConfigError::Syntax(match misspelt {
                Some(key) => format!("missing field `boot-source`, and unknown key {}", unknown(text, key)),
                None => "missing field `boot-source`: add it, with a kernel_image_path".into(),
            })
        })?;
        // Firecracker ignores them, so files that work there may have some.
        sections.others.keys().for_each(|key| tracing::warn!("ignored the config key {}", unknown(text, key)));
        let cpu = match sections.cpu_config {
            None => None,
            Some(Value::String(path)) => Some(open_template(path.as_ref())?),
            Some(_) => from_json::<InlineTemplate>(text)?.cpu_config,
        };
        let (memory, cold_path) = sections.memory.unwrap_or_default().split();
        Ok(Self {
            boot_source,
            machine: sections.machine_config.unwrap_or_default(),
            cpu,
            vcpu_hotplug: sections.vcpu_hotplug,
            numa: sections.numa,
            balloon: sections.balloon,
            hotplug: sections.memory_hotplug,
            memory,
            cold_path,
            drives: sections.drives.unwrap_or_default(),
            network_interfaces: sections.network_interfaces.unwrap_or_default(),
            pmem: sections.pmem.unwrap_or_default(),
            mmds: sections.mmds_config,
            vsock: sections.vsock,
            agent: sections.agent.unwrap_or_default(),
            pci: sections.pci.unwrap_or_default(),
            entropy: sections.entropy,
            serial: sections.serial,
            logger: sections.logger,
            metrics: sections.metrics,
        })
    }

    /// The object that a config file would hold. A path that is not UTF-8 is shown approximately.
    pub fn to_json(&self) -> Value {
        let mut memory = json!(self.memory);
        self.cold_path.iter().for_each(|path| memory["cold_path"] = path.to_string_lossy().into());
        json!({
            "boot-source": self.boot_source,
            "machine-config": self.machine,
            "drives": self.drives,
            "network-interfaces": self.network_interfaces,
            "vsock": self.vsock,
            "entropy": self.entropy,
            "serial": self.serial,
            "balloon": self.balloon,
            "memory-hotplug": self.hotplug,
            "memory": memory,
            "logger": self.logger,
            "metrics": self.metrics,
            "pmem": self.pmem,
            "agent": self.agent,
            "pci": self.pci,
            "cpu-config": self.cpu,
            "vcpu-hotplug": self.vcpu_hotplug,
            "numa": self.numa,
            "mmds-config": self.mmds,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(rest: &str) -> Result<VmConfig, ConfigError> {
        VmConfig::parse(format!("\u{feff}{{\"boot-source\": {{\"kernel_image_path\": \"k\"}},\r\n{rest}}}").as_bytes())
    }

    #[test]
    fn what_is_shown_can_be_read_again() {
        let config = parse(
            r#""memory-hotplug": {"total_size_mib": 256}, "memory": {"hotplug_devices": 2, "limit_mib": 64,
                "cold_path": "c", "auto_size": true},
            "drives": [{"drive_id": "a", "is_root_device": true, "path_on_host": "p", "io_engine": null}],
            "network-interfaces": [{"iface_id": "a", "host_dev_name": "t", "guest_mac": "06:00:AC:10:00:02",
                "tx_rate_limiter": {"ops": {"size": 1, "refill_time": 2, "one_time_burst": 3}}}],
            "vsock": {"guest_cid": 3, "uds_path": "v"}, "entropy": {}, "agent": true, "pci": true,
            "vcpu-hotplug": {"max_vcpu_count": 4},
            "cpu-config": {"kvm_capabilities": ["7", "!56"], "msr_modifiers": [{"addr": "0x10a", "bitmap": "0b1_0x"}],
                "cpuid_modifiers": [{"leaf": "0b1", "subleaf": "0x0", "flags": 0,
                    "modifiers": [{"register": "ecx", "bitmap": "0bx0", "comment": "why"}]}]},
            "mmds-config": {"network_interfaces": ["a"], "version": "V2", "ipv4_address": "169.254.170.2"},
            "pmem": [{"id": "a", "path_on_host": "p", "read_only": true}], "serial": {"serial_out_path": "s"},
            "logger": {"level": "WARN"}, "metrics": {"metrics_path": "m", "properties": {"a": "b"}}"#,
        )
        .unwrap();
        assert_eq!(config.network_interfaces[0].guest_mac, Some(MacAddress([6, 0, 0xac, 0x10, 0, 2])));
        assert_eq!(config.hotplug, Some(HotplugConfig::new(256)));
        assert_eq!(VmConfig::parse(config.to_json().to_string().as_bytes()).unwrap(), config);
    }

    #[test]
    fn a_misspelt_section_gets_its_line_and_its_likely_name() {
        let shown = VmConfig::default().to_json();
        assert!(shown.as_object().unwrap().keys().all(|key| KEYS.contains(&key.as_str())));
        let text = br#"{"drives": [],
            "boot_source": {"kernel_image_path": "k"},
            "baloon": {}, "colour": 1}"#;
        let error = VmConfig::parse(text).unwrap_err().to_string();
        assert!(error.ends_with("\"boot_source\" at line 2: did you mean `boot-source`?"), "{error}");
        assert_eq!(unknown(text, "baloon"), "\"baloon\" at line 3: did you mean `balloon`?");
        assert!(unknown(text, "colour").contains("line 3: Bellows knows boot-source, "));
    }

    #[test]
    fn a_mistake_is_named() {
        let cases = [
            (r#""drives": [],"#, "trailing comma at line 2"),
            (r#""drives": [{}]"#, "drives[0]: missing field `drive_id`"),
            (r#""drives": [{"drive_id": "a", "is_root_device": true}]"#, "no path_on_host"),
            (
                r#""drives": [{"drive_id": "a", "is_root_device": true, "socket": "s", "path_on_host": "p"}]"#,
                "leave path_on_host",
            ),
            (
                r#""drives": [{"drive_id": "a", "is_root_device": true, "socket": "s"}], "memory": {"limit_mib": 64}"#,
                "no limit",
            ),
            (
                r#""drives": [{"drive_id": "a", "is_root_device": true, "socket": "s"}], "memory": {"paging": "managed"}"#,
                "kernel paging",
            ),
            (
                r#""drives": [{"drive_id": "a", "is_root_device": true, "socket": "s"}],
                "balloon": {"amount_mib": 0, "deflate_on_oom": true, "free_page_hinting": true}"#,
                "free_page_hinting",
            ),
            (r#""network-interfaces": [{"iface_id": "a", "host_dev_name": "t", "guest_mac": "1:2"}]"#, "six pairs"),
            (r#""network-interfaces": [{"iface_id": "a", "host_dev_name": "t", "mtu": 67}]"#, "68 to 65535"),
            (r#""network-interfaces": [{"iface_id": "a", "host_dev_name": "sixteen_letters_"}]"#, "1 to 15 bytes"),
            (r#""vsock": {"guest_cid": 2, "uds_path": "v"}"#, "guest_cid cannot be 2"),
            (r#""entropy": {"rate_limiter": {"ops": {"size": 1}}}"#, "ops: missing field `refill_time`"),
            (r#""logger": {"level": "loud"}"#, "Off, Error, Warning"),
            (r#""mmds-config": {"network_interfaces": []}"#, "at least one"),
            (r#""mmds-config": {"network_interfaces": ["a"]}"#, "no network interface \"a\""),
            (r#""mmds-config": {"network_interfaces": ["a"], "version": "v2"}"#, "did you mean `V2`?"),
            (r#""mmds-config": {"network_interfaces": ["a"], "ipv4_address": "10.0.0.1"}"#, "169.254.1.0 to"),
            (r#""mmds-config": {"network_interfaces": ["a"], "ipv4_address": "169.254.255.1"}"#, "169.254.1.0 to"),
            (r#""pmem": [{"id": "a", "path_on_host": ""}]"#, "no path_on_host"),
            (
                r#""pmem": [{"id": "a", "path_on_host": "p", "root_device": true}],
                "drives": [{"drive_id": "a", "is_root_device": true, "path_on_host": "d"}]"#,
                "a second root device",
            ),
            (
                r#""network-interfaces": [{"iface_id": "a", "host_dev_name": "t", "publish": [{"host_port": 1, "guest_port": 1}]}]"#,
                "only passt",
            ),
            (r#""cpu-config": "template.json""#, "only a config file"),
            (r#""cpu-config": {"msr_modifiers": [{"addr": "10", "bitmap": "0"}]}"#, "after 0x or 0b at line 2"),
            (r#""cpu-config": {"msr_modifiers": [{"addr": "0x10", "bitmap": "2"}]}"#, "is no bitmap"),
            (r#""cpu-config": {"cpuid_modifier": []}"#, "did you mean `cpuid_modifiers`?"),
            (r#""machine-config": {"vcpu_count": 1, "mem_size_mib": 128, "cpu_template": "V1N1"}"#, "choose C3, T2,"),
            (r#""memory": {"pagin": "auto"}"#, "unknown field `pagin`, expected one of `index`, `paging`"),
            (r#""memory": {"limit_mib": 1}"#, "cannot be 1 MiB: choose 2 to"),
            (r#""memory": {"limit_mib": 64, "paging": "kernel"}"#, "needs managed paging"),
            (r#""memory": {"cold_path": ""}"#, "cold_path is empty"),
            (r#""memory": {"pager_threads": 0}"#, "memory.pager_threads: invalid value"),
            (r#""machine-config": {"vcpu_count": 1025, "mem_size_mib": 128}"#, "choose 1 to 1024"),
            (r#""vcpu-hotplug": {"max_vcpu_count": 0}"#, "choose 1 to 1024"),
            (
                r#""machine-config": {"vcpu_count": 3, "mem_size_mib": 128}, "vcpu-hotplug": {"max_vcpu_count": 2}"#,
                "room for 2 vCPUs",
            ),
            (r#""machine-config": {"vcpu_count": 3, "mem_size_mib": 128, "smt": true}"#, "an even number"),
            (r#""machine-config": {"vcpu_count": 1, "mem_size_mib": 0}"#, "cannot be 0 MiB"),
            (r#""balloon": {"amount_mib": 129, "deflate_on_oom": true}"#, "larger than the guest's memory"),
            (r#""memory-hotplug": {"total_size_mib": 200}"#, "multiple of the slot size"),
            (r#""memory-hotplug": {"total_size_mib": 128, "block_size_mib": 0}"#, "power of two"),
            (r#""memory-hotplug": {"total_size_mib": 128, "slot_size_mib": 0}"#, "at least 128"),
            (r#""memory-hotplug": {"total_size_mib": 128}, "memory": {"hotplug_devices": 2}"#, "fewer devices"),
        ];
        for (rest, cause) in cases {
            let error = parse(rest).unwrap_err().to_string();
            assert!(error.contains(cause), "{error:?} does not say {cause:?}");
        }
    }
}
