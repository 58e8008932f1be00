//! Gives means and sums the forms that the builder fuses with their neighbours.

use trtforge_layers::Shuffle;

use super::is_16_bit;
use crate::rewrite::prelude::*;

/// Up to this many elements, the builder reduces a row within one kernel.
const SHORT_ROW: i64 = 8192;

/// The builder's instance normalization reads and writes a float32 copy with the channels first, so it takes
/// three kernels, or five for large groups. Exporters write group normalization with it too.
pub(super) fn normalize_images() -> Rule<'static> {
    vars!(x, scale, bias);
    let pattern = layer!(Normalization { .. }, x, constant(scale), constant(bias));
    rule("normalize an image where it lies", pattern, move |m, b| {
        let LayerKind::Normalization { axes, epsilon, groups } = &m.layer.kind else {
            unreachable!("it matched")
        };
        let Some(image) = image_behind(b, &m[x])?.filter(|_| {
            m[x].rank() == 3 && *axes == [2] && m[scale].shape()[2] == 1 && m[x].volume() != 0
        }) else {
            return Ok(m.result.clone());
        };
        let count = if *groups > 1 { Dim::from(*groups) } else { m[x].shape()[1].clone() };
        let (shape, rank, members) =
            (image.shape(), image.rank(), image.shape()[1].floor_div(&count));
        let is_split = members.fixed().is_some() && &members * &count == shape[1];
        // The channels of a sequence already take one kernel.
        let is_sequence = members == 1 && shape[2..].iter().filter(|&dim| *dim != 1).count() < 2;
        if shape[0] != m[x].shape()[0] || !is_split || is_sequence {
            return Ok(m.result.clone());
        }
        let by_channel = |parameter: Var| {
            let repeats = shape[1].floor_div(m[parameter].volume());
            b.along(&b.repeat_each(&b.flatten(&m[parameter])?, 0, &repeats)?, 1, rank)
        };
        let (pixels, area) = (Vec::from_iter(2..rank), shape[2..].iter().product::<Dim>());
        let [scale, bias] = [by_channel(scale)?, by_channel(bias)?];
        let standard = if members == 1 || (&members * &area).is_at_most(SHORT_ROW) {
            let rows = b.reshape(&image, &[shape[0].clone(), count, members * area])?;
            let (_, centred, variance) = moments(b, &rows, &[2])?;
            b.reshape(&b.div(centred, b.sqrt(&b.add(variance, epsilon.0)?)?)?, shape)?
        } else if let (Some(_), Some(groups @ 2..), 4) = (area.fixed(), count.fixed(), rank) {
            // The builder has a kernel for group normalization, at fixed sizes only.
            let (axes, groups) = (pixels, groups as usize);
            let kind = LayerKind::Normalization { axes, epsilon: *epsilon, groups };
            return b.reshape(&b.emit(kind, &[&image, &scale, &bias])?, m.result.shape());
        } else {
            // A group's variance is the mean of its channels', plus that of their means.
            let (means, centred, variances) = moments(b, &image, &pixels)?;
            let grouped =
                |x: &Value| b.reshape(x, &[shape[0].clone(), count.clone(), members.clone()]);
            let (_, offsets, spread) = moments(b, &grouped(&means)?, &[2])?;
            let variance = b.add(b.mean(&grouped(&variances)?, &[2])?, spread)?;
            let factors = b.div(1.0, b.sqrt(&b.add(variance, epsilon.0)?)?)?;
            let each = |x: &Value| b.reshape(&b.expand(x, offsets.shape())?, means.shape());
            b.mul(b.add(centred, each(&offsets)?)?, each(&factors)?)?
        };
        b.reshape(&b.add(b.mul(standard, scale)?, bias)?, m.result.shape())
    })
    .outside_regions()
}

/// The mean, the differences from it, and the variance.
fn moments(b: &Builder, x: &Value, axes: &[usize]) -> Result<(Value, Value, Value)> {
    let mean = b.mean(x, axes)?;
    let centred = b.sub(x, &mean)?;
    let variance = b.mean(&b.mul(&centred, &centred)?, axes)?;
    Ok((mean, centred, variance))
}

/// The 16-bit tensor that `x` is reshaped and cast from, in float32.
fn image_behind(b: &Builder, x: &Value) -> Result<Option<Value>> {
    let before = |x: &Value| match b.producer(x)? {
        (LayerKind::Shuffle(Shuffle { first: None, second: None, .. }), mut inputs) => {
            Some(inputs.remove(0))
        }
        (LayerKind::Cast(DType::Float32), mut inputs) => inputs.pop(),
        _ => None,
    };
    let image = std::iter::successors(Some(x.clone()), before).last();
    let image = image.filter(|image| image.rank() > 2 && x.dtype() == DType::Float32);
    let image = image.filter(|image| image.dtype().is_float());
    image.map(|image| b.cast(&image, DType::Float32)).transpose()
}

/// The builder fuses a cast only with a reduction along one last axis, or along the pixels of an image that
/// has its channels last.
pub(super) fn along_last_axis() -> Rule<'static> {
    vars!(x, reduced);
    let reduction = || reduced.is(layer!(Reduce { .. }, x));
    let reshaped =
        layer!(Shuffle(trtforge_layers::Shuffle { first: None, second: None, .. }), reduction());
    rule("reduce along the last axis", layer!(Cast(_), reduction() | reshaped), move |m, b| {
        let LayerKind::Reduce { operation, axes, .. } = m.layer_of(reduced).kind else {
            unreachable!("it matched")
        };
        let kept = Vec::from_iter((0..m[x].rank()).filter(|axis| !axes.contains(axis)));
        if !is_16_bit(m.result.dtype()) || axes == [kept.len()] || !m.is_private(reduced) {
            return Ok(m.result.clone());
        }
        if axes == [2, 3] && kept == [0, 1] {
            let image = b.transpose(&m[x], &[0, 2, 3, 1])?;
            let result = b.beside(&m[reduced], || b.reduce(operation, &image, &[1, 2], true))?;
            let result = b.transpose(&b.cast(&result, m.result.dtype())?, &[0, 3, 1, 2])?;
            return b.reshape(&result, m.result.shape());
        }
        let rows = b.transpose(&m[x], &[&kept[..], &axes].concat())?;
        let rows = b.merge_axes(&rows, kept.len()..m[x].rank())?;
        let result = b.beside(&m[reduced], || b.reduce(operation, &rows, &[kept.len()], false))?;
        b.reshape(&b.cast(&result, m.result.dtype())?, m.result.shape())
    })
    .outside_regions()
}

/// A 16-bit image has its channels last in memory. For any other form of its channels' norms, as in
/// ConvNeXt V2, the builder writes a float32 copy with the channels first.
pub(super) fn squares_of_pixels() -> Rule<'static> {
    vars!(x, wide, squares);
    let squared = squares.is(wide.is(layer!(Cast(DType::Float32), x)) * wide);
    rule("sum squares with the channels last", layer!(Reduce { .. }, squared), move |m, b| match &m
        .layer
        .kind
    {
        LayerKind::Reduce { operation, axes, .. }
            if *axes == [2, 3] && m[x].rank() == 4 && is_16_bit(m[x].dtype()) =>
        {
            let pixels = b.merge_axes(&b.transpose(&m[squares], &[0, 2, 3, 1])?, 1..3)?;
            b.reshape(&b.reduce(*operation, &pixels, &[1], true)?, m.result.shape())
        }
        _ => Ok(m.result.clone()),
    })
    .outside_regions()
}

/// The builder pads a computed vector to a matrix, in a kernel of its own. A sum of products reads it where
/// it lies, and fuses with its neighbours.
pub(super) fn matrix_by_vector() -> Rule<'static> {
    vars!(left, right);
    rule(
        "multiply by a vector without a matmul",
        layer!(MatrixMultiply(..), left, right),
        move |m, b| {
            let (LayerKind::MatrixMultiply(first, second), [batch @ .., rows, columns]) =
                (m.layer.kind.clone(), m.result.shape())
            else {
                return Ok(m.result.clone());
            };
            // Each element of the matrix is used once, so the products take no more room than it does.
            let is_by_vector = *columns == 1 && *rows != 1 && m[left].shape().starts_with(batch);
            let is_computed = |x: Var| m[x].constant().is_none() && m[x].dtype().is_float();
            if batch.is_empty() || !(is_by_vector && is_computed(left) && is_computed(right)) {
                return Ok(m.result.clone());
            }
            let last = m.result.rank() - 1;
            let inner_last = |x: &Value, is_there: bool| {
                let x = b.cast(x, DType::Float32)?;
                if is_there { Ok(x) } else { b.move_axis(&x, last - 1, last) }
            };
            let left = inner_last(&m[left], first == MatrixOperation::None)?;
            let right = inner_last(&m[right], second == MatrixOperation::Transpose)?;
            let sums = b.sum(&b.mul(left, right)?, &[last])?;
            b.reshape(&b.cast(&sums, m.result.dtype())?, m.result.shape())
        },
    )
    .outside_regions()
}
