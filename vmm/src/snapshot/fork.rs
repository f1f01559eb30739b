//! A fork, from the parent's side.
//!
//! The broker starts each clone with a channel to the parent. The clone takes its sockets and answers. The parent then pauses, and
//! starts to copy its memory into a new layer. Meanwhile a second thread makes the clones' disks, and sends each clone the state
//! and the layers. The clone builds its VM and answers. Only when all have done so does any run, and each then says what has
//! become of its identity. Last, they hear whether the fork has succeeded. If not they end, so a fork that fails leaves none.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::Builder;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellows_confine::broker::{self, Channel, Request};
use bellows_confine::files::FileId;
use bellows_confine::process::one_line;
use bellows_layers::DEEP;
use guest_mm::{ByteSize, Layers, Manifest};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::State;
use super::admission::Admission;
use super::disk_copies::{DiskCopies, IsAwaited};
use crate::Vm;
use crate::config::{CloneConfig, DriveCopy, PmemConfig, SnapshotType, VmConfig, check_name};
use crate::vm::{Frozen, History, IdentityStatus, Lineage, Moment};

const UNMADE: &str = "cannot make the image";

/// A clone's process id, or why it gives up.
pub(super) type Answer = Result<u32, String>;

/// The parent's last word. A clone that expects any other takes this one for an error.
#[derive(Deserialize, Serialize)]
pub(super) enum Verdict {
    Stay,
    End,
}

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
    /// Has the VM make the disks that the clones' overrides name, as layers. The fork is given up if the client closes its
    /// side of the connection before they run.
    copy_disks: Option<bool>,
    /// Otherwise the answer comes as soon as the clones run. They then end if the VM is killed before it has copied its memory.
    #[schemars(extend("default" = true))]
    wait: Option<bool>,
    /// Gives the fork up if its new layer of memory would take more.
    room_mib: Option<u32>,
}

fn sockets_or_clones(generator: &mut SchemaGenerator) -> Schema {
    let entry = json!({ "oneOf": [{ "type": "string" }, generator.subschema_for::<CloneConfig>()] });
    json_schema!({ "type": "array", "items": entry, "minItems": 1, "maxItems": Fork::MOST })
}

/// The reply to that.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Forked {
    clones: Vec<RunningClone>,
    /// The memory that they share. Without `wait`, the most that it can come to.
    image_bytes: u64,
    /// The part of that which this fork has added to the layers of earlier ones.
    copied_bytes: u64,
    /// Whether the parent ran during the copy.
    live: bool,
    pause_us: u64,
}

#[derive(Clone, Serialize, JsonSchema)]
struct RunningClone {
    id: String,
    api_sock: PathBuf,
    pid: u32,
    identity: IdentityStatus,
}

/// Checks that no two of the VMs would have one tap, one socket or one disk that they write.
fn check_apart(vm: &Vm, clones: &[CloneConfig]) -> Result<()> {
    let (parent, mut names, mut files) =
        (vm.config(), HashSet::new(), HashSet::<_>::from_iter(vm.disk_files().into_values()));
    if let Some(PmemConfig { id, .. }) = parent.pmem.iter().find(|section| !section.read_only) {
        bail!("the clones would all write to the image of the pmem device {id}: only a read-only one can be shared");
    }
    let shared = |what, name: &Path, field| {
        anyhow!("two VMs would have the {what} {name:?}: give each clone its own, with {field}")
    };
    for clone in [None].into_iter().chain(clones.iter().map(Some)) {
        let mut config = parent.clone();
        clone
            .map(|it| config.redirect(&it.network_overrides, it.vsock_override.as_ref(), &it.drive_overrides))
            .transpose()?;
        clone.iter().flat_map(|it| [it.limit_mib, it.share_mib]).try_for_each(|mib| parent.check_clones_limit(mib))?;
        let disks = config.drives.iter().filter(|drive| !drive.is_read_only).map(|drive| &*drive.path_on_host);
        let taps = config.taps().map(|it| ("tap", it.host_dev_name.as_ref(), "network_overrides"));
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

/// A clone, and the parent's end of its channel.
type Link<'c> = (&'c CloneConfig, Channel);

/// Does `step` with every clone, and then waits for all of their answers.
fn ask_all(links: &[Link<'_>], mut step: impl FnMut(&Channel) -> io::Result<()>) -> Result<Vec<u32>> {
    // A clone that has gone may have said why.
    let sent = Vec::from_iter(links.iter().map(|(_, link)| step(link)));
    let answer = |((clone, link), sent): (&Link<'_>, io::Result<()>)| {
        let answer = match sent {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.to_string()),
            _ => link.receive::<Answer>().map_or(Err("its process has ended".into()), |received| received.0),
        };
        answer.map_err(|cause| anyhow!("the clone at {:?} cannot start: {cause}", clone.api_sock))
    };
    links.iter().zip(sent).map(answer).collect()
}

/// No clone can change what another reads of it.
fn state_file(moment: &Moment, manifest: &Manifest) -> io::Result<File> {
    let mut file = File::from(memfd_create("bellows state", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(&State::encode(moment, SnapshotType::Full, (manifest, None), Default::default()))?;
    fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// Where `clone` expects its disks. Of two overrides the last counts.
fn copies(parent: &VmConfig, clone: &CloneConfig) -> Vec<DriveCopy> {
    let overrides =
        parent.drives.iter().filter_map(|drive| clone.drive_overrides.iter().rfind(|it| it.drive_id == drive.drive_id));
    overrides.filter(|it| !it.swapped).map(|it| DriveCopy::new(&it.drive_id, &it.path_on_host)).collect()
}

/// A fork whose clones have been started.
struct Forking<'a> {
    request: &'a Fork,
    vm: &'a Vm,
    links: Vec<Link<'a>>,
    /// For a caller that does not wait for the copy.
    answer_early: Option<&'a (dyn Fn(Forked) + Sync)>,
}

impl Forking<'_> {
    /// Has the clones build their VMs and run. Each gets the `files` and one of the `suppliers`.
    fn start(
        &self,
        state: &File,
        files: &[Arc<File>],
        suppliers: Vec<OwnedFd>,
        disks: &DiskCopies<'_>,
    ) -> Result<Vec<RunningClone>> {
        let (mut suppliers, mapped) = (suppliers.into_iter(), self.vm.pmem_files());
        ask_all(&self.links, |link| {
            let supplier = suppliers.next().expect("each clone has one");
            link.send_with(&files.len(), state.as_fd())?;
            let pmem = mapped.iter().map(|it| it.image.file.as_fd());
            files
                .iter()
                .map(AsFd::as_fd)
                .chain([supplier.as_fd()])
                .chain(pmem)
                .try_for_each(|file| link.send_with(&(), file))
        })?;
        disks.hand_out().context("cannot finish the fork")?;
        let ids = ask_all(&self.links, |link| link.send(&self.request.resume_vm.unwrap_or(true)))?;
        let running = |((clone, link), pid): (&Link<'_>, _)| RunningClone {
            id: clone.id.clone().unwrap_or_default(),
            api_sock: clone.api_sock.clone(),
            pid,
            identity: link.receive().map_or(IdentityStatus::Pending, |received| received.0),
        };
        Ok(self.links.iter().zip(ids).map(running).collect())
    }

    fn populate(
        &self,
        (history, lineage): (&mut History, &mut Lineage),
        mut admission: Admission,
        disks: &mut DiskCopies<'_>,
    ) -> Result<(Forked, Layers)> {
        let (vm, links) = (self.vm, &self.links);
        ask_all(links, |link| link.send(&()))?;
        let frozen = vm.freeze_for_fork(history, lineage, || Ok(disks.finish()?));
        let Frozen { mut moment, sealed, capture: mut layer, hold } = frozen?;
        let suppliers = links.iter().map(|_| layer.add_clone()).collect::<io::Result<_>>().context(UNMADE)?;
        let files = layer.share(broker::reopen).context(UNMADE)?;
        let (manifest, to_copy) = (layer.manifest().clone(), layer.size());
        let (below, live, pause) = (layer.below().size(), layer.is_live(), hold.pause());
        let reply = |clones, copied: ByteSize, pause: std::time::Duration| Forked {
            clones,
            image_bytes: below.bytes() + copied.bytes(),
            copied_bytes: copied.bytes(),
            live,
            pause_us: pause.as_micros() as u64,
        };
        let start = || {
            disks.publish(&sealed, false)?;
            // A disk that the parent has just made of its layers needs no check.
            let is_unmade =
                |id: &String| links.iter().any(|(clone, _)| clone.copies.iter().all(|it| it.drive_id != *id));
            vm.digest_sealed(
                &sealed.iter().filter(|it| is_unmade(it.0)).map(|(id, view)| (id.clone(), view.clone())).collect(),
                &mut moment.disks,
            )?;
            let clones = self.start(&state_file(&moment, &manifest).context(UNMADE)?, &files, suppliers, disks)?;
            self.answer_early.inspect(|answer| answer(reply(clones.clone(), to_copy, pause)));
            anyhow::Ok(clones)
        };
        // Relaxed: it only ends the copy sooner.
        let has_failed = AtomicBool::new(false);
        let (started, written, pause) = std::thread::scope(|scope| {
            let starter = || start().inspect_err(|_| has_failed.store(true, Relaxed));
            let starter = Builder::new().name("api call".into()).spawn_scoped(scope, starter);
            let starter = starter.context("cannot start a thread")?;
            let admit = |holds| match has_failed.load(Relaxed) {
                true => Err(io::ErrorKind::Interrupted.into()),
                false => admission.admit(holds).map_err(|refusal| io::Error::other(one_line(&*refusal))),
            };
            let written = layer.write(admit, vm.report_progress(to_copy));
            let pause = hold.end();
            anyhow::Ok((starter.join().expect("a panic ends the process"), written, pause))
        })?;
        // Whichever has failed first is the cause of the other's failure.
        let is_cut_short =
            matches!(&written, Err(guest_mm::Error::Output(it)) if it.kind() == io::ErrorKind::Interrupted);
        let (clones, layers) = if is_cut_short {
            (started?, written?)
        } else {
            let layers = written.context(UNMADE)?;
            (started?, layers)
        };
        vm.check_memory_file()?;
        Ok((reply(clones, layers.size().saturating_sub(below), pause), layers))
    }
}

impl Fork {
    pub(crate) const MOST: usize = 256;

    fn clones(&self, parent: &str, config: &VmConfig) -> Result<Vec<CloneConfig>> {
        let count = self.api_socks.len();
        ensure!((1..=Self::MOST).contains(&count), "api_socks cannot have {count} entries: give 1 to {}", Self::MOST);
        let clone = |(place, entry): (usize, &Value)| {
            let entry = if entry.is_string() { &json!({ "api_sock": entry }) } else { entry };
            let mut clone: CloneConfig =
                serde_path_to_error::deserialize(entry).with_context(|| format!("api_socks[{place}]"))?;
            clone.cold_path = clone.cold_path.or(config.cold_path.clone());
            clone.copies = if self.copy_disks == Some(true) { copies(config, &clone) } else { Vec::new() };
            let id = clone.id.get_or_insert_with(|| format!("{parent:.60}-{}", place + 1));
            check_name(id).map_err(|fix| anyhow!("a clone's id cannot be {id:?}: {fix}"))?;
            Ok(clone)
        };
        self.api_socks.iter().enumerate().map(clone).collect()
    }

    /// `parent` is the VM's id. A fork that copies disks lasts only while it `is_awaited`.
    pub(crate) fn perform(
        self,
        vm: Arc<Vm>,
        parent: String,
        is_awaited: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<Forked> {
        if self.wait != Some(false) {
            return self.run(&vm, &parent, &is_awaited, None);
        }
        let (answer, answered) = mpsc::channel();
        let body = move || {
            let has_answered = AtomicBool::new(false);
            let early = |forked| {
                vm.set_finishing_a_fork(true);
                has_answered.store(answer.send(Ok(forked)).is_ok(), Relaxed);
            };
            match self.run(&vm, &parent, &is_awaited, Some(&early)) {
                Err(error) if has_answered.load(Relaxed) => {
                    tracing::warn!("the clones have ended: {}", one_line(&*error))
                }
                result => _ = answer.send(result),
            }
        };
        Builder::new().name("api call".into()).spawn(body).context("cannot start a thread")?;
        answered.recv()?
    }

    fn run(
        &self,
        vm: &Arc<Vm>,
        parent: &str,
        is_awaited: IsAwaited<'_>,
        answer_early: Option<&(dyn Fn(Forked) + Sync)>,
    ) -> Result<Forked> {
        vm.check_copyable()?;
        let (clones, mut history) = (self.clones(parent, &vm.config())?, vm.history()?);
        check_apart(vm, &clones)?;
        let admission =
            Admission::new(&vm.config(), clones.len(), self.room_mib.map(|it| ByteSize::from_mib(it.into())))?;
        let copies = Vec::from_iter(clones.iter().flat_map(|clone| clone.copies.clone()));
        let mut disks = DiskCopies::begin(vm, &copies, is_awaited)?;
        let spawn = |clone: &CloneConfig| {
            let request = serde_json::from_value(serde_json::to_value(clone)?)?;
            broker::open::<OwnedFd>(Request::Clone(request)).context("cannot start a clone")
        };
        let links = clones.iter().map(|clone| Ok((clone, Channel::from(spawn(clone)?)))).collect::<Result<Vec<_>>>()?;
        let (forking, mut lineage) = (Forking { request: self, vm, links, answer_early }, vm.lineage());
        let populated = forking.populate((&mut history, &mut lineage), admission, &mut disks);
        let kept = populated.and_then(|it| disks.made.keep().context("cannot finish the fork").map(|()| it));
        let links = Vec::from_iter(forking.links.into_iter().map(|(_, link)| link));
        let forked = match kept {
            Ok((forked, layers)) => {
                links.iter().for_each(|link| _ = link.send(&Verdict::Stay));
                lineage.extend(layers, links);
                Ok(forked)
            }
            Err(error) => {
                links.iter().for_each(|link| _ = link.send(&Verdict::End));
                // Their sockets are free again by the time that the caller hears of it.
                links.iter().for_each(Channel::hang_up);
                Err(error)
            }
        };
        vm.settle_lineage(&mut lineage);
        vm.merge_disks_deeper_than(DEEP);
        drop((disks, lineage, history));
        vm.set_finishing_a_fork(false);
        forked
    }
}
