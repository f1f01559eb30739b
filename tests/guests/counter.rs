//! A guest that costs no boot, and can tell whether its memory is what it left.
//!
//! It keeps a count in a register, and in every other one of a few pages. The others are zeros, and each count
//! swaps the two kinds.

#![allow(unsafe_code)] // Its code is assembled into this program, and copied out.

use std::fs;
use std::process::Command;

use bellows_tests::kernel_of;
use serde_json::{Value, json};

use crate::lab::{Guest, MIB};

/// Its pages lie 1 MiB apart from here on. Only their first words are used.
pub const FIRST_PAGE: u64 = 4 * MIB;
const PAGES: u64 = 4;
pub const MEMORY_MIB: u64 = 16;

std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl COUNTER_START, COUNTER_END",
    "COUNTER_START:",
    // A page for the stack, which starts with the gate of the serial port's interrupt.
    "mov esp, 0x301000",
    "lea rax, [rip + 8f]",
    "mov edi, 0x300000 + 0x24 * 16",
    "mov [rdi], ax; mov [rdi + 2], cs; mov word ptr [rdi + 4], 0x8e00; shr eax, 16; mov [rdi + 6], ax",
    "push 0x300000; sub rsp, 2; mov word ptr [rsp], 0x24f; lidt [rsp]; add rsp, 10",
    // The PIC passes line 4 alone, as vector 0x24, and needs no acknowledgement.
    "mov al, 0x11; out 0x20, al; mov al, 0x20; out 0x21, al; mov al, 4; out 0x21, al",
    "mov al, 3; out 0x21, al; mov al, 0xef; out 0x21, al",
    // The port interrupts for input, and requests it.
    "mov dx, 0x3f9; mov al, 1; out dx, al; mov dx, 0x3fc; mov al, 0xb; out dx, al",
    "xor ebx, ebx",
    // Sleeps until there is a byte.
    "2: cli; mov dx, 0x3fa; in al, dx; mov dx, 0x3fd; in al, dx; test al, 1; jnz 3f",
    "sti; hlt; jmp 2b",
    "3: mov dx, 0x3f8; in al, dx",
    // r8 is the next count, and r9 gathers the bits that are wrong.
    "mov r8d, ebx; cmp al, '+'; jne 4f; inc r8d",
    "4: xor r9d, r9d; xor ecx, ecx; mov edi, {first}",
    "5: lea eax, [rbx + rcx]; and eax, 1; imul eax, ebx; xor eax, [rdi]; or r9d, eax",
    "cmp r8d, ebx; je 6f",
    "lea eax, [r8 + rcx]; and eax, 1; imul eax, r8d; mov [rdi], eax",
    "6: add edi, 0x100000; inc ecx; cmp ecx, {pages}; jb 5b",
    // Says three octal digits, or `!`.
    "mov ebx, r8d; mov al, '<'; out dx, al",
    "test r9d, r9d; jz 7f; mov al, '!'; out dx, al",
    "7: mov ecx, 6",
    "9: mov eax, ebx; shr eax, cl; and al, 7; add al, '0'; out dx, al; sub ecx, 3; jns 9b",
    "mov al, '>'; out dx, al; jmp 2b",
    "8: iretq",
    "COUNTER_END:",
    ".popsection",
    first = const FIRST_PAGE,
    pages = const PAGES,
);

pub fn kernel() -> Vec<u8> {
    unsafe extern "C" {
        static COUNTER_START: u8;
        static COUNTER_END: u8;
    }
    let (start, end) = (&raw const COUNTER_START, &raw const COUNTER_END);
    // SAFETY: the two labels enclose read-only bytes of this program.
    kernel_of(unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) })
}

impl Guest {
    /// At the count 1. `settings` are further calls, by their routes.
    pub fn counter(adapt: impl FnOnce(Command) -> Command, settings: &[(&str, Value)]) -> Self {
        Self::unstarted(adapt).start_counter(settings)
    }

    pub fn start_counter(mut self, settings: &[(&str, Value)]) -> Self {
        fs::write(self.path("counter"), kernel()).unwrap();
        self.api.send("PUT /boot-source", json!({ "kernel_image_path": "counter" }));
        let machine = json!({ "vcpu_count": 1, "mem_size_mib": MEMORY_MIB, "track_dirty_pages": true });
        self.api.send("PUT /machine-config", machine);
        settings.iter().for_each(|(route, body)| self.api.send(route, body.clone()));
        self.api.send("PUT /actions", json!({ "action_type": "InstanceStart" }));
        assert_eq!(self.count_up(), 1);
        self
    }

    #[track_caller]
    fn ask(&mut self, question: &str) -> u32 {
        self.console.send(question);
        self.console.expect("<");
        u32::from_str_radix(&self.console.expect(">"), 8).expect("the guest has read a wrong byte")
    }

    /// Has it check its pages, and returns its count.
    #[track_caller]
    pub fn count(&mut self) -> u32 {
        self.ask("?")
    }

    /// The same, and it then counts up.
    #[track_caller]
    pub fn count_up(&mut self) -> u32 {
        self.ask("+")
    }
}
