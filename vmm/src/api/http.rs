//! HTTP/1.1 for the routes.
//!
//! Threads: one serves every connection, and answers what takes no time. Any other request runs on a
//! thread of a small pool, so a slow client or a long reclaim holds up no other call.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use super::routes::{self, Reply};
use super::{Listener, Monitor, prometheus};
use crate::confine::{self, Role};
use crate::error::one_line;

/// Firecracker's default limit.
pub(crate) const LONGEST_BODY: usize = 51_200;

#[derive(Clone)]
struct Server {
    monitor: Arc<Monitor>,
    longest_body: usize,
}

/// Does `first`, and then serves the API until the process ends.
pub(crate) fn serve(
    listeners: impl IntoIterator<Item = Listener>,
    monitor: &Arc<Monitor>,
    longest_body: usize,
    first: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    // The pool's threads are started by the one below, and have its role.
    let runtime = runtime.enable_all().max_blocking_threads(16).thread_name("api call").build()?;
    let server = Server { monitor: monitor.clone(), longest_body };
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
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let server = server.clone();
                let service = hyper::service::service_fn(move |request| respond(server.clone(), request));
                let mut http = http1::Builder::new();
                tokio::spawn(
                    http.half_close(true).title_case_headers(true).serve_connection(TokioIo::new(stream), service),
                );
            }
            Err(error) => {
                tracing::warn!("cannot accept an API connection: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn call(Server { monitor, longest_body }: Server, request: Request<Incoming>) -> Result<Reply> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, longest_body).collect().await.map_err(|error| {
        if error.is::<LengthLimitError>() {
            anyhow!("the body is longer than {longest_body} bytes")
        } else {
            anyhow!(error)
        }
    })?;
    let is_instant = routes::is_instant(&monitor, head.method.as_str(), head.uri.path());
    let work = move || routes::call(&monitor, head.method.as_str(), head.uri.path(), &body.to_bytes());
    Ok(if is_instant { work() } else { tokio::task::spawn_blocking(work).await? })
}

async fn respond(server: Server, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    let name = format!("{} {}", request.method(), request.uri().path());
    let reply = call(server, request).await.unwrap_or_else(|error| Reply { body: Err(error), is_deprecated: false });
    let (status, body) = match reply.body {
        Ok(None) => (StatusCode::NO_CONTENT, None),
        Ok(body) => (StatusCode::OK, body),
        Err(error) => {
            let message = one_line(&*error);
            tracing::info!("refused {name}: {message}");
            (StatusCode::BAD_REQUEST, Some(json!({ "fault_message": message })))
        }
    };
    tracing::debug!("{name}: {status}");
    let mut response = Response::default();
    *response.status_mut() = status;
    if reply.is_deprecated {
        response.headers_mut().insert("deprecation", HeaderValue::from_static("true"));
    }
    if let Some(body) = body {
        let (kind, text) = match body {
            Value::String(text) => (prometheus::CONTENT_TYPE, text),
            body => ("application/json", body.to_string()),
        };
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        *response.body_mut() = text.into();
    }
    Ok(response)
}
