//! Activation functions.

use trtforge_layers::ActivationType::*;

use crate::prelude::*;

/// `parameters` are the attributes that hold the layer's alpha and beta, with their defaults.
fn native(
    function: ActivationType,
    parameters: &'static [(&str, f32)],
) -> impl Fn(&Op, &Builder) -> Result<Value> {
    move |op, b| {
        let parameter = |index: usize| {
            parameters.get(index).map_or(Ok(0.0), |&(name, default)| op.attribute_or(name, default))
        };
        b.activation_with(function, &op.input(0)?, parameter(0)?, parameter(1)?)
    }
}

fn relu(op: &Op, b: &Builder) -> Result<Value> {
    let x = op.input(0)?;
    if x.dtype().is_integer() { b.max(x, 0) } else { b.activation(Relu, &x) }
}

fn gelu(op: &Op, b: &Builder) -> Result<Value> {
    b.activation(op.choice("approximate", &[("none", GeluErf), ("tanh", GeluTanh)])?, &op.input(0)?)
}

fn softplus(op: &Op, b: &Builder) -> Result<Value> {
    b.activation_with(Softplus, &op.input(0)?, 1.0, 1.0)
}

fn hard_swish(op: &Op, b: &Builder) -> Result<Value> {
    let x = op.input(0)?;
    b.mul(&x, b.activation_with(HardSigmoid, &x, 1.0 / 6.0, 0.5)?)
}

fn clip(op: &Op, b: &Builder) -> Result<Value> {
    let x = op.input(0)?;
    let limit = |index: usize, name: &str| match op.optional_attribute::<f32>(name)? {
        Some(number) => b.typed(number, x.dtype()).map(Some),
        None => op.optional_input(index).map(|limit| b.reshape(&limit, &[])).transpose(),
    };
    let (low, high) = (limit(1, "min")?, limit(2, "max")?);
    let finite = |limit: &Option<Value>| {
        Some(limit.as_ref()?.as_number()? as f32).filter(|number| number.is_finite())
    };
    if let (Some(low), Some(high), true) = (finite(&low), finite(&high), x.dtype().is_float()) {
        return b.activation_with(Clip, &x, low.min(high), high);
    }
    let raised = low.map_or(Ok(x.clone()), |low| b.max(&x, low))?;
    high.map_or(Ok(raised.clone()), |high| b.min(&raised, high))
}

pub fn table() -> Vec<Converter> {
    vec![
        row("Clip", 6.., clip),
        row("Elu", 6.., native(Elu, &[("alpha", 1.0)])),
        row("Gelu", 20.., gelu),
        row("HardSigmoid", 6.., native(HardSigmoid, &[("alpha", 0.2), ("beta", 0.5)])),
        row("HardSwish", 14.., hard_swish),
        row("LeakyRelu", 6.., native(LeakyRelu, &[("alpha", 0.01)])),
        row("Relu", 6.., relu),
        row("Selu", 6.., native(Selu, &[("alpha", 1.673_263_2), ("gamma", 1.050_701)])),
        row("Sigmoid", 6.., native(Sigmoid, &[])),
        row("Softplus", 1.., softplus),
        row("Softsign", 1.., native(Softsign, &[])),
        row("Tanh", 6.., native(Tanh, &[])),
        row("ThresholdedRelu", 10.., native(ThresholdedRelu, &[("alpha", 1.0)])),
    ]
}
