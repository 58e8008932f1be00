//! What each TensorRT layer computes, on the CPU.
//!
//! Nothing here knows an ONNX operator. Floats are computed in float32 (sums in float64) and
//! rounded to the layer's type; integers wrap.

mod buffers;
mod evaluator;
mod fold;
mod indices;
mod kernels;
mod machine;
mod shapes;
mod weights;

use trtforge_layers::{LayerKind, Operand, RuleError, TensorType, infer};
use trtforge_tensor::{DType, Dim, Tensor, with_threads};

pub use buffers::Reuse;
pub use evaluator::{Evaluator, Observe, resume, run, run_observed};
pub use fold::{fold, fold_cast};
pub use machine::Failure;

#[derive(Debug, thiserror::Error)]
pub enum EvalError {
    #[error(transparent)]
    Rule(#[from] RuleError),
    /// TensorRT fails on these values, or does not define the result.
    #[error("{0}")]
    Undefined(String),
    #[error("the result, {0}, does not fit in memory")]
    TooLarge(TensorType),
    #[error("the run was stopped")]
    Stopped,
}

type Result<T> = std::result::Result<T, EvalError>;

/// Computes one layer. Loops and conditionals need a whole network; see [`run`].
pub fn evaluate(kind: &LayerKind, inputs: &[Option<&Tensor>]) -> Result<Vec<Tensor>> {
    with_threads(|| compute(kind, inputs))
}

fn compute(kind: &LayerKind, inputs: &[Option<&Tensor>]) -> Result<Vec<Tensor>> {
    kernels::compute(kind, &kernels::Inputs(inputs), &output_shapes(kind, inputs)?)
}

/// Computes an elementwise layer on float64 tensors. `None` for a layer that is not supported.
pub fn evaluate_float64(kind: &LayerKind, inputs: &[&Tensor]) -> Result<Option<Tensor>> {
    if !matches!(kind, LayerKind::ElementWise(_) | LayerKind::Unary(_)) {
        return Ok(None);
    }
    // The rules know no float64, and the shape does not depend on the type.
    let operand = |x: &&Tensor| {
        Some(Operand {
            ty: TensorType { dtype: DType::Float32, ..TensorType::of(x) },
            elements: None,
        })
    };
    let shape = infer(kind, &inputs.iter().map(operand).collect::<Vec<_>>())?[0].fixed_shape();
    Ok(shape.and_then(|shape| kernels::float64::compute(kind, inputs, &shape)))
}

fn output_shapes(kind: &LayerKind, inputs: &[Option<&Tensor>]) -> Result<Vec<Vec<usize>>> {
    Ok(output_types(kind, inputs)?.into_iter().map(|(_, shape)| shape).collect())
}

/// Infers the output types by applying TensorRT's rules to concrete inputs.
fn output_types(kind: &LayerKind, inputs: &[Option<&Tensor>]) -> Result<Vec<(DType, Vec<usize>)>> {
    let operands = inputs.iter().enumerate().map(|(index, &t)| Some(operand(kind, index, t?)));
    fitting_types(kind, &operands.collect::<Vec<_>>())
}

fn operand(kind: &LayerKind, index: usize, tensor: &Tensor) -> Operand {
    Operand {
        ty: TensorType::of(tensor),
        elements: (kind.is_shape_input(index) && tensor.dtype().is_integer())
            .then(|| tensor.to_i64().iter().map(|&value| Dim::from(value)).collect()),
    }
}

fn fitting_types(
    kind: &LayerKind,
    operands: &[Option<Operand>],
) -> Result<Vec<(DType, Vec<usize>)>> {
    let fitting_shape = |ty: TensorType| {
        let shape = ty.fixed_shape().filter(|shape| {
            // A trial reservation turns an impossible size into an error instead of an abort.
            let size = Tensor::size_in_bytes(ty.dtype, shape);
            size.is_ok_and(|size| {
                size < 1 << 30 || Vec::<u8>::new().try_reserve_exact(size).is_ok()
            })
        });
        shape.map(|shape| (ty.dtype, shape)).ok_or(EvalError::TooLarge(ty))
    };
    infer(kind, operands)?.into_iter().map(fitting_shape).collect()
}

#[cfg(test)]
mod tests;
