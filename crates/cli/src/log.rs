//! Sets up logging to standard error. Lines begin with `flexor:`, to tell them from the workers' output.

use std::{env, fmt, io};

use flexor_api::env::LOG;
use tracing::{Event, Level, Subscriber, warn};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer, layer},
    prelude::*,
    registry::LookupSpan,
};

pub fn start(with_timestamps: bool) {
    let asked = env::var(LOG).unwrap_or_default();
    let known = asked.parse().ok();
    let level = known.unwrap_or(Level::INFO);
    let filter = Targets::new().with_target("flexor", level).with_default(level.min(Level::WARN));
    let lines = layer().with_writer(io::stderr).with_ansi(false).with_target(false).log_internal_errors(false);
    let lines = if with_timestamps { lines.boxed() } else { lines.event_format(Prefixed).boxed() };
    tracing_subscriber::registry().with(lines).with(filter).init();
    if known.is_none() && !asked.is_empty() {
        warn!("{LOG}={asked} is no level, so it is info: give error, warn, info, debug or trace");
    }
}

struct Prefixed;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Prefixed {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        writer.write_str(match *event.metadata().level() {
            Level::ERROR => "flexor: error: ",
            Level::WARN => "flexor: warning: ",
            _ => "flexor: ",
        })?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
