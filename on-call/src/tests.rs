use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

fn duty(name: &str) -> Duty {
    Duty { name: name.into(), sources: Vec::new(), due: None, may_block: false, prepare: Box::new(|| ()) }
}

#[test]
fn a_deadline_a_source_and_the_bell_each_start_a_prepared_thread() {
    let ((mut writer, reader), (tell, heard)) = (UnixStream::pair().unwrap(), mpsc::channel());
    reader.set_nonblocking(true).unwrap();
    let (reader, prepared, due) = (Arc::new(reader), Arc::new(AtomicU64::new(0)), Instant::now() + TIMEOUT / 1000);
    let count = prepared.clone();
    let prepare = Box::new(move || _ = count.fetch_add(1, SeqCst));
    let duty = Duty { sources: vec![reader.clone()], due: Some(due), prepare, ..duty("tested") };
    let work = move |patience| {
        assert!(Instant::now() >= due && patience == PATIENCE && thread::current().name() == Some("tested"));
        tell.send((prepared.load(SeqCst), (&*reader).read(&mut [0]).is_ok())).unwrap();
        Next::Rest(None)
    };
    let on_call = duty.take_on(work).unwrap();
    assert_eq!(heard.recv_timeout(TIMEOUT), Ok((1, false)));
    writer.write_all(b"x").unwrap();
    assert_eq!(heard.recv_timeout(TIMEOUT), Ok((2, true)));
    on_call.bell().ring();
    assert_eq!(heard.recv_timeout(TIMEOUT), Ok((3, false)));
    drop(on_call);
    assert_eq!(heard.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn no_ring_is_lost_while_the_work_returns() {
    let (tell, heard) = mpsc::channel();
    let on_call = duty("rung").take_on(move |_| tell.send(()).map_or(Next::Done, |()| Next::Rest(None))).unwrap();
    for _ in 0..2000 {
        on_call.bell().ring();
        heard.recv_timeout(TIMEOUT).unwrap();
    }
}

#[test]
fn a_drop_waits_for_the_work_even_if_that_panics() {
    for panics in [false, true] {
        let (tell, heard) = mpsc::channel();
        let work = move |_| {
            tell.send("begun").unwrap();
            thread::sleep(Duration::from_millis(50));
            tell.send("ended").unwrap();
            assert!(!panics, "on purpose");
            Next::Rest(None)
        };
        let on_call = Duty { due: Some(Instant::now()), ..duty("dropped") }.take_on(work).unwrap();
        assert_eq!(heard.recv_timeout(TIMEOUT), Ok("begun"));
        drop(on_call);
        assert_eq!([heard.try_recv(), heard.try_recv()], [Ok("ended"), Err(mpsc::TryRecvError::Disconnected)]);
    }
}

#[test]
fn detached_work_lasts_until_it_is_done() {
    let (tell, heard) = mpsc::channel();
    let mut turns = [Next::Rest(Some(Instant::now())), Next::Done].into_iter();
    let work = move |_| turns.next().inspect(|&next| tell.send(next == Next::Done).unwrap()).unwrap();
    duty("detached").take_on(work).unwrap().detach().ring();
    assert_eq!(Vec::from_iter(heard), [false, true]);
}
