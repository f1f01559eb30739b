//! Tells the guest of vCPUs that come and go. Its ACPI tables have the code for these five registers.
//!
//! The first so many vCPUs are the guest's. Any other stays until the guest has let go of it.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use vmm_sys_util::eventfd::EventFd;

use crate::Registers;
use crate::bus::{read_part, with_part};
use crate::saved::{self, RestoreError};

/// A read takes the next, or gives zero: a vCPU in the low half, and ACPI's notice above.
const NEWS: u64 = 0;
/// The guest writes a vCPU to the first, and the second says whether that is there.
const ASKED: u64 = 4;
const IS_THERE: u64 = 8;
/// It writes one that it has let go of.
const EJECTED: u64 = 12;
/// It writes news back once it has dealt with it, with a status other than zero in the last byte if that has failed.
const ANSWER: u64 = 16;

const DEVICE_CHECK: u32 = 1 << 16;
const EJECT_REQUEST: u32 = 3 << 16;

type OnChange = Box<dyn Fn(&BTreeSet<u32>) + Send + Sync>;

/// The controller.
pub struct VcpuHotplug {
    most: u32,
    line: EventFd,
    on_change: OnChange,
    state: Mutex<saved::VcpuHotplug>,
}

impl VcpuHotplug {
    /// For a guest that starts with `count` vCPUs, and has room for `most`. `on_change` hears at once, and after each change, which of
    /// those must not run.
    pub fn new(
        count: u32,
        most: u32,
        line: EventFd,
        on_change: impl Fn(&BTreeSet<u32>) + Send + Sync + 'static,
    ) -> Self {
        let state = saved::VcpuHotplug { requested: count, unplugged: (count..most).collect(), ..Default::default() };
        on_change(&state.unplugged);
        Self { most, line, on_change: Box::new(on_change), state: state.into() }
    }

    fn publish(&self, state: &saved::VcpuHotplug) {
        (self.on_change)(&state.unplugged);
        if !state.unread.is_empty() {
            // Fails only if the eventfd is full, and then an edge is on its way already.
            let _ = self.line.write(1);
        }
    }

    /// Asks the guest to have so many, also again. There must be room for them.
    pub fn request(&self, count: u32) {
        let state = &mut *self.state.lock();
        let beyond = state.unplugged.split_off(&count);
        state.offered.append(&mut std::mem::replace(&mut state.unplugged, beyond));
        let leaving = (count..self.most).filter(|vcpu| !state.unplugged.contains(vcpu));
        (state.requested, state.unread) = (count, state.offered.iter().copied().chain(leaving).collect());
        self.publish(state);
    }

    /// How many the guest has taken, and not let go of.
    pub fn plugged(&self) -> u32 {
        let state = self.state.lock();
        self.most - (state.unplugged.len() + state.offered.len()) as u32
    }

    /// Its state.
    pub fn save(&self) -> saved::VcpuHotplug {
        self.state.lock().clone()
    }

    /// Takes that over. The interrupt controllers must have their own state already.
    pub fn restore(&self, saved: &saved::VcpuHotplug) -> Result<(), RestoreError> {
        let saved::VcpuHotplug { requested, unplugged, offered, unread, .. } = saved;
        let fits = [unplugged, offered, unread].into_iter().flatten().all(|&vcpu| vcpu < self.most);
        let state = &mut *self.state.lock();
        if !fits || !unplugged.is_disjoint(offered) || *requested != state.requested {
            return Err(RestoreError::Impossible("set of vCPUs"));
        }
        *state = saved.clone();
        self.publish(state);
        Ok(())
    }

    fn eject(&self, vcpu: u32) {
        let state = &mut *self.state.lock();
        if vcpu < self.most {
            state.offered.remove(&vcpu);
            state.unread.remove(&vcpu);
            state.unplugged.insert(vcpu);
            self.publish(state);
        }
    }

    /// One that has gone although it is wanted comes back once the guest has seen it gone. Linux would otherwise take the ejection
    /// for failed, and leave the vCPU offline.
    fn is_there(&self, state: &mut saved::VcpuHotplug) -> bool {
        let vcpu = state.asked;
        let is_there = vcpu < self.most && !state.unplugged.contains(&vcpu);
        if vcpu < state.requested && state.unplugged.remove(&vcpu) {
            state.offered.insert(vcpu);
            state.unread.insert(vcpu);
            self.publish(state);
        }
        is_there
    }
}

impl Registers for VcpuHotplug {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let state = &mut *self.state.lock();
        let word = match offset {
            // They come from the bottom, and go from the top.
            NEWS if state.unread.first().is_some_and(|&vcpu| vcpu < state.requested) => {
                state.unread.pop_first().map(|vcpu| vcpu | DEVICE_CHECK)
            }
            NEWS => state.unread.pop_last().map(|vcpu| vcpu | EJECT_REQUEST),
            IS_THERE => Some(self.is_there(state).into()),
            _ => None,
        };
        read_part(word.unwrap_or(0), 0, data);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (offset, with_part(0, 0, data)) {
            (ASKED, vcpu) => self.state.lock().asked = vcpu,
            (EJECTED, vcpu) => self.eject(vcpu),
            (ANSWER, word) if word & !0xffff == DEVICE_CHECK => _ = self.state.lock().offered.remove(&(word & 0xffff)),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use vmm_sys_util::eventfd::EFD_NONBLOCK;

    use super::*;

    struct Bench {
        device: VcpuHotplug,
        held: Arc<Mutex<Vec<u32>>>,
    }

    impl Bench {
        fn new(count: u32) -> Self {
            let held = Arc::<Mutex<Vec<u32>>>::default();
            let theirs = held.clone();
            let note = move |unplugged: &BTreeSet<u32>| *theirs.lock() = unplugged.iter().copied().collect();
            Self { device: VcpuHotplug::new(count, 4, EventFd::new(EFD_NONBLOCK).unwrap(), note), held }
        }

        fn get(&self, offset: u64) -> u32 {
            let mut data = [0; 4];
            self.device.read(offset, &mut data);
            u32::from_le_bytes(data)
        }

        fn set(&self, offset: u64, word: u32) {
            self.device.write(offset, &word.to_le_bytes());
        }

        /// After an interrupt.
        fn news(&self) -> Vec<u32> {
            self.device.line.read().unwrap();
            std::iter::repeat_with(|| self.get(NEWS)).take_while(|&word| word != 0).collect()
        }

        fn standing(&self) -> (u32, Vec<u32>) {
            (self.device.plugged(), self.held.lock().clone())
        }
    }

    #[test]
    fn a_vcpu_counts_once_the_guest_has_taken_it_and_runs_until_the_guest_lets_go() {
        let bench = Bench::new(1);
        assert_eq!(bench.standing(), (1, vec![1, 2, 3]));
        bench.device.request(3);
        assert_eq!((bench.news(), bench.standing()), (vec![0x1_0001, 0x1_0002], (1, vec![3])));
        [0x1_0001, 0x101_0002].into_iter().for_each(|answer| bench.set(ANSWER, answer));
        assert_eq!(bench.standing(), (2, vec![3]));
        bench.device.request(1);
        assert_eq!((bench.news(), bench.standing()), (vec![0x3_0002, 0x3_0001], (2, vec![3])));
        [2, 1].into_iter().for_each(|vcpu| bench.set(EJECTED, vcpu));
        assert_eq!(bench.standing(), (1, vec![1, 2, 3]));
        let is_there = |vcpu| (bench.set(ASKED, vcpu), bench.get(IS_THERE)).1;
        assert_eq!([0, 1, 4].map(is_there), [1, 0, 0]);
    }

    #[test]
    fn i9_one_that_goes_unasked_is_offered_again_and_no_word_gets_the_guest_another() {
        let bench = Bench::new(2);
        for word in [4, u32::MAX, 0x1_0003, 1] {
            (0..20).for_each(|offset| bench.set(offset, word));
        }
        assert_eq!(bench.standing(), (1, vec![1, 2, 3]));
        assert_eq!([bench.get(IS_THERE), bench.get(IS_THERE)], [0, 1]);
        assert_eq!((bench.news(), bench.standing()), (vec![0x1_0001], (1, vec![2, 3])));
    }

    #[test]
    fn a_save_keeps_what_the_guest_has_yet_to_read_and_no_impossible_state_loads() {
        let (first, second) = (Bench::new(3), Bench::new(2));
        first.device.request(2);
        let saved = first.device.save();
        second.device.restore(&saved).unwrap();
        assert_eq!((second.news(), second.standing()), (vec![0x3_0002], (3, vec![3])));
        for (unplugged, offered) in [(3, 3), (4, 1)] {
            let wrong =
                saved::VcpuHotplug { unplugged: [unplugged].into(), offered: [offered].into(), ..saved.clone() };
            assert!(second.device.restore(&wrong).is_err());
        }
    }
}
