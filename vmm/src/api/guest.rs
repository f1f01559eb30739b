//! The calls that the guest's agent serves: commands and files.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bellows_agent::frame::{Kind, LONGEST};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Monitor;
use super::content::Json;
use super::route::Call;
use crate::agent::{Command, MOST_KEPT, Outcome, Session, Settings, check_variable};

/// How the paths of these calls start. The first can also hand its connection to the agent.
pub(super) const PATHS: [&str; 3] = ["/agent", "/exec", "/files"];
/// Of their bodies, unless the API's own limit is higher. It leaves room for 16 MiB in Base64.
pub(super) const LONGEST_BODY: usize = 24 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Exec {
    /// A program and its arguments.
    command: Vec<String>,
    /// Added to the environment of the guest's own command.
    env: Option<BTreeMap<String, String>>,
    /// By default that command's.
    workdir: Option<String>,
    /// `USER` or `USER:GROUP`, by name or number. By default that command's.
    user: Option<String>,
    /// Kills the command's process group after so long.
    timeout_ms: Option<u32>,
    /// All of its input.
    stdin: Option<String>,
    /// The same, for any bytes.
    stdin_base64: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadFile {
    /// In the guest.
    path: String,
    /// Where to start.
    offset: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct FileContent {
    /// Up to 16 MiB.
    data_base64: String,
    /// Whether the file goes on after that.
    more: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WriteFile {
    /// In the guest. Missing folders are made.
    path: String,
    /// The content.
    data: Option<String>,
    /// The same, for any bytes.
    data_base64: Option<String>,
    /// Adds to the file, and does not replace its content.
    append: Option<bool>,
    /// Makes it a program that anybody may run.
    executable: Option<bool>,
}

/// Of the field `name`, or of its twin in Base64.
fn bytes(name: &str, text: Option<String>, encoded: Option<String>) -> Result<Vec<u8>> {
    ensure!(text.is_none() || encoded.is_none(), "the body has both {name} and {name}_base64: leave one out");
    // The tool of that name breaks its lines.
    let decode = |it: String| {
        BASE64_STANDARD.decode(it.replace(['\r', '\n'], "")).with_context(|| format!("{name}_base64 is no Base64"))
    };
    encoded.map_or_else(|| Ok(text.unwrap_or_default().into()), decode)
}

impl<'a, T> Call<'a, T> {
    /// Also returns whether anybody still waits for the answer, and can get one.
    fn ask(&self, kind: Kind, settings: &Settings) -> Result<(Session, impl Fn() -> bool + use<'a, T>)> {
        let (vm, (ours, theirs)) = (self.monitor.vm()?, UnixStream::pair()?);
        vm.await_agent()?;
        vm.call_agent(theirs);
        let caller = self.caller;
        Ok((Session::begin(ours, kind, settings), move || !caller.has_gone() && !vm.has_ended()))
    }
}

pub(super) fn await_agent(monitor: &Monitor) -> Result<()> {
    Ok(monitor.vm()?.await_agent()?)
}

pub(super) fn exec(call: Call<Exec>) -> Result<Json<Outcome>> {
    let Exec { command, env, workdir, user, timeout_ms, stdin, stdin_base64 } = call.body()?;
    let variable =
        |(name, value): (String, String)| check_variable(name.as_ref()).map(|()| format!("{name}={value}").into());
    let command = Command {
        words: command.into_iter().map(Into::into).collect(),
        environment: env.into_iter().flatten().map(variable).collect::<Result<_>>()?,
        folder: workdir.map(Into::into),
        user,
        terminal: None,
        timeout: timeout_ms.map(|ms| Duration::from_millis(ms.into())),
    };
    let input = bytes("stdin", stdin, stdin_base64)?;
    let (session, is_awaited) = call.ask(Kind::Exec, &command.settings()?)?;
    session.collect(&input, is_awaited).map(Json)
}

pub(super) fn read_file(call: Call<ReadFile>) -> Result<Json<FileContent>> {
    let (ReadFile { path, offset }, mut settings, mut data) = (call.body()?, Settings::default(), Vec::new());
    let most = MOST_KEPT + 1;
    settings.add("path", path)?.add("offset", offset.unwrap_or(0).to_string())?.add("count", most.to_string())?;
    let (session, is_awaited) = call.ask(Kind::Read, &settings)?;
    session.finish(&[], is_awaited, |_, bytes| data.extend(&bytes[..bytes.len().min(most - data.len())]))?;
    Ok(Json(FileContent {
        more: data.len() == most,
        data_base64: BASE64_STANDARD.encode(&data[..data.len().min(MOST_KEPT)]),
    }))
}

pub(super) fn write_file(call: Call<WriteFile>) -> Result<()> {
    let (WriteFile { path, data, data_base64, append, executable }, mut settings) = (call.body()?, Settings::default());
    let data = bytes("data", data, data_base64)?;
    settings.add("path", path)?.add_if(append == Some(true), "append")?;
    if executable == Some(true) {
        settings.add("mode", 0o755.to_string())?;
    }
    let (mut session, is_awaited) = call.ask(Kind::Write, &settings)?;
    data.chunks(LONGEST).chain([&[][..]]).for_each(|part| session.send(Kind::Stdin, part, &is_awaited));
    session.finish(&[], is_awaited, |_, _| ()).map(drop)
}
