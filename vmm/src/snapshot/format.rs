//! The envelope of a state file: a magic, a version, a length and a checksum around its body.

use std::io::{self, Read};

/// A release reads every earlier version.
pub(crate) const VERSION: u32 = 3;
const MAGIC: [u8; 8] = *b"BELLSTAT";
const HEADER: usize = 24;
/// Firecracker's, for x86_64. Its encoding has put it at several offsets.
const FIRECRACKER_MAGIC: [u8; 8] = 0x0710_1984_8664_0000_u64.to_le_bytes();

#[derive(Debug, thiserror::Error)]
pub(super) enum Flaw {
    #[error(
        "it is one of Firecracker's, whose format Bellows does not read: boot the guest under Bellows and save it anew"
    )]
    Firecracker,
    #[error("it is no state file of Bellows")]
    Foreign,
    #[error("it has format {0}, and this release reads up to {VERSION}: use a newer Bellows")]
    Newer(u32),
    #[error("it is truncated: it has {0} bytes")]
    Truncated(usize),
    #[error("it is damaged: its checksum is wrong")]
    Damaged,
    #[error(transparent)]
    Unreadable(#[from] io::Error),
}

/// Over the header's first 20 bytes and the body.
fn checksum(start: &[u8], body: &[u8]) -> [u8; 4] {
    let mut sum = crc32fast::Hasher::new();
    [start, body].into_iter().for_each(|part| sum.update(part));
    sum.finalize().to_le_bytes()
}

pub(crate) fn seal(body: &[u8]) -> Vec<u8> {
    let start = [&MAGIC[..], &VERSION.to_le_bytes(), &(body.len() as u64).to_le_bytes()].concat();
    [&start, &checksum(&start, body)[..], body].concat()
}

/// Whether it starts as one does, whatever follows.
pub(crate) fn is_state_file(path: &std::path::Path) -> bool {
    let mut start = [0; MAGIC.len()];
    path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == MAGIC
}

/// Returns the version and the body. It reads no further into a file that is something else.
pub(super) fn open(mut file: impl Read) -> Result<(u32, Vec<u8>), Flaw> {
    let (mut head, mut body) = (Vec::new(), Vec::new());
    file.by_ref().take(HEADER as u64).read_to_end(&mut head)?;
    if !head.starts_with(&MAGIC[..head.len().min(MAGIC.len())]) {
        return Err(if head.windows(8).any(|word| word == FIRECRACKER_MAGIC) {
            Flaw::Firecracker
        } else {
            Flaw::Foreign
        });
    }
    let head: &[u8; HEADER] = head.first_chunk().ok_or(Flaw::Truncated(head.len()))?;
    let version = u32::from_le_bytes(head[8..12].try_into().expect("four bytes"));
    let length = u64::from_le_bytes(head[12..20].try_into().expect("eight bytes"));
    if version > VERSION {
        return Err(Flaw::Newer(version));
    }
    file.take(length.saturating_add(1)).read_to_end(&mut body)?;
    if (body.len() as u64) < length {
        return Err(Flaw::Truncated(HEADER + body.len()));
    }
    if head[20..] == checksum(&head[..20], &body) { Ok((version, body)) } else { Err(Flaw::Damaged) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cut_and_no_flipped_bit_goes_unnoticed() {
        let file = seal(b"{\"body\": 1}");
        assert_eq!(open(&file[..]).unwrap(), (VERSION, b"{\"body\": 1}".into()));
        for at in 0..file.len() {
            assert!(matches!(open(&file[..at]), Err(Flaw::Truncated(length)) if length == at));
            for bit in 0..8 {
                let mut flipped = file.clone();
                flipped[at] ^= 1 << bit;
                assert!(open(&flipped[..]).is_err());
            }
        }
        assert!(matches!(open(&[&file[..], b" "].concat()[..]), Err(Flaw::Damaged)));
    }
}
