//! A model with inputs and expected outputs, in ONNX's test layout.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use trtforge::internals::Unbounded;
use trtforge::{
    Compiled, Compiler, DType, Model, Profile, Profiles, Segment, Settings, ShapeOptions, Tensor,
};
use trtforge::{Named, Range, Shape};
use trtforge_formats::onnx::read_tensor;

use crate::tensorflow::Expectation;

/// Their first input decides the output's shape too.
const GENERATORS: [&str; 6] = [
    "BlackmanWindow",
    "ConstantOfShape",
    "HammingWindow",
    "HannWindow",
    "MelWeightMatrix",
    "Range",
];

#[derive(Clone)]
pub struct DataSet {
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
}

#[derive(Clone)]
pub struct Case {
    pub model: Model,
    pub data_sets: Vec<DataSet>,
    pub tolerance: Tolerance,
    pub expectations: Vec<Expectation>,
}

/// See [`compare`].
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub float32: f64,
    /// A tensor's median size counts as at least this.
    pub least_size: f64,
}

fn numbered(folder: &Path, prefix: &str, suffix: &str) -> impl Iterator<Item = std::path::PathBuf> {
    (0..)
        .map(move |number| folder.join(format!("{prefix}_{number}{suffix}")))
        .take_while(|path| path.exists())
}

impl Case {
    pub fn read(folder: &Path, tolerance: Tolerance) -> Result<Self> {
        let tensors = |data: &Path, kind| {
            numbered(data, kind, ".pb").map(|path| Ok(read_tensor(&path)?.1)).collect::<Result<_>>()
        };
        let data_set = |data: &Path| {
            Ok(DataSet { inputs: tensors(data, "input")?, outputs: tensors(data, "output")? })
        };
        let data_sets: Vec<_> = numbered(folder, "test_data_set", "")
            .map(|data| data_set(&data))
            .collect::<Result<_>>()?;
        ensure!(!data_sets.is_empty(), "there is no data");
        Ok(Self {
            model: trtforge::read_model(&folder.join("model.onnx"))?,
            data_sets,
            tolerance,
            expectations: Vec::new(),
        })
    }

    /// An operator test passes every operand as an input. An exported model has all but the first
    /// as constants.
    pub fn as_exported(&self) -> Self {
        let first = usize::from(
            !self.model.graph.nodes.iter().any(|node| GENERATORS.contains(&&*node.kind.key())),
        );
        let mut case = Self { data_sets: self.data_sets[..1].to_vec(), ..self.clone() };
        let (graph, first) = (&mut case.model.graph, first.min(self.model.graph.inputs.len()));
        graph
            .constants
            .extend(graph.inputs.drain(first..).zip(case.data_sets[0].inputs.drain(first..)));
        case
    }

    /// The smallest ranges that hold the data sets.
    pub fn profile(&self) -> Result<Profile> {
        let option = |(index, &id): (usize, _)| {
            let shapes = self.data_sets.iter().map(|data| data.inputs[index].shape().to_vec());
            let extreme = |pick: fn(usize, usize) -> usize| {
                Shape(
                    shapes
                        .clone()
                        .reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| pick(a, b)).collect())
                        .unwrap_or_default(),
                )
            };
            let value = Range {
                min: extreme(usize::min),
                opt: extreme(usize::max),
                max: extreme(usize::max),
                step: None,
            };
            Named { name: self.model[id].name.clone(), value }
        };
        let shapes = self.model.graph.inputs.iter().enumerate().map(option).collect();
        Ok(Profiles::resolve(
            &self.model,
            &[ShapeOptions { shapes, ..ShapeOptions::default() }],
            Unbounded::Refuse,
        )?
        .span)
    }

    pub fn compile_with(&self, settings: Settings, profile: Profile) -> trtforge::Result<Compiled> {
        Compiler::new(settings).compile_within(self.model.clone().into(), profile.into())
    }

    /// The inner error is a refusal.
    pub fn compile(&self, profile: Profile) -> Result<Result<Segment, String>> {
        match self.compile_with(Settings::default(), profile) {
            Err(trtforge::Error::Refused(refused)) => Ok(Err(refused.to_string())),
            compiled => Ok(Ok(compiled?.segments()[0].clone())),
        }
    }

    pub fn check(&self, mut run: impl FnMut(&[Tensor]) -> Result<Vec<Tensor>>) -> Result<()> {
        for (number, data) in self.data_sets.iter().enumerate() {
            let outputs = run(&data.inputs)?;
            ensure!(
                outputs.len() == data.outputs.len(),
                "{} outputs, not {}",
                outputs.len(),
                data.outputs.len()
            );
            for (index, (actual, expected)) in outputs.iter().zip(&data.outputs).enumerate() {
                compare(actual, expected, self.tolerance).with_context(|| {
                    format!(
                        "data set {number}, output `{}`",
                        self.model[self.model.graph.outputs[index]].name
                    )
                })?;
            }
        }
        Ok(())
    }
}

/// Integers must be equal. A float may differ by a share of its own size, or of the tensor's median
/// size if that is larger, since sums that cancel keep the rounding errors of their terms.
pub fn compare(actual: &Tensor, expected: &Tensor, limits: Tolerance) -> Result<()> {
    ensure!(
        (actual.dtype(), actual.shape()) == (expected.dtype(), expected.shape()),
        "{actual:?}, expected {expected:?}"
    );
    let tolerance = match expected.dtype() {
        DType::Float32 | DType::Float64 => limits.float32,
        DType::Float16 => 4e-3,
        DType::BFloat16 => 2e-2,
        _ => 0.0,
    };
    let (got, want) = (actual.to_f64(), expected.to_f64());
    let wrong = if expected.dtype().is_float() {
        let mut sizes: Vec<_> =
            want.iter().map(|size| size.abs()).filter(|size| size.is_normal()).collect();
        sizes.sort_unstable_by(f64::total_cmp);
        let median = sizes
            .get(sizes.len() / 2)
            .map_or(limits.least_size, |size| size.max(limits.least_size));
        let is_close = |(a, b): (&f64, &f64)| {
            a == b
                || (a.is_nan() && b.is_nan())
                || (b.is_finite() && (a - b).abs() <= tolerance * b.abs().max(median))
        };
        got.iter().zip(&*want).position(|pair| !is_close(pair))
    } else {
        actual.to_i64().iter().zip(&*expected.to_i64()).position(|(a, b)| a != b)
    };
    wrong.map_or(Ok(()), |at| {
        anyhow::bail!("element {at} of {expected:?} is {}, expected {}", got[at], want[at])
    })
}
