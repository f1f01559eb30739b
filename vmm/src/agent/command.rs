//! A command for the guest, and what has become of it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bellows_agent::protocol::MOST_VARIABLES;
use bellows_confine::process::terminal::WindowSize;
use schemars::JsonSchema;
use serde::Serialize;

use super::{MOST_KEPT, Session, Settings};

/// What it leaves open, a further command takes from the guest's own.
#[derive(Clone, Default)]
pub(crate) struct Command {
    pub(crate) words: Vec<OsString>,
    /// Each is `NAME=VALUE`. The last of a name counts.
    pub(crate) environment: Vec<OsString>,
    pub(crate) folder: Option<OsString>,
    pub(crate) user: Option<String>,
    /// Without one it gets pipes.
    pub(crate) terminal: Option<WindowSize>,
    pub(crate) timeout: Option<Duration>,
}

pub(crate) fn check_variable(name: &OsStr) -> Result<()> {
    ensure!(!name.is_empty() && !name.as_bytes().contains(&b'='), "{name:?} cannot name an environment variable");
    Ok(())
}

impl Command {
    pub(crate) fn settings(&self) -> Result<Settings> {
        ensure!(self.words.first().is_some_and(|name| !name.is_empty()), "the command is empty: name a program");
        ensure!(
            self.environment.len() < MOST_VARIABLES - 2,
            "a command can have {MOST_VARIABLES} environment variables at most"
        );
        let is_absolute = self.folder.as_ref().is_none_or(|folder| folder.as_bytes().starts_with(b"/"));
        ensure!(is_absolute, "the working folder is a path in the guest, and must start with /");
        let mut settings = Settings::default();
        let kind = std::env::var("TERM").ok().filter(|_| self.terminal.is_some());
        settings
            .add("env", format!("TERM={}", kind.as_deref().unwrap_or(self.terminal.map_or("dumb", |_| "linux"))))?;
        let texts = [("word", &self.words[..]), ("env", &self.environment), ("folder", self.folder.as_slice())];
        for (name, value) in texts.into_iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value)))
        {
            settings.add(name, value)?;
        }
        let others = [
            ("user", self.user.clone()),
            ("rows", self.terminal.map(|size| size.rows.to_string())),
            ("columns", self.terminal.map(|size| size.columns.to_string())),
            ("timeout_ms", self.timeout.map(|time| time.as_millis().to_string())),
        ];
        for (name, value) in others.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            settings.add(name, value)?;
        }
        Ok(settings)
    }
}

/// What a command has done.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Outcome {
    /// As a shell gives it: 128 and the number of a signal that has ended it, and 124 after its timeout.
    pub(crate) status: u8,
    timed_out: bool,
    /// The first 16 MiB.
    stdout: String,
    /// The same.
    stderr: String,
    /// The exact bytes, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    /// The same.
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_base64: Option<String>,
    /// Whether there was more of either.
    truncated: bool,
}

impl Session {
    /// [`Self::finish`], for a command whose output is kept.
    pub(crate) fn collect(self, input: &[u8], is_awaited: impl Fn() -> bool) -> Result<Outcome> {
        let (mut outputs, mut truncated) = ([Vec::new(), Vec::new()], false);
        let end = self.finish(input, is_awaited, |stream, bytes| {
            let fits = bytes.len().min(MOST_KEPT - outputs[stream].len());
            outputs[stream].extend(&bytes[..fits]);
            truncated |= fits < bytes.len();
        })?;
        let [stdout_base64, stderr_base64] =
            outputs.each_ref().map(|it| str::from_utf8(it).err().map(|_| BASE64_STANDARD.encode(it)));
        let [stdout, stderr] = outputs.map(|bytes| String::from_utf8_lossy(&bytes).into());
        Ok(Outcome {
            status: end.status,
            timed_out: end.has_timed_out,
            stdout,
            stderr,
            stdout_base64,
            stderr_base64,
            truncated,
        })
    }
}
