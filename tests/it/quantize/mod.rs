//! Quantizing a float model, and the models and samples that its tests share.

mod accuracy;
mod commands;
mod samples;

use trtforge::report::QuantizationReport;
use trtforge::{Compiled, Compiler, Device, Precision, Settings, Tensor};
use trtforge_formats::onnx::encode_tensor;

use crate::support::{Folder, Onnx, with_dims};

const WIDTH: usize = 64;

/// Nearly normal numbers, which `change` gets with their column.
fn random(shape: &[usize], seed: u64, change: impl Fn(usize, f32) -> f32) -> Tensor {
    let (mut rng, columns) = (fastrand::Rng::with_seed(seed), shape[shape.len() - 1]);
    let normal = |at: usize| change(at % columns, (0..3).map(|_| 2.0 * rng.f32() - 1.0).sum());
    Tensor::new(shape, (0..shape.iter().product()).map(normal).collect())
}

fn weights(seed: u64) -> Tensor {
    random(&[WIDTH, WIDTH], seed, |_, x| x / 8.0)
}

fn rows(seed: u64) -> Tensor {
    random(&[16, WIDTH], seed, |_, x| x)
}

fn linear(matrix: Tensor) -> Onnx {
    Onnx::new("n 64", &["y = MatMul x w"]).constant("w", matrix)
}

fn perceptron() -> Onnx {
    let nodes = [
        "a = MatMul x u",
        "b = Add a bias",
        "c = Relu b",
        "d = MatMul c v",
        "e = Tanh d",
        "y = MatMul e w",
    ];
    let model = Onnx::new("n 64", &nodes).constant("bias", random(&[WIDTH], 9, |_, x| x));
    model.constant("u", weights(1)).constant("v", weights(2)).constant("w", weights(3))
}

/// A model in a folder, with samples in `samples` and one more input in `in`.
struct Task {
    folder: Folder,
    model: Onnx,
    unseen: Tensor,
}

impl Task {
    fn new(model: Onnx, sample: impl Fn(u64) -> Tensor) -> Self {
        let folder = Folder::with(&model);
        for seed in 100..132 {
            folder.write(&format!("samples/{seed}/input_0.pb"), encode_tensor("x", &sample(seed)));
        }
        folder.input("x", &sample(99));
        Self { folder, model, unseen: sample(99) }
    }

    fn settings(&self, precision: Precision, max_error: Option<f64>) -> Settings {
        let mut settings = Settings {
            precision,
            calibration: Some(self.folder.path("samples")),
            ..with_dims(&["n=1:8:16"])
        };
        settings.quantization.max_error = max_error;
        settings
    }

    fn compile(&self, settings: Settings) -> Compiled {
        Compiler::new(settings).compile(&self.model.try_read().unwrap()).unwrap()
    }

    /// With every layer as narrow as the precision allows.
    fn narrowest(&self, precision: Precision) -> Compiled {
        self.compile(self.settings(precision, Some(100.0)))
    }

    /// On an input that calibration has not seen, over the outputs' standard deviation.
    fn error_of(&self, compiled: &Compiled) -> f32 {
        let inputs = std::slice::from_ref(&self.unseen);
        let [actual, exact] = [compiled, &self.compile(with_dims(&["n=1:8:16"]))].map(|model| {
            model.session(Device::Cpu).unwrap().run(inputs).unwrap()[0].to_f32().into_owned()
        });
        let mean = exact.iter().sum::<f32>() / exact.len() as f32;
        let gaps: f32 = actual.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        (gaps / exact.iter().map(|x| (x - mean).powi(2)).sum::<f32>()).sqrt()
    }
}

fn report(compiled: &Compiled) -> &QuantizationReport {
    compiled.precision().quantization.as_ref().unwrap()
}

fn schemes(compiled: &Compiled) -> Vec<&str> {
    report(compiled).flops.keys().map(String::as_str).collect()
}
