//! Session tokens. Each carries its own end, under a signature, so any number of them take no memory.

use std::io;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use ring::rand::SystemRandom;

pub(super) struct Tokens {
    key: hmac::Key,
    origin: Instant,
}

impl Tokens {
    pub(super) fn new() -> io::Result<Self> {
        let key = hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new());
        Ok(Self { key: key.map_err(|_| io::Error::other("the host gives no random bytes"))?, origin: Instant::now() })
    }

    fn millis(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.origin).as_millis() as u64
    }

    /// A number that differs from one VM to the next, and tells nothing of a token.
    pub(super) fn seed(&self) -> u64 {
        u64::from_le_bytes(*hmac::sign(&self.key, b"seed").as_ref().first_chunk().expect("a signature is longer"))
    }

    pub(super) fn issue(&self, now: Instant, life: Duration) -> String {
        let end = self.millis(now + life).to_le_bytes();
        BASE64_STANDARD.encode([&end, hmac::sign(&self.key, &end).as_ref()].concat())
    }

    pub(super) fn is_valid(&self, token: &[u8], now: Instant) -> bool {
        let bytes = BASE64_STANDARD.decode(token).unwrap_or_default();
        bytes.split_first_chunk().is_some_and(|(&end, signature)| {
            hmac::verify(&self.key, &end, signature).is_ok() && self.millis(now) < u64::from_le_bytes(end)
        })
    }
}
