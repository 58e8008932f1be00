//! Folders of input and output tensors.

use std::fs;
use std::path::{Path, PathBuf};

use trtforge_formats::{onnx, read_npy};
use trtforge_tensor::Tensor;

use crate::output::write_error;
use crate::profile::quoted;
use crate::{Error, OutputFile, Result, misfit};

/// Reads one tensor for each name, from `NAME.npy` or `input_N.pb`. A `.pb` file goes by the
/// name inside it, or by `N` if it has none.
pub fn read_inputs(folder: &Path, names: &[&str]) -> Result<Vec<Tensor>> {
    read_tensors(folder, "input", names)
}

/// [`read_inputs`] for the files `PREFIX_N.pb`.
pub fn read_tensors(folder: &Path, prefix: &str, names: &[&str]) -> Result<Vec<Tensor>> {
    let listing =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> =
        listing.map_err(|error| Error::Inputs(format!("{}: {error}", folder.display())))?;
    paths.sort();
    let mut found: Vec<Option<(&Path, Tensor)>> = vec![None; names.len()];
    let mut strays = Vec::new();
    for path in &paths {
        let file = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let number = file
            .strip_prefix(prefix)
            .and_then(|rest| rest.strip_prefix('_')?.strip_suffix(".pb")?.parse::<usize>().ok());
        let (index, tensor) = if let Some(number) = number {
            let (name, tensor) = onnx::read_tensor(path)?;
            match names
                .iter()
                .position(|&own| own == name)
                .or((name.is_empty() && number < names.len()).then_some(number))
            {
                Some(index) => (index, tensor),
                None => misfit!(
                    "{} holds `{name}`, and the model's {prefix}s are {}",
                    path.display(),
                    quoted(names.iter().copied())
                ),
            }
        } else if let Some(stem) = file.strip_suffix(".npy") {
            let Some(index) = names.iter().position(|&own| own == stem) else {
                strays.push(file);
                continue;
            };
            (index, read_npy(path)?)
        } else {
            continue;
        };
        if let Some((earlier, _)) = found[index].replace((path, tensor)) {
            misfit!(
                "{} and {} both hold {prefix} `{}`",
                earlier.display(),
                path.display(),
                names[index]
            );
        }
    }
    if let Some(index) = found.iter().position(Option::is_none) {
        let strays = if strays.is_empty() {
            String::new()
        } else {
            format!("; no {prefix} is named after {}", quoted(strays))
        };
        misfit!(
            "{} has neither {name}.npy nor {prefix}_{index}.pb for {prefix} `{name}`{strays}",
            folder.display(),
            name = names[index]
        );
    }
    Ok(found.into_iter().flatten().map(|(_, tensor)| tensor).collect())
}

/// Writes `PREFIX_N.pb` for each named tensor, in a folder that is created if need be.
pub fn write_tensors<'t>(
    folder: &Path,
    prefix: &str,
    tensors: impl IntoIterator<Item = (&'t str, &'t Tensor)>,
) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(folder).map_err(|error| write_error(folder, error))?;
    let write = |(index, (name, tensor))| {
        let path = folder.join(format!("{prefix}_{index}.pb"));
        OutputFile::create(&path, &[])?.finish(&onnx::encode_tensor(name, tensor)).map(|()| path)
    };
    tensors.into_iter().enumerate().map(write).collect()
}
