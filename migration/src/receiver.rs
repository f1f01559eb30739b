//! The destination's side, step by step.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use guest_mm::{AddressSpace, Manifest, PageSet, Stock};
use parking_lot::RwLock;

use crate::cargo::{Delivery, Held};
use crate::custody::{Custody, Event};
use crate::door::Door;
use crate::message::{Cargo, LAPSE, Order, Purpose, Word};
use crate::migration::{Line, State};
use crate::post_copy::{Remote, RemoteSource};
use crate::stream::{BULK, STATE};
use crate::{Listener, Migration, Mode, Security, Stream};

/// How often a source hears how much lacks.
const BEAT: Duration = Duration::from_millis(250);
/// How long a source that has missed the last word can still come and hear it.
const LINGER: Duration = Duration::from_secs(600);

/// What the streams' threads share.
struct Shared {
    migration: Migration,
    /// Present while parcels may come. Each is unpacked under the lock.
    space: RwLock<Option<Arc<AddressSpace>>>,
    /// Relaxed: that lock orders it.
    parcels: AtomicU64,
    remote: Arc<Remote>,
    /// The source has been told of the verdict, as far as it can be. Relaxed: the migration's lock orders it.
    has_answered: AtomicBool,
}

impl Shared {
    fn take_parcels(&self, stream: &mut Stream) -> Result<()> {
        stream.wait_for(Duration::MAX);
        let (mut held, no_stock) = (Held::default(), Stock::default());
        loop {
            let (parcel, sent) = match held.receive(stream)? {
                Delivery::Parcel(parcel, sent) => (parcel, sent),
                Delivery::Coming(pages) => {
                    held.offer(stream, self.remote.stock.get().unwrap_or(&no_stock), pages)?;
                    continue;
                }
                Delivery::EndOfRound => {
                    stream.send(&Cargo::EndOfRound, &[])?;
                    continue;
                }
            };
            let space = self.space.read();
            space
                .as_ref()
                .context("the source has sent memory out of turn")?
                .unpack(&parcel)
                .context("cannot take the guest's memory")?;
            self.parcels.fetch_add(1, Relaxed);
            self.migration.lock().status.memory_bytes += sent;
        }
    }

    /// Says where this side stands, and hears the source, until that has heard the last word.
    fn exchange(&self, stream: &mut Stream) -> Result<()> {
        let migration = &self.migration;
        stream.wait_until(Arc::new(|| false));
        stream.wait_for(LAPSE);
        migration.wait_for(LAPSE, |state| state.custody != Custody::Receiving);
        loop {
            let word = migration.change(|state| {
                state.custody.word(if state.lacks_memory() { state.status.remaining_bytes } else { 0 })
            });
            let word = word.context("the VM is still being built")?;
            let sent = stream.send(&word, &[]);
            migration.change(|_| self.has_answered.fetch_or(word != Word::Ready, Relaxed));
            match word {
                // A source that has closed the stream may have said its word before.
                Word::Ready => match stream.receive()?.0 {
                    word @ (Word::Go | Word::Stay) => _ = migration.on(Event::Heard(word)),
                    word => bail!("the source breaks the protocol, with {word:?}"),
                },
                Word::Running { lacking: 1.. } => {
                    sent?;
                    ensure!(!migration.lock().is_over, "the VM has been stopped");
                    migration.wait_for(BEAT, |state| !state.lacks_memory());
                }
                Word::Running { .. } => loop {
                    match stream.receive()?.0 {
                        Word::Bye => {
                            migration.end();
                            return Ok(());
                        }
                        Word::Stay => {
                            tracing::error!("the guest has been settled here, and runs at the source too: stop one")
                        }
                        _ => {}
                    }
                },
                _ => return Ok(()),
            }
        }
    }

    fn serve_line(&self, mut stream: Stream, line: Line) {
        self.exchange(&mut stream).unwrap_or_else(|error| line.fail(&error));
    }

    fn admit(&self, mut stream: Stream, purpose: Purpose, offers: &mpsc::Sender<Stream>) {
        stream.longest_payload = if purpose == Purpose::Control { STATE } else { BULK };
        let mode = self.migration.lock().status.mode;
        match (purpose, mode) {
            (Purpose::Control, _) => _ = offers.send(stream),
            (Purpose::Verdict, _) => self.serve_line(stream, self.migration.line()),
            (_, Mode::PostCopy) => self.remote.add(stream, purpose),
            (_, Mode::PreCopy) => _ = self.take_parcels(&mut stream).map_err(|error| self.migration.fail(&error)),
        }
    }
}

/// After an error of any step the guest is the source's, which has been told as far as it can be.
pub struct Receiver {
    shared: Arc<Shared>,
    control: Stream,
    line: Line,
}

impl Receiver {
    /// Waits for a source, and returns what describes its machine. `spawn` starts the thread that listens, from which all others start.
    pub fn await_offer(
        migration: &Migration,
        (listener, security): (impl Listener, Security),
        spawn: impl FnOnce(Box<dyn FnOnce() + Send>) -> std::io::Result<()>,
    ) -> Result<(Self, Vec<u8>)> {
        let shared = Arc::new(Shared {
            migration: migration.clone(),
            space: RwLock::default(),
            parcels: 0.into(),
            remote: Remote::new(migration.clone()).into(),
            has_answered: false.into(),
        });
        let ((offers, offered), theirs) = (mpsc::channel(), shared.clone());
        let admit = move |stream, purpose| theirs.admit(stream, purpose, &offers);
        let door =
            Door { security, halt: migration.halt(), session: OnceLock::new(), greeters: Default::default(), admit };
        let started = spawn(Box::new(move || door.keep(listener))).context("cannot start a thread");
        started.inspect_err(|error| _ = migration.fail(error))?;
        let control = offered.recv().map_err(|_| migration.cause())?;
        let mut receiver = Self { shared, control, line: migration.line() };
        let machine = receiver.converse(|control| {
            control.wait_for(Duration::MAX);
            let (Order::Offer { mode }, machine) = control.receive()? else { bail!("the source has made no offer") };
            migration.lock().status.mode = mode;
            Ok(machine.into())
        })?;
        Ok((receiver, machine))
    }

    /// Lets the monitor judge the offer, or talk to the other.
    pub fn converse<T>(&mut self, talk: impl FnOnce(&mut Stream) -> Result<T>) -> Result<T> {
        talk(&mut self.control).map_err(|error| self.give_up(&error))
    }

    /// Returns the first cause.
    pub fn give_up(&mut self, error: &Error) -> Error {
        self.shared.migration.give_up(&mut self.control, error)
    }

    /// Takes the offer, with an `answer` for [`Sender::offer`](crate::Sender::offer).
    pub fn accept(&mut self, answer: &[u8]) -> Result<()> {
        self.converse(|control| control.send(&(), answer))
    }

    /// Has the source leave out each page that `stock` has too. It learns their hashes. Only the first call counts.
    pub fn draw_on(&mut self, stock: Stock) {
        self.shared.remote.stock.get_or_init(|| stock);
    }

    /// Fills a new `space`, and has `disks` take each of their rounds. Returns the machine's state, when the guest is paused.
    pub fn copy(
        &mut self,
        space: &Arc<AddressSpace>,
        mut disks: impl FnMut(&mut Stream) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let shared = self.shared.clone();
        self.converse(|control| {
            let is_post_copy = shared.migration.lock().status.mode == Mode::PostCopy;
            is_post_copy
                .then(|| space.check_sources())
                .transpose()
                .context("post-copy needs managed paging at the destination")?;
            *shared.space.write() = Some(space.clone());
            control.send(&(), &shared.remote.stock.get().map(|stock| stock.pages().to_bytes()).unwrap_or_default())?;
            loop {
                match control.receive()? {
                    (Order::Disks, _) => disks(control)?,
                    (Order::Awaited, pages) if is_post_copy => {
                        let pages = PageSet::from_bytes(pages).context("the source has named impossible pages")?;
                        shared.migration.lock().status.remaining_bytes = pages.size().bytes().max(1);
                        ensure!(shared.remote.awaited.set(pages).is_ok(), "the source has named its pages twice");
                    }
                    (Order::State { parcels }, state) if is_post_copy == shared.remote.awaited.get().is_some() => {
                        shared.space.write().take();
                        let have = shared.parcels.load(Relaxed);
                        ensure!(have == parcels, "the source has sent {parcels} blocks, and {have} have come");
                        return Ok(state.into());
                    }
                    _ => bail!("the source has spoken out of turn"),
                }
            }
        })
        .inspect_err(|_| _ = shared.space.write().take())
    }

    /// Gives that space the extents and the balloon of the state. In post-copy, touching it asks the source from here on.
    pub fn lay_out(&mut self, space: &AddressSpace, outline: &Manifest) -> Result<()> {
        let remote = self.shared.remote.clone();
        self.converse(|_| match remote.awaited.get() {
            Some(_) => Ok(space.await_from(outline, RemoteSource(remote))?),
            None => Ok(space.conform(outline)?),
        })
    }

    /// For a VM that is whole and paused. The source learns of that at the next step.
    pub fn into_handover(self) -> Handover {
        Handover { shared: self.shared, first: Some((self.control, self.line)) }
    }
}

/// A destination that has its VM.
pub struct Handover {
    shared: Arc<Shared>,
    first: Option<(Stream, Line)>,
}

impl Handover {
    /// Says that it is ready, and waits until it is known who runs the guest. While the connection is broken, that lasts until it is
    /// back, or the migration is [settled](Migration::settle) or [ended](Migration::end). It starts a thread.
    ///
    /// # Errors
    /// If the guest must not run here.
    pub fn await_verdict(&mut self) -> Result<()> {
        let (shared, migration) = (self.shared.clone(), &self.shared.migration);
        let (mut control, line) = self.first.take().expect("there is one verdict");
        if migration.on(Event::Built) != Custody::Ready {
            control.refuse(&format!("{:#}", migration.cause()));
            return Err(migration.cause());
        }
        let started =
            std::thread::Builder::new().name("migration".into()).spawn(move || shared.serve_line(control, line));
        // The source has not heard that it is ready.
        started.context("cannot start a thread").inspect_err(|_| _ = migration.on(Event::Told(crate::Side::There)))?;
        let is_decided = |state: &State| {
            !state.custody.is_undecided() && (state.lines == 0 || self.shared.has_answered.load(Relaxed))
        };
        migration.wait(|state| state.is_over || is_decided(state));
        // A VM that has been stopped in doubt never runs.
        if migration.on(Event::Told(crate::Side::There)) == Custody::Taken { Ok(()) } else { Err(migration.cause()) }
    }

    /// For a guest that runs: returns once it needs the source no more.
    ///
    /// # Errors
    /// If the host fails, or the migration is [ended](Migration::end). The VM must then be stopped.
    pub fn finish(&self, space: &AddressSpace) -> Result<()> {
        let remote = &self.shared.remote;
        remote.awaited.get().map_or(Ok(()), |_| remote.fetch_all(space))
    }

    /// Goes on listening until the source has heard the last word, or for ten minutes.
    pub fn linger(self) {
        let Shared { migration, remote, .. } = &*self.shared;
        migration.wait_for(LINGER, |state| state.is_over);
        migration.end();
        remote.clear();
    }
}
