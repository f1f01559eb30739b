//! CPU templates, as a Linux guest sees them.

use std::fs;

use serde_json::json;

use crate::lab::*;
use crate::saved::{Saved, assert_refused};

crate::tests![a_template_changes_every_vcpu_for_good_and_an_unfit_one_is_refused];

const START: &str = "PUT /actions";

fn a_template_changes_every_vcpu_for_good_and_an_unfit_one_is_refused() {
    let (unfit, start) = (Guest::unstarted(|command| command), json!({ "action_type": "InstanceStart" }));
    unfit.api.send("PUT /boot-source", boot_source(""));
    let leaf = |leaf, modifiers| json!({ "leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": modifiers });
    let refused = [
        (json!({ "cpuid_modifiers": [leaf("0x77", json!([{ "register": "eax", "bitmap": "0" }]))] }), "leaf 0x77.0"),
        (json!({ "msr_modifiers": [{ "addr": "0x480", "bitmap": "0" }] }), "MSR 0x480"),
        (json!({ "kvm_capabilities": ["9999"] }), "capability 9999"),
    ];
    for (template, cause) in refused {
        unfit.api.send("PUT /cpu-config", template);
        assert_refused(&unfit, START, start.clone(), cause);
    }
    unfit.api.send("PATCH /machine-config", json!({ "cpu_template": "T2" }));
    unfit.api.send("PUT /machine-config", json!({ "vcpu_count": 1, "mem_size_mib": 128 }));
    assert_refused(
        &unfit,
        START,
        start,
        "T2 is for Skylake or Cascade Lake or Ice Lake, and this host has AuthenticAMD",
    );
    drop(unfit);

    // Stepping 9, no POPCNT, and a patch level of the microcode.
    let changes = json!([
        { "register": "eax", "bitmap": "0b1001" },
        { "register": "ecx", "bitmap": "0b0xxx_xxxx_xxxx_xxxx_xxxx_xxxx" },
    ]);
    let patch_level = json!({ "addr": "0x8b", "bitmap": format!("{:064b}", 0x1234) });
    let template = json!({ "kvm_capabilities": ["0", "!9999"], "cpuid_modifiers": [leaf("0x1", changes)], "msr_modifiers": [patch_level] });
    let (folder, mut config) = (scratch(), config(2, 128));
    fs::write(folder.path().join("template"), template.to_string()).unwrap();
    config["cpu-config"] = json!(folder.path().join("template"));
    let mut guest = Guest::boot(&config);
    let count = |guest: &mut Guest, text: &str| guest.console.try_shell(&format!("grep -c '{text}' /proc/cpuinfo")).1;
    let counts = ["^stepping.*: 9$", "^microcode.*: 0x1234$", " cx16 ", " popcnt "].map(|text| count(&mut guest, text));
    assert_eq!(counts.each_ref().map(|count| count.trim()), ["2", "2", "2", "0"]);

    let saved = Saved::at(&folder, "saved");
    guest.api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));
    let section = guest.api.get("/vm/config")["cpu-config"].take();
    drop(guest);
    fs::remove_file(folder.path().join("template")).unwrap();
    let mut next = saved.restore("auto", json!({}));
    assert_eq!(next.api.get("/vm/config")["cpu-config"], section);
    // A processor that comes up asks CPUID and its MSRs again.
    next.shell("for state in 0 1; do echo $state >/sys/devices/system/cpu/cpu1/online; done");
    let counts = ["^stepping.*: 9$", "^microcode.*: 0x1234$"].map(|text| count(&mut next, text));
    assert_eq!(counts.each_ref().map(|count| count.trim()), ["2", "2"]);
}
