//! Matmuls.

use trtforge_layers::TripLimit;

use crate::prelude::*;

pub(crate) fn gemm(op: &Op, b: &Builder) -> Result<Value> {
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

/// Loops over the groups. Each iteration multiplies all rows by one group's matrix, and keeps the
/// rows that selected that group. Gathering a matrix per row instead would need memory for
/// `rows * selections` matrices.
fn grouped_matmul(op: &Op, b: &Builder) -> Result<Value> {
    let ([x, weights, groups], transposed) = (op.inputs()?, op.attribute_or("transB", false)?);
    let ([rows, selections], [count, _, _]) = (groups.dims()?, weights.dims()?);
    let shape = [rows, selections, weights.shape()[if transposed { 1 } else { 2 }].clone()];
    let (zeros, bias) = (b.full(&shape, x.dtype(), 0)?, op.optional_input(3));
    if zeros.volume() == 0 {
        return Ok(zeros);
    }
    let each = b.repeat();
    each.limit(TripLimit::Count, &Value::from_dim(count))?;
    let product = b.matmul_transposed(&x, false, &each.iterate(&weights, 0, false)?, transposed)?;
    let is_chosen =
        b.equal(b.cast(&b.unsqueeze(&groups, &[2])?, DType::Int64)?, each.iteration()?)?;
    let result = each.recurrence(&zeros)?;
    each.update(&result, &b.select(&is_chosen, b.unsqueeze(&product, &[1])?, &result)?)?;
    let result = each.last(&result)?;
    bias.map_or(Ok(result.clone()), |bias| b.add(&result, b.gather(&bias, &groups, 0)?))
}

pub fn table() -> Vec<Converter> {
    vec![
        row("Gemm", 7.., gemm),
        row("GroupedMatMul", 29.., grouped_matmul),
        row("MatMul", 1.., |op, b| b.matmul(&op.input(0)?, &op.input(1)?)),
    ]
}
