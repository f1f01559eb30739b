//! The routes. The OpenAPI description is made from this table, and from the types of the handlers.

use std::sync::LazyLock;

use super::content::Json;
use super::route::{Bearing, Route};
use super::{controls, guest, metadata, moves, queries, settings};
use crate::Vm;
use crate::config::MemorySection;

const BEFORE_BOOT: &str = "Before boot.";
const AFTER_BOOT: &str = "After boot.";
const PLUGGED: &str = "Before boot. With PCI, a new one also after boot.";
const UNPLUGGED: &str = "After boot, with PCI. The guest gets 10 s to let go of it.";
const WITH_HINTING: &str = "After boot, with free_page_hinting.";
const WITH_MMDS: &str = "Before boot, or on a VM that has MMDS.";
const WITH_THE_AGENT: &str = "On a running guest that has vsock, and Bellows' agent as its init.";

/// How the paths start that Firecracker does not have.
pub(super) const OWN: [&str; 12] = [
    "/memory",
    "/hotplug/vcpus",
    "/numa",
    "/agent",
    "/exec",
    "/files",
    "/fork",
    "/migration",
    "/upgrade",
    "/snapshot/rollback",
    "/snapshot/working-set",
    "/snapshot/progress",
];

pub(super) static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| {
    vec![
        Route::get("/", queries::instance).named("getInstance", "Name the VM and its state"),
        Route::get("/version", queries::version).named("getVersion", "Give the versions of the API and of Bellows"),
        Route::put("/actions", controls::act)
            .named("act", "Boot the VM, or act on it")
            .when("SendCtrlAltDel and FlushMetrics come after boot. Stop answers at any time, and ends the process.")
            .example(r#"{"action_type": "InstanceStart"}"#),
        Route::patch("/vm", controls::set_state)
            .named("setState", "Halt the vCPUs, or let them go on")
            .when(AFTER_BOOT)
            .example(r#"{"state": "Paused"}"#),
        Route::get("/vm/config", queries::config).named("getConfig", "Show every section"),
        Route::put("/boot-source", settings::put_boot_source)
            .named("putBootSource", "Choose what the guest boots")
            .when(BEFORE_BOOT)
            .example(r#"{"kernel_image_path": "vmlinux", "boot_args": "console=ttyS0"}"#),
        Route::get("/machine-config", |monitor| Ok(Json(monitor.config().machine)))
            .named("getMachine", "Show the processors and boot memory"),
        Route::put("/machine-config", |call| settings::put(call, settings::set_machine))
            .named("putMachine", "Set the processors and boot memory")
            .when(BEFORE_BOOT)
            .example(r#"{"vcpu_count": 2, "mem_size_mib": 512}"#),
        Route::patch("/machine-config", settings::patch_machine)
            .named("patchMachine", "Change the processors or boot memory")
            .when(BEFORE_BOOT)
            .example(r#"{"vcpu_count": 4, "mem_size_mib": 1024}"#),
        Route::put("/cpu-config", |call| settings::put(call, settings::set_cpu))
            .named("putCpuConfig", "Change what the guest sees of its processors")
            .when(BEFORE_BOOT)
            .example(r#"{"msr_modifiers": [{"addr": "0x10a", "bitmap": "0b0xxxx"}]}"#),
        Route::put("/drives/{drive_id}", settings::put_drive)
            .named("putDrive", "Add a disk, or replace one")
            .when(PLUGGED)
            .example(r#"{"drive_id": "root", "path_on_host": "debian.ext4", "is_root_device": true}"#),
        Route::patch("/drives/{drive_id}", settings::patch_drive)
            .named("patchDrive", "Change a disk's image or limits")
            .when(AFTER_BOOT)
            .example(r#"{"drive_id": "data", "path_on_host": "larger.img"}"#),
        Route::delete("/drives/{drive_id}", Vm::remove_drive).named("deleteDrive", "Remove a disk").when(UNPLUGGED),
        Route::put("/pmem/{id}", settings::put_pmem)
            .named("putPmem", "Put a file into the guest's address space")
            .when(PLUGGED)
            .example(r#"{"id": "root", "path_on_host": "root.erofs", "root_device": true, "read_only": true}"#),
        Route::patch("/pmem/{id}", settings::patch_pmem)
            .named("patchPmem", "Change a pmem device's limits")
            .when(AFTER_BOOT)
            .example(r#"{"id": "data", "rate_limiter": {"ops": {"size": 10, "refill_time": 1000}}}"#),
        Route::delete("/pmem/{id}", Vm::remove_pmem).named("deletePmem", "Remove a pmem device").when(UNPLUGGED),
        Route::put("/network-interfaces/{iface_id}", settings::put_interface)
            .named("putInterface", "Add a network interface, or replace one")
            .when(PLUGGED)
            .example(r#"{"iface_id": "eth0", "host_dev_name": "tap0"}"#),
        Route::patch("/network-interfaces/{iface_id}", settings::patch_interface)
            .named("patchInterface", "Change an interface's limits")
            .when(AFTER_BOOT)
            .example(r#"{"iface_id": "eth0", "tx_rate_limiter": {"ops": {"size": 1000, "refill_time": 100}}}"#),
        Route::delete("/network-interfaces/{iface_id}", Vm::remove_network_interface)
            .named("deleteInterface", "Remove a network interface")
            .when(UNPLUGGED),
        Route::put("/mmds/config", |call| settings::put(call, |config, section| config.mmds = Some(section)))
            .named("putMmdsConfig", "Let the guest read metadata on some of its interfaces")
            .when(BEFORE_BOOT)
            .example(r#"{"network_interfaces": ["eth0"], "version": "V2"}"#),
        Route::get("/mmds", metadata::get).named("getMmds", "Show the guest's metadata").when(WITH_MMDS),
        Route::put("/mmds", metadata::put)
            .named("putMmds", "Replace the guest's metadata")
            .when(WITH_MMDS)
            .example(r#"{"latest": {"meta-data": {"hostname": "web"}}}"#),
        Route::patch("/mmds", metadata::patch)
            .named("patchMmds", "Change the guest's metadata by a merge patch")
            .when(WITH_MMDS)
            .example(r#"{"latest": {"meta-data": {"hostname": null}}}"#),
        Route::put("/vsock", |call| settings::put(call, |config, section| config.vsock = Some(section)))
            .named("putVsock", "Add vsock")
            .when(BEFORE_BOOT)
            .example(r#"{"guest_cid": 3, "uds_path": "v.sock"}"#),
        Route::put("/entropy", |call| settings::put(call, |config, section| config.entropy = Some(section)))
            .named("putEntropy", "Add a source of random bytes")
            .when(BEFORE_BOOT)
            .example("{}"),
        Route::put("/serial", settings::put_serial)
            .named("putSerial", "Redirect or limit the console's output")
            .when(BEFORE_BOOT)
            .example(r#"{"serial_out_path": "console.log"}"#),
        Route::put("/logger", |call| call.monitor.set_logger(call.body()?))
            .named("putLogger", "Change the log")
            .when(BEFORE_BOOT)
            .example(r#"{"log_path": "vm.log", "level": "Debug"}"#),
        Route::put("/metrics", |call| call.monitor.set_metrics(call.body()?))
            .named("putMetrics", "Say where the metrics go")
            .when("Before boot, and once.")
            .example(r#"{"metrics_path": "metrics.json"}"#),
        Route::get("/balloon", queries::balloon).named("getBalloon", "Show the balloon's settings"),
        Route::put("/balloon", |call| settings::put(call, |config, section| config.balloon = Some(section)))
            .named("putBalloon", "Add a balloon")
            .when(BEFORE_BOOT)
            .example(r#"{"amount_mib": 0, "deflate_on_oom": true}"#),
        Route::patch("/balloon", controls::set_balloon)
            .named("patchBalloon", "Ask the guest for a balloon of this size")
            .when("Once the guest's driver is up.")
            .example(r#"{"amount_mib": 256}"#),
        Route::get("/balloon/statistics", queries::balloon_statistics)
            .named("getBalloonStatistics", "Show what the guest says about its memory")
            .when("After boot, with statistics on."),
        Route::patch("/balloon/statistics", controls::set_statistics_interval)
            .named("patchBalloonStatistics", "Change how often the guest is asked")
            .when("After boot. It cannot switch statistics on or off.")
            .example(r#"{"stats_polling_interval_s": 5}"#),
        Route::patch("/balloon/hinting/start", controls::start_hinting)
            .named("startBalloonHinting", "Ask the guest for its free pages, and free them")
            .when(WITH_HINTING)
            .example(r#"{"acknowledge_on_stop": true}"#)
            .body_optional(),
        Route::get("/balloon/hinting/status", queries::hinting)
            .named("getBalloonHinting", "Show how far that has come")
            .when(WITH_HINTING),
        Route::bodiless("PATCH", "/balloon/hinting/stop", controls::stop_hinting)
            .named("stopBalloonHinting", "End it, and let the guest use the pages again")
            .when(WITH_HINTING),
        Route::get("/hotplug/memory", queries::hotplug)
            .named("getHotplug", "Show how much is plugged")
            .when(AFTER_BOOT),
        Route::put("/hotplug/memory", |call| settings::put(call, |config, section| config.hotplug = Some(section)))
            .named("putHotplug", "Make room for memory to be plugged later")
            .when(BEFORE_BOOT)
            .example(r#"{"total_size_mib": 2048}"#),
        Route::patch("/hotplug/memory", controls::set_hotplug)
            .named("patchHotplug", "Ask the guest to have this much plugged")
            .when("Once the guest's driver is up.")
            .example(r#"{"requested_size_mib": 1024}"#),
        Route::get("/hotplug/vcpus", queries::vcpus)
            .named("getVcpus", "Show how many vCPUs the guest has")
            .when(AFTER_BOOT),
        Route::put("/hotplug/vcpus", |call| settings::put(call, |config, section| config.vcpu_hotplug = Some(section)))
            .named("putVcpus", "Make room for vCPUs to come and go")
            .when(BEFORE_BOOT)
            .example(r#"{"max_vcpu_count": 16}"#),
        Route::patch("/hotplug/vcpus", controls::set_vcpus)
            .named("patchVcpus", "Ask the guest to have this many vCPUs")
            .when(AFTER_BOOT)
            .example(r#"{"requested_vcpu_count": 4}"#),
        Route::put("/numa", |call| settings::put(call, |config, section| config.numa = Some(section)))
            .named("putNuma", "Give the guest NUMA nodes, and bind them to the host's")
            .when("Before boot. Before a load or a migration, it chooses the host's nodes.")
            .example(r#"{"host_nodes": [0, 1]}"#),
        Route::get("/memory", queries::memory).named("getMemory", "Show the memory's settings and figures"),
        Route::put("/memory", |call| {
            settings::put(call, |config, section: MemorySection| {
                let share_mib = config.memory.share_mib;
                (config.memory, config.cold_path) = section.split();
                config.memory.share_mib = share_mib;
            })
        })
        .named("putMemory", "Choose how guest memory is managed")
        .when(BEFORE_BOOT)
        .example(r#"{"index": "skiplist", "hotplug_devices": 2}"#),
        Route::patch("/memory", settings::patch_memory)
            .named("patchMemory", "Change the limit, auto size, or when memory leaves")
            .example(r#"{"limit_mib": 256}"#),
        Route::get("/memory/demand", queries::demand).named("getMemoryDemand", "Show what a pool needs to know"),
        Route::get("/memory/demand/next", queries::demand)
            .named("awaitMemoryDemand", "Show the same once the limit has been too low, or after 1 to 10 s"),
        Route::get("/memory/map", |monitor| Ok(Json(monitor.vm()?.memory_map()?)))
            .named("getMemoryMap", "Show guest-physical memory in about 1,000 cells")
            .when(AFTER_BOOT),
        Route::get("/memory/arenas", |monitor| Ok(Json(monitor.vm()?.arenas())))
            .named("getArenas", "Show each arena's counts")
            .when(AFTER_BOOT),
        Route::get("/memory/metrics", queries::memory_metrics)
            .named("getMemoryMetrics", "Give the memory's figures in Prometheus' text format")
            .when(AFTER_BOOT),
        Route::bodiless("PUT", "/memory/reclaim", controls::reclaim)
            .named("reclaim", "Finish every pending discard")
            .when(AFTER_BOOT),
        Route::bodiless("PUT", "/memory/hibernate", controls::hibernate)
            .named("hibernate", "Move all memory to the cold store")
            .when(AFTER_BOOT),
        Route::put("/snapshot/create", controls::save)
            .named("createSnapshot", "Save the VM")
            .when("On a paused VM, unless live or pause is set.")
            .example(r#"{"snapshot_path": "state", "mem_file_path": "memory"}"#),
        Route::put("/snapshot/load", controls::restore)
            .named("loadSnapshot", "Go on with a saved VM")
            .when("In the place of a boot. Only /memory, /serial, /logger and /metrics may come before.")
            .example(
                r#"{"snapshot_path": "state", "mem_backend": {"backend_type": "File", "backend_path": "memory"}}"#,
            ),
        Route::put("/snapshot/rollback", controls::roll_back)
            .named("rollBack", "Put a saved VM in this one's place")
            .when("On a VM of `bellows run`, `restore`, `receive` or a fork. It closes every connection after its answer.")
            .example(r#"{"snapshot_path": "saved/state", "mem_file_path": "saved/memory"}"#),
        Route::put("/snapshot/working-set", controls::save_working_set)
            .named("saveWorkingSet", "End a recording, and write its pages")
            .when("After a load with record_working_set.")
            .example(r#"{"working_set_path": "working-set"}"#),
        Route::get("/snapshot/progress", queries::copy_progress)
            .named("getProgress", "Show how far a save or a fork has come")
            .when(AFTER_BOOT),
        Route::bodiless("PUT", "/agent", guest::await_agent)
            .named("awaitAgent", "Wait until the guest takes commands and files")
            .when("After boot. With `Upgrade: bellows-agent`, the connection then leads to the agent."),
        Route::put("/exec", guest::exec)
            .named("exec", "Run a command in the guest, and wait for its end")
            .when(WITH_THE_AGENT)
            .example(r#"{"command": ["sh", "-c", "echo $N"], "env": {"N": "3"}, "timeout_ms": 10000}"#),
        Route::put("/files/read", guest::read_file)
            .named("readFile", "Read a file of the guest's")
            .when(WITH_THE_AGENT)
            .example(r#"{"path": "/etc/passwd"}"#),
        Route::put("/files/write", guest::write_file)
            .named("writeFile", "Write a file of the guest's")
            .when(WITH_THE_AGENT)
            .example(r#"{"path": "/src/hello.txt", "data": "hello"}"#),
        Route::put("/fork", controls::fork)
            .named("fork", "Clone the VM into new processes that share its memory")
            .when("After boot. If one clone cannot start, none does.")
            .example(r#"{"api_socks": ["a.sock", {"api_sock": "b.sock", "console_sock": "b.console"}]}"#),
        Route::put("/migration/send", moves::send)
            .bearing(Bearing::Moves)
            .named("sendVm", "Move the VM to another monitor, and end this one")
            .when("After boot. Closing the connection cancels it, until the hand-over.")
            .example(r#"{"address": "host2:4000", "tls_path": "/etc/bellows/tls", "downtime_ms": 100}"#),
        Route::put("/migration/receive", moves::receive)
            .bearing(Bearing::Moves)
            .named("receiveVm", "Wait for a VM from another monitor, and go on with it")
            .when("In the place of a boot. Only /memory, /serial, /logger and /metrics may come before.")
            .example(r#"{"address": "0.0.0.0:4000", "tls_path": "/etc/bellows/tls", "disks_path": "/var/lib/disks"}"#),
        Route::get("/migration", moves::status)
            .named("getMigration", "Show how far the latest migration or upgrade has come")
            .when("Once one has begun."),
        Route::patch("/migration", moves::update)
            .bearing(Bearing::Steers)
            .named("patchMigration", "Cancel it, or say where a guest that is in doubt is to run")
            .when("While one is under way.")
            .example(r#"{"cancel": true}"#),
        Route::put("/upgrade", moves::upgrade)
            .bearing(Bearing::Moves)
            .named("upgrade", "Hand the VM to another binary on this host")
            .when("On a VM that can be rolled back. It closes every connection after its answer.")
            .example(r#"{"binary_path": "/usr/local/bin/bellows"}"#),
    ]
});
