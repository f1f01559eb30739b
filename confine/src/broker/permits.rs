//! What a client's request lets the monitor do, for as long as that is served.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::DiskRight;
use super::witness::Route;

/// In the place of a tap's name.
pub const PASST: &str = ":passt";

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(super) enum Permit {
    Disk(DiskRight),
    Pmem {
        path: OsString,
        is_writable: bool,
    },
    BackEnd(OsString),
    Tap(String),
    Passt(Vec<(u16, u16)>),
    Vsock(OsString),
    /// It may be read, and replaced.
    File(OsString),
    Read(OsString),
    /// Pmem images may be put beside this state file.
    ImagesBeside(PathBuf),
    NewFolder(OsString),
    /// A layered disk that may go with the VM.
    Scratch(OsString),
    Clone(Box<CloneNames>),
    Rollback {
        state: PathBuf,
        memory: PathBuf,
    },
    /// A migration's destination.
    Peer(String),
    /// The certificates and the key in this folder may be read.
    Credentials(PathBuf),
    /// It may be started as the VM's successor.
    Binary(PathBuf),
}

/// The names in a body. Each route has some of them, and the monitor checks all the rest.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Names {
    drive_id: String,
    path_on_host: Option<PathBuf>,
    #[serde(alias = "read_only")]
    is_read_only: Option<bool>,
    socket: Option<PathBuf>,
    host_dev_name: String,
    publish: Option<Vec<Port>>,
    snapshot_path: PathBuf,
    mem_file_path: PathBuf,
    mem_base_path: Option<PathBuf>,
    drive_copies: Option<Vec<Drive>>,
    hold_pmem: Option<bool>,
    working_set_path: PathBuf,
    api_socks: Vec<Entry>,
    copy_disks: Option<bool>,
    address: String,
    tls_path: Option<PathBuf>,
    binary_path: PathBuf,
}

#[derive(Deserialize)]
struct Port {
    host_port: u16,
    guest_port: u16,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct Drive {
    drive_id: String,
    path_on_host: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct Interface {
    host_dev_name: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct Vsock {
    uds_path: PathBuf,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Entry {
    Socket(PathBuf),
    Settings(Box<CloneNames>),
}

/// The names of one clone of a fork.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct CloneNames {
    pub(super) api_sock: PathBuf,
    pub(super) console_sock: Option<PathBuf>,
    pub(super) log_path: Option<PathBuf>,
    pub(super) cold_path: Option<PathBuf>,
    network_overrides: Vec<Interface>,
    vsock_override: Option<Vsock>,
    drive_overrides: Vec<Drive>,
}

/// Another image for one of these `disks`, which is no more writable than that.
fn in_the_place_of(disks: &[DiskRight], id: &str, path: &Path) -> Option<Permit> {
    disks.iter().find(|disk| disk.id == id).map(|disk| Permit::Disk(DiskRight { path: path.into(), ..disk.clone() }))
}

fn of_interface(name: &str, ports: Vec<(u16, u16)>) -> Permit {
    if name == PASST { Permit::Passt(ports) } else { Permit::Tap(name.into()) }
}

impl CloneNames {
    /// What it needs while it is built, if its parent has these `disks`.
    pub(super) fn permits(&self, disks: &[DiskRight]) -> impl Iterator<Item = Permit> {
        let paths = self.drive_overrides.iter().map(|drive| &drive.path_on_host);
        let made = paths.filter(|path| super::copies::is_undecided(path)).map(|path| Permit::Scratch(path.into()));
        let shared = disks.iter().filter(|disk| !disk.is_writable).cloned().map(Permit::Disk);
        (self.drive_overrides.iter().filter_map(|drive| in_the_place_of(disks, &drive.drive_id, &drive.path_on_host)))
            .chain(made.chain(shared))
            .chain(self.network_overrides.iter().map(|it| of_interface(&it.host_dev_name, Vec::new())))
            .chain(self.vsock_override.iter().map(|vsock| Permit::Vsock(vsock.uds_path.clone().into())))
    }
}

/// Those of a request to a VM that has these `disks`.
pub(super) fn of(route: Route, body: &[u8], disks: &[DiskRight]) -> Vec<Permit> {
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let Ok(names) = serde_json::from_slice::<Names>(json) else { return Vec::new() };
    let (image, is_writable) = (names.path_on_host.map(OsString::from), names.is_read_only != Some(true));
    match route {
        Route::PutDrive => {
            let disk = image.map(|path| Permit::Disk(DiskRight { id: names.drive_id, path, is_writable }));
            disk.into_iter().chain(names.socket.map(|socket| Permit::BackEnd(socket.into()))).collect()
        }
        Route::PatchDrive => {
            Vec::from_iter(image.and_then(|path| in_the_place_of(disks, &names.drive_id, path.as_ref())))
        }
        Route::PutPmem => Vec::from_iter(image.map(|path| Permit::Pmem { path, is_writable })),
        Route::PutInterface => {
            let ports = names.publish.iter().flatten().map(|port| (port.host_port, port.guest_port));
            vec![of_interface(&names.host_dev_name, ports.collect())]
        }
        Route::Save => {
            let (state, copies) = (names.snapshot_path, names.drive_copies.into_iter().flatten());
            let folders = copies.map(|copy| copy.path_on_host).chain(names.mem_base_path);
            [Permit::File(names.mem_file_path.into()), Permit::File(state.clone().into())]
                .into_iter()
                .chain(folders.map(|folder| Permit::NewFolder(folder.into())))
                .chain((names.hold_pmem == Some(true)).then_some(Permit::ImagesBeside(state)))
                .collect()
        }
        Route::SaveWorkingSet => vec![Permit::File(names.working_set_path.into())],
        Route::Rollback => vec![Permit::Rollback { state: names.snapshot_path, memory: names.mem_file_path }],
        Route::Migrate => {
            [Permit::Peer(names.address)].into_iter().chain(names.tls_path.map(Permit::Credentials)).collect()
        }
        Route::Upgrade => vec![Permit::Binary(names.binary_path)],
        Route::Fork => {
            let mut permits = Vec::new();
            for entry in names.api_socks {
                let clone = match entry {
                    Entry::Socket(api_sock) => CloneNames { api_sock, ..CloneNames::default() }.into(),
                    Entry::Settings(clone) => clone,
                };
                for path in clone.drive_overrides.iter().map(|drive| OsString::from(&drive.path_on_host)) {
                    permits.extend((names.copy_disks == Some(true)).then(|| Permit::NewFolder(path.clone())));
                    // The parent looks whether two clones have one file.
                    permits.push(Permit::Read(path));
                }
                permits.push(Permit::Clone(clone));
            }
            permits
        }
    }
}
