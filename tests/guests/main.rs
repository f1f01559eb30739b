//! Real guests. This program starts one emulated host and runs itself there, so the tests meet the
//! same KVM, as root, on every machine.

mod api;
mod balloon;
mod boot;
mod commands;
mod flushes;
mod hotplug;
mod lab;
mod workloads;

use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Trial};

const BELLOWS: &str = env!("CARGO_BIN_EXE_bellows-under-test");

/// Lists a module's tests. One that is left out is dead code, which fails the lint.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[(&str, fn())] = &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*];
    };
}
use tests;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    let all =
        [api::TESTS, balloon::TESTS, boot::TESTS, commands::TESTS, flushes::TESTS, hotplug::TESTS, workloads::TESTS]
            .concat();
    let trial = |(name, test): (&str, fn())| {
        Trial::test(name.trim_start_matches("guests::"), move || {
            test();
            Ok(())
        })
    };
    let trials: Vec<_> = all.into_iter().map(trial).collect();
    let is_inside = std::env::var_os("BELLOWS_EMULATED").is_some();
    if !is_inside && !arguments.list && trials.iter().any(|trial| !arguments.is_filtered_out(trial)) {
        let mut emulate = Command::new(BELLOWS);
        emulate.args(["emulate", "--"]).arg(std::env::current_exe().unwrap()).args(std::env::args_os().skip(1));
        return if emulate.status().unwrap().success() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    // The host has one CPU, and some tests read its figures.
    arguments.test_threads = Some(1);
    libtest_mimic::run(&arguments, trials).exit_code()
}
