//! Computes once what a model computes for each item of a batch alike, as DETR does with its queries and
//! position embeddings. The broadcast moves behind each such layer, and constants then fold.

use trtforge_layers::{Resize, ResizeTarget, SampleMode, Shuffle};

use crate::rewrite::prelude::*;

pub(super) fn delay() -> Rule<'static> {
    let pattern = layer_where(|kind| operand_count(kind) > 0, []);
    rule("broadcast a result, not its operands", pattern, |m, b| {
        let count = operand_count(&m.layer.kind).min(m.layer.inputs.len());
        let operands = Vec::from_iter((0..count).map(|index| m.graph.input(&m.layer, index)));
        let is_repeated = |x: &Value| b.is_broadcast(x) && x.volume() != 0;
        // No layer repeats the narrow integers that an output may have.
        let is_narrow = matches!(m.result.dtype(), DType::Int8 | DType::UInt8);
        if is_narrow || !operands.iter().any(is_repeated) {
            return Ok(m.result.clone());
        }
        let once = match &m.layer.kind {
            LayerKind::Shuffle(shuffle) => shuffled(b, shuffle, &operands[0], m.result.shape()),
            _ => along_other_axes(m, b, &operands),
        };
        match once?.filter(|once| once.shape() != m.result.shape()) {
            Some(once) => b.expand(&once, m.result.shape()),
            None => Ok(m.result.clone()),
        }
    })
    .outside_regions()
}

/// How many of a layer's first inputs are data. 0 for the layers that keep their broadcast.
fn operand_count(kind: &LayerKind) -> usize {
    use LayerKind::*;
    match kind {
        Concatenation { .. } | ElementWise(_) | MatrixMultiply(..) | Select => usize::MAX,
        Normalization { groups: 1, .. } => usize::MAX,
        Activation { .. } | Cast(_) | Cumulative { .. } | SoftMax { .. } | Unary(_) => 1,
        Reduce { keep_dims: true, .. } | Resize(_) | Shuffle(_) | Slice(_) => 1,
        _ => 0,
    }
}

/// The layer's result with 1 on each axis that the layer leaves alone and along which all operands repeat.
fn along_other_axes(m: &Match, b: &Builder, operands: &[Value]) -> Result<Option<Value>> {
    let (kind, shape, rank) = (&m.layer.kind, m.result.shape(), m.result.rank());
    let sources = operands.iter().map(|x| b.before_broadcast(x)).collect::<Result<Vec<_>>>()?;
    if sources.iter().any(|x| x.rank() != rank) {
        return Ok(None);
    }
    let is_left_alone = |axis: usize| match kind {
        LayerKind::Concatenation { axis: own } | LayerKind::SoftMax { axis: own } => axis != *own,
        LayerKind::Normalization { axes, .. } | LayerKind::Reduce { axes, .. } => {
            !axes.contains(&axis)
        }
        LayerKind::Cumulative { .. } => m.graph.input(&m.layer, 1).as_number() != Some(axis as f64),
        LayerKind::MatrixMultiply(..) => axis + 2 < rank,
        LayerKind::Resize(_) => shape[axis] == operands[0].shape()[axis],
        _ => true,
    };
    let is_once = |axis: usize| is_left_alone(axis) && sources.iter().all(|x| x.shape()[axis] == 1);
    if !(0..rank).any(|axis| is_once(axis) && shape[axis] != 1) {
        return Ok(None);
    }
    let once = |shape: &[Dim]| {
        Vec::from_iter(
            (0..rank).map(|axis| if is_once(axis) { 1.into() } else { shape[axis].clone() }),
        )
    };
    let smaller = |(source, x): (&Value, &Value)| match kind {
        LayerKind::ElementWise(_) | LayerKind::Select => Ok(source.clone()),
        _ => b.expand(source, &once(x.shape())),
    };
    let mut inputs = sources.iter().zip(operands).map(smaller).collect::<Result<Vec<_>>>()?;
    let kind = match kind {
        LayerKind::Slice(slice) => {
            let (Some(starts), Some(strides), SampleMode::StrictBounds) =
                (&slice.start, &slice.stride, slice.outside)
            else {
                return Ok(None);
            };
            let span = |(axis, size)| match is_once(axis) {
                true => Span::new(0, size),
                false => Span::new(starts[axis], size).by(strides[axis]),
            };
            let spans = Vec::from_iter(once(shape).into_iter().enumerate().map(span));
            return b.sample(&inputs[0], &spans, slice.outside, None).map(Some);
        }
        LayerKind::Resize(resize) if !matches!(resize.target, ResizeTarget::Scales(_)) => {
            let Some(sizes) = Dim::all_fixed(&once(shape)) else { return Ok(None) };
            LayerKind::Resize(Resize { target: ResizeTarget::Shape(sizes), ..resize.clone() })
        }
        _ => {
            inputs.extend(m.layer.operands().skip(inputs.len()).map(|id| b.value(id)));
            kind.clone()
        }
    };
    b.emit(kind, &Vec::from_iter(&inputs)).map(Some)
}

/// The same for a shuffle. A repeated axis must come out of the reshape as it went in.
fn shuffled(b: &Builder, shuffle: &Shuffle, x: &Value, shape: &[Dim]) -> Result<Option<Value>> {
    let order = |given: &Option<Vec<usize>>, rank| given.clone().unwrap_or((0..rank).collect());
    let (first, second) = (order(&shuffle.first, x.rank()), order(&shuffle.second, shape.len()));
    let source = b.transpose(&b.before_broadcast(x)?, &first)?;
    let from = Vec::from_iter(first.iter().map(|&axis| x.shape()[axis].clone()));
    let mut to = shape.to_vec();
    second.iter().zip(shape).for_each(|(&axis, dim)| to[axis] = dim.clone());
    let (mut smaller_from, mut smaller_to) = (from.clone(), to.clone());
    let volume = |dims: &[Dim]| dims.iter().product::<Dim>();
    for axis in (0..from.len()).filter(|&axis| source.shape()[axis] != from[axis]) {
        let is_it = |&at: &usize| {
            smaller_to[at] == from[axis] && volume(&to[..at]) == volume(&from[..axis])
        };
        if let Some(at) = (0..to.len()).find(is_it) {
            (smaller_from[axis], smaller_to[at]) = (1.into(), 1.into());
        }
    }
    if smaller_to == to {
        return Ok(None);
    }
    b.transpose(&b.reshape(&b.expand(&source, &smaller_from)?, &smaller_to)?, &second).map(Some)
}
