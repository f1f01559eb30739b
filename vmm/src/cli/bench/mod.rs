//! `bellows bench`: runs each row where it belongs, and reports.

mod flags;
mod guests;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use bellows_arch::Topology;
use bellows_workloads::bench::{
    Benchmark, Better, Document, Machine, Method, Row, Sample, Settings, TABLE_HEAD, html, table_notes,
};
use flags::Guest;
pub(super) use flags::{Flags, catalogue};
use guests::Guests;

use super::{FAILED, placement, print, refuse_arguments};
use crate::error::one_line;
use crate::process::{self, Progress};
use crate::{Host, emulate};

/// The document as it grows. A row that fails keeps no other from running.
struct Report {
    document: Document,
    as_table: bool,
}

impl Report {
    fn add(&mut self, what: &str, rows: Result<Vec<Row>>) {
        match rows {
            Ok(rows) => {
                rows.iter().filter(|_| self.as_table).for_each(print);
                self.document.rows.extend(rows);
            }
            Err(error) => {
                let error = format!("{what}: {}", one_line(&*error));
                process::notice(&error);
                self.document.errors.push(error);
            }
        }
    }

    fn measure(&mut self, what: &str, work: impl FnOnce() -> Result<Vec<Row>>) {
        let progress = Progress::endless(what);
        let rows = work();
        drop(progress);
        self.add(what, rows);
    }
}

pub(super) fn bench(flags: &Flags, host: Host) -> Result<u8> {
    let (selection, settings) = (flags.selection(), flags.settings());
    let moving = placement::reason_to_move_unprivileged(host);
    let by_default = |guest| guest == Guest::Native || (moving.is_none() && !emulate::is_inside());
    let plays = |guest| if flags.guest.is_empty() { by_default(guest) } else { flags.guest.contains(&guest) };
    if flags.guest.contains(&Guest::Builtin) && settings.vcpus.iter().any(|&count| count > Topology::MAX_VCPUS as usize)
    {
        refuse_arguments(format_args!("the built-in guest has at most {} vCPUs: lower --vcpus", Topology::MAX_VCPUS));
    }
    if let (false, [Benchmark { name, method: Method::Sweep(sweep), .. }]) = (plays(Guest::Native), &selection[..])
        && !sweep.fits_a_guest()
    {
        refuse_arguments(format_args!("the built-in guest cannot run {name}: use --guest native"));
    }
    let peer = flags.peer.as_deref().map(find_program).transpose()?;
    flags.html.as_deref().map(check_writable).transpose()?;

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
    let mut report = Report { document, as_table: !flags.json };
    if report.as_table {
        print(format_args!("{}\n\n{TABLE_HEAD}", report.document.host));
    }
    for &Benchmark { name, method, .. } in selection.iter().copied() {
        match method {
            Method::Fixed(run) => report.measure(name, || run(&settings, name)),
            Method::Metadata => report.measure(name, || metadata(&settings, name)),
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
        Some(reason) => guests.run_on_the_emulated_host(reason, &mut report),
        None => guests.run_here(host, &mut report),
    }
    conclude(flags, &report.document)
}

fn conclude(flags: &Flags, document: &Document) -> Result<u8> {
    if flags.json {
        print(serde_json::to_string_pretty(document)?);
    } else if !document.rows.is_empty() {
        print(format_args!("\n{}", table_notes(&document.rows).join("\n")));
    }
    if let Some(path) = flags.html.as_ref().filter(|_| !document.rows.is_empty()) {
        std::fs::write(path, html(document)?).with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(if document.errors.is_empty() { 0 } else { FAILED })
}

/// Finds a mistake before the run and not after it, and leaves an earlier report as it is.
fn check_writable(path: &Path) -> Result<()> {
    let tried = match File::create_new(path) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
            File::options().append(true).open(path).map(drop)
        }
        created => created.and_then(|_| std::fs::remove_file(path)),
    };
    tried.with_context(|| format!("cannot write {path:?}"))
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

fn metadata(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    let sample = |_| {
        let done = Command::new(std::env::current_exe()?).arg("metadata-footprint").stdin(Stdio::null()).output()?;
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
