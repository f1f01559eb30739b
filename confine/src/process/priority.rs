//! Who goes first where threads outnumber cores: I/O and the API.
//!
//! No thread is demoted. A vCPU may wait for any that works on memory: for a plug, a deflate or a free page report,
//! or for the drain that an eviction needs.

#![allow(unsafe_code)] // The C library does not wrap the scheduler's attributes.

/// The shortest that Linux takes. From 6.12 on, a thread that wakes preempts one with a longer slice.
const SHORT_SLICE_NS: u64 = 100_000;
/// Twice the longest that it gives by default.
const LONG_SLICE_NS: u64 = 6_000_000;

/// This thread runs sooner after it wakes, and gets no more time in all. It is only a hint, so a host may refuse it.
/// A policy that the user has chosen stays.
pub fn hurry() {
    ask_for_slice(SHORT_SLICE_NS);
}

/// The reverse: others that wake run before this thread, which gets no less time in all.
pub fn make_way() {
    ask_for_slice(LONG_SLICE_NS);
}

fn ask_for_slice(nanoseconds: u64) {
    // SAFETY: zeros are valid attributes, and both calls get a pointer to them, the first with their size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let is_known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0) == 0;
        if is_known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = nanoseconds;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
