//! The command line with wrong converters, for `verify` to find.

use trtforge::convert::layers::ActivationType;
use trtforge::convert::{Builder, Converter, Op, Result, Value};

/// Lacks the absolute value, so it is right for positive numbers only.
fn softsign(op: &Op, b: &Builder) -> Result<Value> {
    b.div(op.input(0)?, b.add(op.input(0)?, 1)?)
}

/// 3% too large.
fn elu(op: &Op, b: &Builder) -> Result<Value> {
    b.mul(b.activation_with(ActivationType::Elu, &op.input(0)?, 1.0, 0.0)?, 1.03)
}

/// Right for 0 and 1.
fn sign(op: &Op, _: &Builder) -> Result<Value> {
    op.input(0)
}

/// Of a matrix's rows. It is right where the matrix is square.
fn mean(op: &Op, b: &Builder) -> Result<Value> {
    let (x, _axes) = (op.input(0)?, op.input(1)?);
    b.div(b.sum(&x, &[1])?, &x.shape()[0])
}

/// Right for fixed shapes.
fn cosine(op: &Op, b: &Builder) -> Result<Value> {
    let x = op.input(0)?;
    if x.shape()[0].fixed().is_some() { b.cos(&x) } else { b.sin(&x) }
}

trtforge::register_converters![
    Converter::new(["Softsign"], 1.., softsign).with_priority(100),
    Converter::new(["Elu"], 1.., elu).with_priority(100),
    Converter::new(["Sign"], 1.., sign).with_priority(100),
    Converter::new(["ReduceMean"], 1.., mean).with_priority(100),
    Converter::new(["Cos"], 1.., cosine).with_priority(100),
];

fn main() -> std::process::ExitCode {
    trtforge::cli::main()
}
