//! HTTP/1.1 for the routes.
//!
//! Threads: one serves every connection, and each request runs on a thread of a small pool, so a
//! slow client or a long reclaim holds up no other call.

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

use super::{Listener, Monitor, routes};
use crate::error::one_line;

/// Firecracker's limit.
const LONGEST_BODY: usize = 51_200;

/// Serves the API until the process ends.
pub(crate) fn serve(listeners: impl IntoIterator<Item = Listener>, monitor: &Arc<Monitor>) -> io::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(16).thread_name("api call").build()?;
    for Listener(listener) in listeners {
        let _context = runtime.enter();
        listener.set_nonblocking(true)?;
        runtime.spawn(accept(tokio::net::UnixListener::from_std(listener)?, monitor.clone()));
    }
    std::thread::Builder::new()
        .name("api".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .map(drop)
}

async fn accept(listener: tokio::net::UnixListener, monitor: Arc<Monitor>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let monitor = monitor.clone();
                let service = hyper::service::service_fn(move |request| respond(monitor.clone(), request));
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

async fn call(monitor: Arc<Monitor>, request: Request<Incoming>) -> Result<Option<Value>> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, LONGEST_BODY).collect().await.map_err(|error| {
        if error.is::<LengthLimitError>() {
            anyhow!("the body is longer than {LONGEST_BODY} bytes")
        } else {
            anyhow!(error)
        }
    })?;
    tokio::task::spawn_blocking(move || {
        routes::route(&monitor, head.method.as_str(), head.uri.path(), &body.to_bytes())
    })
    .await?
}

async fn respond(monitor: Arc<Monitor>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    let name = format!("{} {}", request.method(), request.uri().path());
    let (status, body) = match call(monitor, request).await {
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
    if let Some(body) = body {
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        *response.body_mut() = body.to_string().into();
    }
    Ok(response)
}
