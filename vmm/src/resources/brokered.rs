//! [`Resources`] as the broker gives them.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use bellows_confine::broker::{self, DiskRight, Request, TapPart};
use bellows_confine::relay;
use bellows_confine::socket::Purpose;

use super::{Link, Resources};
use crate::Error;
use crate::config::{ConfigError, DriveConfig, PmemConfig, PublishedPort};
use crate::disk::{Image, PmemImage, SavedDisks};

pub(crate) const INSTALL_PASST: &str = "install the package passt, with apt, dnf or pacman";

pub(super) struct Brokered;

pub(crate) fn refuse_vsock(path: &Path, cause: io::Error) -> ConfigError {
    ConfigError::Backend {
        what: format!("{path:?} for vsock"),
        cause,
        fix: "choose another path (uds_path, or --vsock)",
    }
}

fn open_tap(name: &str, some: Option<Link>, queues: usize) -> io::Result<Link> {
    let open = |part| broker::open::<OwnedFd>(Request::Tap(name.into(), part));
    let mut link = match some.map_or_else(|| open(TapPart::Whole).map(Link::from), Ok) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            Link { queues: Vec::new(), claim: Some(open(TapPart::Claim)?.into()) }
        }
        link => link?,
    };
    while link.claim.is_some() && link.queues.len() < queues {
        link.queues.push(open(TapPart::Queue)?.into());
    }
    link.queues.truncate(queues);
    Ok(link)
}

impl DriveConfig {
    pub(crate) fn right(&self) -> DiskRight {
        DiskRight { id: self.drive_id.clone(), path: self.path_on_host.clone().into(), is_writable: !self.is_read_only }
    }
}

impl Resources for Brokered {
    fn image(&self, role: &'static str, path: &Path) -> Result<File, ConfigError> {
        broker::open(Request::Image(path.into())).map_err(|cause| ConfigError::File { role, path: path.into(), cause })
    }

    fn disks(&self, drives: &[DriveConfig], saved: &SavedDisks) -> Result<Vec<Image>, Error> {
        saved.open(drives)
    }

    fn pmem(&self, section: &PmemConfig) -> Result<PmemImage, Error> {
        PmemImage::open(section)
    }

    fn replace_disk(&self, earlier: &Image, drive: &DriveConfig) -> Result<Image, Error> {
        earlier.successor(drive)
    }

    fn sink(&self, role: &str, path: &Path) -> Result<File, ConfigError> {
        let refuse =
            |cause| ConfigError::Backend { what: format!("the {role} {path:?}"), cause, fix: "choose another path" };
        broker::open(Request::Sink(path.into())).map_err(refuse)
    }

    fn tap(&self, name: &str, some: Option<Link>, queues: usize) -> Result<Link, ConfigError> {
        open_tap(name, some, queues).map_err(|cause| {
            let fix = match cause.raw_os_error() {
                Some(libc::EBUSY) => "stop the process that has it, or use another",
                Some(libc::EINVAL) => "name a tap, and no other kind of interface",
                Some(libc::ENOENT | libc::ENODEV | libc::EACCES) => "check /dev/net/tun and its permissions",
                _ if relay::has_moved() => "create it and run Bellows in one `bellows emulate -- sh -c ...`",
                _ => "create it with `ip tuntap add NAME mode tap user USER`",
            };
            ConfigError::Backend { what: format!("the tap {name:?}"), cause, fix }
        })
    }

    fn back_end(&self, socket: &str) -> Result<UnixStream, ConfigError> {
        broker::open(Request::BackEnd(socket.into())).map_err(|cause| {
            let fix = if relay::has_moved() {
                "run it and Bellows in one `bellows emulate -- sh -c ...`"
            } else {
                "start it first"
            };
            ConfigError::Backend { what: format!("the vhost-user back end at {socket:?}"), cause, fix }
        })
    }

    fn note_drive(&self, id: &str, drive: Option<&DriveConfig>) {
        // A broker that has gone grants nothing anyway.
        let _ = drive.map_or_else(|| broker::give_up_disk(id), |drive| broker::keep_disk(drive.right()));
    }

    fn passt(&self, published: &[PublishedPort]) -> Result<OwnedFd, ConfigError> {
        let ports = published.iter().map(|port| (port.host_port.get(), port.guest_port.get()));
        broker::open(Request::Passt(ports.collect())).map_err(|cause| {
            let fix = match cause.kind() {
                io::ErrorKind::NotFound => INSTALL_PASST,
                _ if published.is_empty() => "see `bellows doctor`",
                _ => "choose another port, or see `bellows doctor`",
            };
            ConfigError::Backend { what: "passt for the guest's network".into(), cause, fix }
        })
    }

    fn listen(&self, path: &Path, lasts: bool) -> Result<UnixListener, ConfigError> {
        let purpose = if lasts { Purpose::LastingVsock } else { Purpose::Vsock };
        broker::open(Request::Listen(path.into(), purpose)).map_err(|cause| refuse_vsock(path, cause))
    }

    fn connect(&self, socket: &Path, port: u32) -> io::Result<UnixStream> {
        broker::open(Request::Connect { socket: socket.into(), port })
    }

    fn cold_store(&self, path: Option<&Path>, beside: bool) -> Result<File, ConfigError> {
        broker::open(Request::ColdStore { path: path.map(Into::into), beside }).map_err(|cause| {
            let what = path.map_or("a cold store".into(), |path| format!("{path:?} for the cold store"));
            ConfigError::Backend { what, cause, fix: "choose another cold_path" }
        })
    }

    fn remove(&self, path: &Path) {
        broker::remove_temporary(path);
    }
}
