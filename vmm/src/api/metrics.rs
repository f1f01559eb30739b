//! Firecracker's metrics: one line of JSON for each flush, with what was counted since the last.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::time::{Duration, SystemTime};

use bellows_confine::process;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};

use crate::Vm;
use crate::config::MetricsConfig;

/// Figures by section and name.
type Table = BTreeMap<(String, String), u64>;

/// The routes that are counted: how the path starts, their name, and the methods.
const COUNTED: [(&str, &str, &[&str]); 15] = [
    ("", "instance_info", &["get"]),
    ("version", "vmm_version", &["get"]),
    ("actions", "actions", &["put"]),
    ("boot-source", "boot_source", &["put"]),
    ("drives", "drive", &["put", "patch"]),
    ("pmem", "pmem", &["put", "patch"]),
    ("logger", "logger", &["put"]),
    ("machine-config", "machine_cfg", &["get", "put", "patch"]),
    ("cpu-config", "cpu_cfg", &["put"]),
    ("metrics", "metrics", &["put"]),
    ("network-interfaces", "network", &["put", "patch"]),
    ("mmds", "mmds", &["get", "put", "patch"]),
    ("vsock", "vsock", &["put"]),
    ("serial", "serial", &["put"]),
    ("hotplug", "hotplug_memory", &["get", "put", "patch"]),
];

struct Sink {
    file: File,
    /// The fields that every line has.
    fixed: Map<String, Value>,
    /// What a full FIFO did not take of the last line.
    unsent: Vec<u8>,
    /// The totals as of the last line. So a flush that is missed loses no count.
    reported: Table,
}

impl Sink {
    /// Says whether nothing is left.
    fn catch_up(&mut self) -> bool {
        while let (false, Ok(count @ 1..)) = (self.unsent.is_empty(), self.file.write(&self.unsent)) {
            self.unsent.drain(..count);
        }
        self.unsent.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Metrics {
    /// Held while a line is written, so no read may need it. It is locked before the tables.
    sink: Mutex<Option<Sink>>,
    totals: Mutex<Table>,
    /// Figures that are shown as they are.
    gauges: Mutex<Table>,
}

impl Metrics {
    pub(super) fn direct(&self, file: File, config: &MetricsConfig, id: &str) {
        let fields = [
            ("id", config.emit_id.then(|| json!(id))),
            ("properties", config.properties.as_ref().map(|all| json!(all))),
        ];
        let fixed = fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
        *self.sink.lock() = Some(Sink { file, fixed, unsent: Vec::new(), reported: Table::new() });
        // Every figure is in every line, from the first on.
        for (path, _, methods) in COUNTED {
            methods.iter().for_each(|method| self.count_calls(method, path, 0, 0));
        }
        self.add("deprecated_api", "deprecated_http_api_calls", 0);
        self.add("logger", "missed_metrics_count", 0);
    }

    pub(super) fn add(&self, section: &str, name: &str, amount: u64) {
        *self.totals.lock().entry((section.into(), name.into())).or_default() += amount;
    }

    pub(super) fn set(&self, section: &str, name: &str, time: Duration) {
        self.gauges.lock().insert((section.into(), name.into()), time.as_micros() as u64);
    }

    /// `method` is in lower case, and `path` is the first word of one.
    pub(super) fn count_calls(&self, method: &str, path: &str, calls: u64, failed: u64) {
        let Some((_, name, _)) = COUNTED.iter().find(|(start, _, methods)| *start == path && methods.contains(&method))
        else {
            return;
        };
        let section = format!("{method}_api_requests");
        self.add(&section, &format!("{name}_count"), calls);
        if method != "get" {
            self.add(&section, &format!("{name}_fails"), failed);
        }
    }

    /// Does nothing until there is somewhere to write.
    pub(super) fn flush(&self, vm: &Vm) {
        let Some(sink) = &mut *self.sink.lock() else { return };
        if !sink.catch_up() {
            return self.add("logger", "missed_metrics_count", 1);
        }
        let mut totals = self.totals.lock().clone();
        totals.insert(("logger".into(), "missed_log_count".into()), process::missed_log_lines());
        for (section, counts) in vm.counts() {
            totals.extend(counts.into_iter().map(|(name, total)| ((section.clone(), name.into()), total)));
        }
        let mut line = Value::Object(sink.fixed.clone());
        line["utc_timestamp_ms"] = json!(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis());
        // A device that has taken the id of an earlier one starts at zero.
        let change = |key, total: u64| total.checked_sub(sink.reported.get(key).copied().unwrap_or(0)).unwrap_or(total);
        let changes = totals.iter().map(|(key, &total)| (key, change(key, total)));
        for ((section, name), figure) in changes.chain(self.gauges.lock().iter().map(|(key, &figure)| (key, figure))) {
            line[section][name] = figure.into();
        }
        (sink.unsent, sink.reported) = (format!("{line}\n").into_bytes(), totals);
        sink.catch_up();
    }
}
