//! Sends a guest's disks, round by round, and its pmem images.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use bellows_layers::{LayerId, Name, View, check_size, runs_of_pages};
use bellows_migration::{Disks, Migration, Stream};

use super::note::Note;
use crate::disk::{Follower, Image, LayeredImage, PmemImage};

enum Source {
    /// The destination gets a raw layer, which stays open to the end.
    Raw { follower: Follower, has_begun: bool },
    /// With what the destination has.
    Layered(Arc<LayeredImage>, Option<Arc<View>>),
}

/// Sends the pieces of one layer.
struct Pieces<'a> {
    stream: &'a mut Stream,
    migration: &'a Migration,
    /// It has to pass through code that knows only errors of I/O.
    failure: Option<Error>,
}

impl Pieces<'_> {
    /// Zeros are only named, and not even that where the destination `has_zeros`.
    fn send(&mut self, start: u64, bytes: &[u8], has_zeros: bool) -> io::Result<()> {
        let sent = runs_of_pages(bytes).try_for_each(|(offset, run, is_zeros)| match (start + offset, is_zeros) {
            (_, true) if has_zeros => Ok(()),
            (offset, true) => self.stream.send(&Note::Zeros { offset, bytes: run.len() as u32 }, &[]),
            (offset, false) => {
                self.stream.send(&Note::Piece { offset }, run).map(|()| self.migration.count_disk(run.len()))
            }
        });
        self.failure = sent.err();
        self.failure.as_ref().map_or(Ok(()), |_| Err(io::ErrorKind::Interrupted.into()))
    }

    /// Has `read` give them for the disk `id`.
    fn of<T>(
        (stream, migration): (&mut Stream, &Migration),
        id: &str,
        read: impl FnOnce(&mut Pieces<'_>) -> io::Result<T>,
    ) -> Result<T> {
        let mut pieces = Pieces { stream, migration, failure: None };
        let result = read(&mut pieces);
        pieces.failure.map_or_else(|| result.with_context(|| format!("cannot read the disk of {id}")), Err)
    }
}

/// Returns how many of these layers need not be sent.
fn offer(stream: &mut Stream, layers: Vec<Name>) -> Result<usize> {
    let count = layers.len();
    stream.send(&Note::Layers(layers), &[])?;
    let known = stream.receive()?.0;
    ensure!(known <= count, "the destination claims more layers than there are");
    Ok(known)
}

fn end(stream: &mut Stream) -> Result<()> {
    stream.send(&Note::End, &[]).and_then(|()| stream.receive::<()>().map(drop))
}

/// Each is a raw layer that is named after its digest, so a destination finds one that it has had before.
pub(super) fn send_pmem<'p>(
    stream: &mut Stream,
    migration: &Migration,
    images: impl Iterator<Item = (&'p str, &'p PmemImage)>,
) -> Result<()> {
    for (id, image) in images {
        let digest = image.digest().with_context(|| format!("cannot read the image of {id}"))?;
        let name = Name::Raw(hex::encode(digest.sum).parse().expect("it has 16 digits"));
        stream.send(&Note::Disk { id: id.into(), bytes: image.bytes }, &[])?;
        if offer(stream, vec![name])? == 0 {
            stream.send(&Note::Begin(name), &[])?;
            Pieces::of((stream, migration), id, |pieces| image.read(|offset, bytes| pieces.send(offset, bytes, true)))?;
            stream.send(&Note::Seal, &[])?;
        }
        stream.send(&Note::Check(digest), &[])?;
    }
    end(stream)
}

pub(super) struct OutgoingDisks<'m> {
    migration: &'m Migration,
    /// By the drive's id.
    sources: Vec<(String, Source)>,
}

impl<'m> OutgoingDisks<'m> {
    pub(super) fn new(migration: &'m Migration, images: impl Iterator<Item = (String, Image)>) -> Result<Self> {
        let source = |(id, image): (String, Image)| {
            let source = check_size(image.bytes()).and_then(|()| match image {
                Image::Raw(raw) => Follower::new(raw).map(|follower| Source::Raw { follower, has_begun: false }),
                Image::Layered(layered) => Ok(Source::Layered(layered, None)),
            });
            source.with_context(|| format!("cannot move the disk of {id}")).map(|source| (id, source))
        };
        Ok(Self { migration, sources: images.map(source).collect::<Result<_>>()? })
    }
}

fn send_layers((stream, migration): (&mut Stream, &Migration), id: &str, view: &View) -> Result<()> {
    // The private layer of a read-only disk has no name yet.
    let name = |name: Name| if name.is_sealed() { Ok(name) } else { LayerId::random().map(Name::Sealed) };
    let names = view.layers().iter().map(|layer| name(layer.name())).collect::<io::Result<Vec<_>>>()?;
    for (place, &name) in names.iter().enumerate().skip(offer(stream, names.clone())?) {
        stream.send(&Note::Begin(name), &[])?;
        Pieces::of((stream, migration), id, |pieces| {
            let send = |offset, old: Option<&[u8]>, new: &[u8]| pieces.send(offset, new, old.is_none());
            if place + 1 == names.len() {
                view.compare_with_lowest(place, send)
            } else {
                view.lowest(place + 1)?.compare_with_lowest(place, send)
            }
        })?;
        stream.send(&Note::Seal, &[])?;
    }
    Ok(())
}

impl Disks for OutgoingDisks<'_> {
    fn backlog(&self) -> u64 {
        let backlog = |(_, source): &(String, Source)| match source {
            Source::Raw { follower, .. } => follower.backlog(),
            Source::Layered(image, sent) => {
                let (view, sent) = (image.sealed(), sent.as_ref().and_then(|sent| sent.highest()));
                let unsent = view.layers().iter().rev().take_while(|layer| Some(layer.name()) != sent);
                image.private_bytes() + unsent.map(|layer| layer.data_bytes()).sum::<u64>()
            }
        };
        self.sources.iter().map(backlog).sum()
    }

    fn send_round(&mut self, stream: &mut Stream) -> Result<()> {
        let migration = self.migration;
        for (id, source) in &mut self.sources {
            let disk = |bytes| Note::Disk { id: id.clone(), bytes };
            let digest = match source {
                Source::Raw { follower, has_begun } => {
                    stream.send(&disk(follower.digest().bytes), &[])?;
                    if !std::mem::replace(has_begun, true) {
                        stream.send(&Note::Begin(Name::Raw(LayerId::random()?)), &[])?;
                    }
                    Pieces::of((stream, migration), id, |pieces| {
                        follower.round(&mut |offset, bytes, is_blank| pieces.send(offset, bytes, is_blank), &|_| Ok(()))
                    })?;
                    follower.digest()
                }
                Source::Layered(image, sent) => {
                    let view = image.sealed();
                    if sent.replace(view.clone()).is_some_and(|sent| sent.highest() == view.highest()) {
                        continue;
                    }
                    stream.send(&disk(view.bytes()), &[]).and_then(|()| send_layers((stream, migration), id, &view))?;
                    image.digest(&view).with_context(|| format!("cannot read the disk of {id}"))?
                }
            };
            stream.send(&Note::Check(digest), &[])?;
        }
        end(stream)
    }
}
