//! Operators that combine the elements along axes.

use super::prelude::*;

fn reduction(operators: &str, standard: &'static str) -> Converter {
    row(operators, move |op, s| {
        let x = op.input(0)?;
        let axes = resolve_axes(&constant_integers(op, 1, "reduction_indices")?, x.rank())?;
        let x = if standard == "ReduceL2" && axes.is_empty() { s.call("Abs", [&x])? } else { x };
        s.reduce(standard, &x, &axes, op.attribute_or("keep_dims", false)?)
    })
}

pub fn table() -> Vec<Converter> {
    vec![
        reduction("All Min", "ReduceMin"),
        reduction("Any Max", "ReduceMax"),
        reduction("EuclideanNorm", "ReduceL2"),
        reduction("Mean", "ReduceMean"),
        reduction("Prod", "ReduceProd"),
        reduction("Sum", "ReduceSum"),
    ]
}

fn scan(op: &Op, s: &Standard, call: Call) -> Result<Value> {
    s.one(
        call.with("exclusive", op.attribute_or("exclusive", false)?)
            .with("reverse", op.attribute_or("reverse", false)?),
    )
}

pub fn scan_table() -> Vec<Converter> {
    vec![
        row("Cumprod", |op, s| {
            scan(op, s, Call { opset: 26, ..Call::new("CumProd", &op.inputs::<2>()?) })
        }),
        row("Cumsum", |op, s| scan(op, s, Call::new("CumSum", &op.inputs::<2>()?))),
    ]
}
