//! Who goes first where threads outnumber cores: I/O and the API, and last the work of giving memory back.

#![allow(unsafe_code)] // The C library does not wrap the scheduler's attributes.

/// The shortest that Linux takes. From 6.12 on, a thread that wakes preempts one with a longer slice.
const SHORT_SLICE_NS: u64 = 100_000;
/// About a tenth of the share of a thread that it competes with.
const NICENESS: i32 = 10;

/// Only a hint, so a host may refuse it. A policy that the user has chosen stays.
fn adjust(change: impl FnOnce(&mut libc::sched_attr)) {
    // SAFETY: zeros are valid attributes, and both calls get a pointer to them, the first with their size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let is_known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0) == 0;
        if is_known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            change(&mut attributes);
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// This thread runs sooner after it wakes, and gets no more time in all.
pub(crate) fn hurry() {
    adjust(|attributes| attributes.sched_runtime = SHORT_SLICE_NS);
}

/// This thread preempts no other, and gives way to those that want its core.
pub(crate) fn give_way() {
    adjust(|attributes| {
        attributes.sched_policy = libc::SCHED_BATCH as u32;
        attributes.sched_nice = (attributes.sched_nice + NICENESS).min(19);
    });
}
