//! `bellows migrate` and `bellows upgrade`.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bellows_client::Client;
use bellows_confine::address::Address;
use bellows_confine::process;
use bellows_migration::{Mode, Phase, Plan, Side, Status};
use guest_mm::ByteSize;
use serde::Serialize;

use super::arguments::Selector;
use super::{copying, print, run_state, way};
use crate::config::{MigrationSend, MigrationUpdate, Upgrade};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Owner {
    Here,
    There,
}

#[derive(clap::Args)]
#[group(id = "migrate")]
#[command(group = clap::ArgGroup::new("task").required(true).args(["to", "status", "cancel", "settle"]))]
pub(in crate::cli) struct Flags {
    /// Where `bellows receive` waits: HOST:PORT, or a socket's path with a slash
    #[arg(long, value_name = "ADDRESS", value_parser = way::parse)]
    to: Option<Address>,
    /// Move the guest first and its memory afterwards. If either host fails meanwhile, the guest is lost
    #[arg(long, conflicts_with_all = ["status", "cancel", "settle"])]
    post_copy: bool,
    /// How many connections carry memory, up to 16 [default: one for each core, from 2 to 8]
    #[arg(long, value_name = "N", conflicts_with_all = ["status", "cancel", "settle"])]
    streams: Option<u32>,
    #[command(flatten)]
    trust: way::Flags,
    /// Show how far the guest's migration has come, on either side
    #[arg(long)]
    status: bool,
    /// Leave the guest with the source
    #[arg(long)]
    cancel: bool,
    /// Say where a guest that is in doubt is to run. Before `here`, make sure that the other monitor has ended
    #[arg(long, value_enum, value_name = "WHERE")]
    settle: Option<Owner>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[group(id = "moving")]
struct Common {
    /// The longest that the guest should be paused, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = Plan::DOWNTIME_MS, value_parser = milliseconds)]
    downtime: u32,
    /// Print the figures as a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    vm: Selector,
}

#[derive(clap::Args)]
#[group(id = "upgrade")]
pub(in crate::cli) struct UpgradeFlags {
    /// The Bellows that is to run the guest [default: this one]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

fn milliseconds(text: &str) -> Result<u32, &'static str> {
    text.trim()
        .trim_end_matches("ms")
        .trim_end()
        .parse()
        .ok()
        .filter(|&ms| ms > 0)
        .ok_or("write a number of milliseconds, such as 100")
}

fn figures(status: &Status) -> String {
    let [memory, disks] = [status.memory_bytes, status.disk_bytes].map(|bytes| ByteSize::new(bytes).mib());
    format!(
        "{memory} MiB of memory{}",
        if status.disk_bytes > 0 { format!(" and {disks} MiB of disks") } else { String::new() }
    )
}

fn describe(status: &Status) -> String {
    let (sent, cause) = (figures(status), status.error.as_deref().unwrap_or("no connection"));
    match status.state {
        Phase::Waiting => "waiting for the other side".into(),
        Phase::Copying => format!("copying: {sent} so far"),
        Phase::HandingOver => "handing over".into(),
        Phase::InDoubt => format!(
            "in doubt ({cause}): the guest is paused until the other side can be reached. If that has ended without running it, \
             use `bellows migrate --settle here`; if it runs there, `--settle there`"
        ),
        Phase::PostCopy => format!("post-copy: {} MiB to go", ByteSize::new(status.remaining_bytes).mib()),
        Phase::Interrupted => {
            format!(
                "post-copy is interrupted ({cause}), and goes on when the connection is back. To stop either side loses the guest. If the destination has ended, `bellows migrate --settle here` at the source runs it as it was at the hand-over"
            )
        }
        Phase::Done => format!("done: {sent}"),
        Phase::Failed => format!("failed: {cause}"),
    }
}

impl Common {
    /// Makes the call, and shows how it goes.
    fn follow(&self, api: &Client, (title, done): (&str, &str), path: &str, request: impl Serialize) -> Result<()> {
        let (start, last) = (Instant::now(), Cell::new(Phase::Waiting));
        let look = || {
            let status: Status = api.get("/migration")?;
            if last.replace(status.state) != status.state && matches!(status.state, Phase::InDoubt | Phase::Interrupted)
            {
                process::notice(describe(&status));
            }
            let sent = status.memory_bytes + status.disk_bytes;
            Ok([sent, sent + status.remaining_bytes].map(ByteSize::new))
        };
        let body = serde_json::to_value(request).context("the API cannot name that path")?;
        let status: Status = serde_json::from_value(copying::put_watching(api, title, path, &body, look)?)?;
        let pause = status.downtime_us.map(Duration::from_micros);
        let paused = pause.map(|pause| format!(", with a pause of {pause:.1?}")).unwrap_or_default();
        let slowed = if status.throttle_percent > 0 {
            format!(", and slowed it by up to {}%", status.throttle_percent)
        } else {
            String::new()
        };
        let summary = format!("{done} in {:.1?}{paused}: sent {}{slowed}", start.elapsed(), figures(&status));
        print(if self.json { serde_json::to_string(&status)? } else { summary });
        if pause.is_some_and(|pause| pause > Duration::from_millis(self.downtime.into())) {
            process::notice(format_args!(
                "the pause was longer than {} ms, since the other side took long to start the guest",
                self.downtime
            ));
        }
        Ok(())
    }
}

pub(super) fn migrate(flags: Flags) -> Result<u8> {
    let (api, common) = (flags.common.vm.find()?, &flags.common);
    if let Some(address) = &flags.to {
        let request = MigrationSend {
            address: address.to_string(),
            tls_path: flags.trust.tls_path(address)?,
            insecure: flags.trust.insecure,
            mode: if flags.post_copy { Mode::PostCopy } else { Mode::PreCopy },
            downtime_ms: Some(common.downtime),
            streams: flags.streams,
        };
        common.follow(&api, ("moving", "moved the guest"), "/migration/send", request)?;
        run_state::await_end(&api)?;
    } else if flags.status {
        let status: Status = api.get("/migration")?;
        print(if common.json { serde_json::to_string(&status)? } else { describe(&status) });
    } else {
        let settle = flags.settle.map(|owner| if let Owner::Here = owner { Side::Here } else { Side::There });
        api.call("PATCH", "/migration", &serde_json::to_value(MigrationUpdate { cancel: flags.cancel, settle })?)?;
    }
    Ok(0)
}

pub(super) fn upgrade(UpgradeFlags { binary, common }: UpgradeFlags) -> Result<u8> {
    let (api, binary_path) = (common.vm.find()?, binary.map_or_else(std::env::current_exe, std::path::absolute)?);
    let request = Upgrade { binary_path, downtime_ms: Some(common.downtime) };
    common.follow(&api, ("upgrading", "upgraded the guest's monitor"), "/upgrade", request).map(|()| 0)
}
