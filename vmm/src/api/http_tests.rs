use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc;

use parking_lot::Mutex;
use tempfile::TempDir;

use rustix::event::{PollFd, poll};

use super::*;
use crate::api::clients::MOST_CONNECTIONS;
use crate::api::threads::MOST_CALLS;

const BRIEF: Duration = Duration::from_millis(300);
const READS: [&str; 5] = ["/", "/version", "/vm/config", "/machine-config", "/memory"];

/// A monitor whose VM never finishes starting.
struct Site {
    folder: TempDir,
    launches: mpsc::Receiver<()>,
    exits: mpsc::Receiver<u8>,
}

impl Site {
    fn new(timeout: Duration) -> Self {
        Self::after(timeout, || ())
    }

    fn after(timeout: Duration, first: impl FnOnce() + Send + 'static) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (launched, launches) = mpsc::channel();
        let (exited, exits) = mpsc::channel();
        let monitor = Monitor::new("id".into(), Arc::default(), move |_, _| {
            launched.send(()).unwrap();
            loop {
                std::thread::park();
            }
        });
        let server = Server {
            monitor,
            longest_body: 100,
            timeout,
            threads: Threads::new(first).unwrap(),
            clients: Clients::default(),
            exit: Box::new(move |status| _ = exited.send(status)),
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = Listener(UnixListener::bind(folder.path().join("api")).unwrap());
        let listeners = register([listener], &runtime).unwrap();
        start(runtime, listeners, server).unwrap();
        Self { folder, launches, exits }
    }

    fn send(&self, text: &str) -> UnixStream {
        let mut stream = UnixStream::connect(self.folder.path().join("api")).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
        stream.write_all(text.as_bytes()).map(|()| stream).unwrap()
    }

    fn begin(&self, route: &str, body: &str) -> UnixStream {
        self.send(&format!("{route} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    }

    /// A connection that has had one answer.
    fn kept_alive(&self) -> UnixStream {
        let mut stream = self.send("");
        ask_version(&mut stream);
        stream
    }

    #[track_caller]
    fn assert_reads_answer(&self) {
        for path in READS {
            assert_status(self.begin(&format!("GET {path}"), ""), "200");
        }
    }

    #[track_caller]
    fn assert_stop_answers_and_ends(&self) {
        let mut stop = self.begin("PUT /actions", r#"{"action_type": "Stop"}"#);
        assert_eq!(self.exits.recv(), Ok(0));
        // It must be there already.
        let mut status = [0; 12];
        stop.set_nonblocking(true).and_then(|()| stop.read_exact(&mut status)).unwrap();
        assert_eq!(&status, b"HTTP/1.1 204");
    }
}

#[track_caller]
fn ask_version(stream: &mut UnixStream) {
    stream.write_all(b"GET /version HTTP/1.1\r\n\r\n").unwrap();
    read_version(stream);
}

#[track_caller]
fn read_version(stream: &UnixStream) {
    let mut reply = Vec::new();
    BufReader::new(stream).read_until(b'}', &mut reply).unwrap();
    assert!(reply.ends_with(b"}"), "the connection was closed");
}

/// Returns all that came. A connection that was closed with unread input ends in an error.
#[track_caller]
fn assert_status(mut stream: UnixStream, status: &str) -> String {
    let mut reply = Vec::new();
    let end = stream.read_to_end(&mut reply);
    let reply = String::from_utf8(reply).unwrap();
    assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{reply}, and then {end:?}");
    reply
}

#[test]
fn a_client_that_stalls_is_told_so_and_one_that_idles_is_kept() {
    let site = Site::new(BRIEF);
    let (mut unused, mut idle) = (site.send(""), site.kept_alive());
    idle.write_all(b"\r\n").unwrap();
    let mut padded = site.send("GET /version HTTP/1.1\r\n\r\n\r\n");
    read_version(&padded);
    for part in ["P", "PUT /machine-con", "PUT /machine-config HTTP/1.1\r\nContent-Length: 50\r\n\r\n{\"vcpu_count\""] {
        assert!(assert_status(site.send(part), "408").ends_with("300ms: send it whole\"}"));
    }
    [&mut unused, &mut idle, &mut padded].into_iter().for_each(ask_version);
}

#[test]
fn half_of_a_pipelined_request_is_timed_out_after_the_whole_ones_are_answered() {
    let site = Site::new(BRIEF);
    let wholes = [
        ("GET / HTTP/1.1\r\n\r\n", "200"),
        ("PATCH /machine-config HTTP/1.1\r\nContent-Length: 18\r\n\r\n{\"vcpu_count\": 2} ", "204"),
        ("PUT /entropy HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n", "204"),
    ];
    let halves = ["G", "GET / HTTP/1.1\r\n", "PUT /entropy HTTP/1.1\r\nContent-Length: 2\r\n\r\n"];
    let cases = wholes.iter().flat_map(|(whole, status)| halves.map(|half| (format!("{whole}{whole}{half}"), status)));
    for (stream, status) in Vec::from_iter(cases.map(|(text, status)| (site.send(&text), status))) {
        let replies = assert_status(stream, status);
        let statuses = Vec::from_iter(replies.split("HTTP/1.1 ").skip(1).map(|reply| &reply[..3]));
        assert_eq!(statuses, [status, status, "408"]);
    }
}

#[test]
fn a_body_that_is_too_long_is_refused_before_it_is_sent() {
    let site = Site::new(BRIEF);
    let announced = site.send("PUT /balloon HTTP/1.1\r\nContent-Length: 101\r\n\r\n");
    let chunked =
        site.send(&format!("PUT /balloon HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n65\r\n{:101}\r\n", ""));
    for stream in [announced, chunked] {
        assert!(assert_status(stream, "400").contains("longer than 100 bytes"));
    }
}

#[test]
fn a_head_is_refused_at_its_limit_although_it_is_unfinished() {
    let site = Site::new(Duration::from_secs(1000));
    let head = |len: usize| format!("{:x<len$}", "GET / HTTP/1.1\r\nConnection: close\r\nCookie: ");
    assert_status(site.send(&(head(LONGEST_HEAD - 4) + "\r\n\r\n")), "200");
    assert_status(site.send(&head(LONGEST_HEAD)), "431");
}

#[test]
fn a_client_that_is_refused_midway_can_finish_and_read_why() {
    let site = Site::new(TIMEOUT);
    // More than a socket holds, so the refusal comes while the client writes.
    let rest = "x".repeat(4 << 20);
    let starts = [
        ("PUT /balloon HTTP/1.1\r\nContent-Length: 4194304\r\n\r\n", "400"),
        ("PUT /balloon HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n400000\r\n", "400"),
        ("PUT /balloon HTTP/1.1\r\nCookie: ", "431"),
        ("no request\r\n", "400"),
    ];
    for (start, status) in starts {
        assert_status(site.send(&format!("{start}{rest}")), status);
    }
}

#[test]
fn a_refused_client_that_never_stops_writing_is_cut_off() {
    let mut stream = Site::new(BRIEF).send("PUT /balloon HTTP/1.1\r\nContent-Length: 101\r\n\r\n");
    let error = io::copy(&mut io::repeat(b'x'), &mut stream).unwrap_err();
    assert!(matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset), "{error}");
}

/// Two floods at once would pass the usual limit on descriptors.
static FLOODING: Mutex<()> = Mutex::new(());

#[test]
fn i13_a_flood_of_connections_pushes_out_its_own_oldest_and_locks_nobody_out() {
    const EXCESS: usize = 44;
    let _alone = FLOODING.lock();
    for start in ["", "GET / HTTP/1.1\r\nCookie: "] {
        let site = Site::new(Duration::from_secs(1000));
        let mut regular = site.kept_alive();
        let mut flood = Vec::from_iter((1..MOST_CONNECTIONS + EXCESS).map(|_| site.send(start)));
        for stream in flood.drain(..EXCESS) {
            assert!(assert_status(stream, "503").contains("has 256 connections"));
        }
        ask_version(&mut regular);
        site.assert_reads_answer();
        site.assert_stop_answers_and_ends();
    }

    let site = Site::new(Duration::from_secs(1000));
    let mut slow = site.send("GET / HTTP/1.1\r\nConnection: close\r\n");
    let mut flood = Vec::from_iter((1..MOST_CONNECTIONS + EXCESS).map(|_| site.kept_alive()));
    assert!(flood.drain(..EXCESS).all(|stream| io::read_to_string(stream).unwrap().is_empty()));
    flood.iter_mut().for_each(ask_version);
    slow.write_all(b"\r\n").unwrap();
    assert_status(slow, "200");
    site.assert_stop_answers_and_ends();
}

#[test]
fn i13_reads_and_stop_answer_behind_a_stuck_start_and_the_most_calls() {
    let _alone = FLOODING.lock();
    let site = Site::new(TIMEOUT);
    let _start = site.begin("PUT /actions", r#"{"action_type": "InstanceStart"}"#);
    site.launches.recv().unwrap();
    let calls = Vec::from_iter((0..MOST_CALLS).map(|_| site.begin("PATCH /vm", r#"{"state": "Paused"}"#)));
    let mut waits = Vec::from_iter(calls.iter().map(|call| PollFd::new(call, PollFlags::IN)));
    assert_eq!(poll(&mut waits, None), Ok(1), "one call is one too many");
    let refused = waits.iter().position(|wait| !wait.revents().is_empty()).unwrap();
    assert!(assert_status(calls[refused].try_clone().unwrap(), "400").contains("128 calls are waiting"));
    site.assert_reads_answer();
    site.assert_stop_answers_and_ends();
}

#[test]
fn i13_stop_answers_while_a_config_file_is_stuck() {
    let (_stuck, release) = mpsc::channel::<()>();
    Site::after(TIMEOUT, move || _ = release.recv()).assert_stop_answers_and_ends();
}
