//! Everything that lies in guest memory when the boot vCPU starts.

use std::fs::File;
use std::io::{self, Seek};
use std::ops::Range;

use linux_loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError};

use crate::layout;
use crate::{Entry, Kernel, KernelError, Machine, acpi, kernel, mptable, registers, vmclock};

const PAGE: u64 = 0x1000;
/// Linux on x86 keeps this many bytes of its command line, beside the final zero.
pub const COMMAND_LINE_LIMIT: usize = 2047;

/// Why a guest cannot be booted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BootError {
    /// The images need more boot memory.
    #[error("the kernel and initrd alone take {needed_mib} MiB, and the guest has {mib} MiB: give it more memory")]
    TooLittleMemory {
        /// The least that holds them.
        needed_mib: u64,
        /// What there is.
        mib: u64,
    },
    /// No amount of memory would help.
    #[error("the kernel and initrd do not fit below 2 GiB: use a smaller initrd")]
    TooLarge,
    /// The kernel would cut the command line short.
    #[error("the kernel command line has {0} bytes: shorten it to {COMMAND_LINE_LIMIT}")]
    LongCommandLine(usize),
    /// The same.
    #[error("the kernel command line holds a zero byte: remove it")]
    ZeroInCommandLine,
    /// The kernel's contents are wrong.
    #[error("cannot load the kernel")]
    Kernel(#[from] KernelError),
    /// The initrd cannot be read.
    #[error("cannot read the initrd")]
    Initrd(#[from] io::Error),
    /// Guest memory is not what the plan was made for, or a file shrank.
    #[error("cannot fill guest memory")]
    Memory(#[from] GuestMemoryError),
}

/// A kernel, an initrd and a command line that are known to fit a guest.
#[derive(Debug)]
pub struct BootPlan {
    kernel: Kernel,
    initrd: Option<File>,
    /// The file's length.
    initrd_bytes: u64,
    /// A further archive, which Linux unpacks over the first.
    overlay: Vec<u8>,
    initrd_at: GuestAddress,
    command_line: String,
    ram_bytes: u64,
}

impl BootPlan {
    /// Places the images in `ram_bytes` of boot memory. `overlay`, which may be empty, is appended
    /// to the initrd.
    pub fn new(
        kernel: Kernel,
        initrd: Option<File>,
        overlay: Vec<u8>,
        command_line: &str,
        ram_bytes: u64,
    ) -> Result<Self, BootError> {
        if command_line.len() > COMMAND_LINE_LIMIT {
            return Err(BootError::LongCommandLine(command_line.len()));
        }
        if command_line.contains('\0') {
            return Err(BootError::ZeroInCommandLine);
        }
        let initrd_bytes = initrd.as_ref().map_or(Ok(0), |file| file.metadata().map(|file| file.len()))?;
        let room = (initrd_bytes.next_multiple_of(4) + overlay.len() as u64).next_multiple_of(PAGE);
        let needed = kernel.end.saturating_add(room);
        if needed > layout::INITRD_LIMIT {
            return Err(BootError::TooLarge);
        }
        if needed > ram_bytes {
            return Err(BootError::TooLittleMemory { needed_mib: needed.div_ceil(1 << 20), mib: ram_bytes >> 20 });
        }
        let initrd_at = GuestAddress(ram_bytes.min(layout::INITRD_LIMIT) - room);
        Ok(Self { kernel, initrd, initrd_bytes, overlay, initrd_at, command_line: command_line.into(), ram_bytes })
    }

    /// What to have the host back before [`Self::load`]: the images, and a page of the tables, all of
    /// which lie in the first 2 MiB. The ranges are whole pages, ascending and apart.
    pub fn footprint(&self) -> Vec<Range<u64>> {
        let initrd = self.initrd_at.0..self.ram_bytes.min(layout::INITRD_LIMIT);
        let mut parts = self.kernel.segments.clone();
        parts.extend([layout::BOOT_INFO.0..layout::BOOT_INFO.0 + 1, initrd]);
        parts.sort_by_key(|part| part.start);
        let mut ranges = Vec::<Range<u64>>::new();
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            let pages = part.start / PAGE * PAGE..part.end.next_multiple_of(PAGE);
            match ranges.last_mut() {
                Some(last) if last.end >= pages.start => last.end = last.end.max(pages.end),
                _ => ranges.push(pages),
            }
        }
        ranges
    }

    /// Fills `memory`, which must read as zeros.
    pub fn load(mut self, memory: &impl GuestMemoryBackend, machine: Machine<'_>) -> Result<Entry, BootError> {
        let entry = self.kernel.load(memory)?;
        let initrd_size = self.load_initrd(memory)?;
        let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        memory.write_slice(self.command_line.as_bytes(), layout::COMMAND_LINE)?;
        acpi::tables(machine, self.ram_bytes)
            .into_iter()
            .try_for_each(|(at, tables)| memory.write_slice(&tables, at))?;
        memory.write_slice(&vmclock::fields(0), layout::VMCLOCK)?;
        memory.write_slice(&mptable::tables(machine.topology), layout::MP_TABLES)?;
        memory.write_slice(&words(&registers::GDT), layout::GDT)?;
        match entry {
            Entry::Pvh(_) => self.write_start_info(memory, initrd_size)?,
            Entry::Linux64(_) => {
                memory.write_slice(&words(&registers::page_tables()), layout::PAGE_TABLES)?;
                memory.write_obj(self.boot_params(initrd_size), layout::BOOT_INFO)?;
            }
        }
        Ok(entry)
    }

    /// Returns the size of the whole initrd.
    fn load_initrd(&mut self, memory: &impl GuestMemoryBackend) -> Result<u64, BootError> {
        if let Some(file) = self.initrd.as_mut().filter(|_| self.initrd_bytes > 0) {
            file.rewind()?;
            memory.read_exact_volatile_from(self.initrd_at, file, self.initrd_bytes as usize)?;
        }
        if self.overlay.is_empty() {
            return Ok(self.initrd_bytes);
        }
        let offset = self.initrd_bytes.next_multiple_of(4);
        memory.write_slice(&self.overlay, GuestAddress(self.initrd_at.0 + offset))?;
        Ok(offset + self.overlay.len() as u64)
    }

    /// The address, size and E820 type of each range.
    fn memory_map(&self) -> Vec<(u64, u64, u32)> {
        const USABLE: u32 = 1;
        const RESERVED: u32 = 2;
        let above = layout::ram(self.ram_bytes).into_iter().map(|ram| ram.start.max(layout::FIRMWARE.end)..ram.end);
        [(0..layout::FIRMWARE.start, USABLE), (layout::FIRMWARE, RESERVED)]
            .into_iter()
            .chain(above.map(|range| (range, USABLE)))
            .map(|(range, kind)| (range.start, range.end - range.start, kind))
            .collect()
    }

    fn write_start_info(&self, memory: &impl GuestMemoryBackend, initrd_size: u64) -> Result<(), GuestMemoryError> {
        const MAGIC: u32 = 0x336e_c578;
        let map = self.memory_map();
        for (index, &(addr, size, type_)) in map.iter().enumerate() {
            let at = layout::PVH_MEMORY_MAP.0 + (index * size_of::<hvm_memmap_table_entry>()) as u64;
            memory.write_obj(hvm_memmap_table_entry { addr, size, type_, reserved: 0 }, GuestAddress(at))?;
        }
        let module = hvm_modlist_entry { paddr: self.initrd_at.0, size: initrd_size, ..Default::default() };
        memory.write_obj(module, layout::PVH_MODULES)?;
        let info = hvm_start_info {
            magic: MAGIC,
            version: 1,
            nr_modules: (initrd_size > 0).into(),
            modlist_paddr: layout::PVH_MODULES.0,
            cmdline_paddr: layout::COMMAND_LINE.0,
            rsdp_paddr: layout::ACPI.0,
            memmap_paddr: layout::PVH_MEMORY_MAP.0,
            memmap_entries: map.len() as u32,
            ..Default::default()
        };
        memory.write_obj(info, layout::BOOT_INFO)
    }

    fn boot_params(&self, initrd_size: u64) -> boot_params {
        const UNREGISTERED_LOADER: u8 = 0xff;
        let mut params = boot_params { acpi_rsdp_addr: layout::ACPI.0, ..Default::default() };
        if let Some(setup) = self.kernel.setup {
            params.hdr = setup;
        } else {
            (params.hdr.header, params.hdr.boot_flag) = (kernel::SETUP_MAGIC, 0xaa55);
            params.hdr.kernel_alignment = 16 << 20;
        }
        params.hdr.type_of_loader = UNREGISTERED_LOADER;
        params.hdr.cmd_line_ptr = layout::COMMAND_LINE.0 as u32;
        if initrd_size > 0 {
            (params.hdr.ramdisk_image, params.hdr.ramdisk_size) = (self.initrd_at.0 as u32, initrd_size as u32);
        }
        for (addr, size, kind) in self.memory_map() {
            params.e820_table[usize::from(params.e820_entries)] = boot_e820_entry { addr, size, r#type: kind };
            params.e820_entries += 1;
        }
        params
    }
}
