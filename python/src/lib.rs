//! The module `trtforge._native`: the driver's objects, with settings and reports as JSON.
//!
//! `trtforge/_native.pyi` lists what it has.

mod converters;
mod dlpack;
mod errors;
mod models;
mod observer;
mod sessions;
mod tensors;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tracing_subscriber::layer::SubscriberExt;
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
    py.detach(|| trtforge::cli::run(words))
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
struct Trace(Mutex<Option<trtforge::Trace>>);

#[pymethods]
impl Trace {
    #[new]
    fn new(py: Python) -> PyResult<Self> {
        // It fails only if an earlier trace has set it.
        _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(trtforge::profiler::host::layer()),
        );
        released(py, trtforge::Trace::start).map(|trace| Self(Mutex::new(Some(trace))))
    }

    fn finish(&self, py: Python, path: PathBuf) -> PyResult<Vec<String>> {
        let trace = sessions::lock(&self.0)
            .take()
            .ok_or_else(|| PyValueError::new_err("the trace is finished"))?;
        released(py, || trace.finish(&path))
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::converters::{Scope, register};
    #[pymodule_export]
    use super::dlpack::DeviceTensor;
    #[pymodule_export]
    use super::models::{Artifact, Compiled, Model, write_sample};
    #[pymodule_export]
    use super::sessions::Session;
    #[pymodule_export]
    use super::{Trace, doctor, has_gpu, main, ops, set_host_packages};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
