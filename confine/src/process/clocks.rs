//! The clocks that the standard library lacks. rustix's are not used, since on their first reading
//! they may need `/proc`, which a jail does not have.

#![allow(unsafe_code)] // The C library's clocks.

use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

fn read(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live value.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// What all of the process's threads have used so far.
pub fn cpu_time() -> Duration {
    read(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// What one of them has, or nothing once it has ended.
pub fn cpu_time_of(thread: &JoinHandle<()>) -> Duration {
    let mut clock = 0;
    // SAFETY: a thread that has a handle is neither joined nor detached, and the pointer is to a live value.
    let is_alive = unsafe { libc::pthread_getcpuclockid(thread.as_pthread_t(), &mut clock) } == 0;
    if is_alive { read(clock) } else { Duration::ZERO }
}

/// The monotonic clock, as other processes read it too.
pub fn uptime() -> Duration {
    read(libc::CLOCK_MONOTONIC)
}

/// Since 1970, by the coarse clock from which files get their times.
pub fn file_time() -> Duration {
    read(libc::CLOCK_REALTIME_COARSE)
}

pub fn local_time() -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    // SAFETY: zeros are a valid `tm`, and both pointers are to live values.
    let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = unsafe {
        let mut time = std::mem::zeroed();
        libc::localtime_r(&(now.as_secs() as _), &mut time);
        time
    };
    let (year, month, nanos) = (tm_year + 1900, tm_mon + 1, now.subsec_nanos());
    format!("{year}-{month:02}-{tm_mday:02}T{tm_hour:02}:{tm_min:02}:{tm_sec:02}.{nanos:09}")
}
