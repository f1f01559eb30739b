//! Rate limits, as the sections of the devices hold them.

use std::time::Duration;

use bellows_devices::limiter::{Limits, Rate};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A bucket that starts full. A size or a refill time of zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TokenBucket {
    /// The tokens that it holds.
    pub size: u64,
    /// The milliseconds in which it fills from empty.
    pub refill_time: u64,
    /// Further tokens that are spent first, and never come back.
    pub one_time_burst: Option<u64>,
}

/// A request waits until both buckets have its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RateLimiter {
    /// A token for each byte.
    pub bandwidth: Option<TokenBucket>,
    /// A token for each request or frame.
    pub ops: Option<TokenBucket>,
}

impl TokenBucket {
    pub(crate) fn rate(self) -> Rate {
        Rate {
            size: self.size,
            refill: Duration::from_millis(self.refill_time),
            burst: self.one_time_burst.unwrap_or(0),
        }
    }
}

impl RateLimiter {
    pub(crate) fn limits(limiter: Option<Self>) -> Limits {
        let Self { bandwidth, ops } = limiter.unwrap_or_default();
        Limits { bytes: bandwidth.map(TokenBucket::rate), operations: ops.map(TokenBucket::rate) }
    }

    /// Replaces the buckets that `change` has.
    pub(crate) fn patch(limiter: &mut Option<Self>, change: Option<Self>) {
        let old = limiter.unwrap_or_default();
        let merge = |new: Self| Self { bandwidth: new.bandwidth.or(old.bandwidth), ops: new.ops.or(old.ops) };
        *limiter = change.map(merge).or(*limiter);
    }
}
