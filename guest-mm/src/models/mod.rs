//! The shipped code under two model checkers. Each model has a second test, in which it must catch a
//! mistake that [`Sabotage`] seeds.
//!
//! loom tries every order of a few steps, up to a number of preemptions, with the values that weak
//! memory allows and a check for data races. shuttle samples the orders of longer runs. Batches, nodes
//! and caches are shrunk for both, by [`scaled`](crate::sync::scaled).

#[cfg(loom)]
mod exhaustive;
#[cfg(shuttle)]
mod linearizable;

use std::process::Command;

use crate::sabotage::Sabotage;

/// Runs the test `model` with a mistake, and checks that it fails with `message`. That is in a process
/// of its own, because a model that has failed may abort as it unwinds.
#[track_caller]
fn assert_caught(model: impl Fn(), mistake: Sabotage, message: &str) {
    let (_, name) = std::any::type_name_of_val(&model).split_once("::").unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", name, "--nocapture"]).env("GUEST_MM_SABOTAGE", format!("{mistake:?}"));
    let output = command.env("RUST_BACKTRACE", "0").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success(), "{name} does not catch {mistake:?}");
    assert!(said.contains(message), "{name} fails on {mistake:?}, but not with {message:?}:\n{said}");
}
