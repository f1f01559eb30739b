//! The description has the routes that are served, and no others.

use std::collections::BTreeSet;

use super::schema::{DOCUMENT, Schema, entries, monitor, operation, request};
use crate::api::routes::{self, DEPRECATED, ROUTES};

fn described() -> BTreeSet<(String, &'static str)> {
    let all = entries(&DOCUMENT["paths"]).flat_map(|(path, item)| entries(item).map(move |(key, _)| (key, path)));
    all.filter(|&(key, _)| key != "parameters").map(|(method, path)| (method.to_uppercase(), path)).collect()
}

#[test]
fn the_table_and_the_description_have_the_same_routes() {
    let served = BTreeSet::from_iter(ROUTES.iter().map(|route| (route.method.to_owned(), route.path)));
    assert_eq!(served.len(), ROUTES.len(), "a route is in the table twice");
    let differing = Vec::from_iter(served.symmetric_difference(&described()).cloned());
    assert_eq!(differing, [], "these are only in routes.rs, or only in openapi.json");
    assert_eq!(DOCUMENT["info"]["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn a_path_is_served_with_its_described_methods_alone() {
    let (monitor, described) = (monitor(), described());
    for (path, _) in entries(&DOCUMENT["paths"]) {
        for method in ["GET", "PUT", "PATCH", "POST", "DELETE", "HEAD", "OPTIONS"] {
            // No route acts on a body that is no JSON.
            let reply = routes::call(&monitor, method, &path.replace(['{', '}'], ""), b"?").body;
            let refusal = reply.err().map(|error| error.to_string()).unwrap_or_default();
            let is_served = !refusal.starts_with("Invalid request method") && !refusal.contains("does not support");
            assert_eq!(is_served, described.contains(&(method.into(), path)), "{method} {path}: {refusal}");
        }
    }
}

#[test]
fn each_route_has_its_statuses_and_its_media_type() {
    for route in ROUTES.iter() {
        let (name, responses) = ((route.method, route.path), &operation(route)["responses"]);
        let success = if route.media_type.is_some() { "200" } else { "204" };
        assert_eq!(Vec::from_iter(entries(responses).map(|it| it.0)), [success, "400"], "{name:?}");
        let media_types = Vec::from_iter(entries(&responses[success]["content"]).map(|it| it.0));
        assert_eq!(media_types, route.media_type.as_slice(), "{name:?}");
        assert_eq!(request(route).is_object(), route.parser.is_some(), "whether {name:?} takes a body");
    }
}

#[test]
fn the_fields_that_are_deprecated_are_marked() {
    let marked = ROUTES.iter().flat_map(|route| {
        let fields = Schema::new(&request(route)["schema"]).fields();
        fields.filter(|(_, field)| field.0["deprecated"] == true).map(|(name, _)| (route.path, name))
    });
    assert_eq!(BTreeSet::from_iter(marked), DEPRECATED.into());
}
