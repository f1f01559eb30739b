//! The flags and subcommands. Their comments are the help text.

use std::ffi::OsString;
use std::path::Path;

use bellows_confine::process;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use super::{BAD_ARGUMENTS, clone, firecracker};
use crate::Host;
use crate::api::FIRECRACKER_VERSION;

/// A KVM microVM monitor whose guest memory grows and shrinks live.
///
#[cfg_attr(feature = "commands", doc = " With a command it is a tool for people.")]
/// With flags alone it behaves as Firecracker does.
#[derive(Parser)]
#[command(name = "bellows", version)]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub(super) command: Option<Command>,
    #[command(flatten, next_help_heading = "Firecracker's flags")]
    pub(super) serve: firecracker::Flags,
    /// Where guests run
    #[arg(long, global = true, value_enum, default_value_t, help_heading = "Options")]
    pub(super) host: Host,
}

#[derive(Subcommand)]
pub(super) enum Command {
    #[cfg(feature = "commands")]
    #[command(flatten)]
    ForPeople(Box<super::commands::Command>),
    #[command(hide = true)]
    Clone(Box<clone::Flags>),
    #[command(hide = true)]
    Successor(Box<super::succession::successor::Flags>),
}

impl Arguments {
    /// Ends the process with help, or with one line about a mistake.
    pub(super) fn of_process() -> Self {
        let words: Vec<_> = std::env::args_os().collect();
        // Firecracker needs no flag at all, but a person who types the bare name wants help.
        let name = words.first().and_then(|path| Path::new(path).file_name());
        let stands_in = name.is_some_and(|name| name.to_string_lossy().starts_with("firecracker"));
        let words = if words.len() < 2 && !stands_in { vec!["bellows".into(), "-h".into()] } else { words };
        let runs = words.iter().any(|word| word == "run");
        Self::parse_words(words).unwrap_or_else(|error| {
            if stands_in && error.kind() == ErrorKind::DisplayVersion {
                // Clients take the second word for the version of the API.
                super::print(format_args!("Firecracker v{FIRECRACKER_VERSION}\n"));
            }
            if !error.use_stderr() {
                error.exit();
            }
            let text = error.to_string();
            let parts = text.split("\n\n").filter(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
            let parts: Vec<_> = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
            let culprit = error.get(ContextKind::InvalidArg);
            let stray_word = matches!(culprit, Some(ContextValue::String(word)) if !word.starts_with('-'));
            let is_command = runs && stray_word && error.kind() == ErrorKind::UnknownArgument;
            let fix = if is_command { "put `--` before the guest's command" } else { "see --help" };
            process::notice(format_args!("{}; {fix}", parts.join("; ").trim_start_matches("error: ")));
            process::exit(BAD_ARGUMENTS)
        })
    }

    /// The command line without what is hidden, which clap's generators would offer too.
    pub(super) fn offered() -> clap::Command {
        let all = Self::command();
        clap::Command::new("bellows")
            .version(env!("CARGO_PKG_VERSION"))
            .about(all.get_about().cloned().unwrap_or_default())
            .long_about(all.get_long_about().cloned().unwrap_or_default())
            .args(all.get_arguments().filter(|flag| !flag.is_hide_set()))
            .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()))
    }

    fn parse_words(words: Vec<OsString>) -> Result<Self, clap::Error> {
        let mut command = Self::command();
        let matches = command.try_get_matches_from_mut(words)?;
        let given = |id: &str| matches.value_source(id) == Some(clap::parser::ValueSource::CommandLine);
        let stray = command.get_arguments().find(|flag| !flag.is_global_set() && given(flag.get_id().as_str()));
        if let Some((flag, name)) = stray.and_then(clap::Arg::get_long).zip(matches.subcommand_name()) {
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, format!("--{flag} cannot come before `{name}`")));
        }
        Self::from_arg_matches(&matches)
    }
}
