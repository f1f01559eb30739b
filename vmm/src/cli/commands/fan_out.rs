//! Runs one command in each clone of a fork.

use anyhow::Result;
use bellows_agent::frame::{Kind, LONGEST};
use bellows_client::Client;
use bellows_confine::process::{self, one_line};
use serde_json::{Value, json};

use super::exec::{ask, pass_on};
use crate::agent::{Command, Session};
use crate::cli::vm_process::NO_STATUS;

/// Tells a clone its place among them, from 0 on.
const INDEX: &str = "BELLOWS_CLONE_INDEX";

fn begin(api: &Client, index: usize, command: &Command) -> Result<Session> {
    let mut command = command.clone();
    command.environment.push(format!("{INDEX}={index}").into());
    ask(api, Kind::Exec, &command.settings()?)
}

/// Shows each line after the clone's name. One that is too long to keep is broken.
fn show(id: &str, session: Session) -> Result<u8> {
    let mut lines = [Vec::new(), Vec::new()];
    let end_line = |stream, line: &mut Vec<u8>| {
        pass_on(stream, &[id.as_bytes(), b": ", line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat());
        line.clear();
    };
    let end = session.finish(
        &[],
        || true,
        |stream, bytes| {
            for part in bytes.split_inclusive(|&byte| byte == b'\n') {
                lines[stream].extend(part);
                (part.ends_with(b"\n") || lines[stream].len() >= LONGEST).then(|| end_line(stream, &mut lines[stream]));
            }
        },
    );
    lines.iter_mut().enumerate().filter(|(_, line)| !line.is_empty()).for_each(|(stream, line)| end_line(stream, line));
    Ok(end?.status)
}

/// Returns each clone's status, and with `keeps_output` its outcome as the API gives one. Otherwise the output is shown.
pub(super) fn run(clones: &[(&str, Client)], command: &Command, keeps_output: bool) -> Vec<(u8, Value)> {
    let run_in = |index, (id, api): &(&str, Client)| {
        let ended = begin(api, index, command).and_then(|session| match keeps_output {
            true => session.collect(&[], || true).map(|outcome| (outcome.status, json!(outcome))),
            false => show(id, session).map(|status| (status, Value::Null)),
        });
        ended.unwrap_or_else(|error| {
            process::notice(format_args!("{id}: {}", one_line(&*error)));
            (NO_STATUS, json!({ "status": NO_STATUS, "error": one_line(&*error) }))
        })
    };
    std::thread::scope(|scope| {
        let threads =
            Vec::from_iter(clones.iter().enumerate().map(|(index, clone)| scope.spawn(move || run_in(index, clone))));
        threads.into_iter().map(|thread| thread.join().expect("a panic ends the process")).collect()
    })
}
