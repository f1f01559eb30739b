//! Letting go of the memory that the process itself can do without.

#![allow(unsafe_code)] // The C library knows the heap's free pages, and where the code is mapped.

use std::ffi::{c_int, c_void};

use guest_mm::ByteSize;

const PAGE: u64 = ByteSize::PAGE.bytes();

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

/// Frees what the heap does not use, and leaves the code to the page cache until it runs again.
pub(crate) fn trim() {
    // SAFETY: neither call has a precondition, and the callback ignores its argument.
    unsafe {
        #[cfg(target_env = "gnu")]
        libc::malloc_trim(0);
        libc::dl_iterate_phdr(Some(unmap_code), std::ptr::null_mut());
    }
}
