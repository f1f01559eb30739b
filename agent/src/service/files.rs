//! Copies trees for a client, and reads and writes single files.
//!
//! It has root's rights. What it makes belongs to the user of the guest's own command, from whose folder a relative path starts.

use core::ffi::CStr;

use rustix::fd::{BorrowedFd, OwnedFd};
use rustix::fs::{Mode, OFlags, SeekFrom, fchmod, fchown, seek};
use rustix::io::Errno;

use crate::frame::{self, Kind, LONGEST, Settings};
use crate::job::Job;
use crate::sys::{self, Owner};
use crate::text::text;
use crate::tree::{self, Transfer};

fn read(client: BorrowedFd<'_>, path: &CStr, settings: Settings, room: &mut [u8]) -> sys::Result {
    let file = sys::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
    settings.number("offset").filter(|&offset| offset > 0).map(|it| seek(&file, SeekFrom::Start(it))).transpose()?;
    let mut left = settings.number("count").unwrap_or(usize::MAX);
    while let count @ 1.. = sys::fill(&file, &mut room[..left.min(LONGEST)])? {
        frame::send(client, Kind::Stdout, &room[..count])?;
        left -= count;
    }
    Ok(())
}

fn open_for_writing(path: &CStr, settings: Settings, owner: Option<Owner>) -> sys::Result<OwnedFd> {
    let (is_new, how) = (!sys::exists(path), if settings.has("append") { OFlags::APPEND } else { OFlags::TRUNC });
    sys::make_folders(tree::split(path.to_bytes()).0, owner)?;
    let file = sys::open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK | OFlags::NOCTTY | how)?;
    owner.filter(|_| is_new).map(|(user, group)| fchown(&file, Some(user), Some(group))).transpose()?;
    settings.number("mode").map(|mode| fchmod(&file, Mode::from_raw_mode(mode))).transpose()?;
    Ok(file)
}

fn write(client: BorrowedFd<'_>, file: &OwnedFd, room: &mut [u8]) -> sys::Result {
    loop {
        match frame::receive(client, room)? {
            (Kind::Stdin, []) => return Ok(()),
            (Kind::Stdin, bytes) => sys::write_all(file, bytes)?,
            _ => return Err(Errno::PROTO.into()),
        }
    }
}

pub(super) fn serve(client: BorrowedFd<'_>, kind: Kind, job: Job) -> sys::Result {
    let (settings, room) = (job.settings, sys::bytes(tree::ROOM)?);
    let (path, owner) = (settings.get("path").ok_or(Errno::PROTO)?, job.account().map(|it| (it.user, it.group)));
    if !path.to_bytes().starts_with(b"/") {
        sys::make_folders(job.folder().to_bytes(), owner)?;
        rustix::process::chdir(job.folder())?;
    }
    let failure = match kind {
        Kind::Read => read(client, path, settings, room).err().map(|error| text!("cannot read {path:?}: {error}")),
        Kind::Write => {
            let written = open_for_writing(path, settings, owner).and_then(|file| write(client, &file, room));
            written.err().map(|error| text!("cannot write {path:?}: {error}"))
        }
        _ => {
            let (mut transfer, name) = (Transfer::new(client, room), settings.get("name").unwrap_or_default());
            let done = if kind == Kind::Get {
                transfer.send(path)
            } else {
                transfer.receive(path, name, tree::Receiver::Guest(owner))
            };
            done.err().map(|_| text!("{transfer}"))
        }
    };
    match failure {
        Some(why) => frame::send(client, Kind::Failed, why.to_bytes()),
        None => frame::send(client, Kind::Exit, &[0; 2]),
    }
}
