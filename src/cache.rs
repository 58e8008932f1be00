//! Keeps engines, their builds' logs, calibrations and exports. An entry is followed by a hash of its key and contents.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use trtforge_layers::Network;
use trtforge_tensor::{Tensor, with_threads};

use crate::{CacheSettings, OutputFile};

const EXTENSION: &str = "entry";

/// A hash of everything that decides an entry.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct CacheKey(pub blake3::Hash);

impl CacheKey {
    /// `rest` is what else decides the entry, apart from this version of trtforge.
    pub fn of<'n>(networks: impl IntoIterator<Item = &'n Network>, rest: &impl Serialize) -> Self {
        let _span = tracing::debug_span!("hash network").entered();
        let mut hasher = blake3::Hasher::new();
        hasher.update(
            &postcard::to_stdvec(&(env!("CARGO_PKG_VERSION"), rest)).expect("it is plain data"),
        );
        for network in networks {
            hasher.update(&postcard::to_stdvec(&network.outline()).expect("it is plain data"));
            network.weights().for_each(|tensor| hash_weight(&mut hasher, tensor));
        }
        Self(hasher.finalize())
    }

    fn of_file(self, name: &OsStr) -> Self {
        Self(blake3::keyed_hash(self.0.as_bytes(), name.as_encoded_bytes()))
    }

    fn checksum(self, contents: &[u8]) -> blake3::Hash {
        with_threads(|| {
            blake3::Hasher::new_keyed(self.0.as_bytes()).update_rayon(contents).finalize()
        })
    }
}

/// A recipe counts by its steps and the bytes that they start from, so no weight is made for a key.
fn hash_weight(hasher: &mut blake3::Hasher, tensor: &Tensor) {
    let step = tensor.deferred().map(|recipe| (&recipe.label, recipe.inputs.len()));
    hasher.update(
        &postcard::to_stdvec(&(tensor.dtype(), tensor.shape(), step)).expect("it is plain data"),
    );
    match tensor.deferred() {
        Some(recipe) => recipe.inputs.iter().for_each(|input| hash_weight(hasher, input)),
        None => with_threads(|| _ = hasher.update_rayon(tensor.bytes())),
    }
}

#[derive(Clone, Copy)]
pub struct Cache<'f> {
    pub folder: &'f Path,
    pub largest_bytes: u64,
}

impl<'f> Cache<'f> {
    /// `None` if it is off.
    pub fn of(settings: &'f CacheSettings) -> Option<Self> {
        Some(Self { folder: settings.folder.as_deref()?, largest_bytes: settings.largest_bytes })
    }

    fn path(&self, key: CacheKey) -> PathBuf {
        self.folder.join(key.0.to_hex().as_str()).with_extension(EXTENSION)
    }

    /// Entries hold a model's weights, which are not for other users.
    pub fn create_folder(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder)
    }

    /// `None` if the entry is missing or damaged.
    pub fn get(&self, key: CacheKey) -> Option<Bytes> {
        let _span = tracing::debug_span!("read cache").entered();
        // Entries are replaced and removed, never changed, so the map stays valid.
        let mut contents = trtforge_formats::map_file(&self.path(key)).ok()?;
        let checksum = contents.split_off(contents.len().checked_sub(blake3::OUT_LEN)?);
        if key.checksum(&contents) != checksum[..] {
            return None;
        }
        // The time only orders the evictions.
        _ = File::open(self.path(key)).and_then(|file| file.set_modified(SystemTime::now()));
        Some(contents)
    }

    /// The entry appears whole or not at all. The folder must exist.
    pub fn put(&self, key: CacheKey, contents: &[u8]) -> io::Result<()> {
        let _span = tracing::debug_span!("write cache").entered();
        if (contents.len() as u64) < self.largest_bytes {
            OutputFile::create_private(&self.path(key))
                .and_then(|file| file.commit_with(&[contents, key.checksum(contents).as_bytes()]))
                .map_err(io::Error::other)?;
        }
        self.evict()
    }

    pub fn get_value<T: DeserializeOwned>(&self, key: CacheKey) -> Option<T> {
        postcard::from_bytes(&self.get(key)?).ok()
    }

    pub fn put_value(&self, key: CacheKey, value: &impl Serialize) -> io::Result<()> {
        self.create_folder()?;
        self.put(key, &postcard::to_stdvec(value).map_err(io::Error::other)?)
    }

    /// Keeps each file of a folder as an entry, and then the list of them.
    pub fn put_files(&self, key: CacheKey, folder: &Path) -> io::Result<()> {
        let files = folder
            .read_dir()?
            .map(|file| file.and_then(|file| Ok((file.file_name(), file.metadata()?.len()))));
        let (names, sizes): (Vec<_>, Vec<_>) = files.collect::<io::Result<_>>()?;
        if sizes.iter().sum::<u64>() >= self.largest_bytes {
            return Ok(());
        }
        self.create_folder()?;
        for name in &names {
            let contents =
                trtforge_formats::map_file(&folder.join(name)).map_err(io::Error::other)?;
            self.put(key.of_file(name), &contents)?;
        }
        self.put_value(key, &names)
    }

    /// Writes what [`Cache::put_files`] kept into a folder, or nothing if a file is missing.
    pub fn get_files(&self, key: CacheKey, folder: &Path) -> io::Result<bool> {
        let entry = |name: OsString| Some((self.get(key.of_file(&name))?, name));
        let files = self
            .get_value::<Vec<_>>(key)
            .and_then(|names| names.into_iter().map(entry).collect::<Option<Vec<_>>>());
        files
            .iter()
            .flatten()
            .try_for_each(|(contents, name)| fs::write(folder.join(name), contents))?;
        Ok(files.is_some())
    }

    /// Removes the entries that were used longest ago, until the rest fit.
    fn evict(&self) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let path =
                Some(entry.path()).filter(|path| path.extension() == Some(EXTENSION.as_ref()))?;
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), path))
        };
        let mut entries: Vec<_> = self.folder.read_dir()?.flatten().filter_map(describe).collect();
        entries.sort();
        let mut total = 0;
        for (_, size, path) in entries.into_iter().rev() {
            total += size;
            if total > self.largest_bytes {
                // Another build may have removed it first.
                _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAN: &[u8; 8] = b"ftrt one";

    fn key(name: &str) -> CacheKey {
        CacheKey::of([], &name)
    }

    #[test]
    fn a_damaged_entry_is_never_served() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path(), largest_bytes: 1000 };
        cache.put(key(""), PLAN).unwrap();
        assert_eq!(cache.get(key("")).unwrap(), PLAN[..]);
        let whole = fs::read(cache.path(key(""))).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                fs::write(cache.path(key("")), damaged).unwrap();
                assert_eq!(cache.get(key("")), None);
            }
        }
    }

    #[test]
    fn the_entry_used_longest_ago_goes_first() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path(), largest_bytes: 2 * (8 + 32) };
        // File times are coarse.
        let pause = || std::thread::sleep(std::time::Duration::from_millis(30));
        for name in ["a", "b", "c"] {
            cache.put(key(name), PLAN).unwrap();
            pause();
            assert!(cache.get(key("a")).is_some());
            pause();
        }
        assert!(cache.get(key("b")).is_none() && cache.get(key("c")).is_some());
    }

    #[test]
    fn concurrent_builds_see_a_whole_entry() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path(), largest_bytes: 1000 };
        let work = || {
            for _ in 0..10 {
                cache.put(key(""), PLAN).unwrap();
                assert_eq!(cache.get(key("")).unwrap(), PLAN[..]);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work))));
    }
}
