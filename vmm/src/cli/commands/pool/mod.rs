//! `bellows pool`. Its socket and the list of its guests lie in the runtime folder, so there is one pool for each of those.

mod join;
mod member;
mod report;
mod server;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use bellows_client::Client;
use bellows_confine::socket::{self, Purpose};
use bellows_confine::{folders, process};
use guest_mm::ByteSize;
use serde_json::{Value, json};

pub(super) use join::{Terms, admit, summary};

use super::{print, registry, size};
use crate::vm::Demand;

#[derive(clap::Args)]
#[group(id = "pool-command")]
#[command(group = clap::ArgGroup::new("task").args(["memory", "add"]))]
pub(in crate::cli) struct Flags {
    /// Run the pool, which keeps its guests and their monitors within so much memory
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    memory: Option<ByteSize>,
    /// Serve Prometheus' figures of all guests at http://ADDRESS/metrics
    #[arg(long, value_name = "IP:PORT", requires = "memory")]
    metrics: Option<SocketAddr>,
    /// Have the monitor at this API socket join the pool that runs, or change its floor and weight
    #[arg(long, value_name = "PATH")]
    add: Option<PathBuf>,
    #[command(flatten)]
    terms: Terms,
    /// Show the pool that runs as a JSON object
    #[arg(long, conflicts_with = "task")]
    json: bool,
}

fn place(name: &str) -> Result<PathBuf> {
    Ok(folders::runtime()?.join(format!("pool.{name}")))
}

/// Of the pool that runs.
fn client() -> Result<Client> {
    let socket = place("api")?;
    ensure!(registry::is_live(&socket), "no pool is running: start one with `bellows pool --memory SIZE`");
    Ok(Client(socket))
}

fn add(socket: PathBuf, terms: &Terms) -> Result<()> {
    // The pool tells guests apart by their paths.
    let api = Client(socket.canonicalize().with_context(|| format!("there is no monitor at {socket:?}"))?);
    if api.get::<Demand>("/memory/demand")?.share_mib.is_some() && join::amend(api.0.clone(), terms)? {
        return Ok(());
    }
    let id = api.get::<Value>("/")?["id"].as_str().unwrap_or_default().to_owned();
    let share = admit(&[(id, api.0.clone())], terms, &registry::config(&api)?, ByteSize::ZERO)?.shares_mib[0];
    api.call("PATCH", "/memory", &json!({ "share_mib": share })).map(drop)
}

fn serve(budget: ByteSize, metrics: Option<SocketAddr>) -> Result<u8> {
    let path = place("api")?;
    let listener = socket::create(&path, Purpose::Api, || socket::bind(&path, Purpose::Api)).map_err(|error| {
        match error.kind() {
            std::io::ErrorKind::AddrInUse => anyhow!("a pool is running already: for another, set BELLOWS_RUNTIME_DIR"),
            _ => anyhow!("cannot create the pool's socket {path:?}: {error}"),
        }
    })?;
    let bind = |address| TcpListener::bind(address).with_context(|| format!("cannot serve the metrics at {address}"));
    let metrics = metrics.map(bind).transpose()?;
    let roster = member::Roster::open(budget, place("guests")?)?;
    let at = metrics
        .as_ref()
        .map(|it| it.local_addr())
        .transpose()?
        .map(|it| format!("; its metrics are at http://{it}/metrics"));
    let count = roster.pool.survey().guests.len();
    process::notice(format_args!("the pool of {budget} is up, with {count} guests{}", at.unwrap_or_default()));
    server::serve(roster, listener, metrics)
}

pub(super) fn pool(Flags { memory, metrics, add: socket, terms, json }: Flags) -> Result<u8> {
    ensure!(
        socket.is_some() || terms.is_empty(),
        "--floor and --weight are a guest's: give them with --add, or to `run --pool`"
    );
    match (memory, socket) {
        (Some(budget), _) => return serve(budget, metrics),
        (_, Some(socket)) => add(socket, &terms)?,
        _ if json => print(client()?.get::<Value>("/")?),
        _ => print(client()?.get::<report::Report>("/")?),
    }
    Ok(0)
}
