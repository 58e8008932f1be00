//! Where TensorRT's messages go.

use std::sync::Arc;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracing::Level;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;
use trtforge_logger::{DEFAULT_LOGGER, Filtered, Logger, Loggers, Severity};

use super::terminal::{note, printable};

/// It is given each event whole.
struct EventWriter;

impl std::io::Write for EventWriter {
    fn write(&mut self, event: &[u8]) -> std::io::Result<usize> {
        note(String::from_utf8_lossy(event).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Logging")]
pub struct Args {
    /// The registered logger that gets TensorRT's messages; `json` writes JSON lines to stderr
    #[arg(long, global = true, value_name = "NAME", default_value = DEFAULT_LOGGER)]
    logger: String,
    /// The least severe of TensorRT's messages to log
    #[arg(long, global = true, value_name = "SEVERITY", default_value = "warning", value_parser = severities())]
    pub log_level: Severity,
}

fn severities() -> impl TypedValueParser<Value = Severity> {
    PossibleValuesParser::new(["error", "warning", "info", "verbose"])
        .try_map(|name| name.parse::<Severity>())
}

impl Args {
    /// Sends `tracing` events to stderr and its spans to the host profiler, and gives the logger for TensorRT.
    pub fn start(&self) -> Result<Arc<dyn Logger>> {
        let loggers = Loggers::global();
        let unknown = || {
            format!(
                "there is no logger `{}`; the registered ones are {}",
                self.logger,
                loggers.names().join(", ")
            )
        };
        let logger = loggers.get(&self.logger).with_context(unknown)?;
        let level = match self.log_level {
            Severity::InternalError | Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARN,
            Severity::Info => Level::INFO,
            Severity::Verbose => Level::DEBUG,
        };
        let events = tracing_subscriber::fmt::layer().without_time().with_writer(|| EventWriter);
        let events = events.with_filter(filter_fn(move |metadata| {
            metadata.is_event() && *metadata.level() <= level
        }));
        // A program that embeds the command line may have a subscriber of its own.
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(events).with(trtforge_profiler::host::layer()),
        );
        let logger = Arc::new(move |severity, message: &str| {
            logger.log(severity, &printable(message.trim_end()))
        });
        Ok(Arc::new(Filtered { logger, least_severe: self.log_level }))
    }
}
