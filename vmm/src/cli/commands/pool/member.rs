//! The pool's guests, which it reaches through their monitors' API, and the file by which a later pool finds them.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use bellows_client::Client;
use bellows_confine::process::{self, one_line};
use bellows_pool::{Guest, Pool, Reading, Standing, Terms};
use guest_mm::ByteSize;
use parking_lot::Mutex;
use rustix::process::{Pid, test_kill_process};
use serde_json::{Value, json};

use super::join::{Admitted, Amendment, Application, Entry};
use crate::cli::commands::registry;
use crate::vm::Demand;

pub(super) struct Member {
    pub(super) entry: Entry,
    api: Client,
    /// Relaxed: a stale value costs one more reading.
    has_come: AtomicBool,
    /// Has that put on file.
    arrivals: mpsc::Sender<()>,
}

impl Member {
    fn new(entry: Entry, arrivals: &mpsc::Sender<()>) -> (Self, Terms) {
        let (floor, overhead) = (ByteSize::from_mib(entry.floor_mib), ByteSize::new(entry.overhead_bytes));
        let terms = Terms { floor, weight: entry.weight, overhead };
        (Self { api: Client(entry.api_sock.clone()), entry, has_come: false.into(), arrivals: arrivals.clone() }, terms)
    }

    /// For a socket without a monitor, or a monitor without a share, which is then another's of the same name.
    fn absent(&self) -> Result<Option<Reading>> {
        let is_sponsored = Pid::from_raw(self.entry.sponsor.max(0)).is_some_and(|it| test_kill_process(it).is_ok());
        ensure!(self.has_come.load(Relaxed) || !is_sponsored, "it has yet to start");
        Ok(None)
    }
}

impl Guest for Member {
    fn read(&self, waits: bool) -> Result<Option<Reading>> {
        let demand = match self.api.get::<Demand>(if waits { "/memory/demand/next" } else { "/memory/demand" }) {
            Err(_) if !registry::is_live(&self.api.0) => return self.absent(),
            demand => demand?,
        };
        let Some(share) = demand.share_mib else { return self.absent() };
        if !self.has_come.swap(true, Relaxed) && self.entry.sponsor != 0 {
            let _ = self.arrivals.send(());
        }
        let layers = demand.layers.map(|all| all.iter().map(|it| (it.id, ByteSize::new(it.bytes))).collect());
        Ok(Some(Reading {
            share: Some(ByteSize::from_mib(share)),
            bound: ByteSize::new(demand.bound_bytes),
            most: ByteSize::new(demand.most_bytes),
            private: ByteSize::new(demand.private_bytes),
            shared: ByteSize::new(demand.shared_bytes),
            cold: ByteSize::new(demand.cold_bytes),
            waking: ByteSize::new(demand.waking_bytes),
            overhead: ByteSize::new(demand.overhead_bytes),
            layers,
            stalled: Duration::from_micros(demand.stall_us),
            shortages: demand.shortages,
            cpu: Duration::from_micros(demand.cpu_us),
            is_stuck: demand.stalled,
        }))
    }

    fn set_share(&self, share: ByteSize) -> Result<()> {
        self.api.call("PATCH", "/memory", &json!({ "share_mib": share.mib() })).map(drop)
    }

    fn hibernate(&self) -> Result<()> {
        self.api.put_and_wait("/memory/hibernate", &Value::Null).map(drop)
    }
}

pub(super) struct Roster {
    pub(super) pool: Pool<Member>,
    /// Locked while it is written. It may list guests that have gone.
    file: Mutex<PathBuf>,
    arrivals: mpsc::Sender<()>,
}

impl Roster {
    /// It lasts as long as the process.
    pub(super) fn open(budget: ByteSize, file: PathBuf) -> Result<Arc<Self>> {
        let entries: Result<Vec<Entry>> = match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            bytes => bytes.map_err(Into::into).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        let entries = entries
            .with_context(|| format!("cannot read the pool's guests from {file:?} (remove it, and --add them)"))?;
        let (arrivals, arrived) = mpsc::channel();
        let pool = Pool::new(budget, entries.into_iter().map(|it| Member::new(it, &arrivals)).collect())?;
        let roster = Arc::new(Self { pool, file: file.into(), arrivals });
        let scribes = roster.clone();
        std::thread::Builder::new().name("scribe".into()).spawn(move || {
            for () in &arrived {
                arrived.try_iter().for_each(drop);
                scribes.write().unwrap_or_else(|error| process::notice(one_line(&*error)));
            }
        })?;
        Ok(roster)
    }

    fn write(&self) -> Result<()> {
        let entry = |Standing { guest, terms, .. }: Standing<Member>| Entry {
            floor_mib: terms.floor.mib(),
            weight: terms.weight,
            sponsor: if guest.has_come.load(Relaxed) { 0 } else { guest.entry.sponsor },
            ..guest.entry.clone()
        };
        let file = self.file.lock();
        let entries = serde_json::to_vec(&Vec::from_iter(self.pool.survey().guests.into_iter().map(entry)))?;
        let draft = file.with_added_extension("partial");
        fs::write(&draft, entries)
            .and_then(|()| fs::rename(&draft, &*file))
            .with_context(|| format!("cannot write {:?}", *file))
    }

    /// They are on file before they get their shares.
    pub(super) fn admit(&self, Application { guests, room_bytes }: Application) -> Result<Admitted> {
        let newcomers = guests.into_iter().map(|it| Member::new(it, &self.arrivals)).collect();
        let admitted = self.pool.admit(newcomers, ByteSize::new(room_bytes), |one, other| one.api.0 == other.api.0)?;
        self.write()?;
        Ok(Admitted {
            shares_mib: admitted.shares.into_iter().map(ByteSize::mib).collect(),
            room_mib: admitted.room.mib(),
        })
    }

    pub(super) fn amend(&self, Amendment { api_sock, floor_mib, weight }: Amendment) -> Result<bool> {
        let change = |terms: &mut Terms| {
            (terms.floor, terms.weight) =
                (floor_mib.map_or(terms.floor, ByteSize::from_mib), weight.unwrap_or(terms.weight));
        };
        let is_member = self.pool.amend(|it| it.api.0 == api_sock, change)?;
        self.write().map(|()| is_member)
    }
}
