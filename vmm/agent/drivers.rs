//! Loads the modules that the guest's devices need, and brings its network interfaces up.

use core::ffi::CStr;

use crate::protocol::MODULE_LIST;
use crate::runtime::{Text, complain, shown, strings};
use crate::sys;

pub fn start() {
    load_list(format_args!("{MODULE_LIST}"));
    let mut seen = 0u64;
    sys::for_each_name(c"/sys/bus/virtio/devices", |device| {
        if let Some(kind) = virtio_kind(device).filter(|&kind| kind < u64::BITS && seen & 1 << kind == 0) {
            seen |= 1 << kind;
            load_list(format_args!("{MODULE_LIST}.{kind}"));
        }
    });
    sys::for_each_name(c"/sys/class/net", |interface| {
        let wanted = interface == c"lo" || interface.to_bytes().starts_with(b"eth");
        if let Some(Err(error)) = wanted.then(|| sys::bring_up(interface)) {
            complain(format_args!("bellows: cannot bring {} up: {error}", shown(interface)));
        }
    });
}

fn virtio_kind(device: &CStr) -> Option<u32> {
    let (path, mut text) = (Text::new(format_args!("/sys/bus/virtio/devices/{}/device", shown(device))), [0; 16]);
    let text = str::from_utf8(sys::read_file(path.as_c_str(), &mut text).ok()?).ok()?;
    u32::from_str_radix(text.trim_ascii().strip_prefix("0x")?, 16).ok()
}

/// An initrd that was made for another kernel has no lists for this one.
fn load_list(name: core::fmt::Arguments<'_>) {
    let release = sys::release();
    let release = shown(CStr::from_bytes_until_nul(&release).unwrap_or_default());
    let mut list = [0; 1024];
    let list = sys::read_file(Text::new(format_args!("/lib/modules/{release}/{name}")).as_c_str(), &mut list);
    for path in strings(list.unwrap_or_default()) {
        let loaded = sys::with_file(path, |file| file.load_module(path.to_bytes().ends_with(b".xz")));
        if let Some(error) = loaded.err().filter(|&error| error != sys::EXISTS) {
            complain(format_args!("bellows: cannot load {}: {error}", shown(path)));
        }
    }
}
