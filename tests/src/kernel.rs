//! The smallest guest: it says one line on its console, and costs no boot.

/// What it says.
pub const GREETING: &str = "Up\n";

/// An ELF kernel that then resets its machine if it `ends`, and otherwise sleeps.
pub fn tiny_kernel(ends: bool) -> Vec<u8> {
    // mov al, 0xfe; out 0x64, al.
    kernel_of(if ends { &[0xb0, 0xfe, 0xe6, 0x64] } else { &[] })
}

/// One that runs this 64-bit code after its greeting, and then sleeps.
pub fn kernel_of(instructions: &[u8]) -> Vec<u8> {
    const AT: u64 = 2 << 20;
    const HEADERS: u64 = 64 + 56;
    // mov dx, 0x3f8, and for each byte: mov al, byte; out dx, al.
    let mut code = vec![0x66, 0xba, 0xf8, 0x03];
    code.extend(GREETING.bytes().flat_map(|byte| [0xb0, byte, 0xee]));
    code.extend(instructions);
    // hlt, and a jump back to it.
    code.extend([0xf4, 0xeb, 0xfd]);

    let (executable, x86_64, version, loaded, length) = (2, 62, 1, 1, code.len() as u64);
    let identity = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
    let header = [identity, 0, executable | x86_64 << 16 | version << 32, AT, 64, 0, 64 << 32 | 56 << 48, 1];
    let segment = [loaded, HEADERS, AT, AT, length, length, 0];
    header.into_iter().chain(segment).flat_map(u64::to_le_bytes).chain(code).collect()
}
