//! Hands guest memory to a page-fault handler as Firecracker does, checks what that serves, and notices its end.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::Builder;
use std::time::{Duration, Instant};

use bellows_arch::layout::SNAPSHOT_STAMP;
use bellows_confine::content::Stamp;
use bellows_confine::poll::is_ready;
use bellows_confine::{process, relay, socket};
use guest_mm::handler::MappedRegion;
use guest_mm::{AddressSpace, ByteSize, Damage, Gfn, Gpa};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, pidfd_open};
use serde_json::json;
use vm_memory::Bytes;

use super::State;
use crate::error::{file_call, host_call, unusable};
use crate::{Error, SnapshotError};

/// A handshake that starts with this white space, which every other handler skips, asks `bellows pager` for its
/// file. It also promises that the connection lasts for as long as the monitor needs pages.
pub(crate) const ASKS_FOR_FILE: &str = "\t\r\n\t";
/// The pager's answer, with the descriptor. It comes before the first page.
pub(crate) const HERE_IS_FILE: &[u8] = b"bellows pager\n";

const TICK: Duration = Duration::from_millis(100);
/// For how long the faults of a handler that seems to have gone must lie unread. It may have handed them on.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a load waits for one page.
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);

type Page = [u8; ByteSize::PAGE.bytes() as usize];

pub(super) struct Handler {
    path: PathBuf,
    socket: UnixStream,
    /// The process that listened, if this one can see it.
    process: Option<OwnedFd>,
    /// What `bellows pager` has sent, until it has been checked.
    file: Option<File>,
    is_pager: bool,
    /// Since when faults have lain unread, and how much memory was resident then.
    unread: Option<(Instant, ByteSize)>,
    faults_repeated: Option<Instant>,
}

impl Handler {
    /// The monitor connects by itself, since handlers find its process by the connection.
    pub(super) fn connect(path: &Path) -> Result<Self, SnapshotError> {
        let explain = |cause: io::Error| {
            let fix = "from the emulated host that needs both in one `bellows emulate -- sh -c ...`";
            if relay::has_moved() { io::Error::new(cause.kind(), format!("{cause}; {fix}")) } else { cause }
        };
        let socket = socket::connect(path).map_err(explain).map_err(file_call("reach the handler at", path))?;
        let process = process::peer(&socket).and_then(|id| pidfd_open(id, PidfdFlags::empty()).ok());
        Ok(Self {
            path: path.into(),
            socket,
            process,
            file: None,
            is_pager: false,
            unread: None,
            faults_repeated: None,
        })
    }

    fn refuse(&self, flaw: impl ToString) -> Error {
        unusable("page-fault handler", &self.path, flaw).into()
    }

    /// Sends the handshake, and checks what can be checked: all of the pager's file, and a few pages of any other
    /// handler. After an error the space is of no use.
    pub(super) fn take_on(&mut self, space: &AddressSpace, state: &State) -> Result<(), Error> {
        self.send_regions(space)?;
        let stamp_at = Gpa::from(SNAPSHOT_STAMP);
        let mut found = Stamp::default();
        self.read(space, state, &[stamp_at.gfn()], |_, page| {
            found
                .0
                .copy_from_slice(&page[(stamp_at.get() - stamp_at.gfn().gpa().get()) as usize..][..size_of::<Stamp>()]);
        })?;
        let mut damage = (found != state.moment.stamp).then_some(Damage::Contents(stamp_at));
        if damage.is_none() && !self.is_pager {
            let manifest = &state.manifest;
            let is_held = |page: Gfn| manifest.data.contains(page) && !manifest.ballooned.contains(page);
            let (pages, sums): (Vec<_>, Vec<_>) = manifest.witnesses.iter().copied().filter(|it| is_held(it.0)).unzip();
            self.read(space, state, &pages, |place, page| {
                if crc32fast::hash(page) != sums[place] {
                    damage.get_or_insert(Damage::Contents(pages[place].gpa()));
                }
            })?;
        }
        damage.map_or(Ok(()), |damage| Err(self.refuse_memory(state, &damage, Some(found))))
    }

    fn refuse_memory(&self, state: &State, damage: &Damage, found: Option<Stamp>) -> Error {
        self.refuse(format!("its memory file is wrong: {}", state.content().cause_of(damage, found)))
    }

    fn send_regions(&self, space: &AddressSpace) -> Result<(), SnapshotError> {
        let regions = space.mapped_regions().into_iter().map(|MappedRegion { address, size, offset, page_size }| {
            // The last field has always been in bytes.
            json!({
                "base_host_virt_addr": address, "size": size.bytes(), "offset": offset,
                "page_size": page_size.bytes(), "page_size_kib": page_size.bytes(),
            })
        });
        let message = format!("{ASKS_FOR_FILE}{}", json!(Vec::from_iter(regions)));
        let uffd = space.handlers_userfaultfd().expect("the paging is external");
        socket::send_with(&self.socket, message.as_bytes(), uffd).map_err(file_call("greet the handler at", &self.path))
    }

    /// Gives `take` each of the pages with its place in the list. Another thread touches them, since no answer may come.
    fn read(
        &mut self,
        space: &AddressSpace,
        state: &State,
        pages: &[Gfn],
        mut take: impl FnMut(usize, &Page),
    ) -> Result<(), Error> {
        let (sender, arrivals) = mpsc::channel::<Page>();
        let touch = move || {
            for page in pages {
                let mut bytes: Page = [0; _];
                space.host_memory().read_slice(&mut bytes, page.gpa().into()).expect("the manifest was checked");
                let _ = sender.send(bytes);
            }
        };
        std::thread::scope(|scope| {
            Builder::new().name("probe".into()).spawn_scoped(scope, touch).map_err(host_call("start a thread"))?;
            let result = (0..pages.len())
                .try_for_each(|place| self.await_page(space, state, &arrivals).map(|page| take(place, &page)));
            result.or_else(|error| space.abandon_handler().map_err(Error::from).and(Err(error)))
        })
    }

    fn await_page(
        &mut self,
        space: &AddressSpace,
        state: &State,
        arrivals: &mpsc::Receiver<Page>,
    ) -> Result<Page, Error> {
        let start = Instant::now();
        loop {
            let arrival = arrivals.recv_timeout(TICK);
            self.listen();
            if let Some(file) = self.file.take() {
                state
                    .content()
                    .check(&file)
                    .map_err(|damage| self.refuse_memory(state, &damage, Stamp::of(&file).ok()))?;
            }
            match arrival {
                Ok(page) => return Ok(page),
                Err(RecvTimeoutError::Timeout) if start.elapsed() < PAGE_TIMEOUT => self.check_alive(space)?,
                Err(_) => return Err(self.refuse(format!("it has served no page for {PAGE_TIMEOUT:?}"))),
            }
        }
    }

    /// Takes what the handler has sent, if anything.
    fn listen(&mut self) {
        let mut text = [0; HERE_IS_FILE.len()];
        if is_ready(&self.socket, PollFlags::IN)
            && let Ok(mut received) = process::receive(&self.socket, &mut text)
            && text[..received.len] == *HERE_IS_FILE
        {
            self.file = received.descriptors.pop().map(File::from);
            self.is_pager = self.file.is_some();
        }
    }

    /// What must be readable or hung up before the handler can have gone. Other handlers than the pager may close
    /// the connection and serve on.
    fn signs_of_end(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let process = self.process.iter().filter(|_| !self.is_pager).map(|it| (it.as_fd(), PollFlags::IN));
        [(self.socket.as_fd(), PollFlags::empty())].into_iter().chain(process)
    }

    /// Returns when `stop` is hung up, or fails as [`Self::check_alive`] does. It sleeps while the handler is there.
    pub(super) fn watch(&mut self, space: &AddressSpace, stop: &UnixStream) -> Result<(), Error> {
        let tick = Timespec::try_from(TICK).expect("it is short");
        loop {
            let awaited = self.signs_of_end().find(|&(sign, events)| !is_ready(sign, events));
            let awaited = awaited.map(|(sign, events)| PollFd::from_borrowed_fd(sign, events));
            let timeout = awaited.is_none().then_some(&tick);
            let mut events = Vec::from_iter([PollFd::new(stop, PollFlags::empty())].into_iter().chain(awaited));
            if poll(&mut events, timeout).is_ok() && !events[0].revents().is_empty() {
                return Ok(());
            }
            self.check_alive(space)?;
        }
    }

    /// Fails once the handler has gone and the guest waits for it. Call it every [`TICK`].
    fn check_alive(&mut self, space: &AddressSpace) -> Result<(), Error> {
        if !self.signs_of_end().all(|(sign, events)| is_ready(sign, events)) {
            return Ok(());
        }
        if !space.has_unread_events()? {
            self.unread = None;
            if self.faults_repeated.is_none_or(|then| then.elapsed() > UNREAD_TIMEOUT) {
                self.faults_repeated = Some(Instant::now());
                space.repeat_faults()?;
            }
            return Ok(());
        }
        if self.unread.is_some_and(|(since, _)| since.elapsed() < UNREAD_TIMEOUT) {
            return Ok(());
        }
        // A busy handler always has faults waiting too, but memory comes in.
        let resident = space.host_resident()?;
        match self.unread.replace((Instant::now(), resident)) {
            Some((_, before)) if before == resident => {
                Err(self.refuse("it has gone, and the guest needs memory from it"))
            }
            _ => Ok(()),
        }
    }
}
