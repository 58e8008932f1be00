//! Adds a version of one model to a repository, and changes nothing else in it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::{Error, OutputFile, Result};

const CONFIG: &str = "config.pbtxt";
/// In each version's folder: the configuration as it was written for that version.
const WRITTEN_CONFIG: &str = "written.pbtxt";

/// A version's folder, which a running Triton does not see until it is whole.
pub(super) struct NewVersion {
    model: PathBuf,
    staged: TempDir,
}

pub(super) struct Published {
    pub version: u64,
    pub earlier_config: Option<PathBuf>,
}

impl NewVersion {
    /// `model` is the model's folder in the repository.
    pub fn start(model: &Path) -> Result<Self> {
        // The server may run as another user, and the umask still applies.
        let stage = |()| {
            tempfile::Builder::new()
                .prefix(".new-")
                .permissions(PermissionsExt::from_mode(0o777))
                .tempdir_in(model)
        };
        let staged = fs::create_dir_all(model)
            .and_then(stage)
            .map_err(|error| Error::write(model, error))?;
        Ok(Self { model: model.to_owned(), staged })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.staged.path().join(name)
    }

    /// The user's edits of the configuration stay for as long as versions need the same one.
    pub fn publish(self, config: &str) -> Result<Published> {
        let failed = |error| Error::write(&self.model, error);
        let entries = self.model.read_dir().map_err(failed)?.flatten();
        let latest = entries
            .filter_map(|entry| entry.file_name().to_str()?.parse::<u64>().ok())
            .max()
            .unwrap_or(0);
        let (version, current) = (latest.saturating_add(1), self.model.join(CONFIG));
        let holds = |path: &Path| fs::read(path).is_ok_and(|text| text == config.as_bytes());
        let is_same =
            holds(&current) || holds(&self.model.join(latest.to_string()).join(WRITTEN_CONFIG));
        OutputFile::write(&self.path(WRITTEN_CONFIG), &[config])?;
        let mut earlier_config = None;
        if !is_same && current.exists() {
            let names = (1..).map(|number| self.model.join(format!("{CONFIG}.{number}")));
            let kept =
                names.into_iter().find(|name| !name.exists()).expect("there is no end to them");
            fs::copy(&current, earlier_config.insert(kept)).map_err(failed)?;
        }
        if !is_same || !current.exists() {
            OutputFile::write(&current, &[config])?;
        }
        fs::rename(self.staged.path(), self.model.join(version.to_string())).map_err(failed)?;
        _ = self.staged.keep();
        Ok(Published { version, earlier_config })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_add_up_and_no_configuration_is_lost() {
        let folder = tempfile::tempdir().unwrap();
        let (model, read) = (folder.path(), |path: PathBuf| fs::read_to_string(path).unwrap());
        let publish = |config| NewVersion::start(model).unwrap().publish(config).unwrap();
        fs::create_dir(model.join("9")).unwrap();
        assert_eq!(publish("first").version, 10);
        fs::write(model.join(CONFIG), "edited").unwrap();
        assert!(publish("first").earlier_config.is_none());
        assert_eq!(read(model.join(CONFIG)), "edited");
        assert_eq!(read(publish("second").earlier_config.unwrap()), "edited");
        assert_eq!(read(model.join(CONFIG)), "second");
        drop(NewVersion::start(model).unwrap());
        assert_eq!(model.read_dir().unwrap().count(), 6);
    }
}
