//! The command line on `tests/stand_in`, whose clock, log and injected failures show what a GPU
//! would not. The times that tests expect are the constants in its `gpu.hpp`.

mod bench;
mod doctor;
mod exec;
mod failures;
mod inspect;
mod refit;
mod runtime_cache;
mod state;

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use trtforge::Tensor;

use crate::support::{Finished, Folder, Onnx};

const RANGE: &str = "--dim n=1:2:4";
/// Makes two engines of [`Gpu::new`]'s model.
const SPLIT: &str = "--fallback --keep-out-op Neg --min-segment-size 1";

/// A folder whose commands run on the stand-in.
struct Gpu {
    folder: Folder,
    /// `rtx` or `enterprise`.
    product: &'static str,
}

fn libraries(product: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("TRTFORGE_STAND_IN").expect("`cargo xtask test` sets it"))
        .join(product)
}

impl Gpu {
    /// With a model that gives `-2 · relu(x)` for an `x` of n by 2, and an input for it.
    fn new() -> Self {
        let gpu = Self::with(&Onnx::new("n 2", &["a = Relu x", "b = Neg a", "y = Add b b"]));
        gpu.folder.input("x", &Tensor::new(&[2, 2], vec![1f32, -2.0, 3.0, 4.0]));
        gpu
    }

    fn with(model: &Onnx) -> Self {
        Self { folder: Folder::with(model), product: "rtx" }
    }

    /// Builds that model as `whole` and as `split`.
    fn built() -> Self {
        let gpu = Self::new();
        gpu.run(&format!("build model.onnx -o whole {RANGE}")).succeeds();
        gpu.run(&format!("build model.onnx -o split {RANGE} {SPLIT}")).succeeds();
        gpu
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.folder.command(arguments.trim_end());
        command.envs(
            ["LD_LIBRARY_PATH", "TRTFORGE_LIBRARY_PATH"]
                .map(|name| (name, libraries(self.product))),
        );
        command
            .env("STAND_IN_LOG", self.folder.write("log", ""))
            .env_remove("CUDA_VISIBLE_DEVICES");
        command
    }

    fn run(&self, arguments: &str) -> Finished {
        Finished::of(&mut self.command(arguments))
    }

    fn run_with(&self, (variable, value): (&str, &str), arguments: &str) -> Finished {
        Finished::of(self.command(arguments).env(variable, value))
    }

    /// How many lines of the last command's log start so.
    fn logged(&self, event: &str) -> usize {
        String::from_utf8(self.folder.read("log"))
            .unwrap()
            .lines()
            .filter(|line| line.starts_with(event))
            .count()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.folder.read(name)).unwrap()
    }
}

/// A figure in microseconds, to the nearest one.
fn microseconds(figure: &Value, per_unit: f64) -> f64 {
    (figure.as_f64().unwrap_or_else(|| panic!("{figure} is no number")) * per_unit).round()
}
