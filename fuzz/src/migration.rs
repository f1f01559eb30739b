//! A hostile source, on a destination's control stream and on one for memory. The machine's state is the target `state`'s.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use bellows_migration::{Listener, Migration, Receiver, Security};
use guest_mm::*;
use serde_json::{Value, json};

use crate::Reached;
use crate::input::Input;

const PAGE: u64 = 4096;
const DISK: u64 = 64 * PAGE + 512;
/// In blocks. The first region ends inside its second.
const HOTPLUG: u64 = 2048;

struct Door(UnixListener);

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener for Door {
    fn accept(&self) -> io::Result<OwnedFd> {
        Ok(self.0.accept()?.0.into())
    }
}

/// Now and then it is damaged, before or after its checksum is taken.
fn frame(input: &mut Input<'_>, message: Value, payload: &[u8]) -> Vec<u8> {
    let mut message = json!({ "Ok": message }).to_string().into_bytes();
    input.one_in(200).then(|| input.damage(&mut message));
    let lengths = [message.len(), payload.len()].map(|length| (length as u32).to_le_bytes()).concat();
    let sum = crc32fast::hash(&[&lengths, &message, payload].concat()).to_le_bytes();
    let mut frame = [&lengths, &sum[..], &message, payload].concat();
    input.one_in(200).then(|| input.damage(&mut frame));
    frame
}

fn hello(input: &mut Input<'_>, purpose: &str) -> Vec<u8> {
    frame(input, json!({ "bellows_migration": 1, "session": "00".repeat(16), "purpose": purpose }), &[])
}

fn parcel(input: &mut Input<'_>) -> Vec<u8> {
    let usual = input.pick(&[0, 1, HOTPLUG]);
    let (block, bytes) = (input.mostly(usual, 30), if usual == 1 && !input.one_in(30) { 32 } else { 64 });
    let mut covered = vec![input.pick(&[0xff, 0x0f, 1]); bytes];
    covered.resize(64, 0);
    let mut data = vec![0; 64];
    data[input.index(bytes)] = input.byte() & if input.one_in(30) { 0xff } else { covered[0] };
    let backed = if input.one_in(2) { covered.clone() } else { data.clone() };
    let length = input.mostly(data.iter().map(|byte| u64::from(byte.count_ones()) * PAGE).sum(), 30).min(3 << 20);
    let (label, bytes) =
        (hex::encode([&block.to_le_bytes()[..], &covered, &data, &backed].concat()), input.filler(length as usize));
    if input.one_in(4) {
        let mut places = vec![None; bytes.len() / PAGE as usize];
        input.one_in(4).then(|| places.insert(input.index(places.len() + 1), input.one_in(2).then(|| input.byte())));
        return frame(input, json!({ "Remainder": { "label": label, "places": places } }), &bytes);
    }
    frame(input, json!({ "Parcel": label }), &bytes)
}

/// A round that is right as it is. Its layers have only zeros, whose digest is known, unless it writes.
fn disk_round(input: &mut Input<'_>, is_first: bool) -> Vec<u8> {
    let (id, bytes) = (if input.one_in(50) { "../other" } else { "data" }, input.mostly(DISK, 30));
    let mut notes = vec![(json!({ "Disk": { "id": id, "bytes": bytes } }), Vec::new())];
    let kind = if is_first != input.one_in(20) { "Raw" } else { "Sealed" };
    input.one_in(4).then(|| {
        notes.push((json!({ "Layers": [{ "Raw": input.below(3) }, { "Sealed": input.below(3) }] }), Vec::new()))
    });
    notes.push((json!({ "Begin": { kind: input.below(3) } }), Vec::new()));
    for _ in 0..input.below(3) {
        let usual = input.below(65) * PAGE;
        let (offset, length) = (input.mostly(usual, 20), input.mostly((DISK - usual).min(2 * PAGE), 20).min(3 << 20));
        notes.push((json!({ "Piece": { "offset": offset } }), input.filler(length as usize)));
        (!input.one_in(20)).then(|| {
            notes.push((json!({ "Zeros": { "offset": offset, "bytes": input.mostly(length, 20) } }), Vec::new()))
        });
    }
    notes.extend(
        [json!("Seal"), json!({ "Check": { "bytes": DISK, "sum": "00".repeat(8) } }), json!("End")]
            .map(|note| (note, Vec::new())),
    );
    input.one_in(20).then(|| notes.remove(input.index(notes.len())));
    let order = frame(input, json!("Disks"), &[]);
    order.into_iter().chain(notes.into_iter().flat_map(|(note, payload)| frame(input, note, &payload))).collect()
}

fn outline(input: &mut Input<'_>) -> Manifest {
    let mut range = |start: u64, pages| {
        let (start, pages) = (input.mostly(start, 10).saturating_mul(PAGE), input.mostly(pages, 10).min(1 << 40));
        PageRange::new(Gpa::new(start), ByteSize::from_pages(pages)).ok()
    };
    let mut outline = Manifest::default();
    outline.extents.extend(range(0, 768).map(|range| (range, Extent::Ram)));
    outline.extents.extend(range(HOTPLUG * 512, 100).map(|range| (range, Extent::ReadOnly)));
    outline.ballooned.unite(&PageSet::from_iter(range(3, 600).filter(|range| range.pages() < 10_000)));
    outline
}

/// Writes all that the destination takes, and waits until it has closed the stream.
fn play(mut stream: UnixStream, bytes: &[u8]) {
    let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    let _ = stream.read_to_end(&mut Vec::new());
}

/// The oracles: it ends, its address space keeps its books, and nothing but its own disk's folder is made, or left.
pub fn migration(bytes: &[u8]) -> Reached {
    let (mut input, folder, migration) = (Input::new(bytes), tempfile::tempdir().unwrap(), Migration::incoming());
    let range = |block: u64, pages| PageRange::new(Gpa::new(block << 21), ByteSize::from_pages(pages)).unwrap();
    let hotplug = Region { range: range(HOTPLUG, 1024), kind: RegionKind::Hotplug { slot: ByteSize::BLOCK } };
    let mut config =
        Config::new(vec![Region { range: range(0, 768), kind: RegionKind::Ram }, hotplug], NonZeroUsize::MIN);
    (config.paging, config.fault_scope) = (Some(Paging::Managed), FaultScope::User);
    let space = Arc::new(AddressSpace::new(&config, |error| panic!("{error}")).unwrap());

    let mode = if input.one_in(10) { "PostCopy" } else { "PreCopy" };
    let opening =
        [hello(&mut Input::new(&[]), "Control"), frame(&mut input, json!({ "Offer": { "mode": mode } }), b"machine")]
            .concat();
    let (parcels, rounds) = (input.below(4), input.below(3));
    let mut memory = hello(&mut input, "Bulk");
    (0..parcels).for_each(|_| memory.extend(parcel(&mut input)));
    memory.extend(frame(&mut input, json!("EndOfRound"), &[]));
    let mut rest = Vec::from_iter((0..rounds).flat_map(|round| disk_round(&mut input, round == 0)));
    let awaited = PageSet::from_iter([range(input.below(3), 9)]).to_bytes();
    ((mode == "PostCopy") != input.one_in(30)).then(|| rest.extend(frame(&mut input, json!("Awaited"), &awaited)));
    let count = input.mostly(if mode == "PreCopy" { parcels } else { 0 }, 30);
    rest.extend(frame(&mut input, json!({ "State": { "parcels": count } }), b"state"));
    let (word, outline) = (input.pick(&["Go", "Go", "Stay", "Bye"]), outline(&mut input));
    rest.extend(frame(&mut input, json!(word), &[]));

    let (path, disk) = (folder.path().join("door"), folder.path().join("disk"));
    let (door, mut disks, mut checked) =
        (Door(UnixListener::bind(&path).unwrap()), bellows_vmm::fuzzing::disks(&migration, &disk), 0);
    let connect = || UnixStream::connect(&path);
    let reached = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut control = connect()?;
            // The three answers are the same frame, and the last says that memory may come.
            let is_ready = control.write_all(&opening).and_then(|()| control.read_exact(&mut [0; 3 * 23])).is_ok();
            let _kept_open = is_ready.then(connect).transpose()?.map(|mut bulk| {
                // Its answers are to the greeting and to the end of the round. In post-copy it reads nothing unasked.
                let patience = Some(std::time::Duration::from_millis(50));
                bulk.set_read_timeout(patience).and_then(|()| bulk.set_write_timeout(patience))?;
                bulk.write_all(&memory).and_then(|()| bulk.read_exact(&mut [0; 23 + 31])).map(|()| bulk)
            });
            play(control, &rest);
            // Nobody else will come.
            migration.end();
            io::Result::Ok(())
        });
        let receive = || {
            let spawn = |door| std::thread::Builder::new().spawn(door).map(drop);
            let (mut receiver, _) = Receiver::await_offer(&migration, (door, Security::Plain), spawn).ok()?;
            receiver.accept(&[]).ok()?;
            let Ok(_) = receiver.copy(&space, |stream| disks(stream).map(|()| checked += 1)) else {
                return Some("a stream refused");
            };
            let Ok(()) = receiver.lay_out(&space, &outline) else { return Some("an outline refused") };
            Some(if receiver.into_handover().await_verdict().is_ok() { "a verdict" } else { "a state" })
        };
        // In post-copy a destination that runs the guest would go on saying what it lacks.
        (receive(), migration.end()).0
    });
    (migration.status().memory_bytes > 0).then(|| input.reach("a parcel placed"));
    ["a disk checked", "a layer over another"].into_iter().take(checked).for_each(|state| input.reach(state));
    drop(disks);
    assert!(std::fs::read_dir(&folder).unwrap().all(|entry| entry.unwrap().path() == path), "a file is left");
    assert_eq!((space.check_index().err(), space.audit().unwrap()), (None, None));
    input.end(reached.unwrap_or("an offer refused"))
}
