//! Recognising a kernel image, and copying it into guest memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use linux_loader::bootparam::{XLF_KERNEL_64, setup_header};
use linux_loader::elf::{ELFCLASS64, ELFMAG, EM_X86_64, ET_EXEC, Elf64_Ehdr, Elf64_Phdr, PT_INTERP, PT_LOAD, PT_TLS};
use linux_loader::loader::{BzImage, Elf, KernelLoader, PvhBootCapability};
use vm_memory::{ByteValued, GuestAddress, GuestMemoryBackend};

use crate::{Entry, layout};

const SETUP_HEADER_AT: u64 = 0x1f1;
pub(crate) const SETUP_MAGIC: u32 = u32::from_le_bytes(*b"HdrS");
/// A bzImage is loaded here, and nothing of any kernel lies lower.
const LOWEST: u64 = layout::FIRMWARE.end;

/// Why a file cannot be booted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KernelError {
    /// It is no kernel in any format that is known here.
    #[error("it is {0}; use an x86_64 Linux kernel, as an ELF vmlinux or a bzImage")]
    Format(&'static str),
    /// Its headers promise more bytes than it has.
    #[error("it is cut short; copy or download it again")]
    Truncated,
    /// The host cannot read it.
    #[error(transparent)]
    Read(#[from] io::Error),
    /// The loader refuses what the headers say.
    #[error("it is damaged ({0}); copy or download it again")]
    Damaged(linux_loader::loader::Error),
}

/// A kernel image whose headers have been checked.
#[derive(Debug)]
pub struct Kernel {
    file: File,
    /// Present in a bzImage.
    pub(crate) setup: Option<setup_header>,
    /// The address after the last that the kernel uses before it reads the memory map.
    pub(crate) end: u64,
    /// Where the file's bytes go.
    pub(crate) segments: Vec<Range<u64>>,
}

/// `None` if the file ends first.
fn read_at<T: ByteValued + Default>(file: &File, offset: u64) -> io::Result<Option<T>> {
    let mut value = T::default();
    if offset.saturating_add(size_of::<T>() as u64) > file.metadata()?.len() {
        return Ok(None);
    }
    file.read_exact_at(value.as_mut_slice(), offset)?;
    Ok(Some(value))
}

fn setup_bytes(setup: &setup_header) -> u64 {
    (u64::from(if setup.setup_sects == 0 { 4 } else { setup.setup_sects }) + 1) * 512
}

impl Kernel {
    /// Checks that `file` is a whole x86_64 kernel.
    pub fn new(file: File) -> Result<Self, KernelError> {
        let magic: [u8; 4] = read_at(&file, 0)?.ok_or(KernelError::Format("empty or nearly so"))?;
        if magic == ELFMAG[..4] {
            return Self::elf(file);
        }
        match read_at::<setup_header>(&file, SETUP_HEADER_AT)? {
            Some(setup) if setup.header == SETUP_MAGIC => Self::bzimage(file, setup),
            _ => Err(KernelError::Format(match &magic {
                [0x1f, 0x8b, ..] | b"\x28\xb5\x2f\xfd" | b"\xfd7zX" => "a compressed file, perhaps an initrd",
                b"0707" => "a cpio archive, perhaps an initrd",
                _ => "not a kernel image",
            })),
        }
    }

    fn elf(file: File) -> Result<Self, KernelError> {
        let header: Elf64_Ehdr = read_at(&file, 0)?.ok_or(KernelError::Truncated)?;
        if header.e_ident[4] != ELFCLASS64 || header.e_machine != EM_X86_64 {
            return Err(KernelError::Format("built for another processor"));
        }
        let program = KernelError::Format("an ordinary program or library");
        if header.e_type != ET_EXEC {
            return Err(program);
        }
        let (length, mut end, mut segments) = (file.metadata()?.len(), 0, Vec::new());
        for index in 0..u64::from(header.e_phnum) {
            let at = header.e_phoff.saturating_add(index * size_of::<Elf64_Phdr>() as u64);
            let segment: Elf64_Phdr = read_at(&file, at)?.ok_or(KernelError::Truncated)?;
            match segment.p_type {
                PT_INTERP | PT_TLS => return Err(program),
                _ if segment.p_offset.saturating_add(segment.p_filesz) > length => return Err(KernelError::Truncated),
                PT_LOAD if segment.p_paddr < LOWEST => return Err(KernelError::Format("linked to load below 1 MiB")),
                PT_LOAD => {
                    end = end.max(segment.p_paddr.saturating_add(segment.p_memsz.max(segment.p_filesz)));
                    segments.push(segment.p_paddr..segment.p_paddr.saturating_add(segment.p_filesz));
                }
                _ => {}
            }
        }
        if end == 0 {
            return Err(KernelError::Format("an ELF file with nothing to load"));
        }
        Ok(Self { file, setup: None, end, segments })
    }

    fn bzimage(file: File, setup: setup_header) -> Result<Self, KernelError> {
        if setup.version < 0x20c || setup.xloadflags & XLF_KERNEL_64 == 0 {
            return Err(KernelError::Format("a bzImage with no 64-bit entry"));
        }
        let length = file.metadata()?.len();
        if length < setup_bytes(&setup) + u64::from(setup.syssize) * 16 {
            return Err(KernelError::Truncated);
        }
        let unpacked = setup.pref_address.max(LOWEST).saturating_add(setup.init_size.into());
        let image = LOWEST..LOWEST + length - setup_bytes(&setup);
        Ok(Self { file, setup: Some(setup), end: unpacked.max(LOWEST + length), segments: vec![image] })
    }

    /// The compressed ELF image inside a bzImage, or `None` if this is an ELF image already.
    pub fn payload(&self) -> io::Result<Option<Vec<u8>>> {
        let Some(setup) = &self.setup else { return Ok(None) };
        let (at, length) = (setup_bytes(setup) + u64::from(setup.payload_offset), setup.payload_length);
        if at + u64::from(length) > self.file.metadata()?.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut payload = vec![0; length as usize];
        self.file.read_exact_at(&mut payload, at)?;
        Ok(Some(payload))
    }

    pub(crate) fn load(&mut self, memory: &impl GuestMemoryBackend) -> Result<Entry, KernelError> {
        let entry @ (Entry::Pvh(at) | Entry::Linux64(at)) = self.copy(memory)?;
        let is_loaded = self.segments.iter().any(|segment| segment.contains(&at.0));
        is_loaded.then_some(entry).ok_or(KernelError::Format("an image whose entry point lies outside its code"))
    }

    fn copy(&mut self, memory: &impl GuestMemoryBackend) -> Result<Entry, KernelError> {
        const ENTRY_64: u64 = 0x200;
        let lowest = Some(GuestAddress(LOWEST));
        if self.setup.is_some() {
            BzImage::load(memory, lowest, &mut self.file, None).map_err(KernelError::Damaged)?;
            return Ok(Entry::Linux64(GuestAddress(LOWEST + ENTRY_64)));
        }
        let loaded = Elf::load(memory, None, &mut self.file, lowest).map_err(KernelError::Damaged)?;
        Ok(match loaded.pvh_boot_cap {
            PvhBootCapability::PvhEntryPresent(at) => Entry::Pvh(at),
            _ => Entry::Linux64(loaded.kernel_load),
        })
    }
}
