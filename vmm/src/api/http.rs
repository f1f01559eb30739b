//! HTTP/1.1 for the routes.
//!
//! Threads: one serves every connection, and answers what takes no time. Any other request runs on a
//! thread of its own, so a slow client or a long reclaim holds up no other call.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::sync::{Semaphore, oneshot};

use super::connection::{Connection, Midway};
use super::content::{Answer, Content};
use super::routes::{self, Reply};
use super::{Listener, Monitor};
use crate::confine::{self, Role};
use crate::error::one_line;

/// Firecracker's default limit.
pub(crate) const LONGEST_BODY: usize = 51_200;
/// How long a client may be silent in the middle of a request. A person may be typing it.
const PATIENCE: Duration = Duration::from_secs(30);
/// Further calls wait for one of these to end.
const MOST_THREADS: usize = 16;

#[derive(Clone)]
struct Server {
    monitor: Arc<Monitor>,
    longest_body: usize,
    patience: Duration,
    threads: Arc<Semaphore>,
}

/// Does `first`, and then serves the API until the process ends.
pub(crate) fn serve(
    listeners: impl IntoIterator<Item = Listener>,
    monitor: &Arc<Monitor>,
    longest_body: usize,
    first: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let threads = Arc::new(Semaphore::new(MOST_THREADS));
    start(listeners, Server { monitor: monitor.clone(), longest_body, patience: PATIENCE, threads }, first)
}

fn start(
    listeners: impl IntoIterator<Item = Listener>,
    server: Server,
    first: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for Listener(listener) in listeners {
        let _context = runtime.enter();
        listener.set_nonblocking(true)?;
        runtime.spawn(accept(tokio::net::UnixListener::from_std(listener)?, server.clone()));
    }
    let body = move || {
        // Whichever thread let go of the VM last would stop it, and few have the rights for that.
        let _kept = server;
        first();
        runtime.block_on(std::future::pending())
    };
    confine::spawn(Role::Control, "api", body).map(drop)
}

async fn accept(listener: tokio::net::UnixListener, server: Server) {
    let mut is_failing = false;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let (server, midway) = (server.clone(), Midway::default());
                let connection = TokioIo::new(Connection::new(stream, midway.clone(), server.patience));
                let service = hyper::service::service_fn(move |asked| respond(server.clone(), midway.clone(), asked));
                let mut http = http1::Builder::new();
                tokio::spawn(http.half_close(true).title_case_headers(true).serve_connection(connection, service));
                is_failing = false;
            }
            Err(error) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!("cannot accept an API connection: {}", one_line(&error));
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn read_body(body: Incoming, longest: usize) -> Result<Bytes> {
    let too_long =
        || anyhow!("the body is longer than {longest} bytes: shorten it, or see --http-api-max-payload-size");
    if body.size_hint().lower() > longest as u64 {
        return Err(too_long());
    }
    let whole = Limited::new(body, longest).collect().await;
    Ok(whole.map_err(|error| if error.is::<LengthLimitError>() { too_long() } else { anyhow!(error) })?.to_bytes())
}

async fn call(server: Server, midway: Midway, request: Request<Incoming>) -> Result<Reply> {
    let (Server { monitor, longest_body, threads, .. }, (head, body)) = (server, request.into_parts());
    let body = read_body(body, longest_body).await;
    midway.end();
    let (body, is_instant) = (body?, routes::is_instant(&monitor, head.method.as_str(), head.uri.path()));
    let work = Arc::new(move || routes::call(&monitor, head.method.as_str(), head.uri.path(), &body));
    if !is_instant {
        let (turn, theirs, (answer, answered)) = (threads.acquire_owned().await?, work.clone(), oneshot::channel());
        let body = move || {
            let _turn = turn;
            let _ = answer.send(theirs());
        };
        // It has the role of this thread. tokio's pool would panic where the host refuses a thread, and
        // so end the guest. Here the call is then made in place, and only the other calls wait.
        if std::thread::Builder::new().name("api call".into()).spawn(body).is_ok() {
            return Ok(answered.await?);
        }
    }
    Ok(work())
}

async fn respond(
    server: Server,
    midway: Midway,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let name = format!("{} {}", request.method(), request.uri().path());
    let reply =
        call(server, midway, request).await.unwrap_or_else(|error| Reply { body: Err(error), is_deprecated: false });
    let (status, body) = match reply.body {
        Ok(None) => (StatusCode::NO_CONTENT, None),
        Ok(body) => (StatusCode::OK, body),
        Err(error) => {
            let message = one_line(&*error);
            tracing::info!("refused {name}: {message}");
            (StatusCode::BAD_REQUEST, json!({ "fault_message": message }).into_content())
        }
    };
    tracing::debug!("{name}: {status}");
    let mut response = Response::default();
    *response.status_mut() = status;
    if reply.is_deprecated {
        response.headers_mut().insert("deprecation", HeaderValue::from_static("true"));
    }
    if let Some(Content { media_type, text }) = body {
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
        *response.body_mut() = text.into();
    }
    Ok(response)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    const BRIEF: Duration = Duration::from_millis(300);

    /// Serves a monitor that has no VM, and returns a way to send it text.
    fn server_with(patience: Duration) -> impl Fn(&str) -> UnixStream {
        let folder = tempfile::tempdir().unwrap();
        let listener = Listener(UnixListener::bind(folder.path().join("api")).unwrap());
        let (monitor, threads) = (Monitor::new("id".into(), |_, _| unreachable!()), Arc::new(Semaphore::new(1)));
        start([listener], Server { monitor, longest_body: 100, patience, threads }, || ()).unwrap();
        move |text| {
            let mut stream = UnixStream::connect(folder.path().join("api")).unwrap();
            stream.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
            stream.write_all(text.as_bytes()).map(|()| stream).unwrap()
        }
    }

    #[test]
    fn a_client_that_stalls_is_told_so_and_one_that_idles_is_kept() {
        let send = server_with(BRIEF);
        let (mut unused, mut idle) = (send(""), send("GET / HTTP/1.1\r\n\r\n"));
        idle.read_exact(&mut [0]).unwrap();
        idle.write_all(b"\r\n").unwrap();
        for part in ["PUT /machine-con", "PUT /machine-config HTTP/1.1\r\nContent-Length: 50\r\n\r\n{\"vcpu_count\""] {
            let reply = io::read_to_string(send(part)).unwrap();
            assert!(reply.starts_with("HTTP/1.1 408") && reply.ends_with("300ms: send it whole\"}"), "{reply}");
        }
        for stream in [&mut unused, &mut idle] {
            stream.write_all(b"GET /machine-config HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
            assert!(io::read_to_string(stream).unwrap().contains("\"vcpu_count\":1"));
        }
    }

    #[test]
    fn a_body_that_is_too_long_is_refused_before_it_is_sent() {
        let send = server_with(BRIEF);
        let announced = send("PUT /balloon HTTP/1.1\r\nContent-Length: 101\r\n\r\n");
        let chunked = send(&format!("PUT /balloon HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n65\r\n{:101}\r\n", ""));
        for reply in [announced, chunked].map(|stream| io::read_to_string(stream).unwrap()) {
            assert!(reply.starts_with("HTTP/1.1 400") && reply.contains("longer than 100 bytes"), "{reply}");
        }
    }

    #[test]
    fn a_client_that_is_refused_midway_can_finish_and_read_why() {
        let send = server_with(PATIENCE);
        // More than a socket holds, so the refusal comes while the client writes.
        let rest = "x".repeat(4 << 20);
        let starts = [
            ("PUT /balloon HTTP/1.1\r\nContent-Length: 4194304\r\n\r\n", "400"),
            ("PUT /balloon HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n400000\r\n", "400"),
            ("PUT /balloon HTTP/1.1\r\nCookie: ", "431"),
            ("no request\r\n", "400"),
        ];
        for (start, status) in starts {
            let reply = io::read_to_string(send(&format!("{start}{rest}"))).unwrap();
            assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{start}: {reply}");
        }
    }

    #[test]
    fn a_refused_client_that_never_stops_writing_is_cut_off() {
        let mut stream = server_with(BRIEF)("PUT /balloon HTTP/1.1\r\nContent-Length: 101\r\n\r\n");
        let error = io::copy(&mut io::repeat(b'x'), &mut stream).unwrap_err();
        assert!(matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset), "{error}");
    }
}
