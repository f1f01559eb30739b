//! Builds the guest agent, a static program that is carried inside the `bellows` binary.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=agent");
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    // Under `cargo clippy` the wrapper is clippy itself, so the agent is linted with the rest.
    println!("cargo::rerun-if-env-changed=RUSTC_WORKSPACE_WRAPPER");
    let mut compiler =
        env::var_os("RUSTC_WORKSPACE_WRAPPER").filter(|path| !path.is_empty()).into_iter().chain([variable("RUSTC")]);
    let mut rustc = Command::new(compiler.next().expect("there is a compiler"));
    rustc
        .args(compiler)
        .args(["agent/main.rs", "--edition=2024", "--crate-name=agent", "--target"])
        .arg(variable("TARGET"));
    rustc.args(["-Cpanic=abort", "-Copt-level=2", "-Clto", "-Cstrip=symbols", "-Crelocation-model=static"]);
    rustc.args(["-Clink-arg=-nostdlib", "-Clink-arg=-static"]);
    if variable("CARGO_CFG_TARGET_ENV") == "musl" {
        rustc.arg("-Clink-self-contained=no");
    }
    let status = rustc.arg("-o").arg(Path::new(&variable("OUT_DIR")).join("agent")).status().expect("rustc runs");
    assert!(status.success(), "the guest agent does not build");
}
