//! Firecracker's handshake: a JSON array of regions with a userfaultfd attached. It has no framing, and only
//! Bellows gets a reply.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bellows_confine::process;
use guest_mm::ByteSize;
use guest_mm::handler::MappedRegion;
use rustix::process::Pid;
use serde::Deserialize;

use crate::snapshot::ASKS_FOR_FILE;

const LONGEST: usize = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Region {
    base_host_virt_addr: u64,
    size: u64,
    offset: u64,
    page_size: Option<u64>,
    /// Deprecated, and in bytes despite its name.
    page_size_kib: Option<u64>,
}

impl From<Region> for MappedRegion {
    fn from(region: Region) -> Self {
        // Releases that know no huge pages send neither.
        let page_size = region.page_size.or(region.page_size_kib).map_or(ByteSize::PAGE, ByteSize::new);
        Self { address: region.base_host_virt_addr, size: ByteSize::new(region.size), offset: region.offset, page_size }
    }
}

/// What has come beside the text, even if that is refused.
#[derive(Default)]
pub(super) struct Attachments {
    pub(super) descriptors: Vec<OwnedFd>,
    /// Who sent them.
    pub(super) sender: Option<Pid>,
    /// Whether the text starts with [`ASKS_FOR_FILE`], as that of Bellows does.
    pub(super) asks_for_file: bool,
}

/// `None` if the caller hangs up without a word, as one does that only looks for a listener.
pub(super) fn read(socket: &UnixStream, attached: &mut Attachments) -> Result<Option<Vec<MappedRegion>>> {
    let (mut text, mut len, start) = (vec![0; LONGEST], 0, Instant::now());
    loop {
        ensure!(len < LONGEST, "the handshake is longer than {LONGEST} bytes");
        socket.set_read_timeout(Some(TIMEOUT.saturating_sub(start.elapsed()).max(Duration::from_millis(1))))?;
        let received = match process::receive(socket, &mut text[len..]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!("no whole handshake came in {TIMEOUT:?}"),
            other => other.context("cannot read the handshake")?,
        };
        if received.len == 0 {
            ensure!(len == 0, "the handshake breaks off");
            return Ok(None);
        }
        len += received.len;
        attached.asks_for_file = text.starts_with(ASKS_FOR_FILE.as_bytes());
        if !received.descriptors.is_empty() {
            attached.descriptors.extend(received.descriptors);
            attached.sender = received.sender;
        }
        ensure!(attached.descriptors.len() < 2, "the handshake has more than one descriptor");
        match serde_json::from_slice::<Vec<Region>>(&text[..len]) {
            Ok(regions) => return Ok(Some(regions.into_iter().map(Into::into).collect())),
            Err(error) if error.is_eof() => {}
            Err(error) => return Err(error).context("the handshake is no list of regions"),
        }
    }
}
