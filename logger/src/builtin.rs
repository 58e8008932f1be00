use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::{Logger, Severity};

/// Forwards to `tracing` under the target `tensorrt`. Verbose messages become debug events.
pub struct Tracing;

impl Logger for Tracing {
    fn log(&self, severity: Severity, message: &str) {
        match severity {
            Severity::InternalError | Severity::Error => {
                tracing::error!(target: "tensorrt", "{message}")
            }
            Severity::Warning => tracing::warn!(target: "tensorrt", "{message}"),
            Severity::Info => tracing::info!(target: "tensorrt", "{message}"),
            Severity::Verbose => tracing::debug!(target: "tensorrt", "{message}"),
        }
    }
}

/// Passes on the messages up to a severity.
pub struct Filtered {
    pub logger: Arc<dyn Logger>,
    pub least_severe: Severity,
}

impl Logger for Filtered {
    fn log(&self, severity: Severity, message: &str) {
        if severity <= self.least_severe {
            self.logger.log(severity, message);
        }
    }
}

/// Writes one JSON object on each line, with `time` (Unix seconds), `severity` and `message`.
pub struct JsonLines<W>(Mutex<W>);

impl<W> JsonLines<W> {
    pub fn new(writer: W) -> Self {
        Self(Mutex::new(writer))
    }
}

impl<W: Write + Send> Logger for JsonLines<W> {
    fn log(&self, severity: Severity, message: &str) {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let record = serde_json::json!({ "time": time, "severity": severity.to_string(), "message": message });
        let mut writer = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // A log that cannot be written has nowhere to say so, and must not fail the build.
        let _ = writer.write_all(format!("{record}\n").as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Default)]
    struct Buffer(Arc<Mutex<Vec<u8>>>);

    impl Buffer {
        fn text(&self) -> String {
            String::from_utf8(self.0.lock().unwrap().clone()).unwrap()
        }
    }

    impl Write for Buffer {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_message_stays_on_one_json_line() {
        let buffer = Buffer::default();
        JsonLines::new(buffer.clone()).log(Severity::Warning, "two\n\"lines\"");
        assert_eq!(buffer.text().lines().count(), 1);
        let record: serde_json::Value = serde_json::from_str(&buffer.text()).unwrap();
        assert_eq!(record["severity"], "warning");
        assert_eq!(record["message"], "two\n\"lines\"");
    }

    #[test]
    fn tracing_gets_the_messages_up_to_the_severity() {
        let buffer = Buffer::default();
        let writer = buffer.clone();
        let subscriber =
            tracing_subscriber::fmt().without_time().with_writer(move || writer.clone());
        tracing::subscriber::with_default(subscriber.finish(), || {
            let logger = Filtered { logger: Arc::new(Tracing), least_severe: Severity::Warning };
            logger.log(Severity::Warning, "kept");
            logger.log(Severity::Info, "dropped");
        });
        assert_eq!(buffer.text().trim(), "WARN tensorrt: kept");
    }
}
