//! Every fuzz target on seeded noise, which must reach the target's deep states.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use bellows_fuzz::Reached;

/// For one input, on a machine that is busy with other tests.
const TIMEOUT: Duration = Duration::from_secs(60);
/// What every virtio device must get to.
const VIRTIO: [&str; 6] = [
    "a proper request",
    "a flawed request",
    "a broken queue",
    "a restore",
    "a forged state taken",
    "a forged state refused",
];

/// Runs `target` on so many inputs of so many bytes.
fn run(target: fn(&[u8]) -> Reached, inputs: u64, len: usize, states: &[&str]) {
    let (report, reports) = mpsc::channel();
    std::thread::spawn(move || {
        for seed in 0..inputs {
            let mut bytes = vec![0; len];
            fastrand::Rng::with_seed(seed).fill(&mut bytes);
            report.send(target(&bytes)).unwrap();
        }
    });
    let mut reached = Reached::new();
    for seed in 0..inputs {
        match reports.recv_timeout(TIMEOUT) {
            Ok(more) => reached.extend(more),
            Err(RecvTimeoutError::Timeout) => panic!("seed {seed} hangs"),
            Err(RecvTimeoutError::Disconnected) => panic!("seed {seed} fails"),
        }
    }
    let missed = Vec::from_iter(states.iter().filter(|&state| !reached.contains(state)));
    assert!(missed.is_empty(), "no input has reached {missed:?}, only {reached:?}");
}

fn run_device(target: fn(&[u8]) -> Reached, states: &[&str]) {
    run(target, 60, 2000, &[&VIRTIO, states].concat());
}

#[test]
fn i9_balloon() {
    run_device(
        bellows_fuzz::balloon,
        &["a discard cancelled", "pages freed", "a whole block", "statistics", "a report"],
    );
}

#[test]
fn i9_block() {
    run_device(bellows_fuzz::block, &["a read", "a read through io_uring", "a write"]);
}

#[test]
fn i9_entropy() {
    run_device(bellows_fuzz::entropy, &["a long request"]);
}

#[test]
fn i9_mem() {
    run_device(bellows_fuzz::mem, &["mixed blocks", "an unplug", "a plug declined", "an error"]);
}

#[test]
fn i9_pmem() {
    run_device(bellows_fuzz::pmem, &["a flush", "another request"]);
}

#[test]
fn i9_net() {
    run_device(bellows_fuzz::net, &["a frame sent", "a frame received", "a frame in several buffers", "a large frame"]);
}

#[test]
fn i9_mmds() {
    let statuses = ["HTTP/1.1 200", "HTTP/1.1 400", "HTTP/1.1 401"];
    let others = ["an address resolved", "a reset", "a close", "no room for a connection"];
    run(bellows_fuzz::mmds, 1000, 1000, &[&statuses[..], &others].concat());
}

#[test]
fn i9_vsock() {
    let calls = ["a call from the host", "a call from the guest", "a shutdown"];
    run(bellows_fuzz::vsock, 400, 2000, &[&VIRTIO[..], &calls, &["data for the guest", "data for the host"]].concat());
}

#[test]
fn i9_mmio() {
    run(bellows_fuzz::mmio, 100, 3000, &["features taken", "a start refused", "a start by registers", "a restore"]);
}

#[test]
fn i9_arena_calls() {
    run(bellows_fuzz::arena, 60, 1500, &["a map", "a free", "a protect", "no room", "a record ignored"]);
}

#[test]
fn i9_serial_port_and_keyboard() {
    run(bellows_fuzz::ports, 200, 2000, &["input held back", "keys refused", "a forged state taken"]);
}

#[test]
fn kernels_and_initrds() {
    let refusals = ["an image refused", "a plan refused", "a load refused", "a payload refused"];
    run(bellows_fuzz::kernel, 2000, 200, &[&refusals[..], &["a PVH entry", "an ELF entry", "a bzImage"]].concat());
}

#[test]
#[cfg(feature = "monitor")]
fn config_files() {
    run(bellows_fuzz::config, 3000, 200, &["a config taken", "a line named", "a value refused"]);
}

#[test]
#[cfg(feature = "monitor")]
fn api_bodies() {
    run(bellows_fuzz::api, 100, 1000, &["a call refused", "a section set"]);
}

#[test]
#[cfg(feature = "monitor")]
fn state_files() {
    let states = ["a damaged file", "a forged file refused", "a forged file taken", "a device restored"];
    run(bellows_fuzz::state, 600, 300, &states);
}

#[test]
#[cfg(feature = "monitor")]
fn migration_streams() {
    let states = [
        "a parcel placed",
        "a stream refused",
        "a disk checked",
        "a layer over another",
        "a state",
        "an outline refused",
        "a verdict",
    ];
    run(bellows_fuzz::migration, 300, 400, &states);
}
