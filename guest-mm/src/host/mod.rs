//! The host's system calls for memory: mappings, userfaultfds, and probes of what they can do. It holds no policy and
//! no page state.

mod bisect;
mod buffer;
mod features;
mod hugetlb;
mod install;
mod mapping;
mod node;
mod pagemap;
mod region;
mod ring;
mod split;
mod thp;
mod uffd;
mod usage;

pub(crate) use bisect::across_mappings;
pub(crate) use buffer::{FilePart, IoBuffer};
pub(crate) use features::own_pidfd;
pub use features::{Features, probe_userfaultfd};
pub(crate) use hugetlb::{check_hugetlb, check_pool};
pub(crate) use install::install;
pub(crate) use mapping::{Advice, BLOCK, Bytes, Mapping, PAGE, Protection, Span, discard_vectored};
pub use node::HostNode;
pub(crate) use node::on_node;
pub use pagemap::prepare_for_confinement;
pub(crate) use pagemap::{Pagemap, Wanted};
pub use region::HostRegion;
pub(crate) use ring::{AsyncReads, Ring, reads_async};
pub(crate) use split::SplitProbe;
pub(crate) use thp::Policy;
pub use uffd::FaultScope;
pub(crate) use uffd::{Event, Message, Partial, Traps, Uffd};
pub(crate) use usage::{core_of_this_thread, faults_of_this_thread, sleeps_of_this_thread};
