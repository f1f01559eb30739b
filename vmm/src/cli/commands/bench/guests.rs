//! The rows that need a guest, here or on the emulated host.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use bellows_confine::process;
use bellows_lab::Kind;
use bellows_lab::bench::{Benchmark, Document, Method, Row, Settings};
use bellows_lab::linux::scenarios::Scenarios;
use bellows_lab::vcpus::{Setup, pool_size};

use super::flags::boots_linux;
use super::report::Report;
use crate::Host;
use crate::cli::commands::lab;
use crate::vm::Instruments;

pub(super) struct Guests<'a> {
    pub(super) entries: Vec<&'static Benchmark>,
    pub(super) settings: &'a Settings,
    pub(super) peer: Option<PathBuf>,
}

impl Guests<'_> {
    fn vcpus(&self) -> impl Iterator<Item = usize> {
        self.settings.vcpus.iter().copied()
    }

    pub(super) fn run_here(&self, host: Host, report: &Report) {
        let start_vcpus = |vcpus, setup: Setup| {
            let adjust = Box::new(move |config: &mut guest_mm::Config| setup.apply(config));
            lab::builtin::start(
                vcpus,
                pool_size(vcpus),
                host,
                Instruments { adjust: Some(adjust), observer: None },
                |_| {},
            )
        };
        for &&Benchmark { name, method, .. } in &self.entries {
            let Method::Sweep(sweep) = method else { continue };
            for vcpus in self.vcpus() {
                let work = || sweep.in_a_guest(self.settings, name, Kind::of_guests(), vcpus, &start_vcpus);
                report.measure(&format!("{name} on {vcpus} vCPUs of the built-in guest"), work);
            }
        }
        if self.entries.iter().any(|entry| boots_linux(entry)) {
            let flags = if host == Host::Kvm { vec!["--host", "kvm"] } else { Vec::new() };
            match Scenarios::new(self.settings, flags, self.peer.as_deref()) {
                Ok(scenarios) => self.run_linux(scenarios, report),
                Err(error) => report.add("the Linux guest", Err(error)),
            }
        }
    }

    fn run_linux(&self, mut scenarios: Scenarios<'_>, report: &Report) {
        let has = |wanted: fn(&Benchmark) -> bool| self.entries.iter().any(|entry| wanted(entry));
        let wanted = |mut rows: Vec<Row>| {
            rows.retain(|row| self.entries.iter().any(|entry| entry.name == row.benchmark()));
            rows
        };
        let mut names = Vec::from_iter(self.entries.iter().map(|entry| entry.name));
        if names.contains(&"net") && !rustix::process::geteuid().is_root() {
            names.retain(|&name| name != "net");
            report.add("net", Err(anyhow!("its tap needs root: run as that, or pass --host emulated")));
        }
        for &index in self.settings.indexes() {
            scenarios.index = index;
            if has(|entry| matches!(entry.method, Method::IdleLinux)) {
                report.measure_on(index, "an idle Linux guest", || scenarios.idle().map(wanted));
            }
            if has(|entry| matches!(entry.method, Method::BusyLinux)) {
                report.measure_on(index, "a Linux guest that resizes", || scenarios.busy(&names).map(wanted));
            }
            if has(|entry| matches!(entry.method, Method::RestoredLinux)) {
                report.measure_on(index, "a restored Linux guest", || scenarios.restored().map(wanted));
            }
            if has(|entry| matches!(entry.method, Method::RootedLinux)) {
                report.measure_on(index, "Linux guests on one root", || scenarios.roots(&names));
            }
            if has(|entry| matches!(entry.method, Method::LinuxWithIo)) {
                report.measure_on(index, "a Linux guest's I/O", || scenarios.io(&names).map(wanted));
            }
        }
    }

    /// Only these rows move: native and traced work stays here.
    pub(super) fn run_on_the_emulated_host(&self, reason: &str, report: &Report) {
        process::notice(format_args!(
            "the guests run on the emulated host, since {reason}; their times are an emulator's"
        ));
        let rows = self.fetch().map(|document| {
            // The other process has shown them.
            report.add_errors(document.errors);
            document.rows
        });
        report.add("the emulated host", rows);
    }

    fn fetch(&self) -> Result<Document> {
        let (Settings { repeat, seconds, variants, indexes, .. }, program) = (self.settings, std::env::current_exe()?);
        let mut command = Command::new(&program);
        process::tie(&mut command).args(["emulate", "--"]).arg(&program).args(["bench", "--json", "--guest=builtin"]);
        command.args(self.entries.iter().map(|entry| entry.name));
        command.args([format!("--repeat={repeat}"), format!("--seconds={seconds}"), "--variants=none".into()]);
        command.args(variants.iter().map(|variant| format!("--variants={}", variant.name())));
        command.args(indexes.iter().map(|index| format!("--index={index}")));
        command.args(self.vcpus().map(|count| format!("--vcpus={count}")));
        command.args(self.peer.iter().flat_map(|peer| ["--peer".as_ref(), peer.as_os_str()]));
        let done = command.stderr(Stdio::inherit()).output().context("cannot start it")?;
        serde_json::from_slice(&done.stdout).map_err(|_| anyhow!("it ended with no figures ({})", done.status))
    }
}
