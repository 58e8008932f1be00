//! Compares a converted model's results with ONNX Runtime's, and finds where they part.

mod compare;
mod dimensions;
mod generate;
mod locate;
mod rounding;
mod values;

use trtforge_fallback::{Error, without_types};
use trtforge_graph::{DeclaredType, Model};
use trtforge_runtime::{Profile, ShapeOptions, Unbounded};
use trtforge_tensor::{DType, Tensor};

pub use compare::{Blank, Difference, Excuse, Tolerance};
pub use generate::{Generated, Generator};
pub use locate::Divergence;

/// A model, inputs for it, and the right outputs.
#[derive(Clone)]
pub struct Case {
    pub model: Model,
    pub profile: Profile,
    pub inputs: Vec<Tensor>,
    pub expected: Vec<Tensor>,
}

impl Case {
    fn with_fixed_shapes(
        model: &Model,
        inputs: Vec<Tensor>,
        expected: Vec<Tensor>,
    ) -> Result<Self, Error> {
        let mut model = without_types(model);
        let ports = [model.graph.inputs.clone(), model.graph.outputs.clone()].concat();
        for (id, tensor) in ports.into_iter().zip(inputs.iter().chain(&expected)) {
            model[id].declared = Some(DeclaredType::of(tensor));
        }
        let profile = Profile::resolve(&model, &ShapeOptions::default(), Unbounded::Refuse)?;
        Ok(Self { model, profile, inputs, expected })
    }
}

/// Converts a model and runs it.
pub type Run<'r, E> = &'r mut dyn FnMut(&Model, Profile, &[Tensor]) -> Result<Vec<Tensor>, E>;

/// Decides whether results are right.
pub struct Judge<'r, E> {
    /// The coarsest type that the engine computes in.
    pub engine_type: DType,
    /// Replaces the limit that the types give.
    pub limit: Option<f64>,
    pub run: Run<'r, E>,
}

impl<E: From<Error>> Judge<'_, E> {
    fn tolerance(&self, model: &Model) -> Tolerance {
        let mut tolerance = Tolerance::of(model, self.engine_type);
        tolerance.limit = self.limit.unwrap_or(tolerance.limit);
        tolerance
    }

    /// One for each output. A difference beyond the limit takes further runs, which tell a fault
    /// from rounding.
    pub fn compare(&mut self, case: &Case, actual: &[Tensor]) -> Result<Vec<Difference>, E> {
        let tolerance = self.tolerance(&case.model);
        let pairs = actual.iter().zip(&case.expected);
        let mut differences: Vec<_> =
            pairs.map(|(actual, expected)| tolerance.compare(actual, expected)).collect();
        self.excuse_cancellation(case, actual, &mut differences)?;
        // A limit that the user gave is meant for the outputs.
        if tolerance.is_quantized && self.limit.is_none() {
            self.excuse_quantization(case, tolerance, &mut differences)?;
        }
        Ok(differences)
    }
}
