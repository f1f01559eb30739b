//! The document.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

/// Why the document has stayed as it was.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// It would pass its limit.
    #[error("the metadata would have {bytes} bytes, and may have {limit}: shorten it, or raise --mmds-size-limit")]
    TooLarge {
        /// As JSON without spaces.
        bytes: usize,
        /// The most that it may have.
        limit: usize,
    },
    /// There is nothing to change.
    #[error("there is no metadata to patch yet: put some first")]
    Empty,
}

/// Holds what the guest can read. No snapshot and no clone gets it.
pub struct Store {
    limit: usize,
    /// Held through a change, so that no patch is lost. Readers never wait for it.
    changing: Mutex<()>,
    document: Mutex<Option<Arc<Value>>>,
}

impl Default for Store {
    fn default() -> Self {
        Self::new(Self::DEFAULT_LIMIT)
    }
}

impl Store {
    /// In bytes.
    pub const DEFAULT_LIMIT: usize = 51_200;

    /// An empty one, for a document of up to `limit` bytes as JSON without spaces.
    pub fn new(limit: usize) -> Self {
        Self { limit, changing: Mutex::default(), document: Mutex::default() }
    }

    /// `None` until something has been put.
    pub fn get(&self) -> Option<Arc<Value>> {
        self.document.lock().clone()
    }

    /// Replaces the document.
    ///
    /// # Errors
    /// If the new one is too large.
    pub fn put(&self, document: Value) -> Result<(), StoreError> {
        let _changing = self.changing.lock();
        self.replace(document)
    }

    /// Applies a merge patch of RFC 7396.
    ///
    /// # Errors
    /// If there is no document, or the result is too large.
    pub fn patch(&self, patch: &Value) -> Result<(), StoreError> {
        let _changing = self.changing.lock();
        let mut document = Value::clone(&*self.get().ok_or(StoreError::Empty)?);
        json_patch::merge(&mut document, patch);
        self.replace(document)
    }

    /// Fails unless a document of so many `bytes` would fit.
    pub fn check_size(&self, bytes: usize) -> Result<(), StoreError> {
        if bytes > self.limit { Err(StoreError::TooLarge { bytes, limit: self.limit }) } else { Ok(()) }
    }

    fn replace(&self, document: Value) -> Result<(), StoreError> {
        self.check_size(document.to_string().len())?;
        let _old = self.document.lock().replace(document.into());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_merges_and_a_refusal_changes_nothing() {
        let store = Store::new(32);
        assert_eq!((store.patch(&json!({})), store.get()), (Err(StoreError::Empty), None));
        store.put(json!({ "a": { "b": 1, "c": 2 }, "d": [1] })).unwrap();
        store.patch(&json!({ "a": { "b": null, "e": "x" }, "d": [2] })).unwrap();
        let merged = Some(Arc::new(json!({ "a": { "c": 2, "e": "x" }, "d": [2] })));
        assert_eq!(store.get(), merged);
        assert_eq!(store.patch(&json!({ "f": 1 })), Err(StoreError::TooLarge { bytes: 35, limit: 32 }));
        assert_eq!(store.put("x".repeat(31).into()), Err(StoreError::TooLarge { bytes: 33, limit: 32 }));
        assert_eq!(store.get(), merged);
        store.put("x".repeat(30).into()).unwrap();
    }
}
