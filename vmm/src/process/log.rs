//! Where log lines go, and how they look.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;

use anyhow::{Context, Result};
use bellows_devices::{Output, Overflow};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Level {
    Off,
    Error,
    #[value(alias = "warn")]
    Warning,
    Info,
    Debug,
    Trace,
}

/// Puts what its function returns before each message.
struct Prefixed<F>(F);

impl<S, N, F> FormatEvent<S, N> for Prefixed<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: Fn() -> String,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        write!(line, "{} ", (self.0)())?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

fn install(level: LevelFilter, sink: impl Write + Send + 'static, prefix: impl Fn() -> String + Send + Sync + 'static) {
    let format = tracing_subscriber::fmt().log_internal_errors(false).event_format(Prefixed(prefix));
    format.with_max_level(level).with_writer(Mutex::new(sink)).init();
}

/// Warnings only, as plain notices.
pub(crate) fn log_for_people() {
    install(LevelFilter::WARN, io::stderr(), || "bellows:".into());
}

/// Lines wait here, so that a log that nobody reads holds up no thread.
static QUEUE: OnceLock<Output> = OnceLock::new();

struct Queued(&'static Output);

impl Write for Queued {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(line);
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

pub(super) fn flush() {
    QUEUE.get().inspect(|queue| queue.flush());
}

pub(crate) fn log_like_firecracker(id: String, level: Level, sink: impl Write + Send + 'static) -> io::Result<()> {
    let queue = Output::new(Lossy(sink), Overflow::Drop, drop)?;
    let sink = Queued(QUEUE.get_or_init(|| queue));
    let level = match level {
        Level::Off => LevelFilter::OFF,
        Level::Error => LevelFilter::ERROR,
        Level::Warning => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
        Level::Trace => LevelFilter::TRACE,
    };
    install(level, sink, move || format!("{} [{id}:{}]", local_time(), std::thread::current().name().unwrap_or("-")));
    Ok(())
}

/// Opens a file or a FIFO. A FIFO needs no reader yet, and drops lines when it is full.
pub(crate) fn open_log(path: &Path) -> Result<File> {
    let opened = File::options().read(true).append(true).create(true).custom_flags(libc::O_NONBLOCK).open(path);
    opened.with_context(|| format!("cannot log to {path:?} (choose another --log-path)"))
}

#[allow(unsafe_code)]
fn local_time() -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    // SAFETY: zeros are a valid `tm`, and both pointers are to live values.
    let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = unsafe {
        let mut time = std::mem::zeroed();
        libc::localtime_r(&(now.as_secs() as _), &mut time);
        time
    };
    let (year, month, nanos) = (tm_year + 1900, tm_mon + 1, now.subsec_nanos());
    format!("{year}-{month:02}-{tm_mday:02}T{tm_hour:02}:{tm_min:02}:{tm_sec:02}.{nanos:09}")
}
