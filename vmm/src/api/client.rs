//! Calls the API of another process.

use std::io::{Read, Write};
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
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let exchange = || {
            let (mut stream, mut reply) = (UnixStream::connect(&self.0)?, Vec::new());
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.write_all(request.as_bytes())?;
            stream.read_to_end(&mut reply).map(|_| reply)
        };
        let reply = exchange().with_context(|| format!("no VM answers at {:?}", self.0))?;
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut head = httparse::Response::new(&mut headers);
        let Ok(httparse::Status::Complete(length)) = head.parse(&reply) else {
            bail!("no VM answers at {:?}: it has ended, or this is no API socket", self.0);
        };
        let body = serde_json::from_slice(&reply[length..]).unwrap_or(Value::Null);
        match head.code {
            Some(200 | 204) => Ok(body),
            _ => bail!("{}", body["fault_message"].as_str().unwrap_or("the call was refused")),
        }
    }
}
