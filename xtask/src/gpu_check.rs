//! Packs the GPU checks with all that they need, in parts that a limited upload takes.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::artifacts::Artifacts;
use crate::{cargo, root, run, scratch, test_material};

/// Below `site-packages`. The CUDA 12 builds need driver 575, and those for CUDA 13 a newer one.
const LIBRARIES: [&str; 4] = [
    "tensorrt_rtx_libs/libtensorrt_rtx.so.1",
    "tensorrt_rtx_libs/libtensorrt_onnxparser_rtx.so.1",
    "nvidia/cuda_cupti/lib/libcupti.so.12",
    "onnxruntime/capi/libonnxruntime.so.1.32.0",
];

/// All that the `ANSWER:` line needs.
const FOR_THE_ANSWER: [&str; 3] =
    ["gpu-check/run.sh", "gpu-check/checks", "gpu-check/lib/libtensorrt_rtx.so.1"];
const LARGEST_PART: &str = "60M";
/// With these filters TensorRT-RTX fits into one part. With gzip it takes two.
const COMPRESSOR: &str = "xz --threads=1 --x86 --lzma2=dict=64MiB";

pub fn pack() -> Result<()> {
    let (python, cases) = test_material()?;
    let artifacts = Artifacts::of(cargo().args(["test", "--release", "--test", "cases"]))?;
    let (site, staging) = (python.site_packages()?, tempfile::tempdir_in(scratch())?);

    let folder = staging.path().join("gpu-check");
    fs::create_dir_all(folder.join("lib"))?;
    for (artifact, name) in [("cases", "checks"), ("trtforge", "trtforge")] {
        run(Command::new("strip").arg(artifacts.file(artifact)?).arg("-o").arg(folder.join(name)))?;
    }
    fs::copy(root().join("xtask/gpu-check.sh"), folder.join("run.sh"))?;
    run(Command::new("cp").arg("-r").arg(cases).arg(folder.join("cases")))?;
    run(Command::new("cp")
        .args(LIBRARIES.map(|library| site.join(library)))
        .arg(folder.join("lib")))?;

    let parts = scratch().join("gpu-check");
    if parts.exists() {
        fs::remove_dir_all(&parts)?;
    }
    fs::create_dir(&parts)?;
    move_into_parts(staging.path(), &FOR_THE_ANSWER, &parts.join("answer.tar.xz."))?;
    move_into_parts(staging.path(), &["gpu-check"], &parts.join("rest.tar.xz."))?;
    println!("Copy the parts in {} to the GPU machine, and run there:", parts.display());
    println!(
        "  cat answer.tar.xz.* | tar -xJ && gpu-check/run.sh   # whether TensorRT runs at all"
    );
    println!("  cat rest.tar.xz.* | tar -xJ && gpu-check/run.sh     # every check");
    println!(
        "They hold NVIDIA's libraries, so they are for your own machines and not for publishing."
    );
    Ok(())
}

/// Packs files below `folder` into parts whose names start with `prefix`, and removes them there.
fn move_into_parts(folder: &Path, files: &[&str], prefix: &Path) -> Result<()> {
    let options =
        ["--create", "--file=archive", "--remove-files", "--use-compress-program", COMPRESSOR];
    run(Command::new("tar").current_dir(folder).args(options).args(files))?;
    let options = ["--numeric-suffixes", "--bytes", LARGEST_PART, "archive"];
    run(Command::new("split").current_dir(folder).args(options).arg(prefix))
}
