//! TensorRT's rules for the types and shapes of each layer.
//!
//! A rule rejects only what is wrong for every value of the symbols. The evaluator applies the same
//! rules to concrete shapes before each layer, so its kernels can trust their inputs.

mod arithmetic;
mod attention;
mod layout;
mod regions;
mod spatial;

use trtforge_tensor::{DType, Dim, ShapeText};

use crate::{LayerKind, TensorType};

pub const MAX_RANK: usize = 8;
pub const MAX_TOP_K: usize = 3840;
/// How many float4 numbers share a scale.
pub const NVFP4_BLOCK: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum RuleError {
    /// The operation makes sense, but the layer cannot do it.
    #[error("{0}")]
    Unsupported(String),
    /// The operands do not fit together.
    #[error("{0}")]
    Mismatch(String),
}

type Result<T> = std::result::Result<T, RuleError>;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::RuleError::Mismatch(format!($($message)+)));
        }
    };
}

macro_rules! supported {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::RuleError::Unsupported(format!($($message)+)));
        }
    };
}

use {require, supported};

/// What is known of a layer's input.
#[derive(Clone, Debug)]
pub struct Operand {
    pub ty: TensorType,
    /// The input's values. Required where [`LayerKind::is_shape_input`] is true.
    pub elements: Option<Vec<Dim>>,
}

impl LayerKind {
    /// Whether the values at this input, and not only its shape, decide the output's shape.
    pub fn is_shape_input(&self, index: usize) -> bool {
        use LayerKind::*;
        match self {
            Fill(_) | Random(_) => index == 0,
            Cumulative { .. } | LoopOutput { .. } | Resize(_) | Shuffle(_) | TopK { .. } => {
                index == 1
            }
            OneHot { .. } => index == 2,
            Slice(_) => (1..=3).contains(&index),
            _ => false,
        }
    }
}

const FLOATS: &[DType] = &[DType::Float32, DType::Float16, DType::BFloat16];
const INDICES: &[DType] = &[DType::Int32, DType::Int64];
const NUMBERS: &[DType] =
    &[DType::Float32, DType::Float16, DType::BFloat16, DType::Int32, DType::Int64];
const BOOLEAN: &[DType] = &[DType::Bool];
/// The types that data movement layers, such as Shuffle and Slice, accept.
const PLAIN: &[DType] =
    &[DType::Float32, DType::Float16, DType::BFloat16, DType::Int32, DType::Int64, DType::Bool];
const QUANTIZED: &[DType] = &[DType::Int8, DType::Int4, DType::Float8E4M3Fn, DType::Float4E2M1];

/// Infers the types of a layer's outputs. A dimension that nothing determines is a new symbol.
pub fn infer(kind: &LayerKind, operands: &[Option<Operand>]) -> Result<Vec<TensorType>> {
    use LayerKind::*;
    let inputs = &Inputs { layer: kind.name(), operands };
    let output = match kind {
        Activation { alpha, beta, .. } => arithmetic::activation(inputs, [alpha.0, beta.0])?,
        Assertion => return inputs.of(0, BOOLEAN).map(|_| vec![]),
        Attention { causal, .. } => attention::attention(inputs, *causal)?,
        Cast(to) => arithmetic::cast(inputs, *to)?,
        Concatenation { axis } => layout::concatenation(inputs, *axis)?,
        Constant(tensor) => layout::constant(inputs, tensor)?,
        Convolution(layer) => spatial::convolution(inputs, layer, false)?,
        Cumulative { .. } => arithmetic::cumulative(inputs)?,
        Deconvolution(layer) => spatial::convolution(inputs, layer, true)?,
        Dequantize { axis, to } => arithmetic::rescale(inputs, *axis, (QUANTIZED, FLOATS), *to)?,
        DynamicQuantize { axis } => return arithmetic::dynamic_quantize(inputs, *axis),
        ElementWise(operation) => arithmetic::element_wise(inputs, *operation)?,
        Fill(dtype) => layout::fill(inputs, *dtype)?,
        Gather { mode, axis, batch_dims } => layout::gather(inputs, *mode, *axis, *batch_dims)?,
        GridSample { outside, .. } => spatial::grid_sample(inputs, *outside)?,
        Identity | ConditionalInput(_) => inputs.get(0)?.clone(),
        KvCacheUpdate => attention::cache_update(inputs)?,
        Lrn { window, alpha, beta, k } => {
            spatial::local_response(inputs, *window, [alpha.0, beta.0, k.0])?
        }
        MatrixMultiply(left, right) => arithmetic::matrix_multiply(inputs, *left, *right)?,
        Normalization { axes, groups, .. } => arithmetic::normalization(inputs, axes, *groups)?,
        OneHot { axis } => layout::one_hot(inputs, *axis)?,
        ParametricRelu => arithmetic::parametric_relu(inputs)?,
        Pooling(layer) => spatial::pooling(inputs, layer)?,
        Quantize { axis, to } => arithmetic::rescale(inputs, *axis, (FLOATS, QUANTIZED), *to)?,
        Random(_) => layout::random(inputs)?,
        Reduce { axes, keep_dims, .. } => arithmetic::reduce(inputs, axes, *keep_dims)?,
        Resize(layer) => spatial::resize(inputs, layer)?,
        ReverseSequence { batch_axis, sequence_axis } => {
            layout::reverse_sequence(inputs, *batch_axis, *sequence_axis)?
        }
        RotaryEmbedding { width, .. } => attention::rotary_embedding(inputs, *width)?,
        Scale { axis, scale, shift } => spatial::scale(inputs, *axis, [scale, shift])?,
        Scatter { mode, axis } => layout::scatter(inputs, *mode, *axis)?,
        Select => arithmetic::select(inputs)?,
        Shape => TensorType { dtype: DType::Int64, shape: vec![inputs.get(0)?.shape.len().into()] },
        Shuffle(layer) => layout::shuffle(inputs, layer)?,
        Slice(layer) => layout::slice(inputs, layer)?,
        SoftMax { axis } => has_axis(inputs.of(0, FLOATS)?, *axis)?.clone(),
        TopK { k, axis, indices, .. } => return arithmetic::top_k(inputs, *k, *axis, *indices),
        Unary(operation) => arithmetic::unary(inputs, *operation)?,
        Condition(_) | TripLimit(_, crate::TripLimit::While) => {
            return inputs.scalar(0, BOOLEAN).map(|_| vec![]);
        }
        TripLimit(_, crate::TripLimit::Count) => return inputs.scalar(0, INDICES).map(|_| vec![]),
        ConditionalOutput(_) => regions::conditional_output(inputs)?,
        Iterator { axis, .. } => regions::iterator(inputs, *axis)?,
        LoopOutput { kind, axis, .. } => regions::loop_output(inputs, *kind, *axis)?,
        Recurrence(_) => regions::recurrence(inputs)?,
    };
    let rank = output.shape.len();
    supported!(
        rank <= MAX_RANK,
        "the result has {rank} axes, but TensorRT allows at most {MAX_RANK}"
    );
    require!(
        !output.shape.iter().any(|dim| dim.is_at_most(-1)),
        "the result would have the shape {}",
        ShapeText(&output.shape)
    );
    Ok(vec![output])
}

struct Inputs<'a> {
    layer: &'static str,
    operands: &'a [Option<Operand>],
}

impl Inputs<'_> {
    fn has(&self, index: usize) -> bool {
        matches!(self.operands.get(index), Some(Some(_)))
    }

    fn operand(&self, index: usize) -> Result<&Operand> {
        let operand = self.operands.get(index).and_then(Option::as_ref);
        operand.ok_or_else(|| {
            RuleError::Mismatch(format!("the {} layer lacks input {index}", self.layer))
        })
    }

    fn get(&self, index: usize) -> Result<&TensorType> {
        Ok(&self.operand(index)?.ty)
    }

    fn allow(&self, dtype: DType, allowed: &[DType]) -> Result<()> {
        supported!(
            allowed.contains(&dtype),
            "TensorRT's {} layer does not support {dtype}",
            self.layer
        );
        Ok(())
    }

    /// The type of input `index`, whose element type must be in `allowed`.
    fn of(&self, index: usize, allowed: &[DType]) -> Result<&TensorType> {
        let ty = self.get(index)?;
        self.allow(ty.dtype, allowed).map(|()| ty)
    }

    /// The type of input `index`, whose element type must be that of `other`.
    fn like(&self, index: usize, other: &TensorType) -> Result<&TensorType> {
        let ty = self.get(index)?;
        require!(
            ty.dtype == other.dtype,
            "the operands have different types, {} and {}",
            other.dtype,
            ty.dtype
        );
        Ok(ty)
    }

    fn scalar(&self, index: usize, allowed: &[DType]) -> Result<&TensorType> {
        let ty = self.of(index, allowed)?;
        require!(
            ty.shape.is_empty(),
            "input {index} of the {} layer is {ty}, not a scalar",
            self.layer
        );
        Ok(ty)
    }

    /// The values of shape input `index`, which must have this rank.
    fn elements(&self, index: usize, rank: usize) -> Result<&[Dim]> {
        let ty = self.of(index, INDICES)?;
        require!(
            ty.shape.len() == rank,
            "input {index} of the {} layer is {ty}, not of rank {rank}",
            self.layer
        );
        let elements = self.operand(index)?.elements.as_deref();
        elements.ok_or_else(|| {
            RuleError::Unsupported(format!(
                "a shape tensor itself has the dynamic shape {}",
                ShapeText(&ty.shape)
            ))
        })
    }

    /// A vector that is either a parameter or a shape input.
    fn vector(&self, parameter: Option<&Vec<i64>>, index: usize) -> Result<Vec<Dim>> {
        match parameter {
            Some(numbers) => Ok(numbers.iter().map(|&number| number.into()).collect()),
            None => Ok(self.elements(index, 1)?.to_vec()),
        }
    }
}

fn has_axis(ty: &TensorType, axis: usize) -> Result<&TensorType> {
    require!(axis < ty.shape.len(), "{ty} has no axis {axis}");
    Ok(ty)
}

/// Combines two shapes of the same rank, axis by axis.
fn combine(
    a: &[Dim],
    b: &[Dim],
    rule: fn(&Dim, &Dim) -> Option<Dim>,
    verb: &str,
) -> Result<Vec<Dim>> {
    let combined: Option<Vec<Dim>> = a.iter().zip(b).map(|(a, b)| rule(a, b)).collect();
    combined.filter(|_| a.len() == b.len()).ok_or_else(|| {
        RuleError::Mismatch(format!(
            "the shapes {} and {} do not {verb}",
            ShapeText(a),
            ShapeText(b)
        ))
    })
}

fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    combine(a, b, Dim::broadcast, "broadcast")
}

fn unify(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    combine(a, b, Dim::unify, "match")
}
