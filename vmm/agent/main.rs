//! The program that Bellows puts into a guest. As process 1 it sets the system up and runs the
//! user's command; under any other id it is `pattern`, which fills and checks memory, or, if that is
//! its name, `wire`, which moves bytes over a socket.
//!
//! It uses no C library, so it builds wherever Rust does and runs in any initrd.

#![no_std]
#![no_main]
#![deny(clippy::undocumented_unsafe_blocks)]

mod boot_args;
mod churn;
mod disks;
mod drivers;
mod init;
mod job;
mod mounts;
mod pace;
mod partitions;
mod pattern;
mod protocol;
mod relay;
mod root;
mod runtime;
mod switch;
mod sys;
mod throttle;
mod wire;

use core::ffi::CStr;

fn main(arguments: &mut dyn Iterator<Item = &'static CStr>) -> u8 {
    if sys::is_init() {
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
