//! Filters that Firecracker's `seccompiler` has compiled, in the place of the roles' own.
//!
//! One that could refuse a call of Bellows' would end a guest at some later save or plug. So each is run beforehand on every call
//! that its threads may make, with all values of the arguments that those leave open.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::Read;
use std::mem::offset_of;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use libc::*;
use linux_raw_sys::ptrace::AUDIT_ARCH_X86_64;
use seccompiler::{BpfProgram, sock_filter};
use syscalls::Sysno;

use super::filters::{Permit, Role};

/// Firecracker's own limit.
const LONGEST_FILE: u64 = 100_000;
/// Linux takes 4,096, and a few come before each.
const MOST_INSTRUCTIONS: usize = 4000;
const CATEGORIES: [&str; 3] = ["api", "vcpu", "vmm"];

/// `None` for the first thread while it builds the VM, which Firecracker does not filter either.
fn category_of(role: Role) -> Option<&'static str> {
    match role {
        Role::Starter | Role::Loader => None,
        Role::Control => Some("api"),
        Role::Vcpu => Some("vcpu"),
        _ => Some("vmm"),
    }
}

/// A word of which only some bits are known. The others are zero in `value`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Word {
    value: u32,
    known: u32,
}

impl Word {
    fn exactly(value: u32) -> Self {
        Self { value, known: u32::MAX }
    }

    /// That at this offset in what Linux shows a filter of a call which `permit` allows.
    fn of(permit: &Permit, offset: usize) -> Self {
        const ARGUMENTS: usize = offset_of!(seccomp_data, args);
        let bits = permit
            .only
            .iter()
            .find(|bits| offset.checked_sub(ARGUMENTS).is_some_and(|at| at / 8 == usize::from(bits.argument)));
        match bits {
            _ if offset == offset_of!(seccomp_data, nr) => Self::exactly(permit.call as u32),
            _ if offset == offset_of!(seccomp_data, arch) => Self::exactly(AUDIT_ARCH_X86_64),
            Some(bits) if offset.is_multiple_of(8) => Self { value: bits.value, known: bits.mask },
            Some(_) => Self::exactly(0),
            None => Self::default(),
        }
    }

    /// Whether a comparison with `k` can hold, and whether it can fail.
    fn outcomes(self, comparison: u32, k: u32) -> Option<[bool; 2]> {
        let (least, most) = (self.value, self.value | !self.known);
        Some(match comparison {
            BPF_JEQ => [k & self.known == least, least != k || most != k],
            BPF_JGT => [most > k, least <= k],
            BPF_JGE => [most >= k, least < k],
            BPF_JSET => [most & k != 0, least & k == 0],
            _ => return None,
        })
    }
}

/// Whether `program` lets every call through that `permit` does.
fn allows(program: &[sock_filter], permit: &Permit) -> Result<bool> {
    let (mut paths, mut seen) = (vec![(0, Word::default())], HashSet::new());
    while let Some((at, word)) = paths.pop() {
        if !seen.insert((at, word)) {
            continue;
        }
        ensure!(seen.len() <= 16 * MOST_INSTRUCTIONS, "it has too many paths");
        let &sock_filter { code, jt, jf, k } = program.get(at).context("it runs past its end")?;
        let (code, next) = (u32::from(code), at + 1);
        if code == BPF_RET | BPF_K {
            if !matches!(k & SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW | SECCOMP_RET_LOG) {
                return Ok(false);
            }
        } else if code == BPF_LD | BPF_W | BPF_ABS {
            paths.push((next, Word::of(permit, k as usize)));
        } else if code == BPF_ALU | BPF_AND | BPF_K {
            paths.push((next, Word { value: word.value & k, known: word.known | !k }));
        } else if code == BPF_JMP | BPF_JA {
            paths.push((next + k as usize, word));
        } else if let Some(outcomes) = word.outcomes(code ^ (BPF_JMP | BPF_K), k) {
            let taken = [jt, jf].into_iter().zip(outcomes).filter(|&(_, is_possible)| is_possible);
            paths.extend(taken.map(|(skipped, _)| (next + usize::from(skipped), word)));
        } else {
            bail!("it has the instruction {code:#x}, which seccompiler does not write");
        }
    }
    Ok(true)
}

/// A program for each of Firecracker's three kinds of thread. An empty one filters nothing.
pub struct CustomFilters(BTreeMap<String, BpfProgram>);

impl CustomFilters {
    /// Refuses a file that could forbid a call of Bellows'.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(LONGEST_FILE + 1).read_to_end(&mut bytes));
        read.map_err(Into::into)
            .and_then(|_| Self::decode(&bytes))
            .and_then(|filters| filters.check().map(|()| filters))
            .with_context(|| format!("cannot use the seccomp filters in {path:?}"))
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() as u64 <= LONGEST_FILE, "the file has more than {LONGEST_FILE} bytes");
        let programs: BTreeMap<String, Vec<u64>> = bitcode::deserialize(bytes)
            .map_err(|_| anyhow!("it is no file of seccompiler's: compile it with that of Firecracker 1.17"))?;
        let instruction = |word: u64| sock_filter {
            code: word as u16,
            jt: (word >> 16) as u8,
            jf: (word >> 24) as u8,
            k: (word >> 32) as u32,
        };
        let program =
            |(name, words): (String, Vec<u64>)| (name.to_lowercase(), words.into_iter().map(instruction).collect());
        let programs = BTreeMap::from_iter(programs.into_iter().map(program));
        ensure!(
            programs.keys().eq(CATEGORIES),
            "it has filters for {:?}, and must have them for {CATEGORIES:?}",
            programs.keys()
        );
        Ok(Self(programs))
    }

    fn check(&self) -> Result<()> {
        let mut lacks = Vec::new();
        for (category, program) in self.0.iter().filter(|(_, program)| !program.is_empty()) {
            ensure!(program.len() <= MOST_INSTRUCTIONS, "{category} has more than {MOST_INSTRUCTIONS} instructions");
            let mut calls = BTreeSet::new();
            let roles = Role::ALL.into_iter().filter(|&role| category_of(role) == Some(category));
            for permit in roles.flat_map(Role::permits) {
                if !allows(program, &permit).with_context(|| format!("the filter for {category} is damaged"))? {
                    calls.insert(Sysno::from(permit.call as u32).name());
                }
            }
            lacks.extend((!calls.is_empty()).then(|| format!("{category} needs {}", Vec::from_iter(calls).join(", "))));
        }
        ensure!(
            lacks.is_empty(),
            "they forbid calls that Bellows makes, at least with some arguments: {}",
            lacks.join("; ")
        );
        Ok(())
    }

    pub(super) fn of(&self, role: Role) -> Option<&[sock_filter]> {
        category_of(role).map(|category| &*self.0[category])
    }
}

#[cfg(test)]
mod tests {
    use seccompiler::{
        SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
    };

    use super::super::seccomp::compile;
    use super::*;

    /// Why a `vcpu` filter is refused that forbids `call` if its `argument` compares so.
    fn refusal(call: i64, argument: u8, comparison: SeccompCmpOp, value: u64) -> Option<String> {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Qword, comparison, value).unwrap();
        let rules = [(call, vec![SeccompRule::new(vec![condition]).unwrap()])].into();
        let filter =
            SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(1), TargetArch::x86_64).unwrap();
        let filters = CustomFilters([("vcpu".into(), filter.try_into().unwrap())].into());
        filters.check().err().map(|error| error.to_string().rsplit(": ").next().unwrap().into())
    }

    #[test]
    fn a_filter_is_refused_if_any_value_of_an_open_argument_meets_it() {
        let [write, execute] = [PROT_WRITE as u64, PROT_EXEC as u64];
        assert_eq!(refusal(SYS_mmap, 2, SeccompCmpOp::MaskedEq(execute), execute), None);
        assert_eq!(refusal(SYS_mmap, 2, SeccompCmpOp::MaskedEq(write), write).unwrap(), "vcpu needs mmap");
        assert_eq!(refusal(SYS_futex, 1, SeccompCmpOp::Eq, 1 << 40).unwrap(), "vcpu needs futex");
        assert_eq!(refusal(SYS_fcntl, 1, SeccompCmpOp::Gt, 1000), None);
        assert_eq!(refusal(SYS_fcntl, 1, SeccompCmpOp::Le, F_GETFD as u64).unwrap(), "vcpu needs fcntl");
        assert_eq!(refusal(SYS_execve, 0, SeccompCmpOp::Ne, 0), None);
    }

    #[test]
    fn a_roles_own_filter_suits_it_and_no_wider_role() {
        let with =
            |vmm| CustomFilters([("vmm".into(), compile(vmm).unwrap())].into()).check().map_err(|it| it.to_string());
        assert_eq!(with(Role::Starter), Ok(()));
        assert!(with(Role::Plain).unwrap_err().contains("vmm needs accept4, clone, "));
    }

    #[test]
    fn a_wrong_file_is_refused_with_its_cause() {
        let refusal =
            |bytes: &[u8]| format!("{:#}", CustomFilters::decode(bytes).and_then(|it| it.check()).unwrap_err());
        let file = |names: &[&str], words: &[u64]| {
            bitcode::serialize(&BTreeMap::from_iter(names.iter().map(|name| (name, words)))).unwrap()
        };
        assert!(refusal(b"{\"vmm\": {}}").contains("no file of seccompiler's"));
        assert!(refusal(&[0; 100_001]).contains("more than 100000 bytes"));
        assert!(refusal(&file(&["vmm", "api"], &[])).contains("must have them for"));
        assert!(refusal(&file(&CATEGORIES, &[0x20])).contains("runs past its end"));
        assert!(refusal(&file(&CATEGORIES, &[0x87])).contains("instruction 0x87"));
        assert!(refusal(&file(&CATEGORIES, &[6; 4001])).contains("more than 4000 instructions"));
        assert!(CustomFilters::decode(&file(&["VMM", "Api", "vcpu"], &[])).unwrap().check().is_ok());
    }
}
