//! Where log lines go, and how they look.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use bellows_devices::{Count, Output, Overflow};
use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};

use super::local_time;

/// Writes a line for each event. Nothing here opens a span, and the usual subscriber's table for them takes 32 KiB.
struct Logger {
    level: LevelFilter,
    /// What comes before the message. Without that there is no line.
    prefix: fn(&Metadata<'_>) -> Option<String>,
    sink: fn(&[u8]),
}

impl Logger {
    fn install(self) {
        tracing::subscriber::set_global_default(self).expect("a process has one log");
    }
}

impl Subscriber for Logger {
    fn enabled(&self, about: &Metadata<'_>) -> bool {
        // That crate's messages repeat errors that it also returns, without bounds and in its own terms.
        about.is_event() && *about.level() <= self.level && !about.target().starts_with("imago")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event<'_>) {
        let Some(mut line) = (self.prefix)(event.metadata()).map(|prefix| prefix + " ") else { return };
        if DefaultFields::new().format_fields(Writer::new(&mut line), event).is_ok() {
            (self.sink)((line + "\n").as_bytes());
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

/// Warnings only, as plain notices.
pub fn log_for_people() {
    let sink = |line: &[u8]| _ = io::stderr().write_all(line);
    Logger { level: LevelFilter::WARN, prefix: |_| Some("bellows:".into()), sink }.install();
}

/// Which lines the log in Firecracker's format has, and what each tells.
#[derive(Default)]
pub struct LogStyle {
    /// `INFO` by default.
    pub level: Option<LevelFilter>,
    pub show_level: bool,
    pub show_origin: bool,
    /// Only the modules whose path starts so.
    pub module: String,
}

/// The log in Firecracker's format.
#[derive(Default)]
struct Log {
    id: String,
    style: LogStyle,
    /// Without one, lines go to standard output.
    file: Option<Arc<File>>,
    /// Lines wait here, so that a log that nobody reads holds up no thread.
    queue: Option<Arc<Output>>,
    /// The lines from before the process may start a thread for that.
    early: Vec<u8>,
}

static LOG: LazyLock<Mutex<Log>> = LazyLock::new(Mutex::default);
/// That of `Log::file`, for a signal handler. Relaxed: it names a file and publishes nothing.
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
static MISSED: LazyLock<Count> = LazyLock::new(Count::default);

fn enqueue(line: &[u8]) {
    match &mut *LOG.lock() {
        Log { queue: Some(queue), .. } => MISSED.add((!queue.offer(line)).into()),
        Log { early, .. } => early.extend(line),
    }
}

/// Drops and counts the lines that do not fit. A FIFO takes a short write whole or not at all.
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

pub fn missed_log_lines() -> u64 {
    MISSED.get()
}

/// Async-signal-safe.
pub(super) fn descriptor() -> Option<RawFd> {
    Some(DESCRIPTOR.load(Relaxed)).filter(|&descriptor| descriptor >= 0)
}

/// Says in the log's file why the process ends, since a daemon's standard error leads nowhere.
pub fn log_last_words(message: impl fmt::Display) {
    if descriptor().is_some() {
        tracing::error!("{message}");
        let log = &mut *LOG.lock();
        log.file.iter().for_each(|file| _ = (&**file).write_all(&std::mem::take(&mut log.early)));
    } else {
        // A warning from before the log started may be what explains the end.
        let _ = io::stderr().write_all(&std::mem::take(&mut LOG.lock().early));
    }
}

fn prefix(about: &Metadata<'_>) -> Option<String> {
    let Log { id, style, .. } = &*LOG.lock();
    if *about.level() > style.level.unwrap_or(LevelFilter::INFO) || !about.target().starts_with(&style.module) {
        return None;
    }
    let shown = |is_wanted: bool, text: String| if is_wanted { text } else { String::new() };
    let level = shown(style.show_level, format!(":{}", about.level()));
    let origin = shown(style.show_origin, format!(":{}:{}", about.file().unwrap_or("?"), about.line().unwrap_or(0)));
    Some(format!("{} [{id}:{}{level}{origin}]", local_time(), std::thread::current().name().unwrap_or("-")))
}

/// Lines are kept until [`start_log`].
pub fn log_like_firecracker(id: String, style: LogStyle, file: Option<File>) {
    DESCRIPTOR.store(file.as_ref().map_or(-1, AsRawFd::as_raw_fd), Relaxed);
    *LOG.lock() = Log { id, style, file: file.map(Arc::new), ..Log::default() };
    Logger { level: LevelFilter::TRACE, prefix, sink: enqueue }.install();
}

pub fn start_log() -> io::Result<()> {
    let file = LOG.lock().file.clone();
    direct(file)
}

fn direct(file: Option<Arc<File>>) -> io::Result<()> {
    let sink = file.clone().map_or_else(|| Box::new(io::stdout()) as Box<dyn Write + Send>, |file| Box::new(file));
    let (queue, mut log) = (Output::new(Lines(sink), Overflow::Drop, drop)?, LOG.lock());
    queue.push(&std::mem::take(&mut log.early));
    DESCRIPTOR.store(file.as_ref().map_or(-1, AsRawFd::as_raw_fd), Relaxed);
    (log.file, log.queue) = (file, Some(Arc::new(queue)));
    Ok(())
}

/// Without a `file`, the lines go where they went.
pub fn change_log(style: LogStyle, file: Option<File>) -> io::Result<()> {
    file.map(|file| direct(Some(Arc::new(file)))).transpose()?;
    LOG.lock().style = style;
    Ok(())
}
