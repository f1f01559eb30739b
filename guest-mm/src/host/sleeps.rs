//! Whether a thread has had to wait.

/// How often this thread has given up its processor to wait for something. Being preempted does not count.
pub(crate) fn sleeps_of_this_thread() -> libc::c_long {
    // SAFETY: the structure is plain integers, and the kernel writes no more than it.
    #[allow(unsafe_code)]
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_nvcsw
    }
}
