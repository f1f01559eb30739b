//! The built-in guest: a bare-metal program that carries out the host's orders through arena calls.
//!
//! Every vCPU starts at `_start` in long mode, with the first 4 GiB mapped to themselves and
//! interrupts off. There are no exception handlers, so any exception resets the machine.

#![no_std]
#![no_main]
#![deny(clippy::undocumented_unsafe_blocks)]

#[path = "../src/program/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the host uses the rest")]
mod program;

use core::arch::{asm, naked_asm};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use program::{Call, Cpu, DONE, Order, PAGE, SIGNAL_PORT, Span, Station, Status, WAITING};

const DOORBELL: u16 = 0x630;
/// Free boot memory for page directories, enough for 512 GiB.
const DIRECTORIES: u64 = 8 << 20;

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    naked_asm!(
        // The compiler uses SSE registers.
        "mov rax, cr4",
        "or eax, 0x600",
        "mov cr4, rax",
        // The doorbell reads as this vCPU's number, and the stack is at the end of its station.
        "mov dx, {doorbell}",
        "in eax, dx",
        "mov edi, eax",
        "imul esp, eax, {size}",
        "add esp, {top}",
        "call {main}",
        doorbell = const DOORBELL,
        size = const Station::SIZE,
        top = const Station::BASE + Station::SIZE,
        main = sym main,
    )
}

struct Processor(Station);

impl Cpu for Processor {
    fn number(&self) -> u64 {
        self.0.0
    }

    fn call(&mut self, call: Call, span: Span) -> Result<Span, Status> {
        // SAFETY: the host changes only the record and the mapping of the pool.
        let ring = |record: u32| unsafe { asm!("out dx, eax", in("dx") DOORBELL, in("eax") record, options(nostack)) };
        self.0.arena_call(self, call, span, ring)
    }

    fn page(&self, address: u64) -> &[AtomicU64; 512] {
        // SAFETY: addresses are mapped to themselves, and such pages are only ever used as atomics.
        unsafe { &*core::ptr::with_exposed_provenance(address as usize) }
    }

    fn relax(&self) {
        signal(WAITING);
    }
}

fn signal(byte: u8) {
    // SAFETY: the host changes only the mailbox.
    unsafe { asm!("out dx, al", in("dx") SIGNAL_PORT, in("al") byte, options(nostack)) };
}

/// Maps the pool to itself in 2 MiB pages. Every vCPU writes the same entries, each directory before
/// its link, and no processor caches an absent entry.
fn map_pool(cpu: &mut Processor) {
    const PRESENT_WRITABLE_USED: u64 = 0x23;
    const HUGE_DIRTY: u64 = 0xc0;
    let pool = cpu.call(Call::Pool, Span::default()).unwrap_or_else(|_| crash());
    let root: u64;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, cr3", out(reg) root, options(nomem, nostack)) };
    let links = cpu.page(cpu.page(root & !(PAGE - 1))[0].load(Relaxed) & !(PAGE - 1));
    for gib in pool.start >> 30..(pool.start + pool.pages * PAGE).div_ceil(1 << 30) {
        let (link, directory) = (&links[gib as usize], DIRECTORIES + gib * PAGE);
        if link.load(Relaxed) == 0 {
            for (block, entry) in (gib << 9..).zip(cpu.page(directory)) {
                entry.store(block << 21 | HUGE_DIRTY | PRESENT_WRITABLE_USED, Relaxed);
            }
            link.store(directory | PRESENT_WRITABLE_USED, core::sync::atomic::Ordering::Release);
        }
    }
}

extern "C" fn main(number: u64) -> ! {
    let mut cpu = Processor(Station(number));
    map_pool(&mut cpu);
    loop {
        let words = core::array::from_fn(|word| cpu.page(cpu.0.mailbox())[word].load(Relaxed));
        let reply = program::execute(&mut cpu, Order::from_words(words).unwrap_or_else(|| crash()));
        for (word, value) in cpu.page(cpu.0.mailbox()).iter().zip(Order::reply_to_words(reply)) {
            word.store(value, Relaxed);
        }
        signal(DONE);
    }
}

fn crash() -> ! {
    // SAFETY: with no handler, this resets the machine.
    unsafe { asm!("ud2", options(noreturn)) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    crash()
}
