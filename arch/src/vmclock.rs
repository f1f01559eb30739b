//! The page of the VMClock device, from which a guest's programs learn that it has been restored or forked.
//!
//! The layout is that of the UAPI Group's VMClock specification. Like Firecracker's, this page tells no time.

/// The part of the page that has fields.
pub type Fields = [u8; 112];

const MAGIC: [u8; 4] = *b"VCLK";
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

/// Those of a guest that has just booted.
pub(crate) fn at_boot() -> Fields {
    const NO_COUNTER: u8 = 0xff;
    const HAS_GENERATION: u64 = 1 << 8;
    const NOTIFIES: u64 = 1 << 9;
    let mut fields = [0; size_of::<Fields>()];
    let mut put = |at: usize, bytes: &[u8]| fields[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, &MAGIC);
    put(SIZE, &PAGE.to_le_bytes());
    put(VERSION, &1u16.to_le_bytes());
    put(COUNTER_ID, &[NO_COUNTER]);
    put(FLAGS, &(HAS_GENERATION | NOTIFIES).to_le_bytes());
    fields
}

/// Those for a restored guest, which must not run while they are written. `None` if it was booted without the device.
pub fn after_restore(mut fields: Fields) -> Option<Fields> {
    let mut add = |at: usize, bytes: usize, step: u64| {
        let (field, mut value) = (&mut fields[at..at + bytes], [0; 8]);
        value[..bytes].copy_from_slice(field);
        field.copy_from_slice(&u64::from_le_bytes(value).wrapping_add(step).to_le_bytes()[..bytes]);
    };
    // An odd sequence would mean a change in progress. A reader that was saved midway finds a new one, and starts again.
    add(SEQUENCE, 4, 2);
    add(DISRUPTIONS, 8, 1);
    add(GENERATION, 8, 1);
    fields.starts_with(&MAGIC).then_some(fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_restore_counts_once_and_a_guest_without_the_device_is_left_alone() {
        let fields = after_restore(at_boot()).and_then(after_restore).unwrap();
        let words = Vec::from_iter(fields.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)));
        assert_eq!(words[..4], [0x1000_4b4c_4356, 0x4_00ff_0001, 2, 0x300]);
        assert_eq!((&words[4..13], words[13]), (&[0; 9][..], 2));
        assert_eq!(after_restore([0; 112]), None);
    }
}
