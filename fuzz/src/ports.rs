//! The serial port and the keyboard controller.

use std::io;
use std::sync::{Arc, LazyLock};

use bellows_devices::{Keyboard, Output, Overflow, Registers, Serial};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use crate::input::Input;
use crate::{Reached, json};

fn line() -> EventFd {
    EventFd::new(EFD_NONBLOCK).unwrap()
}

pub(crate) fn new_serial() -> Serial {
    static OUTPUT: LazyLock<Arc<Output>> =
        LazyLock::new(|| Output::new(io::sink(), Overflow::Drop, drop).unwrap().into());
    Serial::new(line(), OUTPUT.clone())
}

pub(crate) fn new_keyboard() -> Keyboard {
    Keyboard::new(line(), || {})
}

fn read(device: &dyn Registers, offset: u64) -> u8 {
    let mut byte = [0];
    device.read(offset, &mut byte);
    byte[0]
}

fn forged<T: Serialize + DeserializeOwned>(state: T, input: &mut Input<'_>) -> Option<T> {
    let mut state = serde_json::to_value(state).unwrap();
    json::edit(&mut state, input);
    serde_json::from_value(state).ok()
}

/// A driver that sets both up anew finds them working, and little left over from before.
pub(crate) fn probe(serial: &Serial, keyboard: &Keyboard) {
    // Eight bits, no loopback, requests to send, and interrupts for received data.
    [(3, 3), (4, 0b1011), (1, 1)].into_iter().for_each(|(offset, byte)| serial.write(offset, &[byte]));
    let drain = || Vec::from_iter((0..1 << 14).map_while(|_| (read(serial, 5) & 1 != 0).then(|| read(serial, 0))));
    assert!(drain().len() < 1 << 14, "the serial port's input has no end");
    assert!(serial.try_send(b"typed"));
    assert_eq!(drain(), b"typed");
    keyboard.write(4, &[0xaa]);
    assert_eq!([0, 4].map(|offset| read(keyboard, offset)), [0x55, 0x14]);
}

/// Whatever the guest does, their states stay small and can be restored, and they work afterwards.
pub fn ports(bytes: &[u8]) -> Reached {
    let (mut input, mut serial, mut keyboard) = (Input::new(bytes), new_serial(), new_keyboard());
    while !input.is_empty() {
        let (device, offset): (&dyn Registers, _) =
            if input.one_in(3) { (&keyboard, input.pick(&[0, 4, 0, 4, 1])) } else { (&serial, input.below(8)) };
        let width = input.pick(&[1, 1, 1, 1, 1, 1, 2, 4]);
        match input.below(32) {
            0..16 => device.write(offset, &input.word(width).to_le_bytes()[..width]),
            16..26 => device.read(offset, &mut [0; 4][..width]),
            26 | 27 => {
                let len = input.index(1000);
                let is_taken = serial.try_send(&input.filler(len));
                input.reach(if is_taken { "input typed" } else { "input held back" });
            }
            28 => input.reach(if keyboard.press_ctrl_alt_del() { "keys pressed" } else { "keys refused" }),
            29 => {
                let is_taken = forged(serial.save(), &mut input).is_some_and(|state| serial.restore(&state).is_ok())
                    | forged(keyboard.save(), &mut input).is_some_and(|state| keyboard.restore(&state).is_ok());
                input.reached.extend(is_taken.then_some("a forged state taken"));
            }
            _ => {
                let states = (serial.save(), keyboard.save());
                (serial, keyboard) = (new_serial(), new_keyboard());
                serial.restore(&states.0).and_then(|()| keyboard.restore(&states.1)).unwrap();
                assert_eq!((serial.save(), keyboard.save()), states);
            }
        }
    }
    probe(&serial, &keyboard);
    input.reached
}
