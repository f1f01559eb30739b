//! Loads the modules that the guest's devices need, and brings its network interfaces up.

use core::ffi::CStr;

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::system::{finit_module, uname};

use crate::protocol::MODULE_LIST;
use crate::sys::{self, Error};
use crate::text::{complain, shown, strings, text};

const MODULE_INIT_COMPRESSED_FILE: i32 = 4;
/// The virtio IDs of what may come later on a PCI bus: interfaces, disks and pmem.
const PLUGGABLE: [u32; 3] = [1, 2, 27];

pub fn start() {
    load_list(format_args!("{MODULE_LIST}"));
    let mut seen = 0u64;
    let mut load = |kind: u32| {
        if kind < u64::BITS && seen & 1 << kind == 0 {
            seen |= 1 << kind;
            load_list(format_args!("{MODULE_LIST}.{kind}"));
        }
    };
    sys::for_each_name(c"/sys/bus/virtio/devices", |device| virtio_kind(device).into_iter().for_each(&mut load));
    sys::for_each_name(c"/sys/class/pci_bus", |_| PLUGGABLE.into_iter().for_each(&mut load));
    sys::for_each_name(c"/sys/class/net", |interface| {
        let wanted = interface == c"lo" || interface.to_bytes().starts_with(b"eth");
        if let Some(Err(error)) = wanted.then(|| sys::bring_up(interface)) {
            complain(format_args!("bellows: cannot bring {} up: {error}", shown(interface)));
        }
    });
}

fn virtio_kind(device: &CStr) -> Option<u32> {
    let (path, mut text) = (text!("/sys/bus/virtio/devices/{}/device", shown(device)), [0; 16]);
    let text = str::from_utf8(sys::read_file(&path, &mut text).ok()?).ok()?;
    u32::from_str_radix(text.trim_ascii().strip_prefix("0x")?, 16).ok()
}

/// An initrd that was made for another kernel has no lists for this one.
fn load_list(name: core::fmt::Arguments<'_>) {
    let system = uname();
    let release = shown(system.release());
    let mut list = [0; 1024];
    let list = sys::read_file(&text!("/lib/modules/{release}/{name}"), &mut list);
    for path in strings(list.unwrap_or_default()) {
        let flags = if path.to_bytes().ends_with(b".xz") { MODULE_INIT_COMPRESSED_FILE } else { 0 };
        let loaded = sys::open(path, OFlags::RDONLY).and_then(|file| Ok(finit_module(file, c"", flags)?));
        if let Some(error) = loaded.err().filter(|&error| error != Error(Errno::EXIST)) {
            complain(format_args!("bellows: cannot load {}: {error}", shown(path)));
        }
    }
}
