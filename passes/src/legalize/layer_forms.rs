//! Layers that the builder fails on, each in another form that computes the same.

use trtforge_layers::{ActivationType, SampleMode, ScatterMode};

use crate::rewrite::prelude::*;

/// The builder takes a constant that is added to a 1D convolution for its bias. With a dynamic shape it
/// then fails if that is one number, expanded or not ("nbdims_bias"), or is shared ("crds.size").
pub(super) fn sum_as_image() -> Rule<'static> {
    vars!(row, term, expanded);
    let convolved = || row.is(layer!(Shuffle(_), layer!(Convolution(_) | Deconvolution(_))));
    let repeated = expanded.is(layer!(
        Slice(trtforge_layers::Slice { outside: SampleMode::StrictBounds, .. }),
        number(term)
    ));
    let term_or_number = || constant(term) | repeated.clone();
    let pattern = (convolved() + term_or_number())
        | (convolved() - term_or_number())
        | (term_or_number() - convolved());
    rule("add to a 1D convolution while it is an image", pattern, move |m, b| {
        let is_dynamic_row = m[row].rank() == 3 && m[row].ty().fixed_shape().is_none();
        if !is_dynamic_row
            || m.get(expanded).is_some_and(|expanded| expanded.shape() != m[row].shape())
        {
            return Ok(m.result.clone());
        }
        let mut images = [b.unsqueeze(&m[row], &[3])?, b.unsqueeze(&m[term], &[3])?];
        images.rotate_left(usize::from(m.layer.inputs[0] != m[row].tensor_id()));
        b.squeeze(&b.layer(m.layer.kind.clone(), &images.each_ref())?, &[3])
    })
}

/// The builder has no deconvolution in bfloat16 ("Could not infer output types").
pub(super) fn widen_bfloat16_deconvolution() -> Rule<'static> {
    rule("widen a bfloat16 deconvolution", layer!(Deconvolution(_)), |m, b| {
        if m.result.dtype() != DType::BFloat16 {
            return Ok(m.result.clone());
        }
        let mut wide = m.layer.clone();
        for weights in wide.kind.weights_mut() {
            *weights = trtforge_eval::fold_cast(weights, DType::Float32);
        }
        for input in wide.inputs.iter_mut().flatten() {
            *input = b.tensor(&b.cast(&b.value(*input), DType::Float32)?)?;
        }
        b.cast(&b.like(&wide, &[])?, DType::BFloat16)
    })
}

/// The builder fails on an Elu between two loops ("shape.cpp"), and not on a Selu whose factor is 1.
pub(super) fn elu_as_selu() -> Rule<'static> {
    vars!(x);
    rule(
        "write Elu as Selu",
        layer!(Activation { function: ActivationType::Elu, .. }, x),
        move |m, b| {
            let LayerKind::Activation { alpha, .. } = m.layer.kind else {
                unreachable!("it matched")
            };
            b.activation_with(ActivationType::Selu, &m[x], alpha.0, 1.0)
        },
    )
}

/// The builder wants no more indices than data along a scatter's axis ("Error during shape inference"). There are
/// more where padding goes to one spare position.
pub(super) fn lengthen_scattered_axis() -> Rule<'static> {
    vars!(data, indices, updates);
    let scatter = layer!(Scatter { mode: ScatterMode::Element, .. }, data, indices, updates);
    rule("lengthen a scatter's axis", scatter, move |m, b| {
        let LayerKind::Scatter { axis, .. } = m.layer.kind else { unreachable!("it matched") };
        let (mut sizes, count) = (m[data].shape().to_vec(), &m[indices].shape()[axis]);
        if count.bounds().max <= sizes[axis].bounds().max {
            return Ok(m.result.clone());
        }
        sizes[axis] = sizes[axis].max(count);
        let operands = [&b.resized(&m[data], &sizes)?, &m[indices], &m[updates]];
        b.resized(&b.layer(m.layer.kind.clone(), &operands)?, m[data].shape())
    })
}
