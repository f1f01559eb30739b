//! The PCI bus in ACPI's words, with slots whose functions come and go.

use std::ops::Range;

use acpi_tables::aml::{self, FieldAccessType, FieldEntry, FieldLockRule, FieldUpdateRule};

use super::{Encoded, bytes, event_device};
use crate::layout;

const BRIDGE: &str = "\\_SB_.PCI0";
/// All but the host bridge's own.
const SLOTS: Range<u32> = 1..32;
const DEVICE_CHECK: u8 = 1;
const EJECT_REQUEST: u8 = 3;

fn for_each_slot(code: impl Fn(u32) -> Vec<u8>) -> Encoded {
    Encoded(SLOTS.flat_map(code).collect())
}

fn in_the_bridge(name: &str) -> aml::Path {
    aml::Path::new(&format!("{BRIDGE}.{name}"))
}

fn name_of(slot: u32) -> String {
    format!("S{slot:03}")
}

fn slot(slot: u32) -> Vec<u8> {
    bytes(&aml::Device::new(
        name_of(slot).as_str().into(),
        vec![
            &aml::Name::new("_ADR".into(), &(slot << 16)),
            &aml::Name::new("_SUN".into(), &slot),
            &aml::Method::new("_EJ0".into(), 1, false, vec![&aml::Store::new(&in_the_bridge("GONE"), &(1u32 << slot))]),
        ],
    ))
}

pub(super) fn host_bridge() -> Vec<u8> {
    let (window, ports, news) = (layout::PCI_WINDOW, layout::PCI_PORTS, layout::PCI_HOTPLUG_PORTS);
    let uncached = aml::AddressSpaceCacheable::NotCacheable;
    let memory = aml::AddressSpace::new_memory(uncached, true, window.start as u32, window.end as u32 - 1, None);
    let (bus, ports) =
        (aml::AddressSpace::new_bus_number(0u16, 0), aml::IO::new(ports.start, ports.start, 1, ports.len() as u8));
    let words = [*b"LEAV", *b"NEWS", *b"GONE"].map(|name| FieldEntry::Named(name, 32)).into();
    bytes(&aml::Device::new(
        BRIDGE.into(),
        vec![
            &aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0A03")),
            &aml::Name::new("_UID".into(), &aml::ZERO),
            &aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&bus, &ports, &memory])),
            &aml::OpRegion::new("PLUG".into(), aml::OpRegionSpace::SystemIO, &news.start, &news.len()),
            &aml::Field::new(
                "PLUG".into(),
                FieldAccessType::DWord,
                FieldLockRule::NoLock,
                FieldUpdateRule::WriteAsZeroes,
                words,
            ),
            &for_each_slot(slot),
        ],
    ))
}

/// Passes `notice` to each slot whose bit is set in `word`.
fn tell_slots(word: &str, notice: u8) -> Encoded {
    let tell = |slot| {
        let (bit, device) = (1u32 << slot, in_the_bridge(&name_of(slot)));
        let (is_set, notify) = (aml::And::new(&aml::ZERO, &aml::Local(0), &bit), aml::Notify::new(&device, &notice));
        bytes(&aml::If::new(&is_set, vec![&notify]))
    };
    Encoded([bytes(&aml::Store::new(&aml::Local(0), &in_the_bridge(word))), for_each_slot(tell).0].concat())
}

/// A Generic Event Device. Departures come first, since a slot may have been given away again.
pub(super) fn hotplug_event() -> Vec<u8> {
    let (leaving, arrived) = (tell_slots("LEAV", EJECT_REQUEST), tell_slots("NEWS", DEVICE_CHECK));
    event_device(1, layout::PCI_HOTPLUG_IRQ, vec![&leaving, &arrived])
}
