//! Whom a destination lets in, and whom a source talks to.

use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};

use bellows_migration::{Credentials, Migration, Mode, Phase, Security, issue};
use guest_mm::Paging;

use crate::guest::{Machine, config, mib, space};
use crate::rig::{plan, receive, send};

fn made() -> Credentials {
    issue(&["there".into(), "10.0.0.2".into()]).unwrap()
}

fn rewritten(credentials: &Credentials, change: impl Fn(&str) -> String) -> Credentials {
    let Credentials { authority, certificate, key } = credentials;
    let [authority, certificate, key] =
        [authority, certificate, key].map(|pem| change(str::from_utf8(pem).unwrap()).into());
    Credentials { authority, certificate, key }
}

#[test]
fn only_hosts_of_one_authority_meet_and_strangers_harm_nothing() {
    let (ours, theirs, folder) = (made(), made(), tempfile::tempdir().unwrap());
    let (mut machine, there) = (Machine::new(&config(8, Paging::Managed)), space(&config(8, Paging::Managed)));
    machine.pages.lock().write(&machine.space, mib(1, 5).iter(), 1);
    let (path, incoming) = (folder.path().join("door"), Migration::incoming());
    let link = (UnixListener::bind(&path).unwrap(), ours.for_listening().unwrap());
    let impostor = Credentials { authority: ours.authority.clone(), ..made() };
    std::thread::scope(|scope| {
        scope.spawn(|| receive(&incoming, link, &there).unwrap().linger());
        let _silent = UnixStream::connect(&path).unwrap();
        UnixStream::connect(&path).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        let mut attempt = |security| send(&Migration::outgoing(), (&path, security), plan(Mode::PreCopy), &mut machine);
        for (security, cause) in [
            (theirs.for_dialling("there").unwrap(), "invalid peer certificate"),
            (ours.for_dialling("elsewhere").unwrap(), "not valid for name \"elsewhere\""),
            (impostor.for_dialling("there").unwrap(), "has refused our certificate"),
            (Security::Plain, "uses TLS"),
        ] {
            let error = format!("{:#}", attempt(security).unwrap_err());
            assert!(error.contains(cause), "{error}");
            assert_eq!(incoming.status().state, Phase::Waiting);
        }
        let as_saved = rewritten(&ours, |pem| format!("\u{feff}{}\r\n\r\n", pem.replace('\n', "\r\n")));
        attempt(as_saved.for_dialling("10.0.0.2").unwrap()).unwrap();
    });
    machine.expected().check(&there);
}

#[test]
fn strangers_that_never_end_their_greeting_do_not_block_the_door() {
    let (folder, incoming) = (tempfile::tempdir().unwrap(), Migration::incoming());
    let (mut machine, there) = (Machine::new(&config(8, Paging::Managed)), space(&config(8, Paging::Managed)));
    let path = folder.path().join("door");
    let link = (UnixListener::bind(&path).unwrap(), Security::Plain);
    std::thread::scope(|scope| {
        let receiver = scope.spawn(|| receive(&incoming, link, &there).unwrap().linger());
        let strangers = Vec::from_iter((0..100).map(|_| UnixStream::connect(&path).unwrap()));
        scope.spawn(move || {
            let start_of_a_long_frame = 60_000u32.to_le_bytes().into_iter().chain(std::iter::repeat(0));
            for byte in start_of_a_long_frame.take_while(|_| !receiver.is_finished()) {
                strangers.iter().for_each(|mut stranger| _ = stranger.write(&[byte]));
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        });
        let sent = send(&Migration::outgoing(), (&path, Security::Plain), plan(Mode::PreCopy), &mut machine);
        sent.inspect_err(|_| incoming.end()).unwrap();
    });
}

#[test]
fn wrong_credentials_are_named() {
    let ours = made();
    let copy = || rewritten(&ours, str::to_owned);
    for (credentials, cause) in [
        (Credentials { key: made().key, ..copy() }, "do not go together"),
        (Credentials { key: ours.certificate.clone(), ..copy() }, "has no private key"),
        (Credentials { certificate: ours.key.clone(), ..copy() }, "the certificate's file has no certificate"),
        (Credentials { authority: Vec::new(), ..copy() }, "the authority's file has no certificate"),
        (Credentials { authority: ours.authority[..100].into(), ..copy() }, "the authority's file is damaged"),
    ] {
        for error in [credentials.for_listening().err(), credentials.for_dialling("there").err()] {
            assert!(error.as_ref().is_some_and(|error| error.to_string().contains(cause)), "{cause}: {error:?}");
        }
    }
    assert!(issue(&["there:4000".into()]).is_err_and(|error| error.to_string().contains("neither a host's name")));
}
