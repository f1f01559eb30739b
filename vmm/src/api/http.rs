//! HTTP/1.1 for the routes.
//!
//! Threads: one serves every connection, and answers `Stop` and the reads that take no time. It waits for nothing.
//! Any other request runs on [another](Threads).

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, ensure};
use bellows_confine::poll::is_ready;
use bellows_confine::process::{self, one_line};
use bellows_confine::roles::{self, Role};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue, UPGRADE};
use hyper::server::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustix::event::PollFlags;
use serde_json::json;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use super::clients::{Clients, Phase, Progress};
use super::connection::Connection;
use super::content::{Answer, Content, Json};
use super::routes::{self, Kind, Reply};
use super::threads::Threads;
use super::{Listener, Monitor, guest, idle, stop};
use crate::MetadataError;

/// Firecracker's default limit.
pub(crate) const LONGEST_BODY: usize = 51_200;
/// What a client names in `Upgrade` to talk to the guest's agent.
pub(crate) const AGENT_PROTOCOL: &str = "bellows-agent";
/// A request's line and headers.
const LONGEST_HEAD: usize = 16 << 10;
/// How long a client may be silent in the middle of a request. A person may be typing it.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The pause while there is no room for a connection.
const RETRY: Duration = Duration::from_millis(50);
/// How many ready connections one turn learns of. The default takes 12 KiB.
const EVENTS: usize = 64;

struct Server {
    monitor: Arc<Monitor>,
    longest_body: usize,
    timeout: Duration,
    threads: Threads,
    clients: Clients,
    /// Ends the process with a status.
    exit: Box<dyn Fn(u8) + Send + Sync>,
}

/// The tasks that take new connections.
pub(crate) struct Acceptors(Vec<AbortHandle>);

impl Acceptors {
    /// No answer that is given afterwards precedes a new connection.
    pub(crate) fn stop(&self) {
        self.0.iter().for_each(AbortHandle::abort);
    }
}

/// An API that is being served.
pub(crate) struct Serving {
    end: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Serving {
    /// Closes every connection, and lets go of the monitor.
    pub(crate) fn end(self) {
        let _ = self.end.send(());
        // A panic there has been reported already.
        let _ = self.thread.join();
    }
}

/// Serves the API until it is ended, or the process is. Requests wait for `first`, but a read not for ever, and `Stop` not at all.
pub(crate) fn serve(
    listeners: impl IntoIterator<Item = Listener>,
    monitor: &Arc<Monitor>,
    longest_body: usize,
    first: impl FnOnce() + Send + 'static,
) -> io::Result<(Serving, Acceptors)> {
    let runtime = tokio::runtime::Builder::new_current_thread().max_io_events_per_tick(EVENTS).enable_all().build()?;
    let listeners = register(listeners, &runtime)?;
    let server = Server {
        monitor: monitor.clone(),
        longest_body,
        timeout: TIMEOUT,
        threads: Threads::new(first)?,
        clients: Clients::default(),
        exit: Box::new(|status| process::exit(status)),
    };
    start(runtime, listeners, server)
}

fn register(
    listeners: impl IntoIterator<Item = Listener>,
    runtime: &tokio::runtime::Runtime,
) -> io::Result<Vec<UnixListener>> {
    let _context = runtime.enter();
    let adopt = |Listener(listener)| listener.set_nonblocking(true).and_then(|()| UnixListener::from_std(listener));
    listeners.into_iter().map(adopt).collect()
}

fn start(
    runtime: tokio::runtime::Runtime,
    listeners: Vec<UnixListener>,
    server: Server,
) -> io::Result<(Serving, Acceptors)> {
    let (server, (end, ended)) = (Arc::new(server), oneshot::channel());
    let acceptors =
        listeners.into_iter().map(|listener| runtime.spawn(accept(listener, server.clone())).abort_handle());
    let acceptors = Acceptors(acceptors.collect());
    let idling = server.clone();
    runtime.spawn(async move { idle::watch(&idling.monitor, &idling.threads).await });
    let idling = server.clone();
    runtime.spawn(async move { idle::lighten(&idling.monitor, &idling.threads).await });
    let body = move || {
        // Whichever thread let go of the VM last would stop it, and few have the rights for that.
        let _kept = server;
        if runtime.block_on(ended).is_err() {
            runtime.block_on(std::future::pending())
        }
    };
    roles::spawn(Role::Control, "api", body).map(|thread| (Serving { end, thread }, acceptors))
}

async fn accept(listener: UnixListener, server: Arc<Server>) {
    let mut is_failing = false;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                while server.clients.is_full() && !server.clients.evict() {
                    tokio::time::sleep(RETRY).await;
                }
                admit(stream, &server);
                is_failing = false;
                // What it has sent is read before a flood of later ones can push it out.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                // Without a free descriptor the call fails also when nobody is there.
                if has_caller(&listener) {
                    if !std::mem::replace(&mut is_failing, true) {
                        stop::warn_aside(format!("cannot accept an API connection: {}", one_line(&error))).await;
                    }
                    server.clients.evict();
                }
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

fn has_caller(listener: &UnixListener) -> bool {
    is_ready(listener, PollFlags::IN)
}

fn admit(stream: UnixStream, server: &Arc<Server>) {
    let progress = Progress::new();
    let connection = TokioIo::new(Connection::new(stream, progress.clone(), server.timeout));
    let (serving, watched) = (server.clone(), progress.clone());
    let service = hyper::service::service_fn(move |request| respond(serving.clone(), watched.clone(), request));
    let mut http = http1::Builder::new();
    http.half_close(true).title_case_headers(true).max_buf_size(LONGEST_HEAD);
    server
        .clients
        .add(&progress, tokio::spawn(http.serve_connection(connection, service).with_upgrades()).abort_handle());
}

/// Copies each piece, since a piece keeps the whole buffer that it came in.
async fn read_body(mut body: Incoming, longest: usize) -> Result<Vec<u8>> {
    let mut whole = Vec::new();
    loop {
        ensure!(
            body.size_hint().lower().saturating_add(whole.len() as u64) <= longest as u64,
            "the body is longer than {longest} bytes: shorten it, or see --http-api-max-payload-size"
        );
        let Some(frame) = body.frame().await else { return Ok(whole) };
        whole.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
}

async fn call(server: Arc<Server>, progress: &Progress, request: Request<Incoming>) -> Result<Reply> {
    let (head, body) = request.into_parts();
    let least = if routes::is_of_the_guest(head.uri.path()) { guest::LONGEST_BODY } else { 0 };
    let body = read_body(body, server.longest_body.max(least)).await;
    progress.enter(Phase::Working);
    let body = body?;
    let kind = routes::kind(head.method.as_str(), head.uri.path(), &body);
    let monitor = server.monitor.clone();
    let caller = progress.caller().clone();
    let work = move || routes::call_for(&caller, &monitor, head.method.as_str(), head.uri.path(), &body);
    match kind {
        Kind::Stop => {
            let reply = work();
            if reply.body.is_ok() {
                let end = stop::await_end(server.monitor.clone(), progress.answered());
                tokio::spawn(async move {
                    let status = end.await;
                    (server.exit)(status)
                });
            }
            Ok(reply)
        }
        Kind::QuickRead => {
            server.threads.await_start().await;
            Ok(work())
        }
        Kind::Statistics => {
            server.threads.await_start().await;
            if let Ok(vm) = server.monitor.vm() {
                for nap in vm.waits_for_statistics() {
                    tokio::time::sleep(nap).await;
                }
            }
            Ok(work())
        }
        Kind::LongRead => {
            server.threads.await_start().await;
            server.threads.read(work).await
        }
        Kind::LateRead => {
            match server.monitor.vm() {
                Ok(vm) => vm.await_shortage().await,
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
            server.threads.read(work).await
        }
        Kind::Call => server.threads.call(work).await,
        Kind::OfTheGuest => server.threads.ask_the_guest(work).await,
    }
}

/// The device serves the client's own socket from here on, so no byte passes through the API.
async fn join_to_the_agent(upgrade: OnUpgrade, monitor: Arc<Monitor>) -> Option<()> {
    let parts = upgrade.await.ok()?.downcast::<TokioIo<Connection>>().ok()?;
    let socket = parts.io.inner().socket().filter(|_| parts.read_buf.is_empty())?;
    monitor.vm().ok().map(|vm| vm.call_agent(socket))
}

async fn respond(
    server: Arc<Server>,
    progress: Arc<Progress>,
    mut request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let name = format!("{} {}", request.method(), request.uri().path());
    let wants_the_agent = name == "PUT /agent" && request.headers().get(UPGRADE).is_some_and(|it| it == AGENT_PROTOCOL);
    let upgrade = wants_the_agent.then(|| join_to_the_agent(hyper::upgrade::on(&mut request), server.monitor.clone()));
    let reply =
        call(server, &progress, request).await.unwrap_or_else(|error| Reply { body: Err(error), is_deprecated: false });
    progress.enter(Phase::Answering);
    let mut response = Response::default();
    let (status, body) = match reply.body {
        Ok(None) if let Some(upgrade) = upgrade => {
            tokio::spawn(upgrade);
            let headers = [(CONNECTION, "upgrade"), (UPGRADE, AGENT_PROTOCOL)];
            response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
            (StatusCode::SWITCHING_PROTOCOLS, None)
        }
        Ok(None) => (StatusCode::NO_CONTENT, None),
        Ok(body) => (StatusCode::OK, body),
        Err(error) => {
            let message = one_line(&*error);
            tracing::info!("refused {name}: {message}");
            let is_too_large = matches!(error.downcast_ref(), Some(MetadataError::TooLarge { .. }));
            let status = if is_too_large { StatusCode::PAYLOAD_TOO_LARGE } else { StatusCode::BAD_REQUEST };
            (status, Json(json!({ "fault_message": message })).into_content())
        }
    };
    tracing::debug!("{name}: {status}");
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
#[path = "http_tests.rs"]
mod tests;
