//! What the monitor reads: config files, API bodies and state files.

use std::sync::LazyLock;

use bellows_vmm::fuzzing::{self, Api};
use serde_json::{Value, json};

use crate::input::Input;
use crate::{Reached, json, ports, virtio};

/// The body of a state file of a guest with every device.
static SAVED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_slice(&include_bytes!("format-1.state")[24..]).unwrap());

/// Each route's method, path and example of a body.
static CALLS: LazyLock<Vec<(String, String, Value)>> = LazyLock::new(|| {
    let (document, mut calls) = (fuzzing::openapi(), Vec::new());
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, call) in methods.as_object().unwrap() {
            let example = &call["requestBody"]["content"]["application/json"]["example"];
            calls.push((method.to_uppercase(), path.clone(), example.clone()));
        }
    }
    calls
});

fn check_message(message: &str) {
    assert!(!message.is_empty() && !message.contains(char::is_control), "{message:?} is not one clean line");
}

/// A config file is refused in one line, or it gives a machine, and reads back as the same from its own JSON.
pub fn config(bytes: &[u8]) -> Reached {
    let (mut input, mut file) = (Input::new(bytes), SAVED["config"].clone());
    file["memory"] = json!({
        "hotplug_devices": 1, "index": "skiplist", "pager_threads": 2, "paging": "auto", "pool_mib": 64,
        "limit_mib": 64, "cold_path": "cold", "auto_size": true,
    });
    file["entropy"]["rate_limiter"] = json!({ "ops": { "size": 1, "refill_time": 2, "one_time_burst": 3 } });
    (file["pmem"], file["agent"]) = (json!([{ "id": "a", "path_on_host": "a", "read_only": true }]), true.into());
    file["numa"] = json!({ "node_count": 1, "host_nodes": [0] });
    file["logger"] = json!({ "log_path": "log", "level": "Debug" });
    let text = if input.one_in(16) { input.bytes(bytes.len()).into() } else { json::edited(file, &mut input) };
    match fuzzing::config(&text) {
        Ok(config) => {
            assert_eq!(fuzzing::config(config.to_json().to_string().as_bytes()), Ok(config));
            ["a config taken"].into()
        }
        Err(message) => {
            check_message(&message);
            [if message.contains(" line ") { "a line named" } else { "a value refused" }].into()
        }
    }
}

/// A refused call changes nothing, and whatever calls are taken leave a valid configuration.
pub fn api(bytes: &[u8]) -> Reached {
    let (mut input, api) = (Input::new(bytes), Api::default());
    let mut before = api.config();
    while !input.is_empty() {
        let (method, path, example) = &CALLS[input.index(CALLS.len())];
        let mut path = path.clone().into_bytes();
        if input.one_in(16) {
            input.damage(&mut path);
        }
        // The current section has every field, where the example has a few.
        let sections = [("/machine-config", "machine-config"), ("/balloon", "balloon"), ("/memory", "memory")];
        let section = sections.into_iter().find(|(route, _)| route.as_bytes() == path && input.one_in(2));
        let body = json::edited(section.map_or(example, |(_, name)| &before[name]).clone(), &mut input);
        let method = if input.one_in(16) { input.pick(&["GET", "PUT", "PATCH", "DELETE"]) } else { method };
        // HTTP has no control characters in a path.
        let path = String::from_utf8_lossy(&path).replace(char::is_control, "");
        let (reply, after) = (api.call(method, &path, &body), api.config());
        if let Err(message) = reply {
            check_message(&message);
            assert_eq!(after, before, "{method} {path} was refused: {message}");
            input.reach("a call refused");
        } else if after != before {
            fuzzing::config(after.to_string().as_bytes()).unwrap();
            input.reach("a section set");
        }
        before = after;
    }
    input.reached
}

/// A damaged state file is refused. One that is forged with a right checksum is refused in one line, or it
/// can be written and read again, and its devices survive it.
pub fn state(bytes: &[u8]) -> Reached {
    let mut input = Input::new(bytes);
    let body = json::edited(SAVED.clone(), &mut input);
    let file = fuzzing::seal(&body);
    if input.one_in(8) {
        let mut damaged = file.clone();
        input.damage(&mut damaged);
        assert!(damaged == file || fuzzing::state(&damaged).is_err(), "damage went unnoticed");
        return ["a damaged file"].into();
    }
    match fuzzing::state(&file) {
        Ok(again) => assert!(fuzzing::state(&again).as_ref() == Ok(&again), "it changes with each save"),
        Err(message) => {
            check_message(&message);
            return ["a forged file refused"].into();
        }
    }
    input.reach("a forged file taken");
    let devices = &serde_json::from_slice::<Value>(&body).unwrap()["machine"]["devices"];
    let (serial, keyboard) = (ports::new_serial(), ports::new_keyboard());
    // Either may refuse its state.
    let _ = serde_json::from_value(devices["serial"].clone()).map(|state| serial.restore(&state));
    let _ = serde_json::from_value(devices["keyboard"].clone()).map(|state| keyboard.restore(&state));
    ports::probe(&serial, &keyboard);
    let known = SAVED["machine"]["devices"]["virtio"].as_array().unwrap();
    for (new, old) in devices["virtio"].as_array().into_iter().flatten().zip(known).filter(|(new, old)| new != old) {
        if let Ok(state) = serde_json::from_value(new["state"].clone()) {
            virtio::restore(old["state"]["device_type"].as_u64().unwrap() as u32, &state, &mut input);
            input.reach("a device restored");
        }
    }
    input.reached
}
