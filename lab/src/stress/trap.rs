//! Turns the signal with which the host refuses a native thread's access into a failure of the run.

#![allow(unsafe_code)] // A signal handler.

use std::ffi::{c_int, c_void};
use std::io::{PipeWriter, Read, Write};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use guest_mm::{AddressSpace, Gpa};

use super::{Failure, Run};

const SIGNALS: [c_int; 2] = [libc::SIGBUS, libc::SIGSEGV];

static TRAP: OnceLock<(Arc<AddressSpace>, PipeWriter, [libc::sigaction; 2])> = OnceLock::new();

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let Some((space, pipe, earlier)) = TRAP.get() else { return };
    // SAFETY: the kernel passes a valid record, which for these signals holds an address.
    let Some(address) = space.guest_address(unsafe { (*info).si_addr() }.addr()) else {
        // SAFETY: the action came from the kernel. It gets the signal when the access is repeated.
        unsafe { libc::sigaction(signal, &earlier[usize::from(signal == SIGNALS[1])], std::ptr::null_mut()) };
        return;
    };
    let _ = (&*pipe).write(&address.get().to_ne_bytes());
    loop {
        // SAFETY: it only waits.
        unsafe { libc::pause() };
    }
}

/// Installs `action`, if there is one, and returns the earlier one.
fn swap(signal: c_int, action: Option<extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)>) -> libc::sigaction {
    // SAFETY: zeros are a valid action, and the handler neither locks nor allocates.
    unsafe {
        let [mut new, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
        (new.sa_sigaction, new.sa_flags) =
            (action.map_or(0, |action| action as usize), libc::SA_SIGINFO | libc::SA_ONSTACK);
        libc::sigaction(signal, if action.is_some() { &new } else { std::ptr::null() }, &mut earlier);
        earlier
    }
}

pub(super) fn set(run: &Arc<Run>, space: &Arc<AddressSpace>) -> Result<()> {
    let ((mut reader, writer), run) = (std::io::pipe()?, run.clone());
    let earlier = SIGNALS.map(|signal| swap(signal, None));
    ensure!(TRAP.set((space.clone(), writer, earlier)).is_ok(), "this process has had a native stress run already");
    SIGNALS.into_iter().for_each(|signal| _ = swap(signal, Some(on_signal)));
    std::thread::Builder::new().name("trap".into()).spawn(move || {
        let mut address = [0; 8];
        if reader.read_exact(&mut address).is_ok() {
            let cause = "the host refused an access to memory that a vCPU owns, or that a copy has yet to read";
            run.fail(Failure::new(Some(Gpa::new(u64::from_ne_bytes(address))), cause.into()));
        }
    })?;
    Ok(())
}
