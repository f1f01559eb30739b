//! Offers a clone's identity to the agent, and learns when that has taken it.
//!
//! A guest may use the ports in any way, and holds up only its own console by it, for [`MOST_PRESSES`] intervals.

use std::collections::VecDeque;
use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use bellows_agent::protocol::{HOST_NAME_BYTES, IDENTITY, IDENTITY_PORTS, TICKET, mac_of_interface};
use bellows_devices::{Keyboard, Registers};
use parking_lot::{Condvar, Mutex};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Vm;
use super::control::Motion;
use crate::config::{MacAddress, VmConfig};
use crate::random::random;

/// The key is pressed again after this long, since a keyboard's driver that is still starting drops it.
const INTERVAL: Duration = Duration::from_millis(100);
/// After so many, nobody waits for the agent any more.
const MOST_PRESSES: u32 = 100;

/// What a snapshot keeps of a guest whose agent listens. The names of the fields are part of its format.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct AgentState {
    /// What the agent has yet to take.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    renewal: Option<Renewal>,
}

/// The time and random numbers, and with a host name all the rest too.
#[derive(Clone, Default, Deserialize, Serialize)]
struct Renewal {
    host_name: String,
    #[serde(with = "hex")]
    first_mac: [u8; 6],
}

impl AgentState {
    /// For a clone, which keeps its parent's names unless it gets a `host_name`. Its new addresses go into `config`.
    pub(crate) fn renew(
        &mut self,
        host_name: Option<&str>,
        first_mac: Option<[u8; 6]>,
        config: &mut VmConfig,
    ) -> io::Result<()> {
        let renewal = self.renewal.get_or_insert_default();
        let Some(host_name) = host_name else { return Ok(()) };
        const LOCAL_UNICAST: u8 = 0x02;
        let mut fresh: [u8; 6] = random()?;
        fresh[0] = LOCAL_UNICAST;
        *renewal = Renewal { host_name: host_name.into(), first_mac: first_mac.unwrap_or(fresh) };
        for (place, interface) in config.network_interfaces.iter_mut().enumerate() {
            interface.guest_mac = Some(MacAddress(mac_of_interface(renewal.first_mac, place)));
        }
        Ok(())
    }
}

/// How far a clone is with its identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum IdentityStatus {
    /// The guest has it.
    Taken,
    /// The guest is paused, or has not answered.
    Pending,
    /// The guest takes none, and keeps its parent's.
    Unsupported,
}

struct Offer {
    renewal: Renewal,
    ticket: NonZeroU32,
    /// The seed and the machine id, which no snapshot holds, so that each restore has its own.
    secrets: [u8; 48],
    unread: VecDeque<u8>,
    presses: u32,
    pressed_at: Instant,
}

impl Offer {
    /// As [`IDENTITY`] gives it.
    fn record(&self) -> VecDeque<u8> {
        let now = UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64).to_le_bytes();
        let name = self.renewal.host_name.bytes().take(HOST_NAME_BYTES);
        now.into_iter().chain(self.secrets).chain(self.renewal.first_mac).chain(name).collect()
    }
}

#[derive(Default)]
struct State {
    listens: bool,
    has_had_offer: bool,
    offer: Option<Offer>,
}

pub(super) struct Identity {
    state: Mutex<State>,
    taken: Condvar,
    keyboard: Arc<Keyboard>,
}

impl Identity {
    pub(super) fn new(keyboard: Arc<Keyboard>) -> Self {
        Self { state: Mutex::default(), taken: Condvar::new(), keyboard }
    }

    /// Has the agent read its ports, if one listens.
    pub(super) fn rouse_agent(&self) {
        if self.state.lock().listens {
            self.keyboard.press_f12_if_idle();
        }
    }

    /// `None` if no agent listens.
    pub(super) fn save(&self) -> Option<AgentState> {
        let state = self.state.lock();
        state.listens.then(|| AgentState { renewal: state.offer.as_ref().map(|offer| offer.renewal.clone()) })
    }

    /// The keyboard must have its own saved state by now.
    pub(super) fn restore(&self, saved: &AgentState) -> io::Result<()> {
        let mut state = self.state.lock();
        state.listens = true;
        if let Some(renewal) = saved.renewal.clone() {
            // Neither all zeros nor all ones.
            let ticket = NonZeroU32::MIN | u32::from_le_bytes(random()?) >> 1;
            let (unread, pressed_at) = (VecDeque::new(), Instant::now());
            state.offer = Some(Offer { renewal, ticket, secrets: random()?, unread, presses: 0, pressed_at });
            state.has_had_offer = true;
            self.keyboard.press_f12_if_idle();
        }
        Ok(())
    }

    /// Whether the agent is still to be waited for. If the guest `is_running`, this reminds it.
    fn is_awaited(&self, state: &mut State, is_running: bool) -> bool {
        let Some(offer) = state.offer.as_mut().filter(|offer| offer.presses < MOST_PRESSES) else { return false };
        if is_running && offer.pressed_at.elapsed() >= INTERVAL {
            (offer.presses, offer.pressed_at) = (offer.presses + 1, Instant::now());
            self.keyboard.press_f12_if_idle();
            if offer.presses == MOST_PRESSES {
                let waited = INTERVAL * MOST_PRESSES;
                tracing::warn!(
                    "the guest's init has not answered in {waited:?}, so it still has its parent's identity"
                );
            }
        }
        true
    }
}

impl Registers for Identity {
    fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        match (IDENTITY_PORTS.start + offset as u16, &mut self.state.lock().offer) {
            (TICKET, Some(offer)) if data.len() == 4 => {
                offer.unread = offer.record();
                data.copy_from_slice(&offer.ticket.get().to_le_bytes());
            }
            (IDENTITY, Some(offer)) => data.fill_with(|| offer.unread.pop_front().unwrap_or(0)),
            _ => {}
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if IDENTITY_PORTS.start + offset as u16 == TICKET {
            let mut state = self.state.lock();
            state.listens = true;
            state.offer.take_if(|offer| data == offer.ticket.get().to_le_bytes());
            self.taken.notify_all();
        }
    }
}

impl Vm {
    /// Whether input must still wait after `patience`, because the guest is about to take a new identity.
    pub(super) fn awaits_identity(&self, patience: Duration) -> bool {
        let (is_running, mut state) = (self.control.is_running(), self.identity.state.lock());
        self.identity.is_awaited(&mut state, is_running)
            && self.identity.taken.wait_while_for(&mut state, |state| state.offer.is_some(), patience).timed_out()
    }

    /// Waits until that is over, or until the guest has been paused, has stalled or has ended. It outlasts a hold.
    pub(crate) fn await_identity(&self) -> IdentityStatus {
        loop {
            let (motion, mut state) = (self.control.motion(), self.identity.state.lock());
            if motion == Motion::Stopped || !self.identity.is_awaited(&mut state, motion == Motion::Running) {
                return match *state {
                    State { has_had_offer: false, .. } => IdentityStatus::Unsupported,
                    State { offer: Some(_), .. } => IdentityStatus::Pending,
                    State { offer: None, .. } => IdentityStatus::Taken,
                };
            }
            self.identity.taken.wait_for(&mut state, INTERVAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use vmm_sys_util::eventfd::EventFd;

    use super::*;

    fn device(saved: Option<&AgentState>) -> Identity {
        let device = Identity::new(Arc::new(Keyboard::new(EventFd::new(0).unwrap(), || {})));
        saved.inspect(|saved| device.restore(saved).unwrap());
        device
    }

    fn cloned(parent: &Identity, host_name: Option<&str>) -> Identity {
        let mut saved = parent.save().unwrap();
        saved.renew(host_name, None, &mut VmConfig::default()).unwrap();
        device(Some(&saved))
    }

    fn read<const BYTES: usize>(device: &Identity, port: u16) -> [u8; BYTES] {
        let mut bytes = [0xff; BYTES];
        device.read((port - IDENTITY_PORTS.start).into(), &mut bytes);
        bytes
    }

    /// The ticket, the secrets and the start of the name.
    fn offered(device: &Identity) -> ([u8; 4], [u8; 48], [u8; 4]) {
        let (ticket, _time) = (read(device, TICKET), read::<8>(device, IDENTITY));
        let (secrets, _mac) = (read(device, IDENTITY), read::<6>(device, IDENTITY));
        (ticket, secrets, read(device, IDENTITY))
    }

    #[test]
    fn an_identity_is_owed_through_saves_and_forks_until_its_own_ticket_comes_back() {
        let parent = device(None);
        assert!(parent.save().is_none());
        parent.write(0, &[0; 4]);
        assert_eq!((offered(&parent).0, offered(&cloned(&parent, None)).2), ([0; 4], [0; 4]));

        let child = cloned(&parent, Some("vm2"));
        let (ticket, secrets, name) = offered(&child);
        for next in [device(child.save().as_ref()), cloned(&child, None)] {
            next.write(0, &ticket);
            let (own_ticket, own_secrets, own_name) = offered(&next);
            assert!(own_ticket != ticket && own_secrets != secrets && own_name == *b"vm2\0" && name == own_name);
            assert!(next.is_awaited(&mut next.state.lock(), true));
            next.write(0, &own_ticket);
            assert!(!next.is_awaited(&mut next.state.lock(), true) && next.save().unwrap().renewal.is_none());
        }
    }

    #[test]
    fn i9_an_agent_that_never_answers_is_given_up_but_not_during_a_pause() {
        let device = cloned(&device(Some(&AgentState::default())), Some("vm2"));
        let intervals_awaited = |is_running| {
            let state = &mut *device.state.lock();
            let after_an_interval = |_: &u32| {
                state.offer.as_mut().unwrap().pressed_at -= INTERVAL;
                device.is_awaited(state, is_running)
            };
            (0..2 * MOST_PRESSES).take_while(after_an_interval).count() as u32
        };
        assert_eq!([false, true].map(intervals_awaited), [2 * MOST_PRESSES, MOST_PRESSES]);
        let mut keys = [[0xff]; 4];
        keys.iter_mut().for_each(|key| device.keyboard.read(0, key));
        assert_eq!(keys.as_flattened(), [0x07, 0xf0, 0x07, 0], "presses do not pile up");
    }
}
