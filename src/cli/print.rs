//! Tables, times and messages for a terminal. Colour follows `NO_COLOR` and whether it is one.

use crate::model::Outcome;
use crate::time::{Time, format_duration};
use anstyle::{AnsiColor, Style};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use std::borrow::Cow;
use std::io::{self, BufWriter, Write};
use std::time::Duration;
use unicode_width::UnicodeWidthStr;

pub const PLAIN: Style = Style::new();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BUSY: Style = AnsiColor::Cyan.on_default();
pub const ODD: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

pub type Cell = (Style, String);

pub fn plain(text: impl ToString) -> Cell {
    (PLAIN, text.to_string())
}

pub fn optional(text: Option<impl ToString>) -> Cell {
    text.map_or((FAINT, "-".into()), plain)
}

pub fn outcome(outcome: Outcome) -> Cell {
    let style = match outcome {
        Outcome::Succeeded => GOOD,
        Outcome::Skipped | Outcome::Cancelled => ODD,
        _ => BAD,
    };
    (style, outcome.to_string())
}

/// Text from a job or the store must not steer the terminal, or forge a line.
pub fn harmless(text: &str) -> Cow<'_, str> {
    let is_harmful = |c: char| c.is_control() && c != '\t';
    if !text.contains(is_harmful) {
        return text.into();
    }
    text.chars()
        .map(|c| if is_harmful(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

pub fn message(style: Style, label: &str, text: &str) {
    let _ = writeln!(anstream::stderr(), "{style}{label}:{style:#} {}", harmless(text));
}

pub fn say(text: impl AsRef<str>) {
    let _ = writeln!(io::stderr(), "{}", harmless(text.as_ref()));
}

pub fn warn(text: impl AsRef<str>) {
    message(ODD, "warning", text.as_ref());
}

pub fn text(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush())
}

pub fn json(value: &impl serde::Serialize) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, value)?;
    writeln!(out).and_then(|()| out.flush())
}

/// With no `header`, only the rows are printed.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> io::Result<()> {
    let header = Some(header.iter().map(|title| (STRONG, title.to_string())).collect::<Vec<_>>())
        .filter(|row| !row.is_empty());
    let measure = |(style, text): Cell| {
        let text = if let Cow::Owned(escaped) = harmless(&text) { escaped } else { text };
        (style, if text.is_ascii() { text.len() } else { text.width() }, text)
    };
    let rows: Vec<Vec<_>> =
        header.into_iter().chain(rows).map(|row| row.into_iter().map(measure).collect()).collect();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in &rows {
        widths.iter_mut().zip(row).for_each(|(most, (_, width, _))| *most = *width.max(most));
    }
    let has_colour = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    for row in &rows {
        let mut gap = 0;
        for ((style, width, text), most) in row.iter().zip(&widths) {
            let style = if has_colour { *style } else { PLAIN };
            if !text.is_empty() {
                write!(out, "{:gap$}{style}{text}{style:#}", "")?;
                gap = 0;
            }
            gap += most + 2 - width;
        }
        writeln!(out)?;
    }
    out.flush()
}

pub fn local(time: Timestamp, zone: &TimeZone) -> String {
    jiff::ZonedDateTime::new(time, zone.clone()).strftime("%a %Y-%m-%d %H:%M:%S %Z").to_string()
}

/// To two units, as "3h20m".
pub fn roughly(duration: Duration) -> String {
    let unit = [3_600, 60, 1]
        .into_iter()
        .zip([86_400, 3_600, 1])
        .find(|(_, from)| duration.as_secs() >= *from);
    format_duration(
        unit.map_or(duration, |(unit, _)| Duration::from_secs(duration.as_secs() / unit * unit)),
    )
}

pub fn relative(time: Timestamp, now: Time) -> String {
    let (time, whole) =
        (Time::from(time), |duration: Duration| roughly(Duration::from_secs(duration.as_secs())));
    if time > now {
        format!("in {}", whole(time.since(now) + Duration::from_millis(999)))
    } else {
        format!("{} ago", whole(now.since(time)))
    }
}

pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
