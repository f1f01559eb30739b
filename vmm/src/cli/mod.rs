//! The command line.

mod arguments;
mod bench;
mod clone;
mod completions;
mod console;
mod console_socket;
mod copying;
mod demo;
mod doctor;
mod firecracker;
mod folder;
mod fork;
mod index;
mod inspect;
mod limit;
mod lodging;
mod man;
mod pager;
mod placement;
mod registry;
mod resize;
mod restore;
mod run;
mod run_state;
mod seconds;
mod serve;
mod size;
mod snapshot;
mod status;
mod stress;
mod survey;
mod top;

use std::io::Write;

use anyhow::Result;

use crate::api::OPENAPI;
use crate::config::ConfigError;
use crate::error::one_line;
use crate::guest::Images;
use crate::process::{self, output_failed};
use crate::{Error, api, emulate};
use arguments::{Arguments, Command};

// Firecracker's exit codes.
const FAILED: u8 = 1;
const BAD_CONFIG: u8 = 152;
const BAD_ARGUMENTS: u8 = 153;

/// Does what the process's arguments say, and ends the process.
pub fn main() -> ! {
    let arguments = Arguments::of_process();
    let status = process::init().map_err(Into::into).and_then(|()| dispatch(arguments)).unwrap_or_else(|error| {
        process::terminal::restore();
        process::notice(one_line(&*error));
        process::log_last_words(one_line(&*error));
        let is_config = error.is::<ConfigError>() || matches!(error.downcast_ref(), Some(Error::Config(_)));
        if is_config { BAD_CONFIG } else { FAILED }
    });
    api::await_answers();
    process::exit(status)
}

/// Returns the exit status.
fn dispatch(Arguments { command, serve, host }: Arguments) -> Result<u8> {
    let Some(command) = command else { return serve::serve(serve, host) };
    if !matches!(command, Command::Clone(_)) {
        process::log_for_people();
    }
    match command {
        Command::Run(arguments) => run::run(*arguments, host),
        Command::Resize(flags) => resize::resize(&flags),
        Command::Hibernate { vm } => limit::hibernate(&vm),
        Command::Top(flags) => top::top(flags),
        Command::Status { vm, json } => status::status(&vm, json),
        Command::Snapshot(flags) => snapshot::snapshot(&flags),
        Command::Restore(flags) => restore::restore(flags, host),
        Command::Inspect(flags) => inspect::inspect(&flags),
        Command::Fork(flags) => fork::fork(flags),
        Command::Pause { vm } => run_state::pause(&vm.find()?).map(|()| 0),
        Command::Resume { vm } => run_state::resume(&vm.find()?).map(|()| 0),
        Command::Stop { vm } => run_state::stop(&vm.find()?).map(|()| 0),
        Command::Attach { id } => console_socket::attach(id),
        Command::Clone(flags) => clone::serve(flags, host),
        Command::Stress(arguments) => stress::stress(&arguments, host),
        Command::Bench(arguments) => bench::bench(&arguments, host),
        Command::MetadataFootprint { index } => {
            print(bellows_workloads::bench::metadata_footprint(index)?.bytes());
            Ok(0)
        }
        Command::Pager(arguments) => pager::pager(arguments),
        Command::Demo => demo::demo(host),
        Command::Doctor => doctor::doctor(host),
        Command::Guest { disk: Some(path) } => Images::debian_disk(&path).map(|()| 0),
        Command::Guest { disk: None } => {
            let Images { kernel, bzimage, initrd } = Images::prepare()?;
            let [kernel, bzimage, initrd] = [&kernel, &bzimage, &initrd].map(|path| path.to_string_lossy());
            print(format_args!("{:#}", serde_json::json!({ "kernel": kernel, "bzimage": bzimage, "initrd": initrd })));
            Ok(0)
        }
        Command::Emulate(arguments) => placement::emulate(arguments),
        Command::Completions { shell } => show(&completions::script(shell)),
        Command::Man => show(&man::page()?),
        Command::Openapi => show(OPENAPI),
        Command::EmulatedRelay { port } => emulate::relay(&port),
    }
}

/// Ends the process as clap does, for flags that are wrong only together.
fn refuse_arguments(flaw: impl std::fmt::Display) -> ! {
    process::notice(flaw);
    process::exit(BAD_ARGUMENTS)
}

/// All that a command does whose output is a document.
fn show(document: &str) -> Result<u8> {
    print(document.trim_end());
    Ok(0)
}

/// One line of output.
fn print(line: impl std::fmt::Display) {
    writeln!(std::io::stdout(), "{line}").unwrap_or_else(output_failed);
}
