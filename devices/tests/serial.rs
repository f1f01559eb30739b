//! The serial port, and the buffer behind it.

use std::io::Read;
use std::sync::{Arc, mpsc};

use bellows_devices::{Output, Overflow, Registers, Serial};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

fn serial(output: Output) -> Serial {
    Serial::new(EventFd::new(EFD_NONBLOCK).unwrap(), Arc::new(output))
}

fn receive(serial: &Serial) -> Option<u8> {
    let (mut status, mut byte) = ([0], [0]);
    serial.read(5, &mut status);
    (status[0] & 1 != 0).then(|| {
        serial.read(0, &mut byte);
        byte[0]
    })
}

#[test]
fn input_waits_until_the_driver_has_opened_the_port() {
    let serial = serial(Output::new(std::io::sink(), Overflow::Wait, drop).unwrap());
    let typed: Vec<u8> = (0..=255).cycle().take(1000).collect();
    serial.send(&typed);
    serial.write(1, &[1]);
    assert_eq!(receive(&serial), None);
    serial.write(4, &[0x0b]);
    assert_eq!(std::iter::from_fn(|| receive(&serial)).collect::<Vec<_>>(), typed);
}

/// As Linux does it: up to 256 bytes for each time that the port names a cause.
#[test]
fn one_interrupt_is_enough_for_a_line_of_any_length() {
    let serial = serial(Output::new(std::io::sink(), Overflow::Wait, drop).unwrap());
    [(1, 1), (4, 0x0b)].into_iter().for_each(|(register, value)| serial.write(register, &[value]));
    for length in 1..700 {
        serial.send(&vec![b'x'; length]);
        let (mut cause, mut received) = ([0], 0);
        while {
            serial.read(2, &mut cause);
            cause[0] & 1 == 0
        } {
            received += std::iter::from_fn(|| receive(&serial)).take(256).count();
        }
        assert_eq!(received, length);
    }
}

#[test]
fn output_waits_for_a_slow_reader() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let serial = serial(Output::new(writer, Overflow::Wait, |error| panic!("{error}")).unwrap());
    let sent: Vec<u8> = (0..251).cycle().take(400_000).collect();
    let mut received = Vec::new();
    std::thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || sent.iter().for_each(|&byte| serial.write(0, &[byte])));
        std::thread::sleep(std::time::Duration::from_millis(300));
        reader.read_to_end(&mut received).unwrap();
    });
    assert!(received == sent);
}

#[test]
fn a_reader_that_leaves_is_reported_and_holds_nothing_up() {
    let (writer, (report, reported)) = (std::io::pipe().unwrap().1, mpsc::channel());
    let output = Output::new(writer, Overflow::Wait, move |error| report.send(error.kind()).unwrap()).unwrap();
    (0..1000).for_each(|_| output.push(&[0; 1000]));
    output.flush();
    assert_eq!(reported.recv(), Ok(std::io::ErrorKind::BrokenPipe));
}

#[test]
fn i9_output_that_may_be_dropped_never_waits_and_stays_bounded() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let output = Output::new(writer, Overflow::Drop, |error| panic!("{error}")).unwrap();
    (0..100_000).for_each(|_| output.push(&[0; 100]));
    output.flush();
    drop(output);
    let kept = reader.read_to_end(&mut Vec::new()).unwrap();
    assert!((64 << 10..1 << 20).contains(&kept) && kept.is_multiple_of(100), "{kept}");
}

#[test]
fn a_restored_port_has_the_unread_input_and_interrupts_for_it() {
    let sink = || Output::new(std::io::sink(), Overflow::Wait, drop).unwrap();
    let (saved, typed, line) = (serial(sink()), Vec::from_iter(0..200), EventFd::new(EFD_NONBLOCK).unwrap());
    [(1, 1), (4, 0x0b)].into_iter().for_each(|(offset, byte)| saved.write(offset, &[byte]));
    saved.send(&typed);
    let restored = Serial::new(line.try_clone().unwrap(), Arc::new(sink()));
    restored.restore(&saved.save()).unwrap();
    assert!(line.read().is_ok());
    for port in [saved, restored] {
        assert_eq!(std::iter::from_fn(|| receive(&port)).collect::<Vec<_>>(), typed);
    }
}
