//! The node's log. A log that nobody reads blocks nothing: lines are dropped and counted.

use super::print::{BAD, BUSY, FAINT, ODD, PLAIN, STRONG, harmless};
use crate::handler::command::{OUTPUT_TARGET, OUTPUT_THREAD};
use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Jobs' output waits for the log beyond this many bytes, and so leaves room for the node's own lines.
const OUTPUT_ROOM: usize = 256 << 10;
const ROOM: usize = 8 << 20;
/// A log that takes nothing for this long is stuck, and is no longer waited for.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const CHUNK: usize = 4 << 10;

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { bytes: Vec::new(), dropped: 0, writing_since: None });
static FILLED: Condvar = Condvar::new();
static DRAINED: Condvar = Condvar::new();

struct Queue {
    bytes: Vec<u8>,
    dropped: u64,
    writing_since: Option<Instant>,
}

impl Queue {
    fn is_stuck(&self) -> bool {
        self.writing_since.is_some_and(|since| since.elapsed() >= STUCK_AFTER)
    }
}

/// `SOLOCRON_LOG` is a level, or `target=level` pairs. Libraries stay quiet unless it names them,
/// since at their lower levels they print URLs and headers.
pub fn start(json: bool, default: LevelFilter) -> Result<(), String> {
    let wanted = std::env::var("SOLOCRON_LOG").unwrap_or_default();
    let wanted: Targets = if wanted.is_empty() {
        Targets::new()
    } else {
        wanted.parse().map_err(|error| format!("SOLOCRON_LOG: {error}"))?
    };
    let filter = Targets::new()
        .with_target("solocron", wanted.default_level().unwrap_or(default))
        .with_targets(wanted);
    let has_colour = anstream::AutoStream::choice(&io::stderr()) != anstream::ColorChoice::Never;
    let layer = tracing_subscriber::fmt::layer().with_writer(|| Queued).log_internal_errors(false);
    let layer = match json {
        true => {
            layer.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed()
        }
        false => layer.event_format(Text { has_colour }).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(layer).init();
    std::thread::Builder::new()
        .name("solocron-log".into())
        .spawn(write_for_ever)
        .map(drop)
        .map_err(|error| error.to_string())
}

/// Waits until the log is written, or stuck.
pub fn flush() {
    let mut queue = QUEUE.lock().unwrap();
    while (!queue.bytes.is_empty() || queue.writing_since.is_some()) && !queue.is_stuck() {
        queue = DRAINED.wait_timeout(queue, STUCK_AFTER / 10).unwrap().0;
    }
}

fn write_for_ever() {
    loop {
        let mut queue =
            FILLED.wait_while(QUEUE.lock().unwrap(), |queue| queue.bytes.is_empty()).unwrap();
        let (bytes, dropped) =
            (std::mem::take(&mut queue.bytes), std::mem::take(&mut queue.dropped));
        queue.writing_since = Some(Instant::now());
        drop(queue);
        DRAINED.notify_all();
        for chunk in bytes.chunks(CHUNK) {
            let _ = io::stderr().write_all(chunk);
            QUEUE.lock().unwrap().writing_since = Some(Instant::now());
        }
        if dropped > 0 {
            tracing::warn!("{dropped} log lines were dropped because the log was not being read");
        }
        QUEUE.lock().unwrap().writing_since = None;
        DRAINED.notify_all();
    }
}

struct Queued;

impl Write for Queued {
    /// Gets one whole line each time.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let is_output = std::thread::current().name() == Some(OUTPUT_THREAD);
        let mut queue = QUEUE.lock().unwrap();
        while is_output && queue.bytes.len() > OUTPUT_ROOM && !queue.is_stuck() {
            queue = DRAINED.wait_timeout(queue, STUCK_AFTER / 10).unwrap().0;
        }
        if queue.bytes.len() > if is_output { OUTPUT_ROOM } else { ROOM } {
            queue.dropped += 1;
        } else {
            queue.bytes.is_empty().then(|| FILLED.notify_one());
            queue.bytes.extend_from_slice(line);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `TIME LEVEL job: message key=value`, or `TIME | job: line` for what a job prints.
struct Text {
    has_colour: bool,
}

#[derive(Default)]
struct Fields {
    job: String,
    message: String,
    rest: String,
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        let _ = match field.name() {
            "job" => write!(self.job, "{value}: "),
            "message" => self.message.write_str(value),
            name if value.contains([' ', '"']) => write!(self.rest, " {name}={value:?}"),
            name => write!(self.rest, " {name}={value}"),
        };
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for Text
{
    fn format_event(&self, _: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let (style, level) = match *event.metadata().level() {
            _ if event.metadata().target() == OUTPUT_TARGET => (FAINT, "    |"),
            Level::ERROR => (BAD, "ERROR"),
            Level::WARN => (ODD, " WARN"),
            Level::INFO => (BUSY, " INFO"),
            _ => (FAINT, "DEBUG"),
        };
        let [style, faint, strong] =
            if self.has_colour { [style, FAINT, STRONG] } else { [PLAIN; 3] };
        let (job, message, rest) =
            (harmless(&fields.job), harmless(&fields.message), harmless(&fields.rest));
        let now = jiff::Timestamp::now();
        writeln!(
            out,
            "{faint}{now:.3}{faint:#} {style}{level}{style:#} {strong}{job}{strong:#}{message}{faint}{rest}{faint:#}"
        )
    }
}
