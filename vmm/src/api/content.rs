//! What a reply carries.

use serde_json::Value;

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

impl Answer for Value {
    const MEDIA_TYPE: Option<&str> = Some("application/json");

    fn into_text(self) -> String {
        self.to_string()
    }
}
