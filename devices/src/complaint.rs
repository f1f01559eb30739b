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

    pub(crate) fn warn(&self, message: Arguments<'_>) {
        let message = message.to_string();
        match self.count(&cause(&message)) {
            1 => tracing::warn!("{message}"),
            times if times.is_power_of_two() => tracing::warn!("{message} ({times} times)"),
            _ => {}
        }
    }
}

/// The device's name, and what follows it without its sectors, addresses and sizes.
fn cause(message: &str) -> String {
    let (device, rest) = message.split_once(": ").unwrap_or(("", message));
    let words = rest.split(' ').filter(|word| !word.contains(|letter: char| letter.is_ascii_digit()));
    Vec::from_iter([device].into_iter().chain(words)).join(" ")
}

/// Warns the 1st, 2nd, 4th, 8th... time that this place is reached for one cause, so that this hides no other.
macro_rules! complain {
    ($($message:tt)*) => {{
        static HERE: $crate::complaint::Complaints = $crate::complaint::Complaints::new();
        HERE.warn(format_args!($($message)*))
    }};
}

pub(crate) use complain;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_is_a_device_and_a_flaw_at_any_place() {
        assert_eq!(cause("disk 1: no room at sector 7: 0xf000"), cause("disk 1: no room at sector 88: 0x1"));
        assert_ne!(cause("disk 1: no room at sector 7"), cause("disk 2: no room at sector 7"));
        assert_ne!(cause("disk 1: no room at sector 7"), cause("disk 1: no medium at sector 7"));
    }

    #[test]
    fn i9_a_frequent_cause_hides_no_other_and_endless_causes_share_a_count() {
        let complaints = Complaints::new();
        assert_eq!(["full", "full", "changed", "full"].map(|cause| complaints.count(cause)), [1, 2, 1, 3]);
        let counts = Vec::from_iter((2..MAX_CAUSES + 3).map(|cause| complaints.count(&cause.to_string())));
        assert_eq!(counts[MAX_CAUSES - 3..], [1, 1, 2, 3]);
        assert_eq!(complaints.count("changed"), 2);
    }
}
