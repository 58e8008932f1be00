//! Input and output tensors, in a folder or an archive.

use std::fs;
use std::path::{Path, PathBuf};

use trtforge_formats::{encode_npy, encode_npz, onnx, read_npy, read_npz};
use trtforge_graph::Model;
use trtforge_tensor::Tensor;

use crate::output::write_error;
use crate::profile::quoted;
use crate::{Error, OutputFile, Result, misfit};

/// How tensors are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorFormat {
    /// `PREFIX_N.pb`, as in ONNX's tests.
    Onnx,
    /// `NAME.npy`.
    Npy,
}

fn is_archive(path: &Path) -> bool {
    path.extension().is_some_and(|own| own == "npz") && !path.is_dir()
}

/// A model chooses its names, so none may lead out of the folder.
fn file_stem(name: &str) -> String {
    name.replace(|c: char| c == '/' || c.is_control(), "_")
}

/// Reads one tensor for each name, from a `.npz` file or from a folder with `NAME.npy`,
/// `inputs.npz` or `input_N.pb`. A `.pb` file goes by the name inside it, or by `N` if it has none.
pub fn read_inputs(path: &Path, names: &[&str]) -> Result<Vec<Tensor>> {
    read_tensors(path, "input", names)
}

/// [`read_inputs`] for the files `PREFIXs.npz` and `PREFIX_N.pb`.
pub fn read_tensors(place: &Path, prefix: &str, names: &[&str]) -> Result<Vec<Tensor>> {
    let Found { tensors, strays } = find_tensors(place, prefix, names)?;
    let Some(index) = tensors.iter().position(Option::is_none) else {
        return Ok(tensors.into_iter().flatten().collect());
    };
    let (name, stem) = (names[index], file_stem(names[index]));
    if is_archive(place) {
        misfit!("{} has no array `{name}`", place.display());
    }
    let strays = match strays.is_empty() {
        true => String::new(),
        false => {
            format!("; no {prefix} is named after {}", quoted(strays.iter().map(String::as_str)))
        }
    };
    misfit!(
        "{} has neither {stem}.npy nor {prefix}_{index}.pb for {prefix} `{name}`{strays}",
        place.display()
    )
}

/// Makes each input that has a default, and a tensor at this place, an ordinary input.
pub fn override_defaults(model: &mut Model, place: &Path) -> Result<()> {
    if model.defaults.is_empty() {
        return Ok(());
    }
    let names = [model.names(&model.graph.inputs), model.names(&model.defaults)].concat();
    let found = names.iter().zip(find_tensors(place, "input", &names)?.tensors);
    let given: Vec<_> =
        found.filter_map(|(name, tensor)| tensor.map(|_| name.to_string())).collect();
    model.override_defaults(|name| given.iter().any(|own| own == name));
    Ok(())
}

struct Found {
    /// One for each name.
    tensors: Vec<Option<Tensor>>,
    /// The `.npy` files that have none of the names.
    strays: Vec<String>,
}

fn find_tensors(place: &Path, prefix: &str, names: &[&str]) -> Result<Found> {
    let listing = match is_archive(place) {
        true => Ok(vec![place.to_owned()]),
        false => {
            fs::read_dir(place).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        }
    };
    let mut paths: Vec<PathBuf> =
        listing.map_err(|error| Error::Inputs(format!("{}: {error}", place.display())))?;
    paths.sort();
    let mut found: Vec<Option<(&Path, Tensor)>> = vec![None; names.len()];
    let mut strays = Vec::new();
    for path in &paths {
        let file = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let number = file
            .strip_prefix(prefix)
            .and_then(|rest| rest.strip_prefix('_')?.strip_suffix(".pb")?.parse::<usize>().ok());
        let held = if let Some(number) = number {
            let (name, tensor) = onnx::read_tensor(path)?;
            vec![(
                names.get(number).filter(|_| name.is_empty()).map_or(name, |own| own.to_string()),
                tensor,
            )]
        } else if let Some(stem) = file.strip_suffix(".npy") {
            let Some(name) = names
                .iter()
                .find(|&&own| own == stem)
                .or_else(|| names.iter().find(|own| file_stem(own) == stem))
            else {
                strays.push(file.into());
                continue;
            };
            vec![(name.to_string(), read_npy(path)?)]
        } else if path == place || file == format!("{prefix}s.npz") {
            read_npz(path)?
        } else {
            continue;
        };
        for (name, tensor) in held {
            let Some(index) = names.iter().position(|&own| own == name) else {
                misfit!(
                    "{} holds `{name}`, and the model's {prefix}s are {}",
                    path.display(),
                    quoted(names.iter().copied())
                )
            };
            if let Some((earlier, _)) = found[index].replace((path, tensor)) {
                misfit!("{} and {} both hold {prefix} `{name}`", earlier.display(), path.display());
            }
        }
    }
    Ok(Found { tensors: found.into_iter().map(|own| Some(own?.1)).collect(), strays })
}

/// Writes named tensors into a `.npz` file, or into a folder that is created if need be. None of
/// the `sources` is replaced. Gives each tensor's file.
pub fn write_tensors(
    place: &Path,
    prefix: &str,
    tensors: &[(&str, &Tensor)],
    format: TensorFormat,
    sources: &[PathBuf],
) -> Result<Vec<PathBuf>> {
    if is_archive(place) {
        let contents =
            encode_npz(tensors.iter().copied()).map_err(|error| write_error(place, error))?;
        OutputFile::create(place, sources)?.finish(&contents)?;
        return Ok(vec![place.to_owned(); tensors.len()]);
    }
    let path = |(index, (name, _)): (usize, &(&str, &Tensor))| match format {
        TensorFormat::Onnx => place.join(format!("{prefix}_{index}.pb")),
        TensorFormat::Npy => place.join(file_stem(name) + ".npy"),
    };
    let paths: Vec<_> = tensors.iter().enumerate().map(path).collect();
    if let Some(twice) = (0..paths.len()).find(|&index| paths[..index].contains(&paths[index])) {
        return Err(write_error(
            &paths[twice],
            "two tensors would have this name; write a .npz file instead",
        ));
    }
    fs::create_dir_all(place).map_err(|error| write_error(place, error))?;
    for (path, (name, tensor)) in paths.iter().zip(tensors) {
        let contents = match format {
            TensorFormat::Onnx => onnx::encode_tensor(name, tensor),
            TensorFormat::Npy => encode_npy(tensor).map_err(|error| write_error(path, error))?,
        };
        OutputFile::create(path, sources)?.finish(&contents)?;
    }
    Ok(paths)
}
