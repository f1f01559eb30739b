//! Builds this package's program for the feature `embedded`.
//!
//! That takes a Cargo run of its own, because the program needs rustix without the standard library.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const PROFILE: [&str; 5] = ["panic='abort'", "opt-level=2", "lto=true", "strip=true", "debug=false"];

fn main() {
    // Under `cargo clippy` the wrapper is clippy itself, so the program is linted with the rest.
    println!("cargo::rerun-if-changed=src\ncargo::rerun-if-env-changed=RUSTC_WORKSPACE_WRAPPER");
    if !cfg!(feature = "embedded") {
        return;
    }
    let variable = |name| env::var(name).unwrap_or_else(|error| panic!("cannot read {name}: {error}"));
    let (target, out) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    let mut flags = vec!["-Crelocation-model=static", "-Clink-arg=-nostdlib", "-Clink-arg=-static"];
    flags.extend(target.ends_with("musl").then_some("-Clink-self-contained=no"));

    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--quiet", "--locked", "--release", "--features=program", "--target", &target]);
    cargo.arg("--target-dir").arg(&out).env("CARGO_BUILD_BUILD_DIR", &out);
    cargo.args(PROFILE.map(|setting| format!("--config=profile.release.{setting}")));
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    assert!(cargo.status().expect("cargo runs").success(), "the guest agent does not build");
    println!("cargo::rustc-env=PROGRAM={}", out.join(target).join("release/bellows-agent").display());
}
