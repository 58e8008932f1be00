//! Operators that accumulate along an axis.

use crate::prelude::*;

/// The input, the axis, and whether the scan is exclusive and reversed.
fn arguments(op: &Op) -> Result<(Value, usize, bool, bool)> {
    let x = op.input(0)?;
    let Some([axis]) = op.integers("axis", 1)?.and_then(|axis| <[i64; 1]>::try_from(axis).ok())
    else {
        invalid!("input `axis` is not one number")
    };
    let axis = resolve_axis(axis, x.rank())?;
    Ok((x, axis, op.attribute_or("exclusive", false)?, op.attribute_or("reverse", false)?))
}

fn cumulative_sum(op: &Op, b: &Builder) -> Result<Value> {
    let (x, axis, exclusive, reverse) = arguments(op)?;
    b.cumulative_sum(&x, axis, exclusive, reverse)
}

pub fn table() -> Vec<Converter> {
    vec![row("CumSum", 11.., cumulative_sum)]
}
