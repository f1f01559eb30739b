//! One entry of the table of routes. Its handler's type says what it takes and gives.

use std::marker::PhantomData;

use anyhow::{Result, ensure};
use schemars::{Schema, SchemaGenerator};
use serde_json::{Map, Value};

use super::Monitor;
use super::caller::Caller;
use super::content::{Answer, Content};
use crate::Vm;
use crate::config::{Body, ConfigError, any_json, from_json};

/// A call whose body should be a `T`. The handler parses it, and so decides which of two mistakes is named.
pub(super) struct Call<'a, T> {
    pub(super) monitor: &'a Monitor,
    pub(super) caller: &'a Caller,
    /// What stood for the route's parameter, if it has one.
    pub(super) id: &'a str,
    body: &'a [u8],
    kind: PhantomData<T>,
}

impl<T: Body> Call<'_, T> {
    pub(super) fn body(&self) -> Result<T, ConfigError> {
        from_json(self.body)
    }

    /// For a body that need be no object.
    pub(super) fn any_json(&self) -> Result<Value, ConfigError> {
        any_json(self.body)
    }
}

type Handler = dyn Fn(&Monitor, &Caller, &str, &[u8]) -> Result<Option<Content>> + Send + Sync;
#[cfg(any(test, feature = "fuzzing"))]
type Parser = fn(&[u8]) -> Result<(), ConfigError>;

pub(super) struct Route {
    pub(super) method: &'static str,
    /// It may end in a parameter, such as `{drive_id}`.
    pub(super) path: &'static str,
    handler: Box<Handler>,
    /// Only reads a body, and does nothing.
    #[cfg(any(test, feature = "fuzzing"))]
    pub(super) parser: Option<Parser>,
    pub(super) bearing: Bearing,
    pub(super) about: About,
}

/// How a call that is no read bears on a migration.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Bearing {
    /// What it changes must go with the guest, so the last pause waits for it.
    Changes,
    /// It moves the guest, and takes turns with others by the VM's history.
    Moves,
    /// It acts on the migration alone, even while that holds the setup or hands the guest over.
    Steers,
}

type Describe = fn(&mut SchemaGenerator) -> Schema;

/// What the OpenAPI description says of a route.
#[derive(Default)]
pub(super) struct About {
    pub(super) operation: &'static str,
    pub(super) summary: &'static str,
    pub(super) when: Option<&'static str>,
    pub(super) body: Option<Describe>,
    /// No body is then as good as an empty object.
    pub(super) is_body_optional: bool,
    pub(super) example: &'static str,
    /// With its media type. Without one the status is 204.
    pub(super) reply: Option<(&'static str, Describe)>,
}

impl Route {
    pub(super) fn get<A: Answer + 'static>(path: &'static str, answer: fn(&Monitor) -> Result<A>) -> Self {
        Self::new("GET", path, move |monitor, _, _, _| answer(monitor))
    }

    pub(super) fn put<T: Body + 'static, A: Answer + 'static>(
        path: &'static str,
        act: fn(Call<T>) -> Result<A>,
    ) -> Self {
        Self::with_body("PUT", path, act)
    }

    pub(super) fn patch<T: Body + 'static>(path: &'static str, act: fn(Call<T>) -> Result<()>) -> Self {
        Self::with_body("PATCH", path, act)
    }

    /// One that removes the device which its path names.
    pub(super) fn delete(path: &'static str, remove: fn(&Vm, &str) -> Result<(), crate::Error>) -> Self {
        Self::new("DELETE", path, move |monitor, _, id, body| {
            ensure!(body.is_empty(), "this call takes no body");
            Ok(remove(&*monitor.vm()?, id)?)
        })
    }

    /// One whose body is empty, or an empty object.
    pub(super) fn bodiless<A: Answer + 'static>(
        method: &'static str,
        path: &'static str,
        act: fn(&Monitor) -> Result<A>,
    ) -> Self {
        Self::new(method, path, move |monitor, _, _, body| {
            ensure!(body.is_empty() || from_json::<Map<_, _>>(body)?.is_empty(), "this call takes no fields");
            act(monitor)
        })
    }

    fn with_body<T: Body + 'static, A: Answer + 'static>(
        method: &'static str,
        path: &'static str,
        act: fn(Call<T>) -> Result<A>,
    ) -> Self {
        let mut route = Self::new(method, path, move |monitor, caller, id, body| {
            act(Call { monitor, caller, id, body, kind: PhantomData })
        });
        #[cfg(any(test, feature = "fuzzing"))]
        route.parser.replace(|body| from_json::<T>(body).map(drop));
        route.about.body = Some(SchemaGenerator::subschema_for::<T>);
        route
    }

    fn new<A: Answer>(
        method: &'static str,
        path: &'static str,
        act: impl Fn(&Monitor, &Caller, &str, &[u8]) -> Result<A> + Send + Sync + 'static,
    ) -> Self {
        Self {
            method,
            path,
            handler: Box::new(move |monitor, caller, id, body| act(monitor, caller, id, body).map(A::into_content)),
            #[cfg(any(test, feature = "fuzzing"))]
            parser: None,
            bearing: Bearing::Changes,
            about: About { reply: A::MEDIA_TYPE.zip(Some(A::schema as Describe)), ..About::default() },
        }
    }

    /// Clients that are generated from the description name their function after the `operation`.
    pub(super) fn named(mut self, operation: &'static str, summary: &'static str) -> Self {
        (self.about.operation, self.about.summary) = (operation, summary);
        self
    }

    /// Says when it can be called, unless that is at any time.
    pub(super) fn when(mut self, when: &'static str) -> Self {
        self.about.when = Some(when);
        self
    }

    /// Every route that takes a body needs one.
    pub(super) fn example(mut self, json: &'static str) -> Self {
        self.about.example = json;
        self
    }

    pub(super) fn bearing(self, bearing: Bearing) -> Self {
        Self { bearing, ..self }
    }

    pub(super) fn body_optional(mut self) -> Self {
        self.about.is_body_optional = true;
        self
    }

    /// What `path` has in the place of the parameter, if it is this route's path.
    pub(super) fn id_in<'p>(&self, path: &'p str) -> Option<&'p str> {
        match self.path.split_once('{') {
            Some((start, _)) => path.strip_prefix(start),
            None => (path == self.path).then_some(""),
        }
    }

    /// The path without its parameter, if it has one.
    pub(super) fn collection(&self) -> Option<&'static str> {
        self.path.split_once("/{").map(|(start, _)| start)
    }

    pub(super) fn call(&self, monitor: &Monitor, caller: &Caller, id: &str, body: &[u8]) -> Result<Option<Content>> {
        (self.handler)(monitor, caller, id, if self.about.is_body_optional && body.is_empty() { b"{}" } else { body })
    }
}
