//! Arena calls, against an array with the state of each page of the pool.

use std::ops::Range;

use bellows_devices::Registers;
use bellows_devices::arena_calls::ArenaCalls;
use guest_mm::Extent;

use crate::Reached;
use crate::guest::{ARENAS, BLOCK, Guest, PAGE, POOL, RAM, pages, place};
use crate::input::Input;

const ALLOC: u64 = 1;
const MAP: u64 = 2;
const FREE: u64 = 3;
const PROTECT: u64 = 4;
const UNPROTECT: u64 = 5;
const UNANSWERED: u64 = u64::MAX;
const PAGES: usize = ((POOL.end - POOL.start) / PAGE) as usize;
/// The pages of each arena's own part.
const PART: usize = (BLOCK / PAGE) as usize;

struct Model {
    guest: Guest,
    pool: Vec<Option<Extent>>,
    /// The ranges of earlier calls, which later ones cut into.
    recent: Vec<Range<u64>>,
}

/// As indexes into the pool, if it is whole pages of that.
fn indexes(at: u64, size: u64) -> Option<Range<usize>> {
    let is_inside = POOL.contains(&at) && (1..=POOL.end - at).contains(&size) && (at | size).is_multiple_of(PAGE);
    is_inside.then(|| ((at - POOL.start) / PAGE) as usize..((at + size - POOL.start) / PAGE) as usize)
}

impl Model {
    fn choose(&self, input: &mut Input<'_>) -> [u64; 3] {
        let call = input.pick(&[ALLOC, ALLOC, MAP, FREE, FREE, PROTECT, UNPROTECT, 0]);
        let (mut at, mut size) =
            (POOL.start + input.below(PAGES as u64) * PAGE, input.pick(&[1, 2, 17, 512, 1300]) * PAGE);
        if call != ALLOC && !self.recent.is_empty() && !input.one_in(4) {
            let earlier = &self.recent[self.recent.len() - 1 - input.index(self.recent.len().min(8))];
            at = earlier.start + input.pick(&[0, 0, 1]) * PAGE;
            size = (earlier.end - at).saturating_sub(input.pick(&[0, 0, 1]) * PAGE);
        }
        [input.mostly(call, 32), input.mostly(at, 32), input.mostly(size, 16)]
    }

    fn alloc(&mut self, vcpu: usize, size: u64, reply: [u64; 3]) -> [u64; 3] {
        let (count, parts) = (size.div_ceil(PAGE) as usize, [vcpu * PART..(vcpu + 1) * PART, ARENAS * PART..PAGES]);
        let has_room =
            |part: &Range<usize>| self.pool[part.clone()].split(Option::is_some).any(|gap| gap.len() >= count);
        let Some(part) = parts.into_iter().find(has_room) else { return [3, reply[1], size] };
        let found = indexes(reply[1], count as u64 * PAGE).filter(|_| reply[0] == 0).expect("there is room");
        assert!(part.start <= found.start && found.end <= part.end, "{found:?} is not in {part:?}");
        assert!(self.pool[found.clone()].iter().all(Option::is_none), "{found:?} is handed out twice");
        self.pool[found].fill(Some(Extent::Ram));
        [0, reply[1], count as u64 * PAGE]
    }

    /// Returns the status.
    fn change(&mut self, call: u64, at: u64, size: u64) -> u64 {
        let Some(range) = indexes(at, size) else { return 2 };
        let range = &mut self.pool[range];
        match call {
            MAP if range.iter().any(Option::is_some) => return 4,
            PROTECT if !self.guest.can_protect() => return 6,
            FREE | PROTECT | UNPROTECT if range.contains(&None) => return 5,
            FREE => range.fill(None),
            PROTECT => range.fill(Some(Extent::ReadOnly)),
            _ => range.fill(Some(Extent::Ram)),
        }
        0
    }

    fn call(&mut self, vcpu: usize, doorbell: &ArenaCalls, input: &mut Input<'_>) {
        let (record, [call, at, size]) =
            (if input.one_in(16) { place(input) as u32 } else { 0x1000 }, self.choose(input));
        let record_at = u64::from(record);
        self.guest.write(record_at, [call, UNANSWERED, at, size].map(u64::to_le_bytes).as_flattened());
        doorbell.write(0, &record.to_le_bytes());
        let Some(bytes) = self.guest.read(record_at, 32) else { return input.reach("a record ignored") };
        let [echo, reply @ ..]: [u64; 4] = std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
        let expected = match call {
            0 => [0, POOL.start, POOL.end - POOL.start],
            ALLOC if size == 0 => [2, at, size],
            ALLOC => self.alloc(vcpu, size, reply),
            MAP..=UNPROTECT => [self.change(call, at, size), at, size],
            _ => [1, at, size],
        };
        assert_eq!((echo, reply), (call, expected), "call {call} at {at:#x} for {size:#x} bytes");
        let range = reply[1]..reply[1].wrapping_add(reply[2]);
        match (call, reply[0]) {
            (ALLOC | MAP, 0) => {
                [range.start, range.end - PAGE].into_iter().for_each(|page| self.guest.watch(page..page + PAGE));
                self.recent.push(range);
            }
            (FREE, 0) => self.guest.unwatch(range),
            _ => {}
        }
        input.reached.extend(match (call, reply[0]) {
            (FREE, 0) => Some("a free"),
            (PROTECT, 0) => Some("a protect"),
            (MAP, 0) => Some("a map"),
            (ALLOC, 3) => Some("no room"),
            _ => None,
        });
    }

    fn audit(&self) {
        self.guest.audit();
        let mut found = vec![None; PAGES];
        for (range, extent) in self.guest.space.extents() {
            indexes(range.start().get(), range.size().bytes()).into_iter().for_each(|it| found[it].fill(Some(extent)));
        }
        assert!(found == self.pool, "the address space does not have what the calls have said");
    }
}

/// Every call gets the model's answer, and what is mapped keeps its contents.
pub fn arena(bytes: &[u8]) -> Reached {
    let input = &mut Input::new(bytes);
    let mut model = Model { guest: Guest::new(input), pool: vec![None; PAGES], recent: Vec::new() };
    let doorbells: [_; ARENAS] =
        std::array::from_fn(|vcpu| ArenaCalls::new(model.guest.memory(vcpu), pages(&RAM), pages(&POOL)));
    while !input.is_empty() {
        let (vcpu, before) = (input.index(ARENAS), model.guest.picture());
        match input.below(32) {
            0..30 => model.call(vcpu, &doorbells[vcpu], input),
            30 => model.audit(),
            _ => {
                let (offset, mut data) = (input.below(4), [0; 4]);
                doorbells[vcpu].read(offset, &mut data[..input.pick(&[1, 2, 4])]);
                doorbells[vcpu].write(offset, &data[..input.pick(&[1, 2])]);
            }
        }
        model.guest.check_unchanged(before, &[]);
    }
    model.audit();
    std::mem::take(&mut input.reached)
}
