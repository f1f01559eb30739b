//! Memory on a bulk or an express stream.
//!
//! A destination that has a [`Stock`] first sends hashes of its pages for a block, and keeps those very bytes. The source leaves out
//! each page that has one of the hashes. So a stock that is damaged, changed or another guest's only saves less (I12).

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use guest_mm::{BlockPages, ByteSize, Parcel, Stock};
use twox_hash::XxHash3_128;

use crate::Stream;
use crate::message::{Cargo, random};

const PAGE: usize = ByteSize::PAGE.bytes() as usize;
const BLOCK_PAGES: usize = ByteSize::BLOCK.pages() as usize;

/// What a source knows of the pages that its destination holds ready.
#[derive(Default)]
pub(crate) struct Hashes {
    seed: u64,
    places: HashMap<u128, u16>,
}

impl Hashes {
    fn new(seed: u64, payload: &[u8]) -> Result<Self> {
        let (hashes, rest) = payload.as_chunks();
        ensure!(rest.is_empty() && hashes.len() <= BLOCK_PAGES, "the destination has sent impossible hashes");
        Ok(Self { seed, places: hashes.iter().copied().map(u128::from_le_bytes).zip(0..).collect() })
    }

    /// Has the destination make its stock's part of `pages` ready.
    pub(crate) fn ask(stream: &mut Stream, pages: BlockPages) -> Result<Self> {
        stream.send(&Cargo::Coming(pages.to_bytes()), &[])?;
        let (Cargo::Held { seed }, payload) = stream.receive()? else {
            bail!("the destination has spoken out of turn")
        };
        Self::new(seed, payload)
    }

    /// The next pages that the destination wants, with what it holds for them.
    pub(crate) fn receive_wish(stream: &mut Stream) -> Result<(BlockPages, Self)> {
        let (hashes, cargo) = match stream.receive()? {
            (Cargo::Held { seed }, payload) => (Self::new(seed, payload)?, stream.receive()?.0),
            (cargo, _) => (Self::default(), cargo),
        };
        let wanted = if let Cargo::Wanted(pages) = cargo { BlockPages::from_bytes(&pages) } else { None };
        wanted.zip(Some(hashes)).context("the other side has asked for an impossible block")
    }

    /// Returns how many of its bytes had to be sent.
    pub(crate) fn send(&self, stream: &mut Stream, parcel: &Parcel<'_>) -> Result<u64> {
        if self.places.is_empty() {
            return stream.send(&Cargo::Parcel(parcel.label()), parcel.bytes()).map(|()| parcel.bytes().len() as u64);
        }
        let pages = parcel.bytes().chunks(PAGE);
        let place = |page| self.places.get(&XxHash3_128::oneshot_with_seed(self.seed, page)).copied();
        let places = Vec::from_iter(pages.clone().map(place));
        let rest =
            Vec::from_iter(pages.zip(&places).filter_map(|(page, place)| place.is_none().then_some(page))).concat();
        stream.send(&Cargo::Remainder { label: parcel.label(), places }, &rest).map(|()| rest.len() as u64)
    }
}

/// What a destination gets.
pub(crate) enum Delivery<'b> {
    /// With how many of its bytes were sent.
    Parcel(Parcel<'b>, u64),
    Coming(BlockPages),
    EndOfRound,
}

/// A destination's room for one block.
#[derive(Default)]
pub(crate) struct Held {
    /// Those that it holds ready.
    pages: Vec<u8>,
    frame: Vec<u8>,
    /// The bytes of the latest parcel that has used both.
    whole: Vec<u8>,
}

impl Held {
    /// Reads what `stock` has of `pages`, and tells the source.
    pub(crate) fn offer(&mut self, stream: &mut Stream, stock: &Stock, pages: BlockPages) -> Result<()> {
        self.pages.clear();
        stock.read(pages, &mut self.pages).unwrap_or_else(|_| self.pages.clear());
        // No program in the guest knows it, so none can make a page pass for another.
        let seed = u64::from_le_bytes(random()?);
        let hashes = self.pages.chunks(PAGE).flat_map(|page| XxHash3_128::oneshot_with_seed(seed, page).to_le_bytes());
        stream.send(&Cargo::Held { seed }, &Vec::from_iter(hashes))
    }

    pub(crate) fn receive(&mut self, stream: &mut Stream) -> Result<Delivery<'_>> {
        let (cargo, payload) = stream.receive_into(&mut self.frame)?;
        let parcel = |label, bytes| Some(Delivery::Parcel(Parcel::from_parts(label, bytes)?, payload.len() as u64));
        let delivery = match &cargo {
            Cargo::EndOfRound => Some(Delivery::EndOfRound),
            Cargo::Coming(pages) => BlockPages::from_bytes(pages).map(Delivery::Coming),
            Cargo::Parcel(label) => parcel(label, payload),
            Cargo::Remainder { label, places } => {
                complete(&mut self.whole, places, [&self.pages, payload]).and_then(|bytes| parcel(label, bytes))
            }
            Cargo::Wanted(_) | Cargo::Held { .. } => None,
        };
        delivery.context("the other side has sent an impossible block")
    }
}

fn complete<'w>(whole: &'w mut Vec<u8>, places: &[Option<u16>], [held, rest]: [&[u8]; 2]) -> Option<&'w [u8]> {
    let mut rest = rest.chunks(PAGE);
    whole.clear();
    for place in (places.len() <= BLOCK_PAGES).then_some(places)? {
        whole.extend(place.map_or_else(|| rest.next(), |at| held.chunks(PAGE).nth(at.into()))?);
    }
    rest.next().is_none().then_some(whole)
}
