//! Packs the GPU checks with all that they need.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::{cargo, root, run, scratch, test_material};

/// Below `site-packages`. The CUDA 12 builds work with drivers for both 12 and 13.
const LIBRARIES: [&str; 3] = [
    "tensorrt_rtx_libs/libtensorrt_rtx.so.1",
    "tensorrt_rtx_libs/libtensorrt_onnxparser_rtx.so.1",
    "nvidia/cuda_cupti/lib/libcupti.so.12",
];

fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8(output.stdout)?)
}

pub fn pack() -> Result<()> {
    let (python, cases) = test_material()?;
    let messages = stdout_of(cargo().args([
        "test",
        "--release",
        "--test",
        "cases",
        "--no-run",
        "--message-format=json",
    ]))?;
    let messages: Vec<serde_json::Value> =
        messages.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let executable = |name: &str| {
        let mut artifacts = messages.iter().filter(|message| message["target"]["name"] == name);
        artifacts
            .find_map(|message| message["executable"].as_str())
            .with_context(|| format!("cargo built no `{name}`"))
    };
    let site = PathBuf::from(
        stdout_of(
            python.tool("python").args(["-c", "import site; print(site.getsitepackages()[0])"]),
        )?
        .trim(),
    );

    let folder = scratch().join("gpu-check");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(folder.join("lib"))?;
    fs::copy(executable("cases")?, folder.join("checks"))?;
    fs::copy(executable("trtforge")?, folder.join("trtforge"))?;
    fs::copy(root().join("xtask/gpu-check.sh"), folder.join("run.sh"))?;
    run(Command::new("cp").arg("-r").arg(cases).arg(folder.join("cases")))?;
    run(Command::new("cp")
        .args(LIBRARIES.map(|library| site.join(library)))
        .arg(folder.join("lib")))?;
    run(Command::new("tar").current_dir(scratch()).args([
        "-czf",
        "gpu-check.tar.gz",
        "gpu-check",
    ]))?;
    println!(
        "Copy {}.tar.gz to the GPU machine, unpack it, and run gpu-check/run.sh.",
        folder.display()
    );
    println!("It holds NVIDIA's libraries, so it is for your own machines and not for publishing.");
    Ok(())
}
