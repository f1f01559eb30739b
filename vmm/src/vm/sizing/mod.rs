//! The governor, which sizes the guest by its balloon statistics, for auto size and on the way to a limit. It only asks, and no
//! fault waits for it (I7).
//!
//! It is on call. Without auto size it rests while the guest's memory does, until a fill, a resume or a new setting.

mod alarm;
mod policy;
mod room;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_confine::roles::{self, Role};
use bellows_devices::balloon::Balloon;
use bellows_devices::mem::Hotplug;
use bellows_on_call::{Duty, Next, OnCall};
use guest_mm::{AddressSpace, ByteSize};
use parking_lot::Mutex;

use super::Vm;
use super::control::Control;
use super::identity::Identity;
use super::pause::RunState;
use crate::Error;
use crate::config::VmConfig;
use crate::error::host_call;
use policy::{Means, Policy, Reading, Setting};
use room::Room;

pub(super) use alarm::Alarm;
pub(super) use room::RoomPort;

const TICK: Duration = Duration::from_millis(200);
/// How long a guest near its limit is watched after its memory has last changed.
const QUIET: Duration = Duration::from_secs(5);
/// After meeting a busy page, Linux puts an unplug off for a minute or more unless it is asked again.
const NUDGE: Duration = Duration::from_secs(10);

/// Dropping it waits for the governor, which goes on until the VM has ended.
pub(super) struct Handle {
    alarm: Arc<Alarm>,
    _on_call: OnCall,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.alarm.ring();
    }
}

/// How things stood when the guest was asked for its statistics.
#[derive(Clone, Copy)]
struct Question {
    at: Instant,
    plugged: ByteSize,
    ballooned: ByteSize,
}

struct Governor {
    run_state: Arc<RunState>,
    config: Arc<Mutex<VmConfig>>,
    control: Arc<Control>,
    space: Arc<AddressSpace>,
    balloon: Arc<Balloon>,
    hotplug: Option<Hotplug>,
    room: Arc<RoomPort>,
    identity: Arc<Identity>,
    policy: Policy,
    started: Instant,
    question: Option<Question>,
    /// When the hotplug memory last changed, or was asked to.
    moved: (Instant, ByteSize),
    /// The same for the guest's own memory on the host.
    stirred: (Instant, ByteSize),
}

fn owners_target(config: &VmConfig) -> ByteSize {
    ByteSize::from_mib(config.balloon.map_or(0, |balloon| balloon.amount_mib))
}

impl Vm {
    /// Takes a governor on, if `config` has a use for one and there is none.
    pub(super) fn govern(&self, config: &VmConfig) -> Result<(), Error> {
        let mut handle = self.governor.lock();
        let has_work = |balloon: &Arc<Balloon>| {
            // A saved guest may come with what was squeezed for a limit that it no longer has.
            config.memory.auto_size || config.memory.limit().is_some() || balloon.target() > owners_target(config)
        };
        let balloon = self.devices.balloon.clone().filter(|_| handle.is_none() && config.has_statistics());
        let Some(balloon) = balloon.filter(has_work) else { return Ok(()) };
        let mut governor = Governor {
            run_state: self.run_state.clone(),
            config: self.config.clone(),
            control: self.control.clone(),
            space: self.space.clone(),
            balloon,
            hotplug: self.devices.hotplug.clone(),
            room: self.devices.room.clone(),
            identity: self.identity.clone(),
            policy: Policy::new(),
            started: Instant::now(),
            question: None,
            moved: (Instant::now(), ByteSize::ZERO),
            stirred: (Instant::now(), ByteSize::ZERO),
        };
        let alarm = self.run_state.alarm.clone();
        let take_on = || {
            let (sources, prepare) = (vec![alarm.open()?], Box::new(|| roles::assume_on_call(Role::Governor)));
            let duty = Duty { name: "governor".into(), sources, due: Some(Instant::now()), may_block: false, prepare };
            duty.take_on(move |patience| governor.work(patience))
        };
        *handle = Some(Handle { _on_call: take_on().map_err(host_call("start the governor"))?, alarm });
        Ok(())
    }
}

impl Governor {
    fn work(&mut self, patience: Duration) -> Next {
        let alarm = self.run_state.alarm.clone();
        while !self.control.has_ended() {
            // A ring earns a further tick, so a stream of faults rings only as often as it ticks.
            let was_rung = alarm.take();
            if was_rung {
                self.stirred.0 = Instant::now();
            }
            if self.tick() || was_rung {
                if patience.is_zero() {
                    return Next::Rest(Some(Instant::now() + TICK));
                }
                alarm.wait(TICK);
            } else {
                // Its answer would be old by the next tick.
                self.question = None;
                self.space.watch_for_a_fill();
                if !alarm.wait(patience) {
                    return Next::Rest(None);
                }
            }
        }
        Next::Done
    }

    /// Says whether another is due.
    fn tick(&mut self) -> bool {
        let (run_state, config) = (self.run_state.clone(), self.config.clone());
        // A save must find the devices as the pause has left them.
        let order = run_state.order.try_lock();
        if !self.control.is_running() {
            return false;
        }
        // Their holders may wait for other work that is on call.
        let Some((_running, config)) = order.zip(config.try_lock()) else { return true };
        if !self.balloon.is_driven() {
            self.question = None;
            return config.memory.auto_size;
        }
        let (owners, limit) = (owners_target(&config), config.memory.limit());
        let hotplug = config.hotplug.filter(|_| config.memory.auto_size && self.hotplug.iter().all(Hotplug::is_driven));
        let means = Means {
            hotplug: hotplug.map(|it| (ByteSize::from_mib(it.total_size_mib), ByteSize::from_mib(it.block_size_mib))),
            // A guest that cannot take its pages back unasked could be killed between two ticks.
            balloon: limit
                .filter(|_| self.balloon.yields())
                .map(|limit| (config.boot_size().saturating_sub(owners), limit)),
            is_limited: limit.is_some(),
        };
        let setting = Setting {
            plugged: self.hotplug.as_ref().map_or(ByteSize::ZERO, Hotplug::requested),
            squeeze: self.balloon.goal().saturating_sub(owners),
        };
        let stats = limit.and_then(|_| self.space.stats().ok()).unwrap_or_default();
        let own = stats.resident.saturating_sub(stats.shared).saturating_add(stats.cold);
        let is_pressed = limit.is_some_and(|limit| own.bytes() > limit.bytes() / 4 * 3);
        if std::mem::replace(&mut self.stirred.1, own) != own {
            self.stirred.0 = Instant::now();
        }
        // A question would only bring a hibernating guest's pages back.
        let is_asleep = self.space.is_hibernating() && !config.memory.auto_size;
        let reading = self.read(setting, is_pressed).inspect(|reading| tracing::trace!("{reading:?}"));
        let mut next = reading.map_or(setting, |reading| self.policy.decide(reading, means));
        next.squeeze = next.squeeze.min(means.most_squeeze(next.plugged));
        // The second holds once the guest has taken pages back by itself.
        let target = owners.saturating_add(next.squeeze);
        if next.squeeze != setting.squeeze || self.balloon.target() > target {
            self.balloon.set_target(target);
        }
        self.room.announce(self.room(&config));
        if means.hotplug.is_some() {
            self.ask_hotplug(next.plugged);
            self.room.is_news().then(|| self.identity.rouse_agent());
        }
        if next != setting {
            self.stirred.0 = Instant::now();
            tracing::debug!(
                "asked the guest for {} of hotplug memory, and {} for the limit",
                next.plugged,
                next.squeeze
            );
        }
        let has_a_say =
            means.hotplug.is_some() || next.squeeze > ByteSize::ZERO || is_pressed && means.balloon.is_some();
        if has_a_say && !is_asleep && self.question.is_none() {
            self.question =
                Some(Question { at: Instant::now(), plugged: self.plugged(), ballooned: self.balloon.actual() });
            self.balloon.ask_for_statistics();
        }
        let is_answering = self.question.is_some_and(|question| question.at.elapsed() < QUIET);
        let has_more_to_do = self.stirred.0.elapsed() < QUIET || self.policy.is_biding() && is_answering;
        config.memory.auto_size || has_a_say && !is_asleep && has_more_to_do
    }

    fn room(&self, config: &VmConfig) -> Room {
        let Some(hotplug) = config.hotplug.filter(|_| config.memory.auto_size) else { return Room::Fixed };
        match self.policy.assured() {
            None if self.plugged().mib() >= hotplug.total_size_mib => Room::Full,
            assured => Room::Elastic(assured),
        }
    }

    fn plugged(&self) -> ByteSize {
        self.hotplug.as_ref().map_or(ByteSize::ZERO, Hotplug::plugged)
    }

    /// The answer to the last question, once it has come.
    fn read(&mut self, setting: Setting, is_pressed: bool) -> Option<Reading> {
        let (statistics, goal) = (self.balloon.statistics(), self.balloon.goal());
        let then = self.question.take_if(|question| statistics.age().is_some_and(|age| age < question.at.elapsed()))?;
        let figure =
            |wanted| statistics.iter().find(|&(name, _)| name == wanted).map(|(_, bytes)| ByteSize::new(bytes));
        let (total, available) = (figure("total_memory")?, figure("available_memory")?);
        // Linux leaves a balloon that yields in its total.
        let total = total.saturating_sub(if self.balloon.yields() { then.ballooned } else { ByteSize::ZERO });
        let (gains, losses) = ([available, setting.plugged, then.ballooned], [then.plugged, goal]);
        let sum = |sizes: &[ByteSize]| sizes.iter().fold(ByteSize::ZERO, |sum, &size| sum.saturating_add(size));
        Some(Reading {
            time: self.started.elapsed(),
            setting,
            is_reached: (then.plugged, then.ballooned) == (setting.plugged, goal),
            is_blurred: then.ballooned != goal || self.balloon.actual() != goal,
            spare: sum(&gains).saturating_sub(sum(&losses)),
            used: total.saturating_sub(available),
            reported: self.balloon.largest_report(),
            is_pressed,
        })
    }

    fn ask_hotplug(&mut self, size: ByteSize) {
        let Some(hotplug) = &self.hotplug else { return };
        let plugged = hotplug.plugged();
        let asks = size != hotplug.requested() || size != plugged && self.moved.0.elapsed() > NUDGE;
        if asks {
            hotplug.request(size);
        }
        if asks || plugged != self.moved.1 {
            self.moved = (Instant::now(), plugged);
        }
    }
}
