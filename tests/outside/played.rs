//! Commands against monitors that a socket plays with the answers of a real one.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use bellows_tests::{Api, Process};
use serde_json::{Value, json};

use crate::{BELLOWS, Desk};

/// What a monitor without a guest says to a `GET` of each of these paths, by method and path.
fn real_answers(desk: &Desk, paths: &[&str]) -> HashMap<String, Value> {
    let (socket, mut command) = (desk.0.path().join("real"), Command::new(BELLOWS));
    command.arg("--api-sock").arg(&socket);
    let (_monitor, api) = (Process::spawn(command), Api::connect(&socket));
    paths.iter().map(|path| (format!("GET {path}"), api.get(path))).collect()
}

fn converse(mut stream: &UnixStream, answer: &dyn Fn(&str, &[u8]) -> Value) -> Option<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let head = Vec::from_iter(reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
        let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        let mut sent = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut sent).ok()?;
        let body = answer(head.first()?.rsplit_once(' ')?.0, &sent).to_string();
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).ok()?;
    }
}

/// `answer` gets each request's method and path, and its body.
fn play(socket: &Path, answer: impl Fn(&str, &[u8]) -> Value + Send + Sync + 'static) {
    let (listener, answer) = (UnixListener::bind(socket).unwrap(), Arc::new(answer));
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answer = answer.clone();
            std::thread::spawn(move || converse(&stream, &*answer));
        }
    });
}

#[test]
fn a_free_page_report_does_not_make_resize_refuse() {
    // Each reading has the MiB that are available, and those that the device knows to be in a report.
    let shrink = |readings: &'static [(u64, u64)]| {
        let (desk, state) = (Desk::new(), Mutex::new((0, 256)));
        let real = real_answers(&desk, &["/", "/vm/config", "/machine-config", "/memory"]);
        play(&desk.0.path().join("vm1.sock"), move |call, body| {
            let (asked, size) = &mut *state.lock().unwrap();
            let (available, reporting) = readings[usize::saturating_sub(*asked, 1)];
            let balloon = json!({ "amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 1 });
            let changes = match call {
                "GET /" => json!({ "state": "Running" }),
                "GET /vm/config" => json!({ "balloon": balloon }),
                "GET /machine-config" => json!({ "mem_size_mib": 256 }),
                "GET /memory" => json!({
                    "drivers_ready": true, "statistics_age_ms": 0, "reporting_bytes": reporting << 20,
                    "plugged_bytes": 256 << 20, "guest_bytes": *size << 20, "ballooned_bytes": (256 - *size) << 20,
                }),
                "GET /balloon/statistics" => return json!({ "available_memory": available << 20 }),
                "PATCH /balloon/statistics" => {
                    *asked += 1;
                    return Value::Null;
                }
                "PATCH /balloon" => {
                    *size = 256 - serde_json::from_slice::<Value>(body).unwrap()["amount_mib"].as_u64().unwrap();
                    return Value::Null;
                }
                _ => return Value::Null,
            };
            let mut answer = real[call].clone();
            answer.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            answer
        });
        desk.ask("resize 156M")
    };
    for readings in [&[(22, 128), (22, 128), (22, 128), (150, 0)][..], &[(22, 0), (22, 128), (22, 0), (150, 0)]] {
        let (resized, said) = shrink(readings);
        assert!(resized, "{said}");
    }
    let (resized, said) = shrink(&[(2, 97), (99, 0), (99, 0)]);
    assert!(!resized && said.contains("would take 100 MiB, and the guest has only 99 MiB"), "{said}");
}

#[test]
fn a_thousand_monitors_are_listed_and_added_up() {
    let desk = Desk::new();
    let (played, mut answers) = (desk.0.path().join("played"), real_answers(&desk, &["/", "/vm/config", "/memory"]));
    answers
        .entry("GET /memory".into())
        .and_modify(|it| (it["private_bytes"], it["cold_bytes"]) = (json!(1 << 20), json!(1 << 19)));
    play(&played, move |call, _| answers[call].clone());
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
