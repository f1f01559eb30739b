//! Sets the first interface up for passt, whose addresses are the same for every guest.

use core::ffi::CStr;

use rustix::fs::OFlags;

use crate::protocol::passt::{GATEWAY, GUEST, NETMASK, RESOLVER};
use crate::sys;
use crate::text::{complain, text};

const RESOLVERS: &CStr = c"/etc/resolv.conf";
const OWN_RESOLVERS: &CStr = c"/dev/.resolv.conf";

/// A disk's own file is only mounted over.
fn name_resolver(is_on_a_disk: bool) -> sys::Result {
    let write = |path| sys::write_all(sys::open(path, sys::REPLACE)?, text!("nameserver {RESOLVER}\n").to_bytes());
    sys::make_folder(c"/etc");
    if is_on_a_disk {
        sys::open(RESOLVERS, OFlags::RDONLY | OFlags::CREATE)?;
        return write(OWN_RESOLVERS).and_then(|()| Ok(rustix::mount::mount_bind(OWN_RESOLVERS, RESOLVERS)?));
    }
    // It may be a link that leads nowhere.
    let _ = rustix::fs::unlink(RESOLVERS);
    write(RESOLVERS)
}

pub fn set_up(is_on_a_disk: bool) {
    if let Err(error) = sys::set_address(c"eth0", GUEST, NETMASK).and_then(|()| sys::set_gateway(GATEWAY)) {
        complain(format_args!("bellows: cannot set the network up: {error}"));
    } else if let Err(error) = name_resolver(is_on_a_disk) {
        complain(format_args!("bellows: cannot write {RESOLVERS:?}, so names do not resolve: {error}"));
    }
}
