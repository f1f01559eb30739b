//! Reads files from a mirror into memory, so that nothing unchecked or partial is ever on the disk.

use std::io::Read;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use reqwest::blocking::{Client, Response};

const RETRIES: usize = 3;
const CHUNK: u64 = 256 << 10;

/// Has a thread, which is joined when this is dropped.
pub struct Http(Client);

/// An `http` or `https` address. It is shown without its password.
#[derive(Clone)]
pub struct Address(Url);

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        url.map(Self).context("an address must be a URL that begins with http:// or https://")
    }

    fn is_loopback(&self) -> bool {
        let host = self.0.host_str().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// Adds `text` to the path, after any final slash has been removed.
    pub fn with_suffix(&self, text: &str) -> Self {
        let mut url = self.0.clone();
        url.set_path(&[self.0.path().trim_end_matches('/'), text].concat());
        Self(url)
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut url = self.0.clone();
        _ = url.set_password(None);
        _ = url.set_username("");
        url.fmt(formatter)
    }
}

impl Http {
    /// It follows the usual proxy variables, unless `servers` are on this machine, where no proxy would find them.
    pub fn new(servers: &[Address]) -> Result<Self> {
        // It fails only if there is a provider already.
        #[expect(deprecated, reason = "it lacks post-quantum key exchange, and these files are public and signed")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = || {
            let builder = Client::builder().user_agent(concat!("bellows/", env!("CARGO_PKG_VERSION")));
            if servers.iter().all(Address::is_loopback) { builder.no_proxy() } else { builder }
        };
        // A minimal system has no root certificates, and plain HTTP needs none.
        let client = builder().build().or_else(|_| builder().tls_certs_only([]).build());
        Ok(Self(client.context("cannot start an HTTP client")?))
    }

    /// At most the first `limit` bytes of a file. `report` is told how many have come.
    pub fn get(&self, address: &Address, limit: u64, report: impl Fn(u64)) -> Result<Vec<u8>> {
        let mut retries = 0..RETRIES;
        loop {
            let outcome = match self.0.get(address.0.clone()).send() {
                Ok(response) => {
                    ensure!(response.status().is_success(), "the server answered {}", response.status());
                    read(response, limit, &report)
                }
                Err(error) => Err(error.without_url().into()),
            };
            if outcome.is_ok() || retries.next().is_none() {
                return outcome;
            }
        }
    }
}

fn read(response: Response, limit: u64, report: impl Fn(u64)) -> Result<Vec<u8>> {
    let (mut body, mut content) = (response.take(limit), Vec::new());
    while body.by_ref().take(CHUNK).read_to_end(&mut content).context("the transfer broke off")? > 0 {
        report(content.len() as u64);
    }
    Ok(content)
}
