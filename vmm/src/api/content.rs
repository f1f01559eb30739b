//! What a reply carries.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Serialize;

/// A reply's body.
#[derive(Debug)]
pub(super) struct Content {
    pub(super) media_type: &'static str,
    pub(super) text: String,
}

/// What a route may return.
pub(super) trait Answer: Sized {
    /// `None` stands for status 204.
    const MEDIA_TYPE: Option<&str>;

    fn into_text(self) -> String;

    fn schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string" })
    }

    fn into_content(self) -> Option<Content> {
        Self::MEDIA_TYPE.map(|media_type| Content { media_type, text: self.into_text() })
    }
}

impl Answer for () {
    const MEDIA_TYPE: Option<&str> = None;

    fn into_text(self) -> String {
        String::new()
    }
}

pub(super) struct Json<T>(pub(super) T);

impl<T: Serialize + JsonSchema> Answer for Json<T> {
    const MEDIA_TYPE: Option<&str> = Some("application/json");

    fn into_text(self) -> String {
        serde_json::json!(self.0).to_string()
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}
