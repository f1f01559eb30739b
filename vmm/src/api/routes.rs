//! Takes a request to its route. A refusal changes nothing.

use std::time::Duration;

use anyhow::{Result, anyhow};
use serde_json::Value;

use super::caller::Caller;
use super::content::Content;
use super::route::Bearing;
use super::table::ROUTES;
use super::{Monitor, controls, guest};
use crate::config::{MmdsConfig, MmdsVersion, from_json};

/// The fields that Firecracker has deprecated, by their route.
pub(super) const DEPRECATED: [(&str, &str); 4] = [
    ("/machine-config", "cpu_template"),
    ("/vsock", "vsock_id"),
    ("/snapshot/load", "mem_file_path"),
    ("/snapshot/load", "enable_diff_snapshots"),
];

/// How often a call that waits for a migration's last pause looks whether the guest has gone.
const TURN: Duration = Duration::from_millis(20);

pub(super) struct Reply {
    pub(super) body: Result<Option<Content>>,
    pub(super) is_deprecated: bool,
}

/// How long a request may take, which decides where it runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// No time, whatever the guest and the host's disks do.
    QuickRead,
    /// The same.
    Stop,
    /// The same, after a short wait for the guest's statistics, which takes no thread.
    Statistics,
    /// Time in proportion to the guest's size. It waits for nothing.
    LongRead,
    /// The same, after a wait for a shortage of memory, which takes no thread.
    LateRead,
    /// Any time.
    Call,
    /// As long as the guest likes.
    OfTheGuest,
}

pub(super) fn is_of_the_guest(path: &str) -> bool {
    guest::PATHS.iter().any(|start| path.trim_matches('/').split('/').next() == start.get(1..))
}

pub(super) fn kind(method: &str, path: &str, body: &[u8]) -> Kind {
    match (method, path.trim_matches('/')) {
        ("GET", "memory/demand/next") => Kind::LateRead,
        ("GET", path) if path.starts_with("memory") => Kind::LongRead,
        ("GET", "balloon/statistics") => Kind::Statistics,
        ("GET", _) => Kind::QuickRead,
        ("PUT", "actions") if controls::is_stop(body) => Kind::Stop,
        ("PUT", path) if is_of_the_guest(path) => Kind::OfTheGuest,
        _ => Kind::Call,
    }
}

/// For a caller that stays.
#[cfg(any(test, feature = "fuzzing"))]
pub(super) fn call(monitor: &Monitor, method: &str, path: &str, body: &[u8]) -> Reply {
    call_for(&Caller::default(), monitor, method, path, body)
}

/// Makes a call, and counts it.
pub(super) fn call_for(caller: &Caller, monitor: &Monitor, method: &str, path: &str, body: &[u8]) -> Reply {
    let path = format!("/{}", path.trim_matches('/'));
    let kind = kind(method, &path, body);
    let found = ROUTES.iter().filter(|route| route.method == method).find_map(|it| Some((it, it.id_in(&path)?)));
    let bearing = found.map_or(Bearing::Changes, |(route, _)| route.bearing);
    let acts_on_the_vm = matches!(kind, Kind::Call | Kind::OfTheGuest) && bearing != Bearing::Steers;
    if acts_on_the_vm {
        monitor.await_setup();
    }
    // Before the start the broker needs no client's word.
    let shown = (kind == Kind::Call && monitor.vm().is_ok()).then(|| caller.show_to_the_broker()).transpose();
    // A command in the guest may last for ever, so the last pause waits for none.
    let must_travel = kind == Kind::Call && bearing == Bearing::Changes;
    let vm = monitor.vm().ok().filter(|_| must_travel);
    let _departure_waits = vm.as_ref().and_then(|vm| {
        let tries = std::iter::repeat_with(|| vm.hold_departure(TURN));
        tries.take_while(|_| !monitor.is_handing_over()).flatten().next()
    });
    let deprecated = deprecated_in(&path, body);
    let body = match found {
        None => Err(unknown(method, &path)),
        Some(_) if acts_on_the_vm && monitor.is_handing_over() => Err(anyhow!(
            "the guest is being handed over, and may be another monitor's: see `bellows migrate --status` (GET /migration)"
        )),
        Some((route, id)) => shown.and_then(|_permits| route.call(monitor, caller, id, body)),
    };
    let metrics = &monitor.metrics;
    metrics.count_calls(&method.to_lowercase(), path.split('/').nth(1).unwrap_or_default(), 1, body.is_err().into());
    if let Some(what) = &deprecated {
        tracing::warn!("{method} {path}: {what} is deprecated");
        metrics.add("deprecated_api", "deprecated_http_api_calls", 1);
    }
    Reply { body, is_deprecated: deprecated.is_some() }
}

/// What of a call Firecracker has deprecated.
fn deprecated_in(path: &str, body: &[u8]) -> Option<String> {
    if path == "/mmds/config" {
        return (from_json::<MmdsConfig>(body).ok()?.version == MmdsVersion::V1).then(|| "version V1".into());
    }
    let has = |field: &str| from_json::<Value>(body).is_ok_and(|fields| !fields[field].is_null());
    DEPRECATED.into_iter().find(|&(route, field)| route == path && has(field)).map(|(_, it)| format!("the field {it}"))
}

/// [`call`], except that a call which would open what its body names is only parsed.
#[cfg(feature = "fuzzing")]
pub(crate) fn call_harmlessly(monitor: &Monitor, method: &str, path: &str, body: &[u8]) -> Result<Option<String>> {
    let harmless = ["actions", "balloon", "cpu-config", "entropy", "hotplug", "machine-config", "memory", "mmds"];
    let path = format!("/{}", path.trim_matches('/'));
    let opens = method == "PUT" && !path.split('/').nth(1).is_some_and(|first| harmless.contains(&first));
    let route = ROUTES.iter().find(|route| opens && route.method == method && route.id_in(&path).is_some());
    match route.and_then(|route| route.parser) {
        Some(parse) => Ok(parse(body).map(|()| None)?),
        None => Ok(call(monitor, method, &path, body).body?.map(|content| content.text)),
    }
}

/// Says why there is no such route.
fn unknown(method: &str, path: &str) -> anyhow::Error {
    if ROUTES.iter().any(|route| route.method == method && route.collection() == Some(path)) {
        return anyhow!("the path must end in an id, as in {path}/NAME");
    }
    anyhow!("Invalid request method and/or path: {method} {path}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_has_no_route_is_told_why() {
        let monitor = Monitor::new("vm".into(), Default::default(), |_, _| unreachable!("nothing here starts a VM"));
        let cases = [
            ("PUT", "/drives/", "must end in an id, as in /drives/NAME"),
            ("PATCH", "/network-interfaces", "must end in an id"),
            ("GET", "/drives", "Invalid request method and/or path: GET /drives"),
            ("GET", "/drives/a", "Invalid request method and/or path: GET /drives/a"),
            ("PUT", "/drivesa", "Invalid request method"),
            ("DELETE", "/drives", "must end in an id"),
            ("DELETE", "/balloon", "Invalid request method"),
            ("DELETE", "/network-interfaces/a", "takes no body"),
            ("PATCH", "//drives/a/b/", "the path has the id \"a/b\" and the body \"a\""),
            ("PUT", "/memory/reclaim", "takes no fields"),
        ];
        for (method, path, cause) in cases {
            let error = call(&monitor, method, path, br#"{"drive_id": "a"}"#).body.unwrap_err().to_string();
            assert!(error.contains(cause), "{method} {path}: {error}");
        }
    }
}
