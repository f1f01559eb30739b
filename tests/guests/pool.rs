//! Many guests in one budget, and limits and hibernation on guests that were started without them.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use bellows_tests::{Process, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::lab::{Cgroup, Guest, MIB, Tmpfs, busybox, config, sized};
use crate::sandbox::{Sandbox, finish};

crate::tests![
    i7_clones_take_turns_in_a_pool_that_is_killed_and_started_again[Userfaultfd],
    a_pool_takes_an_orchestrators_guest_and_one_with_a_full_store_loses_nothing[Userfaultfd],
    a_restored_guest_and_a_clone_take_a_limit_and_hibernate[Userfaultfd],
];

fn start_pool(sandbox: &Sandbox, command: Command, guests: usize) -> Process {
    let mut pool = Process::spawn(command);
    pool.expect_message("is up, with");
    eventually("it has its guests", || report(sandbox)["guests"].as_array().unwrap().len() == guests);
    pool
}

fn report(sandbox: &Sandbox) -> Value {
    serde_json::from_str(&sandbox.say("pool --json")).unwrap()
}

/// The guests have no balloon, so nothing rests on their good will.
fn i7_clones_take_turns_in_a_pool_that_is_killed_and_started_again() {
    let (count, data, budget) = sized((5, 24, 176), (20, 32, 448));
    // The stores' cache counts, and a tmpfs would be nothing else.
    let (sandbox, cgroup, stores) =
        (Sandbox::new(), Cgroup::new("pool"), TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    fs::write(cgroup.0.join("memory.max"), (budget * MIB).to_string()).unwrap();
    let pool =
        |guests| start_pool(&sandbox, cgroup.holding(sandbox.command(&format!("pool --memory {budget}M"))), guests);
    let mut running = pool(0);
    let run = format!("run --pool --cold-path {} --detach --name parent -- sleep 99999", stores.path().display());
    let started = finish(&mut cgroup.holding(sandbox.command(&run)), &[]);
    assert_eq!(started.status, 0, "{}", started.errors);
    sandbox.say("exec --id parent pattern fill /tmp/common 4");
    sandbox.say(&format!("fork --id parent --count {count}"));
    sandbox.say("stop --id parent");

    let clones = Vec::from_iter((1..=count).map(|number| format!("vm{number}")));
    let check = |id: &String| {
        sandbox.say(&format!("exec --id {id} $ pattern check /tmp/{id} {data} && pattern check /tmp/common 4"));
    };
    let shares = || Vec::from_iter(clones.iter().map(|id| sandbox.api(id).figure("share_mib")));
    for id in &clones {
        sandbox.say(&format!("exec --id {id} pattern fill /tmp/{id} {data}"));
    }
    let (first, rest) = clones.split_at(count / 2);
    first.iter().for_each(check);

    running.signal(Signal::KILL);
    running.wait();
    // The one that ran last still has the room to. An order that was on its way has arrived by the end of that.
    check(&first[first.len() - 1]);
    let (last, layers) = (shares(), sandbox.api("vm1").get("/memory/demand")["layers"][0]["bytes"].as_u64().unwrap());
    assert!(last.iter().sum::<u64>() * MIB + layers < budget * MIB, "{last:?} beside {layers} bytes");
    check(&first[first.len() - 1]);
    assert_eq!(shares(), last);

    let _running = pool(count);
    rest.iter().chain(first.first()).for_each(check);
    let (about, events) = (report(&sandbox), fs::read_to_string(cgroup.0.join("memory.events")).unwrap());
    println!("emulated: {}\nthe cgroup's {}", sandbox.say("pool"), events.replace('\n', ", "));
    assert!(events.contains("\noom 0\n") && events.contains("\noom_kill 0\n"), "{events}");
    // They could not all have stayed, and the layer counts once.
    assert!(layers + count as u64 * data * MIB > budget * MIB - about["overhead_bytes"].as_u64().unwrap());
    assert!(about["layers_bytes"] == layers && about["used_bytes"].as_u64() <= Some(budget * MIB), "{about}");
    sandbox.say("stop --all");
    eventually("the pool is empty", || report(&sandbox)["guests"] == json!([]));
}

fn a_pool_takes_an_orchestrators_guest_and_one_with_a_full_store_loses_nothing() {
    let (sandbox, small) = (Sandbox::new(), Tmpfs::new("2m"));
    busybox("ip link set lo up");
    sandbox.assert_fails("run --pool -- true", 1, "no pool is running");
    let pool = start_pool(&sandbox, sandbox.command("pool --memory 96M --metrics 127.0.0.1:9418"), 0);
    sandbox.assert_fails("pool --memory 1G", 1, "a pool is running already");

    let mut settings = config(1, 160);
    settings["memory"]["cold_path"] = json!(small.path());
    let mut guest = Guest::boot(&settings);
    guest.shell("pattern fill /tmp/data 16");
    let add = format!("pool --add {}", guest.path("api").display());
    sandbox.assert_fails(&format!("{add} --floor 95M"), 1, "the floor does not fit into the pool");
    assert!(guest.api.get("/memory")["share_mib"].is_null());
    sandbox.say(&format!("{add} --floor 64M"));
    sandbox.say(&format!("{add} --weight 3"));
    sandbox.assert_fails(&format!("{add} --floor 95M"), 1, "the floor does not fit into the pool");
    sandbox.assert_fails("run --pool --floor 32M -- true", 1, "beside 64 MiB of other floors");

    // The guest has more than the pool, and its store takes next to none of that.
    guest.console.expect_message("the guest is paused, since the cold store is full");
    eventually("the pool shows that", || report(&sandbox)["guests"][0]["stalled"] == true);
    small.resize("256m");
    guest.shell("pattern check /tmp/data 16");
    eventually("it is within the budget", || report(&sandbox)["used_bytes"].as_u64() <= Some(96 * MIB));
    assert!((64..96).contains(&guest.api.figure("share_mib")));

    let ask = |request: &str| {
        let (mut port, mut answer) = (TcpStream::connect("127.0.0.1:9418").unwrap(), String::new());
        write!(port, "{request} HTTP/1.0\r\n\r\n")
            .and_then(|()| port.read_to_string(&mut answer))
            .map(|_| answer)
            .unwrap()
    };
    let (metrics, socket) = (ask("GET /metrics"), guest.path("api"));
    let weight = format!("_guest_weight{{vm=\"anonymous-instance\",api_sock=\"{}\"}} 3\n", socket.display());
    assert!(metrics.contains(&weight) && metrics.contains("\nbellows_pool_guests 1\n"), "{metrics}");
    assert!(["PUT /guests", "GET /"].map(ask).iter().all(|answer| answer.contains("no such route")));

    guest.api.send("PATCH /memory", json!({ "share_mib": 0 }));
    eventually("it has left", || report(&sandbox)["guests"] == json!([]));
    drop(pool);
    let _pool = start_pool(&sandbox, sandbox.command("pool --memory 96M"), 0);
    assert!(fs::read_to_string(sandbox.at("pool.guests")).unwrap().contains(r#""sponsor":0"#));
    guest.shell("pattern check /tmp/data 16");
}

fn a_restored_guest_and_a_clone_take_a_limit_and_hibernate() {
    let sandbox = Sandbox::new();
    sandbox.say("run --detach --name parent $ pattern fill /tmp/old 16; sleep 99999");
    eventually("it has its data", || sandbox.attempt("exec pattern check /tmp/old 16").status == 0);
    sandbox.say("snapshot saved");
    sandbox.say("fork");
    sandbox.say("stop --id parent");
    sandbox.say("restore saved --detach --id restored");
    let can_share = guest_mm::can_limit_clones(guest_mm::FaultScope::Kernel);
    for id in ["restored", "vm1"] {
        let (api, check) =
            (sandbox.api(id), format!("exec --id {id} $ pattern check /tmp/old 16 && pattern check /tmp/new 12"));
        sandbox.say(&format!("exec --id {id} pattern fill /tmp/new 12"));
        if id == "vm1" && !can_share {
            sandbox.assert_fails("resize --id vm1 --limit 24M", 1, "fork it with a limit");
            continue;
        }
        sandbox.say(&format!("resize --id {id} --limit 24M"));
        sandbox.say(&check);
        assert!(api.figure("private_bytes") <= 24 * MIB);
        assert_eq!(api.figure("shared_bytes") >= 16 * MIB, can_share);

        sandbox.say(&format!("resize --id {id} --limit none"));
        sandbox.say(&check);
        api.send("PATCH /memory", json!({ "hibernate_after_s": 2 }));
        // Answering keeps the monitor busy, and not the guest.
        eventually("it hibernates while it is watched", || {
            (0..10).all(|_| api.get("/memory/map").is_object())
                && api.get("/memory")["hibernating"] == true
                && api.figure("cold_bytes") >= 12 * MIB
        });
        api.send("PATCH /memory", json!({ "hibernate_after_s": 0 }));
        assert_eq!(api.call("PUT /memory/hibernate", "").0, 200);
        let cold = api.figure("cold_bytes");
        // This command touches none of the data.
        sandbox.say(&format!("exec --id {id} true"));
        assert_eq!(api.get("/memory")["hibernating"], false);
        eventually("what it used last is back", || api.figure("cold_bytes") < cold - 10 * MIB);
        sandbox.say(&check);
    }
    let status = sandbox.say("status");
    assert!(status.contains("total: 2 guests have 320 MiB") && status.contains("  private  "), "{status}");
}
