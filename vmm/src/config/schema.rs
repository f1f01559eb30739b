//! The JSON Schema of the sections and bodies, which is derived from their types.

use clap::ValueEnum;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::{HugePages, Index, Paging};

pub(crate) fn settings() -> SchemaSettings {
    SchemaSettings::draft2020_12().with_transform(RecursiveTransform(simplify))
}

/// Keeps to what every generator of clients understands.
fn simplify(schema: &mut Schema) {
    // A choice among names, each with a description of its own.
    let choices = schema.get("oneOf").and_then(Value::as_array).map(|choices| choices.iter());
    if let Some(names) = choices.and_then(|all| all.map(|one| one.get("const").cloned()).collect::<Option<Vec<_>>>()) {
        schema.remove("oneOf");
        schema.insert("type".into(), "string".into());
        schema.insert("enum".into(), names.into());
    }
    let may_be_null = schema.get("type").and_then(Value::as_array).is_some_and(|kinds| kinds.contains(&json!("null")));
    if let Some(Value::Array(names)) = schema.get_mut("enum").filter(|_| may_be_null)
        && !names.contains(&Value::Null)
    {
        names.push(Value::Null);
    }
    if schema.get("format").and_then(Value::as_str).is_some_and(|format| format.starts_with("uint")) {
        schema.insert("format".into(), "int64".into());
    }
    for key in ["default", "description"] {
        if schema.get(key).is_some_and(|value| value.is_null() || value == "") {
            schema.remove(key);
        }
    }
}

pub(crate) fn index(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "string", "enum": Index::ALL })
}

/// The others are only reported.
pub(super) fn chosen_paging(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "string", "enum": Paging::value_variants() })
}

pub(super) fn saved_or_given_pages(_: &mut SchemaGenerator) -> Schema {
    let names = json!(["Snapshot", HugePages::None, HugePages::Transparent, HugePages::Hugetlb, null]);
    json_schema!({ "type": ["string", "null"], "enum": names })
}
