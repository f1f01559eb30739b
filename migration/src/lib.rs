//! Moves a running guest from one monitor to another. It knows guest memory and sockets, and no KVM, device or file.
//!
//! The source dials every stream, and each carries checked frames. One is for *control*:
//!
//! | Source | Destination |
//! |---|---|
//! | [`Sender::offer`], with whatever describes the machine | [`Receiver::await_offer`]; checks the host, and builds an address space; [`Receiver::accept`] |
//! | [`Sender::copy`]: rounds of memory on the *bulk* streams, and of [`Disks`] on this one. It returns in the guest's last pause. | [`Receiver::copy`] |
//! | [`Sender::hand_over`], with the machine's state | Builds a paused VM; [`Handover::await_verdict`], and lets it run |
//! | In post-copy, serves pages: for faults on the *express* streams, and for the rest on the bulk ones | [`Handover::finish`] |
//!
//! Guarantee: only `Custody` says who may run the guest, and never says so on both sides.

mod cargo;
mod connection;
mod courtesy;
mod custody;
mod dialler;
mod door;
#[cfg(feature = "issuing")]
mod issue;
mod message;
mod migration;
#[cfg(test)]
mod model;
mod pace;
mod post_copy;
mod receiver;
mod rounds;
mod sender;
mod stream;
mod supplier;
mod tls;

pub use connection::{Connection, Halt, Security};
pub use custody::Side;
pub use dialler::Dial;
pub use door::Listener;
#[cfg(feature = "issuing")]
pub use issue::issue;
pub use message::{MOST_STREAMS, Mode};
pub use migration::{Migration, Phase, Status};
pub use receiver::{Handover, Receiver};
pub use rounds::{Disks, Guest, Witness};
pub use sender::{Outcome, Plan, Sender};
pub use stream::Stream;
pub use tls::Credentials;
