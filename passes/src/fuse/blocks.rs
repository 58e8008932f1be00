//! Writes `x[2:5, 0] = y` as a concatenation. Exporters make it a scatter, which costs the builder a kernel
//! for the indices, one for a copy and one for itself, and which it fuses with nothing.

use trtforge_layers::ScatterMode;
use trtforge_lower::Strided;

use crate::rewrite::prelude::*;

pub(super) fn concatenate() -> Rule<'static> {
    vars!(data, indices, updates);
    let pattern = layer!(Scatter { .. }, data, indices, updates);
    rule("write a block by concatenation", pattern, move |m, b| {
        let spans = match m.layer.kind {
            LayerKind::Scatter { mode: ScatterMode::Nd, .. } => {
                b.coordinates(&m[indices]).and_then(|coordinates| spans_of(&coordinates))
            }
            LayerKind::Scatter { axis, .. } => along_one_axis(b, &m[indices], axis),
            _ => unreachable!("it matched"),
        };
        let Some(mut spans) = spans else { return Ok(m.result.clone()) };
        spans.extend_from_slice(&Span::whole(&m[data])[spans.len()..]);
        // TensorRT's builder checks each slice at the smallest shapes.
        let is_certain = |length: &Dim| *length == 0 || length.is_at_least(1);
        let is_inside = |(span, length): (&Span, &Dim)| {
            is_certain(&span.start) && is_certain(&(length - &span.start - &span.size))
        };
        require!(
            spans.iter().zip(m[data].shape()).all(is_inside),
            "the block touches an edge at some shapes only"
        );
        let sizes = Vec::from_iter(spans.iter().map(|span| span.size.clone()));
        with_block(b, &m[data], &b.reshape(&m[updates], &sizes)?, &spans, 0)
    })
    .outside_regions()
}

/// The block that coordinates cover, if each counts up along an axis of its own, in order, or stays put.
fn spans_of(coordinates: &[Strided]) -> Option<Vec<Span>> {
    let lengths = &coordinates.first()?.axes;
    let mut long_axes = (0..lengths.len()).filter(|&axis| lengths[axis].0 != 1);
    let span = |Strided { offset, axes }: &Strided| {
        let moves = |&axis: &usize| axes[axis].0 != 1 && axes[axis].1 != 0;
        match Vec::from_iter((0..axes.len()).filter(moves))[..] {
            [] => Some(Span::new(offset, 1)),
            [axis] if axes[axis].1 == 1 && long_axes.next() == Some(axis) => {
                Some(Span::new(offset, &axes[axis].0))
            }
            _ => None,
        }
    };
    let spans = coordinates.iter().map(span).collect::<Option<_>>()?;
    long_axes.next().is_none().then_some(spans)
}

/// The same for indices along one axis, where an element's other coordinates are its own.
fn along_one_axis(b: &Builder, indices: &Value, axis: usize) -> Option<Vec<Span>> {
    let Strided { offset, axes } = b.strided_by_axis(indices)?;
    let span = |(at, (length, stride)): (usize, (Dim, Dim))| {
        (length == 1 || stride == i64::from(at == axis))
            .then(|| Span::new(if at == axis { offset.clone() } else { 0.into() }, length))
    };
    axes.into_iter().enumerate().map(span).collect()
}

fn with_block(b: &Builder, x: &Value, block: &Value, spans: &[Span], axis: usize) -> Result<Value> {
    let Some(Span { start, size, .. }) = spans.get(axis) else { return Ok(block.clone()) };
    let end = start + size;
    let middle = b.concat(&parts(b, x, axis, start, &end)?, axis)?;
    let all = [
        parts(b, x, axis, &0.into(), start)?,
        vec![with_block(b, &middle, block, spans, axis + 1)?],
        parts(b, x, axis, &end, &x.shape()[axis])?,
    ];
    b.concat(&all.concat(), axis)
}

/// A range of an axis, from the parts of `x` if it is a concatenation. Blocks that are written one after
/// another thus end up in one layer.
fn parts(b: &Builder, x: &Value, axis: usize, start: &Dim, end: &Dim) -> Result<Vec<Value>> {
    let is_fixed = [start, end, &x.shape()[axis]].iter().all(|dim| dim.fixed().is_some());
    let sources = match b.producer(x) {
        Some((kind, inputs)) if is_fixed && kind == (LayerKind::Concatenation { axis }) => inputs,
        _ if start == end => Vec::new(),
        _ => return Ok(vec![b.slice(x, axis, Span::new(start, end - start))?]),
    };
    let (mut taken, mut first) = (Vec::new(), Dim::from(0));
    for source in &sources {
        let length = &source.shape()[axis];
        let [from, to] = [start, end].map(|at| (at - &first).clamp(0, length));
        taken.extend(parts(b, source, axis, &from, &to)?);
        first = first + length;
    }
    Ok(taken)
}
