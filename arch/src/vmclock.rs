//! The page of the VMClock device, from which a guest's programs learn that it has been restored or forked.
//!
//! The layout is that of the UAPI Group's VMClock specification. Like Firecracker's, this page tells no time.

/// Where the fields lie.
const SIZE: usize = 4;
const VERSION: usize = 8;
const COUNTER_ID: usize = 10;
const SEQUENCE: usize = 12;
const DISRUPTIONS: usize = 16;
const FLAGS: usize = 24;
const GENERATION: usize = 104;

/// The bytes that the guest may map.
pub(crate) const PAGE: u32 = 0x1000;

/// The start of the page after so many `restores`. The guest must not run while it is written.
pub fn fields(restores: u64) -> [u8; 112] {
    const NO_COUNTER: u8 = 0xff;
    const HAS_GENERATION: u64 = 1 << 8;
    const NOTIFIES: u64 = 1 << 9;
    let mut fields = [0; 112];
    let mut put = |at: usize, bytes: &[u8]| fields[at..at + bytes.len()].copy_from_slice(bytes);
    put(0, b"VCLK");
    put(SIZE, &PAGE.to_le_bytes());
    put(VERSION, &1u16.to_le_bytes());
    put(COUNTER_ID, &[NO_COUNTER]);
    // An odd sequence would mean a change in progress. A reader that was saved midway finds a new one, and starts again.
    put(SEQUENCE, &((restores as u32) << 1).to_le_bytes());
    put(DISRUPTIONS, &restores.to_le_bytes());
    put(FLAGS, &(HAS_GENERATION | NOTIFIES).to_le_bytes());
    put(GENERATION, &restores.to_le_bytes());
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_restore_counts_once_and_leaves_the_sequence_even() {
        let words = Vec::from_iter(fields(2).as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)));
        assert_eq!(words[..4], [0x1000_4b4c_4356, 0x4_00ff_0001, 2, 0x300]);
        assert_eq!((&words[4..13], words[13]), (&[0; 9][..], 2));
    }
}
