//! Loops and conditionals.

use trtforge_layers::{LayerKind, LoopOutput, Operand, Region, SampleMode, TripLimit, infer};
use trtforge_tensor::Dim;

use crate::value::Content;
use crate::{Builder, Error, Result, Span, Value, decline, require};

/// A conditional that is being built.
pub struct Branch<'b> {
    builder: &'b Builder,
    region: Region,
    condition: Value,
    first_layer: usize,
}

impl Drop for Branch<'_> {
    fn drop(&mut self) {
        self.builder.open_branches.update(|count| count - 1);
    }
}

/// A loop that is being built. Its body is whatever is computed from its recurrences and iterators.
pub struct Loop<'b> {
    builder: &'b Builder,
    region: Region,
    first_layer: usize,
}

impl Builder {
    fn new_region(&self) -> Region {
        Region(self.regions.replace(self.regions.get() + 1))
    }

    /// Starts a conditional on a boolean of one element.
    pub fn branch(&self, condition: &Value) -> Result<Branch<'_>> {
        let (region, condition) = (self.new_region(), self.reshape(condition, &[])?);
        self.layer_outputs(LayerKind::Condition(region), &[Some(&condition)])?;
        self.open_branches.update(|count| count + 1);
        Ok(Branch {
            builder: self,
            region,
            condition,
            first_layer: self.emitter.borrow().network.layers.len(),
        })
    }

    /// Starts a loop, which needs a count, a condition or both.
    pub fn repeat(&self) -> Loop<'_> {
        Loop {
            builder: self,
            region: self.new_region(),
            first_layer: self.emitter.borrow().network.layers.len(),
        }
    }
}

impl Branch<'_> {
    /// Takes a value into one branch, so that what is computed from it runs only there.
    pub fn enter(&self, value: &Value) -> Result<Value> {
        match value.content {
            Content::Computed(_) => {
                self.builder.layer(LayerKind::ConditionalInput(self.region), &[value])
            }
            _ => Ok(value.clone()),
        }
    }

    /// The results of whichever branch is taken.
    pub fn join(self, then: &[Value], otherwise: &[Value]) -> Result<Vec<Value>> {
        require!(
            then.len() == otherwise.len(),
            "its branches have {} and {} outputs",
            then.len(),
            otherwise.len()
        );
        let pairs = || then.iter().zip(otherwise);
        // TensorRT-RTX's builder fails on a conditional within another if it gives a dynamic shape.
        let is_unbuildable = self.builder.open_branches.get() > 1
            && then.iter().any(|x| x.ty().fixed_shape().is_none());
        if is_unbuildable && pairs().all(|(a, b)| a.shape == b.shape) && self.run_both_branches() {
            return pairs().map(|(a, b)| self.builder.select(&self.condition, a, b)).collect();
        }
        pairs().map(|(then, otherwise)| self.join_one(then, otherwise)).collect()
    }

    /// Dissolves the conditional, unless it may guard against a shape or an endless loop.
    fn run_both_branches(&self) -> bool {
        let mut emitter = self.builder.emitter.borrow_mut();
        let is_from_shapes = self.condition.tensor_id().is_none_or(|id| emitter.is_from_shapes(id));
        let layers = &mut emitter.network.layers[self.first_layer..];
        let is_safe = !is_from_shapes
            && !layers.iter().any(|layer| matches!(layer.kind, LayerKind::TripLimit(..)));
        for layer in layers
            .iter_mut()
            .filter(|layer| is_safe && layer.kind == LayerKind::ConditionalInput(self.region))
        {
            layer.kind = LayerKind::Identity;
        }
        is_safe
    }

    fn join_one(&self, then: &Value, otherwise: &Value) -> Result<Value> {
        let (b, kind) = (self.builder, LayerKind::ConditionalOutput(self.region));
        let pairs = || then.shape.iter().zip(otherwise.shape());
        let shares_dynamic_length = pairs().any(|(a, b)| a == b && a.fixed().is_none());
        if then.shape == otherwise.shape || then.rank() != otherwise.rank() {
            return b.layer(kind, &[then, otherwise]);
        }
        // Where shapes decide the branch, they decide the result's shape too. Both results are
        // padded to one shape, which TensorRT handles far better than two.
        match self.condition.known_elements().and_then(|mut elements| elements.pop()) {
            Some(holds) => {
                let padded = |x: &Value| {
                    let room =
                        pairs().zip(x.shape()).map(|((a, b), own)| (Dim::from(0), a.max(b) - own));
                    b.pad(x, &room.collect::<Vec<_>>(), 0)
                };
                let either = b.layer(kind, &[&padded(then)?, &padded(otherwise)?])?;
                let spans: Vec<_> =
                    pairs().map(|(a, b)| Span::new(0, holds.select(a, b).max(0))).collect();
                b.sample(&either, &spans, SampleMode::StrictBounds, None)
            }
            None if shares_dynamic_length => decline!(
                "data decides between results of the shapes {then} and {otherwise}, and TensorRT-RTX does not build \
                 that with another dynamic length; give both branches one shape, or fix the length with --shape"
            ),
            None => b.layer(kind, &[then, otherwise]),
        }
    }
}

impl Loop<'_> {
    /// Ends the loop after a count of iterations, or once a condition is false.
    pub fn limit(&self, limit: TripLimit, value: &Value) -> Result<()> {
        let scalar = self.builder.reshape(value, &[])?;
        self.builder
            .layer_outputs(LayerKind::TripLimit(self.region, limit), &[Some(&scalar)])
            .map(drop)
    }

    /// A value that starts as `first`. [`Loop::update`] must give it its next value.
    pub fn recurrence(&self, first: &Value) -> Result<Value> {
        self.builder.layer(LayerKind::Recurrence(self.region), &[first])
    }

    pub fn update(&self, recurrence: &Value, next: &Value) -> Result<()> {
        require!(next.dtype == recurrence.dtype, "a loop's value goes from {recurrence} to {next}");
        let next = self.builder.carried(next)?;
        let kind = LayerKind::Recurrence(self.region);
        let operands = [self.builder.carried(recurrence)?, next.clone()];
        infer(&kind, &operands.map(|value| Some(Operand { ty: value.ty(), elements: None })))?;
        let mut emitter = self.builder.emitter.borrow_mut();
        let (id, next) = (emitter.tensor(recurrence)?, emitter.tensor(&next)?);
        match emitter.producer(id).map(|index| &mut emitter.network.layers[index]) {
            Some(layer) if layer.kind == kind && layer.inputs.len() == 1 => {
                layer.inputs.push(Some(next))
            }
            _ => {
                return Err(Error::Internal(
                    "only a loop's own recurrence can be updated, and only once".into(),
                ));
            }
        }
        Ok(())
    }

    /// The number of the current iteration, as an int64 scalar.
    pub fn iteration(&self) -> Result<Value> {
        let number = self.recurrence(&Value::from_dim(0))?;
        self.update(&number, &self.builder.add(&number, 1)?).map(|()| number)
    }

    /// One slice of `x` in each iteration. Going in reverse, the loop must visit them all.
    pub fn iterate(&self, x: &Value, axis: usize, reverse: bool) -> Result<Value> {
        self.builder.layer(LayerKind::Iterator { region: self.region, axis, reverse }, &[x])
    }

    /// What a recurrence holds when the loop ends.
    pub fn last(&self, recurrence: &Value) -> Result<Value> {
        self.builder.layer(
            LayerKind::LoopOutput { region: self.region, kind: LoopOutput::LastValue, axis: 0 },
            &[recurrence],
        )
    }

    /// Whether these lengths are known before the loop starts.
    pub fn is_known_outside(&self, shape: &[Dim]) -> bool {
        shape.iter().all(|dim| self.builder.emitter.borrow().is_known_before(dim, self.first_layer))
    }

    /// The values of `x` in all iterations, stacked along a new axis of this length.
    pub fn collect(&self, x: &Value, length: &Dim, axis: usize, reverse: bool) -> Result<Value> {
        if !self.is_known_outside(x.shape()) {
            decline!("the shape of a loop's result, {x}, is decided inside the loop");
        }
        let kind = if reverse { LoopOutput::Reverse } else { LoopOutput::Concatenate };
        self.builder.layer(
            LayerKind::LoopOutput { region: self.region, kind, axis },
            &[x, &Value::from_dim(length)],
        )
    }
}
