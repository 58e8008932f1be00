//! Tensors that repeat or count along their axes, as broadcasts and ranges make them.

use trtforge_layers::{
    ElementWiseOperation, GatherMode, LayerKind, ReduceOperation, SampleMode, Shuffle,
};
use trtforge_tensor::{Dim, Tensor};

use crate::{Builder, Result, Span, Value};

/// How many layers to search back. Exporters compute indices in a dozen.
const MAX_DEPTH: usize = 32;

/// Integers that are `offset` plus each coordinate times its axis' stride.
#[derive(Clone)]
pub struct Strided {
    pub offset: Dim,
    /// The length and the stride of each axis.
    pub axes: Vec<(Dim, Dim)>,
}

impl Strided {
    fn of_constant(tensor: &Tensor) -> Option<Self> {
        let (numbers, shape) = (tensor.to_i64(), tensor.shape());
        let distance = |axis: usize| shape[axis + 1..].iter().product::<usize>();
        let first = *numbers.first()?;
        let stride = |axis: usize| {
            numbers[distance(axis) * usize::from(shape[axis] > 1)].wrapping_sub(first)
        };
        let term = |at: usize, axis: usize| {
            ((at / distance(axis) % shape[axis]) as i64).wrapping_mul(stride(axis))
        };
        let fits = |(at, &number): (usize, &i64)| {
            i32::try_from(number).is_ok()
                && (0..shape.len()).map(|axis| term(at, axis)).fold(first, i64::wrapping_add)
                    == number
        };
        let axes = (0..shape.len()).map(|axis| (shape[axis].into(), stride(axis).into()));
        numbers
            .iter()
            .enumerate()
            .all(fits)
            .then(|| Self { offset: first.into(), axes: axes.collect() })
    }

    fn number(&self) -> Option<&Dim> {
        self.axes
            .iter()
            .all(|(length, stride)| *length == 1 || *stride == 0)
            .then_some(&self.offset)
    }

    fn times(&self, factor: &Dim) -> Self {
        let axes = self.axes.iter().map(|(length, stride)| (length.clone(), stride * factor));
        Self { offset: &self.offset * factor, axes: axes.collect() }
    }

    fn broadcast(mut self, shape: &[Dim]) -> Option<Self> {
        for (axis, wanted) in
            self.axes.iter_mut().zip(shape).filter(|(axis, wanted)| axis.0 != **wanted)
        {
            *axis = (axis.0 == 1).then(|| (wanted.clone(), 0.into()))?;
        }
        Some(self)
    }

    fn is_never_negative(&self) -> bool {
        self.offset.is_at_least(0) && self.axes.iter().all(|(_, stride)| stride.is_at_least(0))
    }

    /// Whether no number comes twice: each stride steps over all that the shorter ones reach.
    pub fn is_distinct(&self) -> bool {
        let (mut axes, mut reach) = (self.axes.clone(), Dim::from(0));
        while let Some(next) = axes
            .iter()
            .position(|(_, stride)| axes.iter().all(|(_, other)| stride.is_at_most(other)))
        {
            let (length, stride) = axes.swap_remove(next);
            if !stride.is_at_least(&reach + 1) {
                return false;
            }
            reach = reach + (length - 1) * stride;
        }
        axes.is_empty()
    }
}

/// The input's axis behind each of the output's, if a shuffle only moves axes and adds or drops those of 1.
fn source_axes(shuffle: &Shuffle, input: &[Dim], output: &[Dim]) -> Option<Vec<Option<usize>>> {
    let order = |given: &Option<Vec<usize>>, rank: usize| {
        given.clone().unwrap_or_else(|| (0..rank).collect())
    };
    let mut kept = order(&shuffle.first, input.len()).into_iter().filter(|&axis| input[axis] != 1);
    let (second, mut sources) = (order(&shuffle.second, output.len()), vec![None; output.len()]);
    let mut places = Vec::from_iter((0..output.len()).filter(|&axis| output[axis] != 1));
    places.sort_by_key(|&axis| second[axis]);
    for axis in places {
        sources[axis] = Some(kept.next().filter(|&source| input[source] == output[axis])?);
    }
    kept.next().is_none().then_some(sources)
}

impl Builder {
    /// The input of a layer that keeps each index of 0 or more, and their order.
    fn same_indices(&self, x: &Value) -> Option<Value> {
        let (kind, mut inputs) = self.producer(x)?;
        let at = match kind {
            LayerKind::Shuffle(Shuffle { first: None, second: None, .. }) => 0,
            LayerKind::Cast(_) if inputs[0].dtype.is_integer() => 0,
            LayerKind::Reduce { operation: ReduceOperation::Sum, axes, .. }
                if axes.iter().all(|&axis| inputs[0].shape[axis] == 1) =>
            {
                0
            }
            // As `from_start` writes it.
            LayerKind::Select => match self.producer(&inputs[0])? {
                (LayerKind::ElementWise(ElementWiseOperation::Less), pair)
                    if pair[0] == inputs[2]
                        && pair[1].is_all(0.0)
                        && inputs[2].shape == x.shape =>
                {
                    2
                }
                _ => return None,
            },
            _ => return None,
        };
        Some(inputs.swap_remove(at))
    }

    /// The elements of `indices` in their order, if they follow from shapes and none is negative. No axis has a length of 1.
    pub fn strided_indices(&self, indices: &Value) -> Option<Strided> {
        let forms = std::iter::successors(Some(indices.clone()), |x| self.same_indices(x));
        let mut found = forms.take(MAX_DEPTH).find_map(|x| self.strided(&x, MAX_DEPTH))?;
        found.axes.retain(|(length, _)| *length != 1);
        Some(found).filter(Strided::is_never_negative)
    }

    /// The same with each axis of `indices`.
    pub fn strided_by_axis(&self, indices: &Value) -> Option<Strided> {
        self.strided(indices, MAX_DEPTH).filter(Strided::is_never_negative)
    }

    /// The same for each coordinate of points, which lie along the last axis of `indices`.
    pub fn coordinates(&self, indices: &Value) -> Option<Vec<Strided>> {
        let last = indices.rank().checked_sub(1)?;
        let same = |x: &Value| self.same_indices(x).filter(|same| same.shape == x.shape);
        let points = std::iter::successors(Some(indices.clone()), same).take(MAX_DEPTH).last()?;
        let columns = match self.producer(&points) {
            Some((LayerKind::Concatenation { axis }, columns)) if axis == last => columns,
            _ => (0..points.shape[last].fixed()?)
                .map(|column| self.slice(&points, last, Span::new(column, 1)).ok())
                .collect::<Option<_>>()?,
        };
        columns.iter().map(|x| self.strided_by_axis(x).filter(|_| x.shape[last] == 1)).collect()
    }

    fn strided(&self, x: &Value, depth: usize) -> Option<Strided> {
        use {ElementWiseOperation::*, LayerKind::*};
        let depth =
            depth.checked_sub(1).filter(|_| x.dtype.is_integer() && x.dtype.bits() >= 32)?;
        if let Some(tensor) = x.constant() {
            return Strided::of_constant(tensor);
        }
        let known =
            x.known_elements().or_else(|| self.emitter.borrow().known_elements(x.tensor_id()?));
        if let Some([offset]) = known.as_deref() {
            return Some(Strided {
                offset: offset.clone(),
                axes: vec![(1.into(), 0.into()); x.rank()],
            });
        }
        let (kind, inputs) = self.producer(x)?;
        let input = |index: usize| self.strided(inputs.get(index)?, depth);
        match kind {
            Fill(_) if x.rank() == 1 => {
                let axes = vec![(x.shape[0].clone(), input(2)?.number()?.clone())];
                Some(Strided { offset: input(1)?.offset, axes })
            }
            Shuffle(shuffle) => {
                let sources = source_axes(&shuffle, &inputs[0].shape, &x.shape)?;
                let Strided { offset, axes } = input(0)?;
                let axis = |source: Option<usize>| {
                    source.map_or((1.into(), 0.into()), |at| axes[at].clone())
                };
                Some(Strided { offset, axes: sources.into_iter().map(axis).collect() })
            }
            ElementWise(operation @ (Sum | Sub | Prod)) => {
                let (a, b) = (input(0)?.broadcast(&x.shape)?, input(1)?.broadcast(&x.shape)?);
                if operation == Prod {
                    return b
                        .number()
                        .map(|factor| a.times(factor))
                        .or_else(|| Some(b.times(a.number()?)));
                }
                let b = b.times(&if operation == Sub { -1 } else { 1 }.into());
                let axes =
                    a.axes.into_iter().zip(b.axes).map(|((length, a), (_, b))| (length, a + b));
                Some(Strided { offset: a.offset + b.offset, axes: axes.collect() })
            }
            Gather { mode: GatherMode::Default, .. } if inputs[0].rank() == 1 => {
                let (table, places) = (input(0)?, input(1).filter(Strided::is_never_negative)?);
                let scaled = places.times(&table.axes[0].1);
                Some(Strided { offset: scaled.offset + table.offset, ..scaled })
            }
            _ if self.is_broadcast(x) => input(0)?.broadcast(&x.shape),
            _ => {
                let same = self.same_indices(x).filter(|same| same.shape == x.shape)?;
                self.strided(&same, depth).filter(Strided::is_never_negative)
            }
        }
    }

    /// Whether `x` is another tensor, repeated along axes of 1.
    pub fn is_broadcast(&self, x: &Value) -> bool {
        let Some((LayerKind::Slice(slice), inputs)) = self.producer(x) else { return false };
        let repeats = |(axis, &stride): (usize, &i64)| {
            inputs[0].shape[axis] == 1 || (stride == 1 && inputs[0].shape[axis] == x.shape[axis])
        };
        slice.outside == SampleMode::StrictBounds
            && slice.start == Some(vec![0; x.rank()])
            && slice.stride.is_some_and(|strides| strides.iter().enumerate().all(repeats))
    }

    /// A tensor of the same rank that broadcasts to `x`, with 1 on the axes along which that is known to repeat.
    pub fn before_broadcast(&self, x: &Value) -> Result<Value> {
        self.before_broadcast_within(x, MAX_DEPTH)
    }

    fn before_broadcast_within(&self, x: &Value, depth: usize) -> Result<Value> {
        let Some((kind, inputs)) = self.producer(x).filter(|_| depth > 0) else {
            return Ok(x.clone());
        };
        let source = || self.before_broadcast_within(&inputs[0], depth - 1);
        match kind {
            LayerKind::Shuffle(shuffle) => {
                let Some(sources) = source_axes(&shuffle, &inputs[0].shape, &x.shape) else {
                    return Ok(x.clone());
                };
                let (source, kept) = (source()?, Vec::from_iter(sources.iter().flatten().copied()));
                let others = (0..source.rank()).filter(|axis| !kept.contains(axis));
                let order = Vec::from_iter(kept.iter().copied().chain(others));
                let shape = sources
                    .iter()
                    .map(|axis| axis.map_or(1.into(), |axis| source.shape[axis].clone()));
                self.reshape(&self.transpose(&source, &order)?, &Vec::from_iter(shape))
            }
            LayerKind::Gather { mode: GatherMode::Default, axis, batch_dims: 0 }
                if inputs[1].rank() == 0 =>
            {
                let source = source()?;
                if source.shape[axis] == 1 {
                    self.squeeze(&source, &[axis])
                } else {
                    self.gather(&source, &inputs[1], axis)
                }
            }
            _ if self.is_broadcast(x) => source(),
            _ => Ok(x.clone()),
        }
    }
}
