//! Page contents that depend on a stamp and on their own address, so that a page that is zeroed,
//! stale or misplaced is caught. Relaxed throughout: whoever hands a page over orders the accesses.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Cpu, OrderError, Reply, Span};

/// A page's first word. The others are its multiples.
fn first_word(address: u64, stamp: u64) -> u64 {
    let mixed = (address ^ stamp.rotate_left(40)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    if stamp == 0 { 0 } else { (mixed ^ mixed >> 29) | 1 }
}

fn write(words: &[AtomicU64], first: u64) {
    (1..).zip(words).for_each(|(place, word)| word.store(first.wrapping_mul(place), Relaxed));
}

fn compare(words: &[AtomicU64], page: u64, first: u64) -> Result<(), OrderError> {
    (0..).zip(words).try_for_each(|(place, word)| {
        let (expected, found) = (first.wrapping_mul(place + 1), word.load(Relaxed));
        if found == expected { Ok(()) } else { Err(OrderError::Changed { address: page + 8 * place, expected, found }) }
    })
}

pub(super) fn fill(cpu: &impl Cpu, span: Span, stamp: u64) -> Span {
    span.addresses().for_each(|page| write(cpu.page(page), first_word(page, stamp)));
    span
}

pub(super) fn check(cpu: &impl Cpu, span: Span, stamp: u64) -> Reply {
    span.addresses().try_for_each(|page| compare(cpu.page(page), page, first_word(page, stamp))).map(|()| span)
}

/// Writes only the first word of each page, as the papers' benchmarks do.
pub(super) fn touch(cpu: &impl Cpu, span: Span, stamp: u64) {
    span.addresses().for_each(|page| write(&cpu.page(page)[..1], first_word(page, stamp)));
}

pub(super) fn check_touch(cpu: &impl Cpu, span: Span, stamp: u64) -> Result<(), OrderError> {
    span.addresses().try_for_each(|page| compare(&cpu.page(page)[..1], page, first_word(page, stamp)))
}
