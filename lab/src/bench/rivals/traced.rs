//! The subjects on instrumented atomics.

#[path = "subjects.rs"]
#[allow(clippy::duplicate_mod, reason = "the same source on another crate")]
mod subjects;

use guest_mm_traced::trace::note_write;
use guest_mm_traced::{self as mm};
pub(crate) use subjects::*;
