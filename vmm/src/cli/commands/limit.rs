//! The flags for a limit and auto size, setting a limit live, and `bellows hibernate`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use bellows_client::Client;
use bellows_confine::folders;
use bellows_confine::process::Progress;
use guest_mm::ByteSize;
use serde_json::{Value, json};

use super::arguments::Selector;
use super::{copying, pool, print, registry, size};
use crate::MemoryReport;
use crate::config::VmConfig;

/// A size, or zero for `none`.
pub(super) fn parse(text: &str) -> Result<ByteSize, &'static str> {
    if ["none", "0"].contains(&&*text.trim().to_ascii_lowercase()) { Ok(ByteSize::ZERO) } else { size::parse(text) }
}

#[derive(clap::Args)]
#[group(id = "limiting")]
pub(in crate::cli) struct Flags {
    /// The most host memory that the guest's pages may take, or `none`. The rest goes to a cold store on disk
    #[arg(long, value_name = "SIZE", value_parser = parse)]
    limit: Option<ByteSize>,
    /// The cold store's file, or a folder for an unnamed one [default: /var/tmp]
    #[arg(long, value_name = "PATH")]
    cold_path: Option<PathBuf>,
    /// Grow and shrink the guest between its boot size and its maximum, as it needs
    #[arg(long)]
    auto_size: bool,
    /// Move cold pages to the store while there is room, as far as the guest hardly stalls
    #[arg(long)]
    evict_ahead: bool,
    /// Hibernate the guest after so long without input or work
    #[arg(long, value_name = "SECONDS")]
    hibernate_after: Option<u32>,
    /// Join the pool of `bellows pool`
    #[arg(long)]
    pool: bool,
    #[command(flatten)]
    terms: pool::Terms,
}

impl Flags {
    /// Refuses what the pool would, before anything is prepared. `moving` is why the guest goes to the emulated host.
    pub(super) fn check(&self, moving: Option<&str>) -> Result<()> {
        ensure!(self.pool || self.terms.is_empty(), "--floor and --weight are for a guest in a pool: add --pool");
        if let Some(reason) = moving.filter(|_| self.pool) {
            bail!(
                "the guest would have an emulated host of its own ({reason}): run the pool and its guests in one `bellows emulate -- sh`"
            );
        }
        Ok(())
    }

    /// The share with which the VM `id` starts, if it is to be in the pool.
    pub(super) fn join(&self, id: &str, config: &VmConfig) -> Result<Option<u64>> {
        let admit = || pool::admit(&[(id.into(), registry::entry(id)?)], &self.terms, config, ByteSize::ZERO);
        Ok(self.pool.then(admit).transpose()?.map(|admitted| admitted.shares_mib[0]))
    }

    pub(super) fn apply(&self, config: &mut VmConfig) {
        (config.memory.evict_ahead, config.memory.hibernate_after_s) = (self.evict_ahead, self.hibernate_after);
        (config.memory.limit_mib, config.memory.auto_size) = (self.limit.map(ByteSize::mib), self.auto_size);
        // Clones name it from other folders.
        config.cold_path = self.cold_path.as_deref().map(folders::absolute);
    }
}

fn on_the_host(memory: &MemoryReport) -> ByteSize {
    ByteSize::new(memory.private_bytes)
}

/// The part of the balloon that is there for the limit, beyond the `owners_mib`.
pub(super) fn squeezed(memory: &MemoryReport, owners_mib: u64) -> ByteSize {
    let beyond = ByteSize::new(memory.ballooned_bytes).saturating_sub(ByteSize::from_mib(owners_mib));
    memory.limit_mib.map_or(ByteSize::ZERO, |_| beyond)
}

/// Waits until the guest is under it.
pub(super) fn set_limit(api: &Client, limit: ByteSize) -> Result<u8> {
    let before = on_the_host(&api.get("/memory")?);
    api.call("PATCH", "/memory", &json!({ "limit_mib": limit.mib() }))?;
    if limit == ByteSize::ZERO {
        print("the limit is lifted; cold pages come back as the guest touches them");
        return Ok(0);
    }
    let progress = (before > limit).then(|| Progress::new(&format!("evicting down to {limit}")));
    let now = loop {
        let reply: Value = api.get("/memory")?;
        let now = serde_json::from_value::<MemoryReport>(reply.clone())?;
        let (excess, all) = (on_the_host(&now).saturating_sub(limit), before.saturating_sub(limit));
        if excess == ByteSize::ZERO || now.limit_mib.is_none_or(|mib| mib > limit.mib()) {
            break now;
        } else if let Some(cause) = reply["stall"].as_str() {
            bail!("the limit is set, and the guest is paused at {}, since {cause}", on_the_host(&now));
        }
        progress.iter().for_each(|progress| progress.set(1.0 - excess.bytes() as f64 / all.bytes().max(1) as f64));
        std::thread::sleep(copying::POLL);
    };
    drop(progress);
    print(format_args!(
        "limit {limit}; on the host {before} -> {}, cold {}",
        on_the_host(&now),
        ByteSize::new(now.cold_bytes)
    ));
    let share = now.share_mib.map(ByteSize::from_mib).filter(|&share| share < limit);
    share.inspect(|share| {
        print(format_args!("its share of the pool is lower, at {share}: give it a --floor with `bellows pool --add`"))
    });
    Ok(0)
}

pub(super) fn hibernate(vm: &Selector) -> Result<u8> {
    let api = vm.find()?;
    let before = on_the_host(&api.get("/memory")?);
    let progress = || api.get("/memory").map(|now| [before.saturating_sub(on_the_host(&now)), before]);
    copying::put_watching(&api, "hibernating", "/memory/hibernate", &Value::Null, progress)?;
    let now: MemoryReport = api.get("/memory")?;
    let [cold, stored] = [now.cold_bytes, now.stored_bytes].map(ByteSize::new);
    print(format_args!("on the host {before} -> {}; {cold} is cold, and takes {stored} on disk", on_the_host(&now)));
    Ok(0)
}
