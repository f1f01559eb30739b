//! What the agent and the monitor agree on.

/// The job, as strings that each end in a zero byte: the mode, the terminal's rows and columns, a
/// `TERM=` setting, and the command's words.
pub const JOB_FILE: &core::ffi::CStr = c"/.bellows/job";
/// The mode in which the command runs on the serial port.
pub const ON_TERMINAL: &str = "terminal";
/// The mode in which it gets pipes, which the agent ties to the ports below.
pub const ON_PIPES: &str = "pipes";
/// In `/lib/modules/RELEASE/`: the paths of the modules to load, each ending in a zero byte. With a
/// dot and a virtio device ID after its name, such a list is loaded only if that device is present.
pub const MODULE_LIST: &str = "bellows.load";
/// The names under which the agent is a tool.
pub const TOOLS: [&str; 2] = ["pattern", "wire"];

/// The I/O ports.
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
