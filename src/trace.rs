//! A timeline of the driver's work, from all registered profilers.

use std::path::Path;

use trtforge_profiler::{Factories, Options, Run};

use crate::files::IS_READ;
use crate::{Error, FileClaims, OutputFile, Result};

/// Records until it is finished or dropped. The host's spans come from `tracing`, through
/// [`profiler::host::layer`](crate::profiler::host::layer).
pub struct Trace(Run);

impl Trace {
    /// Fails while another trace is recorded.
    pub fn start() -> Result<Self> {
        // It fails only if the program has registered it already.
        #[cfg(gpu)]
        let _ = Factories::global().register("tensorrt", trtforge_tensorrt::layer_profiler);
        let run = Run::start(Factories::global(), &Options::default());
        run.map(Self).map_err(|error| Error::Unavailable(error.to_string()))
    }

    /// Fails if the path cannot be written, or names a file that trtforge has read in this process.
    pub fn check_path(path: &Path) -> Result<()> {
        if trtforge_formats::was_read(path) {
            return Err(Error::write(path, IS_READ));
        }
        FileClaims::default().write(path)
    }

    /// Writes a file that <https://ui.perfetto.dev> opens. Returns notes on what it lacks.
    pub fn finish(self, path: &Path) -> Result<Vec<String>> {
        let report = self.0.finish();
        Self::check_path(path)?;
        let mut timeline = report.timeline;
        let declined = report
            .declined
            .iter()
            .map(|(name, reason)| format!("the profiler `{name}` declined: {reason}"));
        let failed = report
            .failures
            .iter()
            .map(|(name, error)| format!("the profiler `{name}` gave nothing: {error}"));
        timeline.notes.extend(declined.chain(failed));
        OutputFile::write(path, &[timeline.to_trace().to_string()]).map(|()| timeline.notes)
    }
}
