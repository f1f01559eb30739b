//! Warnings that a guest can cause at will, and that must not fill the log (I9).

use std::fmt::Arguments;

use parking_lot::Mutex;

/// So many causes are told apart at one place. Any more share one count.
const MAX_CAUSES: usize = 16;

/// How often one place in the code has been reached, for each cause.
pub(crate) struct Complaints(Mutex<(Vec<(String, u64)>, u64)>);

impl Complaints {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new((Vec::new(), 0)))
    }

    /// Counts `cause`, and says how often it has been met.
    fn count(&self, cause: &str) -> u64 {
        let (causes, others) = &mut *self.0.lock();
        if causes.len() < MAX_CAUSES && causes.iter().all(|(known, _)| known != cause) {
            causes.push((cause.into(), 0));
        }
        let times = causes.iter_mut().find(|(known, _)| known == cause).map_or(others, |(_, times)| times);
        *times += 1;
        *times
    }

    pub(crate) fn warn(&self, cause: Arguments<'_>, detail: Arguments<'_>) {
        let cause = cause.to_string();
        match self.count(&cause) {
            1 => tracing::warn!("{cause}{detail}"),
            times if times.is_power_of_two() => tracing::warn!("{cause}{detail} ({times} times)"),
            _ => {}
        }
    }
}

/// Warns the 1st, 2nd, 4th, 8th... time that this place has the same to say, so that one cause hides no other.
/// What differs from one time to the next, such as a sector, follows a semicolon.
macro_rules! complain {
    ($($cause:expr),+ ; $($detail:expr),+) => {{
        static HERE: $crate::complaint::Complaints = $crate::complaint::Complaints::new();
        HERE.warn(format_args!($($cause),+), format_args!($($detail),+))
    }};
    ($($cause:expr),+ $(,)?) => {
        complain!($($cause),+; "")
    };
}

pub(crate) use complain;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn i9_a_frequent_cause_hides_no_other_and_endless_causes_share_a_count() {
        let complaints = Complaints::new();
        assert_eq!(["full", "full", "changed", "full"].map(|cause| complaints.count(cause)), [1, 2, 1, 3]);
        let counts = Vec::from_iter((2..MAX_CAUSES + 3).map(|cause| complaints.count(&cause.to_string())));
        assert_eq!(counts[MAX_CAUSES - 3..], [1, 1, 2, 3]);
        assert_eq!(complaints.count("changed"), 2);
    }
}
