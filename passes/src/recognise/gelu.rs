//! `x · (1 + erf(x / √2)) / 2`, and its approximation by tanh.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use trtforge_layers::ActivationType::{GeluErf, GeluTanh, Tanh};
use trtforge_layers::UnaryOperation::Erf;

use crate::rewrite::prelude::*;

const CUBIC_FACTOR: f64 = 0.044715;

fn gated(x: Var, curve: Pattern) -> Pattern {
    let gate = || curve.clone() + 1.0;
    ((x * gate() * 0.5) | (x * 0.5 * gate()) | (x * (gate() * 0.5))).through_casts()
}

/// Whether a factor is the wanted one but for the last digits of the result's type.
fn is_about(m: &Match, factor: Var, wanted: f64) -> bool {
    let precision = match m.result.dtype() {
        DType::Float16 => 2f64.powi(-10),
        DType::BFloat16 => 2f64.powi(-7),
        _ => 1e-6,
    };
    (m.factor(factor) / wanted - 1.0).abs() < precision
}

pub(super) fn by_erf() -> Rule<'static> {
    vars!(x, factor);
    rule("recognise GELU", gated(x, unary(Erf, scaled(x, factor))), move |m, b| {
        require!(is_about(m, factor, FRAC_1_SQRT_2), "the argument of erf is not x / √2");
        b.activation(GeluErf, &b.cast(&m[x], m.result.dtype())?)
    })
}

pub(super) fn by_tanh() -> Rule<'static> {
    vars!(x, outer, cubic);
    let curve =
        layer!(Activation { function: Tanh, .. }, scaled(x + scaled(power(x, 3), cubic), outer));
    rule("recognise GELU by tanh", gated(x, curve), move |m, b| {
        require!(
            is_about(m, outer, FRAC_2_PI.sqrt()) && is_about(m, cubic, CUBIC_FACTOR),
            "the argument of tanh has other factors than GELU's"
        );
        b.activation(GeluTanh, &b.cast(&m[x], m.result.dtype())?)
    })
}
