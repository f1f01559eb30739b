//! `GET /memory/metrics`: the memory figures in Prometheus' text format.

use std::fmt::Write;

use super::content::Answer;
use crate::vm::{ArenaReport, MemoryMap};
use crate::{ByteSize, MemoryReport};

pub(crate) const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) struct Exposition(String);

impl Answer for Exposition {
    const MEDIA_TYPE: Option<&str> = Some(PROMETHEUS);

    fn into_text(self) -> String {
        self.0
    }
}

pub(crate) struct Page {
    pub(crate) text: String,
    prefix: &'static str,
}

impl Page {
    pub(crate) fn new(prefix: &'static str) -> Self {
        Self { text: String::new(), prefix }
    }

    /// Each sample has its labels. A name that ends in `_total` is a counter's.
    pub(crate) fn family<'s, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = ([(&'s str, &'s str); N], u64)>,
    ) {
        let (name, kind) =
            (format!("{}_{name}", self.prefix), if name.ends_with("_total") { "counter" } else { "gauge" });
        let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (labels, value) in samples {
            let labels = labels.map(|(key, value)| format!("{key}=\"{}\"", escape(value)));
            let labels = if N == 0 { String::new() } else { format!("{{{}}}", labels.join(",")) };
            let _ = writeln!(self.text, "{name}{labels} {value}");
        }
    }
}

pub(super) fn render(vm: &str, now: &MemoryReport, map: &MemoryMap, arenas: &[ArenaReport]) -> Exposition {
    let figures = [
        ("guest_bytes", "Plugged memory without the balloon.", now.guest_bytes),
        ("target_bytes", "What that will be when the guest has done what it was asked.", now.target_bytes),
        ("plugged_bytes", "Boot memory and what is plugged.", now.plugged_bytes),
        ("ballooned_bytes", "The balloon, as the guest states it.", now.ballooned_bytes),
        ("reporting_bytes", "The free page report that its statistics may count as used.", now.reporting_bytes),
        ("resident_bytes", "Guest memory that the host backs.", now.resident_bytes),
        ("shared_bytes", "The part of that which other guests may have too.", now.shared_bytes),
        ("private_bytes", "What a limit counts.", now.private_bytes),
        ("stall_us_total", "How long faults have waited for cold pages and for room.", now.stall_us),
        ("pending_bytes", "Given back, and not yet freed.", now.pending_bytes),
        ("stocked_bytes", "Zeroed huge frames that the pagers keep ready.", now.stocked_bytes),
        ("cold_bytes", "Guest memory in the cold store.", now.cold_bytes),
        ("stored_bytes", "What that takes there, compressed.", now.stored_bytes),
        ("staged_bytes", "The part of the cold store that is in memory.", now.staged_bytes),
        ("store_file_bytes", "The length of the cold store's file.", now.store_file_bytes),
        ("stalled", "1 while the cold store has the VM paused.", now.stalled.into()),
        ("auto_size", "1 while the VM sizes itself.", now.auto_size.into()),
        ("freed_bytes_total", "Memory that discards have returned to the host.", now.freed_bytes),
        ("evicted_bytes_total", "Memory that has gone to the cold store.", now.evicted_bytes),
        ("refaulted_bytes_total", "Memory that has come back from it.", now.refaulted_bytes),
        ("faults_total", "Faults that reached a pager.", now.faults),
        ("refaults_total", "Faults on cold pages.", now.refaults),
        ("starved_faults_total", "Faults that waited for room under the limit.", now.starved_faults),
        ("refused_faults_total", "Faults on unplugged or protected memory.", now.refused_faults),
        ("huge_frames_total", "Huge frames moved in.", now.huge_frames),
        ("shootdowns_asked_total", "Runs of backed pages given back.", now.shootdowns_asked),
        ("shootdowns_cancelled_total", "Runs taken back before their discard.", now.shootdowns_cancelled),
        ("shootdowns_issued_total", "Teardowns that may have cost a shootdown.", now.shootdowns_issued),
        ("span_refaults_total", "Live EPT entries dropped to save shootdowns.", now.span_refaults),
    ];
    let optional = [
        ("limit_bytes", "The bound on private memory.", now.limit_mib.map(|mib| ByteSize::from_mib(mib).bytes())),
        (
            "kvm_shootdowns_total",
            "KVM's requests for a remote TLB flush.",
            now.kvm.map(|kvm| kvm.remote_tlb_flush_requests),
        ),
        ("kvm_ept_faults_total", "EPT faults that KVM has fixed.", now.kvm.map(|kvm| kvm.ept_faults)),
    ];
    let (mut page, present) = (
        Page::new("bellows_memory"),
        optional.into_iter().filter_map(|(name, help, value)| Some((name, help, value?))),
    );
    figures.into_iter().chain(present).for_each(|(name, help, value)| page.family(name, help, [([("vm", vm)], value)]));
    let states = MemoryMap::STATES.into_iter().map(|state| [("vm", vm), ("state", state)]).zip(map.totals());
    page.family("map_bytes", "Guest-physical memory in each state.", states);
    let mut by_arena = |name, help, figure: fn(&ArenaReport) -> u64| {
        page.family(name, help, arenas.iter().map(|arena| ([("vm", vm), ("arena", &*arena.name)], figure(arena))))
    };
    by_arena("arena_faults_total", "Faults, by the pager's arena.", |arena| arena.faults);
    by_arena("arena_shootdowns_asked_total", "Runs given back, by arena.", |arena| arena.shootdowns_asked);
    by_arena("arena_shootdowns_issued_total", "Teardowns, by arena.", |arena| arena.shootdowns_issued);
    Exposition(page.text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_count_of_the_report_is_there_under_its_own_name() {
        let mut report = serde_json::json!(MemoryReport::default());
        let counts = report.as_object_mut().unwrap().iter_mut().filter(|(_, value)| value.is_u64());
        let counts = Vec::from_iter(counts.zip(100..).map(|((name, value), count)| {
            *value = count.into();
            (name.clone(), count)
        }));
        let arena = ArenaReport { name: "disk \"a\\".into(), faults: 7, shootdowns_asked: 0, shootdowns_issued: 0 };
        let text = render("vm1", &serde_json::from_value(report).unwrap(), &MemoryMap::default(), &[arena]).0;
        assert!(counts.len() > 20);
        for (name, count) in counts {
            let is_there = |end| text.contains(&format!("\nbellows_memory_{name}{end}{{vm=\"vm1\"}} {count}\n"));
            assert!(is_there("") || is_there("_total"), "{name}");
        }
        assert!(text.contains("# TYPE bellows_memory_faults_total counter\n") && !text.contains("limit_bytes"));
        assert!(text.contains(r#"bellows_memory_arena_faults_total{vm="vm1",arena="disk \"a\\"} 7"#));
    }
}
