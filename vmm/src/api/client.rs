//! Calls the API of another process.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) struct Client(pub(crate) PathBuf);

impl Client {
    pub(crate) fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        serde_json::from_value(self.call("GET", path, &Value::Null)?)
            .with_context(|| format!("odd reply to GET {path}"))
    }

    /// A null stands for no body, both ways.
    pub(crate) fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        self.call_within(Some(PATIENCE), method, path, body)
    }

    /// The same for a call that may take any time, such as a save.
    pub(crate) fn put_and_wait(&self, path: &str, body: &Value) -> Result<Value> {
        self.call_within(None, "PUT", path, body)
    }

    fn call_within(&self, patience: Option<Duration>, method: &str, path: &str, body: &Value) -> Result<Value> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let reply = self.exchange(&request, patience).with_context(|| format!("no VM answers at {:?}", self.0))?;
        let Some((code, body)) = reply else {
            bail!("no VM answers at {:?}: it has ended, or this is no API socket", self.0)
        };
        match code {
            200 | 204 => Ok(body),
            _ => bail!("{}", body["fault_message"].as_str().unwrap_or("the call was refused")),
        }
    }

    /// Reads no further than the reply, since Firecracker leaves the connection open.
    fn exchange(&self, request: &str, patience: Option<Duration>) -> io::Result<Option<(u16, Value)>> {
        let (mut stream, mut reply, mut chunk) = (UnixStream::connect(&self.0)?, Vec::new(), [0; 4096]);
        stream.set_read_timeout(patience)?;
        stream.write_all(request.as_bytes())?;
        while let count @ 1.. = read(&mut stream, &mut chunk)? {
            reply.extend(&chunk[..count]);
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut head = httparse::Response::new(&mut headers);
            let Ok(parsed) = head.parse(&reply) else { break };
            let httparse::Status::Complete(start) = parsed else { continue };
            let length = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
            let length = length.and_then(|header| str::from_utf8(header.value).ok()?.parse().ok()).unwrap_or(0);
            if let Some(body) = reply[start..].get(..length) {
                return Ok(head.code.map(|code| (code, serde_json::from_slice(body).unwrap_or(Value::Null))));
            }
        }
        Ok(None)
    }
}

fn read(stream: &mut UnixStream, chunk: &mut [u8]) -> io::Result<usize> {
    loop {
        match stream.read(chunk) {
            // The host never restarts a read that has a timeout, whatever the signal's handler asks for.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(io::Error::other(format!("it has been silent for {PATIENCE:?}")));
            }
            other => return other,
        }
    }
}
