//! What decides an engine, as a key of the cache.

use trtforge_layers::Network;
use trtforge_tensorrt::{Architecture, BuildOptions, Library, Product};

use crate::cache::CacheKey;

/// What an engine for this machine depends on: the driver's CUDA version, and each GPU's name and
/// compute capability.
type LocalGpus = (String, Vec<(String, (i32, i32))>);

#[cfg(feature = "cuda")]
fn local_gpus() -> Option<LocalGpus> {
    let driver = trtforge_cuda::Driver::load().ok()?;
    let gpus = driver.gpus().ok()?.into_iter().map(|gpu| (gpu.name, gpu.compute_capability));
    Some((driver.cuda_version(), gpus.collect()))
}

#[cfg(not(feature = "cuda"))]
fn local_gpus() -> Option<LocalGpus> {
    None
}

impl CacheKey {
    /// The network stands for the model, its weights, the settings and the converters. `None` if the
    /// engine is for this machine's GPU, and that cannot be identified.
    pub(super) fn of_engine(
        network: &Network,
        options: &BuildOptions,
        gpu: usize,
        library: &Library,
    ) -> Option<Self> {
        let version = library.version;
        let is_rtx = version.product == Product::Rtx;
        let gpus = if !is_rtx || options.targets.contains(&Architecture::Current) {
            Some((gpu, local_gpus()?))
        } else {
            None
        };
        // Builds of one version can differ, and so can the libraries for CUDA 12 and 13.
        let library_bytes = library.path.metadata().map(|file| file.len()).ok();
        let tensorrt = (is_rtx, version.major, version.minor, version.patch, library_bytes);
        Some(Self::of([network], &(tensorrt, gpus, options)))
    }

    /// The key of the engine's build log.
    pub(super) fn of_log(self) -> Self {
        Self(blake3::keyed_hash(self.0.as_bytes(), b"log"))
    }
}
