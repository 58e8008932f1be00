//! The error function on vectors. That of `rten-vecmath` is off by up to 7e-7, which is all of a
//! small result.

use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdUnaryOp};
use rten_vecmath::Exp;

/// Minimax fits, from the highest power: of `erf(x)/x - 1` in `x²` up to 1, and then of `ln(erfc(x))`
/// in `x - 1`.
const NEAR: [f32; 7] =
    [7.8538105e-5, -0.000801018, 0.0051883264, -0.026853811, 0.112835854, -0.37612626, 0.12837917];
const FAR: [f32; 7] =
    [0.00013330448, -0.0016044696, 0.009572001, -0.04130883, -0.8431656, -2.638963, -1.8496056];
/// From here on, the result rounds to 1.
const SATURATION: f32 = 4.0;

#[derive(Default)]
pub struct Erf;

#[inline(always)]
fn polynomial<I: Isa>(isa: I, coefficients: [f32; 7], x: I::F32) -> I::F32 {
    let mut sum = isa.f32().splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = isa.f32().mul_add(sum, x, isa.f32().splat(coefficient));
    }
    sum
}

impl SimdUnaryOp<f32> for Erf {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let ops = isa.f32();
        let near = ops.mul_add(polynomial(isa, NEAR, ops.mul(x, x)), x, x);
        let past_one = ops.sub(ops.min(ops.abs(x), ops.splat(SATURATION)), ops.one());
        let far = ops.sub(ops.one(), Exp::apply(isa, polynomial(isa, FAR, past_one)));
        let signed = ops.or(far, ops.and(x, ops.splat(-0.0)));
        // A NaN fails the comparison, and `near` keeps it.
        ops.select(signed, near, ops.gt(ops.abs(x), ops.one()))
    }
}
