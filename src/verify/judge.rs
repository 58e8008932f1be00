//! Decides whether a compiled model's results are right.

use trtforge_graph::{DeclaredType, Model};
use trtforge_registry::Registry;
use trtforge_tensor::{DType, Tensor};

use crate::difference::{Difference, Tolerance};
use crate::onnx_runtime::without_types;
use crate::shapes::Unbounded;
use crate::{Profiles, Result};

/// A budget holds for samples on average, and one input may be worse.
const BUDGET_MARGIN: f64 = 2.0;

/// A model, inputs for it, and the right outputs.
#[derive(Clone)]
pub struct Case {
    pub model: Model,
    pub profiles: Profiles,
    pub inputs: Vec<Tensor>,
    pub expected: Vec<Tensor>,
}

impl Case {
    pub fn with_fixed_shapes(
        model: &Model,
        inputs: Vec<Tensor>,
        expected: Vec<Tensor>,
    ) -> Result<Self> {
        let mut model = without_types(model);
        let ports = [model.graph.inputs.clone(), model.graph.outputs.clone()].concat();
        for (id, tensor) in ports.into_iter().zip(inputs.iter().chain(&expected)) {
            model[id].declared = Some(DeclaredType::of(tensor));
        }
        let profiles = Profiles::resolve(&model, &[], Unbounded::Refuse)?;
        Ok(Self { model, profiles, inputs, expected })
    }
}

/// Converts a model and runs it.
pub type Run<'r> = &'r mut dyn FnMut(&Model, Profiles, &[Tensor]) -> Result<Vec<Tensor>>;

/// Decides whether results are right.
pub struct Judge<'r> {
    /// The coarsest type that the engine computes in.
    pub engine_type: DType,
    /// Replaces the limit that the types give.
    pub limit: Option<f64>,
    /// The budget of the engine's own quantization.
    pub max_error: Option<f64>,
    pub registry: &'r Registry,
    pub run: Run<'r>,
}

impl Judge<'_> {
    pub fn tolerance(&self, model: &Model) -> Tolerance {
        let mut tolerance = Tolerance::of(model, self.engine_type);
        let of_budget = self.max_error.map(|budget| tolerance.limit.max(budget * BUDGET_MARGIN));
        tolerance.limit = self.limit.or(of_budget).unwrap_or(tolerance.limit);
        tolerance.is_centred = self.max_error.is_some();
        tolerance
    }

    /// One for each output. A difference beyond the limit takes further runs, which tell a fault
    /// from rounding.
    pub fn compare(&mut self, case: &Case, actual: &[Tensor]) -> Result<Vec<Difference>> {
        let tolerance = self.tolerance(&case.model);
        let pairs = actual.iter().zip(&case.expected);
        let mut differences: Vec<_> =
            pairs.map(|(actual, expected)| tolerance.compare(actual, expected)).collect();
        // A limit that the user gave is meant as it stands.
        if self.limit.is_none() {
            self.excuse_cancellation(case, actual, &mut differences)?;
            if tolerance.is_quantized {
                self.excuse_quantization(case, tolerance, &mut differences)?;
            }
        }
        Ok(differences)
    }
}
