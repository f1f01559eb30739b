//! The pool's socket, and its port for Prometheus, on which nothing can be changed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use bellows_confine::process::one_line;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};

use super::member::Roster;
use super::report::Report;
use crate::api::PROMETHEUS;

const JSON: &str = "application/json";
const LONGEST_BODY: usize = 1 << 20;
/// The pause while there is no room for a connection.
const RETRY: Duration = Duration::from_millis(50);

async fn change<B: DeserializeOwned + Send + 'static, A: Serialize + Send + 'static>(
    request: Request<Incoming>,
    work: impl FnOnce(B) -> Result<A> + Send + 'static,
) -> Result<(&'static str, String)> {
    let body = Limited::new(request.into_body(), LONGEST_BODY).collect().await.map_err(|error| anyhow!(error))?;
    let body = serde_json::from_slice(&body.to_bytes())?;
    Ok((JSON, serde_json::to_string(&tokio::task::spawn_blocking(move || work(body)).await??)?))
}

/// The answer's media type, and its text.
async fn answer(roster: Arc<Roster>, is_private: bool, request: Request<Incoming>) -> Result<(&'static str, String)> {
    let report = || Report::from(roster.pool.survey());
    match (request.method().as_str(), request.uri().path(), is_private) {
        ("GET", "/metrics", _) => Ok((PROMETHEUS, report().metrics())),
        ("GET", "/", true) => Ok((JSON, serde_json::to_string(&report())?)),
        ("PUT", "/guests", true) => change(request, move |it| roster.admit(it)).await,
        ("PATCH", "/guests", true) => change(request, move |it| roster.amend(it)).await,
        _ => bail!("there is no such route: the figures are at /metrics"),
    }
}

async fn accept<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
    roster: Arc<Roster>,
    is_private: bool,
    next: impl AsyncFn() -> Option<S>,
) -> Infallible {
    loop {
        let Some(stream) = next().await else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        let roster = roster.clone();
        let service = hyper::service::service_fn(move |request| {
            let answer = answer(roster.clone(), is_private, request);
            async {
                let (status, (media_type, text)) = match answer.await {
                    Ok(content) => (StatusCode::OK, content),
                    Err(error) => {
                        (StatusCode::BAD_REQUEST, (JSON, json!({ "fault_message": one_line(&*error) }).to_string()))
                    }
                };
                Response::builder()
                    .status(status)
                    .header(CONTENT_TYPE, HeaderValue::from_static(media_type))
                    .body(Full::<Bytes>::from(text))
            }
        });
        // With a timer, a client that sends no request is closed after 30 s.
        tokio::spawn(http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service));
    }
}

/// For as long as the process lives.
pub(super) fn serve(
    roster: Arc<Roster>,
    own: std::os::unix::net::UnixListener,
    metrics: Option<std::net::TcpListener>,
) -> Result<u8> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        if let Some(port) = metrics {
            let port = port.set_nonblocking(true).and_then(|()| TcpListener::from_std(port))?;
            tokio::spawn(accept(roster.clone(), false, async move || Some(port.accept().await.ok()?.0)));
        }
        let own = own.set_nonblocking(true).and_then(|()| UnixListener::from_std(own))?;
        match accept(roster, true, async || Some(own.accept().await.ok()?.0)).await {}
    })
}
