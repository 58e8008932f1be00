//! A Python environment with the pinned wheels.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{root, run, scratch, stdout_of};

pub struct Environment(PathBuf);

impl Environment {
    /// The environment, with `xtask/requirements/NAME.txt` installed.
    pub fn with(name: &str) -> Result<Self> {
        Self::at(scratch().join("python"), name)
    }

    /// The same in an environment of its own, for packages whose versions conflict with the others'.
    pub fn apart(name: &str) -> Result<Self> {
        Self::at(scratch().join(format!("python-{name}")), name)
    }

    fn at(folder: PathBuf, name: &str) -> Result<Self> {
        let environment = Self(folder);
        if !environment.0.join("bin/pip").exists() {
            run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&environment.0))
                .context(
                    "python3 with its venv module is needed (on Debian, the package python3-venv)",
                )?;
        }
        let requirements = root().join(format!("xtask/requirements/{name}.txt"));
        let (wanted, stamp) =
            (fs::read(&requirements)?, environment.0.join(format!("installed-{name}.txt")));
        if !fs::read(&stamp).is_ok_and(|installed| installed == wanted) {
            // pip does not resume a download that breaks off, and PyTorch's come to 3 GB.
            environment.install(&requirements).or_else(|error| {
                eprintln!("{error}");
                environment.install(&requirements)
            })?;
            fs::write(stamp, wanted)?;
        }
        Ok(environment)
    }

    /// The error quotes pip, whose own output would be lost among that of the tests beside it.
    fn install(&self, requirements: &Path) -> Result<()> {
        let name = requirements.display();
        eprintln!("Installing {name}");
        let mut pip = self.tool("pip");
        pip.args(["install", "--quiet", "--no-compile", "--requirement"]).arg(requirements);
        let output = pip.output().context("cannot start pip")?;
        let words = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "pip cannot install {name}:\n{words}");
        Ok(())
    }

    /// One of the environment's programs, to run in the workspace's root.
    pub fn tool(&self, name: &str) -> Command {
        let mut command = Command::new(self.0.join("bin").join(name));
        command.current_dir(root()).env("ORT_DISABLE_TELEMETRY", "1");
        command
    }

    pub fn site_packages(&self) -> Result<PathBuf> {
        let script = "import site; print(site.getsitepackages()[0])";
        Ok(stdout_of(self.tool("python").args(["-c", script]))?.trim().into())
    }

    /// Lets trtforge find the wheels, as it would in an activated environment.
    pub fn activate<'c>(&self, command: &'c mut Command) -> &'c mut Command {
        command.env("VIRTUAL_ENV", &self.0).env("ORT_DISABLE_TELEMETRY", "1")
    }
}
