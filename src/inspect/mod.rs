//! Looks inside engines: through the builder's log for a model, and on a GPU for a saved engine.

#[cfg(feature = "tensorrt")]
mod engine;
#[cfg(feature = "tensorrt")]
mod kernels;
#[cfg(feature = "tensorrt")]
mod steps;

use crate::reports::InspectReport;
use crate::{Artifact, Compiled, Result};

impl Compiled {
    /// Builds the engines, and lists their kernels. TensorRT-RTX needs no GPU for that.
    pub fn inspect(&self) -> Result<InspectReport> {
        let mut detailed = self.clone();
        detailed.compiler = self.compiler.with_settings(|settings| {
            (settings.builder.keep_node_names, settings.builder.list_kernels) = (true, true);
        });
        let report = detailed.build()?.report;
        Ok(InspectReport::new(report.tensorrt, report.engines, report.partition))
    }
}

impl Artifact {
    /// Loads the engines onto the GPU with this number, and asks TensorRT's inspector. That knows
    /// only the kernels' names unless [`keep_node_names`](crate::BuilderSettings) was set.
    pub fn inspect(&self, gpu: usize) -> Result<InspectReport> {
        #[cfg(gpu)]
        return self.inspect_on(gpu);
        #[cfg(not(gpu))]
        crate::Device::Gpu(gpu).check().map(|()| InspectReport::default())
    }
}
