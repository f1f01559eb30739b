//! What the agent and the monitor agree on.

/// The job, as the settings of a [request to run a command](crate::frame::Kind::Exec). With `rows` it runs on the serial port.
/// `image`, `network` and `waits` have the agent mount an image as the root, set passt's network up, and wait for files.
pub const JOB_FILE: &core::ffi::CStr = c"/.bellows/job";
/// In a command's environment.
pub const MOST_VARIABLES: usize = 4096;
/// In `/lib/modules/RELEASE/`: the paths of the modules to load, each ending in a zero byte. With a
/// dot and a virtio device ID after its name, such a list is loaded only if that device is present.
pub const MODULE_LIST: &str = "bellows.load";
/// The names under which the agent is a tool.
pub const TOOLS: [&str; 2] = ["pattern", "wire"];

/// The agent's vsock port, on which it takes [requests](crate::frame).
pub const SERVICE_PORT: u32 = u32::from_be_bytes(*b"bell");
/// The monitor's own calls come from this port on, and no other host program's do.
pub const FIRST_MONITOR_PORT: u32 = 1 << 31;
/// The host's vsock port for a job's output. The agent sends a [`Chunk`] with its bytes, and the monitor confirms it with a byte.
pub const OUTPUT_PORT: u32 = SERVICE_PORT + 1;
/// That for its input. The agent says in eight bytes how much it has taken so far. The monitor answers with a length in four, and
/// so many further bytes. None mean the end.
pub const INPUT_PORT: u32 = SERVICE_PORT + 2;
/// Of output or input.
pub const LONGEST_CHUNK: usize = 64 << 10;
/// The length of a [`Chunk`].
pub const CHUNK_HEADER: usize = 13;

/// What comes before a piece of a job's output.
#[derive(Clone, Copy)]
pub struct Chunk {
    /// From 0 on. One that was not confirmed comes again on the next connection.
    pub number: u64,
    /// 0 for standard output, and 1 for standard error.
    pub stream: u8,
    /// Of the piece.
    pub len: u32,
}

impl Chunk {
    /// As it is sent.
    pub fn to_bytes(self) -> [u8; CHUNK_HEADER] {
        let mut bytes = [self.stream; CHUNK_HEADER];
        bytes[1..5].copy_from_slice(&self.len.to_le_bytes());
        bytes[5..].copy_from_slice(&self.number.to_le_bytes());
        bytes
    }

    /// The reverse.
    pub fn from_bytes(&[stream, a, b, c, d, ref number @ ..]: &[u8; CHUNK_HEADER]) -> Self {
        Self { number: u64::from_le_bytes(*number), stream, len: u32::from_le_bytes([a, b, c, d]) }
    }
}

/// The addresses that a guest of passt sees.
pub mod passt {
    use core::net::Ipv4Addr;

    /// Its own.
    pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
    /// Of its network.
    pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
    /// Its route to all others.
    pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
    /// It stands for the host's.
    pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
}

/// The I/O ports of a job. Its streams use them only in a guest without vsock.
pub const PORTS: core::ops::Range<u16> = 0x610..0x628;
/// Write: one or four bytes of standard output.
pub const STDOUT: u16 = 0x610;
/// Write: the same for standard error.
pub const STDERR: u16 = 0x614;
/// Read: how many bytes of input wait. After a zero, a byte on the serial port announces a change.
pub const INPUT_COUNT: u16 = 0x618;
/// The count once all input has been read.
pub const END_OF_INPUT: u32 = u32::MAX;
/// Read: the next one or four bytes of input.
pub const INPUT: u16 = 0x61c;
/// Write: the command is about to start.
pub const STARTED: u16 = 0x620;
/// Write: the command's exit status.
pub const EXITED: u16 = 0x624;

/// Read, with or without a job: how many MiB of its available memory a guest that sizes itself may count on. All
/// ones mean that auto size is off.
pub const ROOM: u16 = 0x628;
/// The answer while auto size has no more to plug.
pub const AT_FULL_SIZE: u32 = 1;

/// Write, with or without a job: [`SERVING`] or [`NOT_SERVING`].
pub const SERVICE: u16 = 0x62c;
/// The agent takes requests from here on.
pub const SERVING: u8 = 1;
/// It never will, since the guest has no vsock.
pub const NOT_SERVING: u8 = 2;

/// The ports by which a clone gets its identity, with or without a job. A press of F12 says that one is offered.
pub const IDENTITY_PORTS: core::ops::Range<u16> = 0x640..0x648;
/// Read: four bytes that name the identity on offer, or zeros. That also makes [`IDENTITY`] start again.
/// Write: those of an identity that has been taken. Any write says that the agent listens.
pub const TICKET: u16 = 0x640;
/// Read: the next one or four bytes of the identity, and then zeros. It has the time in nanoseconds since 1970 (8 bytes),
/// a seed (32), a machine id (16), the first MAC address (6) and the host name. Without a name, only the first two count.
pub const IDENTITY: u16 = 0x644;
/// The longest host name.
pub const HOST_NAME_BYTES: usize = 64;

/// The address of a clone's interface, by its `place` among the network devices.
pub fn mac_of_interface(mut first: [u8; 6], place: usize) -> [u8; 6] {
    first[5] = first[5].wrapping_add(place as u8);
    first
}
