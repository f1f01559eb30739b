//! Breaks an invariant on purpose, so that a test can show that the stress run notices.
//!
//! Only a build with the `sabotage` feature reads `GUEST_MM_SABOTAGE`. In any other, this is no code.

use std::sync::LazyLock;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sabotage {
    /// Taking memory back leaves its discard pending.
    I2,
    /// A discard does not wait for a fill, and fills are slow.
    I3,
}

impl Sabotage {
    pub(crate) fn is_on(self) -> bool {
        static CHOSEN: LazyLock<Option<Sabotage>> =
            LazyLock::new(|| match &*std::env::var("GUEST_MM_SABOTAGE").ok()? {
                "I2" => Some(Sabotage::I2),
                "I3" => Some(Sabotage::I3),
                other => panic!("GUEST_MM_SABOTAGE is {other:?}, and can be I2 or I3"),
            });
        cfg!(feature = "sabotage") && *CHOSEN == Some(self)
    }

    pub(crate) fn dawdle(self) {
        if self.is_on() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
