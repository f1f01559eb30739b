//! Turns a role's permits into a filter.

use std::collections::BTreeMap;

use seccompiler::*;

use super::filters::{Bits, DECLINED, Permit, Role};

/// Any call that is neither permitted nor declined raises `SIGSYS`.
fn compile(role: Role) -> Result<BpfProgram> {
    let (permits, mut rules) = (role.permits(), BTreeMap::<i64, Vec<SeccompRule>>::new());
    let is_free = |call| permits.iter().any(|permit| permit.call == call && permit.only.is_none());
    for &Permit { call, only } in &permits {
        let alternatives = rules.entry(call).or_default();
        if let Some(Bits { argument, mask, value }) = only.filter(|_| !is_free(call)) {
            let test = SeccompCmpOp::MaskedEq(mask.into());
            let rule =
                SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.into())?])?;
            alternatives.extend((!alternatives.contains(&rule)).then_some(rule));
        }
    }
    let declined = DECLINED.into_iter().filter(|(call, _)| !rules.contains_key(call));
    let mut program = Vec::from_iter(declined.flat_map(|(call, errno)| decline(call as u32, errno as u32)));
    program.extend(BpfProgram::try_from(SeccompFilter::new(
        rules,
        SeccompAction::Trap,
        SeccompAction::Allow,
        TargetArch::x86_64,
    )?)?);
    Ok(program)
}

/// seccompiler gives a filter two outcomes, so the third is put in front of its program.
fn decline(call: u32, errno: u32) -> [sock_filter; 3] {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, skip_unless_equal| sock_filter { code: code as u16, jt: 0, jf: skip_unless_equal, k };
    [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, call, 1),
        step(BPF_RET | BPF_K, SeccompAction::Errno(errno).into(), 0),
    ]
}

/// On this thread, on top of what it has.
pub(super) fn install(role: Role) -> Result<()> {
    apply_filter(&compile(role)?)
}
