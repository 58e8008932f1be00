//! Finds the shared libraries that trtforge loads at run time.
//!
//! The order is the folders of `TRTFORGE_LIBRARY_PATH`, the wheels of the active Python
//! environment, then the system's loader. The current directory is never searched, since it may
//! hold a stranger's download.

use std::env;
use std::ffi::{OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, OnceLock};

/// The variable that lists the folders to search first.
pub const PATH_VARIABLE: &str = "TRTFORGE_LIBRARY_PATH";

/// A library, by the files that can provide it.
pub struct Wanted {
    pub name: &'static str,
    /// In order of preference within one place.
    pub files: &'static [LibraryFile],
    /// The command that installs it.
    pub install: &'static str,
}

pub struct LibraryFile {
    /// The file's name. Version numbers may follow, as in `libx.so.1.2` for `libx.so.1`.
    pub name: &'static str,
    /// The folder that its wheel puts it in, below `site-packages`.
    pub wheel_folder: &'static str,
}

/// A library that stays loaded until the process ends, since its threads may outlive any owner.
pub struct Loaded {
    pub library: &'static libloading::Library,
    /// The bare file name if the system's loader found it.
    pub path: PathBuf,
    pub file: &'static LibraryFile,
}

impl Loaded {
    /// The address of an exported function.
    #[expect(unsafe_code)]
    pub fn function(&self, name: &str) -> Option<*mut c_void> {
        // SAFETY: nothing is called here, and the library is never unloaded.
        unsafe { self.library.get::<*mut c_void>(name) }.ok().map(|symbol| *symbol)
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum LoadError {
    #[error(
        "{name} was not found in {PATH_VARIABLE}, the active Python environment or the system's \
         library folders; install it with `{install}`, or add its folder to {PATH_VARIABLE}"
    )]
    NotFound { name: &'static str, install: &'static str },
    #[error("{} cannot be loaded: {reason}", .path.display())]
    Unloadable { path: PathBuf, reason: String },
}

impl Wanted {
    /// Loads the first file found. One that is found but broken is an error, not skipped.
    pub fn load(&self) -> Result<Loaded, LoadError> {
        let listed = listed_folders(&env::var_os(PATH_VARIABLE).unwrap_or_default());
        let in_wheel = |site: &Path, file: &LibraryFile| site.join(file.wheel_folder);
        let found = self
            .find(&listed, |folder, _| folder.to_owned())
            .or_else(|| self.find(HOST_PACKAGES.get()?, in_wheel))
            .or_else(|| self.find(&SITE_PACKAGES, in_wheel));
        match found {
            Some((path, file)) => open(path, file),
            None => (self.files.iter().find_map(|file| open(file.name.into(), file).ok()))
                .ok_or(LoadError::NotFound { name: self.name, install: self.install }),
        }
    }

    fn find(
        &self,
        places: &[PathBuf],
        folder: impl Fn(&Path, &LibraryFile) -> PathBuf,
    ) -> Option<(PathBuf, &'static LibraryFile)> {
        let mut candidates =
            places.iter().flat_map(|place| self.files.iter().map(move |file| (place, file)));
        candidates.find_map(|(place, file)| Some((file_in(&folder(place, file), file.name)?, file)))
    }
}

fn file_in(folder: &Path, name: &str) -> Option<PathBuf> {
    let is_version_of_name = |found: &OsStr| {
        let suffix = found.to_str().and_then(|found| found.strip_prefix(name));
        suffix.is_some_and(|suffix| {
            !suffix.starts_with(|c| c != '.')
                && suffix.chars().all(|c| c == '.' || c.is_ascii_digit())
        })
    };
    let entries = folder.read_dir().ok()?.flatten();
    entries.filter(|entry| is_version_of_name(&entry.file_name())).map(|entry| entry.path()).min()
}

/// An empty entry, as `$UNSET:/opt/lib` leaves, would mean the current directory.
fn listed_folders(list: &OsStr) -> Vec<PathBuf> {
    env::split_paths(list).filter(|folder| !folder.as_os_str().is_empty()).collect()
}

static HOST_PACKAGES: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Names the package folders of the Python that this code runs in, which need not be an active
/// environment. They come before an active one's. Only the first call counts.
pub fn set_host_packages(folders: Vec<PathBuf>) {
    _ = HOST_PACKAGES.set(folders.into_iter().filter(|folder| folder.is_absolute()).collect());
}

static SITE_PACKAGES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    const SCRIPT: &str = "import site; print(*site.getsitepackages(), \
                          *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), sep='\\n')";
    let active =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).find(|p| !p.is_empty());
    let python = active.map_or("python3".into(), |prefix| Path::new(&prefix).join("bin/python"));
    // Python imports from its working directory, so it must not run in the user's.
    let output =
        Command::new(python).args(["-c", SCRIPT]).current_dir("/").stdin(Stdio::null()).output();
    let stdout = output.map(|output| output.stdout).unwrap_or_default();
    let lines =
        stdout.split(|&byte| byte == b'\n').map(|line| PathBuf::from(OsStr::from_bytes(line)));
    lines.filter(|folder| folder.is_absolute()).collect()
});

#[expect(unsafe_code)]
fn open(path: PathBuf, file: &'static LibraryFile) -> Result<Loaded, LoadError> {
    // SAFETY: loading runs the library's initialisers. It comes from a place that the user chose.
    match unsafe { libloading::Library::new(&path) } {
        Ok(library) => Ok(Loaded { library: Box::leak(Box::new(library)), path, file }),
        Err(error) => {
            let reason = std::error::Error::source(&error).unwrap_or(&error).to_string();
            Err(LoadError::Unloadable { path, reason })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_entries_do_not_mean_the_current_directory() {
        assert_eq!(listed_folders(OsStr::new(":/a::/b:")), [Path::new("/a"), Path::new("/b")]);
    }

    #[test]
    fn only_version_numbers_may_follow_the_name() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["libx.so.11", "libx.so.1.bak", "libx.so.1.2.3"] {
            std::fs::write(folder.path().join(name), "").unwrap();
        }
        assert_eq!(file_in(folder.path(), "libx.so.1"), Some(folder.path().join("libx.so.1.2.3")));
        assert_eq!(file_in(folder.path(), "libx.so.2"), None);
    }
}
