//! The described replies are those that the server gives, as far as they can be had without a guest.

use serde_json::{Value, json};

use super::schema::{DOCUMENT, Schema, monitor, request};
use crate::KvmCounts;
use crate::api::routes;
use crate::api::table::ROUTES;
use crate::config::VmConfig;
use crate::vm::{ArenaReport, MemoryMap};

#[track_caller]
fn assert_described(path: &str, reply: &Value) {
    let schema = &DOCUMENT["paths"][path]["get"]["responses"]["200"]["content"]["application/json"]["schema"];
    assert_eq!(Schema::new(schema).check(reply), Ok(()), "GET {path}");
}

fn example(path: &str) -> &'static Value {
    &request(ROUTES.iter().find(|route| (route.method, route.path) == ("PUT", path)).unwrap())["example"]
}

#[test]
fn the_replies_before_boot_are_as_described() {
    let monitor = monitor();
    let call = |method, path, body: &Value| routes::call(&monitor, method, path, body.to_string().as_bytes()).body;
    for path in ["/machine-config", "/balloon", "/hotplug/memory", "/memory", "/entropy", "/mmds"] {
        assert!(call("PUT", path, example(path)).unwrap().is_none());
    }
    let get = |path| serde_json::from_str::<Value>(&call("GET", path, &Value::Null).unwrap().unwrap().text).unwrap();
    for path in ["/", "/version", "/vm/config", "/machine-config", "/balloon", "/memory", "/mmds"] {
        assert_described(path, &get(path));
    }
    let mut report = get("/memory");
    report["kvm"] = json!(KvmCounts { remote_tlb_flush_requests: 1, ept_faults: 2 });
    assert_described("/memory", &report);
}

#[test]
fn a_config_with_every_section_is_as_described() {
    let same =
        ["boot-source", "machine-config", "vsock", "entropy", "serial", "balloon", "memory", "logger", "metrics"];
    let mut file: Value = same.into_iter().map(|key| (key, example(&format!("/{key}")).clone())).collect();
    file["memory-hotplug"] = example("/hotplug/memory").clone();
    file["mmds-config"] = example("/mmds/config").clone();
    file["cpu-config"] = example("/cpu-config").clone();
    file["drives"] = json!([example("/drives/{drive_id}")]);
    file["network-interfaces"] = json!([example("/network-interfaces/{iface_id}")]);
    assert_described("/vm/config", &VmConfig::parse(file.to_string().as_bytes()).unwrap().to_json());
}

#[test]
fn the_map_and_the_arenas_are_as_described() {
    let region = json!({ "address": 0, "bytes": 4096, "cells": [MemoryMap::default().totals()] });
    let map = json!({ "cell_bytes": 4096, "states": MemoryMap::STATES, "regions": [region] });
    assert_described("/memory/map", &json!(serde_json::from_value::<MemoryMap>(map).unwrap()));
    let arena = ArenaReport { name: "pager 0".into(), faults: 1, shootdowns_asked: 2, shootdowns_issued: 3 };
    assert_described("/memory/arenas", &json!([arena]));
}
