//! Builds the Python wheel, and tests it as it is installed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::python::Environment;
use crate::{run, scratch};

fn build(python: &Environment) -> Result<PathBuf> {
    let folder = scratch().join("wheel");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    run(python
        .tool("maturin")
        .args(["build", "--quiet", "--profile", "dev", "--out"])
        .arg(&folder))?;
    Ok(fs::read_dir(folder)?.next().context("maturin wrote no wheel")??.path())
}

/// `python` is the environment of the other tests. None is activated, since users need not do that.
pub fn test(python: &Environment, stand_in: &Path, filter: Option<&str>) -> Result<()> {
    let wheel = build(python)?;
    let test_in = |environment: &Environment, folder: &str| {
        run(environment
            .tool("pip")
            .args(["install", "--quiet", "--force-reinstall", "--no-deps"])
            .arg(&wheel))?;
        let mut pytest = environment.tool("pytest");
        pytest
            .args(["--quiet", &format!("tests/python/{folder}")])
            .env("TRTFORGE_STAND_IN", stand_in)
            .env_remove("VIRTUAL_ENV");
        let Some(filter) = filter else { return run(&mut pytest) };
        // pytest has a status of its own for a filter that leaves no test.
        let status = pytest.args(["-k", filter]).status()?;
        matches!(status.code(), Some(0 | 5))
            .then_some(())
            .with_context(|| format!("the tests in {folder} failed"))
    };
    let apart = |name: &str| test_in(&Environment::apart(name)?, name);
    [test_in(python, "package"), apart("triton"), apart("torch")].into_iter().collect()
}
