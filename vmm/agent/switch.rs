//! Leaves the initrd for the root file system, and starts that system's own init.

use core::ffi::CStr;

use crate::protocol::TOOLS;
use crate::root::{Mounted, NEW_ROOT};
use crate::runtime::{Text, complain, shown, strings};
use crate::sys::{self, Fd};

/// Where the tools are after the switch. It is in memory, so the disk stays as it is.
pub const TOOL_FOLDER: &str = "/dev/.bellows";

/// A job on a read-only root keeps the initrd's `/tmp`, to have somewhere to write.
pub fn enter(root: &Mounted, has_job: bool) -> sys::Result {
    if let Err(error) = keep_tools() {
        complain(format_args!("bellows: cannot copy the tools to {TOOL_FOLDER}: {error}"));
    }
    sys::change_folder(NEW_ROOT)?;
    for path in [c"/dev", c"/proc", c"/sys"] {
        sys::make_folder(&path[1..]);
        if let Err(error) = carry_over(path) {
            complain(format_args!("bellows: cannot mount {} in the root file system: {error}", shown(path)));
            sys::detach(path);
        }
    }
    if !(has_job && root.read_only && carry_over(c"/tmp").is_ok()) {
        sys::detach(c"/tmp");
    }
    sys::with_file(c"/", |initrd| initrd.file_system().map(|id| initrd.is_in_memory().then(|| empty(initrd, id))))?;
    sys::mount(c".", c"/", c"", sys::MOUNT_MOVE, c"")?;
    sys::change_root(c".")
}

/// Moves a mount to the same place under the working folder.
fn carry_over(path: &CStr) -> sys::Result {
    sys::mount(path, &path[1..], c"", sys::MOUNT_MOVE, c"")
}

fn keep_tools() -> sys::Result {
    let path = |name| Text::new(format_args!("{TOOL_FOLDER}/{name}"));
    sys::make_folder(path("").as_c_str());
    let (program, copy) = (sys::map_file(c"/proc/self/exe")?, Fd::open(path("agent").as_c_str(), sys::REPLACE)?);
    let written = copy.write_all(program).and_then(|()| copy.make_executable());
    copy.close();
    written?;
    TOOLS.into_iter().try_for_each(|tool| sys::make_link(path(tool).as_c_str(), c"agent"))
}

/// Deletes what is in `folder`, but never enters another file system.
fn empty(folder: Fd, file_system: u64) {
    folder.for_each_name(|name| {
        if let Ok(inner) = folder.folder(name) {
            if inner.file_system() == Ok(file_system) {
                empty(inner, file_system);
            }
            inner.close();
        }
        folder.remove(name);
    });
}

/// Runs `init=`, or the first that Linux would find, with the arguments and the environment that
/// the kernel gave to the agent. If it returns, that is with a message for the user.
pub fn become_init(chosen: Option<&str>) -> Text {
    let (mut words, mut environment) = ([0; 4096], [0; 4096]);
    let words = sys::read_file(c"/proc/self/cmdline", &mut words).unwrap_or(b"init\0");
    let environment = sys::read_file(c"/proc/self/environ", &mut environment).unwrap_or_default();
    let [words, environment] = [words, environment].map(|list| {
        let pointers = sys::pointers(strings(list).count() + 1).expect("there must be memory for init");
        pointers.iter_mut().zip(strings(list)).for_each(|(pointer, string)| *pointer = string.as_ptr());
        pointers
    });
    let usual = ["/sbin/init", "/etc/init", "/bin/init", "/bin/sh"].into_iter().filter(|_| chosen.is_none());
    let mut failure = None;
    for name in chosen.into_iter().chain(usual) {
        let path = Text::new(format_args!("{name}"));
        words[0] = path.as_c_str().as_ptr();
        let error = sys::execute(path.as_c_str(), words, environment);
        failure.get_or_insert((name, error));
    }
    let (name, error) = failure.expect("one was tried");
    Text::new(format_args!("cannot run {name} from the root file system: {error}; name another with init="))
}
