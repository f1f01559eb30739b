//! The program that Bellows puts into a guest. As process 1 it sets the system up, runs the
//! user's command, and serves requests for further commands and for files. Under any other id it is `pattern`, which fills and checks memory, or, if that is
//! its name, `wire`, which moves bytes over a socket.
//!
//! It uses no C library, so it builds wherever Rust does and runs in any initrd. This package serves the `bellows`
//! command, and promises no stable API.

#![cfg_attr(not(test), no_std)]

mod account;
mod boot_args;
mod churn;
mod cpus;
mod disks;
mod drivers;
pub mod frame;
mod identity;
mod init;
mod job;
mod mounts;
mod network;
mod overlay;
mod pace;
mod partitions;
mod pattern;
mod pipes;
pub mod protocol;
mod root;
mod service;
mod switch;
mod sys;
mod terminal;
mod text;
mod throttle;
pub mod tree;
mod wire;

use core::ffi::CStr;

pub use sys::{Error, Owner, exit};
pub use text::complain;

/// The static executable.
#[cfg(feature = "embedded")]
pub static PROGRAM: &[u8] = include_bytes!(env!("PROGRAM"));

/// Does what the process's id and arguments ask for, and returns the exit status.
pub fn main(arguments: &mut dyn Iterator<Item = &'static CStr>) -> u8 {
    if rustix::process::getpid().is_init() {
        init::run();
    }
    if arguments.next().and_then(|path| path.to_bytes().rsplit(|&byte| byte == b'/').next()) == Some(b"wire") {
        return wire::run(arguments);
    }
    let mut arguments = arguments.peekable();
    match arguments.next_if(|word| [c"churn", c"pace"].contains(word)).map(CStr::to_bytes) {
        Some(b"churn") => churn::run(&mut arguments),
        Some(_) => pace::run(&mut arguments),
        None => pattern::run(&mut arguments),
    }
}
