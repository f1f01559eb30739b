//! The OpenAPI description. The tests beside it hold it against the routes and their bodies.

#[cfg(test)]
mod reply_tests;
#[cfg(test)]
mod request_tests;
#[cfg(test)]
mod route_tests;
#[cfg(test)]
mod schema;

pub(crate) const OPENAPI: &str = include_str!("openapi.json");
