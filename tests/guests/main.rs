//! Real guests. This program starts emulated hosts and runs itself there, so the tests meet the
//! same KVM, as root, on every machine.

mod api;
mod balloon;
mod boot;
mod commands;
mod confinement;
mod counter;
mod damage;
mod disks;
mod early_saves;
mod flushes;
mod forks;
mod fuse;
mod handlers;
mod host_faults;
mod hotplug;
mod huge_pages;
mod indexes;
mod injector;
mod interruptions;
mod jail;
mod lab;
mod limits;
mod page_policies;
mod released;
mod reports;
mod saved;
mod saved_disks;
mod snapshots;
mod streams;
mod stuck;
mod workloads;

use std::io::Write;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use libtest_mimic::{Arguments, Trial};

const BELLOWS: &str = env!("CARGO_BIN_EXE_bellows-under-test");
/// How the names of the second host's tests start. They take about half of the time.
const APART: &[&str] = &[
    "disks::",
    "flushes::",
    "forks::",
    "host_faults::",
    "huge_pages::",
    "indexes::",
    "interruptions::i13_a_save",
    "early_saves::",
    "page_policies::",
    "limits::i7",
    "limits::a_hibernated",
    "reports::",
    "workloads::",
];

/// Lists a module's tests. One that is left out is dead code, which fails the lint.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[(&str, fn())] = &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*];
    };
}
use tests;

/// Runs these tests, and says whether all have passed. An emulated host keeps one core busy, so where
/// there is a second, about half of the tests get a host of their own.
fn emulate(tests: &[&str]) -> bool {
    let has_two_cores = std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
    let is_apart = |name: &&str| has_two_cores && APART.iter().any(|start| name.starts_with(start));
    let (apart, others): (Vec<_>, Vec<_>) = tests.iter().copied().partition(is_apart);
    let without = |skipped: &[&str]| {
        let mut host = Command::new(BELLOWS);
        host.args(["emulate", "--"]).arg(std::env::current_exe().unwrap()).args(std::env::args_os().skip(1));
        host.args(skipped.iter().flat_map(|name| ["--skip", name])).stdin(Stdio::null());
        host
    };
    if apart.is_empty() || others.is_empty() {
        return without(&[]).status().unwrap().success();
    }
    std::thread::scope(|scope| {
        // Its output is held back, so that the two do not mix.
        let second = scope.spawn(|| without(&others).output().unwrap());
        let (first, second) = (without(&apart).status().unwrap(), second.join().unwrap());
        std::io::stderr().write_all(&second.stderr).and(std::io::stdout().write_all(&second.stdout)).unwrap();
        first.success() && second.status.success()
    })
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    let all = [
        api::TESTS,
        balloon::TESTS,
        boot::TESTS,
        commands::TESTS,
        confinement::TESTS,
        damage::TESTS,
        disks::TESTS,
        early_saves::TESTS,
        flushes::TESTS,
        forks::TESTS,
        fuse::TESTS,
        handlers::TESTS,
        host_faults::TESTS,
        hotplug::TESTS,
        huge_pages::TESTS,
        indexes::TESTS,
        interruptions::TESTS,
        limits::TESTS,
        page_policies::TESTS,
        released::TESTS,
        reports::TESTS,
        saved_disks::TESTS,
        snapshots::TESTS,
        streams::TESTS,
        stuck::TESTS,
        workloads::TESTS,
    ]
    .concat();
    let trial = |(name, test): (&str, fn())| {
        Trial::test(name.trim_start_matches("guests::"), move || {
            let start = Instant::now();
            test();
            // What the two hosts are balanced by.
            print!("{} s, ", start.elapsed().as_secs());
            Ok(())
        })
    };
    // These need the static build, which `.ci/run` makes before it asks for them with `--ignored`.
    let jailed = jail::TESTS.iter().map(|&test| trial(test).with_ignored_flag(true));
    let trials: Vec<_> = all.into_iter().map(trial).chain(jailed).collect();
    let is_inside = std::env::var_os("BELLOWS_EMULATED").is_some();
    let chosen = Vec::from_iter(trials.iter().filter(|trial| !arguments.is_filtered_out(trial)).map(Trial::name));
    if !is_inside && !arguments.list && !chosen.is_empty() {
        if chosen.iter().any(|name| name.starts_with("disks::")) {
            // This fills the cache, which the emulated host cannot.
            lab::debian_disk(BELLOWS.as_ref(), &tempfile::tempdir().unwrap());
        }
        return if emulate(&chosen) { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    // The host has one CPU, and some tests read its figures.
    arguments.test_threads = Some(1);
    libtest_mimic::run(&arguments, trials).exit_code()
}
