//! Selects loom's primitives.

fn main() {
    println!("cargo::rustc-cfg=model");
    println!("cargo::rustc-cfg=loom");
    println!("cargo::rerun-if-changed=build.rs");
}
