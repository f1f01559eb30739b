//! What stands between a Bellows monitor and its host. `docs/security.md` says what that is worth.
//!
//! | Module | Job |
//! |---|---|
//! | [`sandbox`] | Confines a process: starts its broker, and gives up paths and system calls |
//! | [`broker`] | Opens and commits files for a process that cannot |
//! | [`roles`] | The system calls of each kind of thread |
//! | [`relay`] | Sockets, FIFOs and locks that work from outside the emulated host too |
//! | [`socket`], [`folders`] | Unix sockets, the cache and the runtime folder |
//! | [`process`] | Signals, the terminal, the log, and what is removed at the end |
//! | [`files`], [`content`], [`poll`] | What is known of a file, of a memory file's content, and of a descriptor's readiness |
//!
//! Each module uses only those below it. This package serves the `bellows` command, and promises no stable API.

#![expect(missing_docs, reason = "it is internal, so comments are left for what a name cannot say")]

pub mod address;
pub mod broker;
pub mod content;
pub mod files;
pub mod folders;
pub mod poll;
pub mod process;
pub mod relay;
pub mod roles;
pub mod sandbox;
pub mod socket;
