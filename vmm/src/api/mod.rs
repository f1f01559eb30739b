//! Firecracker's API, and Bellows' own routes beside it, on a Unix socket.

mod answers;
mod caller;
mod clients;
mod connection;
mod content;
mod controls;
mod guest;
mod http;
mod idle;
mod listener;
mod metadata;
mod metrics;
mod monitor;
mod moves;
mod openapi;
mod prometheus;
mod queries;
mod replies;
mod route;
mod routes;
mod settings;
mod stop;
mod table;
mod threads;

pub(crate) use answers::await_answers;
pub(crate) use http::{AGENT_PROTOCOL, Acceptors, LONGEST_BODY, Serving, serve};
pub(crate) use listener::{Listener, Refusal};
pub(crate) use monitor::{Monitor, Plan, Succeed};
pub(crate) use openapi::openapi;
#[cfg(feature = "commands")]
pub(crate) use prometheus::{PROMETHEUS, Page};
#[cfg(feature = "fuzzing")]
pub(crate) use routes::call_harmlessly;

/// The release of Firecracker whose API this is. Clients compare it to choose their calls.
pub(crate) const FIRECRACKER_VERSION: &str = "1.17.0";
