//! A fork from a clone's side. [`super::fork`] has the steps.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use bellows_confine::broker::Channel;
use guest_mm::Layers;

use super::fork::{Answer, Verdict};
use super::{Load, State};
use crate::config::CloneConfig;
use crate::disk::PmemImage;
use crate::vm::IdentityStatus;

/// A clone's channel to the VM that is forked. It stays open for the clone's life, by which the parent knows that its layers
/// are in use.
pub(crate) struct Parent(pub(crate) Channel);

impl Parent {
    /// Waits until it holds every clone's channel. A clone must create nothing before that: a parent that
    /// fails sooner cannot wait for the clone's end, and the next fork would find the sockets taken.
    pub(crate) fn await_greeting(&self) -> io::Result<()> {
        self.0.receive::<()>().map(drop)
    }

    /// Says that the last step went well.
    pub(crate) fn confirm(&self) -> io::Result<()> {
        self.0.send(&Answer::Ok(std::process::id()))
    }

    pub(crate) fn report(&self, identity: IdentityStatus) -> io::Result<()> {
        self.0.send(&identity)
    }

    pub(crate) fn give_up(&self, cause: String) {
        let _ = self.0.send(&Answer::Err(cause));
    }

    fn receive_file<T: serde::de::DeserializeOwned>(&self) -> Result<(T, OwnedFd)> {
        let (message, descriptor) = self.0.receive()?;
        Ok((message, descriptor.context("there is no room for a descriptor")?))
    }

    /// Also returns the layers that the clone runs on, of which the highest is still being written.
    pub(crate) fn receive_vm(&self, clone: &CloneConfig) -> Result<(Load, Layers)> {
        let (depth, state) = self.receive_file::<usize>()?;
        ensure!((1..=Layers::MOST).contains(&depth), "the parent has {depth} layers");
        let next = || self.receive_file::<()>().map(|received| received.1);
        let (files, link) = ((0..depth).map(|_| next().map(File::from)).collect::<Result<_>>()?, next()?);
        // All clones share the file's offset.
        let state = File::from(state);
        let mut bytes = vec![0; state.metadata()?.len() as usize];
        state.read_exact_at(&mut bytes, 0)?;
        let state = State::decode(&bytes[..]).map_err(anyhow::Error::msg)?;
        let layers = Layers::open(files, Some(link), &state.regions())?;
        let image = |_| Ok(PmemImage::inherited(next()?.into())?);
        let pmem = state.moment.config.pmem.iter().map(image).collect::<Result<_>>()?;
        Ok((Load::of_clone(state, layers.clone(), pmem, clone)?, layers))
    }

    /// Waits for the other clones, and says whether to run.
    pub(crate) fn await_start(&self) -> io::Result<bool> {
        self.0.receive().map(|received| received.0)
    }

    /// Waits for the end of the fork. A parent that has gone by then takes no clone with it whose layers are whole.
    pub(crate) fn await_verdict(&self) -> Result<()> {
        ensure!(!matches!(self.0.receive(), Ok((Verdict::End, _))), "the fork has failed");
        Ok(())
    }
}
