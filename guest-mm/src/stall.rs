//! How the cold store fails.

use std::io;

use crate::Gpa;

/// Why the cold store cannot do what the guest needs. It is tried again until it can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Stall {
    /// Its file cannot grow. The pages that it would not take are still in memory.
    #[error("the cold store is full ({}): make space for it, or raise the limit", describe(*.0))]
    Full(i32),
    /// The same for any other error number.
    #[error("the cold store cannot be written ({}): repair its disk, or raise the limit", describe(*.0))]
    Unwritable(i32),
    /// The host cannot read a page's record.
    #[error("the cold store cannot be read for the page at {} ({}): repair its disk", .0, describe(*.1))]
    Unreadable(Gpa, i32),
    /// A page's record is missing, or fails its authentication. The guest is never given it.
    #[error("the cold store is damaged: its copy of the page at {0} is not what was written")]
    Damaged(Gpa),
}

fn describe(number: i32) -> io::Error {
    io::Error::from_raw_os_error(number)
}

impl Stall {
    pub(crate) fn of_write(error: io::Error) -> Self {
        match error.raw_os_error().unwrap_or(libc::ENOSPC) {
            number @ (libc::ENOSPC | libc::EDQUOT | libc::EFBIG) => Self::Full(number),
            number => Self::Unwritable(number),
        }
    }

    pub(crate) fn of_read(at: Gpa, error: &io::Error) -> Self {
        error.raw_os_error().map_or(Self::Damaged(at), |number| Self::Unreadable(at, number))
    }

    /// Whether more room in memory would end it.
    pub(crate) fn is_of_a_write(self) -> bool {
        matches!(self, Self::Full(_) | Self::Unwritable(_))
    }
}
