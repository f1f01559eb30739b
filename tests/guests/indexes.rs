//! Every index under real guests. The default one has all the other tests.

use bellows_tests::{Rows, assert_passed, json_of};
use guest_mm::index::Design;

use crate::lab::{bellows, scratch, sized};

crate::tests![
    linux_boots_and_passes_a_stress_run_on_each [Time, Userfaultfd],
    the_built_in_guest_passes_on_each_and_compares_them [Userfaultfd],
];

fn stress_each(flags: &str, operations: &str) {
    for index in &Design::ALL[1..] {
        let outcome = json_of(&mut bellows(&scratch(), &format!("stress --index {index} {flags} --seed 1 --json")));
        assert_passed(&outcome, "emulated", operations);
        assert_eq!(outcome.1["index"], index.name());
    }
}

fn linux_boots_and_passes_a_stress_run_on_each() {
    stress_each("--guest linux --cpus 2 --seconds 20", "inflate deflate report plug unplug");
}

fn the_built_in_guest_passes_on_each_and_compares_them() {
    stress_each(&format!("--cpus 4 --seconds {}", sized(2, 4)), "alloc map free protect unprotect");
    let flags = "--guest builtin --index global,radix --vcpus 2 --repeat 1 --seconds 0.001 --json";
    let rows = Rows::new(&json_of(&mut bellows(&scratch(), &format!("bench local {flags}"))));
    assert_eq!(Vec::from_iter(rows.0.iter().map(|row| &row["index"])), ["radix", "global"]);
}
