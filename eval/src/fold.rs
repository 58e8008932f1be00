//! Constant folding. A layer on weights becomes a step of their recipe, and is computed when read.

use trtforge_layers::LayerKind;
use trtforge_tensor::{DType, Tensor};

use crate::{Result, evaluate, output_types};

/// A constant of this size counts as a weight even if it has no name.
const UNNAMED_WEIGHT_BYTES: usize = 64 << 10;
/// A slice of less than one part in this many is taken to have as many siblings.
const MOST_PARTS: usize = 4;

fn is_weight(tensor: &Tensor) -> bool {
    is_layer_float(tensor.dtype())
        && (tensor.recipe().is_some() || tensor.size() >= UNNAMED_WEIGHT_BYTES)
}

fn is_layer_float(dtype: DType) -> bool {
    matches!(dtype, DType::Float32 | DType::Float16 | DType::BFloat16)
}

/// [`evaluate`] for constants.
pub fn fold(kind: &LayerKind, inputs: &[Option<&Tensor>]) -> Result<Vec<Tensor>> {
    use LayerKind::*;
    // On floats, no value makes these fail.
    let may_wait = matches!(
        kind,
        Cast(_)
            | Concatenation { .. }
            | ElementWise(_)
            | MatrixMultiply(..)
            | Reduce { .. }
            | Shuffle(_)
            | Slice(_)
            | Unary(_)
    );
    let given: Option<Vec<_>> = inputs.iter().map(|input| input.cloned()).collect();
    let Some(given) = given.filter(|given| may_wait && given.iter().any(is_weight)) else {
        let made: Vec<_> = inputs.iter().map(|input| input.map(Tensor::made)).collect();
        let results = evaluate(kind, &made.iter().map(Option::as_ref).collect::<Vec<_>>())?;
        let sources = Vec::from_iter(inputs.iter().flatten().map(|&input| input.clone()));
        let with_sources = |(at, result): (usize, Tensor)| {
            if !(result.dtype().is_float() && sources.iter().any(Tensor::is_variable)) {
                return result;
            }
            let (dtype, shape, step) =
                (result.dtype(), result.shape().to_vec(), format!("{kind:?} {at}"));
            Tensor::from_step(dtype, &shape, step, sources.clone(), move |_| result.clone())
        };
        return Ok(results.into_iter().enumerate().map(with_sources).collect());
    };
    let (dtype, shape) = output_types(kind, inputs)?.remove(0);
    // Each sibling would make the whole input again.
    if matches!(kind, Slice(_)) && shape.iter().product::<usize>() * MOST_PARTS < given[0].len() {
        given[0].bytes();
    }
    let layer = kind.clone();
    let apply = move |inputs: &[Tensor]| {
        let results = evaluate(&layer, &inputs.iter().map(Some).collect::<Vec<_>>());
        results.expect("the rules have accepted the inputs").remove(0)
    };
    Ok(vec![Tensor::from_step(dtype, &shape, format!("{kind:?}"), given, apply)])
}

/// [`Tensor::cast`] for a constant of any type.
pub fn fold_cast(tensor: &Tensor, to: DType) -> Tensor {
    if to == tensor.dtype() || !is_weight(tensor) || !is_layer_float(to) {
        return tensor.cast(to);
    }
    let step = format!("{:?}", LayerKind::Cast(to));
    Tensor::from_step(to, tensor.shape(), step, vec![tensor.clone()], move |x| x[0].cast(to))
}
