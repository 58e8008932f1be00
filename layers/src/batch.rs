//! Proves that the first axis is a batch: each row of the outputs depends on that row of the inputs alone.

use std::collections::HashMap;
use std::sync::Arc;

use trtforge_tensor::{Dim, Symbol, Tensor};

use crate::{
    ElementWiseOperation, GatherMode, Layer, LayerKind, MatrixOperation, Network, Origins,
    SampleMode, TensorId,
};

/// Why the first axis may not be a batch.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoBatch {
    #[error("the inputs do not all start with one dynamic dimension")]
    Inputs,
    #[error("output `{0}` does not start with the inputs' first dimension")]
    Output(String),
    #[error("node `{0}` may mix the rows, or depend on their number")]
    Node(Arc<str>),
}

/// How a tensor depends on the batch.
#[derive(Clone, PartialEq)]
enum Dependence {
    None,
    /// It is computed from the number of rows, and may only serve as a shape.
    Size,
    /// The rows lie along `axis`. A reshape may have merged `major` other elements in outside them.
    Rows {
        axis: usize,
        major: Dim,
    },
    /// From this node on, nothing is known.
    Mixed(Arc<str>),
}

struct Prover<'n> {
    network: &'n Network,
    batch: Symbol,
    /// For each symbol so far, whether it may be computed from the number of rows.
    is_from_batch: HashMap<Symbol, bool>,
    origins: Origins<'n>,
    known: Vec<Dependence>,
}

impl Network {
    pub fn check_batch_axis(&self) -> Result<(), NoBatch> {
        let first = |id: TensorId| self[id].shape.first()?.as_symbol();
        let batch =
            self.inputs.first().and_then(|port| first(port.tensor)).ok_or(NoBatch::Inputs)?.clone();
        let known = vec![Dependence::None; self.tensors.len()];
        let of_inputs =
            self.inputs.iter().flat_map(|port| &self[port.tensor].shape).flat_map(Dim::symbols);
        let is_from_batch = of_inputs.map(|symbol| (symbol.clone(), symbol == batch)).collect();
        let mut prover =
            Prover { network: self, batch, is_from_batch, origins: Origins::of(self), known };
        let rows = Dependence::Rows { axis: 0, major: 1.into() };
        let leads =
            |prover: &Prover, id| first(id) == Some(&prover.batch) && prover.batch_axes(id) == [0];
        for port in &self.inputs {
            prover.known[port.tensor.index()] =
                leads(&prover, port.tensor).then(|| rows.clone()).ok_or(NoBatch::Inputs)?;
        }
        for layer in &self.layers {
            for &id in &layer.outputs {
                prover.judge_new_symbols(layer, id);
                prover.known[id.index()] = prover.result(layer, id);
            }
        }
        for layer in &self.layers {
            let holds = match layer.kind {
                LayerKind::Recurrence(_) => prover.input(layer, 0) == prover.input(layer, 1),
                LayerKind::Condition(_) | LayerKind::TripLimit(..) => {
                    *prover.input(layer, 0) == Dependence::None
                }
                _ => true,
            };
            holds.then_some(()).ok_or_else(|| NoBatch::Node(layer.source.clone()))?;
        }
        self.outputs.iter().try_for_each(|port| match &prover.known[port.tensor.index()] {
            _ if !leads(&prover, port.tensor) => Err(NoBatch::Output(port.name.clone())),
            Dependence::Mixed(node) => Err(NoBatch::Node(node.clone())),
            _ => Ok(()),
        })
    }
}

impl Prover<'_> {
    fn input(&self, layer: &Layer, index: usize) -> &Dependence {
        layer
            .inputs
            .get(index)
            .copied()
            .flatten()
            .map_or(&Dependence::None, |id| &self.known[id.index()])
    }

    fn shape(&self, layer: &Layer, index: usize) -> &[Dim] {
        layer.inputs[index].map_or(&[], |id| &self.network[id].shape)
    }

    fn producer(&self, layer: &Layer, index: usize) -> Option<&Layer> {
        self.origins.producer(layer.inputs.get(index).copied()??)
    }

    fn constant(&self, layer: &Layer, index: usize) -> Option<&Tensor> {
        self.origins.constant(layer.inputs.get(index).copied()??)
    }

    fn batch_axes(&self, id: TensorId) -> Vec<usize> {
        let shape = &self.network[id].shape;
        let is_from_batch = |symbol: &Symbol| self.is_from_batch.get(symbol) == Some(&true);
        (0..shape.len()).filter(|&axis| shape[axis].symbols().iter().any(is_from_batch)).collect()
    }

    /// Conversion gives a dimension a symbol of its own if layers compute it, which hides the batch in it.
    fn judge_new_symbols(&mut self, layer: &Layer, id: TensorId) {
        for (axis, dim) in self.network[id].shape.iter().enumerate() {
            let element = match &layer.kind {
                LayerKind::Shuffle(shuffle) => {
                    shuffle.second.as_ref().map_or(axis, |order| order[axis])
                }
                _ => axis,
            };
            let may_hold_size = |index: usize| match self.input(layer, index) {
                Dependence::Size if layer.kind.is_shape_input(index) => {
                    self.element_of(layer, index, element) != Some(&Dependence::None)
                }
                Dependence::Size | Dependence::Mixed(_) => true,
                Dependence::None | Dependence::Rows { .. } => false,
            };
            let is_from_batch = (0..layer.inputs.len()).any(may_hold_size);
            for symbol in dim.symbols() {
                self.is_from_batch.entry(symbol).or_insert(is_from_batch);
            }
        }
    }

    /// The dependence of one element of a shape input that is joined from parts.
    fn element_of(&self, layer: &Layer, index: usize, element: usize) -> Option<&Dependence> {
        let joined = self.producer(layer, index)?;
        (joined.kind == LayerKind::Concatenation { axis: 0 }).then_some(())?;
        let mut end = 0;
        for part in 0..joined.inputs.len() {
            end += self.shape(joined, part)[0].fixed()? as usize;
            if element < end {
                return Some(self.input(joined, part));
            }
        }
        None
    }

    /// Whether the layer picks, from a tensor's shape, dimensions other than the batch.
    fn picks_other_dimensions(&self, layer: &Layer) -> Option<bool> {
        let whole =
            self.producer(layer, 0).filter(|before| before.kind == LayerKind::Shape)?.inputs[0]?;
        let picked = match &layer.kind {
            LayerKind::Gather { .. } => self.constant(layer, 1)?.to_i64().into_owned(),
            LayerKind::Slice(slice) => {
                let (start, stride) = (slice.start.as_ref()?[0], slice.stride.as_ref()?[0]);
                (0..slice.size.as_ref()?[0]).map(|at| start + at * stride).collect()
            }
            _ => return None,
        };
        Some(picked.into_iter().all(|axis| {
            usize::try_from(axis).is_ok_and(|axis| !self.batch_axes(whole).contains(&axis))
        }))
    }

    /// Whether the layer is `x[arange(batch), columns]`, which is how transformers reads a padding mask.
    fn gathers_within_rows(&self, layer: &Layer) -> Option<bool> {
        let rows = Dependence::Rows { axis: 0, major: 1.into() };
        let LayerKind::Gather { mode: GatherMode::Nd, batch_dims: 0, .. } = layer.kind else {
            return None;
        };
        let indices = self.producer(layer, 1)?;
        let indices = self.before_wrapping(indices).unwrap_or(indices);
        let last = self.shape(layer, 1).len() - 1;
        Some(
            indices.kind == LayerKind::Concatenation { axis: last }
                && self.batch_axes(layer.outputs[0]) == [0]
                && self.network[layer.outputs[0]].shape[0] == self.shape(layer, 0)[0]
                && self.shape(indices, 0)[last] == 1
                && self.numbers_the_rows(self.producer(indices, 0)?)?
                && (1..indices.inputs.len()).all(|index| *self.input(indices, index) == rows)
                && *self.input(layer, 0) == rows,
        )
    }

    /// The `i` of `where(i < 0, i + shape, i)`, if only the first of those dimensions is the batch.
    fn before_wrapping(&self, select: &Layer) -> Option<&Layer> {
        let (less, sum) = (self.producer(select, 0)?, self.producer(select, 1)?);
        let (reshape, indices) = (self.producer(sum, 1)?, select.inputs.get(2)?);
        let shape = self.producer(reshape, 0)?;
        let is_wrapping = select.kind == LayerKind::Select
            && less.kind == LayerKind::ElementWise(ElementWiseOperation::Less)
            && sum.kind == LayerKind::ElementWise(ElementWiseOperation::Sum)
            && [less, sum].iter().all(|layer| layer.inputs[0] == *indices)
            && *self.constant(less, 1)?.to_i64() == [0]
            && matches!((&reshape.kind, &shape.kind), (LayerKind::Shuffle(_), LayerKind::Shape))
            && self.shape(sum, 1).last() == self.shape(reshape, 0).last()
            && self.batch_axes(shape.inputs[0]?) == [0];
        self.producer(select, 2).filter(|_| is_wrapping)
    }

    /// Whether each element of the layer's result is its own position on the first axis.
    fn numbers_the_rows(&self, layer: &Layer) -> Option<bool> {
        let (result, one) = (layer.outputs[0], Dim::from(1));
        let keeps_them = || {
            Some(
                self.moved(layer, 0, 0, &one, (result, 0))? == one
                    && self.numbers_the_rows(self.producer(layer, 0)?)?,
            )
        };
        Some(match &layer.kind {
            LayerKind::Fill(_) => {
                self.network[result].shape == [Dim::from(self.batch.clone())]
                    && self.constant(layer, 1)?.to_f32()[..] == [0.0]
                    && self.constant(layer, 2)?.to_f32()[..] == [1.0]
            }
            LayerKind::Shuffle(_) => keeps_them()?,
            LayerKind::Slice(slice) if slice.outside == SampleMode::StrictBounds => keeps_them()?,
            _ => false,
        })
    }

    fn result(&self, layer: &Layer, id: TensorId) -> Dependence {
        use LayerKind::*;
        if self.gathers_within_rows(layer) == Some(true) {
            return self.input(layer, 0).clone();
        }
        let count = if matches!(layer.kind, Recurrence(_)) { 1 } else { layer.inputs.len() };
        let inputs = || (0..count).map(|index| (index, self.input(layer, index)));
        if let Some((_, mixed)) = inputs().find(|(_, input)| matches!(input, Dependence::Mixed(_)))
        {
            return mixed.clone();
        }
        let has_rows = inputs().any(|(_, input)| matches!(input, Dependence::Rows { .. }));
        let found = match self.batch_axes(id)[..] {
            [] if inputs().all(|(_, input)| *input == Dependence::None) => Some(Dependence::None),
            [] if self.picks_other_dimensions(layer) == Some(true) => Some(Dependence::None),
            [] if layer.kind == Shape || !has_rows => Some(Dependence::Size),
            [axis] => {
                let is_size = |index| {
                    matches!(
                        (&layer.kind, index),
                        (Fill(_), 0) | (Resize(_) | Shuffle(_), 1) | (Slice(_), 2)
                    )
                };
                let each = inputs().filter_map(|(index, input)| match input {
                    Dependence::Rows { axis: from, major } => {
                        Some(self.moved(layer, index, *from, major, (id, axis)))
                    }
                    Dependence::Size if !is_size(index) => Some(None),
                    _ => None,
                });
                let majors = each.reduce(|a, b| a.filter(|a| Some(a) == b.as_ref()));
                majors
                    .unwrap_or_else(|| self.is_uniform(layer, axis).map(|()| 1.into()))
                    .map(|major| Dependence::Rows { axis, major })
            }
            _ => None,
        };
        found.unwrap_or_else(|| Dependence::Mixed(layer.source.clone()))
    }

    /// Whether a layer that reads no rows gives the same along this axis.
    fn is_uniform(&self, layer: &Layer, axis: usize) -> Option<()> {
        let is_uniform = match &layer.kind {
            LayerKind::Slice(slice) => {
                let repeats_one =
                    slice.outside == SampleMode::Wrap && self.shape(layer, 0)[axis] == 1;
                repeats_one || slice.stride.as_ref()?[axis] == 0
            }
            LayerKind::Fill(_) => self.constant(layer, 2)?.to_f32()[axis] == 0.0,
            _ => false,
        };
        is_uniform.then_some(())
    }

    /// The result's `major`, if the rows along an operand's axis `from` arrive on the result's axis `to`.
    fn moved(
        &self,
        layer: &Layer,
        index: usize,
        from: usize,
        major: &Dim,
        (result, to): (TensorId, usize),
    ) -> Option<Dim> {
        let (before, after) = (self.shape(layer, index), &self.network[result].shape);
        let LayerKind::Shuffle(shuffle) = &layer.kind else {
            return (self.result_axis(layer, index, from)? == to && before[from] == after[to])
                .then(|| major.clone());
        };
        // A reshape keeps the number of elements outside the rows.
        let first = |axis| {
            shuffle
                .first
                .as_ref()
                .map_or(Some(axis), |order| order.iter().position(|&at| at == axis))
        };
        let second = |axis: usize| shuffle.second.as_ref().map_or(axis, |order| order[axis]);
        let outside = (0..before.len())
            .filter(|&axis| first(axis) < first(from))
            .map(|axis| &before[axis])
            .product::<Dim>()
            * major;
        let leading: Dim = (0..after.len())
            .filter(|&axis| second(axis) < second(to))
            .map(|axis| &after[axis])
            .product();
        let divides = |part: &Dim, whole: &Dim| whole.floor_div(part) * part == *whole;
        Some(outside.floor_div(&leading))
            .filter(|major| index == 0 && divides(&leading, &outside) && divides(major, &after[to]))
    }

    /// Where an operand's axis is in the result, if the layer treats its elements apart and alike.
    fn result_axis(&self, layer: &Layer, index: usize, axis: usize) -> Option<usize> {
        use LayerKind::*;
        let (rank, same) = (self.shape(layer, index).len(), |holds: bool| holds.then_some(axis));
        let all_have_rows = || {
            (0..layer.inputs.len())
                .all(|other| self.input(layer, other) == self.input(layer, index))
        };
        match (&layer.kind, index) {
            (
                Activation { .. }
                | Cast(_)
                | Dequantize { .. }
                | ElementWise(_)
                | Identity
                | ParametricRelu
                | Select
                | Unary(_),
                _,
            )
            | (
                ConditionalInput(_)
                | ConditionalOutput(_)
                | Quantize { .. }
                | Recurrence(_)
                | Scale { .. },
                _,
            )
            | (LoopOutput { kind: crate::LoopOutput::LastValue, .. }, _) => Some(axis),
            // The axis keeps its length, so each element is its own nearest.
            (Resize(resize), 0) if resize.interpolation == crate::InterpolationMode::Nearest => {
                Some(axis)
            }
            (Convolution(_) | Deconvolution(_) | Lrn { .. } | Pooling(_) | Resize(_), 0)
            | (Attention { .. } | GridSample { .. }, _)
            | (RotaryEmbedding { .. }, 0 | 3) => same(axis == 0),
            (RotaryEmbedding { .. }, _) => same(axis == 0 && layer.inputs.len() == 3),
            (Concatenation { axis: along }, _)
            | (
                DynamicQuantize { axis: along }
                | SoftMax { axis: along }
                | TopK { axis: along, .. },
                0,
            ) => same(axis != *along),
            (Cumulative { .. }, 0) => {
                same(self.constant(layer, 1)?.to_i64()[0].rem_euclid(rank as i64) != axis as i64)
            }
            (Normalization { axes, groups, .. }, 0) => {
                same(!axes.contains(&axis) && (*groups == 1 || axis == 0))
            }
            (Reduce { axes, keep_dims, .. }, 0) => {
                let dropped = axes.iter().filter(|&&other| other < axis && !keep_dims).count();
                same(!axes.contains(&axis)).map(|axis| axis - dropped)
            }
            (Slice(slice), 0) => {
                let starts_at_0 =
                    slice.outside == SampleMode::StrictBounds || slice.start.as_ref()?[axis] == 0;
                same(starts_at_0 && slice.stride.as_ref()?[axis] == 1)
            }
            (&MatrixMultiply(left, right), _)
                if ![left, right].contains(&MatrixOperation::Vector) =>
            {
                let is_transposed = [left, right][index] == MatrixOperation::Transpose;
                let free = rank - 2 + (index ^ usize::from(is_transposed));
                same(axis < rank - 2).or((axis == free).then_some(rank - 2 + index))
            }
            (&Gather { mode: GatherMode::Default, axis: along, .. }, 0) => same(axis < along)
                .or_else(|| (axis > along).then(|| axis + self.shape(layer, 1).len() - 1)),
            (Gather { mode: GatherMode::Default, axis: along, .. }, _) => Some(along + axis),
            (Gather { mode: GatherMode::Element, axis: along, .. }, _) => {
                same(axis != *along && all_have_rows())
            }
            (Gather { batch_dims, .. }, _) => {
                same(axis < *batch_dims || (index == 1 && axis + 1 < rank))
            }
            (Iterator { axis: along, .. }, 0) => {
                same(axis != *along).map(|axis| axis - usize::from(axis > *along))
            }
            (LoopOutput { axis: along, .. } | OneHot { axis: along }, 0) => {
                Some(axis + usize::from(axis >= *along))
            }
            _ => None,
        }
    }
}
