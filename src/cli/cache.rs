//! The options for the engine cache.

#[cfg(feature = "tensorrt")]
use {
    trtforge_layers::Network,
    trtforge_runtime::{CacheKey, EngineCache},
    trtforge_tensorrt::{BuildOptions, Library, Product, Target},
};

const DEFAULT_MEGABYTES: u32 = 10_000;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Neither reuse an earlier engine, nor keep this one
    #[arg(long, help_heading = "Engine cache")]
    pub no_cache: bool,
    /// The most that the cache may hold
    #[arg(long, value_name = "MEGABYTES", default_value_t = DEFAULT_MEGABYTES, help_heading = "Engine cache")]
    cache_size: u32,
}

impl Default for Args {
    fn default() -> Self {
        Self { no_cache: false, cache_size: DEFAULT_MEGABYTES }
    }
}

#[cfg(feature = "tensorrt")]
impl Args {
    pub fn cache(&self) -> Option<EngineCache> {
        let folder = dirs::cache_dir().filter(|_| !self.no_cache)?.join("trtforge");
        Some(EngineCache { folder, largest_bytes: u64::from(self.cache_size) * 1_000_000 })
    }
}

/// `None` if the engine is for this machine's GPU, and that cannot be told.
#[cfg(feature = "tensorrt")]
pub fn key(network: &Network, options: &BuildOptions, library: &Library) -> Option<CacheKey> {
    let is_local =
        library.version.product != Product::Rtx || options.targets.contains(&Target::Current);
    let gpus = if is_local { super::doctor::gpus().ok()? } else { String::new() };
    // Builds of one version can differ, and so can the libraries for CUDA 12 and 13.
    let size = library.path.metadata().map(|file| file.len()).ok();
    Some(CacheKey::new(network, &format!("{} {size:?} {gpus} {options:?}", library.version)))
}
