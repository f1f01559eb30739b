//! Selects the instrumented primitives.

fn main() {
    println!("cargo::rustc-cfg=traced");
    println!("cargo::rerun-if-changed=build.rs");
}
