//! The OpenAPI description, made from the table of routes and the types of their bodies.

#[cfg(test)]
mod reply_tests;
#[cfg(test)]
mod request_tests;
#[cfg(test)]
mod route_tests;
#[cfg(test)]
mod schema;

use schemars::{Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::route::Route;
use super::table::{OWN, ROUTES};
use crate::config;

const ABOUT: &str = "A microVM monitor's API, as HTTP/1.1 on the Unix socket that --api-sock names. The socket's \
    permissions are the only access control. A request that stalls halfway gets status 408, whatever its route.";

fn finished(mut schema: Schema, generator: &mut SchemaGenerator) -> Schema {
    generator.transforms_mut().for_each(|transform| transform.transform(&mut schema));
    schema
}

fn operation(Route { path, about, .. }: &Route, generator: &mut SchemaGenerator) -> Value {
    let mut operation = json!({
        "operationId": about.operation,
        "tags": [if OWN.iter().any(|start| path.starts_with(start)) { "bellows" } else { "firecracker" }],
        "summary": about.summary,
        "responses": { "400": { "$ref": "#/components/responses/Refused" } },
    });
    if let Some(when) = about.when {
        operation["description"] = when.into();
    }
    if let Some(describe) = about.body {
        let example: Value = serde_json::from_str(about.example).expect("a route with a body has an example");
        let content = json!({ "schema": finished(describe(generator), generator), "example": example });
        operation["requestBody"] =
            json!({ "required": !about.is_body_optional, "content": { "application/json": content } });
    }
    if *path == "/mmds" && about.body.is_some() {
        operation["responses"]["413"] = operation["responses"]["400"].clone();
    }
    let success = &mut operation["responses"][if about.reply.is_some() { "200" } else { "204" }];
    success["description"] = "Done".into();
    if let Some((media_type, describe)) = about.reply {
        success["content"][media_type]["schema"] = finished(describe(generator), generator).into();
    }
    operation
}

pub(crate) fn openapi() -> Value {
    let settings = config::schema::settings().with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut generator, mut paths) = (settings.into_generator(), json!({}));
    for route in ROUTES.iter() {
        paths[route.path][route.method.to_lowercase()] = operation(route, &mut generator);
        if let Some((_, parameter)) = route.path.trim_end_matches('}').split_once('{') {
            paths[route.path]["parameters"] =
                json!([{ "name": parameter, "in": "path", "required": true, "schema": { "type": "string" } }]);
        }
    }
    let refusal = json!({
        "type": "object",
        "required": ["fault_message"],
        "properties": { "fault_message": { "type": "string", "description": "The cause, and what would help" } },
    });
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Bellows",
            "version": env!("CARGO_PKG_VERSION"),
            "description": ABOUT,
            "license": { "name": "Apache-2.0", "identifier": "Apache-2.0" },
        },
        "servers": [{ "url": "http://localhost" }],
        "tags": [
            { "name": "firecracker", "description": "Routes that Firecracker 1.17 has too" },
            { "name": "bellows", "description": "Bellows' own routes" },
        ],
        "paths": paths,
        "components": {
            "responses": {
                "Refused": {
                    "description": "Refused, and nothing has changed",
                    "content": { "application/json": { "schema": refusal } },
                },
            },
            "schemas": generator.take_definitions(true),
        },
    })
}
