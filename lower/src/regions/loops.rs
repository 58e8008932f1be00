//! Loops.

use trtforge_layers::{LayerKind, LoopOutput, Operand, Region, TripLimit, infer};
use trtforge_tensor::{Bounds, Dim, Symbol};

use crate::{Builder, Error, Result, Value, decline, require};

/// A loop that is being built. Its body is whatever is computed from its recurrences and iterators.
pub struct Loop<'b> {
    pub(super) builder: &'b Builder,
    pub(crate) region: Region,
    first_layer: usize,
}

impl Drop for Loop<'_> {
    fn drop(&mut self) {
        self.builder.close_region(self.region);
    }
}

impl Builder {
    /// Starts a loop, which needs a count, a condition or both.
    pub fn repeat(&self) -> Loop<'_> {
        let open = self.open_region(true);
        Loop { builder: self, region: open.region, first_layer: open.first_layer }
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
        let (b, next) = (self.builder, self.in_shape_of(recurrence, next)?);
        let recurrence = recurrence.buffer();
        let next =
            if next.is_padded() { b.resized(next.buffer(), &recurrence.shape)? } else { next };
        let next = b.moved(&next)?;
        let kind = LayerKind::Recurrence(self.region);
        let operands = [b.moved(recurrence)?, next.clone()];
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
        let pairs = || state.shape().iter().zip(next.shape());
        let fits = |(a, c): (&Dim, &Dim)| {
            self.keeps_length(a, c) || (c.fixed().is_some() && self.can_check(a, c))
        };
        if state.rank() != next.rank() || !pairs().all(fits) {
            decline!("a loop's state goes from {state} to {next}, and TensorRT needs one shape");
        }
        pairs().filter(|(a, c)| a != c).try_for_each(|(a, c)| b.assert_equal(a, c))?;
        b.reshape(next, state.shape())
    }

    /// Whether a state's dimension is the same in the next iteration, or the engine can check that.
    /// A check is of use only where the inputs can pass it, as when two dimensions are equal and
    /// the model does not say so.
    pub(super) fn keeps_length(&self, now: &Dim, next: &Dim) -> bool {
        let agree_at = |length: i64| {
            let value_of = |_: &Symbol| length;
            now.evaluate(&value_of) == next.evaluate(&value_of)
        };
        // A window or a least length shows at one end of the range, and rounding in between.
        let bounds: Vec<_> =
            [now, next].into_iter().flat_map(Dim::symbols).map(|s| s.bounds()).collect();
        let least = bounds.iter().map(|bounds| bounds.min).fold(1, i64::max);
        let most = bounds.iter().map(|bounds| bounds.max).fold(Bounds::LENGTH.max, i64::min);
        let mut lengths = [least, 2, 3, 7, 64, 1001, most].into_iter();
        now == next || (self.can_check(now, next) && lengths.all(agree_at))
    }

    /// Whether two dimensions may be equal, and both follow from the inputs' shapes.
    fn can_check(&self, a: &Dim, b: &Dim) -> bool {
        let pair = [a.clone(), b.clone()];
        self.is_known_outside(&pair)
            && !pair.iter().any(|dim| self.builder.is_from_data(dim))
            && !a.differs_from(b)
    }

    /// The number of the current iteration, as an int64 scalar.
    pub fn iteration(&self) -> Result<Value> {
        let number = self.recurrence(&Value::from_dim(0))?;
        self.update(&number, &self.builder.add(&number, 1)?).map(|()| number)
    }

    /// Notes that the number of an iteration is below `trips`, for shapes that it decides.
    pub fn bound_iteration(&self, iteration: &Value, trips: &Dim) {
        self.builder.bound_counter(iteration, (trips - 1).max(0));
    }

    /// One slice of `x` in each iteration. Going in reverse, the loop must visit them all.
    pub fn iterate(&self, x: &Value, axis: usize, reverse: bool) -> Result<Value> {
        let (b, kind) = (self.builder, LayerKind::Iterator { region: self.region, axis, reverse });
        if reverse && x.shape.get(axis).is_some_and(|length| b.is_from_data(length)) {
            return self.iterate(&b.reverse(x, axis)?, axis, false);
        }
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
        if reverse && self.builder.is_from_data(length) {
            return self.builder.reverse(&self.collect(x, length, axis, false)?, axis);
        }
        let kind = if reverse { LoopOutput::Reverse } else { LoopOutput::Concatenate };
        self.builder.layer(
            LayerKind::LoopOutput { region: self.region, kind, axis },
            &[x, &Value::from_dim(length)],
        )
    }
}
