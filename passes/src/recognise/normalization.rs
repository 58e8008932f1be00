//! `(x - mean) / sqrt(variance + epsilon) · scale + bias`, over the last axis.

use trtforge_layers::ReduceOperation::Avg;
use trtforge_layers::UnaryOperation::{Recip, Sqrt};

use crate::rewrite::prelude::*;

pub(super) fn layer_normalization() -> Rule<'static> {
    vars!(x, mean, centred, variance, epsilon);
    let average = |x: Pattern| layer!(Reduce { operation: Avg, keep_dims: true, .. }, x);
    let difference = || centred.is(x - mean.is(average(x.into())));
    let deviation = || unary(Sqrt, variance.is(average(power(centred, 2))) + number(epsilon));
    let pattern = (difference() / deviation()) | (difference() * unary(Recip, deviation()));
    rule("recognise layer normalization", pattern.through_casts(), move |m, b| {
        let last = m[x].rank() - 1;
        let is_along_last =
            |mean| matches!(m.layer_of(mean).kind, LayerKind::Reduce { axes, .. } if axes == [last]);
        require!(is_along_last(mean) && is_along_last(variance), "its means are not along the last axis");
        let width = &m[x].shape()[last..];
        require!(
            m[x].dtype().is_float() && last > 0 && width[0].fixed() > Some(1),
            "it needs rows of floats, of a fixed width above 1"
        );
        require!(m.factor(epsilon) > 0.0, "its epsilon is not positive");
        let filled = |number| b.full(width, DType::Float32, number);
        let wide = b.cast(&m[x], DType::Float32)?;
        let normalized = b.normalize(&wide, &filled(1)?, &filled(0)?, &[last], m.factor(epsilon) as f32)?;
        b.cast(&normalized, m.result.dtype())
    })
    .saving_kernels()
}

pub(super) fn absorb_scale() -> Rule<'static> {
    absorb("make a factor a normalization's scale", |normalized, scale| normalized * scale, 1)
}

pub(super) fn absorb_bias() -> Rule<'static> {
    absorb("make a term a normalization's bias", |normalized, bias| normalized + bias, 2)
}

/// Makes a constant the scale (input 1) or the bias (input 2) of a normalization that has none.
fn absorb(
    name: &'static str,
    apply: fn(Pattern, Pattern) -> Pattern,
    input: usize,
) -> Rule<'static> {
    vars!(normalized, scale, bias, parameter);
    let normalization = normalized.is(layer!(Normalization { .. }, Pattern::Any, scale, bias));
    rule(name, apply(normalization, constant(parameter)).through_casts(), move |m, b| {
        require!(m[bias].is_all(0.0) && (input == 2 || m[scale].is_all(1.0)), "it has one already");
        require!(
            m[parameter].shape() == m[scale].shape(),
            "the constant has another shape than its scale"
        );
        let parameter = b.cast(&m[parameter], m[scale].dtype())?;
        b.cast(&b.like(&m.layer_of(normalized), &[(input, &parameter)])?, m.result.dtype())
    })
}
