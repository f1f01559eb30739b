//! A guest with a disk, a network and vsock: their throughput, and latencies beside an inflate.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_confine::process;
use guest_mm::ByteSize;
use serde_json::json;

use super::memory::{BALLOON, CHECK, FRAGMENT, INFLATE_MIB, add_balloon, resize};
use super::{BUSY, Figures, Scenarios, Who};
use crate::bench::{Better, Row, Sample};
use crate::linux::monitor::{Monitor, TIMEOUT};
use crate::linux::network;

/// Two would take turns on the emulated host's one CPU, and the figures would be its scheduler's.
const VCPUS: usize = 1;
/// What each throughput row moves.
const LOAD: ByteSize = ByteSize::from_mib(48);
const CHUNK: usize = 128 << 10;
const TAP: &str = "bench0";
const HOST: Ipv4Addr = Ipv4Addr::new(192, 168, 0, 1);
const GUEST: Ipv4Addr = Ipv4Addr::new(192, 168, 0, 2);
pub(super) const PORT: u16 = 5000;

fn rate(work: impl FnOnce() -> Result<()>) -> Result<Sample> {
    let start = Instant::now();
    work().map(|()| Sample::from(LOAD.mib() as f64 / start.elapsed().as_secs_f64()))
}

/// The 90th percentile, which the few dozen requests of one inflate can carry.
fn latency(mut times: Vec<Duration>) -> Result<Sample> {
    ensure!(!times.is_empty(), "the inflate was over before the first request");
    times.sort();
    let milliseconds = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3;
    let sample = Sample::from(milliseconds(90)).with("p50_ms", milliseconds(50)).with("p99_ms", milliseconds(99));
    Ok(sample.with("requests", times.len() as f64))
}

fn call_tcp() -> Result<TcpStream> {
    let stream = TcpStream::connect((GUEST, PORT))?;
    stream.set_read_timeout(Some(TIMEOUT)).and(stream.set_write_timeout(Some(TIMEOUT)))?;
    Ok(stream)
}

pub(super) fn call_vsock(socket: &Path) -> Result<UnixStream> {
    let (mut stream, mut byte) = (UnixStream::connect(socket)?, [0]);
    stream.set_read_timeout(Some(TIMEOUT)).and(stream.set_write_timeout(Some(TIMEOUT)))?;
    stream.write_all(format!("CONNECT {PORT}\n").as_bytes())?;
    while byte != *b"\n" {
        stream.read_exact(&mut byte).context("the guest has refused a vsock call")?;
    }
    Ok(stream)
}

/// The rates at which the guest sends and receives. Each lasts from the call until the guest's program has ended.
fn stream_rates<S: Read + Write>(
    monitor: &mut Monitor,
    family: &str,
    call: impl Fn() -> Result<S>,
) -> Result<[Sample; 2]> {
    let mut measure = |task: &str, work: fn(S) -> io::Result<u64>| {
        monitor.begin(&format!("wire {family} listen {PORT} {task}"))?;
        monitor.expect("listening")?;
        rate(|| {
            ensure!(work(call()?)? == LOAD.bytes(), "{family} has lost bytes");
            monitor.finish().map(drop)
        })
    };
    let sent = measure("send /tmp/load", |stream| {
        io::copy(&mut io::BufReader::with_capacity(CHUNK, stream), &mut io::sink())
    })?;
    let received = measure("receive /dev/null", |mut stream| {
        let chunk = vec![1; CHUNK];
        (0..LOAD.bytes()).step_by(CHUNK).try_for_each(|_| stream.write_all(&chunk)).map(|()| LOAD.bytes())
    });
    Ok([sent, received?])
}

/// Through the guest's cache, as most programs go. Closing the disk empties that.
fn disk_rates(monitor: &mut Monitor) -> Result<[Sample; 2]> {
    let [write, read] =
        ["if=/tmp/load of=/dev/vda conv=fsync", "if=/dev/vda of=/dev/null"].map(|files| format!("dd {files} bs=1M"));
    // First touches of the cache's memory are no part of this.
    monitor.shell(&write)?;
    Ok([rate(|| monitor.shell(&write).map(drop))?, rate(|| monitor.shell(&read).map(drop))?])
}

/// Of the API and of the disk.
fn latencies(monitor: &mut Monitor, who: Who<'_>) -> Result<[Sample; 2]> {
    monitor.shell(FRAGMENT)?;
    monitor.begin("pattern pace /dev/vda")?;
    monitor.expect("pacing")?;
    let polls = resize(monitor, who, BALLOON, INFLATE_MIB)?.1;
    monitor.type_in("\n")?;
    let time = |word: &str| word.strip_suffix("us")?.parse().ok().map(Duration::from_micros);
    let reads = monitor.finish()?.split_whitespace().filter_map(time).collect();
    monitor.shell(CHECK)?;
    Ok([latency(polls)?, latency(reads)?])
}

impl Scenarios<'_> {
    fn io_run(&self, who: Who<'_>, wanted: &[&str], disk: &Path, vsock: &Path) -> Result<Figures> {
        let (mut monitor, wants) = (self.configure(who, VCPUS, BUSY)?, |name| wanted.contains(&name));
        add_balloon(&monitor)?;
        monitor
            .send("PUT /drives/data", json!({ "drive_id": "data", "path_on_host": disk, "is_root_device": false }))?;
        process::create_temporary(vsock.into(), || {
            monitor.send("PUT /vsock", json!({ "guest_cid": 3, "uds_path": vsock }))
        })?;
        if wants("net") {
            monitor.send("PUT /network-interfaces/eth0", json!({ "iface_id": "eth0", "host_dev_name": TAP }))?;
            network::bring_up(TAP, HOST).context("cannot set the tap up")?;
        }
        monitor.boot()?;

        let mut figures = Figures::new();
        monitor.shell(&format!("pattern fill /tmp/load {}", LOAD.mib()))?;
        if wants("disk") {
            figures.extend(["disk/write", "disk/read"].into_iter().zip(disk_rates(&mut monitor)?));
        }
        if wants("net") {
            monitor.shell(&format!("ip address add {GUEST}/24 dev eth0"))?;
            figures.extend(["net/send", "net/receive"].into_iter().zip(stream_rates(&mut monitor, "tcp", call_tcp)?));
        }
        if wants("vsock") {
            let rates = stream_rates(&mut monitor, "vsock", || call_vsock(vsock))?;
            figures.extend(["vsock/send", "vsock/receive"].into_iter().zip(rates));
        }
        monitor.shell("rm /tmp/load")?;
        if wants("api-latency") || wants("disk-latency") {
            figures.extend(["api-latency", "disk-latency"].into_iter().zip(latencies(&mut monitor, who)?));
        }
        Ok(figures)
    }

    pub fn io(&self, wanted: &[&str]) -> Result<Vec<Row>> {
        let [disk, vsock] = ["disk", "vsock"].map(|name| self.socket.with_extension(name));
        let run = |who: Who<'_>| {
            process::create_temporary(disk.clone(), || File::create(&disk))?.set_len(LOAD.bytes())?;
            let work = || self.io_run(who, wanted, &disk, &vsock);
            let figures = if wanted.contains(&"net") { network::isolated(work) } else { work() };
            [&disk, &vsock].into_iter().for_each(|path| process::remove_temporary(path));
            figures
        };
        let runs = self.contest(&run, None)?;
        let row = |&name: &&str| {
            let (unit, least) =
                if name.ends_with("latency") { (("ms", Better::Lower), 1.0) } else { (("MiB/s", Better::Higher), 0.9) };
            self.at_least(self.row(&runs, name, VCPUS, unit), least)
        };
        Ok(runs[0][0].keys().map(row).collect())
    }
}
