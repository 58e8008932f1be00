//! Matrix products.

use crate::prelude::*;

fn gemm(op: &Op, b: &Builder) -> Result<Value> {
    let [x, weights] = op.inputs()?;
    require!(weights.rank() == 2, "input B is {weights}, not a matrix");
    let product = b.matmul_transposed(
        &x,
        op.attribute_or("transA", false)?,
        &weights,
        op.attribute_or("transB", false)?,
    )?;
    let (alpha, beta) = (op.attribute_or("alpha", 1f32)?, op.attribute_or("beta", 1f32)?);
    if x.dtype().is_integer() && (alpha.fract() != 0.0 || beta.fract() != 0.0) {
        decline!(
            "attributes `alpha` and `beta` are not whole numbers, and the operands are integers"
        );
    }
    match op.optional_input(2).filter(|_| beta != 0.0) {
        Some(bias) => b.add(b.mul(product, alpha)?, b.mul(bias, beta)?),
        None => b.mul(product, alpha),
    }
}

pub fn table() -> Vec<Converter> {
    vec![row("Gemm", 7.., gemm), row("MatMul", 1.., |op, b| b.matmul(&op.input(0)?, &op.input(1)?))]
}
