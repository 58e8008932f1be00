//! From a compiled model to an artifact.

mod attempts;
pub(crate) mod blame;
mod cache_key;
mod engine;
mod quantization;
mod worker;

use std::path::Path;

use crate::reports::BuildReport;
use crate::{Artifact, Compiled, OutputFile, Result};
pub(crate) use attempts::installed_release;
use engine::PlanFile;
#[cfg(gpu)]
pub(crate) use worker::mapped_weights;

impl Compiled {
    /// Builds an engine for each segment, or takes it from the cache.
    ///
    /// TensorRT's builder runs in a child process. If it fails or crashes, the model is converted
    /// again with the plainest lowering. If that fails too, the error names the node; with fallback,
    /// the node moves to ONNX Runtime instead.
    pub fn build(&self) -> Result<Artifact> {
        self.build_artifact(None)
    }

    /// [`Compiled::build`] and [`Artifact::save`] in one step. The path is checked first, and a plain
    /// engine is written as it is built, so it is never held in memory.
    pub fn build_to(&self, path: &Path) -> Result<BuildReport> {
        self.compiler.claims(&self.model).write(path)?;
        let output = OutputFile::create(path)?;
        let plan_file = output.unnamed_file().map(|file| PlanFile { file, path });
        let artifact = self.build_artifact(plan_file)?;
        let is_written = plan_file.is_some() && artifact.model.is_none() && !artifact.report.cached;
        if is_written {
            output.commit().map(|()| artifact.report)
        } else {
            artifact.write(output, path)
        }
    }
}
