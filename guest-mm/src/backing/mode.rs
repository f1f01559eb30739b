//! Which paging mode a configuration gets on this host, and what that mode cannot do.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Acquire};

use linux_raw_sys::general::{
    UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_MINOR_SHMEM, UFFD_FEATURE_WP_HUGETLBFS_SHMEM, UFFD_FEATURE_WP_UNPOPULATED,
};

use super::page_sizes::Sizing;
use super::{Backing, Backings};
use crate::host::{Advice, Pagemap, Policy, Traps, Uffd, check_hugetlb};
use crate::{Config, Error, FaultScope, Features, PageSize, Paging, RegionKind, Restore};

/// The second came with the mode of CONTINUE that protects, which has no bit of its own.
const WRITE_PROTECT_SHMEM: u32 = UFFD_FEATURE_WP_HUGETLBFS_SHMEM | UFFD_FEATURE_WP_UNPOPULATED;

#[derive(Clone, Copy)]
pub(super) struct Mode {
    pub(super) paging: Paging,
    pub(super) page_size: PageSize,
    /// Whether memory may hold transparent huge pages.
    pub(super) transparent: bool,
    /// About huge pages. Without any, the host's policy decides.
    pub(super) advice: Option<Advice>,
    /// Those that are allowed, that the host has, and that the mode can use.
    pub(super) features: Features,
    /// Whether pagers may leave blocks to the host kernel.
    pub(super) delegates: bool,
    /// Whether another process may map the memory.
    pub(super) is_shared: bool,
}

/// Not modelled, since no model has a memory file.
pub(super) struct Modes {
    pub(super) first: Mode,
    pub(super) later: Option<Mode>,
    /// It changes while the guest is at rest, under the global lock.
    pub(super) is_later: AtomicBool,
}

impl Modes {
    #[inline]
    pub(super) fn now(&self) -> Mode {
        self.later.filter(|_| self.is_later.load(Acquire)).unwrap_or(self.first)
    }
}

pub(super) struct Choice {
    pub(super) mode: Mode,
    /// The one that a mapping of the memory file can be switched to.
    pub(super) later: Option<Mode>,
    pub(super) uffds: Vec<Uffd>,
    /// Why it is not the mode that was hoped for.
    pub(super) fallback: Option<io::Error>,
}

pub(super) fn maps_a_file(paging: Paging) -> bool {
    matches!(paging, Paging::File | Paging::SharedImage)
}

fn open(scope: FaultScope, count: usize) -> io::Result<Vec<Uffd>> {
    (0..count).map(|_| Uffd::open(scope)).collect()
}

fn choose_paging(config: &Config, features: Features) -> Result<(Paging, Vec<Uffd>, Option<io::Error>), Error> {
    let shards = || open(config.fault_scope, config.shards());
    Ok(match config.paging {
        _ if config.is_shared => (Paging::Kernel, Vec::new(), None),
        Some(Paging::Managed) => (Paging::Managed, shards().map_err(Error::NoUserfaultfd)?, None),
        Some(Paging::External) => {
            let uffd = Uffd::open_for(config.fault_scope, UFFD_FEATURE_EVENT_REMOVE);
            (Paging::External, vec![uffd.map_err(Error::NoHandlersUserfaultfd)?], None)
        }
        Some(Paging::SharedImage) => match shards() {
            Ok(uffds) if uffds[0].has(UFFD_FEATURE_MINOR_SHMEM) => (Paging::SharedImage, uffds, None),
            other => (Paging::File, Vec::new(), other.err().or(Some(io::Error::other("it has no minor faults here")))),
        },
        _ if config.restore.is_some() => (Paging::File, Vec::new(), None),
        paging => match paging.is_none().then(shards) {
            Some(Ok(uffds)) => (Paging::Managed, uffds, None),
            refused => {
                // It will never see a fault, so the unprivileged kind will do.
                let uffds = open(FaultScope::User, features.write_protect.into()).unwrap_or_default();
                (Paging::Kernel, uffds, refused.and_then(Result::err))
            }
        },
    })
}

impl Mode {
    pub(super) fn choose(config: &Config) -> Result<Choice, Error> {
        let policy = Policy::read();
        let mut features = config.features.offered(policy);
        let is_shared = config.is_shared;
        let wanted =
            if is_shared && config.page_size != PageSize::Hugetlb { PageSize::Adaptive } else { config.page_size };
        match wanted {
            PageSize::Transparent if !features.huge_pages => {
                return Err(Error::Unsupported(
                    "this host gives no transparent huge pages: set transparent_hugepage/enabled to madvise or always",
                ));
            }
            PageSize::Hugetlb => {
                check_hugetlb()?;
                features = Features {
                    write_protect: false,
                    move_pages: false,
                    huge_pages: false,
                    huge_by_default: false,
                    async_reads: false,
                    ..features
                };
            }
            _ => {}
        }
        let (paging, mut uffds, fallback) = choose_paging(config, features)?;
        let offered = features;
        features.write_protect &= match paging {
            Paging::External => false,
            Paging::SharedImage => uffds[0].has(WRITE_PROTECT_SHMEM),
            _ => !uffds.is_empty(),
        };
        features.move_pages &= !maps_a_file(paging);

        let is_in_doubt = policy == Policy::Unknown && features.huge_pages && config.features.huge_by_default;
        let may_be_huge = (features.huge_by_default || is_in_doubt) && !is_shared;
        let Sizing { page_size, transparent, advice } =
            Sizing::choose(wanted, paging, config.restore.is_some(), features, may_be_huge);
        let delegates = config.mechanisms.delegation && paging == Paging::Managed && features.write_protect;
        let mode = Self { paging, page_size, transparent, advice, features, delegates, is_shared };
        let has_pool = config.regions.iter().any(|region| region.kind == RegionKind::Pool);
        if page_size == PageSize::Transparent && !mode.has_pagers() && has_pool {
            return Err(Error::Unsupported("a pool with transparent huge pages throughout needs managed paging"));
        }
        // A confined process could not open them later.
        if paging == Paging::File
            && offered.write_protect
            && fallback.is_none()
            && !config.restore.iter().any(Restore::has_layers)
        {
            uffds = open(config.fault_scope, config.shards()).unwrap_or_default();
        }
        let later = (paging == Paging::File && !uffds.is_empty()).then_some(Self {
            paging: Paging::Managed,
            page_size: PageSize::Adaptive,
            transparent: false,
            advice: Some(Advice::SmallPages),
            features: Features { move_pages: false, ..offered },
            delegates: config.mechanisms.delegation,
            is_shared,
        });
        Ok(Choice { mode, later, uffds, fallback })
    }

    pub(super) fn has_pagers(self) -> bool {
        matches!(self.paging, Paging::Managed | Paging::SharedImage)
    }

    pub(super) fn maps_a_file(self) -> bool {
        maps_a_file(self.paging)
    }

    pub(super) fn is_hugetlb(self) -> bool {
        self.page_size == PageSize::Hugetlb
    }

    /// Whether a fault can fail for want of a hugetlb page with nobody seeing it.
    pub(super) fn hides_exhaustion(self) -> bool {
        self.is_hugetlb() && self.paging == Paging::Kernel
    }

    pub(super) fn traps(self) -> Traps {
        Traps {
            missing: self.paging != Paging::Kernel,
            minor: self.paging == Paging::SharedImage,
            write_protect: self.features.write_protect,
        }
    }
}

fn refuse(reason: Option<&'static str>) -> Result<(), Error> {
    reason.map_or(Ok(()), |reason| Err(Error::Unsupported(reason)))
}

impl Backing {
    /// Whether its faults go to a pager of ours, so that the page table knows what is resident, except in
    /// delegated blocks.
    #[inline]
    pub(crate) fn is_trapped(&self) -> bool {
        self.mode().has_pagers()
    }

    /// Checks that the guest can have part of it made read-only.
    pub(crate) fn check_protection(&self) -> Result<(), Error> {
        refuse(match self.mode() {
            mode if !mode.has_pagers() => Some("write protection needs managed paging"),
            mode if mode.is_hugetlb() => Some("hugetlb memory cannot be write-protected"),
            mode if !mode.features.write_protect => Some("this host's userfaultfd has no write protection"),
            _ => None,
        })
    }

    fn why_not_live(&self) -> Option<&'static str> {
        match self.mode() {
            mode if mode.paging == Paging::File => Some("the pages of a file mapping cannot be write-protected"),
            mode if !mode.has_pagers() => Some("no pager of ours sees the guest's writes"),
            mode if mode.is_hugetlb() => Some("hugetlb memory cannot be write-protected"),
            mode if !mode.features.write_protect => Some("this host's userfaultfd has no write protection"),
            _ if self.splits_may_unprotect() => Some("this host may lose write protection when it splits a huge page"),
            _ => None,
        }
    }

    fn why_no_eviction(&self) -> Option<&'static str> {
        match self.mode().paging {
            _ if self.mode().is_shared => Some("eviction needs memory that no other process maps"),
            Paging::Managed if self.mode().is_hugetlb() => {
                Some("eviction needs pages that are not of the hugetlb pool")
            }
            Paging::Managed | Paging::SharedImage if !self.can_write_protect() => {
                Some("eviction needs write protection, which this host's userfaultfd lacks")
            }
            Paging::Managed => None,
            Paging::Kernel => Some("eviction needs managed paging, and here the host kernel does the paging"),
            Paging::File if self.shared.modes.later.is_none() => {
                Some("eviction needs managed paging, and this memory is a mapping that no userfaultfd can take over")
            }
            Paging::File | Paging::SharedImage if !self.shared.has_pagemap => {
                Some("eviction must tell the guest's own pages from shared ones, which needs /proc")
            }
            Paging::File | Paging::SharedImage => None,
            Paging::External => Some("eviction needs managed paging, and here a handler does the paging"),
        }
    }
}

impl Backings {
    pub(crate) fn why_not_live(&self) -> Option<&'static str> {
        self.iter().find_map(Backing::why_not_live)
    }

    pub(crate) fn why_no_eviction(&self) -> Option<&'static str> {
        self.iter().find_map(Backing::why_no_eviction)
    }

    /// Checks that memory can be filled from a [`Source`](crate::Source).
    pub(crate) fn check_sources(&self) -> Result<(), Error> {
        refuse(match self.mode() {
            mode if mode.paging != Paging::Managed => Some("a source needs managed paging"),
            mode if mode.is_hugetlb() => Some("a source cannot back hugetlb memory"),
            _ => None,
        })
    }
}

/// Whether memory with [`Paging::SharedImage`] can have a limit on this host, and move to a copy of its memory file.
pub fn can_limit_clones(scope: FaultScope) -> bool {
    let has_all = |uffd: Uffd| uffd.has(UFFD_FEATURE_MINOR_SHMEM | WRITE_PROTECT_SHMEM);
    Pagemap::get().is_some() && Uffd::open(scope).is_ok_and(has_all)
}
