//! The command that the monitor asked for.

use core::ffi::CStr;
use core::ptr::null;

use rustix::fd::BorrowedFd;
use rustix::io::Errno;

use crate::protocol::{JOB_FILE, ON_PIPES, ON_TERMINAL};
use crate::switch::TOOL_FOLDER;
use crate::sys::{self, Error, SignalSet};
use crate::terminal;
use crate::text::{complain, shown, strings, text};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Job {
    pub on_pipes: bool,
    pub rows: u16,
    pub columns: u16,
    term: &'static CStr,
    /// Each ends in a zero.
    words: &'static [u8],
}

impl Default for Job {
    fn default() -> Self {
        Self { on_pipes: false, rows: 0, columns: 0, term: c"TERM=linux", words: b"sh\0" }
    }
}

impl Job {
    pub fn given() -> Option<Self> {
        let mut rest = sys::map_file(JOB_FILE).ok()?;
        let mut next = || {
            let string = strings(rest).next()?;
            rest = &rest[string.count_bytes() + 1..];
            Some(string)
        };
        let on_pipes = match shown(next()?) {
            ON_PIPES => true,
            ON_TERMINAL => false,
            _ => return None,
        };
        let (rows, columns, term) = (shown(next()?).parse().ok()?, shown(next()?).parse().ok()?, next()?);
        Some(Self { on_pipes, rows, columns, term, words: rest })
    }

    pub fn is_interactive_shell(&self) -> bool {
        !self.on_pipes && self.words == Self::default().words
    }

    /// Fails with a shell's statuses: 127 for a command that is not there, and 126 otherwise.
    pub fn become_command(&self, streams: [BorrowedFd<'_>; 3]) -> ! {
        let _ = rustix::process::setpgid(None, None);
        let _ = terminal::take_foreground(streams[0]);
        streams.into_iter().enumerate().for_each(|(number, stream)| sys::redirect(number, stream));
        sys::set_signal_mask(SignalSet::NONE);

        let words = sys::pointers(strings(self.words).count() + 1).expect("there must be memory for the command");
        words.iter_mut().zip(strings(self.words)).for_each(|(pointer, word)| *pointer = word.as_ptr());
        let search = text!("PATH={PATH}:{TOOL_FOLDER}");
        let environment = [search.as_ptr(), c"HOME=/root".as_ptr(), self.term.as_ptr(), null()];
        let name = strings(self.words).next().unwrap_or_default();
        let in_folder = |folder| {
            let mut path = text!("{folder}/");
            path.append(name.to_bytes());
            sys::execute(&path, words, &environment)
        };
        let error = if name.to_bytes().contains(&b'/') {
            Some(sys::execute(name, words, &environment))
        } else {
            PATH.split(':').chain([TOOL_FOLDER]).map(in_folder).find(|&error| error != Error(Errno::NOENT))
        };
        match error.filter(|&error| error != Error(Errno::NOENT)) {
            Some(error) => {
                complain(format_args!("bellows: the guest cannot run {name:?}: {error}"));
                sys::exit(126)
            }
            None => {
                complain(format_args!("bellows: the guest has no command {name:?}; for a shell line, use sh -c"));
                sys::exit(127)
            }
        }
    }
}
