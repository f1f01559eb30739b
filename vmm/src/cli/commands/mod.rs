//! The commands for people, which the monitor alone does without.

mod arguments;
mod attach;
mod bench;
mod completions;
mod copying;
mod cp;
mod cpus;
mod demo;
mod detach;
mod doctor;
mod exec;
mod fan_out;
mod folder;
mod fork;
mod images;
mod index;
mod inspect;
mod job;
mod lab;
mod launch;
mod limit;
mod logs;
mod man;
mod migrate;
mod nodes;
mod pager;
mod placement;
mod pool;
mod publish;
mod receive;
mod registry;
mod resize;
mod restore;
mod roll_back;
mod run;
mod run_state;
mod seconds;
mod size;
mod snapshot;
mod snapshots;
mod status;
mod stress;
mod survey;
mod top;
mod way;

use anyhow::Result;
use bellows_images::Images;

pub(super) use arguments::Command;
pub(super) use placement::serve_on_emulated_host;

use super::{BAD_ARGUMENTS, BAD_CONFIG, FAILED, print, refuse_arguments};
use crate::Host;
use crate::api::openapi;

/// Returns the exit status.
pub(super) fn dispatch(command: Command, host: Host) -> Result<u8> {
    bellows_confine::process::log_for_people();
    match command {
        Command::Run(arguments) => run::run(*arguments, host),
        Command::Exec(flags) => Ok(exec::exec(flags)),
        Command::Cp(flags) => cp::cp(flags),
        Command::Logs(flags) => logs::logs(flags),
        Command::Images(flags) => images::images(flags),
        Command::Furnish { id, copies } => cp::furnish(&id, &copies),
        Command::Record { open_input, id, words } => detach::record(&id, open_input, &words),
        Command::Resize(flags) => resize::resize(&flags),
        Command::Hibernate { vm } => limit::hibernate(&vm),
        Command::Pool(flags) => pool::pool(flags),
        Command::Top(flags) => top::top(flags),
        Command::Status { vm, json } => status::status(&vm, json),
        Command::Snapshot(flags) => snapshot::snapshot(&flags),
        Command::Snapshots(flags) => snapshots::snapshots(&flags),
        Command::Restore(flags) => restore::restore(*flags, host),
        Command::Inspect(flags) => inspect::inspect(&flags),
        Command::Fork(flags) => fork::fork(flags),
        Command::Migrate(flags) => migrate::migrate(*flags),
        Command::Receive(flags) => receive::receive(*flags, host),
        Command::Credentials(flags) => way::credentials(flags),
        Command::Upgrade(flags) => migrate::upgrade(flags),
        Command::Pause { vm } => run_state::pause(&vm.find()?).map(|()| 0),
        Command::Resume { vm } => run_state::resume(&vm.find()?).map(|()| 0),
        Command::Stop { all: true, .. } => run_state::stop_all(),
        Command::Stop { vm, .. } => run_state::stop(&vm.find()?).map(|()| 0),
        Command::Attach { id } => attach::attach(id),
        Command::Stress(arguments) => stress::stress(&arguments, host),
        Command::Bench(arguments) => bench::bench(&arguments, host),
        Command::MetadataFootprint { index } => {
            print(bellows_lab::bench::metadata_footprint(index)?.bytes());
            Ok(0)
        }
        Command::Pager(arguments) => pager::pager(arguments),
        Command::Demo => demo::demo(host),
        Command::Doctor { json } => doctor::doctor(host, json),
        Command::Guest { disk: Some(path), json } => {
            Images::debian_disk(&path)?;
            json.then(|| print(serde_json::json!({ "disk": path.to_string_lossy() })));
            Ok(0)
        }
        Command::Guest { disk: None, .. } => {
            let Images { kernel, bzimage, initrd } = Images::prepare()?;
            let [kernel, bzimage, initrd] = [&kernel, &bzimage, &initrd].map(|path| path.to_string_lossy());
            print(format_args!("{:#}", serde_json::json!({ "kernel": kernel, "bzimage": bzimage, "initrd": initrd })));
            Ok(0)
        }
        Command::Emulate(arguments) => placement::emulate(arguments),
        Command::Completions { shell } => show(&completions::script(shell)),
        Command::Man => show(&man::page()?),
        Command::Openapi => show(&format!("{:#}", openapi())),
        Command::EmulatedRelay { port } => bellows_emulator::relay(&port),
    }
}

/// All that a command does whose output is a document.
fn show(document: &str) -> Result<u8> {
    print(document.trim_end());
    Ok(0)
}
