//! What PAX records and GNU's long names say about the entry that follows them.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result};

use crate::roots::tree::{Name, Time};

const NANOSECONDS: u32 = 1_000_000_000;

#[derive(Default)]
pub struct Extensions {
    pub path: Option<Vec<u8>>,
    pub target: Option<Vec<u8>>,
    pub bytes: Option<u64>,
    pub uid: Option<u64>,
    pub gid: Option<u64>,
    pub modified: Option<Time>,
    pub xattrs: BTreeMap<Name, Box<[u8]>>,
    pub is_sparse: bool,
}

fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn split(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    text.iter().position(|&byte| byte == separator).map(|at| (&text[..at], &text[at + 1..]))
}

fn time(text: &[u8]) -> Option<Time> {
    let (whole, fraction) = split(text, b'.').unwrap_or((text, b""));
    let seconds: i64 = parse(whole)?;
    let nanoseconds = parse(&Vec::from_iter(fraction.iter().copied().chain([b'0'; 9]).take(9)))?;
    Some(match whole.starts_with(b"-") && nanoseconds > 0 {
        true => Time { seconds: seconds.checked_sub(1)?, nanoseconds: NANOSECONDS - nanoseconds },
        false => Time { seconds, nanoseconds },
    })
}

fn up_to_zero(text: &[u8]) -> Vec<u8> {
    split(text, 0).map_or(text, |(before, _)| before).into()
}

impl Extensions {
    pub fn set_long_path(&mut self, data: &[u8]) -> Result<()> {
        self.path = Some(up_to_zero(data));
        Ok(())
    }

    pub fn set_long_target(&mut self, data: &[u8]) -> Result<()> {
        self.target = Some(up_to_zero(data));
        Ok(())
    }

    pub fn add_records(&mut self, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            data = self.add_record(data).context("a PAX header is damaged")?;
        }
        Ok(())
    }

    /// Takes `LENGTH KEY=VALUE\n` off the front. Only the length tells its end, since a value may hold any byte.
    fn add_record<'d>(&mut self, data: &'d [u8]) -> Option<&'d [u8]> {
        let (record, rest) = data.split_at_checked(parse(split(data, b' ')?.0)?)?;
        let (key, value) = split(split(record.strip_suffix(b"\n")?, b' ')?.1, b'=')?;
        match key {
            _ if key.starts_with(b"GNU.sparse.") => self.is_sparse = true,
            _ if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") => {
                _ = self.xattrs.insert(name.into(), value.into())
            }
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.into()),
            b"linkpath" => self.target = Some(value.into()),
            b"size" => self.bytes = Some(parse(value)?),
            b"uid" => self.uid = Some(parse(value)?),
            b"gid" => self.gid = Some(parse(value)?),
            b"mtime" => self.modified = Some(time(value)?),
            _ => {}
        }
        Some(rest)
    }
}
