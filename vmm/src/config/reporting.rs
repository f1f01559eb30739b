//! The sections for the log and the metrics, field by field.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bellows_confine::process::LogStyle;
use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

use super::file::{lossy, lossy_if_any, or_default};

/// A change to the log. What it leaves out stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Logger")]
pub struct LoggerConfig {
    /// A file or a FIFO.
    #[serde(serialize_with = "lossy_if_any")]
    pub log_path: Option<PathBuf>,
    /// How much is logged.
    pub level: Option<LogLevel>,
    /// Puts the level into each line.
    pub show_level: Option<bool>,
    /// Puts the source file and line there.
    pub show_log_origin: Option<bool>,
    /// Logs only the modules whose path starts so.
    pub module: Option<String>,
}

impl LoggerConfig {
    /// This change, laid over the `earlier` settings.
    pub(crate) fn over(self, earlier: Self) -> Self {
        Self {
            log_path: self.log_path.or(earlier.log_path),
            level: self.level.or(earlier.level),
            show_level: self.show_level.or(earlier.show_level),
            show_log_origin: self.show_log_origin.or(earlier.show_log_origin),
            module: self.module.or(earlier.module),
        }
    }

    pub(crate) fn style(&self) -> LogStyle {
        let level = self.level.map(|level| match level {
            LogLevel::Off => LevelFilter::OFF,
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warning => LevelFilter::WARN,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
            LogLevel::Trace => LevelFilter::TRACE,
        });
        LogStyle {
            level,
            show_level: self.show_level == Some(true),
            show_origin: self.show_log_origin == Some(true),
            module: self.module.clone().unwrap_or_default(),
        }
    }
}

/// How much is logged. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum, JsonSchema)]
#[serde(try_from = "String")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names say it, and comments would become help text")]
#[schemars(inline, !try_from)]
pub enum LogLevel {
    Off,
    Error,
    #[value(alias = "warn")]
    Warning,
    Info,
    Debug,
    Trace,
}

impl TryFrom<String> for LogLevel {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::from_str(&text, true)
            .map_err(|_| format!("{text:?} is none of Off, Error, Warning, Info, Debug and Trace"))
    }
}

/// Where the metrics go.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Metrics")]
pub struct MetricsConfig {
    /// A file or a FIFO.
    #[serde(serialize_with = "lossy")]
    pub metrics_path: PathBuf,
    /// Puts the VM's `id` into each line.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub emit_id: bool,
    /// Put into each line as they are.
    pub properties: Option<BTreeMap<String, String>>,
}
