//! Guests on a shared root, through the command line. No peer has one.

use std::fs::{self, File};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bellows_confine::process;
use guest_mm::ByteSize;
use serde_json::Value;
use tempfile::TempDir;

use super::Scenarios;
use super::io::{PORT, call_vsock};
use crate::Kind;
use crate::bench::{Better, Contender, Row, Sample, contest};

/// The file in the root, which is read and copied.
const DATA: ByteSize = ByteSize::from_mib(100);
const READERS: usize = 10;

/// A runtime folder and a cache. Its guests end with it.
struct Desk<'a> {
    scenarios: &'a Scenarios<'a>,
    folder: TempDir,
}

impl Desk<'_> {
    fn at(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn command(&self, line: &str) -> Command {
        let (Scenarios { ours, boot_source, index, .. }, mut words) = (self.scenarios, line.split(' '));
        let mut command = Command::new(&ours.0);
        process::tie(&mut command).current_dir(&self.folder).stdin(Stdio::null()).args(&ours.1).args(words.next());
        command.env("BELLOWS_RUNTIME_DIR", self.folder.path()).env("BELLOWS_CACHE_DIR", self.at("cache"));
        if line.starts_with("run ") {
            for (flag, key) in [("--kernel", "kernel_image_path"), ("--initrd", "initrd_path")] {
                command.arg(flag).args(boot_source[key].as_str());
            }
            command.arg(format!("--index={index}"));
        }
        command.args(words);
        command
    }

    /// Its output.
    fn bellows(&self, line: &str) -> Result<String> {
        let done = self.command(line).output()?;
        ensure!(done.status.success(), "`{line}` failed: {}", String::from_utf8_lossy(&done.stderr).trim());
        Ok(String::from_utf8(done.stdout)?)
    }

    fn seconds(&self, line: &str) -> Result<f64> {
        let start = Instant::now();
        self.bellows(line).map(|_| start.elapsed().as_secs_f64())
    }

    /// The default guest's programs, and the data.
    fn make_root(&self) -> Result<()> {
        fs::create_dir(self.at("root"))?;
        self.bellows("run --detach -- sleep 9999")?;
        self.bellows(&format!("exec pattern fill /tmp/data {}", DATA.mib()))?;
        ["cp :/bin root", "cp :/tmp/data root", "stop --all", "run --root root -- true"]
            .into_iter()
            .try_for_each(|line| self.bellows(line).map(drop))
    }

    /// MiB that these guests' monitors hold. A page that several map counts once.
    fn held(&self) -> Result<f64> {
        let held_by = |status: &str| {
            let id = serde_json::from_str::<Value>(status)?["id"].as_str().context("a guest has no id")?.to_owned();
            let socket = UnixStream::connect(self.at(&format!("{id}.sock")))?;
            let process = rustix::net::sockopt::socket_peercred(socket)?.pid.as_raw_pid();
            let [maps, status] =
                ["smaps_rollup", "status"].map(|it| fs::read_to_string(format!("/proc/{process}/{it}")));
            let kib = |text: &str, name: &str| {
                let number = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
                number.and_then(|it| it.parse::<f64>().ok()).with_context(|| format!("a process has no {name}"))
            };
            Ok((kib(&maps?, "Pss:")? + kib(&status?, "VmPTE:")?) / 1024.0)
        };
        self.bellows("status --json")?.lines().map(held_by).sum()
    }

    /// What the host holds more once each guest has read the data.
    fn cost_of_reading(&self) -> Result<Sample> {
        let ids = (0..READERS).map(|_| self.bellows("run --memory 256M --detach --root root -- sleep 9999"));
        let ids = ids.collect::<Result<Vec<_>>>()?;
        let read = |path: &str| {
            ids.iter().try_for_each(|id| {
                self.bellows(&format!("exec --id {} dd if={path} of=/dev/null bs=64k", id.trim())).map(drop)
            })
        };
        let before = read("/dev/null").and_then(|()| self.held())?;
        let after = read("/data").and_then(|()| self.held())?;
        self.bellows("stop --all").map(|_| (after - before).into())
    }

    /// The seconds in which `wire` moves the data between the same two files as `cp`, from its start on.
    fn over_vsock(&self, task: &str, work: impl FnOnce(UnixStream) -> io::Result<u64>) -> Result<f64> {
        let start = Instant::now();
        let mut command = self.command(&format!("exec wire vsock listen {PORT} {task}"));
        let (mut said, writer) = io::pipe()?;
        let mut wire = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
        drop(command);
        io::Read::read_exact(&mut said, &mut [0])?;
        ensure!(
            work(call_vsock(&self.at("vsock"))?)? == DATA.bytes() && wire.wait()?.success(),
            "vsock has lost bytes"
        );
        Ok(start.elapsed().as_secs_f64())
    }

    fn pair(
        &self,
        name: &str,
        unit: (&str, Better),
        other: &str,
        runs: [&dyn Fn() -> Result<Sample>; 2],
    ) -> Result<Row> {
        let runs = contest(self.scenarios.settings.repeat, runs.map(|run| Box::new(run) as Contender<'_>).into())?;
        Ok(Row::new(name, Kind::of_guests(), 1, unit, &runs[0]).against([(other, &runs[1])]))
    }

    fn start(&self) -> Result<Row> {
        let start = |flags: &str| self.seconds(&format!("run {flags}-- true")).map(Sample::from);
        let runs: [&dyn Fn() -> Result<Sample>; 2] = [&|| start("--root root "), &|| start("")];
        Ok(self.pair("image-start", ("s", Better::Lower), "the default guest", runs)?.at_least(0.84))
    }

    fn copies(&self) -> Result<[Row; 2]> {
        self.bellows("run --detach --vsock vsock -- sleep 9999")?;
        let rate = |seconds: f64| Sample::from(DATA.mib() as f64 / seconds);
        let row = |name, clear: &dyn Fn() -> Result<()>, line, task, work: &dyn Fn(UnixStream) -> io::Result<u64>| {
            let ours = || clear().and_then(|()| self.seconds(line)).map(rate);
            let bare = || clear().and_then(|()| self.over_vsock(task, work)).map(rate);
            self.pair(name, ("MiB/s", Better::Higher), "bare vsock", [&ours, &bare]).map(|row| row.at_least(0.8))
        };
        let (put, copy) = ("cp root/data :/tmp/data", self.at("copy"));
        // First touches of the guest's memory are no part of this.
        self.bellows(put)?;
        let clear = || self.bellows("exec rm /tmp/data").map(drop);
        let into =
            row("cp/in", &clear, put, "receive /tmp/data", &|mut to| pump(File::open(self.at("root/data"))?, &mut to))?;
        let clear = || Ok(File::create(&copy).map(drop)?);
        let out = row("cp/out", &clear, "cp :/tmp/data copy", "send /tmp/data", &|from| {
            pump(from, &mut File::create(&copy)?)
        })?;
        self.bellows("stop --all").map(|_| [into, out])
    }

    fn sharing(&self) -> Result<Row> {
        let runs = contest(self.scenarios.settings.repeat, vec![Box::new(|| self.cost_of_reading())])?;
        // A tenth more for page tables and the guests' own growth.
        let most = (DATA.mib() + DATA.mib() / 10) as f64;
        Ok(Row::new("image-shared", Kind::of_guests(), 1, ("MiB", Better::Lower), &runs[0]).at_most(most))
    }
}

fn pump(from: impl io::Read, to: &mut impl io::Write) -> io::Result<u64> {
    io::copy(&mut io::BufReader::with_capacity(128 << 10, from), to)
}

impl Drop for Desk<'_> {
    fn drop(&mut self) {
        let _ = self.bellows("stop --all");
    }
}

impl Scenarios<'_> {
    pub fn roots(&self, wanted: &[&str]) -> Result<Vec<Row>> {
        let folder = TempDir::new_in(if bellows_confine::relay::is_inside() {
            "/dev".as_ref()
        } else {
            &*self.settings.scratch
        })?;
        let (desk, mut rows) = (Desk { scenarios: self, folder }, Vec::new());
        desk.make_root()?;
        rows.extend(wanted.contains(&"image-start").then(|| desk.start()).transpose()?);
        rows.extend(wanted.contains(&"cp").then(|| desk.copies()).transpose()?.into_iter().flatten());
        rows.extend(wanted.contains(&"image-shared").then(|| desk.sharing()).transpose()?);
        Ok(rows)
    }
}
