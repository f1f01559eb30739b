//! Real guests. This program starts emulated hosts and runs itself there, so the tests meet the
//! same KVM, as root, on every machine.

mod api;
mod balloon;
mod boot;
mod commands;
mod conditions;
mod confinement;
mod counter;
mod damage;
mod disks;
mod early_saves;
mod exec;
mod flushes;
mod forks;
mod fuse;
mod handlers;
mod hints;
mod host_faults;
mod hosts;
mod hotplug;
mod huge_pages;
mod idle;
mod incremental;
mod indexes;
mod injector;
mod interruptions;
mod jail;
mod lab;
mod layered;
mod limits;
mod migration;
mod mmds;
mod numa;
mod orchestrator;
mod page_policies;
mod passt;
mod pci;
mod pool;
mod released;
mod reports;
mod roots;
mod sandbox;
mod saved;
mod saved_disks;
mod shelf;
mod snapshots;
mod streams;
mod stuck;
mod templates;
mod upgrades;
mod vcpus;
mod vhost;
mod whole_vm;
#[path = "../../migration/tests/moves/wire.rs"]
mod wire;
mod workloads;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

const BELLOWS: &str = env!("CARGO_BIN_EXE_bellows-under-test");
/// Each keeps one core busy, and comes to hold a few GiB.
const MAX_HOSTS: usize = 4;

#[derive(Clone, Copy)]
struct Test {
    path: &'static str,
    needs: &'static [conditions::Need],
    body: fn(),
}

impl Test {
    fn name(&self) -> &'static str {
        self.path.trim_start_matches("guests::")
    }
}

/// Lists a module's tests, each with its [needs](conditions::Need) in brackets. One that is left out is dead code,
/// which fails the lint.
macro_rules! tests {
    ($($test:ident $([$($need:ident $(($($detail:literal),+))?),+])?),* $(,)?) => {
        pub(crate) const TESTS: &[$crate::Test] = &[$($crate::Test {
            path: concat!(module_path!(), "::", stringify!($test)),
            needs: &[$($($crate::conditions::Need::$need $(($($detail),+))?),+)?],
            body: $test,
        }),*];
    };
}
use tests;

fn main() -> ExitCode {
    let all = [
        api::TESTS,
        balloon::TESTS,
        boot::TESTS,
        commands::TESTS,
        confinement::TESTS,
        damage::TESTS,
        disks::TESTS,
        early_saves::TESTS,
        exec::TESTS,
        flushes::TESTS,
        forks::TESTS,
        fuse::TESTS,
        handlers::TESTS,
        hints::TESTS,
        host_faults::TESTS,
        hotplug::TESTS,
        huge_pages::TESTS,
        idle::TESTS,
        incremental::TESTS,
        indexes::TESTS,
        interruptions::TESTS,
        jail::TESTS,
        limits::TESTS,
        migration::TESTS,
        mmds::TESTS,
        numa::TESTS,
        orchestrator::TESTS,
        page_policies::TESTS,
        passt::TESTS,
        pci::TESTS,
        pool::TESTS,
        released::TESTS,
        reports::TESTS,
        roots::TESTS,
        saved_disks::TESTS,
        snapshots::TESTS,
        streams::TESTS,
        stuck::TESTS,
        templates::TESTS,
        upgrades::TESTS,
        vcpus::TESTS,
        vhost::TESTS,
        whole_vm::TESTS,
        workloads::TESTS,
    ]
    .concat();
    if std::env::args_os().nth(1).is_some_and(|word| word == hosts::SERVE) {
        hosts::serve(&all);
        return ExitCode::SUCCESS;
    }
    let mut arguments = Arguments::from_args();
    let shows_output = arguments.nocapture;
    let trial = |name: &'static str| Trial::ignorable_test(name, move || hosts::run(name, shows_output));
    let trials = Vec::from_iter(all.iter().map(Test::name).map(trial));
    let is_chosen = |trial: &Trial| !arguments.list && !arguments.is_filtered_out(trial);
    if trials.iter().any(|trial| is_chosen(trial) && trial.name().starts_with("disks::")) {
        // This fills the cache, which the emulated host cannot.
        lab::debian_disk(BELLOWS.as_ref(), &tempfile::tempdir().unwrap());
    }
    if trials.iter().any(|trial| {
        is_chosen(trial)
            && ["migration::", "upgrades::", "vhost::", "whole_vm::"].iter().any(|it| trial.name().starts_with(it))
    }) {
        bellows_tests::qemu_img();
    }
    if trials.iter().any(|trial| is_chosen(trial) && trial.name().starts_with("passt::")) {
        bellows_tests::passt();
    }
    arguments.test_threads.get_or_insert(std::thread::available_parallelism().unwrap().get().min(MAX_HOSTS));
    let conclusion = libtest_mimic::run(&arguments, trials);
    hosts::end();
    conclusion.exit_code()
}
