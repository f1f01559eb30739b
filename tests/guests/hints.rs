//! Free page hints: from Linux's driver, and from one in the shell that takes hinted pages back.

use bellows_tests::eventually;
use serde_json::{Value, json};
use virtio_bindings::virtio_mmio::*;

use crate::lab::{Guest, MIB, boot_source, config, with_balloon};
use crate::saved::{OnDisk, Saved, assert_refused};

crate::tests![
    hints_free_memory_and_shrink_a_snapshot,
    i1_a_guest_that_zeroes_its_hints_keeps_what_it_writes_meanwhile,
    i1_a_page_that_is_taken_back_before_its_hint_is_read_stays,
];

const START: &str = "PATCH /balloon/hinting/start";
/// What the device says once the guest may use the pages again.
const DONE: u64 = 1;

fn hinting(mib: u64, boot_args: &str) -> Value {
    let mut config = with_balloon(config(1, mib));
    (config["boot-source"], config["balloon"]["free_page_hinting"]) = (boot_source(boot_args), true.into());
    config["machine-config"]["track_dirty_pages"] = (!boot_args.contains("init_on_alloc=1")).into();
    config
}

#[track_caller]
fn await_status(guest: &Guest, host: u64, of_the_guest: u64) {
    let wanted = json!({ "host_cmd": host, "guest_cmd": of_the_guest });
    eventually(format!("the status is {wanted}"), || {
        assert_eq!(guest.api.get("/")["state"], "Running", "a batch's pause shows");
        guest.api.get("/balloon/hinting/status") == wanted
    });
}

fn hints_free_memory_and_shrink_a_snapshot() {
    let (mut guest, disk) = (Guest::boot(&hinting(256, "init_on_alloc=0")), OnDisk::new());
    assert_eq!(guest.api.get("/balloon/hinting/status"), json!({ "host_cmd": 0, "guest_cmd": null }));
    guest.shell("pattern fill /tmp/kept 8 && pattern fill /tmp/scratch 96 && rm /tmp/scratch");
    let [before, diff, after] = ["before", "diff", "after"].map(|name| Saved::at(&disk.folder, name));
    guest.api.send("PUT /snapshot/create", before.create(json!({ "pause": true })));
    let (size, resident) = (before.on_disk(), guest.host_bytes());

    guest.shell("pattern fill /tmp/later 4");
    guest.api.send(START, json!({ "acknowledge_on_stop": false }));
    await_status(&guest, 2, 0);
    assert!(guest.host_bytes() + 64 * MIB < resident, "{} MiB of {}", guest.host_bytes() / MIB, resident / MIB);
    // The run has read the log of writes, and the diff must have them all the same.
    guest.set_state("Paused");
    diff.write(&guest, "Diff");
    after.write(&guest, "Full");
    diff.lay_over(&before, usize::MAX);
    assert!(before.has_the_memory_of(&after) && after.on_disk() + 64 * MIB < size);
    guest.set_state("Resumed");
    assert_eq!(guest.api.call("PATCH /balloon/hinting/stop", "").0, 204);
    await_status(&guest, DONE, 0);
    drop(guest);

    // It was saved while it held the pages, and gets them back. Pagers must take `file` paging over for that.
    for paging in ["kernel", "auto"] {
        let mut guest = after.restore(paging, json!({}));
        guest.shell("pattern fill /tmp/scratch 96 && rm /tmp/scratch");
        if guest.api.get("/memory")["paging"] == "file" && !crate::conditions::has_userfaultfd() {
            return assert_refused(&guest, START, json!({}), "would read as the snapshot's");
        }
        assert_eq!(guest.api.call(START, "").0, 204);
        await_status(&guest, DONE, 0);
        assert!(guest.host_bytes() < 96 * MIB, "{} MiB", guest.host_bytes() / MIB);
        guest.shell("pattern check /tmp/kept 8 && pattern check /tmp/later 4");
    }
}

/// It writes to each page as it hints it, and so has all of its memory backed unless that is seen through.
fn i1_a_guest_that_zeroes_its_hints_keeps_what_it_writes_meanwhile() {
    let mut guest = Guest::boot(&hinting(256, "init_on_alloc=1"));
    let resident = guest.host_bytes();
    guest.api.send(START, json!({}));
    await_status(&guest, DONE, 0);
    assert!(guest.host_bytes() < resident + 16 * MIB, "{} MiB of {}", guest.host_bytes() / MIB, resident / MIB);

    // Its shrinker takes hinted pages back for the file.
    guest.api.send(START, json!({ "acknowledge_on_stop": false }));
    guest.shell("pattern fill /tmp/data 96");
    await_status(&guest, 3, 0);
    guest.shell("pattern check /tmp/data 96");
}

/// Linux leaves 1 MiB from here on to the shell.
const SPARE: u64 = 64 * MIB;
const BALLOON: u64 = 0xc000_1000;
const HINTS: u32 = 2;

/// The commands that write these words.
fn pokes(words: impl IntoIterator<Item = (u64, u32)>) -> Vec<String> {
    words.into_iter().map(|(at, word)| format!("devmem {at:#x} 32 {word:#x}")).collect()
}

fn i1_a_page_that_is_taken_back_before_its_hint_is_read_stays() {
    let mut guest = Guest::boot(&hinting(128, &format!("iomem=relaxed memmap=1M${SPARE:#x}")));
    guest.shell("rmmod virtio_balloon");
    assert_refused(&guest, START, json!({}), "has not started its virtio_balloon driver");
    let run =
        |guest: &mut Guest, commands: Vec<String>| commands.chunks(16).for_each(|it| _ = guest.shell(&it.join("&&")));
    let register = |offset: u32, value: u32| (BALLOON + u64::from(offset), value);
    let page = |number: u64| SPARE + number * 4096;
    // Each queue has a page, with its descriptors first.
    let [available, used] = [0x400, 0x800];
    let queue = |number: u32| {
        let at = page(number.into()) as u32;
        let places = [
            (VIRTIO_MMIO_QUEUE_DESC_LOW, at),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, at + available),
            (VIRTIO_MMIO_QUEUE_USED_LOW, at + used),
        ];
        [(VIRTIO_MMIO_QUEUE_SEL, number), (VIRTIO_MMIO_QUEUE_NUM, 4)]
            .into_iter()
            .chain(places)
            .chain([(VIRTIO_MMIO_QUEUE_READY, 1)])
    };
    let features = [(1, 1), (0, 1 << 3)]
        .map(|(half, bits)| [(VIRTIO_MMIO_DRIVER_FEATURES_SEL, half), (VIRTIO_MMIO_DRIVER_FEATURES, bits)]);
    let status = |bits: &[u32]| Vec::from_iter(bits.iter().map(|&bits| (VIRTIO_MMIO_STATUS, bits)));
    let start =
        [status(&[0, 1, 3]), features.concat(), status(&[11]), (0..=HINTS).flat_map(queue).collect(), status(&[15])];
    run(&mut guest, pokes(start.concat().into_iter().map(|(offset, value)| register(offset, value))));

    // The run's number, three pages, and the end.
    let ([number, stop], [free, taken_back, also_free]) = ([page(3), page(3) + 4], [4, 5, 6].map(page));
    let buffers = [(number, 4, 0), (free, 3 * 4096, 2), (stop, 4, 0)];
    let descriptors = (page(HINTS.into())..).step_by(16).zip(buffers);
    run(
        &mut guest,
        pokes(
            descriptors
                .flat_map(|(at, (address, bytes, flags))| [(at, address as u32), (at + 8, bytes), (at + 12, flags)]),
        ),
    );
    let ring = page(HINTS.into()) + u64::from(available);
    run(
        &mut guest,
        pokes([(number, 2), (free, 7), (taken_back, 7), (also_free, 7), (ring + 4, 1 << 16), (ring + 8, 2)]),
    );

    guest.api.send(START, json!({}));
    run(&mut guest, pokes([(ring, 3 << 16), (taken_back, 9), register(VIRTIO_MMIO_QUEUE_NOTIFY, HINTS)]));
    await_status(&guest, DONE, 0);
    let found = [free, taken_back, also_free].map(|at| guest.shell(&format!("devmem {at:#x}")));
    assert_eq!(found, ["0x00000000", "0x00000009", "0x00000000"]);
}
