//! The described requests are those that the server accepts. Each example is varied, one field at a time.

use bellows_confine::process::one_line;
use serde_json::{Value, json};

use super::schema::{DOCUMENT, Schema, monitor, request};
use crate::api::routes;
use crate::api::table::ROUTES;
use crate::config::{CloneConfig, from_json};

/// Fields whose parser is lenient, so that a later check can say more.
const CHECKED_LATER: [&str; 3] = ["cpu_template", "paging", "snapshot_path"];

struct Probe<'a> {
    name: String,
    parse: &'a dyn Fn(&Value) -> Result<(), String>,
    /// Whether a body that parses is refused all the same, because of this field.
    refuses_later: &'a dyn Fn(&Value, &str) -> bool,
}

/// `body`, with a field of the object at the pointer `at` set or removed.
fn changed(body: &Value, at: &str, field: &str, value: Option<Value>) -> Value {
    let mut body = body.clone();
    let object = body.pointer_mut(at).and_then(Value::as_object_mut).unwrap();
    match value {
        Some(value) => object.insert(field.into(), value),
        None => object.remove(field),
    };
    body
}

impl Probe<'_> {
    fn accepts(&self, body: &Value, field: &str) -> bool {
        (self.parse)(body).is_ok() && !(self.refuses_later)(body, field)
    }

    /// `body` is good, and has a value of `schema` at the pointer `at`.
    fn vary(&self, schema: Schema, body: &Value, at: &str) {
        let name = &self.name;
        assert_eq!((self.parse)(body), Ok(()), "{name} {body}");
        if schema.allows("array") {
            return self.vary(Schema::new(&schema.0["items"]), body, &format!("{at}/0"));
        }
        if schema.fields().next().is_none() {
            return;
        }
        (self.parse)(&changed(body, at, "?", Some(json!(0)))).expect_err("unknown fields are refused");
        assert_eq!(schema.0["additionalProperties"], false, "{name} {at}");
        for (field, inner) in schema.fields() {
            let with = |value| changed(body, at, field, value);
            assert_eq!(schema.requires(field), !self.accepts(&with(None), field), "is {at}/{field} required in {name}");
            let takes_null = self.accepts(&with(Some(Value::Null)), field);
            assert_eq!(inner.allows("null"), takes_null, "may {at}/{field} be null in {name}");
            assert!(
                inner.choices().is_empty() || inner.check(&Value::Null).is_ok() == takes_null,
                "{name} {at}/{field}"
            );
            for value in inner.named_values() {
                assert_eq!((self.parse)(&with(Some(value.clone()))), Ok(()), "{name} {at}/{field}: {value}");
            }
            if !inner.choices().is_empty() {
                assert!(!self.accepts(&with(Some(json!("?"))), field), "{name} {at}/{field} takes any name");
            }
            self.vary(inner, &with(Some(inner.sample())), &format!("{at}/{field}"));
        }
    }
}

#[test]
fn each_body_has_the_fields_and_choices_that_its_route_accepts() {
    for (route, parser) in ROUTES.iter().filter_map(|route| Some((route, route.parser?))) {
        let (name, example) = (format!("{} {}", route.method, route.path), &request(route)["example"]);
        let path = route.path.replace("{drive_id}", example["drive_id"].as_str().unwrap_or_default());
        let call = |body: &Value| {
            let reply = routes::call(&monitor(), route.method, &path, body.to_string().as_bytes());
            reply.body.map(drop).map_err(|error| one_line(&*error))
        };
        let parse = |body: &Value| parser(body.to_string().as_bytes()).map_err(|error| error.to_string());
        let refuses_later = |body: &Value, field: &str| {
            CHECKED_LATER.contains(&field) && call(body).is_err_and(|error| error.contains(field))
        };
        let schema = Schema::new(&request(route)["schema"]);
        assert_eq!(schema.check(example), Ok(()), "the example of {name}");
        Probe { name, parse: &parse, refuses_later: &refuses_later }.vary(schema, example, "");
    }
}

/// A fork parses these only once it has a VM.
#[test]
fn a_clone_has_the_fields_that_a_fork_accepts() {
    let schema = Schema::new(&DOCUMENT["components"]["schemas"]["Clone"]);
    let parse =
        |body: &Value| from_json::<CloneConfig>(body.to_string().as_bytes()).map(drop).map_err(|it| it.to_string());
    // The clone itself fails, since it has nowhere to listen.
    let refuses_later = |body: &Value, _: &str| body.get("api_sock").is_none();
    Probe { name: "a clone".into(), parse: &parse, refuses_later: &refuses_later }.vary(schema, &schema.sample(), "");
}
