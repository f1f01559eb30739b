//! Where log lines go, and how they look.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use bellows_devices::{Count, Output, Overflow};
use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::local_time;
use crate::config::{LogLevel, LoggerConfig};

/// Puts what its function returns before each message, and drops those for which it returns nothing.
struct Prefixed<F>(F);

impl<S, N, F> FormatEvent<S, N> for Prefixed<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: Fn(&Metadata<'_>) -> Option<String>,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let Some(prefix) = (self.0)(event.metadata()) else { return Ok(()) };
        write!(line, "{prefix} ")?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

fn install<W: Write + 'static>(
    level: LevelFilter,
    sink: fn() -> W,
    prefix: impl Fn(&Metadata<'_>) -> Option<String> + Send + Sync + 'static,
) {
    let format = tracing_subscriber::fmt().log_internal_errors(false).event_format(Prefixed(prefix));
    format.with_max_level(level).with_writer(sink).init();
}

/// Warnings only, as plain notices.
pub(crate) fn log_for_people() {
    install(LevelFilter::WARN, io::stderr, |_| Some("bellows:".into()));
}

/// The log in Firecracker's format.
#[derive(Default)]
struct Log {
    settings: LoggerConfig,
    /// Lines wait here, so that a log that nobody reads holds up no thread.
    queue: Option<Arc<Output>>,
    /// The lines from before the process may start a thread for that.
    early: Vec<u8>,
}

static LOG: LazyLock<Mutex<Log>> = LazyLock::new(Mutex::default);
static MISSED: LazyLock<Count> = LazyLock::new(Count::default);

struct Queued;

impl Write for Queued {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match &mut *LOG.lock() {
            Log { queue: Some(queue), .. } => MISSED.add((!queue.offer(line)).into()),
            Log { early, .. } => early.extend(line),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Drops what does not fit, as a full FIFO demands.
pub(crate) struct Lossy<W>(pub(crate) W);

impl<W: Write> Write for Lossy<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.0.write(bytes).unwrap_or(bytes.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().or(Ok(()))
    }
}

/// The same line by line, since a FIFO takes a short write whole or not at all.
struct Lines<W>(W);

impl<W: Write> Write for Lines<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            MISSED.add(self.0.write_all(line).is_err().into());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().or(Ok(()))
    }
}

pub(super) fn flush() {
    let queue = LOG.lock().queue.clone();
    queue.inspect(|queue| queue.flush());
}

pub(crate) fn missed_log_lines() -> u64 {
    MISSED.get()
}

pub(crate) fn logs_to_a_file() -> bool {
    LOG.lock().settings.log_path.is_some()
}

fn prefix(id: &str, about: &Metadata<'_>) -> Option<String> {
    let settings = &LOG.lock().settings;
    let most = match settings.level.unwrap_or(LogLevel::Info) {
        LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warning => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    if *about.level() > most || !about.target().starts_with(settings.module.as_deref().unwrap_or_default()) {
        return None;
    }
    let shown = |wish: Option<bool>, text: String| if wish == Some(true) { text } else { String::new() };
    let level = shown(settings.show_level, format!(":{}", about.level()));
    let origin =
        shown(settings.show_log_origin, format!(":{}:{}", about.file().unwrap_or("?"), about.line().unwrap_or(0)));
    Some(format!("{} [{id}:{}{level}{origin}]", local_time(), std::thread::current().name().unwrap_or("-")))
}

/// Lines are kept until [`start_log`].
pub(crate) fn log_like_firecracker(id: String, settings: LoggerConfig) {
    LOG.lock().settings = settings;
    install(LevelFilter::TRACE, || Queued, move |about| prefix(&id, about));
}

/// Sends lines to `file` from here on, or else to standard output.
pub(crate) fn start_log(file: Option<File>) -> io::Result<()> {
    let sink = file.map_or_else(|| Box::new(io::stdout()) as Box<dyn Write + Send>, |file| Box::new(file));
    let (queue, mut log) = (Output::new(Lines(sink), Overflow::Drop, drop)?, LOG.lock());
    queue.push(&std::mem::take(&mut log.early));
    log.queue = Some(Arc::new(queue));
    Ok(())
}

/// `file` is the one that `change` names. Returns all the settings.
pub(crate) fn change_log(change: LoggerConfig, file: Option<File>) -> io::Result<LoggerConfig> {
    file.map(|file| start_log(Some(file))).transpose()?;
    let settings = &mut LOG.lock().settings;
    *settings = LoggerConfig {
        log_path: change.log_path.or(settings.log_path.take()),
        level: change.level.or(settings.level),
        show_level: change.show_level.or(settings.show_level),
        show_log_origin: change.show_log_origin.or(settings.show_log_origin),
        module: change.module.or(settings.module.take()),
    };
    Ok(settings.clone())
}

/// Opens a file or a FIFO. A FIFO needs no reader yet, and refuses a write when it is full.
pub(crate) fn open_sink(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}
