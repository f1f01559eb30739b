//! A monitor in another process, ours or a peer, driven only through Firecracker's API and the console.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_client::Client;
use bellows_confine::process;
use guest_mm::ByteSize;
use serde_json::{Value, json};

use super::console::ConsoleReader;

/// The longest that one step may take, on a busy emulator.
pub(super) const TIMEOUT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(20);

/// A program, and the arguments that come before Firecracker's.
pub(super) struct Program(pub(super) PathBuf, pub(super) Vec<&'static str>);

/// Killed when dropped.
pub(super) struct Monitor {
    child: Child,
    pub(super) api: Client,
    reader: ConsoleReader,
    /// The shell's latest.
    line: String,
    /// The VM's folder in debugfs.
    counts: Option<PathBuf>,
}

/// What a monitor keeps in memory, with its children such as the broker, split at the guest's boundary.
pub(super) struct Footprint {
    pub(super) guest: ByteSize,
    /// The rest that is the process's alone.
    pub(super) anonymous: ByteSize,
    /// That and the code, which monitors share.
    pub(super) resident: ByteSize,
}

impl Monitor {
    /// Starts it, and waits for its API.
    pub(super) fn start(Program(program, arguments): &Program, socket: &Path) -> Result<Self> {
        let ((console, output), (log, errors)) = (io::pipe()?, io::pipe()?);
        let reader = ConsoleReader::new(console, log)?;
        let child = process::create_temporary(socket.into(), || {
            let mut command = Command::new(program);
            process::tie(&mut command).args(arguments).arg("--api-sock").arg(socket);
            command.stdin(Stdio::piped()).stdout(output).stderr(errors).spawn()
        });
        let child = child.with_context(|| format!("cannot start {program:?}"))?;
        let mut monitor = Self { child, api: Client(socket.into()), reader, line: String::new(), counts: None };
        let since = Instant::now();
        monitor.until("its API", |monitor| {
            let answer = monitor.api.get::<Value>("/");
            if since.elapsed() > TIMEOUT / 10 { answer.map(|_| true) } else { Ok(answer.is_ok()) }
        })?;
        // By default the log would mix with the console. A peer need not know this route.
        let _ = monitor.send("PUT /logger", json!({ "log_path": "/dev/stderr" }));
        Ok(monitor)
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn send(&self, route: &str, body: Value) -> Result<()> {
        let (method, path) = route.split_once(' ').expect("a route has a method");
        self.api.call(method, path, &body).map(drop).with_context(|| route.to_owned())
    }

    pub(super) fn until(&mut self, awaited: &str, mut holds: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let since = Instant::now();
        while !holds(self)? {
            ensure!(since.elapsed() < TIMEOUT, "{awaited} did not come within {TIMEOUT:?}");
            let reader = &mut self.reader;
            ensure!(
                reader.listen(POLL),
                "it ended before {awaited}, and its last words were {:?}",
                reader.last_words()
            );
        }
        Ok(())
    }

    /// Returns what came before `text`.
    pub(super) fn expect(&mut self, text: &str) -> Result<String> {
        let mut before = None;
        self.until(&format!("{text:?} on the console"), |monitor| {
            before = monitor.reader.take_until(text);
            Ok(before.is_some())
        })?;
        Ok(before.expect("it has come"))
    }

    /// Returns the time until the shell's prompt.
    pub(super) fn boot(&mut self) -> Result<Duration> {
        // A VM's folder is named after whichever thread made it, so ours is known by being new.
        let folders = || {
            Vec::from_iter(
                fs::read_dir("/sys/kernel/debug/kvm").into_iter().flatten().flatten().map(|entry| entry.path()),
            )
        };
        let (known, start) = (folders(), Instant::now());
        self.send("PUT /actions", json!({ "action_type": "InstanceStart" }))?;
        let mut new: Vec<_> = folders().into_iter().filter(|folder| !known.contains(folder)).collect();
        self.counts = new.pop().filter(|_| new.is_empty());
        self.expect("/ # ")?;
        let took = start.elapsed();
        self.shell("stty -echo; PS1=").map(|_| took)
    }

    pub(super) fn type_in(&mut self, text: &str) -> Result<()> {
        Ok(self.child.stdin.as_mut().expect("it is a pipe").write_all(text.as_bytes())?)
    }

    /// Has the guest's shell start on `line`.
    pub(super) fn begin(&mut self, line: &str) -> Result<()> {
        self.line = line.into();
        // The quotes keep an echo of the line from looking like its result.
        self.type_in(&format!("{line}; echo \"<sta\"\"tus>$?.\"\n"))
    }

    /// Waits for that line to succeed, and returns the rest of its output.
    pub(super) fn finish(&mut self) -> Result<String> {
        let output = self.expect("<status>")?;
        ensure!(self.expect(".")? == "0", "`{}` failed in the guest: {}", self.line, output.trim());
        Ok(output)
    }

    pub(super) fn shell(&mut self, line: &str) -> Result<String> {
        self.begin(line).and_then(|()| self.finish())
    }

    /// The guest's memory must be one mapping of this size, or neighbours that are all registered for write
    /// protection, as delegated and trapped blocks are. The kernel sometimes joins a peer's with a small
    /// neighbour, which then counts as the guest's; it never does that to ours.
    pub(super) fn footprint(&self, guest: ByteSize) -> Result<Footprint> {
        let (id, maps) = (self.child.id(), |id: &str| fs::read_to_string(format!("/proc/{id}/smaps")));
        let children =
            fs::read_to_string(format!("/proc/{id}/task/{id}/children")).context("cannot list its children")?;
        let maps: String =
            children.split_whitespace().map(maps).chain([maps(&id.to_string())]).collect::<Result<_, _>>()?;
        let flags = maps.lines().filter_map(|line| line.strip_prefix("VmFlags:"));
        let is_registered = Vec::from_iter(flags.map(|flags| flags.contains(" uw")));
        let column = |name: &str| {
            let sizes =
                maps.lines().filter_map(|line| line.strip_prefix(name)?.trim_end_matches("kB").trim().parse().ok());
            let sizes = Vec::from_iter(sizes.zip(&is_registered));
            let joined = sizes.chunk_by(|a: &(u64, &bool), b| *a.1 && *b.1);
            Vec::from_iter(joined.map(|parts| ByteSize::new(parts.iter().map(|part| part.0).sum::<u64>() << 10)))
        };
        let [sizes, resident, anonymous] = ["Size:", "Rss:", "Anonymous:"].map(column);
        let candidates =
            (0..sizes.len()).filter(|&mapping| (guest.mib()..guest.mib() + 8).contains(&sizes[mapping].mib()));
        let found = candidates.max_by_key(|&mapping| resident[mapping]).context("no mapping has the guest's size")?;
        let others = |column: &[ByteSize]| column.iter().copied().sum::<ByteSize>().saturating_sub(column[found]);
        Ok(Footprint { guest: resident[found], anonymous: others(&anonymous), resident: others(&resident) })
    }

    /// KVM's count, where debugfs can be read.
    pub(super) fn shootdowns(&self) -> Option<u64> {
        fs::read_to_string(self.counts.as_ref()?.join("remote_tlb_flush_requests")).ok()?.trim().parse().ok()
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        process::remove_temporary(&self.api.0);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_log_line_garbles_no_status_and_is_among_the_last_words() {
        const PEER: &str = r#"[ $# = 2 ] || exit
            read -r _; printf 'said<sta'; echo logged >&2; echo warned >&2; printf 'tus>0.'"#;
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("api");
        let api = UnixListener::bind(&socket).unwrap();
        // This peer knows no flag but the socket's, and refuses a log.
        let requests = std::thread::spawn(move || {
            ["200 OK", "400 Bad Request"].map(|status| {
                let stream = api.accept().unwrap().0;
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let mut head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                write!(&stream, "HTTP/1.1 {status}\r\nContent-Length: 2\r\n\r\n{{}}").unwrap();
                head.remove(0)
            })
        });
        let mut monitor = Monitor::start(&Program("sh".into(), vec!["-c", PEER, "peer"]), &socket).unwrap();
        assert_eq!(requests.join().unwrap(), ["GET / HTTP/1.1", "PUT /logger HTTP/1.1"]);
        assert_eq!(monitor.shell("true").unwrap(), "said");
        let end = monitor.expect("more").unwrap_err().to_string();
        assert!(end.contains("it ended before") && end.contains("logged") && end.contains("warned"), "{end}");
    }
}
