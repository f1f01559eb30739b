//! A command that the monitor or a client has asked for.

use core::ffi::CStr;
use core::fmt::Arguments;

use rustix::fd::BorrowedFd;
use rustix::io::Errno;

use crate::account::Account;
use crate::frame::Settings;
use crate::protocol::{JOB_FILE, MOST_VARIABLES};
use crate::switch::TOOL_FOLDER;
use crate::sys::{self, Error, SignalSet};
use crate::terminal;
use crate::text::{complain, shown, text};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A shell's statuses for a command that it cannot run, and for one that is not there.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Clone, Copy)]
pub struct Job {
    pub settings: Settings,
    /// Those of the guest's own command, whose environment, folder and user any other starts from.
    inherited: Settings,
}

impl Default for Job {
    fn default() -> Self {
        Self { settings: Settings(b"word=sh\0env=TERM=linux\0rows=0\0"), inherited: Settings::default() }
    }
}

fn give_up(status: u8, why: Arguments<'_>) -> u8 {
    complain(format_args!("bellows: {why}"));
    status
}

fn name_of(variable: &CStr) -> &[u8] {
    variable.to_bytes().split(|&byte| byte == b'=').next().unwrap_or_default()
}

impl Job {
    pub fn given() -> Option<Self> {
        Some(Self { settings: Settings(sys::map_file(JOB_FILE).ok()?), ..Self::default() })
    }

    /// One that runs beside this.
    pub fn beside(self, settings: Settings) -> Self {
        Self { settings, inherited: self.settings }
    }

    /// Its rows and columns, unless the command runs on pipes.
    pub fn terminal(self) -> Option<(u16, u16)> {
        Some((self.settings.number("rows")?, self.settings.number("columns").unwrap_or(0)))
    }

    pub fn is_interactive_shell(self) -> bool {
        self.terminal().is_some() && self.settings.all("word").eq([c"sh"])
    }

    fn setting(self, name: &'static str) -> Option<&'static CStr> {
        self.settings.get(name).or(self.inherited.get(name))
    }

    pub fn folder(self) -> &'static CStr {
        self.setting("folder").unwrap_or(c"/")
    }

    pub fn account(self) -> Option<Account> {
        Account::find(self.setting("user"))
    }

    /// The last of each name, with `defaults` before them all.
    fn environment<'a>(self, defaults: [&'a CStr; 2], into: &mut [&'a CStr]) -> Option<usize> {
        let mut count = 0;
        for variable in defaults
            .into_iter()
            .chain(self.inherited.all("env").chain(self.settings.all("env")).map(|it| -> &'a CStr { it }))
        {
            let place = into[..count].iter().position(|known| name_of(known) == name_of(variable)).unwrap_or(count);
            *into.get_mut(place)? = variable;
            count = count.max(place + 1);
        }
        Some(count)
    }

    /// Takes the user's rights, and goes to the folder. Only the guest's own command has that made.
    fn settle_in(self, streams: [BorrowedFd<'_>; 3]) -> Result<Account, u8> {
        let account = self.account().ok_or_else(|| {
            let name = self.setting("user").unwrap_or_default();
            give_up(CANNOT_RUN, format_args!("the guest's /etc/passwd and /etc/group do not have the user {name:?}"))
        })?;
        if self.inherited.0.is_empty() {
            let _ = sys::make_folders(self.folder().to_bytes(), Some((account.user, account.group)));
        }
        // Or it could not open /dev/stdout.
        streams.into_iter().for_each(|stream| _ = rustix::fs::fchown(stream, Some(account.user), None));
        let (user, folder) = (account.user.as_raw(), self.folder());
        account
            .assume()
            .map_err(|error| give_up(CANNOT_RUN, format_args!("cannot become the user {user}: {error}")))?;
        let entered = rustix::process::chdir(folder).map_err(Error);
        entered.map_err(|error| {
            give_up(CANNOT_RUN, format_args!("cannot enter the guest's folder {folder:?}: {error}"))
        })?;
        Ok(account)
    }

    /// It returns only after a failure, with the status for that. Inlined, its table would cost process 1 memory.
    #[inline(never)]
    pub fn become_command(self, streams: [BorrowedFd<'_>; 3]) -> u8 {
        let _ = rustix::process::setpgid(None, None);
        let _ = terminal::take_foreground(streams[0]);
        streams.into_iter().enumerate().for_each(|(number, stream)| sys::redirect(number, stream));
        sys::set_signal_mask(SignalSet::NONE);
        let account = match self.settle_in(streams) {
            Ok(account) => account,
            Err(status) => return status,
        };

        let (search, home) = (text!("PATH={PATH}:{TOOL_FOLDER}"), text!("HOME={}", account.home));
        let mut variables = [c""; MOST_VARIABLES];
        let Some(count) = self.environment([&search, &home], &mut variables) else {
            return give_up(
                CANNOT_RUN,
                format_args!("a command can have {MOST_VARIABLES} environment variables at most"),
            );
        };
        let environment = sys::pointers_to(|| variables[..count].iter().copied());
        let (words, name) =
            (sys::pointers_to(|| self.settings.all("word")), self.settings.all("word").next().unwrap_or_default());
        let in_folder = |folder| {
            let mut path = text!("{folder}/");
            path.append(name.to_bytes());
            sys::execute(&path, words, environment)
        };
        let error = if name.to_bytes().contains(&b'/') {
            Some(sys::execute(name, words, environment))
        } else {
            // Nothing displaces a variable, so that is still the first.
            let folders = shown(variables[0]).split_once('=').unwrap_or_default().1.split(':').chain([TOOL_FOLDER]);
            folders.map(in_folder).find(|error| !matches!(error.0, Errno::NOENT | Errno::NOTDIR))
        };
        match error.filter(|&error| error != Error(Errno::NOENT)) {
            Some(error) => give_up(CANNOT_RUN, format_args!("the guest cannot run {name:?}: {error}")),
            None if name.to_bytes().contains(&b'/') && sys::exists(name) => {
                give_up(NOT_FOUND, format_args!("the guest lacks the interpreter or the loader of {name:?}"))
            }
            None => give_up(NOT_FOUND, format_args!("the guest has no command {name:?}; for a shell line, use sh -c")),
        }
    }
}
