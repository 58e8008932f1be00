//! Keeps built engines. An entry is a plan, followed by the hash of its key and that plan.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::SystemTime;

use bytes::Bytes;
use trtforge_layers::Network;

use crate::OutputFile;

const EXTENSION: &str = "entry";

/// Everything that decides an engine.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct CacheKey(blake3::Hash);

impl CacheKey {
    /// The network stands for the model, its weights, the options and the converters. `builder`
    /// describes TensorRT and its settings.
    pub fn new(network: &Network, builder: &str) -> Self {
        let _span = tracing::debug_span!("hash network").entered();
        let mut hasher = blake3::Hasher::new();
        let mut add =
            |bytes: &[u8]| _ = hasher.update(&bytes.len().to_le_bytes()).update_rayon(bytes);
        for text in [env!("CARGO_PKG_VERSION"), builder, &network.to_string()] {
            add(text.as_bytes());
        }
        network
            .layers
            .iter()
            .flat_map(|layer| layer.kind.weights())
            .for_each(|tensor| add(tensor.bytes()));
        Self(hasher.finalize())
    }

    fn hasher(self) -> blake3::Hasher {
        blake3::Hasher::new_keyed(self.0.as_bytes())
    }
}

pub struct EngineCache {
    pub folder: PathBuf,
    pub largest_bytes: u64,
}

impl EngineCache {
    fn path(&self, key: CacheKey) -> PathBuf {
        self.folder.join(key.0.to_hex().as_str()).with_extension(EXTENSION)
    }

    /// `None` if the entry is missing or damaged.
    pub fn get(&self, key: CacheKey) -> Option<Bytes> {
        let _span = tracing::debug_span!("read cache").entered();
        // Entries are replaced and removed, never changed, so the map stays valid.
        let mut plan = trtforge_formats::read_plan(&self.path(key)).ok()??;
        let checksum = plan.split_off(plan.len().checked_sub(blake3::OUT_LEN)?);
        if key.hasher().update_rayon(&plan).finalize() != checksum[..] {
            return None;
        }
        // The time only orders the evictions.
        _ = File::open(self.path(key)).and_then(|file| file.set_modified(SystemTime::now()));
        Some(plan)
    }

    /// Passes a plan on to `output`, and keeps a copy. A failure of the cache never fails a write.
    pub fn record<'c, W: Write>(&'c self, key: CacheKey, output: W) -> Recorder<'c, W> {
        // Engines hold a model's weights, which are not for other users.
        let folder = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        let entry = folder
            .and_then(|()| OutputFile::create(&self.path(key), &[]).map_err(io::Error::other));
        Recorder { cache: self, output, entry, hasher: key.hasher() }
    }

    /// Removes the entries that were used longest ago, until the rest fit.
    fn evict(&self) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let metadata = entry
                .metadata()
                .ok()
                .filter(|_| entry.path().extension().is_some_and(|own| own == EXTENSION))?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        };
        let mut entries: Vec<_> = self.folder.read_dir()?.flatten().filter_map(describe).collect();
        entries.sort();
        let mut total = 0;
        for (_, size, path) in entries.into_iter().rev() {
            total += size;
            if total > self.largest_bytes {
                // Another build may have been first.
                _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

pub struct Recorder<'c, W> {
    cache: &'c EngineCache,
    output: W,
    entry: io::Result<OutputFile>,
    hasher: blake3::Hasher,
}

impl<W> Recorder<'_, W> {
    /// Makes the entry appear, whole. Without this call, nothing is kept.
    pub fn finish(self) -> io::Result<()> {
        let entry = self.entry?;
        if self.hasher.count() < self.cache.largest_bytes {
            entry.finish(self.hasher.finalize().as_bytes()).map_err(io::Error::other)?;
        }
        self.cache.evict()
    }
}

impl<W: Write> Write for Recorder<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write_all(bytes)?;
        if let Ok(entry) = &mut self.entry
            && self.hasher.update_rayon(bytes).count() < self.cache.largest_bytes
            && let Err(error) = entry.write_all(bytes)
        {
            self.entry = Err(error);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
