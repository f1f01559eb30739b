//! `bellows cp`, and the copies that `run --copy` makes before its command starts.

use std::ffi::{CString, OsStr, OsString};
use std::io::{PipeReader, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellows_agent::frame::Kind;
use bellows_agent::tree::{self, Cause, Tally, Transfer};
use bellows_client::Client;
use bellows_confine::process;
use bellows_confine::roles::{self, Role};
use serde_json::json;

use super::arguments::Selector;
use super::exec::ask;
use super::{print, registry};
use crate::agent::{Settings, quoted};
use crate::cli::vm_process::NO_STATUS;
use crate::config::check_name;

#[derive(clap::Args)]
#[group(id = "cp")]
pub(in crate::cli) struct Flags {
    /// A file or a folder. One in a guest is NAME:PATH, or :PATH if only one runs. FOLDER/. means its contents
    from: OsString,
    /// If it is a folder, the copy goes in there
    to: OsString,
    /// The API socket of the guest of :PATH
    #[arg(long, value_name = "PATH")]
    api_sock: Option<PathBuf>,
    /// Print a JSON object with what has been copied
    #[arg(long)]
    json: bool,
}

fn cut_at(word: &OsStr, colon: Option<usize>) -> Option<(&OsStr, &OsStr)> {
    let bytes = word.as_bytes();
    colon.map(|colon| (OsStr::from_bytes(&bytes[..colon]), OsStr::from_bytes(&bytes[colon + 1..])))
}

/// The guest's name, if one is given, and the path in it. `None` for a path of the host's.
fn in_a_guest(word: &OsStr) -> Option<(Option<String>, &OsStr)> {
    let (name, path) = cut_at(word, word.as_bytes().iter().position(|&byte| byte == b':'))?;
    let name = if name.is_empty() { None } else { Some(check_name(name.to_str()?).ok()?) };
    Some((name, if path.is_empty() { ".".as_ref() } else { path }))
}

fn last_name(path: &OsStr) -> &OsStr {
    OsStr::from_bytes(tree::split(path.as_bytes()).1)
}

fn check_source(path: &Path) -> Result<()> {
    let about = path.metadata().with_context(|| format!("cannot copy {path:?}"))?;
    ensure!(about.is_file() || about.is_dir(), "cannot copy {path:?}: it is neither a file nor a folder");
    Ok(())
}

/// `settings` say where it goes.
fn put(api: &Client, from: &OsStr, settings: &Settings) -> Result<Tally> {
    let (session, mut room) = (ask(api, Kind::Put, settings)?, vec![0; tree::ROOM]);
    let mut transfer = Transfer::new(session.socket.as_fd(), &mut room);
    // A guest that has hung up has said why.
    if transfer.send(&CString::new(from.as_bytes())?).is_err_and(|cause| cause != Cause::Lost) {
        bail!("{transfer}");
    }
    let tally = transfer.tally;
    session.finish(&[], || true, |_, _| ()).map(|_| tally)
}

fn get(api: &Client, from: &OsStr, to: &Path) -> Result<Tally> {
    ensure!(to != Path::new("-"), "cp writes only files: use `bellows exec cat PATH`, or write ./-");
    let (session, mut room) = (ask(api, Kind::Get, Settings::default().add("path", from)?)?, vec![0; tree::ROOM]);
    // The transfer then removes the file that it is at.
    let socket = session.socket.try_clone()?;
    process::intercept_signals(move |signal| signal != libc::SIGWINCH && socket.shutdown(Shutdown::Both).is_ok());
    let mask = rustix::process::umask(rustix::fs::Mode::empty());
    rustix::process::umask(mask);
    let (to, name) = (CString::new(to.as_os_str().as_bytes())?, CString::new(last_name(from).as_bytes())?);
    let mut transfer = Transfer::new(session.socket.as_fd(), &mut room);
    match transfer.receive(&to, &name, tree::Receiver::Host(mask.as_raw_mode() | 0o7000)) {
        Ok(()) => Ok(transfer.tally),
        Err(Cause::Told(_)) => Err(quoted(&transfer.to_string())),
        Err(_) => Err(anyhow!("{transfer}")),
    }
}

fn mention_skipped(tally: Tally) {
    if tally.skipped > 0 {
        process::notice(format_args!("left out {} of devices, sockets and FIFOs", tally.skipped));
    }
}

pub(super) fn cp(Flags { from, to, api_sock, json }: Flags) -> Result<u8> {
    ensure!(!from.is_empty() && !to.is_empty(), "a path is empty");
    let find = |id| Selector { id, api_sock }.find();
    let tally = match (in_a_guest(&from), in_a_guest(&to)) {
        (Some((id, from)), None) => get(&find(id)?, from, to.as_ref())?,
        (None, Some((id, to))) => {
            check_source(from.as_ref())?;
            put(&find(id)?, &from, Settings::default().add("path", to)?.add("name", last_name(&from))?)?
        }
        (None, None) => bail!("neither path is in a guest: write one as NAME:PATH"),
        _ => bail!(
            "both paths are in guests: copy through the host, and write a path of the host's with a colon as ./PATH"
        ),
    };
    mention_skipped(tally);
    json.then(|| print(json!({ "files": tally.files, "bytes": tally.bytes, "skipped": tally.skipped })));
    Ok(0)
}

/// The two paths of a `--copy`. The guest's is absolute, so the host's may have a colon.
pub(super) fn split_copy(word: &OsStr) -> Result<(&OsStr, &OsStr)> {
    let paths = cut_at(word, word.as_bytes().windows(2).rposition(|pair| pair == b":/"));
    let (from, to) =
        paths.with_context(|| format!("--copy {word:?} names no place in the guest: write HOST:/GUEST"))?;
    check_source(from.as_ref()).map(|()| (from, to))
}

/// Has another process make the `copies`, since a monitor gives up its right to read them.
pub(super) fn start_furnishing(id: &str, copies: &[OsString]) -> Result<PipeReader> {
    let (mut command, (news, told)) = (std::process::Command::new("/proc/self/exe"), std::io::pipe()?);
    command.args(["furnish", "--", id]).args(copies).stdin(Stdio::null()).stdout(told);
    process::detach(&mut command).status().map(|_| news).context("cannot start to copy")
}

/// Ends this process if that one ends before the guest's agent could notice, which it tells by `news`.
pub(super) fn watch_furnisher(mut news: PipeReader) -> std::io::Result<()> {
    let watch = move || {
        if news.read_exact(&mut [0]).is_err() {
            process::notice("the process that copies into the guest has ended, so the command does not run");
            process::exit(NO_STATUS);
        }
    };
    roles::spawn(Role::Plain, "furnisher", watch).map(drop)
}

/// That process. If it fails or is killed, the guest ends without running its command.
pub(super) fn furnish(id: &str, copies: &[OsString]) -> Result<u8> {
    let (api, mut early) = (Client(registry::entry(id)?), Settings::default());
    let mut gate = match ask(&api, Kind::Start, early.add_if(true, "early")?) {
        // The monitor has said why it has gone.
        Err(_) if api.check_awake().is_err() => return Ok(0),
        gate => gate.context("cannot copy into the guest").inspect_err(|_| _ = super::run_state::stop(&api))?,
    };
    gate.next(|| true)?;
    print("");
    for copy in copies {
        let (from, to) = split_copy(copy)?;
        let name = if Path::new(from).is_dir() { "".as_ref() } else { last_name(from) };
        let made = put(&api, from, early.clone().add("path", to)?.add("name", name)?);
        // The monitor ends as soon as the gate closes, and the reason must be out by then.
        let Ok(tally) = made.inspect_err(|error| process::notice(process::one_line(&**error))) else {
            return Ok(super::FAILED);
        };
        mention_skipped(tally);
    }
    gate.send(Kind::Stdin, &[], || true);
    Ok(0)
}
