//! Orders and replies, and the words in which they cross into a guest.

use super::{PAGE, Phase, Round, Script};

/// Consecutive guest pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The first guest-physical address.
    pub start: u64,
    /// How many.
    pub pages: u64,
}

impl Span {
    /// So many pages, wherever they may be: the argument of [`Call::Alloc`].
    pub const fn of(pages: u64) -> Self {
        Self { start: 0, pages }
    }

    /// So many pages, from the page at position `first` on.
    pub const fn part(self, first: u64, pages: u64) -> Self {
        Self { start: self.start + first * PAGE, pages }
    }

    /// The address of each page.
    pub fn addresses(self) -> impl Iterator<Item = u64> {
        (0..self.pages).map(move |page| self.start + page * PAGE)
    }
}

/// A change of the memory map. The arena calls have their numbers of the ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// Where the pool is.
    Pool,
    /// Finds free pages and maps them.
    Alloc,
    /// Maps the given pages.
    Map,
    /// Unmaps them.
    Free,
    /// Forbids writes.
    Protect,
    /// Allows them again.
    Unprotect,
    /// Puts every other page into the balloon. This is no arena call, so a guest cannot make it.
    Inflate,
    /// Takes them out again.
    Deflate,
}

impl Call {
    const ALL: [Self; 8] =
        [Self::Pool, Self::Alloc, Self::Map, Self::Free, Self::Protect, Self::Unprotect, Self::Inflate, Self::Deflate];
}

/// Why an arena call was refused, as the ABI numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u64);

impl Status {
    /// No pool has a free range of that size.
    pub const NO_ROOM: Self = Self(3);
    /// Part of the range is mapped already.
    pub const ALLOCATED: Self = Self(4);
    /// The paging mode or the host cannot do it.
    pub const UNSUPPORTED: Self = Self(6);
    /// The host failed.
    pub const FAILED: Self = Self(8);
}

/// What the host wants of a vCPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Make one call.
    Call(Call, Span),
    /// Write the pattern of a stamp to every word.
    Fill(Span, u64),
    /// Compare every word with it. Stamp 0 stands for zeros.
    Check(Span, u64),
    /// Run one phase of a benchmark.
    Run(Round),
}

/// The range that an order was about, or what went wrong.
pub type Reply = Result<Span, OrderError>;

/// Why an order was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OrderError {
    /// A call failed.
    Refused(Call, Span, Status),
    /// A word is not what was written.
    Changed {
        /// Its guest-physical address.
        address: u64,
        /// What was written.
        expected: u64,
        /// What was read.
        found: u64,
    },
    /// It waited for a vCPU that has failed.
    Abandoned,
}

impl Order {
    /// Its form in a station.
    pub fn to_words(self) -> [u64; 6] {
        match self {
            Self::Call(call, span) => [0, span.start, span.pages, call as u64, 0, 0],
            Self::Fill(span, stamp) => [1, span.start, span.pages, stamp, 0, 0],
            Self::Check(span, stamp) => [2, span.start, span.pages, stamp, 0, 0],
            Self::Run(round) => [3, round.script as u64, round.phase as u64, round.steps, round.vcpus, round.pool],
        }
    }

    /// The reverse.
    pub fn from_words([kind, a, b, c, d, e]: [u64; 6]) -> Option<Self> {
        let span = Span { start: a, pages: b };
        Some(match kind {
            0 => Self::Call(*Call::ALL.get(c as usize)?, span),
            1 => Self::Fill(span, c),
            2 => Self::Check(span, c),
            3 => {
                let (script, phase) = (*Script::ALL.get(a as usize)?, *Phase::ALL.get(b as usize)?);
                Self::Run(Round { script, phase, steps: c, vcpus: d, pool: e })
            }
            _ => return None,
        })
    }

    /// The form of a reply. It starts with no kind of order, so a missing one is noticed.
    pub fn reply_to_words(reply: Reply) -> [u64; 6] {
        match reply {
            Ok(span) => [4, span.start, span.pages, 0, 0, 0],
            Err(OrderError::Refused(call, span, status)) => [5, span.start, span.pages, call as u64, status.0, 0],
            Err(OrderError::Changed { address, expected, found }) => [6, address, expected, found, 0, 0],
            Err(OrderError::Abandoned) => [7, 0, 0, 0, 0, 0],
        }
    }

    /// The reverse.
    pub fn reply_from_words([kind, a, b, c, d, _]: [u64; 6]) -> Option<Reply> {
        let span = Span { start: a, pages: b };
        Some(match kind {
            4 => Ok(span),
            5 => Err(OrderError::Refused(*Call::ALL.get(c as usize)?, span, Status(d))),
            6 => Err(OrderError::Changed { address: a, expected: b, found: c }),
            7 => Err(OrderError::Abandoned),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_order_and_reply_crosses_unchanged() {
        let span = Span { start: 1 << 32, pages: 7 };
        let rounds = Script::ALL.into_iter().flat_map(|script| {
            Phase::ALL.map(|phase| Order::Run(Round { script, phase, steps: 20, vcpus: 30, pool: 40 }))
        });
        let calls = Call::ALL.map(|call| Order::Call(call, span));
        for order in rounds.chain(calls).chain([Order::Fill(span, 9), Order::Check(span, 9)]) {
            let words = order.to_words();
            assert_eq!((Order::from_words(words), Order::reply_from_words(words)), (Some(order), None));
        }
        let changed = OrderError::Changed { address: 1, expected: 2, found: 3 };
        for reply in
            [Ok(span), Err(changed), Err(OrderError::Refused(Call::Free, span, Status(5))), Err(OrderError::Abandoned)]
        {
            assert_eq!(Order::reply_from_words(Order::reply_to_words(reply)), Some(reply));
        }
    }
}
