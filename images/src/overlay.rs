//! What is laid over any initrd to run one command: the agent as its init, and the command.

use bellows_agent::{PROGRAM, protocol};

use crate::Archive;

pub const AGENT_PATH: &str = "/.bellows/init";

/// `job` is what [`protocol::JOB_FILE`] holds.
pub fn job_overlay(job: &[u8]) -> Vec<u8> {
    let mut archive = Archive::default();
    archive.file(AGENT_PATH, PROGRAM);
    archive.file(&protocol::JOB_FILE.to_string_lossy(), job);
    archive.finish()
}
