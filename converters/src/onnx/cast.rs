//! Changes of element type.

use super::dtype_attribute;
use crate::prelude::*;

fn convert(op: &Op, b: &Builder, to: DType) -> Result<Value> {
    if to.is_float() && to.bits() <= 8 {
        decline!("casts to {to} are not supported");
    }
    // These apply only to the floats of eight bits and fewer.
    op.ignore(&["saturate", "round_mode"]);
    b.cast(&op.input(0)?, to)
}

fn cast(op: &Op, b: &Builder) -> Result<Value> {
    let Some(to) = dtype_attribute(op, "to")? else { invalid!("attribute `to` is missing") };
    convert(op, b, to)
}

pub fn table() -> Vec<Converter> {
    vec![
        row("Cast", 6.., cast),
        row("CastLike", 15.., |op, b| convert(op, b, op.input(1)?.dtype())),
    ]
}
