//! What runs on Linux guests: the benchmarks, through the API, and the stress run, through [`stress::Machine`].

mod console;
mod monitor;
mod network;
#[expect(missing_docs, reason = "each function measures the rows of its name")]
pub mod scenarios;
pub mod stress;
