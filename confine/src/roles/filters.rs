//! The system calls that each kind of thread may make.

use libc::*;
use linux_raw_sys::general::{F_GETSIG, F_SETSIG};

use super::kvm_ioctls::*;

/// What a thread does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The first thread until the guest runs. It has what all the others have, since they start from it.
    Starter,
    /// The same where the API may load a snapshot. A page-fault handler finds the monitor by its
    /// connection, so the broker cannot make that.
    Loader,
    /// That thread afterwards, and the API's.
    Control,
    /// It starts the threads of devices, the reclaimer and the console, and so has what they have.
    Dispatch,
    Vcpu,
    /// Pagers and the reclaimer, and the helper threads that they start.
    Paging,
    /// The balloon, hotplug memory and entropy, and whoever else only touches or changes guest memory.
    Memory,
    Evict,
    Disk,
    /// Reads a disk back, and has the broker remember what it holds.
    Digest,
    /// Talks to the back end of a vhost-user disk.
    Vhost,
    Network,
    Vsock,
    /// It asks the host what is resident.
    Governor,
    /// The console, the log and signals, which only read and write what is open.
    Plain,
}

/// A call, perhaps only with some bits of its arguments as given.
#[derive(Clone)]
pub(super) struct Permit {
    pub(super) call: c_long,
    pub(super) only: Vec<Bits>,
}

#[derive(Clone, Copy)]
pub(super) struct Bits {
    pub(super) argument: u8,
    pub(super) mask: u32,
    pub(super) value: u32,
}

fn any(calls: &[c_long]) -> Vec<Permit> {
    calls.iter().map(|&call| Permit { call, only: Vec::new() }).collect()
}

fn with_bits(call: c_long, argument: u8, mask: u32, value: u32) -> Vec<Permit> {
    vec![Permit { call, only: vec![Bits { argument, mask, value }] }]
}

fn with_one_of(call: c_long, argument: u8, values: &[u32]) -> Vec<Permit> {
    values.iter().flat_map(|&value| with_bits(call, argument, u32::MAX, value)).collect()
}

fn ioctls(requests: &[Ioctl]) -> Vec<Permit> {
    with_one_of(SYS_ioctl, 1, &Vec::from_iter(requests.iter().map(|&request| request as u32)))
}

/// Every ioctl of one driver.
fn ioctl_family(letter: u32) -> Vec<Permit> {
    with_bits(SYS_ioctl, 1, 0xff00, letter << 8)
}

/// Memory, locks, time and open descriptors, and ending the process in good order, which any thread may have to.
fn everyone() -> Vec<Permit> {
    [
        any(&[SYS_futex, SYS_read, SYS_write, SYS_writev, SYS_close, SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_ctl]),
        any(&[SYS_poll, SYS_ppoll, SYS_recvfrom, SYS_getrandom, SYS_sched_yield, SYS_sched_getaffinity]),
        any(&[SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep]),
        any(&[SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall]),
        any(&[SYS_getpid, SYS_gettid, SYS_getpgid, SYS_getpgrp, SYS_wait4, SYS_exit, SYS_exit_group]),
        with_bits(SYS_mmap, 2, PROT_EXEC as u32, 0),
        with_bits(SYS_mprotect, 2, PROT_EXEC as u32, 0),
        // An address without a length is none.
        with_one_of(SYS_sendto, 5, &[0]),
        with_one_of(SYS_tgkill, 0, &[std::process::id()]),
        with_one_of(SYS_fcntl, 1, &[F_GETFD as u32]),
        ioctls(&[TCGETS, TCGETS2, TCSETS, TCSETS2, TIOCGPGRP, TIOCGWINSZ]),
        // With PCI that is how a device interrupts, which without is a write.
        with_one_of(SYS_ioctl, 1, &[KVM_SIGNAL_MSI]),
    ]
    .concat()
}

/// Filling and discarding guest memory, which whoever changes the map or holds a guard on it may come to do.
fn paging() -> Vec<Permit> {
    [
        ioctl_family(linux_raw_sys::general::UFFDIO),
        any(&[SYS_mincore, SYS_pread64, SYS_fadvise64, SYS_sysinfo]),
        with_one_of(SYS_process_madvise, 3, &[MADV_DONTNEED as u32]),
        // For NUMA. Without flags, the first moves no page that another process maps.
        with_one_of(SYS_mbind, 5, &[0]),
        with_one_of(SYS_sched_setaffinity, 0, &[0]),
    ]
    .concat()
}

/// A new thread has its starter's filters.
fn starting_threads() -> Vec<Permit> {
    let thread = (CLONE_VM | CLONE_SIGHAND | CLONE_THREAD) as u32;
    [
        with_bits(SYS_clone, 0, thread, thread),
        any(&[SYS_set_robust_list, SYS_rseq, SYS_getcpu]),
        // A helper moves itself off its starter's core.
        with_one_of(SYS_sched_setaffinity, 0, &[0]),
        with_one_of(SYS_prctl, 0, &[PR_SET_NAME as u32]),
    ]
    .concat()
}

fn starting_narrower_threads() -> Vec<Permit> {
    [starting_threads(), any(&[SYS_seccomp]), with_one_of(SYS_prctl, 0, &[PR_SET_NO_NEW_PRIVS as u32])].concat()
}

/// Writing the cold store.
fn evicting() -> Vec<Permit> {
    [any(&[SYS_ftruncate, SYS_fdatasync]), zeroing()].concat()
}

/// A disk's discards and write-zeroes requests, which never change a file's length.
fn zeroing() -> Vec<Permit> {
    let modes = [FALLOC_FL_PUNCH_HOLE, FALLOC_FL_ZERO_RANGE].map(|mode| (mode | FALLOC_FL_KEEP_SIZE) as u32);
    [with_one_of(SYS_fallocate, 1, &modes), any(&[SYS_pwrite64])].concat()
}

fn vcpu() -> Vec<Permit> {
    let running = [KVM_RUN, KVM_KVMCLOCK_CTRL, KVM_IRQ_LINE];
    let explaining_a_failure = [KVM_GET_REGS, KVM_SET_GUEST_DEBUG, KVM_SET_USER_MEMORY_REGION];
    // The doorbells of a PCI function, and the lines of our own I/O APIC.
    let moving = [KVM_IOEVENTFD, KVM_SET_GSI_ROUTING];
    with_one_of(SYS_ioctl, 1, &[&running[..], &explaining_a_failure, &moving].concat())
}

/// A paused vCPU reads its own state.
fn saving_a_vcpu() -> Vec<Permit> {
    let registers = [KVM_GET_SREGS, KVM_GET_MSRS, KVM_GET_DEBUGREGS, KVM_GET_XSAVE, KVM_GET_XSAVE2, KVM_GET_XCRS];
    let others = [KVM_GET_LAPIC, KVM_GET_MP_STATE, KVM_GET_VCPU_EVENTS, KVM_GET_TSC_KHZ];
    [with_one_of(SYS_ioctl, 1, &registers), with_one_of(SYS_ioctl, 1, &others)].concat()
}

/// Reading the rest of the machine's state, writing snapshots, and handing layers to clones, with a log of what changes afterwards.
fn saving() -> Vec<Permit> {
    [
        with_one_of(SYS_ioctl, 1, &[KVM_GET_DIRTY_LOG, KVM_GET_IRQCHIP, KVM_GET_CLOCK, KVM_GET_PIT2]),
        any(&[SYS_ftruncate, SYS_fsync]),
        with_one_of(SYS_ioctl, 1, &[KVM_SET_USER_MEMORY_REGION]),
        ioctls(&[FICLONE]),
        zeroing(),
        any(&[SYS_flock, SYS_sendmsg, SYS_memfd_create]),
        with_one_of(SYS_fcntl, 1, &[F_ADD_SEALS as u32]),
    ]
    .concat()
}

fn choosing_its_slice() -> Vec<Permit> {
    [SYS_sched_getattr, SYS_sched_setattr].map(|call| with_one_of(call, 0, &[0])).concat()
}

/// Taking connections on a listener, and descriptors from the broker, and making pairs of the kinds that reach no other socket.
fn sockets() -> Vec<Permit> {
    let pairs = [SOCK_SEQPACKET, SOCK_STREAM].map(|kind| with_bits(SYS_socketpair, 1, 0xf, kind as u32)).concat();
    [any(&[SYS_accept4, SYS_recvmsg, SYS_shutdown]), ioctls(&[FIONBIO]), pairs].concat()
}

/// Asking whether the lease on a memory file has held.
fn checking_a_lease() -> Vec<Permit> {
    [with_one_of(SYS_fcntl, 1, &[F_GETSIG]), any(&[SYS_fstat])].concat()
}

/// Holding a lease on a memory file, and seeing whether an image is sealed.
fn leases() -> Vec<Permit> {
    let exactly = |(argument, value)| Bits { argument, mask: u32::MAX, value };
    let signal_us =
        Permit { call: SYS_fcntl, only: [(1, F_SETOWN as u32), (2, std::process::id())].map(exactly).into() };
    [with_one_of(SYS_fcntl, 1, &[F_SETLEASE as u32, F_GETLEASE as u32, F_SETSIG, F_GET_SEALS as u32]), vec![signal_us]]
        .concat()
}

/// Building a device while the guest runs.
fn plugging() -> Vec<Permit> {
    [any(&[SYS_eventfd2, SYS_epoll_create1]), with_one_of(SYS_ioctl, 1, &[KVM_IOEVENTFD])].concat()
}

fn control() -> Vec<Permit> {
    [
        any(&[SYS_lseek, SYS_fstat, SYS_fstatfs, SYS_newfstatat, SYS_statx, SYS_fdatasync]),
        starting_narrower_threads(),
        with_one_of(SYS_fcntl, 1, &[F_DUPFD_CLOEXEC as u32]),
        leases(),
        checking_a_lease(),
        plugging(),
    ]
    .concat()
}

fn starter() -> Vec<Permit> {
    const ARCH_REQ_XCOMP_GUEST_PERM: u32 = 0x1025;
    [
        any(&[SYS_open, SYS_openat, SYS_socketpair, SYS_userfaultfd, SYS_pidfd_open]),
        any(&[SYS_io_uring_setup, SYS_io_uring_register]),
        with_one_of(SYS_fcntl, 1, &[F_GETFL as u32, F_SETFL as u32, F_SETFD as u32]),
        with_one_of(SYS_arch_prctl, 0, &[ARCH_REQ_XCOMP_GUEST_PERM]),
        ioctl_family(kvm_bindings::KVMIO),
    ]
    .concat()
}

impl Role {
    pub(super) const ALL: [Self; 15] = {
        use Role::*;
        [
            Starter, Loader, Control, Dispatch, Vcpu, Paging, Memory, Evict, Disk, Digest, Vhost, Network, Vsock,
            Governor, Plain,
        ]
    };

    pub(super) fn permits(self) -> Vec<Permit> {
        let moves_data = || [any(&[SYS_preadv2, SYS_pwritev2]), paging()].concat();
        let own = match self {
            Self::Starter => {
                let others = [Self::Control, Self::Vcpu, Self::Dispatch];
                return [starter(), others.map(Self::permits).concat()].concat();
            }
            Self::Loader => {
                vec![
                    Self::Starter.permits(),
                    with_one_of(SYS_socket, 0, &[AF_UNIX as u32]),
                    any(&[SYS_connect]),
                    with_one_of(SYS_getsockopt, 2, &[SO_PEERCRED as u32]),
                ]
            }
            Self::Control => {
                let trying_a_cold_store = [with_one_of(SYS_fcntl, 1, &[F_SETFL as u32]), any(&[SYS_preadv2])].concat();
                // It may have to start pagers, which get its filter.
                vec![
                    control(),
                    saving(),
                    sockets(),
                    paging(),
                    evicting(),
                    trying_a_cold_store,
                    choosing_its_slice(),
                    any(&[SYS_getrusage]),
                    ioctls(&[FIONREAD]),
                ]
            }
            Self::Dispatch => {
                let others =
                    [Self::Paging, Self::Disk, Self::Vhost, Self::Network, Self::Vsock].map(Self::permits).concat();
                vec![others, starting_narrower_threads(), choosing_its_slice()]
            }
            Self::Vcpu => vec![vcpu(), saving_a_vcpu(), checking_a_lease(), paging()],
            Self::Paging => vec![paging(), starting_threads(), any(&[SYS_getrusage, SYS_io_uring_enter])],
            Self::Memory => vec![paging()],
            Self::Evict => vec![paging(), evicting(), starting_threads()],
            Self::Governor => vec![any(&[SYS_mincore, SYS_pread64])],
            Self::Disk => {
                // The last two are for layers: their folder, and their growth.
                let others = [SYS_fdatasync, SYS_io_uring_enter, SYS_fstat, SYS_lseek, SYS_fsync, SYS_sync_file_range];
                vec![moves_data(), zeroing(), any(&others)]
            }
            Self::Digest => {
                vec![
                    any(&[SYS_pread64, SYS_lseek, SYS_fadvise64, SYS_fstat, SYS_statx, SYS_fstatfs, SYS_recvmsg]),
                    leases(),
                    checking_a_lease(),
                ]
            }
            Self::Vhost => vec![any(&[SYS_sendmsg, SYS_recvmsg]), paging()],
            Self::Network => vec![moves_data(), ioctls(&[TUNSETOFFLOAD, TUNSETQUEUE, FIONREAD])],
            Self::Vsock => vec![moves_data(), sockets()],
            Self::Plain => Vec::new(),
        };
        [everyone(), own.concat()].concat()
    }
}

/// Calls that fail, and end nothing, unless the role has them. The C library and a backtrace try to
/// read files and do without, and a thread is made by `clone`, whose flags a filter can see. A new io_uring
/// would get past every filter, so a cold store that is made while the guest runs does without.
pub(super) const DECLINED: [(c_long, c_int); 10] = [
    (SYS_open, EACCES),
    (SYS_openat, EACCES),
    (SYS_stat, EACCES),
    (SYS_newfstatat, EACCES),
    (SYS_statx, EACCES),
    (SYS_readlink, EACCES),
    (SYS_getcwd, EACCES),
    (SYS_tkill, EPERM),
    (SYS_clone3, ENOSYS),
    (SYS_io_uring_setup, EPERM),
];
