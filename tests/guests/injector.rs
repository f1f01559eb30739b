//! Intercepts the system calls with which a process and its children change files, and spoils one of them.

#![allow(unsafe_code)] // seccomp's user notifications.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::{fs, io, thread};

use libc::*;
use rustix::event::{PollFd, PollFlags, poll};

/// These count if their first argument is a file or a folder.
const ON_DESCRIPTORS: [c_long; 9] = [
    SYS_write,
    SYS_pwrite64,
    SYS_pwritev2,
    SYS_copy_file_range,
    SYS_ftruncate,
    SYS_fallocate,
    SYS_fsync,
    SYS_fdatasync,
    SYS_syncfs,
];
const ON_NAMES: [c_long; 8] =
    [SYS_rename, SYS_renameat, SYS_renameat2, SYS_link, SYS_linkat, SYS_unlink, SYS_unlinkat, SYS_mkdir];

/// Runs in the place of a call, and returns its error number, or `None` to let it go on.
type Spoil = Box<dyn FnMut() -> Option<c_int> + Send>;

/// Gets a call's number, the name of the file that it is on if it has one, and its third argument.
pub type Matters = fn(c_long, &str, u64) -> bool;

struct Plan {
    /// The calls to let pass first.
    spared: usize,
    spoil: Spoil,
    /// Whether all later calls are spoiled too.
    lasts: bool,
    /// The first call that was spoiled.
    hit: Option<c_long>,
}

#[derive(Clone, Default)]
pub struct Injector(Arc<Mutex<Option<Plan>>>, Arc<Mutex<Option<Matters>>>);

/// For this thread and whatever it starts.
fn intercept() -> OwnedFd {
    let calls = [&ON_DESCRIPTORS[..], &ON_NAMES].concat();
    let step = |code: u32, k: u32, jt: usize| sock_filter { code: code as u16, jt: jt as u8, jf: 0, k };
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    let left = (1..=calls.len()).rev();
    steps.extend(calls.iter().zip(left).map(|(&call, left)| step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, left)));
    steps.extend([SECCOMP_RET_ALLOW, SECCOMP_RET_USER_NOTIF].map(|verdict| step(BPF_RET | BPF_K, verdict, 0)));
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the program is as long as it says, and the kernel copies it.
    let listener = unsafe { syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program) };
    assert!(listener >= 0, "{}", io::Error::last_os_error());
    // SAFETY: the descriptor is new, and ours alone.
    unsafe { OwnedFd::from_raw_fd(listener as c_int) }
}

fn changes_a_file(call: &seccomp_notif) -> bool {
    let about = || fs::metadata(format!("/proc/{}/fd/{}", call.pid, call.data.args[0] as c_int));
    ON_NAMES.contains(&call.data.nr.into()) || about().is_ok_and(|about| about.is_file() || about.is_dir())
}

impl Injector {
    /// Has `start` start the processes.
    pub fn around<T: Send>(start: impl FnOnce() -> T + Send) -> (Self, T) {
        let (injector, (hand_over, handed)) = (Self::default(), mpsc::channel());
        let supervisor = injector.clone();
        thread::spawn(move || supervisor.supervise(&handed.recv().unwrap()));
        let start = move || hand_over.send(intercept()).map(|()| start()).unwrap();
        (injector, thread::scope(|scope| scope.spawn(start).join().unwrap()))
    }

    /// Until the last of the processes has ended.
    fn supervise(&self, listener: &OwnedFd) {
        loop {
            let mut events = [PollFd::new(listener, PollFlags::IN)];
            if poll(&mut events, None).is_ok() && !events[0].revents().contains(PollFlags::IN) {
                return;
            }
            // SAFETY: zeros are a valid record, and what the kernel demands.
            let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: the request takes such a record. It fails if the caller has been killed.
            if unsafe { ioctl(listener.as_raw_fd(), SECCOMP_IOCTL_NOTIF_RECV, &mut call) } < 0 {
                continue;
            }
            let error = self.judge(&call);
            let flags = if error.is_none() { SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
            let answer = seccomp_notif_resp { id: call.id, val: 0, error: -error.unwrap_or(0), flags };
            // SAFETY: the same.
            unsafe { ioctl(listener.as_raw_fd(), SECCOMP_IOCTL_NOTIF_SEND, &answer) };
        }
    }

    fn judge(&self, call: &seccomp_notif) -> Option<c_int> {
        let mut plan = self.0.lock().unwrap();
        let plan = plan.as_mut().filter(|plan| (plan.lasts || plan.hit.is_none()) && changes_a_file(call))?;
        let is_passed_over = |matters: Matters| {
            let file = fs::read_link(format!("/proc/{}/fd/{}", call.pid, call.data.args[0] as c_int));
            !matters(call.data.nr.into(), &file.unwrap_or_default().to_string_lossy(), call.data.args[2])
        };
        if self.1.lock().unwrap().is_some_and(is_passed_over) {
            return None;
        }
        if let Some(fewer) = plan.spared.checked_sub(1) {
            plan.spared = fewer;
            return None;
        }
        plan.hit.get_or_insert(call.data.nr.into());
        (plan.spoil)()
    }

    /// From here on a call counts only if it `matters`.
    pub fn narrow(&self, matters: Matters) {
        *self.1.lock().unwrap() = Some(matters);
    }

    /// Spoils the call after the next `spared` ones, and all later ones if that `lasts`.
    pub fn arm(&self, spared: usize, lasts: bool, spoil: impl FnMut() -> Option<c_int> + Send + 'static) {
        *self.0.lock().unwrap() = Some(Plan { spared, spoil: Box::new(spoil), lasts, hit: None });
    }

    /// Returns the call that was spoiled, if there were that many.
    pub fn disarm(&self) -> Option<c_long> {
        self.0.lock().unwrap().take().and_then(|plan| plan.hit)
    }
}
