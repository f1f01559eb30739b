//! How large a guest should be, from what it says that it has to spare.
//!
//! The aim is twice a *reserve* to spare, and a *lead* for what it is about to allocate. Below one reserve and the
//! lead the guest gets that at once. It gives memory back only after it has had a reserve more than the aim for a
//! *calm*. So nothing happens in a wide band around the aim, and a shrink that has to be undone soon doubles the calm.

use std::time::Duration;

use guest_mm::ByteSize;

const LEAST_RESERVE: ByteSize = ByteSize::from_mib(64);
/// The lead covers so long of the guest's present rate of allocation.
const LOOK_AHEAD: Duration = Duration::from_secs(2);
/// Under a limit, the lead is at most this or half of what is used. Eviction soon slows a burst down there, and
/// memory that the guest does not need only fills with page cache.
const LIMITED_LEAD: ByteSize = ByteSize::from_mib(128);
/// The time over which that rate is smoothed.
const SMOOTHING: Duration = Duration::from_millis(500);
const SHORTEST_CALM: Duration = Duration::from_secs(10);
const LONGEST_CALM: Duration = Duration::from_secs(640);
/// Near the limit, the calm is shorter by this factor.
const HASTE: u32 = 5;
/// A shrink takes a quarter of the surplus, or at least so much, at such intervals.
const LEAST_STEP: ByteSize = ByteSize::from_mib(32);
const BETWEEN_STEPS: Duration = Duration::from_secs(2);
/// The guest hears of an unplug so long before, and stops counting on that memory.
const NOTICE: Duration = Duration::from_secs(1);

/// What the guest is asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Setting {
    pub(super) plugged: ByteSize,
    /// The part of the balloon that is there for the limit, beyond what its owner has asked for.
    pub(super) squeeze: ByteSize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    /// Since any fixed moment.
    pub(super) time: Duration,
    pub(super) setting: Setting,
    /// Whether the guest has done all of that.
    pub(super) is_reached: bool,
    /// Its balloon was on its way, so what it uses is known only roughly.
    pub(super) is_blurred: bool,
    /// What it will have available once it has.
    pub(super) spare: ByteSize,
    pub(super) used: ByteSize,
    /// Up to so much may have counted as used only because the guest was reporting it as free.
    pub(super) reported: ByteSize,
    /// Its host memory is close to the limit.
    pub(super) is_pressed: bool,
}

/// What may be changed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Means {
    /// With auto size, the most that can be plugged, and the unit.
    pub(super) hotplug: Option<(ByteSize, ByteSize)>,
    /// Where the balloon may be used, the guest's size with nothing plugged or squeezed, and the limit.
    pub(super) balloon: Option<(ByteSize, ByteSize)>,
    pub(super) is_limited: bool,
}

impl Means {
    /// A guest is not squeezed to below the limit.
    pub(super) fn most_squeeze(self, plugged: ByteSize) -> ByteSize {
        self.balloon.map_or(ByteSize::ZERO, |(base, limit)| base.saturating_add(plugged).saturating_sub(limit))
    }
}

pub(super) struct Policy {
    last: Option<Reading>,
    /// How much more that had in use than the one before.
    rise: ByteSize,
    /// In bytes a second.
    rate: f64,
    calm: Duration,
    /// Since when there has been too much to spare.
    ample_since: Option<Duration>,
    /// The latest step of a shrink, and whether that is still going on.
    shrink: Option<(Duration, bool)>,
    /// Since when the next unplug has been announced.
    notice: Option<Duration>,
    assured: Option<ByteSize>,
    is_biding: bool,
}

fn times(size: ByteSize, factor: u64) -> ByteSize {
    ByteSize::new(size.bytes().saturating_mul(factor))
}

impl Policy {
    pub(super) fn new() -> Self {
        Self {
            last: None,
            rise: ByteSize::ZERO,
            rate: 0.0,
            calm: SHORTEST_CALM,
            ample_since: None,
            shrink: None,
            notice: None,
            assured: None,
            is_biding: false,
        }
    }

    /// All that the guest may count on of its available memory, while some is about to be unplugged.
    pub(super) fn assured(&self) -> Option<ByteSize> {
        self.assured
    }

    /// Whether the latest reading would lead to a shrink once the calm is over.
    pub(super) fn is_biding(&self) -> bool {
        self.is_biding
    }

    fn lead(&mut self, now: Reading, means: Means) -> ByteSize {
        let last = self.last.replace(now).filter(|last| !last.is_blurred && !now.is_blurred);
        let gain = last.map_or(0.0, |last| now.used.bytes() as f64 - last.used.bytes() as f64);
        let elapsed = last.map_or(SMOOTHING, |last| now.time - last.time);
        self.rate = (self.rate * SMOOTHING.as_secs_f64() + gain).max(0.0) / (SMOOTHING + elapsed).as_secs_f64();
        let lead = ByteSize::new((self.rate * LOOK_AHEAD.as_secs_f64()) as u64);
        if means.is_limited { lead.min(LIMITED_LEAD.max(ByteSize::new(now.used.bytes() / 2))) } else { lead }
    }

    pub(super) fn decide(&mut self, mut now: Reading, means: Means) -> Setting {
        let last = self.last.filter(|last| now.time - last.time <= SHORTEST_CALM);
        if last.is_none() {
            // Nothing is known of a time without readings.
            self.rest();
            if now.reported > ByteSize::ZERO && now.spare.saturating_add(now.reported) >= LEAST_RESERVE {
                return now.setting;
            }
        }
        // A sudden rise that a report could explain is reason neither to grow nor to shrink.
        let rise = last.map_or(ByteSize::ZERO, |last| now.used.saturating_sub(last.used));
        let doubtful = rise.saturating_sub(self.rise).min(now.reported);
        self.rise = rise.saturating_sub(doubtful);
        (now.used, now.spare) = (now.used.saturating_sub(doubtful), now.spare.saturating_add(doubtful));
        let reserve = LEAST_RESERVE.max(ByteSize::new(now.used.bytes() / 8));
        let least = reserve.saturating_add(self.lead(now, means));
        let aim = least.saturating_add(reserve);
        let is_shrinking = self.shrink.is_some_and(|(_, goes_on)| goes_on);
        if now.spare <= if is_shrinking { aim } else { aim.saturating_add(least) } {
            self.rest();
        } else {
            self.ample_since.get_or_insert(now.time);
        }
        let next = if now.spare < least {
            self.grow(now, means, aim.saturating_sub(now.spare))
        } else if doubtful > ByteSize::ZERO {
            now.setting
        } else {
            self.shrink(now, means, aim)
        };
        self.is_biding =
            self.ample_since.is_some() && now.is_reached && Self::step_down(now, means, aim) != now.setting;
        let unplugs = self.notice.is_some() || next.plugged < now.setting.plugged;
        self.assured = if unplugs { Some(times(reserve, 2)) } else { (!now.is_reached).then_some(now.spare.max(aim)) };
        next
    }

    fn rest(&mut self) {
        (self.ample_since, self.notice) = (None, None);
        self.shrink.iter_mut().for_each(|(_, goes_on)| *goes_on = false);
    }

    fn grow(&mut self, now: Reading, means: Means, by: ByteSize) -> Setting {
        if let Some((at, _)) = self.shrink.take() {
            let calm = if now.time - at < 6 * self.calm { self.calm * 2 } else { self.calm / 2 };
            self.calm = calm.clamp(SHORTEST_CALM, LONGEST_CALM);
        }
        let Setting { plugged, squeeze } = now.setting;
        let wanted = plugged.saturating_add(by.saturating_sub(squeeze));
        let fit =
            |(most, unit): (ByteSize, ByteSize)| ByteSize::new(wanted.min(most).bytes().next_multiple_of(unit.bytes()));
        Setting {
            plugged: means.hotplug.map_or(plugged, fit),
            squeeze: ByteSize::from_mib(squeeze.saturating_sub(by).mib()),
        }
    }

    fn shrink(&mut self, now: Reading, means: Means, aim: ByteSize) -> Setting {
        let calm = if now.is_pressed { self.calm / HASTE } else { self.calm };
        let is_due_at = |time: Duration| {
            now.is_reached
                && self.ample_since.is_some_and(|since| time - since >= calm)
                && self.shrink.is_none_or(|(at, _)| time - at >= BETWEEN_STEPS)
        };
        let next = Self::step_down(now, means, aim);
        let is_unplug_near = next.plugged < now.setting.plugged && is_due_at(now.time + NOTICE);
        self.notice = is_unplug_near.then(|| self.notice.unwrap_or(now.time));
        if !is_due_at(now.time) || self.notice.is_some_and(|since| now.time - since < NOTICE) {
            return now.setting;
        }
        if next != now.setting {
            (self.shrink, self.notice) = (Some((now.time, true)), None);
        } else if self.shrink.is_some_and(|(_, goes_on)| goes_on) {
            self.rest();
        }
        next
    }

    fn step_down(now: Reading, means: Means, aim: ByteSize) -> Setting {
        let (surplus, mut next) = (now.spare.saturating_sub(aim), now.setting);
        let step =
            if now.is_pressed { surplus } else { ByteSize::new(surplus.bytes() / 4).max(LEAST_STEP).min(surplus) };
        if let Some((_, unit)) = means.hotplug {
            // A unit that is larger than a step goes when the surplus covers it.
            let units = (step.bytes() / unit.bytes()).max((surplus >= unit).into());
            next.plugged = next.plugged.saturating_sub(times(unit, units));
        }
        if now.is_pressed {
            let rest = ByteSize::from_mib(step.saturating_sub(now.setting.plugged.saturating_sub(next.plugged)).mib());
            next.squeeze = next.squeeze.saturating_add(rest).min(means.most_squeeze(next.plugged));
        }
        next
    }
}

#[cfg(test)]
#[path = "policy_tests.rs"]
mod tests;
