//! Letting go of the memory that the process itself can do without.

#![allow(unsafe_code)] // The C library knows the heap's free pages, and where the code is mapped.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use guest_mm::ByteSize;

const PAGE: u64 = ByteSize::PAGE.bytes();
/// By then a client has had its answer, and has read the figures.
const SECOND_PASS: Duration = Duration::from_secs(1);

unsafe extern "C" fn unmap_code(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
    // SAFETY: the C library passes a loaded object, and keeps it loaded meanwhile.
    let (base, headers) =
        unsafe { ((*object).dlpi_addr, std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into())) };
    for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W == 0) {
        let start = (base + header.p_vaddr).next_multiple_of(PAGE);
        let len = (base + header.p_vaddr + header.p_memsz).saturating_sub(start) / PAGE * PAGE;
        // SAFETY: these are whole pages of a segment that is never written, so a touch reads the same again.
        unsafe { libc::madvise(start as *mut c_void, len as usize, libc::MADV_DONTNEED) };
    }
    0
}

/// Has each large buffer go back to the host when it is freed. glibc otherwise stops that at the first, and
/// the heap of every thread then keeps megabytes.
pub(super) fn return_large_buffers() {
    // SAFETY: it has no precondition. The value is the default, which stays fixed once it has been set.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Frees what the heap does not use, and leaves the code to the page cache until it runs again. It does so
/// once more a moment later, since answering the call maps megabytes of code that an idle guest has no use for.
pub fn trim() {
    // Relaxed: it only keeps a second thread from starting.
    static IS_DUE: AtomicBool = AtomicBool::new(false);
    let later = || {
        std::thread::sleep(SECOND_PASS);
        IS_DUE.store(false, Relaxed);
        trim_now();
    };
    if !IS_DUE.swap(true, Relaxed) && std::thread::Builder::new().name("trim".into()).spawn(later).is_err() {
        IS_DUE.store(false, Relaxed);
    }
    trim_now();
}

/// Gives the heap's free pages back to the host.
pub fn trim_heap() {
    // SAFETY: it has no precondition.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The same for the heap, and for what deeper calls have left on the stack. It is for the process's first thread.
#[inline(never)]
pub fn trim_first_thread() {
    /// Less than the gap that Linux keeps below that stack.
    const DEPTH: u64 = 512 << 10;
    trim_heap();
    if rustix::thread::gettid() == rustix::process::getpid() {
        let here = 0u8;
        let end = (&raw const here) as u64 / PAGE * PAGE - PAGE;
        // SAFETY: a whole page lies between this frame and the range, which is more than the call needs. What lies in the range is
        // dead stack, or not mapped.
        unsafe { libc::madvise((end - DEPTH) as *mut c_void, DEPTH as usize, libc::MADV_DONTNEED) };
    }
}

fn trim_now() {
    trim_heap();
    // SAFETY: it has no precondition, and the callback ignores its argument.
    unsafe { libc::dl_iterate_phdr(Some(unmap_code), std::ptr::null_mut()) };
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn a_large_buffer_is_a_mapping_of_its_own_after_a_larger_one_was_freed() {
        return_large_buffers();
        drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));
        let mut buffer = Vec::<u8>::with_capacity(20 << 20);
        // SAFETY: the buffer came from `malloc`, and lives.
        let usable = unsafe { libc::malloc_usable_size(buffer.as_mut_ptr().cast()) };
        // A mapping is rounded up to pages, and a piece of the heap to two words.
        assert!(usable - buffer.capacity() > PAGE as usize / 2, "{usable}");
    }
}
