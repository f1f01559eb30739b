//! `bellows doctor`: what this machine offers, found by trying it.

use std::convert::identity;

use anyhow::Result;
use bellows_confine::folders;
use bellows_emulator::Assets;
use bellows_images::Images;
use bellows_images::debian::{Origin, Release};
use guest_mm::{FaultScope, Features};
use serde_json::json;

use super::{FAILED, placement, print};
use crate::config::ConfigError;
use crate::resources::{HOST, INSTALL_PASST};
use crate::{GateError, Host};

pub(super) fn doctor(host: Host, json: bool) -> Result<u8> {
    let mut checks = Vec::new();
    // Notes what has been `found`, and returns whether that is good.
    let mut line = |name: &str, found: Result<String, String>| {
        let (is_ok, text) = (found.is_ok(), found.unwrap_or_else(identity));
        (!json).then(|| print(format_args!("{:<8}{name:<20}{text}", if is_ok { "ok" } else { "missing" })));
        checks.push(json!({ "name": name, "ok": is_ok, "detail": text }));
        is_ok
    };
    let kvm = host
        .open_kvm()
        .map(|kvm| format!("up to {} vCPUs", kvm.get_max_vcpus().min(bellows_arch::Topology::MAX_VCPUS as usize)))
        .map_err(|error| match error {
            GateError::NoVirtualization => {
                "the processor shows neither vmx nor svm: turn on virtualization in the firmware, or nested \
             virtualization for this VM"
                    .into()
            }
            error => error.to_string(),
        });
    let has_kvm = line("hardware KVM", kvm);

    let paging = guest_mm::probe_userfaultfd(FaultScope::Kernel).map(|()| "Bellows fills guest memory itself".into());
    let fix = "get read and write access to /dev/userfaultfd, or set vm.unprivileged_userfaultfd=1";
    line("managed paging", paging.map_err(|cause| format!("{cause}, so kernel paging is used: {fix}")));

    let found = Features::probe();
    let features = [
        (
            "write protection",
            found.write_protect,
            "many small frees cost one TLB flush",
            "needs Linux 5.7 with userfaultfd",
        ),
        (
            "huge pages",
            found.huge_pages,
            "dense memory gets 2 MiB pages",
            "write madvise to /sys/kernel/mm/transparent_hugepage/enabled",
        ),
        ("page moves", found.move_pages, "huge frames go in without a copy", "needs Linux 6.8"),
        ("page poison", found.poison, "unplugged pages are barred without a new mapping", "needs Linux 6.6"),
        ("vectored discard", found.vectored_discard, "one call frees many ranges", "needs Linux 6.13"),
        (
            "page table reclaim",
            found.frees_page_tables,
            "freed blocks can be huge again",
            "needs Linux 6.14 with CONFIG_PT_RECLAIM",
        ),
        (
            "io_uring",
            found.async_reads,
            "scattered pages come back from a disk sooner",
            "set kernel.io_uring_disabled=0",
        ),
    ];
    for (name, present, gain, fix) in features {
        line(name, if present { Ok(gain.into()) } else { Err(format!("optional; with it, {gain}: {fix}")) });
    }

    let network = HOST.passt(&[]).map(|_| "passt serves --net and --publish".into()).map_err(|error| match error {
        ConfigError::Backend { cause, .. } if cause.kind() != std::io::ErrorKind::NotFound => {
            format!("optional; --net needs passt, and {cause}: it must be allowed user namespaces")
        }
        _ => format!("optional; --net needs passt: {INSTALL_PASST}"),
    });
    line("network", network);

    let cache = folders::cache()?;
    let obtainable = |cached: bool, source: Result<()>, otherwise: &str| match source {
        _ if cached => Ok(format!("in {}", cache.display())),
        Ok(()) => Ok("will be downloaded on first use".into()),
        Err(cause) => Err(format!("{cause}: {otherwise}")),
    };
    line("default guest", obtainable(Images::are_cached(), Origin::detect().map(drop), "pass --kernel and --initrd"));
    let has_emulator =
        line("emulated host", obtainable(Assets::are_cached(), Release::detect().map(drop), "use a machine with KVM"));

    let (verdict, status) = match placement::reason_to_move(host) {
        Some(_) if has_emulator => {
            ("Guests will run on the emulated host: counts are real there, and times are not.", 0)
        }
        None if has_kvm => ("Guests will run on this machine's KVM.", 0),
        _ => ("No guest can run here until the above is mended.", FAILED),
    };
    if json {
        print(json!({ "checks": checks, "verdict": verdict }))
    } else {
        print(format_args!("\n{verdict}"))
    }
    Ok(status)
}
