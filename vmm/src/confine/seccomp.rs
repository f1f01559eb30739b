//! Turns a role's permits into a filter.

use std::collections::BTreeMap;

use seccompiler::*;

use super::filters::{Bits, DECLINED, Permit, Role};

/// Any call that is neither permitted nor declined raises `SIGSYS`.
fn compile(role: Role) -> Result<BpfProgram> {
    let (permits, mut rules) = (role.permits(), BTreeMap::<i64, Vec<SeccompRule>>::new());
    let is_free = |call| permits.iter().any(|permit| permit.call == call && permit.only.is_empty());
    let condition = |&Bits { argument, mask, value }: &Bits| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(mask.into()), value.into())
    };
    for Permit { call, only } in &permits {
        let alternatives = rules.entry(*call).or_default();
        if !is_free(*call) {
            let rule = SeccompRule::new(only.iter().map(condition).collect::<std::result::Result<_, _>>()?)?;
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

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::Command;

    use super::*;

    const ROLES: [Role; 8] =
        [Role::Starter, Role::Control, Role::Vcpu, Role::Reclaim, Role::Disk, Role::Network, Role::Vsock, Role::Plain];
    const VARIABLE: &str = "BELLOWS_TEST_DEED";

    /// Says whether it has worked.
    fn attempt(role: Role, deed: &str) -> bool {
        let file = tempfile::tempfile().unwrap();
        install(Role::Starter).and_then(|()| install(role)).unwrap();
        match deed {
            "open" => std::fs::File::open("/").is_ok(),
            "flush" => file.sync_data().is_ok(),
            "thread" => std::thread::spawn(|| install(Role::Plain).is_ok()).join().unwrap(),
            "connect" => UnixStream::connect("/absent").is_ok(),
            "remove" => std::fs::remove_file("/absent").is_ok(),
            "exec" => Command::new("/absent").exec().raw_os_error().is_none(),
            _ => rustix::process::test_kill_process(rustix::process::getpid()).is_ok(),
        }
    }

    /// Each attempt has a process of its own, which is this test once more.
    #[test]
    fn a_thread_can_do_its_own_work_and_no_other() {
        if let Ok(order) = std::env::var(VARIABLE) {
            let (role, deed) = order.split_once(' ').unwrap();
            signal_hook::low_level::exit(if attempt(ROLES[role.parse::<usize>().unwrap()], deed) { 10 } else { 11 });
        }
        let (folder, name) = (tempfile::tempdir().unwrap(), std::thread::current().name().unwrap().to_owned());
        let outcomes = |deed: &str| {
            let outcome = |role: usize| {
                let mut again = Command::new(std::env::current_exe().unwrap());
                again.args(["--exact", &name]).env(VARIABLE, format!("{role} {deed}")).current_dir(&folder);
                let status = again.output().unwrap().status;
                match (status.code(), status.signal()) {
                    (Some(10), _) => 'y',
                    (Some(11), _) => 'n',
                    (_, Some(libc::SIGSYS)) => 'X',
                    _ => panic!("{:?} ended its {deed} with {status}", ROLES[role]),
                }
            };
            String::from_iter((0..ROLES.len()).map(outcome))
        };
        assert_eq!(["open", "flush", "thread"].map(outcomes), ["ynnnnnnn", "yyXXyXXX", "yyXXXXXX"]);
        assert_eq!(["connect", "remove", "exec", "signal"].map(outcomes), ["XXXXXXXX"; 4]);
    }
}
