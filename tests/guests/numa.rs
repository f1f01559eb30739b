//! NUMA nodes, on an emulated host that has two. The host's kernel says where the pages are.

use std::collections::BTreeMap;
use std::fs;
use std::num::NonZeroUsize;
use std::os::unix::net::UnixStream;

use bellows_tests::eventually;
use guest_mm::{AddressSpace, ArenaId, Binding, ByteSize, Gpa, HostNode, PageRange, Region, RegionKind};
use rustix::net::sockopt::socket_peercred;
use serde_json::json;
use vm_memory::{Bytes, GuestAddress};

use crate::conditions::linux;
use crate::lab::*;
use crate::sandbox::Sandbox;

crate::tests![pages_and_threads_stay_on_their_nodes[Userfaultfd]];

/// Each node has a CPU.
pub const HOST: &[&str] = &["--nodes=2", "--cpus=2"];

/// QEMU loses nested guests on two CPUs, so the second is online only while none runs.
fn set_second_cpu(is_online: bool) {
    fs::write("/sys/devices/system/cpu/cpu1/online", u8::from(is_online).to_string()).unwrap();
}

fn process_of(sandbox: &Sandbox, id: &str) -> String {
    let socket = UnixStream::connect(sandbox.at(&format!("{id}.sock"))).unwrap();
    format!("/proc/{}", socket_peercred(socket).unwrap().pid.as_raw_nonzero())
}

/// The MiB that a process has bound to each node. None of its pages may lie on the other.
#[track_caller]
fn bound_mib(process: &str) -> [u64; 2] {
    let mut pages = [0; 2];
    for line in fs::read_to_string(format!("{process}/numa_maps")).unwrap().lines() {
        let field = |name: &str| line.split(' ').find_map(|word| word.strip_prefix(name)?.parse::<usize>().ok());
        let Some(node) = field("bind:") else { continue };
        assert_eq!(field(&format!("N{}=", 1 - node)), None, "{line}");
        pages[node] += field(&format!("N{node}=")).unwrap_or(0) as u64;
    }
    pages.map(|pages| ByteSize::from_pages(pages).mib())
}

/// The CPUs that each thread of these `kinds` may use, by its name.
fn cpus(process: &str, kinds: &[&str]) -> BTreeMap<String, String> {
    let tasks = fs::read_dir(format!("{process}/task")).unwrap().flatten();
    let entry = |status: String| {
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned();
        (field("Name:"), field("Cpus_allowed_list:"))
    };
    let all = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok()).map(entry);
    all.filter(|(name, _)| kinds.iter().any(|kind| name.starts_with(kind))).collect()
}

fn pages_and_threads_stay_on_their_nodes() {
    of_an_address_space();
    set_second_cpu(false);
    of_a_linux_guest();
}

/// The nodes meet in the middle of a stripe, where a stream runs ahead with huge frames.
fn of_an_address_space() {
    let mib = |start: u64, size| PageRange::new(Gpa::new(start << 20), ByteSize::from_mib(size)).unwrap();
    let regions = [(mib(0, 96), RegionKind::Ram), (mib(4096, 64), RegionKind::Pool)];
    let regions = regions.map(|(range, kind)| Region { range, kind }).into();
    let mut config = guest_mm::Config::new(regions, NonZeroUsize::new(2).unwrap());
    config.pager_threads = Some(NonZeroUsize::MIN);
    config.bindings = vec![
        Binding { node: HostNode::new(1).unwrap(), ranges: vec![mib(0, 42)], arenas: 0..1 },
        Binding { node: HostNode::new(0).unwrap(), ranges: vec![mib(42, 54)], arenas: 1..2 },
    ];
    let space = AddressSpace::new(&config, |error| panic!("{error}")).unwrap();
    let touch = |range: PageRange| {
        let pages = (range.start().get()..range.end().get()).step_by(4096);
        pages.for_each(|at| space.host_memory().write_obj(at, GuestAddress(at)).unwrap());
    };
    touch(mib(0, 96));
    assert_eq!(space.stats().unwrap().huge_frames > 0, linux() >= (6, 8), "huge frames need page moves");
    // The pagers' pools are bound too, until they go.
    eventually("only the regions are bound", || bound_mib("/proc/self") == [54, 42]);
    for (arena, size) in [(0, 4), (1, 10)] {
        touch(space.arena(ArenaId(arena)).alloc(ByteSize::from_mib(size)).unwrap());
    }
    eventually("each arena has memory of its node", || bound_mib("/proc/self") == [64, 46]);
    assert_eq!(json!(cpus("/proc/self", &["pager"])), json!({ "pager 0": "0", "pager 1": "1" }));
}

fn of_a_linux_guest() {
    let sandbox = Sandbox::new();
    let shell = |id: &str, line: &str| sandbox.say(&format!("exec --id {id} $ {line}"));
    for (flags, cause) in [
        ("--cpus 2 --host-nodes 0,2", "no NUMA node 2"),
        ("--cpus 3 --nodes 2", "choose a multiple of 2"),
        ("--cpus 4 --nodes 4 --host-nodes 0,1", "name one for each"),
        ("--cpus 2 --nodes 2 --hotplug-devices 3", "cannot be 3 with 2 NUMA nodes"),
    ] {
        sandbox.assert_fails(&format!("run {flags} $ true"), 152, cause);
    }

    sandbox.say("run -d --id vm --cpus 2 --max-cpus 4 --host-nodes 1,0 $ sleep 9999");
    sandbox.say("resize --id vm --cpus 3");
    sandbox.say("resize --id vm 416M");
    let nodes = "cd /sys/devices/system/node; cat node[01]/cpulist node0/distance; \
        awk '/MemTotal/ {print ($4 > 131072 && $4 <= 212992)}' node[01]/meminfo; dmesg | grep -c WARNING || true";
    assert_eq!(shell("vm", nodes), "0-1\n2\n10 20\n1\n1\n0");

    // It is more than either node has at boot, so only the node that holds it can have as much.
    shell("vm", "mkdir /first && mount -t tmpfs -o size=96m,mpol=bind:0 first /first && pattern fill /first/data 88");
    shell("vm", "mkdir /second && mount -t tmpfs -o mpol=bind:1 second /second && pattern fill /second/data 4");
    let assert_data_on = |node: usize, id: &str| {
        shell(id, "pattern check /first/data 88 && pattern check /second/data 4");
        let mib = bound_mib(&process_of(&sandbox, id));
        assert!(mib[node] >= 88 && (4..88).contains(&mib[1 - node]), "{id}: {mib:?}");
    };
    assert_data_on(1, "vm");

    // Pages come back to their node from the cold store, a parent, a source and a snapshot.
    sandbox.say("hibernate --id vm");
    assert_data_on(1, "vm");
    let clone = sandbox.attempt("fork --id vm --json").objects()[0]["id"].as_str().unwrap().to_owned();
    assert_data_on(1, &clone);
    sandbox.say(&format!("stop --id {clone}"));
    sandbox.say("receive ./door -d --id moved --host-nodes 0,1");
    sandbox.say("migrate --id vm --to ./door --downtime 600000");
    assert_data_on(0, "moved");
    sandbox.say("snapshot --id moved saved");
    sandbox.say("stop --id moved");
    sandbox.assert_fails("restore saved --host-nodes 1", 152, "number 2, and not 1");
    sandbox.say("restore saved -d --id again --paging managed --host-nodes 1,0");
    assert_data_on(1, "again");
    sandbox.say("restore --into again saved");
    assert_eq!(sandbox.api("again").get("/vm/config")["numa"], json!({ "node_count": 2, "host_nodes": [1, 0] }));
    // The destination takes most of these from its own snapshot.
    sandbox.say("receive ./door -d --id based --base saved");
    let moved = sandbox.attempt("migrate --id again --to ./door --downtime 600000 --json").objects().remove(0);
    assert!(moved["memory_bytes"].as_u64().unwrap() < 44 * MIB, "{moved}");
    assert_data_on(1, "based");
    sandbox.say("stop --id based");

    set_second_cpu(true);
    let paused = Guest::unstarted(|command| command);
    let load = json!({ "snapshot_path": sandbox.at("saved/state"), "mem_file_path": sandbox.at("saved/memory") });
    paused.api.send("PUT /numa", json!({ "host_nodes": [1, 0] }));
    paused.api.send("PUT /snapshot/load", load);
    let wanted = json!({ "fc_vcpu 0": "1", "fc_vcpu 1": "1", "fc_vcpu 2": "0", "fc_vcpu 3": "0", "api": "0-1" });
    let process = format!("/proc/{}", paused.console.id());
    eventually("its threads have their names", || {
        let mut found = cpus(&process, &["fc_vcpu", "api"]);
        found.remove("api call");
        json!(found) == wanted
    });
}
