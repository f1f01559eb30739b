//! Finds a partition by its `PARTUUID`, from the partition tables themselves.

use rustix::fd::OwnedFd;
use rustix::fs::{OFlags, ioctl_blksszget};
use rustix::io::pread;

use crate::sys;
use crate::text::{Text, shown, text};

/// The path of the partition's device.
pub fn find(wanted: &str) -> Option<Text> {
    let mut found = None;
    sys::for_each_name(c"/sys/block", |disk| {
        let disk = shown(disk);
        sys::for_each_name(&text!("/sys/block/{disk}"), |partition| {
            let partition = shown(partition);
            let number = partition.strip_prefix(disk).and_then(|rest| rest.trim_start_matches('p').parse().ok());
            let Some(number @ 1..) = number.filter(|_| found.is_none()) else { return };
            let id = sys::open(&text!("/dev/{disk}"), OFlags::RDONLY).and_then(|disk| id(disk, number));
            if id.is_ok_and(|id| shown(&id).eq_ignore_ascii_case(wanted)) {
                found = Some(text!("/dev/{partition}"));
            }
        });
    });
    found
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// A GPT gives each partition a GUID. With an MBR it is the disk's signature and the number.
fn id(disk: OwnedFd, number: u64) -> sys::Result<Text> {
    const PROTECTIVE: u8 = 0xee;
    let (mut mbr, mut header, mut guid) = ([0; 512], [0; 92], [0; 16]);
    pread(&disk, &mut mbr, 0)?;
    if mbr[446..510].chunks(16).all(|entry| entry[4] != PROTECTIVE) {
        return Ok(text!("{:08x}-{number:02x}", little_endian(&mbr[440..444])));
    }
    let sector: u64 = ioctl_blksszget(&disk)?.into();
    pread(&disk, &mut header, sector)?;
    let (table, entry_size) = (little_endian(&header[72..80]), little_endian(&header[84..88]));
    pread(&disk, &mut guid, table.saturating_mul(sector).saturating_add((number - 1) * entry_size + 16))?;
    guid[8..10].reverse();
    guid[10..].reverse();
    let [a, b, c, d, e] = [0..4, 4..6, 6..8, 8..10, 10..16].map(|field| little_endian(&guid[field]));
    Ok(text!("{a:08x}-{b:04x}-{c:04x}-{d:04x}-{e:012x}"))
}
