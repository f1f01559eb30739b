//! The calls that move a VM: to another monitor, or to another binary.

use anyhow::{Context, Result, bail};
use bellows_migration::{Migration, Mode, Phase, Status};

use super::content::Json;
use super::route::Call;
use super::{Monitor, Plan};
use crate::config::{MigrationReceive, MigrationSend, MigrationUpdate, Upgrade};
use crate::migration::{self, Reception, Site, Way, watched};

fn latest(monitor: &Monitor) -> Result<Migration> {
    monitor.migration().context("the VM has had no migration")
}

pub(super) fn status(monitor: &Monitor) -> Result<Json<Status>> {
    Ok(Json(latest(monitor)?.status()))
}

pub(super) fn update(call: Call<MigrationUpdate>) -> Result<()> {
    match call.body()? {
        MigrationUpdate { cancel: true, settle: None } => latest(call.monitor)?.cancel("it has been cancelled"),
        MigrationUpdate { cancel: false, settle: Some(side) } => latest(call.monitor)?.settle(side),
        _ => bail!("the body needs one of cancel and settle"),
    }
}

pub(super) fn send(call: Call<MigrationSend>) -> Result<Json<Status>> {
    let (request, migration) = (call.body()?, Migration::outgoing());
    let (vm, plan) = (call.monitor.vm()?, migration::plan(request.mode, request.downtime_ms, request.streams)?);
    let way = Way { address: &request.address, tls_path: request.tls_path.as_deref(), insecure: request.insecure };
    let ((dial, security), departure) = (way.out()?, vm.depart(request.mode == Mode::PreCopy)?);
    call.monitor.begin_migration(&migration)?;
    let sent = migration::send((&vm, departure), &migration, ((&dial, security), plan), &|| !call.caller.has_gone());
    let refusal = || format!("cannot move the guest{}", if vm.goes_on() { ", so it stays here" } else { "" });
    sent.with_context(refusal)?.leave(|| ());
    Ok(Json(migration.status()))
}

pub(super) fn receive(call: Call<MigrationReceive>) -> Result<Json<Status>> {
    let (request, monitor, migration) = (call.body()?, call.monitor, Migration::incoming());
    let way = Way { address: &request.address, tls_path: request.tls_path.as_deref(), insecure: request.insecure };
    let plan = |settings: &_| {
        let reception = Reception {
            migration: migration.clone(),
            site: Site::of(&request, &monitor.id, settings)?,
            link: way.open()?,
        };
        monitor.begin_migration(&migration).map(|()| Plan::Receive(reception.into()))
    };
    let look = || _ = call.caller.has_gone().then(|| migration.cancel("the client has gone"));
    let received = watched(look, || monitor.bring("no guest can be received", plan));
    received.inspect_err(|error| _ = migration.cancel(&format!("{error:#}")))?;
    migration.await_handover();
    match migration.status() {
        Status { state: Phase::Failed, error, .. } => bail!("the migration has failed: {}", error.unwrap_or_default()),
        status => Ok(Json(status)),
    }
}

pub(super) fn upgrade(call: Call<Upgrade>) -> Result<Json<Status>> {
    let (request, migration) = (call.body()?, Migration::outgoing());
    let succession = call.monitor.succession("upgraded in place", "migrate it to a new process")?;
    call.monitor.begin_migration(&migration)?;
    let upgraded = succession.upgrade(&request, &migration, &|| !call.caller.has_gone());
    upgraded.inspect_err(|error| _ = migration.cancel(&format!("{error:#}")))?;
    Ok(Json(migration.status()))
}
