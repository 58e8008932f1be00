//! From a fresh machine to an engine and its results.

use std::path::PathBuf;

use anyhow::Result;

use crate::python::Environment;
use crate::{cargo, scratch};

pub const RANGES: [&str; 4] = ["--dim", "batch_size=1:4:16", "--dim", "sequence_length=1:64:256"];

fn folder() -> PathBuf {
    scratch().join("demo")
}

/// The script's step `prepare` downloads it.
pub fn model() -> PathBuf {
    folder().join("onnx/model.onnx")
}

pub fn script(python: &Environment, step: &str) -> Result<()> {
    crate::run(python.tool("python").args(["xtask/demo.py", step]).arg(folder()))
}

pub fn run() -> Result<()> {
    let python = Environment::with("demo")?;
    let trtforge = |command: &str| {
        let mut cargo = cargo();
        python
            .activate(&mut cargo)
            .args(["run", "--release", "--", command])
            .arg(model())
            .args(RANGES);
        cargo
    };
    script(&python, "prepare")?;
    crate::run(trtforge("build").arg("-o").arg(folder().join("minilm.engine")))?;
    let [inputs, outputs] = ["inputs", "outputs"].map(|name| folder().join(name));
    crate::run(
        trtforge("run")
            .args(["--device", "cpu", "--inputs"])
            .arg(inputs)
            .arg("--outputs")
            .arg(outputs),
    )?;
    script(&python, "show")
}
