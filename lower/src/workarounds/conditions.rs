//! With dynamic shapes, the builder fails on a conditional if it finds the condition to be constant
//! ("def_tactic_desc"). So conditions are folded first.

use trtforge_layers::{ElementWiseOperation, LayerKind, TripLimit};
use trtforge_tensor::DType;

use crate::{Builder, Result, Value};

const MOST_LAYERS_AFTER_SELECT: usize = 3;

impl Builder {
    /// Folds `false and x`, and `true or x`.
    pub(crate) fn decided_logic(
        &self,
        operation: ElementWiseOperation,
        [a, b]: [&Value; 2],
    ) -> Option<Result<Value>> {
        let decisive = match operation {
            _ if a.dtype != DType::Bool || b.dtype != DType::Bool => return None,
            ElementWiseOperation::And => 0.0,
            ElementWiseOperation::Or => 1.0,
            _ => return None,
        };
        let (known, other) =
            [(a, b), (b, a)].into_iter().find(|(operand, _)| operand.is_all(decisive))?;
        Some(self.expand(known, other.shape()))
    }

    /// Folds a Select whose condition is all true or all false, or whose two choices are the same.
    pub(crate) fn decided_choice(
        &self,
        [condition, then, otherwise]: [&Value; 3],
    ) -> Option<Result<Value>> {
        let (chosen, other) = match () {
            _ if condition.dtype != DType::Bool || then.dtype != otherwise.dtype => return None,
            _ if condition.is_all(1.0) || then == otherwise => (then, otherwise),
            _ if condition.is_all(0.0) => (otherwise, then),
            _ => return None,
        };
        Some(self.expand(chosen, other.shape()).and_then(|x| self.expand(&x, condition.shape())))
    }

    /// The builder also fails ("ssa.cpp") on a data-dependent condition, if the network has an
    /// output that only rearranges an input to a computed dimension. Passing the condition through
    /// a loop prevents that.
    pub(crate) fn buildable_condition(&self, condition: &Value) -> Result<Value> {
        let has_dynamic_input = {
            let network = &self.emitter.borrow().network;
            network.inputs.iter().any(|port| network[port.tensor].fixed_shape().is_none())
        };
        let is_outermost = !self.is_in_region() && !self.is_sketch();
        // A condition on dimensions can be constant over the profile, and the loop then crashes the
        // builder.
        let is_computed = self.producer(condition).is_some()
            && condition.tensor_id().is_some_and(|id| !self.emitter.borrow().is_from_shapes(id));
        let is_from_data = is_computed
            || condition.known_elements().iter().flatten().any(|dim| self.is_from_data(dim));
        match has_dynamic_input && is_outermost && is_from_data {
            true => self.through_loop(condition),
            false => Ok(condition.clone()),
        }
    }

    /// The builder fails on a shape that is a comparison of floats cast to integers ("less_f"), and may
    /// fail on one that is a Select of floats ("Fp shape input"). A Select of integers replaces the
    /// first, and in the plainest lowering the second.
    pub(crate) fn choose_after_cast(&self, x: &Value, to: DType) -> Option<Result<Value>> {
        let is_from_shapes = self.emitter.borrow().is_from_shapes(x.tensor_id()?);
        (is_from_shapes && to.is_integer()).then_some(())?;
        if x.dtype == DType::Bool && x.volume() == 1 {
            return Some(self.select(x, Value::number(to, 1.0), Value::number(to, 0.0)));
        }
        self.lowering.is_plain.then_some(())?;
        let [condition, then, otherwise] = self.choices_of(x, MOST_LAYERS_AFTER_SELECT)?;
        Some(
            self.cast(&then, to)
                .and_then(|then| self.select(&condition, then, self.cast(&otherwise, to)?)),
        )
    }

    /// A condition, and what `x` is if that holds and if not. `x` is at most `depth` elementwise layers
    /// after a Select of floats.
    fn choices_of(&self, x: &Value, depth: usize) -> Option<[Value; 3]> {
        let (kind, mut inputs) = self.producer(x).filter(|_| x.dtype == DType::Float32)?;
        match kind {
            LayerKind::Select => return inputs.try_into().ok(),
            LayerKind::ElementWise(_) | LayerKind::Unary(_) if depth > 0 => {}
            _ => return None,
        }
        let chosen = |(at, input)| Some((at, self.choices_of(input, depth - 1)?));
        let (at, [condition, then, otherwise]) = inputs.iter().enumerate().find_map(chosen)?;
        let [then, otherwise] = [then, otherwise].map(|choice| {
            inputs[at] = choice;
            self.layer(kind.clone(), &inputs.iter().collect::<Vec<_>>()).ok()
        });
        Some([condition, then?, otherwise?])
    }

    /// Clamps a dimension that data decides, since the bound that the builder infers for it
    /// can be negative ("checkVolume"). The seeded graph 240 shows the fault.
    pub(crate) fn with_stated_bound(&self, length: &Value, most: i64) -> Result<Value> {
        self.clamp(length, 0, most)
    }

    /// The same value, as the result of a loop that does nothing.
    pub(crate) fn through_loop(&self, x: &Value) -> Result<Value> {
        let once = self.repeat();
        once.limit(TripLimit::Count, &Value::from_dim(1))?;
        let state = once.recurrence(x)?;
        once.update(&state, &state)?;
        once.last(&state)
    }
}
