//! Loops.

use trtforge_layers::{LayerKind, LoopOutput, Operand, Region, TripLimit, infer};
use trtforge_tensor::{Dim, Symbol};

use crate::{Builder, Error, Result, Value, decline, require};

/// A loop that is being built. Its body is whatever is computed from its recurrences and iterators.
pub struct Loop<'b> {
    builder: &'b Builder,
    pub(crate) region: Region,
    first_layer: usize,
}

impl Drop for Loop<'_> {
    fn drop(&mut self) {
        self.builder.close_region();
    }
}

impl Builder {
    /// Starts a loop, which needs a count, a condition or both.
    pub fn repeat(&self) -> Loop<'_> {
        Loop {
            builder: self,
            region: self.open_region(),
            first_layer: self.emitter.borrow().network.layers.len(),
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
        let next = self.builder.carried(&self.in_shape_of(recurrence, next)?)?;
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

    /// The body was converted for a state of one shape, so the next state must provably have that
    /// shape too, or the engine must check that it has.
    fn in_shape_of(&self, state: &Value, next: &Value) -> Result<Value> {
        let b = self.builder;
        let pairs = || state.shape().iter().zip(next.shape()).filter(|(a, b)| a != b);
        // A check is of use only where the inputs can pass it, as when two dimensions are
        // equal and the model does not say so. A state that grows or shrinks is refused.
        let can_be_checked = |(a, c): (&Dim, &Dim)| {
            let is_replaced = a.fixed().is_none() && c.fixed().is_some();
            let agree_at = |length: i64| {
                let value_of = |_: &Symbol| length;
                a.evaluate(&value_of) == c.evaluate(&value_of)
            };
            [a, c].iter().all(|dim| b.emitter.borrow().is_known_before(dim, self.first_layer))
                && !a.differs_from(c)
                && (is_replaced || [2, 3, 7, 64, 1001].into_iter().all(agree_at))
        };
        if state.rank() != next.rank() || !pairs().all(can_be_checked) {
            decline!("a loop's state goes from {state} to {next}, and TensorRT needs one shape");
        }
        pairs().try_for_each(|(a, c)| b.assert_equal(a, c))?;
        b.reshape(next, state.shape())
    }

    /// The number of the current iteration, as an int64 scalar.
    pub fn iteration(&self) -> Result<Value> {
        let number = self.recurrence(&Value::from_dim(0))?;
        self.update(&number, &self.builder.add(&number, 1)?).map(|()| number)
    }

    /// One slice of `x` in each iteration. Going in reverse, the loop must visit them all.
    pub fn iterate(&self, x: &Value, axis: usize, reverse: bool) -> Result<Value> {
        let (b, kind) = (self.builder, LayerKind::Iterator { region: self.region, axis, reverse });
        b.cast(&b.layer(kind, &[b.before_cast(x).as_ref().unwrap_or(x)])?, x.dtype)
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
