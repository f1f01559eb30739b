//! Calls the API of another process.
//!
//! This package serves the `bellows` command, and promises no stable API.

#![expect(missing_docs, reason = "it is internal, so comments are left for what a name cannot say")]

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bellows_confine::{process, socket};
use serde::de::DeserializeOwned;
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(20);
/// How often a greeting looks whether the process has been suspended.
const GLANCE: Duration = Duration::from_millis(100);

/// Why a monitor that is there does not answer.
#[derive(Debug, thiserror::Error)]
pub enum Silent {
    #[error("its process is suspended: let it go on with `kill -CONT {0}`")]
    Suspended(rustix::process::Pid),
    #[error("it has not answered within {0:?}")]
    Late(Duration),
    #[error("it takes no more connections")]
    Full,
}

/// How long to wait for an answer.
#[derive(Clone, Copy)]
enum Wait {
    For(Duration),
    /// The same, but not for a process that is suspended.
    IfAwake(Duration),
    Forever,
}

type Connect = fn(&Path) -> io::Result<UnixStream>;

pub struct Client(pub PathBuf);

impl Client {
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        serde_json::from_value(self.call("GET", path, &Value::Null)?)
            .with_context(|| format!("odd reply to GET {path}"))
    }

    /// `GET /`, which a monitor answers at once. Fails with [`Silent`] for one that does not.
    pub fn greet(&self, timeout: Duration) -> Result<Value> {
        self.call_within(Wait::IfAwake(timeout), "GET", "/", &Value::Null)
    }

    /// Fails at once for a monitor that is suspended.
    pub fn check_awake(&self) -> Result<()> {
        self.greet(TIMEOUT).map(drop)
    }

    /// A null stands for no body, both ways.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        self.call_within(Wait::For(TIMEOUT), method, path, body)
    }

    /// The same for a call that may take any time, such as a save.
    pub fn put_and_wait(&self, path: &str, body: &Value) -> Result<Value> {
        self.call_within(Wait::Forever, "PUT", path, body)
    }

    /// Makes a `PUT` after which the connection speaks `protocol`, in which the client has the first word.
    pub fn upgrade(&self, path: &str, protocol: &str) -> Result<UnixStream> {
        let request =
            format!("PUT {path} HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\nUpgrade: {protocol}\r\n\r\n");
        let (stream, _) = self.ask(socket::connect_for_any_bytes, &request, Wait::Forever)?;
        Ok(stream.set_read_timeout(None).map(|()| stream)?)
    }

    fn call_within(&self, wait: Wait, method: &str, path: &str, body: &Value) -> Result<Value> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        self.ask(socket::connect, &request, wait).map(|(_, body)| body)
    }

    fn ask(&self, connect: Connect, request: &str, wait: Wait) -> Result<(UnixStream, Value)> {
        let reply = self.exchange(connect, request, wait).with_context(|| format!("no VM answers at {:?}", self.0))?;
        let Some((stream, code, body)) = reply else {
            bail!("no VM answers at {:?}: it has ended, or this is no API socket", self.0)
        };
        match code {
            101 | 200 | 204 => Ok((stream, body)),
            _ => bail!("{}", body["fault_message"].as_str().unwrap_or("the call was refused")),
        }
    }

    /// Reads no further than the reply, since Firecracker leaves the connection open.
    fn exchange(&self, connect: Connect, request: &str, wait: Wait) -> Result<Option<(UnixStream, u16, Value)>> {
        let mut stream = match connect(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!(Silent::Full),
            connected => connected?,
        };
        let (mut reply, mut chunk) = (Vec::new(), [0; 4096]);
        stream.set_read_timeout(Some(GLANCE))?;
        stream.write_all(request.as_bytes())?;
        while let count @ 1.. = read(&mut stream, &mut chunk, wait)? {
            reply.extend(&chunk[..count]);
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut head = httparse::Response::new(&mut headers);
            let Ok(parsed) = head.parse(&reply) else { break };
            let httparse::Status::Complete(start) = parsed else { continue };
            let length = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
            let length = length.and_then(|header| str::from_utf8(header.value).ok()?.parse().ok()).unwrap_or(0);
            if let Some(body) = reply[start..].get(..length) {
                return Ok(head.code.map(|code| (stream, code, serde_json::from_slice(body).unwrap_or(Value::Null))));
            }
        }
        Ok(None)
    }
}

fn read(stream: &mut UnixStream, chunk: &mut [u8], wait: Wait) -> Result<usize> {
    let since = Instant::now();
    loop {
        match stream.read(chunk) {
            // The host never restarts a read that has a timeout, whatever the signal's handler asks for.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            other => return Ok(other?),
        }
        if let Wait::IfAwake(_) = wait
            && let Some(peer) = process::suspended_peer(stream)
        {
            bail!(Silent::Suspended(peer));
        }
        if let Wait::For(timeout) | Wait::IfAwake(timeout) = wait {
            ensure!(since.elapsed() < timeout, Silent::Late(timeout));
        }
    }
}
