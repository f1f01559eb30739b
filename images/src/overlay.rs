//! What is laid over any initrd to run one command: the agent as its init, and the command.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use bellows_agent::{PROGRAM, protocol};
use bellows_confine::process::terminal::WindowSize;

use crate::Archive;

pub const AGENT_PATH: &str = "/.bellows/init";

/// Without a `terminal` the command gets pipes.
pub fn job_overlay(command: &[OsString], terminal: Option<WindowSize>) -> Vec<u8> {
    let (mode, term) = match terminal {
        Some(_) => (protocol::ON_TERMINAL, std::env::var("TERM").unwrap_or("linux".into())),
        None => (protocol::ON_PIPES, "dumb".into()),
    };
    let WindowSize { rows, columns } = terminal.unwrap_or_default();
    let mut job = format!("{mode}\0{rows}\0{columns}\0TERM={term}\0").into_bytes();
    job.extend(command.iter().flat_map(|word| word.as_bytes().iter().chain(&[0])));
    let mut archive = Archive::default();
    archive.file(AGENT_PATH, PROGRAM);
    archive.file(&protocol::JOB_FILE.to_string_lossy(), &job);
    archive.finish()
}
