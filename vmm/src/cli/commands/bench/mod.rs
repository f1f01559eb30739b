//! `bellows bench`: runs each row where it belongs, and reports.

mod flags;
mod guests;
mod report;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use bellows_confine::{process, relay};
use bellows_lab::bench::{Benchmark, Better, Document, Machine, Method, Row, Sample, Settings};

use super::{placement, refuse_arguments};
use crate::Host;
use crate::config::Index;
use flags::Guest;
use guests::Guests;
use report::Report;

pub(super) use flags::{Flags, catalogue};

pub(super) fn bench(flags: &Flags, host: Host) -> Result<u8> {
    let (selection, settings) = (flags.selection(), flags.settings());
    let moving = placement::reason_to_move_unprivileged(host);
    let by_default = |guest| guest == Guest::Native || (moving.is_none() && !relay::is_inside());
    let plays = |guest| if flags.guest.is_empty() { by_default(guest) } else { flags.guest.contains(&guest) };
    let sweeps = || {
        selection
            .iter()
            .filter_map(|entry| if let Method::Sweep(sweep) = entry.method { Some((entry.name, sweep)) } else { None })
    };
    if let Some((name, _)) = sweeps().find(|(_, sweep)| !sweep.fits_a_guest() && !plays(Guest::Native)) {
        let flaw = format!("the built-in guest cannot run {name}: use --guest native");
        if flags.rows.contains(&name) { refuse_arguments(flaw) } else { process::notice(flaw) }
    }
    let has_rivals = selection.iter().any(|entry| matches!(entry.method, Method::Rivals(_)));
    if sweeps().next().is_none() && !relay::is_inside() {
        if !flags.guest.is_empty() {
            process::notice("--guest applies only to sweeps, and none is among these rows");
        }
        if !flags.vcpus.is_empty() && !has_rivals {
            process::notice("--vcpus applies only to sweeps and designs, and none is among these rows");
        }
    }
    let peer = flags.peer.as_deref().map(find_program).transpose()?;
    flags.html.as_deref().map(report::check_writable).transpose()?;

    let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    let document = Document {
        version: env!("CARGO_PKG_VERSION").into(),
        optimized: !cfg!(debug_assertions),
        command: ["bellows".into()].into_iter().chain(words).collect::<Vec<_>>().join(" "),
        settings: settings.clone(),
        host: Machine::describe(),
        rows: Vec::new(),
        errors: Vec::new(),
    };
    if !document.optimized {
        process::notice("this is a debug build, so its times mean little: build with --release");
    }
    let report = Report::begin(document, flags.json, flags.html.clone());
    for &Benchmark { name, method, .. } in selection.iter().copied() {
        let on_each_index = |run: &dyn Fn(Index) -> Result<Vec<Row>>| {
            settings.indexes().iter().for_each(|&index| report.measure_on(index, name, || run(index)));
        };
        match method {
            Method::Fixed(run) => on_each_index(&|index| run(&settings, name, index)),
            Method::Metadata => on_each_index(&|index| metadata(&settings, name, index)),
            Method::Rivals(run) => report.measure(name, || run(&settings, name)),
            Method::Sweep(sweep) if plays(Guest::Native) => {
                for &vcpus in &settings.vcpus {
                    report.measure(&format!("{name} on {vcpus} vCPUs"), || sweep.on_threads(&settings, name, vcpus));
                }
            }
            _ => {}
        }
    }
    let in_guest = |entry: &&Benchmark| match entry.method {
        Method::Sweep(sweep) => plays(Guest::Builtin) && sweep.fits_a_guest(),
        _ => flags::boots_linux(entry),
    };
    let guests = Guests { entries: selection.into_iter().filter(in_guest).collect(), settings: &settings, peer };
    match moving {
        _ if guests.entries.is_empty() => {}
        Some(reason) => guests.run_on_the_emulated_host(reason, &report),
        None => guests.run_here(host, &report),
    }
    report.finish()
}

/// A path, or a name on the search path.
fn find_program(name: &Path) -> Result<PathBuf> {
    let runs = |path: &PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    let search = std::env::var_os("PATH").filter(|_| name.components().count() == 1).unwrap_or_default();
    let mut places = [name.into()].into_iter().chain(std::env::split_paths(&search).map(|folder| folder.join(name)));
    Ok(std::path::absolute(
        places.find(runs).with_context(|| format!("the peer {name:?} is no program that you may run"))?,
    )?)
}

fn metadata(settings: &Settings, name: &str, index: Index) -> Result<Vec<Row>> {
    let sample = |_| {
        let done = Command::new(std::env::current_exe()?)
            .args(["metadata-footprint", index.name()])
            .stdin(Stdio::null())
            .output()?;
        ensure!(
            done.status.success(),
            "{}",
            String::from_utf8_lossy(&done.stderr).trim().trim_start_matches("bellows: ")
        );
        Ok(Sample::from(String::from_utf8(done.stdout)?.trim().parse::<f64>()? / f64::from(1 << 20)))
    };
    let samples = (0..settings.repeat).map(sample).collect::<Result<Vec<_>>>()?;
    Ok(vec![Row::new(name, settings.host_kind, 256, ("MiB", Better::Lower), &samples).with_threads(1).at_most(8.0)])
}
