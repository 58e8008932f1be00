//! Finds NVIDIA's TensorRT headers, which are not part of this project.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

/// Lists folders that hold headers, or whose subfolders do. They are searched first.
pub const INCLUDE_VARIABLE: &str = "TENSORRT_INCLUDE_DIR";

const SDK_FOLDERS: [&str; 3] =
    ["/usr/include/x86_64-linux-gnu", "/usr/include/aarch64-linux-gnu", "/usr/local/include"];
const CARRIER_CRATE: &str = "trtx-sys-0.9.1+rtx1.7/TensorRT-Headers";

/// A product whose headers the shim is compiled against.
pub struct Headers {
    /// Tells this copy of the shim from the other.
    pub tag: &'static str,
    /// The lines of `NvInferVersion.h` that identify it.
    defines: &'static [&'static str],
}

pub const SUPPORTED: [Headers; 2] = [
    Headers { tag: "rtx", defines: &["#define TRT_MAJOR_RTX 1", "#define TRT_MINOR_RTX 7"] },
    Headers { tag: "enterprise", defines: &["#define TRT_MAJOR_ENTERPRISE 11"] },
];

impl Headers {
    /// Looks in `TENSORRT_INCLUDE_DIR`, in an installed SDK, then in Cargo's copy of `trtx-sys`.
    pub fn find(&self) -> Result<PathBuf, String> {
        let listed: Vec<PathBuf> =
            env::split_paths(&env::var_os(INCLUDE_VARIABLE).unwrap_or_default()).collect();
        let cargo_home = env::var_os("CARGO_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cargo")));
        let registries =
            cargo_home.into_iter().flat_map(|home| subfolders(&home.join("registry/src")));
        let mut candidates =
            (listed.iter().flat_map(|folder| [vec![folder.clone()], subfolders(folder)].concat()))
                .chain(SDK_FOLDERS.map(PathBuf::from))
                .chain(registries.flat_map(|registry| subfolders(&registry.join(CARRIER_CRATE))));
        candidates.find(|folder| self.are_in(folder)).ok_or_else(|| {
            format!(
                "no TensorRT headers with {:?} were found. Add their folder to {INCLUDE_VARIABLE}; with vendored \
                 crates, that is vendor/trtx-sys/TensorRT-Headers",
                self.defines
            )
        })
    }

    fn are_in(&self, folder: &Path) -> bool {
        let version = fs::read_to_string(folder.join("NvInferVersion.h")).unwrap_or_default();
        self.defines.iter().all(|define| version.lines().any(|line| line.trim() == *define))
    }
}

fn subfolders(folder: &Path) -> Vec<PathBuf> {
    let mut found: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    found.sort();
    found
}
