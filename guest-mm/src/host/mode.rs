//! Which paging mode a configuration gets on this host.

use std::io;

use super::uffd::{EVENT_REMOVE, FEATURE_MINOR_SHMEM, FEATURES_WRITE_PROTECT_SHMEM};
use super::{FaultScope, Features, Uffd};
use crate::{Config, Error, Paging};

pub(super) struct Mode {
    pub(super) paging: Paging,
    pub(super) uffds: Vec<Uffd>,
    /// Why it is not the mode that was hoped for.
    pub(super) fallback: Option<io::Error>,
}

fn open(scope: FaultScope, count: usize) -> io::Result<Vec<Uffd>> {
    (0..count).map(|_| Uffd::open(scope)).collect()
}

impl Mode {
    /// Also takes out of `features` what the mode cannot use.
    pub(super) fn choose(config: &Config, features: &mut Features) -> Result<Self, Error> {
        let shards = || open(config.fault_scope, config.shards());
        let (paging, uffds, fallback) = match config.paging {
            Some(Paging::Managed) => (Paging::Managed, shards().map_err(Error::NoUserfaultfd)?, None),
            Some(Paging::External) => {
                let uffd = Uffd::open_for(config.fault_scope, EVENT_REMOVE).map_err(Error::NoHandlersUserfaultfd)?;
                (Paging::External, vec![uffd], None)
            }
            Some(Paging::SharedImage) => match shards() {
                Ok(uffds) if uffds[0].has(FEATURE_MINOR_SHMEM) => (Paging::SharedImage, uffds, None),
                other => {
                    (Paging::File, Vec::new(), other.err().or(Some(io::Error::other("it has no minor faults here"))))
                }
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
        };
        features.write_protect &= match paging {
            Paging::External => false,
            Paging::SharedImage => uffds[0].has(FEATURES_WRITE_PROTECT_SHMEM),
            _ => !uffds.is_empty(),
        };
        features.move_pages &= !paging.maps_a_file();
        Ok(Self { paging, uffds, fallback })
    }
}
