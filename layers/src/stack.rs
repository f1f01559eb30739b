//! A guest's disk.
//!
//! Threads: the disk's, whose reads run side by side. A save seals, and a merge runs on a thread of its own.
//! Lock order: the turn to merge, the turn to flush, and then the state, which no flush or merge holds while it waits for the host.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use crate::layer::{Stamp, data_bytes, is_same_file};
use crate::overlay::Top;
use crate::{DEEP, Destination, Folder, Growth, Layer, LayerId, Name, Operation, Origin, Overlay, View};

struct State {
    disk: Overlay,
    /// The top's at the last flush, unless it has been written since.
    at_rest: Option<Stamp>,
    /// What the next flush must make durable beside the top, unless a merge has replaced it. The folder goes with them.
    unflushed: Vec<Weak<File>>,
    /// The top is still the [`Name::NextTop`], under which the next opening finds it too.
    lacks_its_name: bool,
}

impl State {
    fn check_top(&self) -> io::Result<()> {
        self.at_rest.map_or(Ok(()), |stamp| stamp.check(&self.disk.top.file, Name::Top))
    }

    fn for_writing(&mut self) -> io::Result<&mut Overlay> {
        self.check_top()?;
        self.at_rest = None;
        Ok(&mut self.disk)
    }
}

/// The layer that takes over at a seal.
pub struct NextTop<'s> {
    stack: &'s Stack,
    /// With the name that the present one gets.
    prepared: Option<(Top, Name)>,
}

impl Drop for NextTop<'_> {
    fn drop(&mut self) {
        if self.prepared.is_some() {
            let _ = self.stack.folder.apply(Operation::Remove(Name::NextTop));
        }
    }
}

/// A layered disk that is open for writing. Its owner keeps other processes off its folder.
pub struct Stack {
    folder: Arc<dyn Folder>,
    bytes: u64,
    has_prompt_times: bool,
    merging: Mutex<()>,
    flushing: Mutex<()>,
    state: RwLock<State>,
}

/// It is durable, since it is about to be all that leads to the other layers.
fn create_next_top(folder: &dyn Folder, bytes: u64, below: Option<Name>) -> io::Result<Top> {
    let top = Top::create(folder.get(Operation::Create(Name::NextTop))?, bytes, below);
    let made = top.and_then(|top| top.make_room().and_then(|()| top.file.sync_all()).map(|()| top));
    made.inspect_err(|_| _ = folder.apply(Operation::Remove(Name::NextTop)))
}

impl Stack {
    /// It seals the private layer that it finds, and starts another. So it never relies on that one's counts of references,
    /// which a crash of the host may have left behind its tables.
    pub fn open(folder: Arc<dyn Folder>) -> io::Result<Self> {
        match folder.get(Operation::Open(Name::Top)).and_then(|top| top.metadata()) {
            Ok(about) if about.permissions().readonly() => {
                return Err(io::Error::other(
                    "its top.qcow2 is read-only, as in a snapshot, which a write would ruin: restore that, or copy the folder and make the file writable",
                ));
            }
            // The view says what is missing.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                _ = folder.apply(Operation::Rename(Name::NextTop, Name::Top))
            }
            _ => {}
        }
        let mut below = View::open(&*folder)?;
        let found = below.layers().last().filter(|layer| layer.name == Name::Top).cloned();
        if let Some(found) = &found {
            below.replace(below.layers().len() - 1, found.renamed(Name::Sealed(LayerId::random()?)).into());
        }
        let top = create_next_top(&*folder, below.bytes(), below.highest())?;
        if let Some(name) = found.and(below.highest()) {
            folder.apply(Operation::Rename(Name::Top, name))?;
        }
        folder.apply(Operation::Rename(Name::NextTop, Name::Top))?;
        folder
            .apply(Operation::KeepOnly(below.layers().iter().map(|layer| layer.name).chain([Name::Top]).collect()))?;
        let unflushed = below.layers().iter().map(|layer| &layer.file).chain([&top.file]).map(Arc::downgrade).collect();
        let has_prompt_times = folder.has_prompt_times(&top.file);
        let (bytes, disk) = (below.bytes(), Overlay { below: below.into(), top });
        let state = State { disk, at_rest: None, unflushed, lacks_its_name: false }.into();
        Ok(Self { folder, bytes, has_prompt_times, merging: Mutex::new(()), flushing: Mutex::new(()), state })
    }

    /// The disk's size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Its sealed layers.
    pub fn sealed(&self) -> Arc<View> {
        self.state.read().disk.below.clone()
    }

    /// How much data its private layer has.
    pub fn private_bytes(&self) -> u64 {
        data_bytes(&self.state.read().disk.top.extents)
    }

    /// Fills `to` with these bytes of the disk.
    pub fn read(&self, bytes: Range<u64>, to: &mut impl Destination) -> io::Result<()> {
        let state = self.state.read();
        if state.disk.read(bytes, to)? { state.check_top() } else { Ok(()) }
    }

    /// Gives these bytes of the disk the next ones `from` there. Until the tables are written, a kill may undo that.
    pub fn write(&self, bytes: Range<u64>, from: &mut impl Origin) -> io::Result<()> {
        self.state.write().for_writing()?.write(bytes, from)
    }

    /// Makes them zeros, and frees the space that the private layer had for them.
    pub fn zero(&self, bytes: Range<u64>) -> io::Result<()> {
        self.state.write().for_writing()?.zero(bytes)
    }

    /// Has every finished write last as long as the host's cache does.
    pub fn write_tables(&self) -> io::Result<()> {
        self.state.write().disk.top.write_tables()
    }

    /// What the private layer has gained since the last call that gave something, once that is worth a call to the host.
    pub fn take_growth(&self) -> Option<Growth> {
        self.state.write().disk.top.take_growth()
    }

    fn name_top(&self, state: &mut State) -> io::Result<()> {
        if state.lacks_its_name {
            self.folder.apply(Operation::Rename(Name::NextTop, Name::Top))?;
            state.lacks_its_name = false;
        }
        Ok(())
    }

    /// Makes every finished write durable.
    pub fn flush(&self) -> io::Result<()> {
        let _turn = self.flushing.lock();
        let mut state = self.state.write();
        state.check_top()?;
        state.disk.top.write_tables()?;
        let (top, others) = (state.disk.top.file.clone(), state.unflushed.clone());
        state.at_rest = self.has_prompt_times.then(|| Stamp::of(&top)).transpose()?;
        drop(state);
        if !others.is_empty() {
            others.iter().filter_map(Weak::upgrade).try_for_each(|file| file.sync_data())?;
            match self.folder.apply(Operation::Flush) {
                // Whoever has moved or removed the folder has taken its names over.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                flushed => flushed?,
            }
            self.state.write().unflushed.drain(..others.len());
        }
        top.sync_data()
    }

    /// For a disk whose guest has ended: writes the tables, and takes the room for growth away.
    pub fn finish(&self) -> io::Result<()> {
        let mut state = self.state.write();
        let top = &state.for_writing()?.top;
        top.write_tables().and_then(|()| top.trim())
    }

    /// Does all of a seal that can be done while the guest runs. There is one at a time.
    pub fn prepare_seal(&self) -> io::Result<NextTop<'_>> {
        let mut state = self.state.write();
        self.name_top(&mut state)?;
        let top = state.disk.top.file.clone();
        drop(state);
        if !self.folder.get(Operation::Open(Name::Top)).and_then(|found| is_same_file(&found, &top)).or_else(is_gone)? {
            return Err(io::Error::other("its folder has been moved or removed: put it back"));
        }
        let name = Name::Sealed(LayerId::random()?);
        Ok(NextTop { stack: self, prepared: Some((create_next_top(&*self.folder, self.bytes, Some(name))?, name)) })
    }

    /// Merges its sealed layers if they are more than [`DEEP`]. The guest runs meanwhile, and `go_on` may end the work
    /// with an error.
    pub fn merge(&self, go_on: &dyn Fn() -> io::Result<()>) -> io::Result<()> {
        let _turn = self.merging.lock();
        let before = self.sealed();
        if before.layers().len() <= DEEP {
            return Ok(());
        }
        let mut merged = before.merge(&*self.folder, go_on)?;
        // Seals may have added layers meanwhile.
        for place in before.layers().len().. {
            let mut state = self.state.write();
            let Some(layer) = state.disk.below.layers().get(place).cloned() else {
                state.disk.below = merged;
                break;
            };
            drop(state);
            let extents = layer.extents()?;
            Arc::make_mut(&mut merged).push(layer, &extents);
        }
        Ok(())
    }
}

fn is_gone(error: io::Error) -> io::Result<bool> {
    if error.kind() == io::ErrorKind::NotFound { Ok(false) } else { Err(error) }
}

impl NextTop<'_> {
    /// Returns the disk as it is now, and has later writes go to a new layer. It copies no data, and flushes nothing.
    /// After an error the disk is as it was.
    pub fn seal(mut self) -> io::Result<Arc<View>> {
        let (folder, mut state) = (&*self.stack.folder, self.stack.state.write());
        if state.disk.top.extents.is_empty() {
            return Ok(state.disk.below.clone());
        }
        let (top, name) = (&state.for_writing()?.top, self.prepared.as_ref().expect("only a seal takes it").1);
        let sealed = top.write_tables().and_then(|()| top.trim()).and_then(|()| {
            let layer = Layer::new(folder, name, top.file.clone(), &top.extents)?;
            folder.apply(Operation::Rename(Name::Top, name)).map(|()| layer)
        });
        let layer = sealed.inspect_err(|_| _ = top.make_room())?;
        let (next, _) = self.prepared.take().expect("only a seal takes it");
        let earlier = std::mem::replace(&mut state.disk.top, next);
        Arc::make_mut(&mut state.disk.below).push(layer.into(), &earlier.extents);
        state.unflushed.push(Arc::downgrade(&earlier.file));
        state.lacks_its_name = true;
        self.stack.name_top(&mut state).map(|()| state.disk.below.clone())
    }
}
