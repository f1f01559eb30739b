//! The microVM metadata service: a JSON document that the host sets, and that the guest reads over HTTP at a link-local address.
//!
//! Threads: the host's calls reach the [`Store`] on any. Each network interface serves its own [`Endpoint`], which no frame of
//! the host's network passes through.

mod connection;
mod endpoint;
mod http;
mod store;
mod token;
mod wire;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use smoltcp::wire::{EthernetFrame, EthernetProtocol};

pub use endpoint::Endpoint;
pub use store::{Store, StoreError};

use crate::Counts;
use crate::counts::counts;
use token::Tokens;

counts!(Tally {
    rx_accepted,
    rx_accepted_err,
    rx_accepted_unusual,
    rx_invalid_token,
    rx_no_token,
    tx_bytes,
    tx_frames,
    connections_created,
    connections_destroyed,
});

/// How the service behaves.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Where the guest finds it.
    pub address: Ipv4Addr,
    /// Whether a read needs a token, as with version 2.
    pub requires_token: bool,
    /// Whether replies are plain text even if the guest asks for JSON, as on EC2.
    pub is_always_plain: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { address: Ipv4Addr::new(169, 254, 169, 254), requires_token: false, is_always_plain: false }
    }
}

/// What the interfaces of one VM share.
pub struct Mmds {
    store: Arc<Store>,
    options: Options,
    tokens: Tokens,
    tally: Tally,
}

impl Mmds {
    /// How much of a frame [`Self::is_addressed_by`] needs.
    pub const HEAD: usize = 42;

    /// It takes no token of any other's.
    ///
    /// # Errors
    /// If the host gives no random bytes.
    pub fn new(store: Arc<Store>, options: Options) -> io::Result<Self> {
        Ok(Self { store, options, tokens: Tokens::new()?, tally: Tally::default() })
    }

    /// Whether the Ethernet frame that starts so is the service's, and not the network's.
    pub fn is_addressed_by(&self, head: &[u8]) -> bool {
        let target = match EthernetFrame::new_checked(head).map(|frame| frame.ethertype()) {
            Ok(EthernetProtocol::Arp) => head.get(38..42),
            Ok(EthernetProtocol::Ipv4) => head.get(30..34),
            _ => None,
        };
        target == Some(&self.options.address.octets())
    }

    /// What it has done so far.
    pub fn counts(&self) -> Counts {
        self.tally.read()
    }
}
