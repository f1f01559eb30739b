//! The default guest: Debian's cloud kernel, and an initrd of busybox, drivers and the agent.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use bellows_agent::PROGRAM;
use bellows_agent::protocol::{MODULE_LIST, TOOLS};
use bellows_arch::Kernel;
use bellows_confine::{folders, process};

use crate::debian::{Origin, System};
use crate::{AGENT_PATH, Archive};

pub const BOOT_ARGS: &str = concat!(
    "console=ttyS0 loglevel=3 pci=off swiotlb=noforce 8250.nr_uarts=1 ",
    // A panic ends the guest at once, and is the only thing that resets it warm.
    "panic=-1 reboot=k,panic_warm ",
    // Unplugging is dependable only if plugged memory holds nothing that cannot move.
    "memhp_default_state=online_movable ",
    // A kernel that zeroes what it allocates touches every page just before it gives that back.
    "init_on_alloc=0",
);

/// The cache's entry. Its number changes with its contents.
const ENTRY: &str = "guest-3";
/// In the order in which they load.
const MODULES: [&str; 3] = ["virtio_mmio", "virtio_balloon", "virtio_mem"];
/// What the agent loads only if it finds a device with this virtio ID. ext4 is built in.
const DRIVERS: [(u32, Form, &[&str]); 5] = [
    (1, Form::Packed, &["failover", "net_failover", "virtio_net"]),
    (2, Form::Packed, &["virtio_blk"]),
    (4, Form::Packed, &["virtio-rng"]),
    (19, Form::Plain, &["vsock", "vmw_vsock_virtio_transport_common", "vmw_vsock_virtio_transport"]),
    (
        27,
        Form::Packed,
        &["libnvdimm", "nd_btt", "nd_pmem", "nd_virtio", "virtio_pmem", "libcrc32c", "erofs", "overlay"],
    ),
];

pub struct Images {
    /// ELF, which starts sooner.
    pub kernel: PathBuf,
    pub bzimage: PathBuf,
    pub initrd: PathBuf,
}

impl Images {
    pub fn are_cached() -> bool {
        folders::cache().is_ok_and(|cache| cache.join(ENTRY).exists())
    }

    /// Downloads them the first time.
    pub fn prepare() -> Result<Self> {
        let base = folders::cached(ENTRY, download).map_err(|error| {
            anyhow!("cannot prepare the default guest: {error:#}; pass your own with --kernel VMLINUX --initrd INITRD")
        })?;
        // Each build of the agent has its own initrd, so that several versions can share a cache.
        let mut hasher = DefaultHasher::new();
        (ENTRY, PROGRAM).hash(&mut hasher);
        let initrd = folders::cached(&format!("initrd-{:016x}", hasher.finish()), |folder, _| {
            let mut agent = Archive::default();
            agent.file(AGENT_PATH, PROGRAM);
            agent.link("/init", AGENT_PATH);
            // It mounts a clone's own over this.
            agent.file("/etc/machine-id", b"");
            TOOLS.into_iter().for_each(|tool| agent.link(&format!("/bin/{tool}"), AGENT_PATH));
            Ok(fs::write(folder.join("initrd"), [fs::read(base.join("base.cpio"))?, agent.finish()].concat())?)
        });
        Ok(Self { kernel: base.join("vmlinux"), bzimage: base.join("bzImage"), initrd: initrd?.join("initrd") })
    }
}

fn download(folder: &Path, scratch: &Path) -> Result<()> {
    let origin = Origin::detect()?;
    process::notice("preparing the default guest, which is done once");
    let system = origin.unpack_system("cloud-amd64", scratch)?;
    fs::copy(system.bzimage()?, folder.join("bzImage"))?;
    let packed = Kernel::new(File::open(system.bzimage()?)?)?.payload()?.context("the kernel is no bzImage")?;
    let mut elf =
        ruzstd::decoding::StreamingDecoder::new(packed.as_slice()).context("the kernel is not packed with zstd")?;
    io::copy(&mut elf, &mut File::create(folder.join("vmlinux"))?)?;
    Ok(fs::write(folder.join("base.cpio"), base_initrd(&system)?)?)
}

fn base_initrd(system: &System) -> Result<Vec<u8>> {
    let mut archive = Archive::default();
    archive.file("/bin/busybox", &fs::read(system.busybox()?)?);
    for applet in
        String::from_utf8(system.run_busybox(&["--list".as_ref()])?)?.lines().filter(|&name| name != "busybox")
    {
        archive.link(&format!("/bin/{applet}"), "busybox");
    }
    archive.file("/etc/passwd", b"root::0:0:root:/root:/bin/sh\n");
    archive.file("/etc/group", b"root::0:\n");
    archive.folder("root");
    add_modules(&mut archive, system, MODULE_LIST, &MODULES, Form::Plain)?;
    for (device, form, modules) in DRIVERS {
        add_modules(&mut archive, system, &format!("{MODULE_LIST}.{device}"), modules, form)?;
    }
    Ok(archive.finish())
}

#[derive(Clone, Copy)]
enum Form {
    /// Loads sooner.
    Plain,
    /// A fifth of the size. The kernel unpacks it.
    Packed,
}

fn add_modules(archive: &mut Archive, system: &System, list_name: &str, names: &[&str], form: Form) -> Result<()> {
    let (folder, mut list) = (format!("/lib/modules/{}", system.release), String::new());
    for name in names {
        let (module, extension) = match form {
            Form::Plain => (system.module(name)?, "ko"),
            Form::Packed => (system.packed_module(name).map(fs::read).transpose()?, "ko.xz"),
        };
        if let Some(module) = module {
            let path = format!("{folder}/{name}.{extension}");
            archive.file(&path, &module);
            list += &(path + "\0");
        }
    }
    archive.file(&format!("{folder}/{list_name}"), list.as_bytes());
    Ok(())
}
