//! Finds a model's inputs, or its stored outputs, among tensor files.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use trtforge_tensor::Tensor;

use crate::{ReadError, in_file, mapped, npy, onnx};

/// Which of a model's tensors some files hold. It is the prefix in `input_0.pb` and `inputs.npz`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Direction {
    Input,
    Output,
}

/// The tensors at one place.
pub struct TensorSet {
    place: PathBuf,
    direction: Direction,
    entries: Vec<Entry>,
}

struct Entry {
    file: PathBuf,
    /// Empty if it was saved without one.
    name: String,
    /// The `N` of `input_N.pb`.
    position: Option<usize>,
    /// An error counts only if the model takes this tensor, as labels may be text.
    tensor: Result<Tensor, String>,
}

/// What [`TensorSet::assign`] found.
pub struct Assigned {
    /// One for each name.
    pub tensors: Vec<Option<Tensor>>,
    /// The tensors that have none of the names.
    pub unused: Vec<String>,
}

/// A model chooses its names, so none may lead out of a folder.
pub fn file_stem(name: &str) -> String {
    name.replace(|c: char| c == '/' || c.is_control(), "_")
}

/// The role that its name gives a file in a folder of tensors.
pub(crate) enum Member {
    Numbered(usize),
    Array,
    Archive,
}

pub(crate) fn member(file: &Path, direction: Direction) -> Option<Member> {
    let name = file.file_name()?.to_str()?.to_lowercase();
    match name.strip_prefix(&direction.to_string()) {
        _ if name.ends_with(".npy") => Some(Member::Array),
        Some("s.npz") => Some(Member::Archive),
        rest => rest?.strip_prefix('_')?.strip_suffix(".pb")?.parse().ok().map(Member::Numbered),
    }
}

pub(crate) fn listing(folder: &Path) -> Result<Vec<PathBuf>, ReadError> {
    let entries = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = in_file(folder, || entries.map_err(|error| error.to_string()))?;
    // macOS adds a `._x.npy` with the attributes of each file that it copies.
    paths.retain(|path| {
        path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"._"))
    });
    paths.sort();
    Ok(paths)
}

/// Every file that could be read from this place, as an input or as a stored output.
pub fn tensor_files(place: &Path) -> Vec<PathBuf> {
    let Ok(mut files) = listing(place) else { return vec![place.to_owned()] };
    files.retain(|file| {
        member(file, Direction::Input).or(member(file, Direction::Output)).is_some()
    });
    files
}

pub(crate) fn stem(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// A name without what a file's name or its letter case can change.
pub(crate) fn fold(name: &str) -> String {
    file_stem(name).to_lowercase()
}

/// The tensors of one file, whose content tells its format.
fn entries_of(file: &Path, position: Option<usize>) -> Result<Vec<Entry>, ReadError> {
    let entry = |name, tensor| Entry { file: file.to_owned(), name, position, tensor };
    let contents: Bytes = in_file(file, || mapped::map(file))?;
    Ok(if contents.starts_with(b"PK") {
        let arrays = in_file(file, || npy::parse_archive(contents))?;
        arrays.into_iter().map(|(name, tensor)| entry(name, tensor)).collect()
    } else if contents.starts_with(b"\x93NUMPY") {
        let name = if position.is_some() { String::new() } else { stem(file) };
        vec![entry(name, npy::parse(&contents))]
    } else {
        let (name, tensor) = onnx::read_tensor(file)?;
        let name = if name.is_empty() && position.is_none() { stem(file) } else { name };
        vec![entry(name, Ok(tensor))]
    })
}

impl TensorSet {
    /// Reads an archive, an array or an ONNX tensor, or a folder of those.
    pub fn read(place: &Path, direction: Direction) -> Result<Self, ReadError> {
        let mut set = Self { place: place.to_owned(), direction, entries: Vec::new() };
        if !place.is_dir() {
            set.entries = entries_of(place, None)?;
            return Ok(set);
        }
        for file in listing(place)? {
            set.entries.extend(match member(&file, direction) {
                Some(Member::Numbered(position)) => entries_of(&file, Some(position))?,
                Some(Member::Archive) => entries_of(&file, None)?,
                Some(Member::Array) => entries_of(&file, None).unwrap_or_else(|error| {
                    vec![Entry {
                        name: stem(&file),
                        file,
                        position: None,
                        tensor: Err(error.problem),
                    }]
                }),
                None => continue,
            });
        }
        Ok(set)
    }

    /// Gives each name the tensor that has it, exactly or but for letter case. An unnamed `input_N.pb`
    /// goes by `N`. If only the first name is `required`, one unnamed array is its tensor.
    pub fn assign(&self, names: &[&str], required: usize) -> Result<Assigned, ReadError> {
        let exact: HashMap<&str, usize> = names.iter().copied().zip(0..).collect();
        let mut similar: HashMap<String, Option<usize>> = HashMap::new();
        for (index, name) in names.iter().enumerate() {
            similar.entry(fold(name)).and_modify(|shared| *shared = None).or_insert(Some(index));
        }
        let by_name = |entry: &Entry| match entry.position {
            Some(position) if entry.name.is_empty() => (position < names.len()).then_some(position),
            _ => exact.get(&*entry.name).copied(),
        };
        let mut found: Vec<Option<&Entry>> = vec![None; names.len()];
        let mut unused = Vec::new();
        for entry in &self.entries {
            match by_name(entry) {
                Some(index) => self.claim(&mut found[index], entry, names[index])?,
                None => unused.push(entry),
            }
        }
        let is_exact: Vec<_> = found.iter().map(Option::is_some).collect();
        for entry in std::mem::take(&mut unused) {
            match similar
                .get(&fold(&entry.name))
                .copied()
                .flatten()
                .filter(|&index| !is_exact[index])
            {
                Some(index) => self.claim(&mut found[index], entry, names[index])?,
                None => unused.push(entry),
            }
        }
        let is_unnamed = |entry: &&Entry| {
            let is_positional =
                entry.name.strip_prefix("arr_").is_some_and(|n| n.parse::<u32>().is_ok());
            is_positional || (entry.file == self.place && entry.name == stem(&entry.file))
        };
        if required == 1
            && found[0].is_none()
            && unused.iter().copied().filter(is_unnamed).count() == 1
        {
            found[0] = unused.extract_if(.., |entry| is_unnamed(&&**entry)).next();
        }
        let unused: Vec<_> = unused.into_iter().map(Entry::label).collect();
        if let Some(index) = found[..required].iter().position(Option::is_none) {
            return Err(self.missing(names[index], index, &unused));
        }
        let tensor = |entry: &Entry| in_file(&entry.file, || entry.tensor.clone());
        let tensors = found.into_iter().map(|entry| entry.map(tensor).transpose());
        Ok(Assigned { tensors: tensors.collect::<Result<_, _>>()?, unused })
    }

    fn claim<'s>(
        &self,
        slot: &mut Option<&'s Entry>,
        entry: &'s Entry,
        name: &str,
    ) -> Result<(), ReadError> {
        let Some(earlier) = slot.replace(entry) else { return Ok(()) };
        let [first, second] = [earlier, entry].map(|entry| match entry.file == self.place {
            true => format!("`{}`", entry.name),
            false => entry.file.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        });
        in_file(&self.place, || {
            Err(format!("{first} and {second} both hold {} `{name}`", self.direction))
        })
    }

    fn missing(&self, name: &str, position: usize, unused: &[String]) -> ReadError {
        let (direction, stem) = (self.direction, file_stem(name));
        let mut problem = match self.place.is_dir() {
            true => format!(
                "it has neither {stem}.npy nor {direction}_{position}.pb for {direction} `{name}`"
            ),
            false => format!("it has no array for {direction} `{name}`"),
        };
        if !unused.is_empty() {
            problem += &format!("; no {direction} is named `{}`", unused.join("`, `"));
        }
        ReadError { path: self.place.clone(), problem }
    }
}

impl Entry {
    fn label(&self) -> String {
        if self.name.is_empty() { stem(&self.file) } else { self.name.clone() }
    }
}
