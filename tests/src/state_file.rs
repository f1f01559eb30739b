//! State files, read and changed as the manual describes them.

use serde_json::Value;

/// Format 1, of a Linux guest with every device. It must never change.
pub const FIRST: &[u8] = include_bytes!("../fixtures/format-1.state");
/// Format 2, of the tiny guest with a disk. The same holds.
pub const SECOND: &[u8] = include_bytes!("../fixtures/format-2.state");
/// Format 3, compressed and with a disk of layers. The same holds.
pub const THIRD: &[u8] = include_bytes!("../fixtures/format-3.state");
const HEADER: usize = 24;

/// The JSON after the header.
pub fn body(file: &[u8]) -> Value {
    serde_json::from_slice(&file[HEADER..]).unwrap()
}

/// The same file with another body, and the length and checksum of that.
pub fn changed(file: &[u8], change: impl FnOnce(&mut Value)) -> Vec<u8> {
    let mut body = body(file);
    change(&mut body);
    let body = body.to_string().into_bytes();
    let start = [&file[..12], &(body.len() as u64).to_le_bytes()].concat();
    let checksum = crc32fast::hash(&[&start[..], &body].concat()).to_le_bytes();
    [&start[..], &checksum, &body].concat()
}
