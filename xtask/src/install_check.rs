//! Installs the last commit as a user would, and builds MiniLM with what was installed.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::python::Environment;
use crate::{cargo, demo, root, run};

pub fn check() -> Result<()> {
    let python = Environment::with("demo")?;
    demo::script(&python, "prepare")?;
    // Outside the checkout, where Cargo would find the workspace and its settings.
    let outside = tempfile::tempdir()?;
    let install = |name: &str, from: &dyn Fn(&mut Command) -> &mut Command| {
        let folder = outside.path().join(name);
        let mut cargo = cargo();
        cargo.current_dir(&outside).env("CARGO_HOME", &folder).env("LIBCLANG_PATH", "/nonexistent");
        run(from(cargo.args(["install", "--features", "cuda,tensorrt"])))?;
        let mut build = Command::new(folder.join("bin/trtforge"));
        python.activate(&mut build).current_dir(&outside).arg("build").arg(demo::model());
        run(build.args(demo::RANGES).args(["--no-cache", "-o", "minilm.engine"]))
    };
    let url = format!("file://{}", root().display());
    install("git", &|cargo| cargo.args(["--locked", "--git", &url, "trtforge"]))?;

    let patches = unpack_packages(outside.path())?;
    let package = outside.path().join(concat!("trtforge-", env!("CARGO_PKG_VERSION")));
    install("packages", &|cargo| cargo.args(&patches).arg("--path").arg(&package))
}

/// Gives the options that make Cargo take them in place of a registry's.
fn unpack_packages(folder: &Path) -> Result<Vec<String>> {
    let packed = folder.join("packed");
    run(cargo()
        .args([
            "package",
            "--workspace",
            "--exclude",
            "xtask",
            "--exclude",
            "trtforge-python",
            "--no-verify",
            "--target-dir",
        ])
        .arg(&packed))?;
    let mut patches = Vec::new();
    for entry in fs::read_dir(packed.join("package"))? {
        let path = entry?.path();
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(name) = file.strip_suffix(concat!("-", env!("CARGO_PKG_VERSION"), ".crate"))
        else {
            continue;
        };
        run(Command::new("tar").arg("-xf").arg(&path).arg("-C").arg(folder))?;
        let unpacked = folder.join(path.file_stem().unwrap_or_default());
        patches.extend(
            (name != "trtforge")
                .then(|| format!("--config=patch.crates-io.{name}.path={unpacked:?}")),
        );
    }
    Ok(patches)
}
