//! The description has the routes that are served, and no others.

use std::collections::BTreeSet;

use super::schema::{DOCUMENT, Schema, entries, monitor, request};
use crate::api::routes::{self, DEPRECATED};
use crate::api::table::ROUTES;

fn described() -> BTreeSet<(String, &'static str)> {
    let all = entries(&DOCUMENT["paths"]).flat_map(|(path, item)| entries(item).map(move |(key, _)| (key, path)));
    all.filter(|&(key, _)| key != "parameters").map(|(method, path)| (method.to_uppercase(), path)).collect()
}

#[test]
fn each_route_is_described_under_a_name_of_its_own() {
    let names = BTreeSet::from_iter(ROUTES.iter().map(|route| route.about.operation).filter(|name| !name.is_empty()));
    assert_eq!((described().len(), names.len()), (ROUTES.len(), ROUTES.len()));
}

#[test]
fn a_path_is_served_with_its_described_methods_alone() {
    let (monitor, described) = (monitor(), described());
    for (path, _) in entries(&DOCUMENT["paths"]) {
        for method in ["GET", "PUT", "PATCH", "POST", "DELETE", "HEAD", "OPTIONS"] {
            // No route acts on a body that is no JSON.
            let reply = routes::call(&monitor, method, &path.replace(['{', '}'], ""), b"?").body;
            let refusal = reply.err().map(|error| error.to_string()).unwrap_or_default();
            let is_served = !refusal.starts_with("Invalid request method");
            assert_eq!(is_served, described.contains(&(method.into(), path)), "{method} {path}: {refusal}");
        }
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
