//! The default guest, and running a command in a guest.

mod archive;
mod disk;
mod images;
mod job;
mod ports;
#[path = "../../agent/protocol.rs"]
pub(crate) mod protocol;

pub(crate) use archive::Archive;
pub(crate) use images::Images;
pub(crate) use job::{BOOT_ARGS, Ending, Job, Session, Streams};
pub(crate) use ports::{JobState, Pipes, Ports};

/// The program in `agent/`, as the build script compiled it.
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
const AGENT_PATH: &str = "/.bellows/init";
