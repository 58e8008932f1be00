//! Decides whether a compiled model's results are right.

use trtforge_graph::{DeclaredType, Model};
use trtforge_registry::Registry;
use trtforge_tensor::{DType, Tensor};

use crate::difference::{Difference, Tolerance};
use crate::onnx_runtime::without_types;
use crate::shapes::Unbounded;
use crate::{Compiled, Profiles, Result};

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
    /// The whole model, of which a case may be a part.
    pub compiled: &'r Compiled,
    pub registry: &'r Registry,
    pub run: Run<'r>,
}

impl Judge<'_> {
    pub fn tolerance(&self, model: &Model) -> Tolerance {
        let of_types = Tolerance::of(model, self.engine_type);
        let mut tolerance = self.max_error.map_or(of_types, |budget| of_types.with_budget(budget));
        tolerance.limit = self.limit.unwrap_or(tolerance.limit);
        tolerance
    }

    /// One for each output. A difference beyond the limit takes further runs, which tell a fault
    /// from rounding.
    pub fn compare(&mut self, case: &Case, actual: &[Tensor]) -> Result<Vec<Difference>> {
        let tolerance = self.tolerance(&case.model);
        let mut differences =
            match case.model.names(&case.model.graph.outputs) == self.compiled.output_names() {
                true => self.compiled.compare(tolerance, actual, &case.expected),
                false => tolerance.compare_all(actual, &case.expected, (&[], &Vec::new())),
            };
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
