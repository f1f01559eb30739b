//! Has this machine read an image for a monitor on the emulated host, which sees no holes and reads slowly.
//!
//! They talk on the stream that keeps the image's lock. The monitor sends a byte. It gets the image's length, that of
//! its ledger, and the ledger. Both lengths are 0 if the image cannot be read.

use std::fs::File;
use std::io::{self, Read, Write};

use super::ledger::Ledger;
use super::raw::{recall, remember};
use super::tracker::Tracker;

pub(super) fn ask(mut stream: &File, disk_bytes: u64) -> Option<Ledger> {
    let mut lengths = [[0; 8]; 2];
    stream.write_all(&[0]).and_then(|()| stream.read_exact(lengths.as_flattened_mut())).ok()?;
    let ([found_bytes, length], mut ledger) = (lengths.map(u64::from_le_bytes), Vec::new());
    stream.take(length).read_to_end(&mut ledger).ok()?;
    Ledger::from_bytes(disk_bytes, &ledger).filter(|_| found_bytes == disk_bytes)
}

fn read(image: &File) -> io::Result<(u64, Vec<u8>)> {
    let tracker = Tracker::new(image.try_clone()?, recall)?;
    let found = tracker.with_ledger(|ledger| (ledger.chunks.disk_bytes, ledger.to_bytes()))?;
    remember(&tracker);
    Ok(found)
}

/// Until the monitor ends the stream.
pub(crate) fn answer_for_image(image: &File, questions: &mut dyn Read, answers: &mut dyn Write) -> io::Result<()> {
    while questions.read_exact(&mut [0]).is_ok() {
        let (disk_bytes, ledger) = read(image).unwrap_or_default();
        answers.write_all(&[&disk_bytes.to_le_bytes()[..], &(ledger.len() as u64).to_le_bytes(), &ledger].concat())?;
    }
    Ok(())
}
