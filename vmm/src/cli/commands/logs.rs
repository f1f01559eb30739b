//! The output of a detached guest: how it is kept, and `bellows logs`.
//!
//! A log is a folder in the runtime folder, which is locked while it is written. Its numbered parts hold the agent's frames for
//! output, and last one for the status. Only the two latest parts stay.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellows_agent::frame::{self, Kind, LONGEST};
use bellows_confine::process;

use super::exec::pass_on;
use super::registry;
use crate::cli::vm_process::NO_STATUS;
use crate::config::check_name;

/// A part ends once it has this many bytes.
const PART: u64 = 8 << 20;
const POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[group(id = "logs")]
pub(in crate::cli) struct Flags {
    /// The guest's name, if several have a log
    #[arg(long, value_parser = check_name)]
    id: Option<String>,
    /// Go on until the guest ends, and exit with its status
    #[arg(long, short = 'f')]
    follow: bool,
}

pub(super) struct Log(PathBuf);

impl Log {
    pub(super) fn of(id: &str) -> Result<Self> {
        Ok(Self(registry::entry(id)?.with_extension("log")))
    }

    fn part(&self, number: u64) -> PathBuf {
        self.0.join(number.to_string())
    }

    fn parts(&self) -> Vec<u64> {
        fs::read_dir(&self.0)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|it| it.file_name().to_str()?.parse().ok())
            .collect()
    }

    pub(super) fn is_being_written(&self) -> bool {
        File::open(&self.0).is_ok_and(|folder| folder.try_lock_shared().is_err())
    }

    /// Empties it, and returns the lock. `None` if another has that.
    pub(super) fn claim(&self) -> Result<Option<File>> {
        let claim = || {
            let folder = fs::create_dir_all(&self.0).and_then(|()| File::open(&self.0))?;
            if folder.try_lock().is_err() {
                return Ok(None);
            }
            self.parts().into_iter().try_for_each(|number| fs::remove_file(self.part(number)))?;
            File::create(self.part(0)).map(|_| Some(folder))
        };
        claim().with_context(|| format!("cannot write {:?}", self.0))
    }

    /// For whoever has claimed it.
    pub(super) fn writer(self) -> io::Result<Writer> {
        Ok(Writer { file: File::options().write(true).open(self.part(0))?, log: self, number: 0, bytes: 0 })
    }

    /// Writes it to this process's outputs, and returns the guest's status if that has ended.
    pub(super) fn show(&self, follows: bool) -> Result<Option<u8>> {
        let (mut room, mut next) = (vec![0; LONGEST], 0);
        while let Some(number) = self.parts().into_iter().filter(|&number| number >= next).min() {
            (number > next).then(|| process::notice("earlier output has been dropped, since a log keeps 8 to 16 MiB"));
            next = number + 1;
            let Ok(mut part) = File::open(self.part(number)) else { continue };
            loop {
                // Asked first, so that nothing is written between the last read and the answer.
                let is_last_look =
                    !follows || !self.is_being_written() || self.parts().iter().any(|&later| later > number);
                if let Some(status) = show_frames(&mut part, &mut room)? {
                    return Ok(Some(status));
                }
                if is_last_look {
                    break;
                }
                std::thread::sleep(POLL);
            }
        }
        Ok(None)
    }
}

/// All that are whole by now.
fn show_frames(part: &mut File, room: &mut [u8]) -> io::Result<Option<u8>> {
    loop {
        let start = part.stream_position()?;
        match frame::receive(&*part, room) {
            Ok((Kind::Exit, &[status])) => return Ok(Some(status)),
            Ok((kind, bytes)) => pass_on((kind == Kind::Stderr).into(), bytes),
            Err(_) => return part.seek(SeekFrom::Start(start)).map(|_| None),
        }
    }
}

pub(super) struct Writer {
    log: Log,
    file: File,
    number: u64,
    bytes: u64,
}

impl Writer {
    /// A frame that the host has no room for is left out whole.
    pub(super) fn append(&mut self, kind: Kind, payload: &[u8]) {
        if self.bytes >= PART
            && let Ok(next) = File::create(self.log.part(self.number + 1))
        {
            self.number.checked_sub(1).inspect(|&oldest| _ = fs::remove_file(self.log.part(oldest)));
            (self.file, self.number, self.bytes) = (next, self.number + 1, 0);
        }
        let frame = [&frame::header(kind, payload.len()), payload].concat();
        match self.file.write_all(&frame) {
            Ok(()) => self.bytes += frame.len() as u64,
            Err(_) => _ = self.file.set_len(self.bytes).and_then(|()| self.file.seek(SeekFrom::Start(self.bytes))),
        }
    }
}

/// The only guest that writes a log, or else the only one that has left one.
fn only_name() -> Result<String> {
    let mut names = registry::names_with("log")?;
    let is_current = |name: &String| Log::of(name).is_ok_and(|log| log.is_being_written());
    if names.iter().any(is_current) {
        names.retain(is_current);
    }
    ensure!(!names.is_empty(), "no guest has a log: start one with `bellows run --detach`");
    ensure!(names.len() == 1, "several guests have a log: choose one of {} with --id", names.join(", "));
    Ok(names.remove(0))
}

pub(super) fn logs(Flags { id, follow }: Flags) -> Result<u8> {
    let id = id.map_or_else(only_name, Ok)?;
    let log = Log::of(&id)?;
    ensure!(
        log.is_being_written() || !registry::is_live(&registry::entry(&id)?),
        "{id} was not started with --detach, so it has no log; `bellows attach` shows a clone's output"
    );
    ensure!(log.0.exists(), "no guest named {id} has been started with --detach");
    Ok(match log.show(follow)? {
        Some(status) if follow => status,
        Some(status) => {
            process::notice(format_args!("{id} has ended with status {status}"));
            0
        }
        None if follow || !log.is_being_written() => {
            process::notice(format_args!("the log ends early, since the process that kept it for {id} was killed"));
            if follow { NO_STATUS } else { 0 }
        }
        None => 0,
    })
}
