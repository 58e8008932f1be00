//! Operations that pick, repeat or generate elements.

use trtforge_layers::{GatherMode, LayerKind, MAX_RANK, SampleMode, ScatterMode, Slice};
use trtforge_tensor::{DType, Dim, ShapeText};

use super::Arg;
use crate::channels::reordered;
use crate::{Builder, Result, Value, invalid, require};

/// The elements `start`, `start + stride` and so on of one axis, `size` of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub start: Dim,
    pub size: Dim,
    pub stride: Dim,
}

impl Span {
    pub fn new(start: impl Into<Dim>, size: impl Into<Dim>) -> Self {
        Self { start: start.into(), size: size.into(), stride: 1.into() }
    }

    pub fn by(self, stride: impl Into<Dim>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// The spans that cover all of `x`.
    pub fn whole(x: &Value) -> Vec<Span> {
        x.shape().iter().map(|length| Span::new(0, length)).collect()
    }
}

impl Builder {
    /// Slices `x` with one span for each axis. `fill` is the value for [`SampleMode::Fill`].
    pub fn sample(
        &self,
        x: &Value,
        spans: &[Span],
        outside: SampleMode,
        fill: Option<&Value>,
    ) -> Result<Value> {
        if spans == Span::whole(x) {
            return Ok(x.clone());
        }
        if x.rank() > MAX_RANK {
            return self.sample_high_rank(x, spans, outside, fill);
        }
        if let Some(first) = self.behind_transpose(x).filter(|_| spans.len() == x.rank()) {
            return self.channels_last(&self.sample(&first, &reordered(spans), outside, fill)?);
        }
        let fields: [fn(&Span) -> &Dim; 3] =
            [|span| &span.start, |span| &span.size, |span| &span.stride];
        let vectors = fields.map(|field| spans.iter().map(field).cloned().collect::<Vec<_>>());
        let [start, size, stride] = vectors.each_ref().map(|vector| Dim::all_fixed(vector));
        let computed = vectors.map(|vector| {
            Some(Value::from_dims(&vector)).filter(|value| value.constant().is_none())
        });
        let fill = fill.map(|fill| self.reshape(fill, &[])).transpose()?;
        let mut inputs: Vec<_> = [Some(x)]
            .into_iter()
            .chain(computed.iter().chain([&fill]).map(Option::as_ref))
            .collect();
        while inputs.pop_if(|last| last.is_none()).is_some() {}
        Ok(self
            .layer_outputs(LayerKind::Slice(Slice { start, size, stride, outside }), &inputs)?
            .swap_remove(0))
    }

    /// Slices one axis.
    pub fn slice(&self, x: &Value, axis: usize, span: Span) -> Result<Value> {
        let mut spans = Span::whole(x);
        require!(axis < spans.len(), "{x} has no axis {axis}");
        spans[axis] = span;
        self.sample(x, &spans, SampleMode::StrictBounds, None)
    }

    /// Selects one index of an axis, and removes the axis.
    pub fn index(&self, x: &Value, axis: usize, index: impl Into<Dim>) -> Result<Value> {
        self.squeeze(&self.slice(x, axis, Span::new(index, 1))?, &[axis])
    }

    /// Splits an axis into `N` equal parts.
    pub fn chunks<const N: usize>(&self, x: &Value, axis: usize) -> Result<[Value; N]> {
        let size = x
            .shape
            .get(axis)
            .map(|length| length.floor_div(N))
            .filter(|size| !(size * N).differs_from(&x.shape[axis]));
        let Some(size) = size else {
            invalid!("axis {axis} of {x} does not split into {N} equal parts")
        };
        let parts = (0..N)
            .map(|part| self.slice(x, axis, Span::new(&size * part, &size)))
            .collect::<Result<Vec<_>>>()?;
        Ok(parts.try_into().expect("there are N parts"))
    }

    pub fn reverse(&self, x: &Value, axis: usize) -> Result<Value> {
        let length = &x.shape[axis];
        self.slice(x, axis, Span::new((length - 1).max(0), length).by(-1))
    }

    /// Adds `fill` before and after the trailing axes. A negative amount trims.
    pub fn pad(&self, x: &Value, amounts: &[(Dim, Dim)], fill: impl Into<Arg>) -> Result<Value> {
        let mut spans = Span::whole(x);
        for (span, (before, after)) in spans.iter_mut().rev().zip(amounts.iter().rev()) {
            *span = Span::new(-before, &span.size + before + after);
        }
        self.sample(x, &spans, SampleMode::Fill, Some(&self.typed(fill, x.dtype)?))
    }

    /// Shifts the elements of an axis to higher indices, or lower ones if `distance` is negative.
    pub fn shift(
        &self,
        x: &Value,
        axis: usize,
        distance: i64,
        fill: impl Into<Arg>,
    ) -> Result<Value> {
        self.pad_axis(x, axis, (distance.into(), (-distance).into()), fill)
    }

    /// [`Builder::pad`] for one axis.
    pub fn pad_axis(
        &self,
        x: &Value,
        axis: usize,
        amounts: (Dim, Dim),
        fill: impl Into<Arg>,
    ) -> Result<Value> {
        require!(axis < x.rank(), "{x} has no axis {axis}");
        self.pad(
            x,
            &[vec![amounts], vec![(0.into(), 0.into()); x.rank() - 1 - axis]].concat(),
            fill,
        )
    }

    /// Repeats each element of an axis in place: `[a, b]` becomes `[a, a, b, b]`.
    pub fn repeat_each(&self, x: &Value, axis: usize, times: &Dim) -> Result<Value> {
        let column = self.unsqueeze(x, &[axis + 1])?;
        let mut shape = column.shape.to_vec();
        shape[axis + 1] = times.clone();
        self.merge_axes(&self.expand(&column, &shape)?, axis..axis + 2)
    }

    /// Broadcasts `x` against `shape`.
    pub fn expand(&self, x: &Value, shape: &[Dim]) -> Result<Value> {
        let x = self.with_rank(x, x.rank().max(shape.len()))?;
        let mut spans = Span::whole(&x);
        for (span, wanted) in spans.iter_mut().rev().zip(shape.iter().rev()) {
            let Some(size) = span.size.broadcast(wanted) else {
                invalid!("{x} does not broadcast to {}", ShapeText(shape))
            };
            if size != span.size {
                *span = Span::new(0, size).by((&span.size - 1).clamp(0, 1));
            }
        }
        self.sample(&x, &spans, SampleMode::StrictBounds, None)
    }

    /// A tensor that is filled with one number.
    pub fn full(&self, shape: &[Dim], dtype: DType, number: impl Into<Arg>) -> Result<Value> {
        self.expand(&self.reshape(&self.typed(number, dtype)?, &[])?, shape)
    }

    /// The vector 0, 1, 2 and so on.
    pub fn iota(&self, length: impl Into<Dim>, dtype: DType) -> Result<Value> {
        let [shape, delta] = [length.into(), 1.into()].map(|dim| Value::from_dims(&[dim]));
        self.cast(
            &self.layer(LayerKind::Fill(DType::Int64), &[&shape, &Value::from_dim(0), &delta])?,
            dtype,
        )
    }

    /// Each element's index along `axis`, shaped to broadcast against `shape`.
    pub fn positions(&self, shape: &[Dim], axis: usize, dtype: DType) -> Result<Value> {
        self.along(&self.iota(&shape[axis], dtype)?, axis, shape.len())
    }

    /// Makes negative indices, which count from the end, count from the start. `lengths` holds the
    /// indexed dimensions, and broadcasts along the last axis of `indices`.
    pub fn from_start(&self, indices: &Value, lengths: &[Dim]) -> Result<Value> {
        let is_outside = |(&index, length): (&i64, &Dim)| {
            length.is_at_most(if index < 0 { !index } else { index })
        };
        if let Some(known) = indices
            .constant()
            .filter(|known| known.dtype().is_integer())
            .map(|known| known.to_i64())
        {
            if let Some((index, length)) =
                known.iter().zip(lengths.iter().cycle()).find(|&pair| is_outside(pair))
            {
                invalid!("the index {index} is out of range for a dimension of {length}");
            }
            if known.iter().all(|&index| index >= 0) {
                return Ok(indices.clone());
            }
        }
        let lengths =
            if let [only] = lengths { Value::from_dim(only) } else { Value::from_dims(lengths) };
        self.select(
            &self.less(indices, 0)?,
            self.add(indices, self.cast(&lengths, indices.dtype)?)?,
            indices,
        )
    }

    /// Gathers slices along an axis. Indices must be in range, and may be negative only if the
    /// dimension is fixed; see [`Builder::from_start`].
    pub fn gather(&self, x: &Value, indices: &Value, axis: usize) -> Result<Value> {
        self.layer(
            LayerKind::Gather { mode: GatherMode::Default, axis, batch_dims: 0 },
            &[x, indices],
        )
    }

    /// Picks one element along an axis for each index. Indices are as for [`Builder::gather`].
    pub fn gather_elements(&self, x: &Value, indices: &Value, axis: usize) -> Result<Value> {
        self.layer(
            LayerKind::Gather { mode: GatherMode::Element, axis, batch_dims: 0 },
            &[x, indices],
        )
    }

    /// The reverse of [`Builder::gather_elements`]. Indices must be distinct and not negative.
    pub fn scatter_elements(
        &self,
        x: &Value,
        indices: &Value,
        updates: &Value,
        axis: usize,
    ) -> Result<Value> {
        if updates.volume() == 0 {
            return Ok(x.clone());
        }
        self.layer(LayerKind::Scatter { mode: ScatterMode::Element, axis }, &[x, indices, updates])
    }
}
