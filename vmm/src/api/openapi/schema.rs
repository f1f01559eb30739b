//! Reads the description for its tests, as far as the part of JSON Schema that it uses.

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

use crate::api::Monitor;
use crate::api::route::Route;

pub(super) static DOCUMENT: LazyLock<Value> = LazyLock::new(super::openapi);

/// One that cannot start a VM.
pub(super) fn monitor() -> Arc<Monitor> {
    Monitor::new("vm".into(), Arc::default(), |_, _| anyhow::bail!("there are no guests here"))
}

pub(super) fn operation(route: &Route) -> &'static Value {
    &DOCUMENT["paths"][route.path][route.method.to_lowercase()]
}

/// The `schema` and `example` of a route's request, or null.
pub(super) fn request(route: &Route) -> &'static Value {
    &operation(route)["requestBody"]["content"]["application/json"]
}

pub(super) fn entries(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    object.as_object().into_iter().flatten().map(|(key, value)| (&**key, value))
}

fn elements(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], |list| list)
}

/// With whether null may stand in its place.
#[derive(Clone, Copy)]
pub(super) struct Schema(pub(super) &'static Value, bool);

impl Schema {
    /// Follows a reference, also one that may be null.
    pub(super) fn new(schema: &'static Value) -> Self {
        if schema["anyOf"][1]["type"] == "null" {
            return Self(Self::new(&schema["anyOf"][0]).0, true);
        }
        let Some(name) = schema["$ref"].as_str() else { return Self(schema, false) };
        Self(DOCUMENT.pointer(&name[1..]).unwrap_or_else(|| panic!("there is no {name}")), false)
    }

    pub(super) fn fields(self) -> impl Iterator<Item = (&'static str, Self)> {
        entries(&self.0["properties"]).map(|(name, schema)| (name, Self::new(schema)))
    }

    pub(super) fn requires(self, field: &str) -> bool {
        elements(&self.0["required"]).contains(&json!(field))
    }

    pub(super) fn allows(self, kind: &str) -> bool {
        self.1 && kind == "null" || self.0["type"] == kind || elements(&self.0["type"]).contains(&json!(kind))
    }

    pub(super) fn choices(self) -> &'static [Value] {
        elements(&self.0["enum"])
    }

    fn alternatives(self) -> impl Iterator<Item = Self> {
        elements(&self.0["oneOf"]).iter().chain(elements(&self.0["anyOf"])).map(Self::new)
    }

    /// Every value that it names.
    pub(super) fn named_values(self) -> impl Iterator<Item = &'static Value> {
        let single = ["default", "minimum", "maximum"].into_iter().filter_map(|key| self.0.get(key));
        elements(&self.0["examples"]).iter().chain(self.choices()).chain(single)
    }

    /// A value of this shape, with only the required fields.
    pub(super) fn sample(self) -> Value {
        if let Some(value) = self
            .named_values()
            .find(|value| !value.is_array())
            .cloned()
            .or(self.alternatives().next().map(Self::sample))
        {
            return value;
        }
        match self.0["type"].as_str().or(self.0["type"][0].as_str()).expect("it has a type") {
            "object" => self.fields().filter(|it| self.requires(it.0)).map(|(name, it)| (name, it.sample())).collect(),
            "array" => json!([Self::new(&self.0["items"]).sample()]),
            "string" => json!("text"),
            "boolean" => json!(true),
            "null" => Value::Null,
            kind => panic!("a schema of the type {kind} must name a value"),
        }
    }

    /// Stricter than a validator: a field that is not described is a flaw in every object.
    pub(super) fn check(self, value: &Value) -> Result<(), String> {
        let require = |holds: bool, flaw: &str| if holds { Ok(()) } else { Err(format!("{value} {flaw}")) };
        if self.1 && value.is_null() {
            return Ok(());
        }
        if self.alternatives().next().is_some() {
            return require(self.alternatives().any(|it| it.check(value).is_ok()), "fits no alternative");
        }
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_f64() => "number",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        require(self.allows(kind), "has another type")?;
        require(self.choices().is_empty() || self.choices().contains(value), "is none of the choices")?;
        let range = self.0["minimum"].as_u64().unwrap_or(0)..=self.0["maximum"].as_u64().unwrap_or(u64::MAX);
        require(value.as_u64().is_none_or(|number| range.contains(&number)), "is out of range")?;
        elements(value).iter().try_for_each(|element| Self::new(&self.0["items"]).check(element))?;
        for name in elements(&self.0["required"]).iter().filter_map(Value::as_str) {
            require(value.is_null() || value.get(name).is_some(), &format!("lacks {name}"))?;
        }
        if self.0["additionalProperties"] == true && self.fields().next().is_none() {
            return Ok(());
        }
        entries(value).try_for_each(|(name, field)| {
            let others = Some(&self.0["additionalProperties"]).filter(|others| others.is_object());
            let schema = self.0["properties"].get(name).or(others).ok_or(format!("{name} is not described"))?;
            Self::new(schema).check(field).map_err(|flaw| format!("{name}: {flaw}"))
        })
    }
}
