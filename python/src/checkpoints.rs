//! Lets the command line export checkpoints and programs through `trtforge._checkpoints`.

use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use trtforge::cli::{Checkpoint, Checkpoints, Program};
use trtforge::{Error, Result, ShapeOptions};

use crate::{from_json, to_json};

pub struct ThroughPyTorch;

fn with_module<T>(call: impl FnOnce(Bound<PyModule>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        let result = py.import("trtforge._checkpoints").and_then(call);
        result.map_err(|error| Error::Text(error.value(py).to_string()))
    })
}

impl Checkpoints for ThroughPyTorch {
    fn find(&self, place: &Path) -> Result<Option<Checkpoint>> {
        let found: Option<(Vec<PathBuf>, String)> =
            with_module(|module| module.call_method1("find", (place,))?.extract())?;
        Ok(found.map(|(files, exporter)| Checkpoint { files, exporter }))
    }

    fn export(&self, place: &Path, folder: &Path) -> Result<()> {
        with_module(|module| module.call_method1("export", (place, folder)).map(drop))
    }

    fn export_program(
        &self,
        file: &Path,
        shapes: &[ShapeOptions],
        folder: &Path,
    ) -> Result<Program> {
        with_module(|module| {
            let text = module.call_method1("export_program", (file, to_json(&shapes), folder))?;
            from_json(&text.extract::<String>()?)
        })
    }
}
