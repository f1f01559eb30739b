//! Selects shuttle's primitives.

fn main() {
    println!("cargo::rustc-cfg=model");
    println!("cargo::rustc-cfg=shuttle");
    println!("cargo::rerun-if-changed=build.rs");
}
