//! `--detach`: the same command line again, under a process that keeps its output.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bellows_agent::frame::{Kind, LONGEST};
use bellows_client::Client;
use bellows_confine::process;
use parking_lot::Mutex;
use serde_json::json;

use super::logs::Log;
use super::{exec, print, registry};
use crate::agent::Settings;
use crate::cli::vm_process::NO_STATUS;

/// Has the guest's name, for the command that is run again.
const VARIABLE: &str = "BELLOWS_DETACHED_AS";
/// For the process of an earlier guest of the same name to end.
const TIMEOUT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(5);

/// How the command that detaches knows that the guest is up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Readiness {
    /// Its API answers.
    Vm,
    /// Its agent says that its command has started.
    Command,
    /// It waits for a migration, and has no guest yet.
    Listening,
}

/// The name that this process's guest is to have, if this is the command that is run again.
pub(super) fn name() -> Option<String> {
    std::env::var(VARIABLE).ok()
}

/// The lock on its log holds a name until the guest's socket does.
fn claim(id: Option<&str>) -> Result<(String, File)> {
    let deadline = Instant::now() + TIMEOUT;
    let Some(id) = id else {
        let claim = |name: String| Ok(Log::of(&name)?.claim()?.map(|lock| (name, lock)));
        return registry::free_names()?.find_map(|name| claim(name).transpose()).context("every name is taken")?;
    };
    loop {
        match registry::check_free(id).and_then(|()| Log::of(id)?.claim())? {
            Some(lock) => return Ok((id.into(), lock)),
            None if Instant::now() < deadline => std::thread::sleep(10 * POLL),
            None => bail!("an earlier {id} is still starting or ending, or its clones run: choose another name"),
        }
    }
}

/// Says whether the guest has come up. If not, it is about to end.
fn await_start(api: &Client, recorder: &mut Child, readiness: Readiness) -> Result<bool> {
    while !registry::is_live(&api.0) {
        if recorder.try_wait()?.is_some() {
            return Ok(false);
        }
        std::thread::sleep(POLL);
    }
    Ok(match (readiness == Readiness::Command).then(|| exec::ask(api, Kind::Start, &Settings::default())) {
        Some(Ok(session)) => session.finish(&[], || true, |_, _| ()).is_ok(),
        _ if readiness == Readiness::Listening => api.get::<serde_json::Value>("/migration").is_ok(),
        // A guest with a kernel of its own may have no way to tell. Unlike a read, this call waits for a VM that is being built.
        _ => api.put_and_wait("/memory/reclaim", &serde_json::Value::Null).is_ok(),
    })
}

/// Returns once the guest is up. Its input is empty, unless that `stays_open`.
pub(super) fn start(id: Option<&str>, readiness: Readiness, stays_open: bool, json: bool) -> Result<u8> {
    let (id, lock) = claim(id)?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("record")
        .args(stays_open.then_some("--open-input"))
        .args(["--", &id])
        .args(std::env::args_os().skip(1));
    command.stdin(lock).stdout(Stdio::null()).stderr(Stdio::null());
    let mut recorder = process::lead_session(&mut command).spawn().context("cannot detach")?;
    drop(command);
    let api = Client(registry::entry(&id)?);
    if !await_start(&api, &mut recorder, readiness)? && !recorder.wait()?.success() {
        return Ok(Log::of(&id)?.show(false)?.unwrap_or(NO_STATUS));
    }
    if json {
        print(json!({ "id": id, "api_sock": api.0.to_string_lossy() }))
    } else {
        print(id)
    }
    Ok(0)
}

/// The process that keeps the output. Its own input is the lock on the log.
pub(super) fn record(id: &str, open_input: bool, words: &[OsString]) -> Result<u8> {
    let log = Mutex::new(Log::of(id)?.writer()?);
    let mut command = Command::new(std::env::current_exe()?);
    process::tie(&mut command).args(words).env(VARIABLE, id).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut monitor = command.stdin(if open_input { Stdio::piped() } else { Stdio::null() }).spawn()?;
    let pid = rustix::process::Pid::from_child(&monitor);
    // The monitor ends in good order then, and this process with it.
    process::intercept_signals(move |number| {
        rustix::process::Signal::from_named_raw(number).is_some_and(|it| rustix::process::kill_process(pid, it).is_ok())
    });
    let keep = |kind, from: &mut dyn Read| {
        let mut buffer = vec![0; LONGEST];
        loop {
            match from.read(&mut buffer) {
                Ok(count @ 1..) => log.lock().append(kind, &buffer[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => return,
            }
        }
    };
    let (mut stdout, mut stderr) = monitor.stdout.take().zip(monitor.stderr.take()).expect("they were piped");
    std::thread::scope(|scope| {
        scope.spawn(|| keep(Kind::Stderr, &mut stderr));
        keep(Kind::Stdout, &mut stdout);
    });
    let status = monitor.wait()?;
    let status = status.code().or(status.signal().map(|signal| 128 + signal)).map_or(NO_STATUS, |status| status as u8);
    log.lock().append(Kind::Exit, &[status]);
    Ok(status)
}
