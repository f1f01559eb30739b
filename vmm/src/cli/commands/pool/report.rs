//! What the pool tells of itself: as JSON, as a table, and for Prometheus.

use std::fmt;

use bellows_pool::{Standing, Survey};
use guest_mm::{AddressSpace, ByteSize};
use serde::{Deserialize, Serialize};

use super::member::Member;
use crate::api::Page;

#[derive(Deserialize, Serialize)]
struct Guest {
    id: String,
    api_sock: String,
    floor_bytes: u64,
    weight: u64,
    share_bytes: u64,
    private_bytes: u64,
    shared_bytes: u64,
    cold_bytes: u64,
    stall_us: u64,
    stalled: bool,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Report {
    budget_bytes: u64,
    /// The guests' private memory, the layers and the overhead.
    used_bytes: u64,
    layers_bytes: u64,
    overhead_bytes: u64,
    free_bytes: u64,
    guests: Vec<Guest>,
}

impl From<Survey<Member>> for Report {
    fn from(Survey { budget, layers, overhead, free, guests }: Survey<Member>) -> Self {
        let guest = |Standing { guest, terms, share, reading }: Standing<Member>| {
            let reading = reading.unwrap_or_default();
            Guest {
                id: guest.entry.id.clone(),
                api_sock: guest.entry.api_sock.to_string_lossy().into(),
                floor_bytes: terms.floor.max(AddressSpace::MIN_LIMIT).bytes(),
                weight: terms.weight.get().into(),
                share_bytes: share.bytes(),
                private_bytes: reading.private.bytes(),
                shared_bytes: reading.shared.bytes(),
                cold_bytes: reading.cold.bytes(),
                stall_us: reading.stalled.as_micros() as u64,
                stalled: reading.is_stuck,
            }
        };
        let guests = Vec::from_iter(guests.into_iter().map(guest));
        let [budget_bytes, layers_bytes, overhead_bytes, free_bytes] =
            [budget, layers, overhead, free].map(ByteSize::bytes);
        let used_bytes = layers_bytes + overhead_bytes + guests.iter().map(|it| it.private_bytes).sum::<u64>();
        Self { budget_bytes, used_bytes, layers_bytes, overhead_bytes, free_bytes, guests }
    }
}

impl Report {
    pub(super) fn summary(&self) -> String {
        let [budget, used, layers, overhead] =
            [self.budget_bytes, self.used_bytes, self.layers_bytes, self.overhead_bytes].map(ByteSize::new);
        format!(
            "pool: {} guests use {used} of {budget}, with {layers} of shared layers and {overhead} for their monitors",
            self.guests.len()
        )
    }

    pub(super) fn metrics(&self) -> String {
        let mut page = Page::new("bellows_pool");
        for (name, help, value) in [
            ("budget_bytes", "What the guests and their monitors may take.", self.budget_bytes),
            ("used_bytes", "What they take.", self.used_bytes),
            ("layers_bytes", "The layers that clones share, each counted once.", self.layers_bytes),
            ("overhead_bytes", "The allowance for the monitors.", self.overhead_bytes),
            ("free_bytes", "What is in no guest's share.", self.free_bytes),
            ("guests", "How many there are.", self.guests.len() as u64),
        ] {
            page.family(name, help, [([], value)]);
        }
        // An orchestrator's monitors may all have one id.
        let mut of_each = |name, help, figure: fn(&Guest) -> u64| {
            page.family(
                name,
                help,
                self.guests.iter().map(|it| ([("vm", &*it.id), ("api_sock", &it.api_sock)], figure(it))),
            );
        };
        of_each("guest_share_bytes", "What the guest may take.", |it| it.share_bytes);
        of_each("guest_floor_bytes", "The least of that.", |it| it.floor_bytes);
        of_each("guest_weight", "Its part beside other guests that stall.", |it| it.weight);
        of_each("guest_private_bytes", "What it takes.", |it| it.private_bytes);
        of_each("guest_shared_bytes", "What it has mapped of shared layers or of a memory file.", |it| it.shared_bytes);
        of_each("guest_cold_bytes", "Its memory in the cold store.", |it| it.cold_bytes);
        of_each("guest_stall_us_total", "How long it has waited for memory.", |it| it.stall_us);
        of_each("guest_stalled", "1 while its cold store has it paused.", |it| it.stalled.into());
        page.text
    }
}

impl fmt::Display for Report {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.guests.iter().map(|it| it.id.len()).fold("guest".len(), usize::max);
        let mut row = |name: &str, cells: [String; 7]| {
            writeln!(to, "{name:<width$}{}", String::from_iter(cells.map(|it| format!("{it:>11}"))))
        };
        row("guest", ["floor", "share", "private", "shared", "cold", "weight", "stalled"].map(String::from))?;
        for guest in &self.guests {
            let sizes =
                [guest.floor_bytes, guest.share_bytes, guest.private_bytes, guest.shared_bytes, guest.cold_bytes];
            let [floor, share, private, shared, cold] = sizes.map(|bytes| ByteSize::new(bytes).to_string());
            let stalled = if guest.stalled { "now".into() } else { format!("{:.1} s", guest.stall_us as f64 / 1e6) };
            row(&guest.id, [floor, share, private, shared, cold, guest.weight.to_string(), stalled])?;
        }
        to.write_str(&self.summary())
    }
}
