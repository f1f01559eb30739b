//! One page in the store: LZ4's block format, or raw if that is no longer, encrypted with AES-256-GCM and followed
//! by its tag.
//!
//! The key is random, belongs to one store, and is never written anywhere. A nonce is a page's place in its block
//! and the time of its eviction. Each eviction has a time of its own and encodes a page once, so none is used twice.
//! The reader takes both from the page table, so a record fails in another's place, and so does an earlier one.

use std::io;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::SystemRandom;

use crate::Gfn;
use crate::host::PAGE;

const TAG: usize = MAX_TAG_LEN;
/// The length of a raw one.
pub(super) const LONGEST: usize = PAGE + TAG;
/// What [`Codec::encode`] needs to work in.
pub(super) const ROOM: usize = lz4_flex::block::get_maximum_output_size(PAGE) + TAG;

fn nonce(page: Gfn, evicted_at: u64) -> Nonce {
    let mut bytes = [0; NONCE_LEN];
    bytes[..8].copy_from_slice(&evicted_at.to_le_bytes());
    bytes[8..].copy_from_slice(&(page.offset() as u32).to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}

fn owner(page: Gfn) -> Aad<[u8; 8]> {
    Aad::from(page.get().to_le_bytes())
}

pub(super) struct Codec(LessSafeKey);

impl Codec {
    /// With a new key.
    pub(super) fn new() -> io::Result<Self> {
        let key = ring::rand::generate::<[u8; 32]>(&SystemRandom::new())
            .and_then(|random| UnboundKey::new(&AES_256_GCM, &random.expose()));
        key.map(LessSafeKey::new).map(Self).map_err(|_| io::Error::other("the host gives no random key"))
    }

    /// Call it once for a `page` and a time.
    pub(super) fn encode<'r>(
        &self,
        page: Gfn,
        evicted_at: u64,
        bytes: &[u8; PAGE],
        room: &'r mut [u8; ROOM],
    ) -> &'r [u8] {
        let len = lz4_flex::block::compress_into(bytes, room).ok().filter(|&len| len < PAGE).unwrap_or_else(|| {
            room[..PAGE].copy_from_slice(bytes);
            PAGE
        });
        let tag = self.0.seal_in_place_separate_tag(nonce(page, evicted_at), owner(page), &mut room[..len]);
        room[len..len + TAG].copy_from_slice(tag.expect("a page is not too long").as_ref());
        &room[..len + TAG]
    }

    /// Decrypts in place, if the record is whole.
    fn open<'r>(&self, page: Gfn, evicted_at: u64, record: &'r mut [u8]) -> Option<&'r mut [u8]> {
        self.0.open_in_place(nonce(page, evicted_at), owner(page), record).ok()
    }

    pub(super) fn is_whole(&self, page: Gfn, evicted_at: u64, record: &[u8]) -> bool {
        let copy = &mut [0; LONGEST][..record.len()];
        copy.copy_from_slice(record);
        self.open(page, evicted_at, copy).is_some()
    }

    /// The page, if the record was whole. It lies in the record, which is used up, or in `room`.
    pub(super) fn decode<'r>(
        &self,
        page: Gfn,
        evicted_at: u64,
        record: &'r mut [u8],
        room: &'r mut [u8; PAGE],
    ) -> Option<&'r [u8]> {
        match self.open(page, evicted_at, record)? {
            body if body.len() == PAGE => Some(body),
            body => lz4_flex::block::decompress_into(body, room).is_ok_and(|len| len == PAGE).then_some(room),
        }
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn i12_a_record_opens_only_whole_and_with_its_own_key_page_and_time() {
        let mut rng = fastrand::Rng::with_seed(1);
        let [codec, other] = [(); 2].map(|()| Codec::new().unwrap());
        for noisy in [1, 2000, 4070, PAGE] {
            let mut page = [7; PAGE];
            rng.fill(&mut page[..noisy]);
            let evicted_at = noisy as u64;
            let record = codec.encode(Gfn(5), evicted_at, &page, &mut [0; ROOM]).to_vec();
            assert!(record.len() <= LONGEST.min(noisy + 64));
            let opens = |codec: &Codec, at, evicted_at, record: &[u8]| {
                let found = codec.decode(Gfn(at), evicted_at, &mut record.to_vec(), &mut [0; PAGE]).map(Vec::from);
                assert_eq!(found, codec.is_whole(Gfn(at), evicted_at, record).then(|| page.to_vec()));
                found.is_some()
            };
            assert!(opens(&codec, 5, evicted_at, &record));
            assert!(!opens(&codec, 6, evicted_at, &record) && !opens(&codec, 5 + 512, evicted_at, &record));
            assert!(!opens(&codec, 5, evicted_at + 1, &record) && !opens(&other, 5, evicted_at, &record));
            for place in 0..record.len() {
                let mut damaged = record.clone();
                damaged[place] ^= 1 << rng.u8(..8);
                assert!(!opens(&codec, 5, evicted_at, &damaged));
            }
        }
    }
}
