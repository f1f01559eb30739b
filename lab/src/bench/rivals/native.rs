//! The subjects as they ship.

#[path = "subjects.rs"]
mod subjects;

use guest_mm as mm;
pub(crate) use subjects::*;

fn note_write<T>(_: &T) {}
