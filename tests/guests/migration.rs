//! Guests that move between monitors.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;

use bellows_tests::{Api, eventually, state_file};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::conditions::has_userfaultfd;
use crate::lab::*;
use crate::layered::*;
use crate::sandbox::Sandbox;
use crate::wire::{Wire, message};

crate::tests![
    i1_a_busy_guest_moves_back_and_forth_with_its_memory_its_disk_and_its_clock,
    i13_a_cut_or_a_kill_at_each_step_leaves_one_owner,
    a_destination_refuses_what_it_cannot_run_and_takes_no_name_from_the_source,
    i12_post_copy_goes_on_after_a_broken_connection[Userfaultfd],
    i13_a_change_in_the_last_pause_is_refused_and_a_monitor_that_got_no_guest_can_boot_one,
];

/// No test depends on the emulator's speed.
const DOWNTIME_MS: u32 = 600_000;

/// It writes and checks without end, says so on its output, and ends at the first thing that is wrong.
const WORK: &str = "set -e; mkdir /data; mount -o noinit_itable /dev/vda /data; pattern fill /tmp/kept 8; pattern fill /data/kept 2; \
    clocks() { read up rest </proc/uptime; echo ${up%.*}${up#*.} $(date +%s); }; set -- $(clocks); n=0; \
    while [ ! -e /tmp/stop ]; do \
      for at in /tmp /data; do pattern fill $at/$n 1; done; sync; echo 1 >/proc/sys/vm/drop_caches; sleep 0.3; \
      for at in /tmp /data; do pattern check $at/$n 1; rm $at/$n; done; \
      was=$1 then=$2; set -- $(clocks); [ $1 -gt $was ]; [ $2 -ge $then ]; \
      n=$((n + 1)); echo step $n; \
    done; pattern check /tmp/kept 8; pattern check /data/kept 2; umount /data; exit 7";

fn i1_a_busy_guest_moves_back_and_forth_with_its_memory_its_disk_and_its_clock() {
    let sandbox = Sandbox::new();
    make_ext4(&sandbox.at("data"), 24);
    sandbox.say("credentials localhost --tls tls");
    sandbox.say(&format!("run -d --id a --disk data --no-root $ {WORK}"));
    let steps = |id: &str| {
        sandbox
            .say(&format!("logs --id {id}"))
            .lines()
            .filter_map(|line| line.strip_prefix("step ")?.parse().ok())
            .collect()
    };
    let (mut seen, mut figures) = (Vec::<u32>::new(), Vec::new());
    for (trip, [from, to]) in (0..sized(4, 10)).zip([["a", "b"], ["b", "a"]].into_iter().cycle()) {
        let (address, mode) = (
            if trip % 3 == 0 { "127.0.0.1:4000" } else { "./door" },
            if trip % 4 > 1 && has_userfaultfd() { " --post-copy" } else { "" },
        );
        let tls = if trip % 3 == 0 { " --tls tls" } else { "" };
        fs::create_dir_all(sandbox.at(to)).unwrap();
        sandbox.say(&format!("receive {address} -d --id {to} --disks-in {to}{tls}"));
        eventually("it works", || !Vec::<u32>::is_empty(&steps(from)));
        let migrate = format!(
            "migrate --id {from} --to {}{tls}{mode} --downtime {DOWNTIME_MS} --json",
            address.replace("127.0.0.1", "localhost")
        );
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            // Each is asked for more until the guest has gone, so some request is under way as it moves.
            scope.spawn(|| {
                for step in (trip..).take_while(|_| !is_done.load(SeqCst)) {
                    let (balloon, plugged) = if step % 2 == 0 { (0, 8) } else { (8, 0) };
                    for (route, body) in [
                        ("PATCH /balloon", json!({ "amount_mib": balloon })),
                        ("PATCH /hotplug/memory", json!({ "requested_size_mib": plugged })),
                    ] {
                        Api::try_once(&sandbox.at(&format!("{from}.sock")), route, &body);
                    }
                    std::thread::sleep(std::time::Duration::from_millis(700));
                }
            });
            let done = sandbox.attempt(&migrate);
            is_done.store(true, SeqCst);
            assert_eq!(done.status, 0, "{}", done.errors);
            figures.extend(done.objects());
        });
        let ended = sandbox.attempt(&format!("logs --id {from} --follow"));
        assert!(ended.status == 0 && ended.errors.contains("has moved"), "{ended:?}");
        seen.extend::<Vec<_>>(steps(from));
        let api = sandbox.api(to);
        eventually("it reaches its targets", || {
            api.send(
                "PATCH /hotplug/memory",
                json!({ "requested_size_mib": api.get("/hotplug/memory")["requested_size_mib"] }),
            );
            api.figure("guest_bytes") == api.figure("target_bytes")
        });
    }
    let disk = PathBuf::from(sandbox.api("a").get("/vm/config")["drives"][0]["path_on_host"].as_str().unwrap());
    sandbox.attempt("exec --id a $ touch /tmp/stop");
    let ended = sandbox.attempt("logs --id a --follow");
    assert_eq!(ended.status, 7, "{}{}", ended.text(), ended.errors);
    seen.extend::<Vec<_>>(steps("a"));
    assert!(seen.iter().copied().eq(1..=seen.len() as u32), "its output has a gap or a repeat: {seen:?}");
    assert_clean_ext4(&disk);
    // From the third trip on, each side has the lowest layer.
    let lowest = |side: &str| {
        entries(&sandbox.at(side), "")
            .into_iter()
            .flat_map(|disk| entries(&disk, ""))
            .filter(|it| it.extension().unwrap() == "raw")
    };
    for side in ["a", "b"] {
        assert!(
            lowest(side).any(|layer| layer.metadata().unwrap().nlink() > 1),
            "{side} has been sent each disk whole"
        );
    }
    assert!(
        figures.iter().all(|it| it["state"] == "Done" && it["memory_bytes"].as_u64() > Some(8 * MIB)),
        "{figures:?}"
    );
}

/// The status and the body of the answer to a call that was begun, or `None` if its monitor has ended first.
fn answer(mut call: UnixStream) -> Option<(u16, Value)> {
    let mut reply = String::new();
    call.read_to_string(&mut reply).ok()?;
    Some((reply.get(9..12)?.parse().unwrap(), serde_json::from_str(reply.split_once("\r\n\r\n")?.1).unwrap()))
}

/// A monitor that listens at `door` in its folder, and its call.
fn destination(fields: Value) -> (Guest, UnixStream) {
    let (guest, mut body) = (Guest::unstarted(|command| command), json!({ "address": "./door", "disks_path": "." }));
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let call = Api::begin(&guest.path("api"), "PUT /migration/receive", &body);
    eventually("it listens", || guest.api.call("GET /migration", "").0 == 200);
    (guest, call)
}

fn begin_sending(source: &Guest, to: &std::path::Path, mode: &str) -> UnixStream {
    Api::begin(
        &source.path("api"),
        "PUT /migration/send",
        &json!({ "address": to, "mode": mode, "downtime_ms": DOWNTIME_MS }),
    )
}

fn phase(guest: &Guest) -> String {
    guest.api.get("/migration")["state"].as_str().unwrap().into()
}

/// A counter with a raw disk.
fn source(settings: &[(&str, Value)]) -> Guest {
    let guest = Guest::unstarted(|command| command);
    fs::write(guest.path("data"), noise(MIB)).unwrap();
    let drive = ("PUT /drives/data", json!({ "drive_id": "data", "path_on_host": "data", "is_root_device": false }));
    guest.start_counter(&[&[drive], settings].concat())
}

fn disks(guest: &Guest) -> Vec<PathBuf> {
    entries(guest.folder.path(), "anonymous-instance.")
}

fn i13_a_cut_or_a_kill_at_each_step_leaves_one_owner() {
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Victim {
        Nobody,
        Source,
        Destination,
    }
    use Victim::*;
    let mut survivor = None;
    let steps = ["Offer", "Piece", "Parcel", "EndOfRound", "State", "Ready", "Go", "Running"];
    for (place, step, victim) in
        (0..).zip(steps).flat_map(|(place, step)| [Nobody, Source, Destination].map(|victim| (place, step, victim)))
    {
        println!("{victim:?} at {step}");
        let (mut from, (mut to, receiving)) = (survivor.take().unwrap_or_else(|| source(&[])), destination(json!({})));
        let count = from.count_up();
        let killed = [(Source, &from), (Destination, &to)]
            .into_iter()
            .find(|it| it.0 == victim)
            .map(|it| Pid::from_raw(it.1.console.id() as i32).unwrap());
        let has_struck = AtomicBool::new(false);
        let wire = Wire::new(&to.path("door"), move |frame| {
            let strikes = message(frame).contains(&format!("\"{step}\"")) && !has_struck.swap(true, SeqCst);
            killed.filter(|_| strikes).inspect(|&pid| kill_process(pid, Signal::KILL).unwrap());
            !strikes
        });
        let sending = begin_sending(&from, &wire.path, "PreCopy");
        eventually("it is cut", || wire.is_cut());
        let (is_whole, is_promised, is_taken) = (place >= 5, place >= 6, place >= 7);
        let doubts = |guest: &Guest| {
            eventually("it is in doubt", || phase(guest) == "InDoubt");
            assert_eq!(guest.api.get("/")["state"], "Paused");
            for (route, body) in
                [("PATCH /vm", json!({ "state": "Resumed" })), ("PATCH /migration", json!({ "cancel": true }))]
            {
                assert_eq!(guest.api.call(route, &body.to_string()).0, 400, "{route}");
            }
        };
        (victim != Source && is_promised).then(|| doubts(&from));
        (victim != Destination && is_whole && !is_taken && (is_promised || victim == Source)).then(|| doubts(&to));
        let has_moved = match victim {
            Nobody => {
                wire.mend();
                // The source tells for a few seconds that it has kept the guest, and an operator may have to after that.
                if is_whole && !is_promised && answer(sending.try_clone().unwrap()).is_some() && to.console.is_running()
                {
                    Api::try_once(&to.path("api"), "PATCH /migration", &json!({ "settle": "There" }));
                }
                is_promised
            }
            Source => {
                (is_whole && !is_taken).then(|| to.api.send("PATCH /migration", json!({ "settle": "Here" })));
                is_whole
            }
            Destination => {
                is_promised.then(|| from.api.send("PATCH /migration", json!({ "settle": "Here" })));
                false
            }
        };
        let (sent, received) = (answer(sending), answer(receiving));
        if has_moved {
            assert_eq!((to.count(), content(&disks(&to)[0])), (count, noise(MIB)));
            assert!(victim == Source || sent.unwrap().0 == 200 && from.console.wait().success());
            continue;
        }
        if victim != Destination {
            // One that has no VM yet can be asked again.
            let has_ended = is_whole && !to.console.wait().success();
            assert!(has_ended || received.unwrap().0 == 400 && to.api.get("/")["state"] == "Not started");
        }
        // Only one that is killed in doubt leaves its disk, of which the guest may have had the use.
        eventually("no disk is left", || disks(&to).is_empty() || victim == Destination && is_whole);
        if victim != Source {
            assert_eq!((from.count(), phase(&from)), (count, "Failed".into()));
            survivor = Some(from);
        }
    }
}

/// Has `change` rewrite the state in an offer.
fn forging(
    change: impl Fn(&mut Value) + Send + Sync + 'static,
) -> impl Fn(&mut Vec<u8>) -> bool + Send + Sync + 'static {
    move |frame| {
        assert!(!message(frame).contains("Parcel"), "memory has moved");
        if message(frame).contains("Offer") {
            let state = frame.iter().skip(12).position(|&byte| byte == b'\n').unwrap() + 13;
            let forged = state_file::changed(&frame.split_off(state), &change);
            frame.extend(forged);
            let payload = (frame.len() - 12 - message(frame).len()) as u32;
            frame[4..8].copy_from_slice(&payload.to_le_bytes());
            let sum = crc32fast::hash(&[&frame[..8], &frame[12..]].concat());
            frame[8..12].copy_from_slice(&sum.to_le_bytes());
        }
        true
    }
}

fn a_destination_refuses_what_it_cannot_run_and_takes_no_name_from_the_source() {
    let room = scratch();
    let (image, vsock) = (room.path().join("image"), room.path().join("vsock"));
    fs::write(&image, noise(2 * MIB)).unwrap();
    let mut from = source(&[
        ("PUT /pmem/root", json!({ "id": "root", "path_on_host": image, "read_only": true })),
        ("PUT /vsock", json!({ "guest_cid": 5, "uds_path": vsock })),
        (
            "PUT /network-interfaces/eth0",
            json!({ "iface_id": "eth0", "host_dev_name": "leaves0", "guest_mac": "06:00:00:00:00:09" }),
        ),
        ("PUT /mmds/config", json!({ "network_interfaces": ["eth0"], "version": "V2" })),
        ("PUT /mmds", json!({ "name": "kept" })),
    ]);
    let own = json!({ "host_dev_names": ["comes0"], "uds_path": "vsock" });
    let first = |body: &mut Value, field: &str| body["machine"]["vcpus"][0][field].take();
    type Change = Box<dyn Fn(&mut Value) + Send + Sync>;
    let refusals: [(Value, Change, &str); 5] = [
        (json!({ "uds_path": "vsock" }), Box::new(|_| ()), "give one --tap for each"),
        (json!({ "host_dev_names": ["comes0"] }), Box::new(|_| ()), "give the destination a socket"),
        (
            own.clone(),
            Box::new(move |body| {
                let leaves = first(body, "cpuid").as_str().unwrap().replace("41757468", "41757469");
                body["machine"]["vcpus"][0]["cpuid"] = leaves.into();
            }),
            "AutienticAMD",
        ),
        (
            own.clone(),
            Box::new(|body| body["machine"]["vcpus"][0]["msrs"].as_array_mut().unwrap().push(json!([0xdead, 1]))),
            "MSR 0xdead",
        ),
        (own.clone(), Box::new(|body| body["config"]["pmem"][0]["read_only"] = false.into()), "writable pmem"),
    ];
    for (fields, change, cause) in refusals {
        let (to, receiving) = destination(fields);
        let wire = Wire::new(&to.path("door"), forging(change));
        for (status, body) in [begin_sending(&from, &wire.path, "PreCopy"), receiving].map(|call| answer(call).unwrap())
        {
            assert!(status == 400 && body["fault_message"].as_str().unwrap().contains(cause), "{cause}: {body}");
        }
        assert_eq!((from.count(), from.api.get("/migration")["memory_bytes"].as_u64()), (1, Some(0)));
        eventually("nothing is left", || disks(&to).is_empty() && !to.path("door").exists());
    }

    // A paused guest stays paused, and no file of the source's is needed.
    from.set_state("Paused");
    fs::remove_file(&image).unwrap();
    let (mut to, receiving) = destination(own);
    assert_eq!(
        [begin_sending(&from, &to.path("door"), "PreCopy"), receiving].map(|call| answer(call).unwrap().0),
        [200; 2]
    );
    assert_eq!((&to.api.get("/")["state"], to.api.get("/mmds")), (&json!("Paused"), json!({ "name": "kept" })));
    let config = to.api.get("/vm/config");
    assert_eq!(
        (&config["network-interfaces"][0]["host_dev_name"], &config["vsock"]["uds_path"]),
        (&json!("comes0"), &json!("vsock"))
    );
    assert!(fs::read(to.path(config["pmem"][0]["path_on_host"].as_str().unwrap())).unwrap() == noise(2 * MIB));
    to.set_state("Resumed");
    assert_eq!(to.count_up(), 2);
    assert!(from.console.wait().success());
    to.api.send("PUT /actions", json!({ "action_type": "Stop" }));
    to.console.wait();
    assert_eq!(disks(&to).len(), 1, "the pmem image goes, and the disk stays");
}

fn i12_post_copy_goes_on_after_a_broken_connection() {
    let (mut from, (mut to, receiving)) = (source(&[]), destination(json!({})));
    let (is_running, has_cut) = (AtomicBool::new(false), AtomicBool::new(false));
    // The first block after the hand-over is lost.
    let wire = Wire::new(&to.path("door"), move |frame| {
        is_running.fetch_or(message(frame).contains("Go"), SeqCst);
        !(is_running.load(SeqCst) && message(frame).contains("Parcel")) || has_cut.swap(true, SeqCst)
    });
    let sending = begin_sending(&from, &wire.path, "PostCopy");
    assert_eq!(answer(receiving).unwrap().0, 200);
    eventually("both wait", || phase(&to) == "Interrupted" && ["Interrupted", "InDoubt"].contains(&&*phase(&from)));
    for (guest, route, body) in [
        (&to, "PATCH /migration", json!({ "settle": "Here" })),
        (&from, "PATCH /migration", json!({ "settle": "There" })),
        (&from, "PATCH /vm", json!({ "state": "Resumed" })),
        (&from, "PUT /actions", json!({ "action_type": "Stop" })),
        (&to, "PUT /snapshot/create", json!({ "snapshot_path": "s", "mem_file_path": "m", "pause": true })),
    ] {
        assert_eq!(guest.api.call(route, &body.to_string()).0, 400, "{route} {body}");
    }
    wire.mend();
    assert_eq!(to.count_up(), 2);
    assert_eq!((answer(sending).unwrap().0, from.console.wait().success()), (200, true));
    assert_eq!((phase(&to), to.count_up()), ("Done".into(), 3));
}

fn i13_a_change_in_the_last_pause_is_refused_and_a_monitor_that_got_no_guest_can_boot_one() {
    let (idle, refused) = destination(json!({}));
    idle.api.send("PATCH /migration", json!({ "cancel": true }));
    assert_eq!(answer(refused).unwrap().0, 400);
    idle.start_counter(&[]).set_state("Paused");

    let from = source(&[
        ("PUT /network-interfaces/eth0", json!({ "iface_id": "eth0", "host_dev_name": "leaves1" })),
        ("PUT /mmds/config", json!({ "network_interfaces": ["eth0"], "version": "V2" })),
        ("PUT /mmds", json!({ "is": "old" })),
    ]);
    let (to, receiving) = destination(json!({ "host_dev_names": ["comes1"] }));
    let ((stalled, stall), (open, gate)) = (channel(), channel::<()>());
    let gate = Mutex::new(gate);
    let wire = Wire::new(&to.path("door"), move |frame| {
        !message(frame).contains("State") || stalled.send(()).is_err() || gate.lock().recv().is_err()
    });
    let sending = begin_sending(&from, &wire.path, "PreCopy");
    stall.recv().unwrap();
    let change = Api::begin(&from.path("api"), "PUT /mmds", &json!({ "is": "new" }));
    // Time for the call to be carried out, which it must not be.
    std::thread::sleep(std::time::Duration::from_secs(1));
    drop(open);
    assert_eq!([sending, receiving].map(|call| answer(call).unwrap().0), [200; 2]);
    assert!(answer(change).is_none_or(|(status, _)| status == 400));
    assert_eq!(to.api.get("/mmds"), json!({ "is": "old" }));
}
