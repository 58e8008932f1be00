//! The layers that move elements, on padded tensors. Where data decides which element goes where,
//! a gather with computed indices takes the layer's place.

use trtforge_layers::{GatherMode, LayerKind, Reshape, SampleMode, ScatterMode, Shuffle, Slice};
use trtforge_tensor::{DType, Dim};

use super::Buffers;
use crate::{Builder, Result, Span, Value};

impl Builder {
    pub(crate) fn reshape_padded(&self, x: &Value, shape: &[Dim]) -> Result<Value> {
        let buffers = Buffers::of(self, [x]);
        let shape = shape.iter().map(|dim| buffers.length(dim)).collect::<Result<Vec<_>>>()?;
        buffers.tensor(buffers.reshape(buffers.buffer(x)?, &x.shape, &shape)?, &shape)
    }

    pub(crate) fn transpose_padded(&self, x: &Value, order: &[usize]) -> Result<Value> {
        let buffers = Buffers::of(self, [x]);
        let shape: Vec<_> = order.iter().map(|&axis| x.shape[axis].clone()).collect();
        buffers.tensor(self.transpose(&buffers.buffer(x)?, order)?, &shape)
    }
}

impl Buffers<'_> {
    fn positions(&self, dim: &Dim) -> Result<Value> {
        self.b.iota(self.size(dim), DType::Int64)
    }

    pub(super) fn shuffle(&self, layer: &Shuffle, x: &Value, shape: &[Dim]) -> Result<Value> {
        let b = self.b;
        let transposed = |x: &Value, order: &Option<Vec<usize>>| {
            order.as_ref().map_or(Ok(x.clone()), |order| b.transpose(x, order))
        };
        let mut y = transposed(x, &layer.first)?;
        if layer.reshape != Reshape::Keep {
            let mut target = shape.to_vec();
            for (dim, &axis) in shape.iter().zip(layer.second.iter().flatten()) {
                target[axis] = dim.clone();
            }
            y = b.reshape(&y, &target)?;
        }
        self.buffer(&transposed(&y, &layer.second)?)
    }

    /// Merges the axes that change into one with no padding between its elements, and splits it again.
    fn reshape(&self, buffer: Value, from: &[Dim], to: &[Dim]) -> Result<Value> {
        let b = self.b;
        if !from.iter().chain(to).any(|dim| self.is_padded(dim)) {
            return b.reshape(&buffer, &self.sizes(to));
        }
        let [old, new] = [from, to]
            .map(|shape| shape.iter().filter(|dim| **dim != 1).cloned().collect::<Vec<_>>());
        let before = old.iter().zip(&new).take_while(|(a, b)| a == b).count();
        let after = old[before..]
            .iter()
            .rev()
            .zip(new[before..].iter().rev())
            .take_while(|(a, b)| a == b)
            .count();
        let [merged, split] = [&old, &new].map(|shape| &shape[before..shape.len() - after]);
        let buffer = b.reshape(&buffer, &self.sizes(&old))?;
        let mut flat = b.merge_axes(&buffer, before..before + merged.len())?;
        if merged.iter().skip(1).any(|dim| self.is_padded(dim)) {
            let mut rest = b.iota(&flat.shape[before], DType::Int64)?;
            let (mut offsets, mut stride) = (Value::from_dim(0), Dim::from(1));
            for dim in merged.iter().rev() {
                offsets = b.add(b.mul(b.remainder(&rest, dim.max(1))?, &stride)?, offsets)?;
                (rest, stride) = (b.div(&rest, dim.max(1))?, stride * self.size(dim));
            }
            flat = self.gather_with_padding(&flat, &offsets, before)?;
        }
        let sizes = self.sizes(split);
        flat = match split.iter().skip(1).any(|dim| self.is_padded(dim)) {
            true => {
                let offset = |offsets: Value, axis: usize| {
                    b.add(b.mul(offsets, &split[axis])?, b.positions(&sizes, axis, DType::Int64)?)
                };
                let offsets = (0..split.len()).try_fold(Value::from_dim(0), offset)?;
                self.gather_with_padding(&flat, &offsets, before)?
            }
            false => self.resized_along(&flat, before, &sizes.iter().product())?,
        };
        b.reshape(&flat, &self.sizes(to))
    }

    pub(super) fn slice(
        &self,
        layer: &Slice,
        inputs: &[Option<&Value>],
        shape: &[Dim],
    ) -> Result<Value> {
        let (b, x) = (self.b, inputs[0].expect("the rules require it"));
        let vector = |fixed: &Option<Vec<i64>>, index: usize| match fixed {
            Some(numbers) => Ok(numbers.iter().map(|&number| number.into()).collect()),
            None => b.elements(inputs[index].expect("the rules require it")),
        };
        let (starts, strides): (Vec<Dim>, Vec<Dim>) =
            (vector(&layer.start, 1)?, vector(&layer.stride, 3)?);
        let fill = inputs
            .get(4)
            .copied()
            .flatten()
            .map_or_else(|| b.typed(0, x.dtype), |fill| Ok(fill.clone()))?;
        let mut mode = layer.outside;
        let is_whole =
            |axis: usize| starts[axis] == 0 && strides[axis] == 1 && shape[axis] == x.shape[axis];
        let filled = (0..x.rank()).filter(|&axis| mode == SampleMode::Fill && !is_whole(axis));
        let (mut buffer, mut spans) = (self.masked(x, filled, &fill)?, Vec::new());
        for (axis, length) in x.shape.iter().enumerate() {
            let (start, stride, size) = (&starts[axis], &strides[axis], self.size(&shape[axis]));
            let has_padding = self.is_padded(length) || self.is_padded(&shape[axis]);
            let reads_end = !matches!(layer.outside, SampleMode::StrictBounds | SampleMode::Fill);
            if self.is_padded(start)
                || self.is_padded(stride)
                || (reads_end && has_padding && !is_whole(axis))
            {
                let indices = b.add(b.mul(self.positions(&shape[axis])?, stride)?, start)?;
                buffer =
                    self.sample_along(&buffer, axis, length, &indices, layer.outside, &fill)?;
                spans.push(Span::new(0, size));
                continue;
            }
            let span = Span::new(self.size(start), &size).by(self.size(stride));
            let last = &span.start + (size - 1) * &span.stride;
            let stays_inside =
                span.stride.is_at_least(0) && last.is_at_most(&buffer.shape[axis] - 1);
            if mode == SampleMode::StrictBounds && has_padding && !stays_inside {
                mode = SampleMode::Fill;
            }
            spans.push(span);
        }
        if mode == SampleMode::Fill && buffer.volume() == 0 {
            return b.full(&self.sizes(shape), x.dtype, fill);
        }
        b.sample(&buffer, &spans, mode, (mode == SampleMode::Fill).then_some(&fill))
    }

    /// The indices of padding may be beyond the end, which is an error in ONNX and in the evaluator.
    fn gather_with_padding(&self, buffer: &Value, indices: &Value, axis: usize) -> Result<Value> {
        self.b.gather(buffer, &self.b.clamp(indices, 0, &buffer.shape[axis] - 1)?, axis)
    }

    /// Gathers along an axis that holds `length` elements, and reads beyond them as a slice would.
    fn sample_along(
        &self,
        buffer: &Value,
        axis: usize,
        length: &Dim,
        indices: &Value,
        outside: SampleMode,
        fill: &Value,
    ) -> Result<Value> {
        let b = self.b;
        let inside = match outside {
            SampleMode::Wrap => b.modulo(indices, length.max(1))?,
            SampleMode::Reflect => {
                let period = (length * 2 - 2).max(1);
                let phase = b.modulo(indices, &period)?;
                b.min(b.sub(period, &phase)?, phase)?
            }
            _ => b.max(b.min(indices, length - 1)?, 0)?,
        };
        let gathered = self.gather_with_padding(buffer, &inside, axis)?;
        if outside != SampleMode::Fill {
            return Ok(gathered);
        }
        let is_inside = b.and(b.greater(indices, -1)?, b.less(indices, length)?)?;
        b.select(&b.along(&is_inside, axis, buffer.rank())?, gathered, fill)
    }

    pub(super) fn concat(
        &self,
        parts: &[Option<&Value>],
        axis: usize,
        shape: &[Dim],
    ) -> Result<Value> {
        let (b, parts): (_, Vec<&Value>) = (self.b, parts.iter().flatten().copied().collect());
        let buffer = |part: &&Value| {
            let (buffer, mut sizes) = (self.buffer(part)?, self.sizes(shape));
            sizes[axis] = buffer.shape[axis].clone();
            b.resized(&buffer, &sizes)
        };
        let joined = b.concat(&parts.iter().map(buffer).collect::<Result<Vec<_>>>()?, axis)?;
        // Each position skips the padding of the parts before its own.
        let positions = self.positions(&shape[axis])?;
        let (mut indices, mut end) = (None, Dim::from(0));
        for length in parts[..parts.len() - 1].iter().map(|part| &part.shape[axis]) {
            end = end + length;
            if self.is_padded(length) {
                let padding = b.typed(self.size(length) - length, DType::Int64)?;
                let skipped = b.select(&b.less(&positions, &end)?, 0, padding)?;
                indices = Some(b.add(indices.unwrap_or(positions.clone()), skipped)?);
            }
        }
        match indices {
            Some(indices) => self.gather_with_padding(&joined, &indices, axis),
            None => self.resized_along(&joined, axis, &self.size(&shape[axis])),
        }
    }

    pub(super) fn gather(&self, kind: LayerKind, data: &Value, indices: &Value) -> Result<Value> {
        let LayerKind::Gather { mode, axis, batch_dims } = kind else {
            unreachable!("it is a gather")
        };
        let mut buffer = self.buffer(data)?;
        let places = self.masked(indices, 0..indices.rank(), 0)?;
        let shared = if mode == GatherMode::Element { data.rank() } else { batch_dims };
        for other in (0..shared).filter(|&other| mode == GatherMode::Nd || other != axis) {
            buffer = self.resized_along(&buffer, other, &places.shape[other])?;
        }
        self.b.layer(kind, &[&buffer, &places])
    }

    /// The updates that are padding go, as zeros, to a spare position at the end of the axis, which is cut off.
    pub(super) fn scatter(
        &self,
        mode: ScatterMode,
        axis: usize,
        [data, indices, updates]: [&Value; 3],
    ) -> Result<Value> {
        let (b, buffer) = (self.b, self.buffer(data)?);
        let (mut sizes, mut spare) = (buffer.shape.to_vec(), Value::from_dim(&buffer.shape[axis]));
        let mut updated = self.sizes(&indices.shape);
        if mode == ScatterMode::Nd {
            let width = updated.pop().and_then(|width| width.fixed()).unwrap_or(0) as usize;
            updated.extend_from_slice(&sizes[width..]);
            spare = Value::from_dims(&[vec![sizes[0].clone()], vec![0.into(); width - 1]].concat());
        } else {
            for other in (0..sizes.len()).filter(|&other| other != axis) {
                sizes[other] = sizes[other].max(&updated[other]);
            }
        }
        let has_spare = indices.shape.iter().any(|dim| self.is_padded(dim));
        sizes[axis] = &sizes[axis] + i64::from(has_spare);
        let updates = self.masked(updates, (0..updates.rank()).filter(|_| has_spare), 0)?;
        let places = self.masked(indices, 0..indices.rank(), b.cast(&spare, indices.dtype)?)?;
        let operands = [b.resized(&buffer, &sizes)?, places, b.resized(&updates, &updated)?];
        if operands[1].volume() == 0 {
            return Ok(buffer);
        }
        b.resized(&b.layer(LayerKind::Scatter { mode, axis }, &operands.each_ref())?, &buffer.shape)
    }
}
