//! Turns a role's permits into a filter.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data};
use linux_raw_sys::ptrace::AUDIT_ARCH_X86_64;
use seccompiler::*;

use super::CustomFilters;
use super::filters::{Bits, DECLINED, Permit, Role};

/// Any call that is neither permitted nor declined raises `SIGSYS`.
pub(super) fn compile(role: Role) -> Result<BpfProgram> {
    let permits = role.permits();
    let free = BTreeSet::from_iter(permits.iter().filter(|permit| permit.only.is_empty()).map(|permit| permit.call));
    let condition = |&Bits { argument, mask, value }: &Bits| {
        let comparison = if mask == u32::MAX { SeccompCmpOp::Eq } else { SeccompCmpOp::MaskedEq(mask.into()) };
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value.into())
    };
    let mut rules = BTreeMap::<i64, Vec<SeccompRule>>::new();
    for Permit { call, only } in permits.iter().filter(|permit| !free.contains(&permit.call)) {
        let rule = SeccompRule::new(only.iter().map(condition).collect::<std::result::Result<_, _>>()?)?;
        let alternatives = rules.entry(*call).or_default();
        alternatives.extend((!alternatives.contains(&rule)).then_some(rule));
    }
    let mut program = decide_by_number(&free, declined(&permits));
    let by_arguments = SeccompFilter::new(rules, SeccompAction::Trap, SeccompAction::Allow, TargetArch::x86_64)?;
    program.extend(BpfProgram::try_from(by_arguments)?);
    Ok(program)
}

/// The calls that fail without ending the process, each with its error.
fn declined(permits: &[Permit]) -> impl Iterator<Item = (i64, i32)> {
    DECLINED.into_iter().filter(|(call, _)| permits.iter().all(|permit| permit.call != *call))
}

/// The start of a filter, for calls whose arguments do not matter. seccompiler has no third outcome for those that are
/// declined, and spends five instructions on each that is free. Linux runs a new filter once for every system call's
/// number, so that length counts in each start of a VM.
fn decide_by_number(free: &BTreeSet<i64>, declined: impl Iterator<Item = (i64, i32)>) -> BpfProgram {
    let step = |code: u32, k: u32, if_equal: usize, otherwise: usize| {
        let [jt, jf] = [if_equal, otherwise].map(|skipped| u8::try_from(skipped).expect("a role has fewer calls"));
        sock_filter { code: code as u16, jt, jf, k }
    };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let compare = |value: u32, if_equal, otherwise| step(BPF_JMP | BPF_JEQ | BPF_K, value, if_equal, otherwise);
    let decide = |action: SeccompAction| step(BPF_RET | BPF_K, action.into(), 0, 0);

    let mut calls = vec![load(offset_of!(seccomp_data, nr))];
    for (call, errno) in declined {
        calls.extend([compare(call as u32, 0, 1), decide(SeccompAction::Errno(errno as u32))]);
    }
    // Each jumps to the one instruction that allows, and the last skips that if it differs too.
    for (left, &call) in (0..free.len()).rev().zip(free) {
        calls.push(compare(call as u32, left, usize::from(left == 0)));
    }
    calls.extend(free.first().map(|_| decide(SeccompAction::Allow)));
    [vec![load(offset_of!(seccomp_data, arch)), compare(AUDIT_ARCH_X86_64, 0, calls.len())], calls].concat()
}

/// A role declines its calls under another's `program` too, since the C library tries them.
fn around(program: &[sock_filter], role: Role) -> BpfProgram {
    let allow = sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: SeccompAction::Allow.into() };
    let mut whole = decide_by_number(&BTreeSet::new(), declined(&role.permits()));
    whole.extend(program.iter().cloned().chain(program.is_empty().then_some(allow)));
    whole
}

/// One for each role. They are made all at once, since a thread that compiled its own would keep tens of KiB in its heap.
pub(super) struct Filters(Vec<Box<[sock_filter]>>);

impl Filters {
    pub(super) fn new(custom: Option<&CustomFilters>) -> Result<Self> {
        let of = |role| custom.and_then(|it| it.of(role)).map_or_else(|| compile(role), |it| Ok(around(it, role)));
        // Copies that are made afterwards lie close together, and not among what compiling has freed.
        let programs = Role::ALL.into_iter().map(of).collect::<Result<Vec<_>>>()?;
        Ok(Self(programs.iter().map(|program| program[..].into()).collect()))
    }

    /// On this thread, on top of what it has.
    pub(super) fn install(&self, role: Role) -> Result<()> {
        apply_filter(&self.0[role as usize])
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;
    use std::os::unix::net::UnixStream;
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::Command;

    use guest_mm::{AddressSpace, ByteSize, Config, FaultScope, Gpa, PageRange, Paging, Region, RegionKind};
    use vm_memory::Bytes;

    use super::*;

    const VARIABLE: &str = "BELLOWS_TEST_ACTION";

    /// Evicting it takes helper threads, which a guest test with its one processor never starts.
    fn filled_space() -> AddressSpace {
        let range = PageRange::new(Gpa::new(0), ByteSize::from_mib(16)).unwrap();
        let mut config = Config::new(vec![Region { range, kind: RegionKind::Ram }], NonZeroUsize::MIN);
        (config.paging, config.fault_scope) = (Some(Paging::Managed), FaultScope::User);
        config.reclaim_threads = NonZeroUsize::new(2);
        let space = AddressSpace::new(&config, |error| panic!("{error}")).unwrap();
        space.host_memory().write_slice(&vec![1; 16 << 20], range.start().into()).unwrap();
        space.attach_cold_store(tempfile::tempfile().unwrap(), drop).unwrap();
        space
    }

    /// Says whether it has worked.
    fn attempt(role: Role, action: &str) -> bool {
        let file = tempfile::tempfile().unwrap();
        let space = (action == "evict").then(filled_space);
        let custom = action.strip_prefix("custom-");
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/filters.bpf").as_ref();
        let filters = Filters::new(custom.map(|_| CustomFilters::read(path).unwrap()).as_ref()).unwrap();
        let install = |role| filters.install(role);
        install(Role::Starter).and_then(|()| install(role)).unwrap();
        match custom.unwrap_or(action) {
            "open" => std::fs::File::open("/").is_ok(),
            "flush" => file.sync_data().is_ok(),
            "thread" => std::thread::spawn(|| true).join().unwrap(),
            "evict" => space.unwrap().evict_all(drop).is_ok(),
            "ring" => io_uring::IoUring::new(1).is_ok(),
            "narrow" => install(Role::Plain).is_ok(),
            "connect" => UnixStream::connect("/absent").is_ok(),
            "remove" => std::fs::remove_file("/absent").is_ok(),
            "exec" => Command::new("/absent").exec().raw_os_error().is_none(),
            _ => rustix::process::test_kill_process(rustix::process::getpid()).is_ok(),
        }
    }

    #[test]
    fn each_role_has_the_place_of_its_filter() {
        assert!(Role::ALL.into_iter().map(|role| role as usize).eq(0..=Role::Plain as usize));
    }

    /// Each attempt has a process of its own, which is this test once more.
    #[test]
    fn a_thread_can_do_its_own_work_and_no_other() {
        if let Ok(order) = std::env::var(VARIABLE) {
            let (role, action) = order.split_once(' ').unwrap();
            signal_hook::low_level::exit(if attempt(Role::ALL[role.parse::<usize>().unwrap()], action) {
                10
            } else {
                11
            });
        }
        let (folder, name) = (tempfile::tempdir().unwrap(), std::thread::current().name().unwrap().to_owned());
        let outcomes = |action: &str| {
            let outcome = |role: usize| {
                let mut again = Command::new(std::env::current_exe().unwrap());
                again.args(["--exact", &name]).env(VARIABLE, format!("{role} {action}")).current_dir(&folder);
                let status = again.output().unwrap().status;
                match (status.code(), status.signal()) {
                    (Some(10), _) => 'y',
                    (Some(11), _) => 'n',
                    (_, Some(libc::SIGSYS)) => 'X',
                    _ => panic!("{:?} ended its {action} with {status}", Role::ALL[role]),
                }
            };
            String::from_iter((0..Role::ALL.len()).map(outcome))
        };
        assert_eq!(["open", "flush"].map(outcomes), ["yynnnnnnnnnnnnn", "yyyyXXXyyXXXXXX"]);
        // These let every thread flush but a vCPU's, and say nothing of files.
        assert_eq!(["custom-open", "custom-flush"].map(outcomes), ["yynnnnnnnnnnnnn", "yyyynyyyyyyyyyy"]);
        let evictions = Vec::from_iter(Role::ALL.into_iter().zip(outcomes("evict").chars()));
        assert!([Role::Control, Role::Evict].into_iter().all(|role| evictions.contains(&(role, 'y'))), "{evictions:?}");
        assert_eq!(outcomes("ring"), "yynnnnnnnnnnnnn");
        assert_eq!(["thread", "narrow"].map(outcomes), ["yyyyXyXyXXXXXXX", "yyyyXXXXXXXXXXX"]);
        assert_eq!(["connect", "remove", "exec", "signal"].map(outcomes), ["XXXXXXXXXXXXXXX"; 4]);
    }
}
