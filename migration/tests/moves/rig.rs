//! The two sides, as a monitor drives them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_migration::*;
use guest_mm::{AddressSpace, ByteSize, Extent, Gpa, Manifest, PageRange, PageSet, Stock};

use crate::guest::Machine;

pub struct Door(pub UnixListener);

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

#[track_caller]
pub fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Its downtime is long enough for any machine.
pub fn plan(mode: Mode) -> Plan {
    Plan { mode, downtime: Duration::from_secs(100), streams: 2, express_streams: 1, is_local: false }
}

type Outline = (Vec<[u64; 2]>, Vec<u8>);

/// After any other error of a source's, its guest runs.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Abandoned(String);

/// Its state is its outline.
pub fn send(
    migration: &Migration,
    (path, security): (&Path, Security),
    plan: Plan,
    machine: &mut Machine,
) -> Result<()> {
    let (dial, space) = (|| UnixStream::connect(path).map(Into::into), machine.space.clone());
    let (mut sender, answer) = Sender::offer(migration, (&dial, security), plan, b"offer")?;
    assert_eq!(answer, b"answer");
    sender.copy(&space, machine, &mut ())?;
    let outline = space.outline();
    let extents = outline.extents.iter().map(|(range, _)| [range.start().get(), range.size().bytes()]);
    let state = serde_json::to_vec::<Outline>(&(extents.collect(), outline.ballooned.to_bytes()))?;
    match sender.hand_over(&space, machine, &state) {
        Outcome::Moved => Ok(()),
        Outcome::Stayed(cause) => Err(cause),
        Outcome::Abandoned(cause) => Err(Abandoned(cause.to_string()).into()),
    }
}

/// Returns once the guest may run.
pub fn receive(migration: &Migration, link: (UnixListener, Security), space: &Arc<AddressSpace>) -> Result<Handover> {
    receive_with(None, migration, link, space)
}

fn receive_with(
    stock: Option<Stock>,
    migration: &Migration,
    link: (UnixListener, Security),
    space: &Arc<AddressSpace>,
) -> Result<Handover> {
    let spawn = |door| std::thread::Builder::new().spawn(door).map(drop);
    let (mut receiver, offer) = Receiver::await_offer(migration, (Door(link.0), link.1), spawn)?;
    assert_eq!(offer, b"offer");
    receiver.accept(b"answer")?;
    stock.into_iter().for_each(|stock| receiver.draw_on(stock));
    let (extents, ballooned): Outline = serde_json::from_slice(&receiver.copy(space, |_| Ok(()))?)?;
    let extent =
        |[start, bytes]: [u64; 2]| (PageRange::new(Gpa::new(start), ByteSize::new(bytes)).unwrap(), Extent::Ram);
    let mut outline = Manifest::default();
    (outline.extents, outline.ballooned) =
        (extents.into_iter().map(extent).collect(), PageSet::from_bytes(&ballooned).unwrap());
    receiver.lay_out(space, &outline)?;
    let mut handover = receiver.into_handover();
    handover.await_verdict().map(|()| handover)
}

/// A whole migration that must succeed, on a direct connection. `meanwhile` runs the guest at the destination, beside the rest of
/// a post-copy. Returns the source's figures.
pub fn migrate(plan: Plan, machine: &mut Machine, to: &Arc<AddressSpace>, meanwhile: impl FnOnce() + Send) -> Status {
    migrate_with(None, plan, machine, to, meanwhile)
}

pub fn migrate_with(
    stock: Option<Stock>,
    plan: Plan,
    machine: &mut Machine,
    to: &Arc<AddressSpace>,
    meanwhile: impl FnOnce() + Send,
) -> Status {
    let (folder, outgoing) = (tempfile::tempdir().unwrap(), Migration::outgoing());
    let path = folder.path().join("door");
    let listener = UnixListener::bind(&path).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let handover = receive_with(stock, &Migration::incoming(), (listener, Security::Plain), to).unwrap();
            scope.spawn(meanwhile);
            handover.finish(to).unwrap();
            handover.linger();
        });
        send(&outgoing, (&path, Security::Plain), plan, machine).unwrap();
    });
    assert!(machine.is_paused());
    outgoing.status()
}
