//! Hands guest memory to a page-fault handler, as Firecracker does.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;

use guest_mm::AddressSpace;
use guest_mm::handler::MappedRegion;
use serde_json::json;

use super::{SnapshotError, file_call};
use crate::{emulate, socket};

/// The monitor connects by itself, since handlers find its process by the connection.
pub(super) fn connect(path: &Path) -> Result<UnixStream, SnapshotError> {
    let explain = |cause: io::Error| {
        let fix = "from the emulated host that needs both in one `bellows emulate -- sh -c ...`";
        if emulate::has_moved() { io::Error::new(cause.kind(), format!("{cause}; {fix}")) } else { cause }
    };
    socket::connect(path).map_err(explain).map_err(file_call("reach the handler at", path))
}

pub(super) fn send(handler: &UnixStream, path: &Path, space: &AddressSpace) -> Result<(), SnapshotError> {
    let regions = space.mapped_regions().into_iter().map(|MappedRegion { address, size, offset, page_size }| {
        // The last field has always been in bytes.
        json!({
            "base_host_virt_addr": address, "size": size.bytes(), "offset": offset,
            "page_size": page_size.bytes(), "page_size_kib": page_size.bytes(),
        })
    });
    let (message, uffd) =
        (json!(Vec::from_iter(regions)), space.handlers_userfaultfd().expect("the paging is external"));
    socket::send_with(handler, message.to_string().as_bytes(), uffd).map_err(file_call("greet the handler at", path))
}
