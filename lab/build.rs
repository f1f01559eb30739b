//! Builds the built-in guest, a bare-metal ELF kernel that is carried inside the library.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const FLAGS: &str = "guest/main.rs --edition=2024 --crate-name=guest -Cpanic=abort -Copt-level=2 -Clto \
    -Cstrip=symbols -Crelocation-model=static -Clink-arg=-nostdlib -Clink-arg=-static";

fn main() {
    // Under `cargo clippy` the wrapper is clippy itself, so the guest is linted with the rest.
    println!("cargo::rerun-if-env-changed=RUSTC_WORKSPACE_WRAPPER");
    println!("cargo::rerun-if-changed=guest\ncargo::rerun-if-changed=src/program");
    let [wrapper, rustc, target, libc, out] =
        ["RUSTC_WORKSPACE_WRAPPER", "RUSTC", "TARGET", "CARGO_CFG_TARGET_ENV", "OUT_DIR"]
            .map(|name| env::var_os(name).unwrap_or_default());
    let mut command = Command::new(if wrapper.is_empty() { &rustc } else { &wrapper });
    command.args((!wrapper.is_empty()).then_some(&rustc)).args(FLAGS.split_whitespace());
    command.args((libc == "musl").then_some("-Clink-self-contained=no"));
    command.arg("--target").arg(target).arg("-o").arg(PathBuf::from(out).join("guest"));
    assert!(command.status().expect("rustc runs").success(), "the built-in guest does not build");
}
