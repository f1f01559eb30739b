//! The body of a state file. The names of the fields are part of the format.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bellows_confine::broker::{self, Request};
use bellows_confine::content::Stamp;
use bellows_confine::process::one_line;
use bellows_layers::Name;
use guest_mm::{ByteSize, Extent, Frame, Gpa, Manifest, PageRange, PageSet};
use serde::{Deserialize, Serialize};

use super::base_layer::HeldBase;
use super::format;
use crate::SnapshotError;
use crate::config::{SnapshotType, VmConfig};
use crate::disk::{Digest, SavedDisk, SavedDisks, Traces};
use crate::error::{file_call, unusable};
use crate::vm::job::JobState;
use crate::vm::{self, BaseLayer, MachineState, Moment, PmemDigests};

/// A frame's offset and length.
const FRAME_BYTES: usize = 12;

/// By the drive's id, the names of the disks that a snapshot holds. They lie beside its state file.
pub(crate) type DiskFolders = BTreeMap<String, String>;

#[derive(Deserialize, Serialize)]
struct Body<M> {
    bellows_version: String,
    saved_at_ms: u64,
    snapshot_type: SnapshotType,
    stamp: Stamp,
    config: serde_json::Value,
    /// From format 2 on.
    #[serde(default)]
    disks: BTreeMap<String, Digest>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    disk_folders: DiskFolders,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pmem: PmemDigests,
    /// Only in format 1.
    #[serde(default, skip_serializing)]
    disks_modified_ns: BTreeMap<String, u64>,
    job: Option<JobState>,
    machine: M,
    memory: Memory,
}

#[derive(Deserialize, Serialize)]
struct Memory {
    extents: Vec<SavedExtent>,
    #[serde(with = "hex")]
    ballooned: Vec<u8>,
    #[serde(with = "hex")]
    data: Vec<u8>,
    checksums: Vec<u32>,
    witnesses: Vec<Witness>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    compression: Option<Compression>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    base: Option<Box<SavedBase>>,
}

#[derive(Deserialize, Serialize)]
struct SavedBase {
    folder: String,
    layer: String,
    stamp: Stamp,
    #[serde(with = "hex")]
    zeros: Vec<u8>,
    memory: Memory,
}

impl SavedBase {
    fn of(HeldBase { folder, layer, zeros }: &HeldBase) -> Self {
        let (name, memory) = (Name::Raw(layer.id).to_string(), Memory::of(&layer.manifest));
        Self { folder: folder.clone(), layer: name, stamp: layer.stamp, zeros: zeros.to_bytes(), memory }
    }

    fn into_held(self) -> Option<HeldBase> {
        let Ok(Name::Raw(id)) = self.layer.parse() else { return None };
        let is_flat = self.memory.compression.is_none() && self.memory.base.is_none();
        let layer = BaseLayer { id, stamp: self.stamp, manifest: self.memory.into_manifest()?.into() };
        (is_flat && is_plain(&self.folder)).then_some(HeldBase {
            folder: self.folder,
            layer,
            zeros: PageSet::from_bytes(&self.zeros)?,
        })
    }
}

/// Whether it is the name of something beside the state file.
fn is_plain(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name)
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Compression {
    Lz4Frames(#[serde(with = "hex")] Vec<u8>),
}

impl Compression {
    fn of(frames: &[Frame]) -> Self {
        let record = |frame: &Frame| frame.offset.to_le_bytes().into_iter().chain(frame.length.to_le_bytes());
        Self::Lz4Frames(frames.iter().flat_map(record).collect())
    }

    fn frames(&self) -> Option<Vec<Frame>> {
        let Self::Lz4Frames(bytes) = self;
        let (records, []) = bytes.as_chunks::<FRAME_BYTES>() else { return None };
        let frame = |record: &[u8; FRAME_BYTES]| {
            Some(Frame {
                offset: u64::from_le_bytes(*record.first_chunk()?),
                length: u32::from_le_bytes(*record.last_chunk()?),
            })
        };
        records.iter().map(frame).collect()
    }
}

#[derive(Deserialize, Serialize)]
struct SavedExtent {
    address: u64,
    bytes: u64,
    read_only: bool,
}

#[derive(Deserialize, Serialize)]
struct Witness {
    address: u64,
    checksum: u32,
}

impl Memory {
    /// Which extents are wholly in the balloon follows from its pages.
    fn of(manifest: &Manifest) -> Self {
        let extent = |&(range, extent): &(PageRange, Extent)| SavedExtent {
            address: range.start().get(),
            bytes: range.size().bytes(),
            read_only: extent == Extent::ReadOnly,
        };
        Self {
            extents: manifest.extents.iter().map(extent).collect(),
            ballooned: manifest.ballooned.to_bytes(),
            data: manifest.data.to_bytes(),
            checksums: manifest.checksums.clone(),
            witnesses: manifest
                .witnesses
                .iter()
                .map(|&(page, checksum)| Witness { address: page.gpa().get(), checksum })
                .collect(),
            compression: manifest.frames.as_deref().map(Compression::of),
            base: None,
        }
    }

    fn into_manifest(self) -> Option<Manifest> {
        let extent = |SavedExtent { address, bytes, read_only }| {
            let range = PageRange::new(Gpa::new(address), ByteSize::new(bytes)).ok()?;
            Some((range, if read_only { Extent::ReadOnly } else { Extent::Ram }))
        };
        let mut manifest = Manifest::default();
        manifest.extents = self.extents.into_iter().map(extent).collect::<Option<_>>()?;
        (manifest.ballooned, manifest.data) = (PageSet::from_bytes(&self.ballooned)?, PageSet::from_bytes(&self.data)?);
        manifest.checksums = self.checksums;
        manifest.witnesses = self.witnesses.iter().map(|it| (Gpa::new(it.address).gfn(), it.checksum)).collect();
        if let Some(compression) = self.compression {
            manifest.frames = Some(compression.frames()?);
        }
        Some(manifest)
    }
}

impl Body<MachineState> {
    fn disks(&self, config: &VmConfig, saved_at: SystemTime) -> SavedDisks {
        let traces = |id: &String| {
            let (sectors, serial) = self.machine.disk(id)?;
            let modified = self.disks_modified_ns.get(id).map(|&ns| SystemTime::UNIX_EPOCH + Duration::from_nanos(ns));
            Some(SavedDisk::Traces(Traces { sectors, serial, saved_at, modified }))
        };
        let disk = |id: &String| self.disks.get(id).copied().map(SavedDisk::Digest).or_else(|| traces(id));
        SavedDisks(config.drives.iter().filter_map(|it| Some((it.drive_id.clone(), disk(&it.drive_id)?))).collect())
    }
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// A state file that has been read and checked.
pub(crate) struct State {
    pub(crate) format: u32,
    pub(crate) bellows_version: String,
    pub(crate) snapshot_type: SnapshotType,
    pub(crate) moment: Moment,
    /// With a `base`, its data are only the pages that differ from that.
    pub(crate) manifest: Arc<Manifest>,
    pub(crate) base: Option<HeldBase>,
    /// Each has a digest.
    pub(crate) disk_folders: DiskFolders,
}

impl State {
    /// The bytes of the file.
    pub(crate) fn encode(
        moment: &Moment,
        snapshot_type: SnapshotType,
        (manifest, base): (&Manifest, Option<&HeldBase>),
        disk_folders: DiskFolders,
    ) -> Vec<u8> {
        // These belong to the process.
        let mut config =
            VmConfig { serial: None, logger: None, metrics: None, cold_path: None, ..moment.config.clone() };
        config.network_interfaces.iter_mut().for_each(|interface| interface.publish.clear());
        let body = Body {
            bellows_version: env!("CARGO_PKG_VERSION").into(),
            saved_at_ms: since_epoch(moment.time).as_millis() as u64,
            snapshot_type,
            stamp: moment.stamp,
            config: config.to_json(),
            disks: moment.disks.digests(),
            disk_folders,
            pmem: moment.pmem.clone(),
            disks_modified_ns: BTreeMap::new(),
            job: moment.job.clone(),
            machine: &moment.machine,
            memory: Memory { base: base.map(|base| SavedBase::of(base).into()), ..Memory::of(manifest) },
        };
        format::seal(&serde_json::to_vec(&body).expect("every key is a string"))
    }

    pub(crate) fn read(path: &Path) -> Result<Self, SnapshotError> {
        let file: File = broker::open(Request::Image(path.into())).map_err(file_call("read the state file", path))?;
        Self::decode(file).map_err(|flaw| unusable("state file", path, flaw))
    }

    pub(crate) fn decode(file: impl std::io::Read) -> Result<Self, String> {
        let (format, body) = format::open(file).map_err(|flaw| flaw.to_string())?;
        let invalid =
            |cause: &(dyn std::error::Error + 'static)| format!("its contents are invalid: {}", one_line(cause));
        let mut body: Body<MachineState> = serde_json::from_slice(&body).map_err(|error| invalid(&error))?;
        let config = VmConfig::parse(body.config.to_string().as_bytes()).map_err(|error| invalid(&error))?;
        if config.network_interfaces.iter().any(|interface| !interface.publish.is_empty()) {
            return Err("it names ports of the host, which no save does".into());
        }
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(body.saved_at_ms);
        let disks = body.disks(&config, time);
        let digests = disks.digests();
        if let Some((_, name)) =
            body.disk_folders.iter().find(|(id, name)| !digests.contains_key(*id) || !is_plain(name))
        {
            return Err(format!("it names the disk {name:?}, which is none of its own beside it"));
        }
        let base = body
            .memory
            .base
            .take()
            .map(|base| base.into_held().ok_or("its base layer is invalid, or none of its own beside it"))
            .transpose()?;
        let manifest = body.memory.into_manifest().ok_or("its map of the memory is invalid")?;
        for manifest in base.iter().map(|base| &*base.layer.manifest).chain([&manifest]) {
            manifest.check(&vm::regions(&config)).map_err(|error| invalid(&error))?;
        }
        Ok(Self {
            format,
            bellows_version: body.bellows_version,
            snapshot_type: body.snapshot_type,
            moment: Moment {
                time,
                stamp: body.stamp,
                config,
                disks,
                pmem: body.pmem,
                job: body.job,
                machine: body.machine,
            },
            manifest: manifest.into(),
            base,
            disk_folders: body.disk_folders,
        })
    }
}
