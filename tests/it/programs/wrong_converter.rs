//! The command line with a wrong Softsign, for `verify` to find.

use trtforge::convert::{Builder, Converter, Op, Result, Value};

/// Lacks the absolute value, so it is right for positive numbers only.
fn softsign(op: &Op, b: &Builder) -> Result<Value> {
    b.div(op.input(0)?, b.add(op.input(0)?, 1)?)
}

trtforge::register_converters![Converter::new(["Softsign"], 1.., softsign).with_priority(100)];

fn main() -> std::process::ExitCode {
    trtforge::cli::main()
}
