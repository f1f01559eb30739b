//! One page in the store: a checksum, and then the page in LZ4's block format, or raw if that is no longer.

use crate::Gfn;
use crate::host::PAGE;

const SUM: usize = size_of::<u32>();
/// The length of a raw one.
pub(super) const LONGEST: usize = SUM + PAGE;
/// What [`encode`] needs to work in.
pub(super) const ROOM: usize = SUM + lz4_flex::block::get_maximum_output_size(PAGE);

/// It covers whose copy this is and from when, so a read that goes astray or finds an old one fails too.
fn checksum(page: Gfn, era: u64, body: &[u8]) -> [u8; SUM] {
    let mut hasher = crc32fast::Hasher::new();
    [&page.get().to_le_bytes(), &era.to_le_bytes(), body].into_iter().for_each(|part| hasher.update(part));
    hasher.finalize().to_le_bytes()
}

pub(super) fn encode<'r>(page: Gfn, era: u64, bytes: &[u8; PAGE], room: &'r mut [u8; ROOM]) -> &'r [u8] {
    let (sum, body) = room.split_at_mut(SUM);
    let len = lz4_flex::block::compress_into(bytes, body).ok().filter(|&len| len < PAGE).unwrap_or_else(|| {
        body[..PAGE].copy_from_slice(bytes);
        PAGE
    });
    sum.copy_from_slice(&checksum(page, era, &body[..len]));
    &room[..SUM + len]
}

/// Says whether the record is whole.
#[must_use]
pub(super) fn decode(page: Gfn, era: u64, record: &[u8], into: &mut [u8]) -> bool {
    match record.split_at(SUM) {
        (sum, body) if sum != checksum(page, era, body) => false,
        (_, body) if body.len() == PAGE => {
            into.copy_from_slice(body);
            true
        }
        (_, body) => lz4_flex::block::decompress_into(body, into).is_ok_and(|len| len == PAGE),
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn a_record_gives_its_page_back_and_nothing_else() {
        let mut rng = fastrand::Rng::with_seed(1);
        for noisy in [1, 2000, 4070, PAGE] {
            let (mut page, mut room, mut found) = ([7; PAGE], [0; ROOM], [0; PAGE]);
            rng.fill(&mut page[..noisy]);
            let mut record = encode(Gfn(5), 9, &page, &mut room).to_vec();
            assert!(record.len() <= LONGEST.min(noisy + 64));
            assert!(decode(Gfn(5), 9, &record, &mut found) && found == page);
            assert!(!decode(Gfn(6), 9, &record, &mut found) && !decode(Gfn(5), 8, &record, &mut found));
            let place = rng.usize(..record.len());
            record[place] ^= 1;
            assert!(!decode(Gfn(5), 9, &record, &mut found));
        }
    }
}
