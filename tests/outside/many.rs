//! `status` and `top` over a thousand monitors, which one socket plays with the answers of a real one.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::sync::Arc;

use bellows_tests::{Api, Process};
use serde_json::{Value, json};

use crate::{BELLOWS, Desk};

fn answer(stream: &UnixStream, answers: &HashMap<&str, Value>) -> Option<()> {
    let (mut lines, mut stream) = (BufReader::new(stream).lines().map_while(Result::ok), stream);
    loop {
        let body = answers[lines.next()?.split(' ').nth(1)?].to_string();
        lines.find(String::is_empty)?;
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).ok()?;
    }
}

#[test]
fn a_thousand_monitors_are_listed_and_added_up() {
    let (desk, mut command) = (Desk::new(), Command::new(BELLOWS));
    let [real, played] = ["real", "played"].map(|name| desk.0.path().join(name));
    command.arg("--api-sock").arg(&real);
    let (_monitor, api) = (Process::spawn(command), Api::connect(&real));
    let mut answers = HashMap::from(["/", "/vm/config", "/memory"].map(|path| (path, api.get(path))));
    answers
        .entry("/memory")
        .and_modify(|it| (it["private_bytes"], it["cold_bytes"]) = (json!(1 << 20), json!(1 << 19)));

    let (listener, answers) = (UnixListener::bind(&played).unwrap(), Arc::new(answers));
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answers = answers.clone();
            std::thread::spawn(move || answer(&stream, &answers));
        }
    });
    (1..=1000).for_each(|number| std::fs::hard_link(&played, desk.0.path().join(format!("vm{number}.sock"))).unwrap());
    for words in ["status", "top --once --interval 0.1"] {
        let (passed, said) = desk.ask(words);
        assert!(passed && said.contains("vm1000") && !said.contains("silent"), "{said}");
        let last = said.lines().last().unwrap();
        assert!(
            last.starts_with("total: 1000 guests") && last.contains("1000 MiB is private and 500 MiB cold"),
            "{last}"
        );
    }
}
