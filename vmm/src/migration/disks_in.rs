//! Takes a guest's disks or pmem images. The source chooses no name on this host but those of layers, inside new folders.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bellows_confine::broker::Copies;
use bellows_migration::{Migration, Stream};

use super::note::Note;
use crate::disk::Replica;

/// No source names more at once.
const MOST_ZEROS: u32 = 2 << 20;
const MOST_LAYERS: usize = 64;

pub(crate) struct IncomingDisks<'a> {
    migration: &'a Migration,
    bases: &'a [PathBuf],
    /// Where those go that have yet to begin, by their ids.
    expected: BTreeMap<String, PathBuf>,
    replicas: BTreeMap<String, Replica>,
}

impl<'a> IncomingDisks<'a> {
    pub(crate) fn new(migration: &'a Migration, bases: &'a [PathBuf], expected: BTreeMap<String, PathBuf>) -> Self {
        Self { migration, bases, expected, replicas: BTreeMap::new() }
    }

    pub(super) fn replica(&mut self, id: &str) -> Result<&mut Replica> {
        self.replicas.get_mut(id).with_context(|| format!("the source has not sent the disk of {id:?}"))
    }

    /// New folders are among those that are `made`.
    pub(crate) fn take_round(&mut self, stream: &mut Stream, made: &mut Copies) -> Result<()> {
        let (mut current, migration, bases) = (String::new(), self.migration, self.bases);
        loop {
            let (note, payload) = stream.receive()?;
            if let Note::End = note {
                return stream.send(&(), &[]);
            } else if let Note::Disk { id, bytes } = note {
                if let Some(path) = self.expected.remove(&id) {
                    let replica = made.add(&path).and_then(|folder| Replica::new(folder, bytes));
                    self.replicas
                        .insert(id.clone(), replica.with_context(|| format!("cannot create the disk {path:?}"))?);
                }
                current = id;
                continue;
            }
            let replica = self.replica(&current)?;
            let done = match note {
                Note::Layers(names) => {
                    ensure!(names.len() <= MOST_LAYERS, "the source has named {} layers", names.len());
                    replica.go_back_to(&names, bases).map(Some)
                }
                Note::Begin(name) => replica.begin(name).map(|()| None),
                Note::Piece { offset } => {
                    replica.write(offset, payload).map(|()| migration.count_disk(payload.len())).map(|()| None)
                }
                Note::Zeros { offset, bytes: bytes @ ..=MOST_ZEROS } => {
                    replica.write(offset, &vec![0; bytes as usize]).map(|()| None)
                }
                Note::Seal => replica.seal().map(|()| None),
                Note::Check(digest) => replica.check(digest).map(|()| None),
                _ => bail!("the source breaks the protocol"),
            };
            let answer = done.with_context(|| format!("cannot make the disk {:?}", replica.path()))?;
            answer.map(|known: usize| stream.send(&known, &[])).transpose()?;
        }
    }
}
