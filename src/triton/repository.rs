//! Adds a version of one model to a repository, and changes nothing else in it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::files::open_lock;
use crate::{Error, OutputFile, Result, ScratchFolder};

const CONFIG: &str = "config.pbtxt";
/// In a version's folder, the configuration as it was written for that version. In the model's, the
/// one that `config.pbtxt` was before the user's edits.
const WRITTEN_CONFIG: &str = "written.pbtxt";
const LOCK: &str = ".lock";
pub(super) const PLAN: &str = "model.plan";

/// A version's folder, which a running Triton does not see until it is whole.
pub(super) struct NewVersion {
    model: PathBuf,
    staged: ScratchFolder,
}

/// A new version, while no other process adds one.
pub(super) struct Publication {
    new: NewVersion,
    versions: Vec<u64>,
    _lock: File,
}

pub(super) struct Published {
    pub version: u64,
    pub earlier_config: Option<PathBuf>,
}

impl NewVersion {
    /// `model` is the model's folder in the repository.
    pub fn start(model: &Path) -> Result<Self> {
        Ok(Self { model: model.to_owned(), staged: ScratchFolder::new(model)? })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.staged.path().join(name)
    }

    pub fn take_turn(self) -> Result<Publication> {
        let failed = |error| Error::write(&self.model, error);
        let lock = open_lock(&self.model.join(LOCK)).map_err(failed)?;
        // Some file systems that hold repositories have no locks.
        _ = lock.lock();
        let entries = self.model.read_dir().map_err(failed)?.flatten();
        let versions =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        Ok(Publication { new: self, versions, _lock: lock })
    }
}

impl Publication {
    fn in_version(&self, version: u64, name: &str) -> PathBuf {
        self.new.model.join(version.to_string()).join(name)
    }

    /// An earlier version whose plan must not get batches. All versions share one configuration.
    pub fn unbatched_plan(&self) -> Option<u64> {
        self.versions.iter().copied().find(|&version| {
            let written = fs::read_to_string(self.in_version(version, WRITTEN_CONFIG));
            self.in_version(version, PLAN).exists()
                && written.is_ok_and(|text| text.contains("\nmax_batch_size: 0\n"))
        })
    }

    /// The user's edits of the configuration stay for as long as versions need the same one.
    pub fn publish(self, config: &str) -> Result<Published> {
        let (model, latest) = (&self.new.model, self.versions.iter().copied().max().unwrap_or(0));
        let (version, current) = (latest.saturating_add(1), model.join(CONFIG));
        let failed = |error| Error::write(model, error);
        let earlier = |number: usize| model.join(format!("{CONFIG}.{number}"));
        // A repository of format 1 has no record. If its configuration was never replaced, each version has it.
        let unedited = match model.join(WRITTEN_CONFIG) {
            record if record.exists() || earlier(1).exists() => record,
            _ => self.in_version(latest, WRITTEN_CONFIG),
        };
        let holds = |path: &Path| fs::read(path).is_ok_and(|text| text == config.as_bytes());
        let is_same = holds(&current) || holds(&unedited);
        self.new.staged.finish(|| {
            OutputFile::write(&self.new.path(WRITTEN_CONFIG), &[config])?;
            let mut earlier_config = None;
            if !is_same && current.exists() {
                let kept = (1..)
                    .map(earlier)
                    .find(|name| !name.exists())
                    .expect("there is no end to them");
                fs::copy(&current, earlier_config.insert(kept)).map_err(failed)?;
            }
            if !is_same || !current.exists() {
                // A kill between the two writes must not leave a record of another configuration.
                _ = fs::remove_file(model.join(WRITTEN_CONFIG));
                OutputFile::write(&current, &[config])?;
            }
            OutputFile::write(&model.join(WRITTEN_CONFIG), &[config])?;
            fs::rename(self.new.staged.path(), model.join(version.to_string())).map_err(failed)?;
            Ok(Published { version, earlier_config })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn publish(model: &Path, config: &str) -> Published {
        NewVersion::start(model).unwrap().take_turn().unwrap().publish(config).unwrap()
    }

    fn read(path: PathBuf) -> String {
        fs::read_to_string(path).unwrap()
    }

    #[test]
    fn versions_add_up_and_no_configuration_is_lost() {
        let folder = tempfile::tempdir().unwrap();
        let model = folder.path();
        fs::create_dir(model.join("9")).unwrap();
        assert_eq!(publish(model, "first").version, 10);
        fs::write(model.join(CONFIG), "edited").unwrap();
        assert!(publish(model, "first").earlier_config.is_none());
        assert_eq!(read(model.join(CONFIG)), "edited");
        assert_eq!(read(publish(model, "second").earlier_config.unwrap()), "edited");
        assert_eq!(read(model.join(CONFIG)), "second");
        let count = model.read_dir().unwrap().count();
        drop(NewVersion::start(model).unwrap());
        assert_eq!(model.read_dir().unwrap().count(), count);
    }

    #[test]
    fn a_deleted_version_leaves_no_configuration_behind() {
        for has_record in [true, false] {
            let folder = tempfile::tempdir().unwrap();
            let model = folder.path();
            _ = ["first", "second"].map(|config| publish(model, config));
            fs::remove_dir_all(model.join("2")).unwrap();
            if !has_record {
                fs::remove_file(model.join(WRITTEN_CONFIG)).unwrap();
            }
            assert_eq!(publish(model, "first").version, 2);
            assert_eq!(read(model.join(CONFIG)), "first");
        }
    }

    #[test]
    fn edits_in_a_repository_with_no_record_stay() {
        let folder = tempfile::tempdir().unwrap();
        let model = folder.path();
        publish(model, "first");
        fs::remove_file(model.join(WRITTEN_CONFIG)).unwrap();
        fs::write(model.join(CONFIG), "edited").unwrap();
        publish(model, "first");
        assert_eq!(read(model.join(CONFIG)), "edited");
    }

    #[test]
    fn concurrent_runs_each_add_a_version_and_the_last_has_its_configuration() {
        let folder = tempfile::tempdir().unwrap();
        let model = folder.path();
        std::thread::scope(|scope| {
            (0..16).for_each(|run| _ = scope.spawn(move || publish(model, &run.to_string())))
        });
        assert_eq!(read(model.join(CONFIG)), read(model.join("16").join(WRITTEN_CONFIG)));
    }

    #[test]
    fn only_a_plan_that_was_not_batched_keeps_later_ones_from_it() {
        let folder = tempfile::tempdir().unwrap();
        let model = folder.path();
        let unbatched = || NewVersion::start(model).unwrap().take_turn().unwrap().unbatched_plan();
        _ = [0, 8, 0].map(|rows| publish(model, &format!("name: \"m\"\nmax_batch_size: {rows}\n")));
        fs::write(model.join("2").join(PLAN), "").unwrap();
        assert_eq!(unbatched(), None);
        fs::write(model.join("3").join(PLAN), "").unwrap();
        assert_eq!(unbatched(), Some(3));
    }
}
