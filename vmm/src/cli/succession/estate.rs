//! What a successor learns of the VM. After an upgrade a later release reads it, so the names stay.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bellows_confine::broker::{Channel, Rights};
use bellows_confine::files::FileId;
use guest_mm::Paging;
use serde::{Deserialize, Serialize};

use super::Line;
use crate::Vm;
use crate::api::Listener;
use crate::cli::vm_process::Traits;
use crate::config::{self, NetworkConfig, NumaConfig, PublishedPort, VmConfig};
use crate::resources::{HOST, Link};
use crate::vm::Backends;

/// Descriptors follow: the line, the listeners, the taps, and vsock's socket if there is one.
#[derive(Deserialize, Serialize)]
pub(super) struct Estate {
    listeners: usize,
    pub(super) interfaces: Vec<Interface>,
    pub(super) published: Vec<PublishedPort>,
    /// Each drive's image, by its id.
    pub(super) drives: BTreeMap<String, FileId>,
    /// The disks that go with the VM.
    scratch_disks: Vec<OsString>,
    pub(super) limit_mib: Option<u64>,
    share_mib: Option<u64>,
    pub(super) evicts_ahead: bool,
    pub(super) hibernate_after_s: Option<u32>,
    paging: config::Paging,
    host_nodes: Vec<u16>,
    pub(super) traits: Traits,
    pub(super) first_mac: Option<[u8; 6]>,
}

/// One of the VM's. Its descriptors are the queues, and then the claim.
#[derive(Deserialize, Serialize)]
pub(super) struct Interface {
    pub(super) id: String,
    pub(super) tap: String,
    queues: usize,
    has_claim: bool,
}

/// What comes with an estate.
pub(super) struct Holdings {
    pub(super) line: Arc<Line>,
    pub(super) listeners: Vec<Listener>,
    pub(super) backends: Backends,
}

/// The next message, which must have a descriptor.
pub(super) fn receive_with<T: serde::de::DeserializeOwned>(link: &Channel) -> Result<(T, OwnedFd)> {
    let (message, descriptor) = link.receive()?;
    Ok((message, descriptor.context("there is no room for a descriptor")?))
}

impl Estate {
    pub(super) fn bequeath(
        link: &Channel,
        (vm, traits): (&Vm, Traits),
        line: &Line,
        listeners: &[Listener],
    ) -> io::Result<()> {
        let (config, backends) = (vm.config(), vm.backends());
        let links = config.network_interfaces.iter().map(|it| (it, &backends.links[&it.host_dev_name]));
        let interface = |(section, link): (&NetworkConfig, &Link)| Interface {
            id: section.iface_id.clone(),
            tap: section.host_dev_name.clone(),
            queues: link.queues.len(),
            has_claim: link.claim.is_some(),
        };
        let estate = Self {
            listeners: listeners.len(),
            interfaces: links.clone().map(interface).collect(),
            published: config.published_ports(),
            drives: vm.disk_files(),
            scratch_disks: vm.scratch_disks().into_iter().map(Into::into).collect(),
            limit_mib: config.memory.limit_mib,
            share_mib: config.memory.share_mib,
            evicts_ahead: config.memory.evict_ahead,
            hibernate_after_s: config.memory.hibernate_after_s,
            paging: match vm.space().paging() {
                // `auto` brings pagers too for a limit and for a file in memory, and lets them share that.
                _ if config.memory.needs_a_cold_store() => config.memory.paging,
                Paging::SharedImage if vm.space().has_memory_file() => config.memory.paging,
                Paging::Managed | Paging::SharedImage => config::Paging::Managed,
                _ => config.memory.paging,
            },
            host_nodes: config.numa.iter().flat_map(|numa| numa.host_nodes.clone()).collect(),
            traits,
            first_mac: config.network_interfaces.first().and_then(|it| it.guest_mac).map(|mac| mac.0),
        };
        link.send_with(&estate, line.0.as_fd())?;
        let taps = links.flat_map(|(_, link)| link.queues.iter().chain(&link.claim)).map(AsFd::as_fd);
        let mut others = listeners.iter().map(AsFd::as_fd).chain(taps).chain(backends.vsock_descriptor());
        others.try_for_each(|descriptor| link.send_with(&(), descriptor))
    }

    pub(super) fn inherit(link: &Channel, rights: &Rights) -> Result<(Self, Holdings)> {
        let (estate, line) = receive_with::<Self>(link)?;
        let next = || receive_with(link).map(|((), descriptor)| descriptor);
        let listeners = (0..estate.listeners).map(|_| next().map(Listener::from)).collect::<Result<_>>()?;
        let tap = |Interface { tap, queues, has_claim, .. }: &Interface| {
            ensure!(*queues > 0, "the tap {tap:?} has no queue");
            let queues = (0..*queues).map(|_| next().map(Arc::new)).collect::<Result<_>>()?;
            Ok((tap.clone(), Link { queues, claim: has_claim.then(next).transpose()?.map(Arc::new) }))
        };
        let taps = estate.interfaces.iter().map(tap).collect::<Result<HashMap<_, _>>>()?;
        let vsock = rights
            .fixtures
            .vsock
            .as_ref()
            .map(|path| next().map(|socket| (PathBuf::from(path), socket)))
            .transpose()?;
        let backends = Backends::inherited(taps, estate.published.clone(), vsock, HOST);
        Ok((estate, Holdings { line: Line(line.into()).into(), listeners, backends }))
    }

    pub(super) fn is_scratch(&self, disk: &Path) -> bool {
        self.scratch_disks.iter().any(|it| it == disk)
    }

    /// The host's choices, which are no part of the guest's past.
    pub(super) fn settings(&self, rights: &Rights) -> VmConfig {
        let mut settings =
            VmConfig { cold_path: rights.fixtures.cold_path.clone().map(Into::into), ..VmConfig::default() };
        settings.numa = Some(NumaConfig::bound_to(self.host_nodes.clone()));
        (settings.memory.share_mib, settings.memory.paging) = (self.share_mib, self.paging);
        settings
    }
}
