//! The flags that say how two hosts of a migration trust each other, and `bellows credentials`.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bellows_confine::address::Address;
use bellows_confine::broker::CREDENTIALS;
use bellows_confine::folders;
use bellows_migration::Credentials;

use super::print;

/// A socket's path is whole, since a monitor may be in another folder.
pub(super) fn parse(text: &str) -> Result<Address, String> {
    text.parse().map(
        |address| if let Address::Unix(path) = address { Address::Unix(folders::absolute(&path)) } else { address },
    )
}

#[derive(clap::Args)]
#[group(id = "trust", multiple = false)]
pub(in crate::cli) struct Flags {
    /// For TCP, a folder with ca.pem, cert.pem and key.pem [default: ~/.config/bellows/tls]
    #[arg(long, value_name = "FOLDER")]
    tls: Option<PathBuf>,
    /// Use TCP without TLS, so that whoever is on the network can read, change or stand in for the guest
    #[arg(long)]
    pub(super) insecure: bool,
}

impl Flags {
    pub(super) fn tls_path(&self, address: &Address) -> Result<Option<PathBuf>> {
        let needs_one = matches!(address, Address::Tcp { .. }) && !self.insecure;
        self.tls
            .as_deref()
            .map(|folder| Ok(folders::absolute(folder)))
            .or(needs_one.then(folders::credentials))
            .transpose()
    }
}

#[derive(clap::Args)]
pub(in crate::cli) struct Issue {
    /// Each name or IP address that `bellows migrate --to` is to use
    #[arg(required = true, value_name = "HOST")]
    hosts: Vec<String>,
    /// Where the three files go [default: ~/.config/bellows/tls]
    #[arg(long, value_name = "FOLDER")]
    tls: Option<PathBuf>,
}

pub(super) fn credentials(Issue { hosts, tls }: Issue) -> Result<u8> {
    let (folder, Credentials { authority, certificate, key }) =
        (tls.map_or_else(folders::credentials, Ok)?, bellows_migration::issue(&hosts)?);
    let paths = CREDENTIALS.map(|name| folder.join(name));
    ensure!(
        paths.iter().all(|path| path.symlink_metadata().is_err()),
        "{folder:?} has credentials already: remove them, or choose another --tls"
    );
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let create = |path| File::options().write(true).create_new(true).mode(0o600).open(path);
        paths.iter().zip([authority, certificate, key]).try_for_each(|(path, pem)| create(path)?.write_all(&pem))
    };
    write()
        .inspect_err(|_| paths.iter().for_each(|path| _ = fs::remove_file(path)))
        .with_context(|| format!("cannot write to {folder:?}"))?;
    print(format_args!("copy {} to each host, and keep it secret", folder.display()));
    Ok(0)
}
