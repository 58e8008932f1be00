//! Set-up, the test command and generated files. Run it as `cargo xtask`.

mod artifacts;
mod bindings;
mod demo;
mod gpu_check;
mod install_check;
mod python;
mod stand_in;
mod wheel;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use artifacts::Artifacts;
use python::Environment;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install TensorRT-RTX, download MiniLM, build its engine and run it on the CPU
    Demo,
    /// Install what the tests need and run them
    Test {
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Run only the tests of the Python package
    TestPython {
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Run rustfmt, clippy, rustdoc, ruff and mypy
    Lint,
    /// Pack the GPU checks for a machine that has no Rust, Python or network
    GpuCheck,
    /// Install the last commit from git and from packages, and build MiniLM with each
    InstallCheck,
    /// Regenerate trt-sys/src/bindings.rs from the shim's header (needs libclang)
    Bindings,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => demo::run(),
        Task::Test { filter } => test(filter),
        Task::TestPython { filter } => {
            let python = Environment::with("test")?;
            let artifacts = Artifacts::of(cargo().args(["test", "--workspace"]))?;
            wheel::test(
                &python,
                &stand_in::compile(&python, artifacts.file("stand_in_network")?)?,
                filter.as_deref(),
            )
        }
        Task::Lint => lint(),
        Task::GpuCheck => gpu_check::pack(),
        Task::InstallCheck => install_check::check(),
        Task::Bindings => bindings::generate(),
    }
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

/// Where environments, downloads and generated cases go.
fn scratch() -> PathBuf {
    root().join("target/xtask")
}

fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root());
    command
}

fn run(command: &mut Command) -> Result<()> {
    let words: Vec<_> = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(|word| word.to_string_lossy())
        .collect();
    let line = words.join(" ");
    eprintln!("$ {line}");
    let status = command.status().with_context(|| format!("cannot start `{line}`"))?;
    ensure!(status.success(), "`{line}` failed ({status})");
    Ok(())
}

fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8(output.stdout)?)
}

/// The tests' Python environment, and the folder of cases that it writes.
fn test_material() -> Result<(Environment, PathBuf)> {
    let (python, cases) = (Environment::with("test")?, scratch().join("cases"));
    run(python.tool("python").arg("tests/generate").arg(&cases))?;
    Ok((python, cases))
}

fn test(filter: Option<String>) -> Result<()> {
    let (material, artifacts) =
        beside(test_material, || Artifacts::of(cargo().args(["test", "--workspace"])));
    let ((python, cases), artifacts) = (material?, artifacts?);
    let stand_in = stand_in::compile(&python, artifacts.file("stand_in_network")?)?;
    // The tests that need these wheels, cases and libraries are ignored by a plain `cargo test`.
    let mut tests = cargo();
    tests.args(["test", "--workspace", "--no-fail-fast", "--", "--include-ignored"]).args(&filter);
    let mut gpu_checks = Command::new(artifacts.file("cases")?);
    gpu_checks.current_dir(root()).args(&filter).env("STAND_IN", "1");
    gpu_checks.envs(
        ["LD_LIBRARY_PATH", "TRTFORGE_LIBRARY_PATH"].map(|name| (name, stand_in.join("rtx"))),
    );
    let in_rust = || {
        [tests, gpu_checks].map(|mut command| {
            let material = [("TRTFORGE_TEST_CASES", &cases), ("TRTFORGE_STAND_IN", &stand_in)];
            run(python.activate(&mut command).envs(material))
        })
    };
    let (of_wheel, outcomes) =
        beside(|| wheel::test(&python, &stand_in, filter.as_deref()), in_rust);
    outcomes.into_iter().chain([of_wheel]).collect()
}

/// Does both at once, since pip and pytest use only one core.
fn beside<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        (first.join().expect("it does not panic"), second)
    })
}

fn lint() -> Result<()> {
    run(cargo().args(["fmt", "--all", "--check"]))?;
    let clippy = |selection: &[&str]| {
        run(cargo()
            .args(["clippy", "--all-targets"])
            .args(selection)
            .args(["--", "--deny=warnings"]))
    };
    clippy(&["--workspace", "--all-features"])?;
    for features in ["", "cuda", "tensorrt"] {
        clippy(&["--no-default-features", "--features", features])?;
    }
    run(cargo().args(["doc", "--workspace", "--no-deps"]).env("RUSTDOCFLAGS", "--deny=warnings"))?;
    let python = Environment::with("test")?;
    run(python.tool("ruff").arg("check"))?;
    run(python.tool("ruff").args(["format", "--check"]))?;
    run(&mut python.tool("mypy"))
}
