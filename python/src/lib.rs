//! The module `trtforge._native`: the driver's objects, with settings and reports as JSON.
//!
//! `trtforge/_native.pyi` lists what it has.

mod checkpoints;
mod converters;
mod dlpack;
mod errors;
mod models;
mod observer;
mod refit;
mod sessions;
mod tensors;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tracing_subscriber::layer::SubscriberExt;
use trtforge::SourceFile;
use trtforge::report::OperatorReport;

use observer::{Logging, released};

fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("reports are plain data")
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> PyResult<T> {
    let value: serde_json::Value = serde_json::from_str(text).map_err(errors::bad_option)?;
    // From a value, an error has no line and column, which would mean nothing to the caller.
    serde_json::from_value(value).map_err(errors::bad_option)
}

/// Takes the place of `trtforge::cli::main`.
#[pyfunction]
fn main(py: Python, words: Vec<OsString>) -> u8 {
    py.detach(|| trtforge::cli::run_with_checkpoints(words, Some(&checkpoints::ThroughPyTorch)))
}

#[pyfunction]
fn set_host_packages(folders: Vec<PathBuf>) {
    trtforge_locate::set_host_packages(folders);
}

#[pyfunction]
fn doctor(py: Python) -> PyResult<Vec<String>> {
    released(py, || Ok(trtforge::diagnose(&Logging::default())))
}

#[pyfunction]
fn has_gpu(py: Python) -> bool {
    py.detach(|| trtforge::Device::Gpu(0).check().is_ok())
}

#[pyfunction]
fn ops(py: Python) -> PyResult<String> {
    released(py, || Ok(to_json(&OperatorReport::list(trtforge::converters()?))))
}

#[pyclass(frozen)]
struct Trace {
    recording: Mutex<Option<trtforge::Trace>>,
    /// As it was at the start.
    file: SourceFile,
}

#[pymethods]
impl Trace {
    #[new]
    fn new(py: Python, path: PathBuf) -> PyResult<Self> {
        // It fails only if an earlier trace has set it.
        _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(trtforge::profiler::host::layer()),
        );
        let trace = released(py, || {
            trtforge::Trace::check_path(&path).and_then(|()| trtforge::Trace::start())
        })?;
        Ok(Self {
            recording: Mutex::new(Some(trace)),
            file: SourceFile::at(&std::path::absolute(path)?),
        })
    }

    /// Work that failed may not have got to all its files, so its trace replaces none.
    fn finish(&self, py: Python, has_failed: bool) -> PyResult<Vec<String>> {
        let trace = sessions::lock(&self.recording)
            .take()
            .ok_or_else(|| PyValueError::new_err("the trace is finished"))?;
        let path = &self.file.path;
        released(py, || match path.is_file() && !path.starts_with("/dev") {
            true if has_failed => {
                Ok(vec![format!("{} stays as it is, since the work failed", path.display())])
            }
            true if !self.file.is_unchanged() => {
                let problem = "another output, written meanwhile, is the same file".into();
                Err(trtforge::Error::Write { path: path.clone(), problem })
            }
            _ => trace.finish(path),
        })
    }
}

/// A private temporary folder, which goes when this object does.
#[pyclass(frozen)]
struct ScratchFolder(trtforge::ScratchFolder);

#[pymethods]
impl ScratchFolder {
    #[new]
    fn new(py: Python, parent: PathBuf) -> PyResult<Self> {
        released(py, || trtforge::ScratchFolder::new(&parent)).map(Self)
    }

    fn path(&self) -> PathBuf {
        self.0.path()
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::converters::{Scope, register};
    #[pymodule_export]
    use super::dlpack::{DeviceTensor, on_gpu};
    #[pymodule_export]
    use super::models::{Artifact, Compiled, Model, write_sample};
    #[pymodule_export]
    use super::sessions::Session;
    #[pymodule_export]
    use super::tensors::ResidentTensor;
    #[pymodule_export]
    use super::{ScratchFolder, Trace, doctor, has_gpu, main, ops, set_host_packages};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
