//! The configuration as JSON.

use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{BalloonConfig, BootSource, ConfigError, HotplugConfig, MachineConfig, MemoryConfig, VmConfig};

/// Far more than any configuration, and little enough to read whatever file was named by mistake.
const LONGEST: u64 = 1 << 20;
/// Firecracker's other keys, which must be empty, and whether each is a list.
const ABSENT: [(&str, bool); 9] = [
    ("drives", true),
    ("network-interfaces", true),
    ("pmem", true),
    ("cpu-config", false),
    ("entropy", false),
    ("logger", false),
    ("metrics", false),
    ("mmds-config", false),
    ("vsock", false),
];

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", expecting = "an object")]
struct Sections {
    boot_source: BootSource,
    machine_config: Option<MachineConfig>,
    balloon: Option<BalloonConfig>,
    memory_hotplug: Option<HotplugConfig>,
    memory: Option<MemoryConfig>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// Parses a whole JSON object. An error names the field, the line and the column.
pub(crate) fn from_json<T: DeserializeOwned>(text: &[u8]) -> Result<T, ConfigError> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    if text.iter().take(4).any(|&byte| byte == 0) || str::from_utf8(text).is_err() {
        return Err(ConfigError::Syntax("the text is not UTF-8: save it in that encoding".into()));
    }
    // serde would take a list for a struct's fields in order.
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(ConfigError::Syntax("expected a JSON object, which starts with `{`".into()));
    }
    let mut parser = serde_json::Deserializer::from_slice(text);
    let invalid = |error: &serde_json::Error| format!("invalid JSON ({error}): correct it there");
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| {
        ConfigError::Syntax(if error.inner().is_data() { error.to_string() } else { invalid(error.inner()) })
    })?;
    parser.end().map_err(|error| ConfigError::Syntax(invalid(&error)))?;
    Ok(value)
}

impl VmConfig {
    /// Reads and checks a config file. An unknown top-level key is logged as a warning.
    pub fn from_file(path: &Path) -> Result<Self, ConfigError> {
        let mut text = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(LONGEST).read_to_end(&mut text));
        read.map_err(|cause| ConfigError::File { role: "config file", path: path.into(), cause })?;
        Self::parse(&text).map_err(|error| match error {
            ConfigError::Syntax(flaw) => ConfigError::Syntax(format!("in {path:?}: {flaw}")),
            other => other,
        })
    }

    fn parse(text: &[u8]) -> Result<Self, ConfigError> {
        let sections: Sections = from_json(text)?;
        for (key, value) in &sections.others {
            match ABSENT.iter().find(|(name, _)| name == key) {
                Some(_) if value.is_null() || value.as_array().is_some_and(Vec::is_empty) => {}
                Some((name, _)) => return Err(ConfigError::Unsupported(name)),
                None => tracing::warn!(
                    "ignored the config key {key:?}: Bellows knows boot-source, machine-config, balloon, \
                     memory-hotplug and memory"
                ),
            }
        }
        let config = Self {
            boot_source: sections.boot_source,
            machine: sections.machine_config.unwrap_or_default(),
            balloon: sections.balloon,
            hotplug: sections.memory_hotplug,
            memory: sections.memory.unwrap_or_default(),
        };
        config.check().map(|()| config)
    }

    /// The object that a config file would hold. A path that is not UTF-8 is shown approximately.
    pub fn to_json(&self) -> Value {
        let BootSource { kernel_image_path, initrd_path, boot_args } = &self.boot_source;
        let mut object = json!({
            "boot-source": {
                "kernel_image_path": kernel_image_path.to_string_lossy(),
                "initrd_path": initrd_path.as_ref().map(|path| path.to_string_lossy()),
                "boot_args": boot_args,
            },
            "machine-config": self.machine,
            "balloon": self.balloon,
            "memory-hotplug": self.hotplug,
            "memory": self.memory,
        });
        for (key, is_list) in ABSENT {
            object[key] = if is_list { json!([]) } else { Value::Null };
        }
        object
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
        let config = parse(r#""memory-hotplug": {"total_size_mib": 256}, "memory": {"hotplug_devices": 2}"#).unwrap();
        assert_eq!(config.hotplug, Some(HotplugConfig::new(256)));
        assert_eq!(VmConfig::parse(config.to_json().to_string().as_bytes()).unwrap(), config);
    }

    #[test]
    fn a_mistake_is_named() {
        let cases = [
            (r#""drives": [],"#, "trailing comma at line 2"),
            (r#""drives": [{}]"#, "does not support drives"),
            (r#""memory": {"pagin": "auto"}"#, "unknown field `pagin`, expected one of `index`, `paging`"),
            (r#""memory": {"pager_threads": 0}"#, "memory.pager_threads: invalid value"),
            (r#""machine-config": {"vcpu_count": 257, "mem_size_mib": 128}"#, "choose 1 to 256"),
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
