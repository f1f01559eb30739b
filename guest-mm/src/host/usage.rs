//! What the host knows of the calling thread.

fn usage() -> libc::rusage {
    // SAFETY: the structure is plain integers, and the kernel writes no more than it.
    #[allow(unsafe_code)]
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage
    }
}

/// How often this thread has given up its processor to wait for something. Being preempted does not count.
pub(crate) fn sleeps_of_this_thread() -> libc::c_long {
    usage().ru_nvcsw
}

/// How many page faults it has taken.
pub(crate) fn faults_of_this_thread() -> usize {
    let usage = usage();
    (usage.ru_minflt + usage.ru_majflt) as usize
}

/// The processor that it runs on. rustix would first ask the host for the vDSO, which a confined thread may not.
pub(crate) fn core_of_this_thread() -> Option<usize> {
    // SAFETY: it has no precondition.
    #[allow(unsafe_code)]
    unsafe { libc::sched_getcpu() }.try_into().ok()
}
