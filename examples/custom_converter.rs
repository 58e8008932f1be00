//! The whole `trtforge` command line, with one more operator and one built-in overridden.
//!
//! Run it like `trtforge`: `cargo run --example custom_converter -- check model.onnx`.

use trtforge::convert::layers::ActivationType;
use trtforge::convert::{Builder, Converter, Op, Result, Value, decline};

/// `com.example::Snake(x) = x + sin²(frequency · x) / frequency`
fn snake(op: &Op, b: &Builder) -> Result<Value> {
    let (x, frequency) = (op.input(0)?, op.attribute_or("frequency", 1f32)?);
    let wave = b.sin(&b.mul(&x, frequency)?)?;
    b.add(&x, b.div(b.mul(&wave, &wave)?, frequency)?)
}

/// Makes the Relu nodes whose names start with `capped` stop at 6. The others go on to the built-in.
fn capped_relu(op: &Op, b: &Builder) -> Result<Value> {
    if !op.name().starts_with("capped") {
        decline!("its name does not start with `capped`");
    }
    b.activation_with(ActivationType::Clip, &op.input(0)?, 0.0, 6.0)
}

trtforge::register_converters![
    Converter::new(["com.example::Snake"], 1.., snake),
    Converter::new(["Relu"], 6.., capped_relu).with_priority(2),
];

fn main() -> std::process::ExitCode {
    trtforge::cli::main()
}
