//! KVM's binary statistics, which need neither debugfs nor root.

#![allow(unsafe_code)] // kvm-ioctls does not wrap KVM_GET_STATS_FD.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;

use kvm_ioctls::{VcpuFd, VmFd};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const KVM_GET_STATS_FD: libc::Ioctl = 0xaece;

/// What KVM itself has counted for a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct KvmCounts {
    /// TLB shootdowns across all vCPUs.
    pub remote_tlb_flush_requests: u64,
    /// EPT entries that faults have put in, first touches and refaults alike.
    pub ept_faults: u64,
}

/// One figure, summed over some VMs or vCPUs.
struct Counter {
    files: Vec<File>,
    offset: u64,
}

impl Counter {
    fn open<'a, T: AsRawFd + 'a>(owners: impl IntoIterator<Item = &'a T>, name: &str) -> Option<Self> {
        let open = |owner: &T| {
            // SAFETY: the request takes no argument, and returns a new descriptor that nobody else owns.
            unsafe {
                let fd = libc::ioctl(owner.as_raw_fd(), KVM_GET_STATS_FD, 0);
                (fd >= 0).then(|| File::from_raw_fd(fd))
            }
        };
        let files: Vec<_> = owners.into_iter().map(open).collect::<Option<_>>()?;
        Some(Self { offset: Self::find(files.first()?, name)?, files })
    }

    fn find(file: &File, name: &str) -> Option<u64> {
        let word = |bytes: &[u8], index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]) as usize;
        let mut header = [0; 24];
        file.read_exact_at(&mut header, 0).ok()?;
        let (each, count, descriptors_at, data_at) =
            (16 + word(&header, 1), word(&header, 2), word(&header, 4), word(&header, 5));
        let mut descriptors = vec![0; each * count];
        file.read_exact_at(&mut descriptors, descriptors_at as u64).ok()?;
        let named = |descriptor: &&[u8]| descriptor[16..].split(|&byte| byte == 0).next() == Some(name.as_bytes());
        descriptors.chunks(each).find(named).map(|descriptor| (data_at + word(descriptor, 2)) as u64)
    }

    fn sum(&self) -> Option<u64> {
        let mut value = [0; 8];
        let read = |file: &File| file.read_exact_at(&mut value, self.offset).ok().map(|()| u64::from_le_bytes(value));
        self.files.iter().map(read).sum()
    }
}

pub(crate) struct Counters {
    flushes: Counter,
    faults: Counter,
}

impl Counters {
    /// `None` on a host that is too old. Call it before the vCPUs run: it would wait for them.
    pub(crate) fn open(vm: &VmFd, vcpus: &[VcpuFd]) -> Option<Self> {
        Some(Self {
            flushes: Counter::open([vm], "remote_tlb_flush_requests")?,
            faults: Counter::open(vcpus, "pf_fixed")?,
        })
    }

    pub(crate) fn read(&self) -> Option<KvmCounts> {
        Some(KvmCounts { remote_tlb_flush_requests: self.flushes.sum()?, ept_faults: self.faults.sum()? })
    }
}
