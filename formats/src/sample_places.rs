//! Finds the calibration samples in a folder.

use std::path::{Path, PathBuf};

use crate::tensor_set::{Member, fold, listing, member, stem};
use crate::{Direction, ReadError, tensor_files};

/// Two files such as `input_1` and `input_2` are more likely two inputs than two samples.
const SHORTEST_SERIES: usize = 3;

/// Every file that could be read as a part of the samples at this place.
pub fn sample_files(place: &Path) -> Vec<PathBuf> {
    let inner = listing(place)
        .unwrap_or_default()
        .into_iter()
        .filter(|path| path.is_dir() || has_extension(path, "npy") || has_extension(path, "npz"));
    inner.chain([place.to_owned()]).flat_map(|path| tensor_files(&path)).collect()
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|end| end.eq_ignore_ascii_case(extension))
}

/// What the names of numbered files have in common.
fn series(file: &Path) -> String {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.chars().filter(|c| c.is_alphabetic()).flat_map(char::to_lowercase).collect()
}

/// Where the samples are.
pub struct SamplePlaces {
    /// Each holds one set of inputs.
    pub each: Vec<PathBuf>,
    /// The archives in the folder that belong to none of them.
    pub unused: Vec<String>,
}

impl SamplePlaces {
    /// The place itself if it holds one set of inputs, or else each archive or array in it. Folders in
    /// it are samples too.
    pub fn find(place: &Path, names: &[&str]) -> Result<Self, ReadError> {
        if !place.is_dir() {
            return Ok(Self { each: vec![place.to_owned()], unused: Vec::new() });
        }
        let mut paths = listing(place)?;
        paths.retain(|path| !stem(path).starts_with('.'));
        let is_input = |file: &&PathBuf| match member(file, Direction::Input) {
            Some(Member::Array) => names.iter().any(|name| fold(name) == fold(&stem(file))),
            other => other.is_some(),
        };
        let Some(input) = paths.iter().find(is_input) else {
            paths.retain(|path| {
                path.is_dir() || has_extension(path, "npy") || has_extension(path, "npz")
            });
            paths.extend(paths.is_empty().then(|| place.to_owned()));
            return Ok(Self { each: paths, unused: Vec::new() });
        };
        // One of many samples may happen to have an input's name.
        let numbered: Vec<_> =
            paths.iter().filter(|path| path.is_file() && series(path) == series(input)).collect();
        let is_series = match has_extension(input, "npz") {
            true => numbered.len() > 1,
            false => names.len() == 1 && numbered.len() >= SHORTEST_SERIES,
        };
        let folders = paths.iter().filter(|path| path.is_dir() && !tensor_files(path).is_empty());
        let mut each: Vec<_> = folders.cloned().collect();
        match is_series {
            true => each.extend(numbered.into_iter().cloned()),
            false => each.push(place.to_owned()),
        }
        // The reader of a set names the arrays that it does not use, and does not look at other archives.
        let is_unused = |file: &&PathBuf| match member(file, Direction::Input) {
            None => has_extension(file, "npz") && member(file, Direction::Output).is_none(),
            Some(_) => is_series,
        };
        let unused = paths
            .iter()
            .filter(is_unused)
            .filter(|file| !is_series || series(file) != series(input));
        let name =
            |file: &PathBuf| file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { unused: unused.map(name).collect(), each })
    }
}
