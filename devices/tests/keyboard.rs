//! The keyboard controller, as a driver uses it.

use std::sync::mpsc;

use bellows_devices::{Keyboard, Registers};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

fn drain(keyboard: &Keyboard) -> Vec<u8> {
    let read = |offset| {
        let mut byte = [0];
        keyboard.read(offset, &mut byte);
        byte[0]
    };
    std::iter::from_fn(|| (read(4) & 1 == 1).then(|| read(0))).collect()
}

#[test]
fn keys_arrive_whole_or_are_refused_and_the_reset_line_works() {
    let (line, (reset, resets)) = (EventFd::new(EFD_NONBLOCK).unwrap(), mpsc::channel());
    let keyboard = Keyboard::new(line.try_clone().unwrap(), move || reset.send(()).unwrap());
    assert_eq!([(); 3].map(|()| keyboard.press_ctrl_alt_del()), [true, true, false]);
    let keys = drain(&keyboard);
    assert!(keys.starts_with(&[0x14, 0x11, 0xe0, 0x71]) && keys[..11] == keys[11..] && line.read().is_ok());

    // Interrupts off, and the control register read back.
    [(4, 0x60), (0, 0x10), (4, 0x20)].into_iter().for_each(|(offset, byte)| keyboard.write(offset, &[byte]));
    assert_eq!(drain(&keyboard), [0x10]);
    assert!(keyboard.press_ctrl_alt_del() && line.read().is_err());

    keyboard.write(0, &[0xfe]);
    assert!(resets.try_recv().is_err());
    keyboard.write(4, &[0xfe]);
    assert!(resets.try_recv().is_ok());
}

#[test]
fn a_restored_keyboard_has_the_unread_keys_and_interrupts_for_them() {
    let line = EventFd::new(EFD_NONBLOCK).unwrap();
    let [saved, restored] = [(); 2].map(|()| Keyboard::new(line.try_clone().unwrap(), || {}));
    assert!(saved.press_ctrl_alt_del() && line.read().is_ok());
    restored.restore(&saved.save()).unwrap();
    assert!(line.read().is_ok());
    assert_eq!(drain(&restored), drain(&saved));
}
