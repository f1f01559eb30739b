//! `bellows receive`: a guest from another monitor, on this terminal.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bellows_confine::address::Address;
use bellows_confine::process::{self, output_failed, terminal};
use bellows_migration::Migration;
use guest_mm::ByteSize;
use rustix::fs::{Access, access};

use super::detach::Readiness;
use super::folder::Files;
use super::{launch, limit, nodes, placement, publish, way};
use crate::cli::console;
use crate::cli::seat::Seat;
use crate::cli::vm_process::{endings, finish, standard_outputs};
use crate::config::*;
use crate::migration::{Reception, Site, Way};
use crate::snapshot::open_stock;
use crate::vm::job::JobState;
use crate::{Host, Metadata, Options};

#[derive(clap::Args)]
#[group(id = "receive")]
pub(in crate::cli) struct Flags {
    /// Where to listen: HOST:PORT, or a socket's path with a slash
    #[arg(value_parser = way::parse)]
    address: Address,
    #[command(flatten)]
    trust: way::Flags,
    /// The folder in which the guest's disks are made. Layers that a disk there has already are not sent
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    disks_in: PathBuf,
    /// A snapshot or a layered disk whose layers need not be sent; may be repeated. Of the first snapshot, the memory counts too
    #[arg(long = "base", value_name = "FOLDER")]
    bases: Vec<PathBuf>,
    /// Remove the guest's disks when it ends, with all that it has written
    #[arg(long)]
    rm: bool,
    /// A tap for each of its interfaces, in their order; may be repeated
    #[arg(long = "tap", value_name = "NAME")]
    taps: Vec<String>,
    /// Give its one interface outbound TCP, UDP and DNS, through passt
    #[arg(long, conflicts_with = "taps")]
    net: bool,
    /// Lead a TCP port of the host's loopback to one of the guest's, which implies --net; may be repeated
    #[arg(long = "publish", short = 'p', value_name = "HOST:GUEST", value_parser = publish::parse, conflicts_with = "taps")]
    published: Vec<PublishedPort>,
    /// The socket for a guest that has vsock
    #[arg(long, value_name = "PATH")]
    vsock: Option<PathBuf>,
    /// Who fills a page on first touch. Post-copy needs `managed`, which is the default where the host has it
    #[arg(long, value_enum, default_value_t)]
    paging: Paging,
    /// The most host memory that the guest's pages may take, or `none` [default: as at the source]
    #[arg(long, value_name = "SIZE", value_parser = limit::parse)]
    limit: Option<ByteSize>,
    /// The cold store's file, or a folder for an unnamed one [default: /var/tmp]
    #[arg(long, value_name = "PATH")]
    cold_path: Option<PathBuf>,
    #[command(flatten)]
    binding: nodes::Flags,
    #[command(flatten)]
    launch: launch::Flags,
}

/// `folder`, and those in it.
fn with_its_folders(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || {
        let folder = std::path::absolute(folder)?;
        let entries =
            std::fs::read_dir(&folder)?.flatten().filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
        io::Result::Ok(entries.map(|entry| entry.path()).chain([folder]).collect())
    };
    list().with_context(|| format!("cannot read the folder {folder:?}"))
}

impl Flags {
    /// All but the stem.
    fn site(&self) -> Result<Site> {
        let folders = self.bases.iter().chain([&self.disks_in]).map(|folder| with_its_folders(folder));
        let bases = folders.collect::<Result<Vec<_>>>()?.concat();
        let is_writable = self.disks_in == Path::new(".") || access(&self.disks_in, Access::WRITE_OK).is_ok();
        ensure!(is_writable, "cannot write to {:?}: choose another --disks-in", self.disks_in);
        let mut settings = VmConfig {
            cold_path: self.cold_path.as_deref().map(std::path::absolute).transpose()?,
            numa: self.binding.section(),
            ..VmConfig::default()
        };
        (settings.memory.paging, settings.memory.limit_mib) = (self.paging, self.limit.map(ByteSize::mib));
        let has_passt = self.net || !self.published.is_empty();
        let snapshot = self.bases.iter().map(|folder| Files::in_folder(folder)).find(|files| files.state.exists());
        Ok(Site {
            stock: snapshot.map(|files| open_stock(&files.state, &files.memory)).transpose()?,
            settings,
            taps: if has_passt { vec![NetworkConfig::PASST.into()] } else { self.taps.clone() },
            published: self.published.clone(),
            vsock: self.vsock.clone(),
            bases,
            removes_disks: self.rm,
            ..Site::default()
        })
    }
}

pub(super) fn receive(flags: Flags, host: Host) -> Result<u8> {
    if flags.launch.detaches() {
        return flags.launch.detach(Readiness::Listening, true);
    }
    let (mut site, tls_path, address) =
        (flags.site()?, flags.trust.tls_path(&flags.address)?, flags.address.to_string());
    if let Some(reason) = placement::reason_to_move(host) {
        let Address::Unix(socket) = &flags.address else {
            anyhow::bail!(
                "the guest would run on the emulated host ({reason}), which has no network: listen on a Unix socket"
            );
        };
        let interfaces = site.taps.iter().map(|tap| NetworkConfig::new("eth0", tap)).collect();
        let config = VmConfig { network_interfaces: interfaces, ..VmConfig::default() };
        let paths = [&**socket, &flags.disks_in].into_iter().chain(flags.cold_path.as_deref());
        return flags.launch.move_over(reason, &config, None, paths);
    }
    let folder = std::path::absolute(&flags.disks_in)?;
    let vm_process = flags.launch.enter(host, |_| Ok(()))?;
    let (id, traits, metadata, migration) =
        (vm_process.id.clone(), vm_process.traits, Arc::<Metadata>::default(), Migration::incoming());
    site.stem = Some(folder.join(&id));
    let link = Way { address: &address, tls_path: tls_path.as_deref(), insecure: flags.trust.insecure }.open()?;
    let mut lobby = vm_process.serve(metadata.clone())?;
    lobby.monitor.begin_migration(&migration)?;
    lobby.starting = None;
    process::notice(format_args!("{id} waits for a guest at {address}"));

    let ((on_exit, on_status, ending), mut on_pipes) = (endings(), false);
    let options = |job: Option<&JobState>| {
        on_pipes = job.is_some_and(|job| job.on_pipes);
        let console =
            if on_pipes { Box::new(io::stderr()) as Box<dyn io::Write + Send> } else { Box::new(io::stdout()) };
        let mut options = Options::new(console, on_exit);
        (options.host, options.on_console_error, options.metadata) = (host, output_failed, metadata);
        options
    };
    let received = Reception { migration, link, site }.receive(options, standard_outputs(), on_status);
    let (vm, arrival) = received.map(|(vm, arrival)| (Arc::new(vm), arrival)).context("the migration has failed")?;
    let seat = Seat::of(&vm);
    if terminal::is_interactive() && !on_pipes {
        console::announce(&id);
    }
    if on_pipes { console::feed(seat.clone()) } else { console::attach(seat.clone()) }?;
    let hosting = lobby.admit(None, &seat, false, |_| Ok(()))?;
    arrival.conclude(vm.clone(), move |disks| {
        process::notice(format_args!("the guest has arrived as {id}"));
        for path in disks {
            process::notice(format_args!(
                "the guest's writes go to the disk {path:?}, which stays until you remove it; see --rm"
            ));
        }
    })?;
    let ending = ending.recv().map_err(|_| anyhow!("the VM has gone"))?;
    hosting.finish(vm, standard_outputs(), |vm| finish(vm, ending, traits))
}
