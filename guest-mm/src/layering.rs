//! A fork's capture: one more layer, with what has changed since the layers below.
//!
//! Threads: whoever holds a [`NewLayer`] copies, and between two blocks listens to the clones.
//! Guarantee: a clone is told of a block only once all of its pages are in the layer (I12).

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};

use crate::addr::BlockId;
use crate::capture::{Capture, Captures};
use crate::host::{Advice, BLOCK, Mapping, PAGE};
use crate::mask::Mask;
use crate::memory_file::{Entry, FileLayout, Layer, differing, nonzero, room_above};
use crate::{BlockPages, ByteSize, Error, Gfn, Layers, Manifest, Pace, PageRange, PageSet, Sink};

const SAMPLES: u64 = 64;

/// Reads the data among the pages of `mask` to their places in a block's worth of bytes.
fn read_below(below: &Layers, layout: &FileLayout, block: BlockId, mask: Mask, into: &mut [u8]) -> io::Result<()> {
    below.locate(block, mask, |file, run| {
        let part = &mut into[run.first().offset() * PAGE..][..run.size().bytes() as usize];
        file.read_exact_at(part, layout.offset(run.first()))
    })
}

/// How much of what is `dirty` differs from `below`, by a sample. KVM also logs pages that it has only mapped for reading.
/// `read` gives a page of the guest's, unless that would take long.
fn estimate(below: &Layers, layout: &FileLayout, dirty: &PageSet, read: impl Fn(Gfn, &mut [u8]) -> bool) -> ByteSize {
    let (pages, mut now, mut before) = (dirty.size().pages(), [0; PAGE], [0; PAGE]);
    let mut differs = |&page: &Gfn| {
        before.fill(0);
        let found = below.locate(page.block(), Mask::of(page.block(), page.range()), |file, _| {
            file.read_exact_at(&mut before, layout.offset(page))
        });
        !(found.is_ok() && read(page, &mut now) && now == before)
    };
    // One page of each stride, at random, since a guest's writes may have a stride too.
    let (stride, mut dice) = (pages.div_ceil(SAMPLES).max(1), fastrand::Rng::with_seed(pages));
    let (mut all, mut rest) = (dirty.ranges().flat_map(PageRange::iter), 0);
    let sample = std::iter::from_fn(|| {
        let place = dice.u64(..stride);
        all.nth((std::mem::replace(&mut rest, stride - place - 1) + place) as usize)
    });
    ByteSize::from_pages(sample.filter(&mut differs).count() as u64 * stride)
}

/// How many of the layers `below` the new one lies on. It takes the place of the others, and so merges them.
pub(crate) fn layers_to_keep(
    below: &Layers,
    layout: &FileLayout,
    dirty: &PageSet,
    read: impl Fn(Gfn, &mut [u8]) -> bool,
) -> usize {
    if below.depth() == 0 {
        return 0;
    }
    let lowest = below.lowest(1).size();
    let room = room_above(lowest).saturating_sub(below.size().saturating_sub(lowest));
    if dirty.size() > room && estimate(below, layout, dirty, read) > room {
        0
    } else if below.depth() == Layers::MOST {
        1
    } else {
        below.depth()
    }
}

/// A clone's link, and the block that it waits for.
struct Client {
    link: OwnedFd,
    awaited: Option<BlockId>,
}

struct Builder {
    below: Layers,
    layout: FileLayout,
    file: Arc<File>,
    /// If the file is sealed against new writers, the only way to write to it.
    window: Option<Mapping>,
    entries: BTreeMap<BlockId, Entry>,
    /// The blocks whose entries are not final.
    unwritten: BTreeSet<BlockId>,
    clients: Vec<Client>,
    stored: ByteSize,
}

/// A layer that has yet to be written. Clones can run on it meanwhile.
#[must_use = "a live capture holds up the guest until it is written"]
pub struct NewLayer<'s> {
    capture: Capture<'s>,
    builder: Builder,
}

impl Captures {
    /// `changed` has each page that may differ from `below`.
    pub(crate) fn begin_layer(&self, pace: Pace, below: Layers, changed: &PageSet) -> Result<NewLayer<'_>, Error> {
        let (layout, mut entries) = (FileLayout::of(&self.map.layout.regions), BTreeMap::new());
        let capture = self.begin(pace, |capture| {
            for block in below.blocks() {
                let zeros = below.data_of(block) & !capture.pages_of(block);
                entries.extend(zeros.any().then_some((block, Entry { data: Mask::NONE, zeros })));
            }
            if below.depth() > 0 {
                capture.keep_only(changed);
            }
        })?;
        let unwritten = BTreeSet::from_iter(capture.blocks());
        let create = || {
            let file = File::from(memfd_create("bellows image", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
            file.set_len(Layer::file_size(&layout, entries.len() + unwritten.len()))?;
            fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK)?;
            io::Result::Ok(file)
        };
        let (file, window) = (create().map_err(Error::Output)?, None);
        let file = self.backings.bind_file(&file, &layout).map(|()| file.into())?;
        let builder =
            Builder { below, layout, file, window, entries, unwritten, clients: Vec::new(), stored: ByteSize::ZERO };
        Ok(NewLayer { capture, builder })
    }
}

impl Builder {
    fn store(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let Some(window) = &self.window else { return self.file.write_all_at(bytes, offset) };
        let span = window.all().part(offset as usize, bytes.len().next_multiple_of(PAGE));
        match span.advise(Advice::PopulateWrite) {
            // Older hosts lack the advice, and leave it to the touch.
            Err(error) if error.raw_os_error() != Some(libc::EINVAL) => return Err(error),
            _ => span.volatile().copy_from(bytes),
        }
        // The pages stay in the file, and no longer count as this process's.
        span.advise(Advice::DontNeed)
    }

    /// Takes the clones' questions, and answers those that it can. A clone that has gone, or that reads nothing, is dropped.
    fn serve_clients(&mut self) {
        let mut waits = Vec::from_iter(self.clients.iter().map(|client| PollFd::new(&client.link, PollFlags::IN)));
        let _ = poll(&mut waits, Some(&Timespec::default()));
        let mut have_spoken = Vec::from_iter(waits.iter().map(|wait| !wait.revents().is_empty())).into_iter();
        self.clients.retain_mut(|client| {
            let mut number = [0; 8];
            if have_spoken.next() == Some(true) {
                let Ok(8) = rustix::io::read(&client.link, &mut number) else { return false };
                client.awaited = Some(BlockId(u64::from_le_bytes(number)));
            }
            let Some(block) = client.awaited.take_if(|block| !self.unwritten.contains(block)) else { return true };
            let entry = self.entries.get(&block).copied().unwrap_or_default();
            send(&client.link, &entry.to_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_ok()
        });
    }

    /// The clones read the table when their links close.
    fn finish(self) -> io::Result<Layers> {
        self.store(self.layout.size().bytes(), &Layer::table_of(&self.entries))?;
        let Self { mut below, layout, file, window, entries, .. } = self;
        drop(window);
        fcntl_add_seals(&*file, SealFlags::WRITE | SealFlags::SEAL)?;
        below.0.push(Layer::whole(file, &layout, entries).into());
        Ok(below)
    }
}

struct Copier<'b, A> {
    builder: &'b mut Builder,
    earlier: Vec<u8>,
    admit: A,
}

impl<A: FnMut(ByteSize) -> io::Result<()>> Sink for Copier<'_, A> {
    fn awaited(&mut self) -> Option<PageRange> {
        let builder = &mut *self.builder;
        builder.serve_clients();
        // Each clone gets its turn.
        let place = builder.clients.iter().position(|client| client.awaited.is_some())?;
        let block = builder.clients[place].awaited?;
        builder.clients.rotate_left(place + 1);
        Some(block.range())
    }

    fn take(&mut self, BlockPages { block, mask }: BlockPages, bytes: &mut [u8]) -> io::Result<()> {
        let builder = &mut *self.builder;
        let (before, data) = (builder.below.data_of(block), nonzero(bytes, mask));
        let zeros = before & mask & !data;
        read_below(&builder.below, &builder.layout, block, data, &mut self.earlier)?;
        let data = data & !before | differing(bytes, &self.earlier, data & before);
        builder.stored = builder.stored.saturating_add(ByteSize::from_pages(data.count()));
        (self.admit)(builder.stored)?;
        let offset = builder.layout.offset(block.range().first());
        for run in data.runs() {
            builder.store(offset + (run.start * PAGE) as u64, &bytes[run.start * PAGE..run.end * PAGE])?;
        }
        if (data | zeros).any() {
            let entry = builder.entries.entry(block).or_default();
            *entry = Entry { data, zeros: entry.zeros | zeros };
        }
        builder.unwritten.remove(&block);
        Ok(())
    }
}

impl NewLayer<'_> {
    /// Whether the guest may run while it is written.
    pub fn is_live(&self) -> bool {
        self.capture.is_live()
    }

    /// How much there is to read.
    pub fn size(&self) -> ByteSize {
        self.capture.size()
    }

    /// The extents and the balloon, for a clone's [`Restore`](crate::Restore).
    pub fn manifest(&self) -> &Manifest {
        self.capture.manifest()
    }

    /// Those that it lies on.
    pub fn below(&self) -> &Layers {
        &self.builder.below
    }

    /// What each clone needs for [`Layers::open`]. Call it once. None can be written to, so no clone can change what another sees.
    ///
    /// `reopen` opens a file anew for reading only. If it cannot, as without `/proc`, the copy takes twice as long: the layer is
    /// then sealed at once, and written through a mapping from before the seal.
    pub fn share(&mut self, reopen: impl FnOnce(&File) -> io::Result<File>) -> io::Result<Vec<Arc<File>>> {
        let Builder { below, file, window, .. } = &mut self.builder;
        let own = reopen(file).map(Arc::new).or_else(|_| {
            *window = Some(Mapping::shared(file, file.metadata()?.len() as usize)?);
            fcntl_add_seals(&**file, SealFlags::FUTURE_WRITE)?;
            io::Result::Ok(file.clone())
        })?;
        Ok(below.0.iter().map(|layer| layer.file.clone()).chain([own]).collect())
    }

    /// The link that one clone needs beside them, to have a block copied next.
    pub fn add_clone(&mut self) -> io::Result<OwnedFd> {
        let (link, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        self.builder.clients.push(Client { link, awaited: None });
        Ok(theirs)
    }

    /// Copies each block: by turns one that the guest waits for and one that a clone does, and otherwise the lowest. `admit` hears
    /// how much the layer is about to hold, and may refuse that. `progress` hears how much of [`Self::size`] is done.
    ///
    /// # Errors
    /// After [`Error::Output`] the guest is unharmed, and the clones cannot go on.
    pub fn write(
        self,
        admit: impl FnMut(ByteSize) -> io::Result<()>,
        progress: impl FnMut(ByteSize),
    ) -> Result<Layers, Error> {
        let Self { capture, mut builder } = self;
        capture.stream(&mut Copier { builder: &mut builder, earlier: vec![0; BLOCK], admit }, progress)?;
        builder.finish().map_err(Error::Output)
    }
}
