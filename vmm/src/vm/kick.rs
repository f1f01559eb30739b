//! The two signals that bring a vCPU out of the guest: a kick from another thread, and the `SIGBUS`
//! with which the host reports a touch of a poisoned page.
//!
//! Either handler sets `immediate_exit`, so a signal that comes just before `KVM_RUN` is not lost.

#![allow(unsafe_code)] // Signal handlers, and the page that a vCPU shares with KVM.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use kvm_ioctls::VcpuFd;
use rustix::thread::{Pid, gettid};

thread_local! {
    // Neither has a destructor or a lazy start, so a handler may use them.
    static IMMEDIATE_EXIT: Cell<*mut u8> = const { Cell::new(null_mut()) };
    static POISONED: AtomicUsize = const { AtomicUsize::new(0) };
}

static EARLIER_SIGBUS: OnceLock<libc::sigaction> = OnceLock::new();

/// Returns whether this is a vCPU's thread.
fn set_immediate_exit(value: u8) -> bool {
    let flag = IMMEDIATE_EXIT.get();
    if !flag.is_null() {
        // SAFETY: the pointer is set only while an `Interruptible` owns the mapping, and only this
        // thread and its handlers write the byte.
        unsafe { AtomicU8::from_ptr(flag) }.store(value, SeqCst);
    }
    !flag.is_null()
}

extern "C" fn on_kick(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    set_immediate_exit(1);
}

extern "C" fn on_sigbus(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid record, which for this signal holds an address.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr()) };
    if code == libc::BUS_MCEERR_AR && set_immediate_exit(1) && POISONED.with(|at| at.swap(address.addr(), SeqCst)) == 0
    {
        return;
    }
    // Not the guest's doing, or the same again before the thread could look: the process is lost.
    if let Some(earlier) = EARLIER_SIGBUS.get() {
        // SAFETY: both calls are async-signal-safe, and the action came from the kernel.
        unsafe {
            libc::sigaction(signal, earlier, null_mut());
            libc::raise(signal);
        }
    }
}

fn install(signal: c_int, handler: extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)) -> libc::sigaction {
    // SAFETY: zeros are a valid action and an empty set, and both handlers are async-signal-safe.
    unsafe {
        let (mut action, mut earlier): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler as usize, libc::SA_SIGINFO | libc::SA_ONSTACK);
        libc::sigaction(signal, &action, &mut earlier);
        earlier
    }
}

/// Interrupts one vCPU. Harmless once its thread has gone.
#[derive(Clone, Copy)]
pub(super) struct Kicker(Pid);

impl Kicker {
    pub(super) fn kick(self) {
        // SAFETY: no memory is involved, and whichever thread of ours gets the signal handles it.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), self.0.as_raw_nonzero().get(), libc::SIGRTMIN()) };
    }
}

/// A vCPU that is bound to the current thread.
pub(super) struct Interruptible {
    fd: VcpuFd,
    _stays_on_thread: PhantomData<*const ()>,
}

impl Interruptible {
    pub(super) fn new(mut fd: VcpuFd) -> (Self, Kicker) {
        EARLIER_SIGBUS.get_or_init(|| {
            install(libc::SIGRTMIN(), on_kick);
            install(libc::SIGBUS, on_sigbus)
        });
        for signal in [libc::SIGRTMIN(), libc::SIGBUS] {
            vmm_sys_util::signal::unblock_signal(signal).expect("both signals exist");
        }
        IMMEDIATE_EXIT.set(&raw mut fd.get_kvm_run().immediate_exit);
        (Self { fd, _stays_on_thread: PhantomData }, Kicker(gettid()))
    }

    pub(super) fn run(&mut self) -> Result<kvm_ioctls::VcpuExit<'_>, kvm_ioctls::Error> {
        self.fd.run()
    }

    pub(super) fn fd(&self) -> &VcpuFd {
        &self.fd
    }

    /// Lets the guest run again, and returns the host address of a poisoned page that it touched.
    pub(super) fn acknowledge(&self) -> Option<usize> {
        set_immediate_exit(0);
        Some(POISONED.with(|at| at.swap(0, SeqCst))).filter(|&address| address != 0)
    }
}

impl Drop for Interruptible {
    fn drop(&mut self) {
        IMMEDIATE_EXIT.set(null_mut());
    }
}
