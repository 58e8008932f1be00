//! From a fresh machine to an engine and its results.

use anyhow::Result;

use crate::python::Environment;
use crate::{cargo, scratch};

pub fn run() -> Result<()> {
    let python = Environment::with("demo")?;
    let folder = scratch().join("demo");
    let script =
        |step: &str| crate::run(python.tool("python").args(["xtask/demo.py", step]).arg(&folder));
    let trtforge = |command: &str| {
        let mut cargo = cargo();
        python
            .activate(&mut cargo)
            .args(["run", "--release", "--", command])
            .arg(folder.join("onnx/model.onnx"));
        cargo
    };
    script("prepare")?;
    let ranges = ["--dim", "batch_size=1:4:16", "--dim", "sequence_length=1:64:256"];
    crate::run(trtforge("build").args(ranges).arg("-o").arg(folder.join("minilm.engine")))?;
    let (inputs, outputs) = (folder.join("inputs"), folder.join("outputs"));
    crate::run(
        trtforge("run")
            .args(ranges)
            .args(["--device", "cpu", "--inputs"])
            .arg(inputs)
            .arg("--outputs")
            .arg(outputs),
    )?;
    script("show")
}
