//! The header of a packet. `virtio-vsock` is not used, since it reads straight from a descriptor
//! chain, and takes a payload in one buffer only.

pub(super) const HEADER_BYTES: usize = 44;
pub(super) const HOST_CID: u64 = 2;
pub(super) const STREAM: u16 = 1;

pub(super) const REQUEST: u16 = 1;
pub(super) const RESPONSE: u16 = 2;
pub(super) const RESET: u16 = 3;
pub(super) const SHUTDOWN: u16 = 4;
pub(super) const DATA: u16 = 5;
pub(super) const CREDIT_UPDATE: u16 = 6;
pub(super) const CREDIT_REQUEST: u16 = 7;

/// The flags of a shutdown.
pub(super) const RECEIVES_NO_MORE: u32 = 1;
pub(super) const SENDS_NO_MORE: u32 = 2;
pub(super) const CLOSED: u32 = RECEIVES_NO_MORE | SENDS_NO_MORE;

/// What tells one connection from another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Ports {
    pub(super) host: u32,
    pub(super) guest: u32,
}

/// What a header says, apart from who speaks.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Packet {
    pub(super) ports: Ports,
    pub(super) kind: u16,
    pub(super) operation: u16,
    pub(super) flags: u32,
    /// Of the payload.
    pub(super) len: u32,
    /// How much the sender buffers at most.
    pub(super) window: u32,
    /// How much it has passed on so far, modulo 2^32.
    pub(super) forwarded: u32,
}

impl Packet {
    pub(super) fn reset(ports: Ports) -> Self {
        Self { ports, kind: STREAM, operation: RESET, ..Self::default() }
    }

    /// `None` unless it is from this guest to the host.
    pub(super) fn from_guest(header: &[u8; HEADER_BYTES], guest_cid: u64) -> Option<Self> {
        let (cids, rest) = header.split_at(16);
        let [guest, host, len, both, flags, window, forwarded] =
            std::array::from_fn(|word| u32::from_le_bytes(rest.as_chunks().0[word]));
        let (ports, kind, operation) = (Ports { host, guest }, both as u16, (both >> 16) as u16);
        let is_ours = cids == [guest_cid, HOST_CID].map(u64::to_le_bytes).as_flattened();
        is_ours.then_some(Self { ports, kind, operation, flags, len, window, forwarded })
    }

    pub(super) fn to_guest(self, guest_cid: u64) -> [u8; HEADER_BYTES] {
        let Self { ports, kind, operation, flags, len, window, forwarded } = self;
        let (both, mut header) = (u32::from(operation) << 16 | u32::from(kind), [0; HEADER_BYTES]);
        let words = [ports.host, ports.guest, len, both, flags, window, forwarded];
        header[..16].copy_from_slice([HOST_CID, guest_cid].map(u64::to_le_bytes).as_flattened());
        header[16..].copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
        header
    }
}
