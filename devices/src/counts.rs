//! What devices count, under the names that Firecracker's metrics have.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Totals since the start, by name.
pub type Counts = Vec<(&'static str, u64)>;

/// One total. It is `Relaxed` throughout, since only reports depend on it.
#[derive(Debug, Default)]
pub struct Count(AtomicU64);

impl Count {
    /// Raises it.
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    /// Reads it.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Declares a struct of [`Count`]s, which are reported under the names of their fields.
macro_rules! counts {
    ($name:ident { $($field:ident),* $(,)? }) => {
        #[derive(Default)]
        struct $name {
            $($field: $crate::Count),*
        }

        impl $name {
            fn read(&self) -> $crate::Counts {
                vec![$((stringify!($field), self.$field.get())),*]
            }
        }
    };
}

pub(crate) use counts;
