//! Folds a constant factor into the weights of the convolution or matmul before it, and a constant
//! term into a bias.

use trtforge_layers::{ActivationType, Convolution};

use super::is_row;
use super::matrix::{Matrix, dequantizer};
use crate::rewrite::prelude::*;

/// How many layers a factor moves back. Exporters put a handful between a projection and its scale.
const FURTHEST_WEIGHTS: usize = 6;

/// Declines unless each channel of a matrix, times its factor, fits `dtype` and keeps its digits.
/// `axis` counts the channels, and there may be one factor for all.
pub(super) fn check_range(
    matrix: &Tensor,
    factors: &[f32],
    axis: usize,
    dtype: DType,
) -> Result<()> {
    let normal = match dtype {
        DType::Float16 => 2f32.powi(-14)..=65504.0,
        _ => f32::MIN_POSITIVE..=3e38,
    };
    let can_overflow = dtype != matrix.dtype() || factors.iter().any(|factor| factor.abs() > 1.0);
    let (matrix, mut peaks) = (matrix.made(), vec![0f32; matrix.shape()[axis]]);
    let is_normal = |(peak, factor): (&f32, &f32)| normal.contains(&(peak * factor.abs()));
    for index in 0..matrix.shape()[0] {
        let row = matrix.rows(index..index + 1);
        match axis {
            0 => {
                peaks[index] = row.to_f32().iter().fold(0.0, |peak, weight| weight.abs().max(peak))
            }
            _ => peaks
                .iter_mut()
                .zip(&*row.to_f32())
                .for_each(|(peak, weight)| *peak = weight.abs().max(*peak)),
        }
        // As a rule the first rows settle it, and the others stay on disk.
        if !can_overflow && axis == 1 && peaks.iter().zip(factors.iter().cycle()).all(is_normal) {
            return Ok(());
        }
    }
    let fits =
        |(peak, factor): (&f32, &f32)| is_normal((peak, factor)) || *peak == 0.0 || *factor == 0.0;
    require!(
        peaks.iter().zip(factors.iter().cycle()).all(fits),
        "the weights of a channel would overflow or underflow"
    );
    Ok(())
}

fn folded(value: &Value) -> Tensor {
    value.constant().expect("arithmetic on constants is folded").clone()
}

/// A matrix whose channels along `axis` are multiplied by `factors`, of which there may be just one.
pub(super) fn scaled_weights(
    b: &Builder,
    matrix: &Tensor,
    factors: &Tensor,
    axis: usize,
) -> Result<Tensor> {
    if !factors.is_variable() && *factors.to_f32() == [1.0] {
        return Ok(matrix.clone());
    }
    check_range(matrix, &factors.to_f32(), axis, matrix.dtype())?;
    let factors = b.along(&b.cast(&factors.clone().into(), matrix.dtype())?, axis, 2)?;
    Ok(folded(&b.mul(Value::from(matrix.clone()), factors)?))
}

/// A bias may underflow, since the sum that it is part of is rounded anyway.
pub(super) fn finite_bias(bias: &Value) -> Result<Tensor> {
    require!(folded(bias).to_f32().iter().all(|term| term.is_finite()), "the bias would overflow");
    Ok(folded(bias))
}

/// The convolution that computes `x`, and a constant as a vector, if it differs only by channel.
fn by_channel(m: &Match, b: &Builder, x: Var, numbers: Var) -> Result<(Convolution, Value)> {
    let LayerKind::Convolution(convolution) = m.layer_of(x).kind else {
        unreachable!("it matched")
    };
    let axis = m[x].rank() - convolution.window.size.len() - 1;
    require!(
        m[numbers].volume() == m[numbers].shape()[axis]
            && m[x].shape() == m.result.shape()
            && m[numbers].volume() != 0,
        "the constant does not have one number for each channel"
    );
    require!(m.is_private(x), "another layer reads the convolution's result");
    let numbers = b.expand(&b.flatten(&m[numbers])?, &[convolution.output_channels.into()])?;
    Ok((convolution, numbers))
}

fn scaled_bias(b: &Builder, bias: Option<Tensor>, factors: &Value) -> Result<Option<Tensor>> {
    bias.map(|bias| finite_bias(&b.mul(Value::from(bias), factors)?)).transpose()
}

/// `will_narrow` says that float32 layers have yet to get their 16-bit types.
pub(crate) fn into_convolution(will_narrow: bool) -> Rule<'static> {
    vars!(x, numbers);
    let convolved =
        || x.is(layer!(Convolution(trtforge_layers::Convolution { kernel: Some(_), .. })));
    let pattern = (convolved() * constant(numbers)) | (convolved() + constant(numbers));
    rule("fold a constant into a convolution", pattern, move |m, b| {
        // The builder may also take more memory for it.
        require!(will_narrow || m[x].dtype().bits() == 16, "in float32 that spares no kernel");
        let layer = m.layer_of(x);
        require!(layer.inputs.len() == 1, "its bias is computed");
        let (mut convolution, numbers) = by_channel(m, b, x, numbers)?;
        let (bias, channels) = (convolution.bias.take(), convolution.output_channels);
        if m.layer.kind == LayerKind::ElementWise(Sum) {
            let sum = bias.map_or(Ok(numbers.clone()), |bias| b.add(Value::from(bias), &numbers));
            convolution.bias = Some(finite_bias(&sum?)?);
        } else if let Some(kernel) = &mut convolution.kernel {
            let filters = kernel.reshaped(&[channels, kernel.len() / channels]);
            *kernel = scaled_weights(b, &filters, &folded(&numbers), 0)?.reshaped(kernel.shape());
            convolution.bias = scaled_bias(b, bias, &numbers)?;
        }
        b.like(&Layer { kind: LayerKind::Convolution(convolution), ..layer }, &[])
    })
}

/// TensorRT 10 fuses a convolution with the next Quantize layer only if no product lies between.
pub(super) fn into_quantized_kernel() -> Rule<'static> {
    vars!(x, kernel, scales, rectified, factors);
    let dequantized =
        kernel.is(layer!(Dequantize { axis: Some(0), .. }, Pattern::Any, constant(scales)));
    let convolved = x.is(layer!(Convolution(_), Pattern::Any, dequantized));
    let pattern = rectified
        .is(layer!(Activation { function: ActivationType::Relu, .. }, convolved))
        * constant(factors);
    rule("fold a factor into a quantized convolution", pattern, move |m, b| {
        let (layer, (mut convolution, factors)) = (m.layer_of(x), by_channel(m, b, x, factors)?);
        require!(
            layer.inputs.len() == 2 && m[scales].shape() == factors.shape(),
            "its bias is computed, or its scales are not by channel"
        );
        require!(
            folded(&factors).to_f32().iter().all(|&factor| factor > 0.0),
            "only a positive factor passes a Relu"
        );
        let row = m.tensor(scales).reshaped(&[1, convolution.output_channels]);
        let scales = b.flatten(&scaled_weights(b, &row, &folded(&factors), 1)?.into())?;
        convolution.bias = scaled_bias(b, convolution.bias, &factors)?;
        let kernel = b.like(&m.layer_of(kernel), &[(1, &scales)])?;
        let convolved =
            b.like(&Layer { kind: LayerKind::Convolution(convolution), ..layer }, &[(1, &kernel)])?;
        b.like(&m.layer_of(rectified), &[(0, &convolved)])
    })
}

/// Adds a bias to the term that quantization has given a matmul.
pub(super) fn join_biases() -> Rule<'static> {
    vars!(product, weights, terms, sum, bias);
    let matmul = product.is(layer!(MatrixMultiply(..), Pattern::Any, weights));
    rule("join two biases", sum.is(matmul + constant(terms)) + constant(bias), move |m, b| {
        let is_from_quantization = m.layer_of(product).source == m.layer_of(sum).source
            && dequantizer(m.graph, &m[weights]).is_some();
        require!(is_from_quantization, "the model's own terms may cancel");
        require!(
            m[terms].shape() == m[bias].shape() && m.is_private(sum),
            "the first has another shape or reader"
        );
        b.add(&m[product], Value::from(finite_bias(&b.add(&m[terms], &m[bias])?)?))
    })
}

pub(super) fn into_matmul() -> Rule<'static> {
    vars!(result, factors);
    rule("fold a factor into a matmul", result * constant(factors), move |m, b| {
        let (graph, row) = (m.graph, m.tensor(factors));
        // The layers between the matmul and the factor, from the last, each with its bias if it adds one.
        let (mut between, mut x) = (Vec::new(), m[result].clone());
        let may_move = row.dtype().is_float()
            && is_row(row)
            && !row.is_empty()
            && x.shape() == m.result.shape();
        let (matmul, weights) = loop {
            let Some(layer) =
                graph.producer(&x).filter(|_| may_move && between.len() < FURTHEST_WEIGHTS)
            else {
                return Ok(m.result.clone());
            };
            let (input, bias) = match (&layer.kind, graph.with_constant(&layer)) {
                (
                    LayerKind::MatrixMultiply(
                        MatrixOperation::None | MatrixOperation::Transpose,
                        MatrixOperation::None,
                    ),
                    _,
                ) if let Some(weights) = Matrix::of(graph, &graph.input(&layer, 1)) => {
                    break (layer, weights);
                }
                (LayerKind::ElementWise(Sum), Some((x, bias)))
                    if is_row(&bias) && bias.len() >= row.len() =>
                {
                    (x, Some(bias))
                }
                (LayerKind::Shuffle(_) | LayerKind::RotaryEmbedding { width: 0, .. }, _)
                    if row.len() == 1 =>
                {
                    (graph.input(&layer, 0), None)
                }
                _ => return Ok(m.result.clone()),
            };
            x = input;
            between.push((layer, bias));
        };
        let is_read_once = |layer: &Layer| graph.is_read_once(&graph.output(layer));
        require!(
            between.iter().map(|(layer, _)| layer).chain([&matmul]).all(is_read_once),
            "another layer reads the matmul's result"
        );
        require!(
            graph.is_read_once(&graph.input(&matmul, 1)),
            "shared weights would be in the engine twice"
        );
        let weights = b.beside(&x, || weights.scaled(b, row)?.emit(b, x.rank()))?;
        between.into_iter().rev().try_fold(
            b.like(&matmul, &[(1, &weights)])?,
            |x, (layer, bias)| match scaled_bias(b, bias, &b.flatten(&m[factors])?)? {
                Some(bias) => b.like(&layer, &[(0, &x), (1, &bias.into())]),
                None => b.like(&layer, &[(0, &x)]),
            },
        )
    })
}
