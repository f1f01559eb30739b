//! A fork, from the parent's side and from a clone's.
//!
//! The broker starts each clone with a channel to the parent. The clone takes its sockets and answers.
//! The parent then makes the image, and sends it with the state. The clone builds its VM and answers.
//! Only when all have done so does any run, so a fork that fails leaves none. Last, each says what has become of
//! its identity, which can no longer fail the fork.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bellows_confine::broker::{self, Channel, Request};
use bellows_confine::files::FileId;
use guest_mm::Pace;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::admission::Admission;
use super::fork_disks::{DiskCopies, IsAwaited};
use super::{Load, State};
use crate::Vm;
use crate::config::{CloneConfig, SnapshotType, check_name};
use crate::vm::{Frozen, IdentityStatus, Purpose};

/// A clone's process id, or why it gives up.
type Answer = Result<u32, String>;

/// The body of `PUT /fork`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fork {
    /// For each clone, its API socket or its settings.
    #[schemars(schema_with = "sockets_or_clones")]
    api_socks: Vec<Value>,
    /// Otherwise the clones are paused.
    #[schemars(extend("default" = true))]
    resume_vm: Option<bool>,
    /// Has the VM make the copies that the clones' overrides of its writable drives name. The fork is given up
    /// if the client closes its side of the connection.
    copy_disks: Option<bool>,
}

fn sockets_or_clones(generator: &mut SchemaGenerator) -> Schema {
    let entry = json!({ "oneOf": [{ "type": "string" }, generator.subschema_for::<CloneConfig>()] });
    json_schema!({ "type": "array", "items": entry, "minItems": 1, "maxItems": Fork::MOST })
}

/// The reply to that.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Forked {
    clones: Vec<RunningClone>,
    /// The memory that they share.
    image_bytes: u64,
    /// Whether the parent ran during the copy.
    live: bool,
    pause_us: u64,
}

#[derive(Serialize, JsonSchema)]
struct RunningClone {
    id: String,
    api_sock: PathBuf,
    pid: u32,
    identity: IdentityStatus,
}

fn memfd(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

/// Checks that no two of the VMs would have one tap, one socket or one disk that they write.
fn check_apart(vm: &Vm, clones: &[CloneConfig]) -> Result<()> {
    let (parent, mut names, mut files) =
        (vm.config(), HashSet::new(), HashSet::<_>::from_iter(vm.disk_files().into_values()));
    let shared = |what, name: &Path, field| {
        anyhow!("two VMs would have the {what} {name:?}: give each clone its own, with {field}")
    };
    for clone in [None].into_iter().chain(clones.iter().map(Some)) {
        let mut config = parent.clone();
        clone
            .map(|it| config.redirect(&it.network_overrides, it.vsock_override.as_ref(), &it.drive_overrides))
            .transpose()?;
        parent.check_clones_limit(clone.and_then(|clone| clone.limit_mib))?;
        let disks = config.drives.iter().filter(|drive| !drive.is_read_only).map(|drive| &*drive.path_on_host);
        let taps = config.network_interfaces.iter().map(|it| ("tap", it.host_dev_name.as_ref(), "network_overrides"));
        let vsock = config.vsock.iter().map(|vsock| ("vsock socket", &*vsock.uds_path, "vsock_override"));
        for (what, name, field) in
            disks.clone().map(|path| ("writable disk", path, "drive_overrides")).chain(taps).chain(vsock)
        {
            ensure!(names.insert((what, name.to_owned())), shared(what, name, field));
        }
        for path in disks.filter(|_| clone.is_some()) {
            // The clone says why one cannot be opened. Where the broker may not, the parent has locks on its own.
            let about = broker::open(Request::Disk { path: path.into(), writable: false })
                .and_then(|file: File| file.metadata());
            ensure!(
                about.map_or(true, |about| files.insert(FileId::from(&about))),
                shared("writable disk", path, "drive_overrides")
            );
        }
    }
    Ok(())
}

/// Does `step` with every clone, and then waits for all of their answers.
fn ask_all(
    links: &[(&CloneConfig, Channel)],
    step: impl Fn(&CloneConfig, &Channel) -> io::Result<()>,
) -> Result<Vec<u32>> {
    // A clone that has gone may have said why.
    let sent = Vec::from_iter(links.iter().map(|(clone, link)| step(clone, link)));
    let answer = |((clone, link), sent): (&(&CloneConfig, Channel), io::Result<()>)| {
        let answer = match sent {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.to_string()),
            _ => link.receive::<Answer>().map_or(Err("its process has ended".into()), |received| received.0),
        };
        answer.map_err(|cause| anyhow!("the clone at {:?} cannot start: {cause}", clone.api_sock))
    };
    links.iter().zip(sent).map(answer).collect()
}

impl Fork {
    pub(crate) const MOST: usize = 256;

    fn clones(&self, parent: &str, cold_path: Option<PathBuf>) -> Result<Vec<CloneConfig>> {
        let count = self.api_socks.len();
        ensure!((1..=Self::MOST).contains(&count), "api_socks cannot have {count} entries: give 1 to {}", Self::MOST);
        let clone = |(place, entry): (usize, &Value)| {
            let entry = if entry.is_string() { &json!({ "api_sock": entry }) } else { entry };
            let mut clone: CloneConfig =
                serde_path_to_error::deserialize(entry).with_context(|| format!("api_socks[{place}]"))?;
            clone.cold_path = clone.cold_path.or(cold_path.clone());
            let id = clone.id.get_or_insert_with(|| format!("{parent:.60}-{}", place + 1));
            check_name(id).map_err(|fix| anyhow!("a clone's id cannot be {id:?}: {fix}"))?;
            Ok(clone)
        };
        self.api_socks.iter().enumerate().map(clone).collect()
    }

    /// Answers once every clone is up. `parent` is the VM's id. A fork that copies disks lasts only while it `is_awaited`.
    pub(crate) fn perform(&self, vm: &Vm, parent: &str, is_awaited: IsAwaited<'_>) -> Result<Forked> {
        let (clones, mut history) = (self.clones(parent, vm.config().cold_path)?, vm.history()?);
        check_apart(vm, &clones)?;
        let admission = Admission::new(&vm.config(), &clones)?;
        let disks = if self.copy_disks == Some(true) {
            DiskCopies::begin(vm, &clones, is_awaited)?
        } else {
            DiskCopies::none()
        };
        let spawn = |clone: &CloneConfig| {
            let request = serde_json::from_value(serde_json::to_value(clone)?)?;
            broker::open::<OwnedFd>(Request::Clone(request)).context("cannot start a clone")
        };
        let links = clones.iter().map(|clone| Ok((clone, Channel::from(spawn(clone)?)))).collect::<Result<Vec<_>>>()?;
        let result = self.populate(vm, &mut history, admission, disks, &links);
        if result.is_err() {
            // Their sockets are free again by the time that the caller hears of it.
            links.iter().for_each(|(_, link)| link.hang_up());
        }
        result
    }

    fn populate(
        &self,
        vm: &Vm,
        history: &mut crate::vm::History,
        admission: Admission,
        mut disks: DiskCopies<'_>,
        links: &[(&CloneConfig, Channel)],
    ) -> Result<Forked> {
        ask_all(links, |_, link| link.send(&()))?;
        let unmade = "cannot make the image";
        let (image, mut state) = (memfd("bellows image").context(unmade)?, memfd("bellows state").context(unmade)?);
        image.set_len(vm.memory_file_size().bytes()).context(unmade)?;
        let Frozen { moment, capture, hold } =
            vm.freeze_with(history, Pace::Live, Purpose::Fork, || Ok(disks.finish()?))?;
        let (is_live, progress) = (capture.is_live(), vm.report_progress(capture.size()));
        let manifest = admission.fill(&image, progress, |progress| capture.write(&image, progress).context(unmade))?;
        vm.check_memory_file()?;
        let pause = hold.end();
        state.write_all(&State::encode(&moment, SnapshotType::Full, &manifest)).context(unmade)?;
        // No clone can then change what another sees.
        let seal =
            |file| fcntl_add_seals(file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL);
        seal(&image).and(seal(&state)).context(unmade)?;
        disks.publish()?;

        ask_all(links, |_, link| link.send_with(&(), state.as_fd()).and_then(|()| link.send_with(&(), image.as_fd())))?;
        disks.keep()?;
        let ids = ask_all(links, |_, link| link.send(&self.resume_vm.unwrap_or(true)))?;
        let running = |((clone, link), pid): (&(&CloneConfig, Channel), _)| RunningClone {
            id: clone.id.clone().unwrap_or_default(),
            api_sock: clone.api_sock.clone(),
            pid,
            identity: link.receive().map_or(IdentityStatus::Pending, |received| received.0),
        };
        Ok(Forked {
            clones: links.iter().zip(ids).map(running).collect(),
            image_bytes: manifest.data.size().bytes(),
            live: is_live,
            pause_us: pause.as_micros() as u64,
        })
    }
}

/// A clone's channel to the VM that is forked.
pub(crate) struct Parent(pub(crate) Channel);

impl Parent {
    /// Waits until it holds every clone's channel. A clone must create nothing before that: a parent that
    /// fails sooner cannot wait for the clone's end, and the next fork would find the sockets taken.
    pub(crate) fn await_greeting(&self) -> io::Result<()> {
        self.0.receive::<()>().map(drop)
    }

    /// Says that the last step went well.
    pub(crate) fn confirm(&self) -> io::Result<()> {
        self.0.send(&Answer::Ok(std::process::id()))
    }

    pub(crate) fn report(&self, identity: IdentityStatus) -> io::Result<()> {
        self.0.send(&identity)
    }

    pub(crate) fn give_up(&self, cause: String) {
        let _ = self.0.send(&Answer::Err(cause));
    }

    pub(crate) fn receive_vm(&self, clone: &CloneConfig) -> Result<Load> {
        let next = || self.0.receive::<()>()?.1.map(File::from).context("there is no room for a descriptor");
        let (state, image) = (next()?, next()?);
        // All clones share the file's offset.
        let mut bytes = vec![0; state.metadata()?.len() as usize];
        state.read_exact_at(&mut bytes, 0)?;
        Ok(Load::of_clone(State::decode(&bytes[..]).map_err(anyhow::Error::msg)?, image, clone)?)
    }

    /// Waits for the other clones, and says whether to run.
    pub(crate) fn await_start(&self) -> io::Result<bool> {
        self.0.receive().map(|received| received.0)
    }
}
