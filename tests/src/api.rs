//! A client that keeps one connection alive, as Firecracker's clients do.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::Value;

use crate::{TIMEOUT, eventually};

/// A connection to the API.
pub struct Api(UnixStream);

fn last_request(route: &str, body: &Value) -> String {
    let body = body.to_string();
    format!("{route} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

impl Api {
    /// Waits for the socket to appear.
    pub fn connect(socket: &Path) -> Self {
        let mut stream = None;
        eventually("the API socket listens", || {
            stream = UnixStream::connect(socket).ok();
            stream.is_some()
        });
        let stream = stream.unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(stream)
    }

    /// Sends a call on a connection of its own, and does not wait for the answer.
    pub fn begin(socket: &Path, route: &str, body: &Value) -> UnixStream {
        let Self(mut stream) = Self::connect(socket);
        stream.write_all(last_request(route, body).as_bytes()).unwrap();
        stream
    }

    /// Makes a call to a monitor that may refuse it, or be gone.
    pub fn try_once(socket: &Path, route: &str, body: &Value) {
        let _ = UnixStream::connect(socket).and_then(|mut stream| {
            stream.write_all(last_request(route, body).as_bytes())?;
            stream.read_to_end(&mut Vec::new())
        });
    }

    /// The status, and the body or null. `route` is a method and a path.
    pub fn call(&self, route: &str, body: &str) -> (u16, Value) {
        let request = format!("{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        (&self.0).write_all(request.as_bytes()).unwrap();
        let (mut reply, mut chunk) = (Vec::new(), [0; 4096]);
        loop {
            let count = (&self.0).read(&mut chunk).unwrap();
            assert!(count > 0, "the connection ended during {route}");
            reply.extend(&chunk[..count]);
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut head = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(start) = head.parse(&reply).unwrap() else { continue };
            let length = head.headers.iter().find(|header| header.name == "Content-Length");
            let length = length.map_or(0, |header| str::from_utf8(header.value).unwrap().parse().unwrap());
            if reply.len() == start + length {
                let body = if length == 0 { Value::Null } else { serde_json::from_slice(&reply[start..]).unwrap() };
                return (head.code.unwrap(), body);
            }
        }
    }

    /// A GET that must succeed.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let (status, body) = self.call(&format!("GET {path}"), "");
        assert_eq!(status, 200, "GET {path}: {body}");
        body
    }

    /// A call that must succeed without a body.
    #[track_caller]
    pub fn send(&self, route: &str, body: Value) {
        assert_eq!(self.call(route, &body.to_string()), (204, Value::Null), "{route} {body}");
    }

    /// A figure of `GET /memory`.
    #[track_caller]
    pub fn figure(&self, name: &str) -> u64 {
        self.get("/memory")[name].as_u64().unwrap()
    }
}
