//! With fixed shapes in 16 bits, the fused attention reads its operands straight from three matmuls
//! that have no bias. No kernel then moves them.
//!
//! A layer normalization before the matmuls can supply the biases. Its result `z`, before scale and
//! shift, sums to 0 over its `n` channels. So `(z + c) · W = z · W + c · sum(W)` for any `c`, and
//! adding a number to a whole column of `W` changes only the second term, which becomes the bias.

use trtforge_layers::Shuffle;

use super::heads::{HEADS_FIRST, Projection, group_of};
use super::is_row;
use super::scales::check_range;
use crate::rewrite::Graph;
use crate::rewrite::prelude::*;

/// `c`. It is small enough to cost `z + c` few digits, and large enough that a bias changes the
/// weights little.
const OFFSET: f32 = 0.25;
/// With fewer channels, a bias would drown the weights.
const FEWEST_CHANNELS: usize = 64;

pub(super) fn biases_from_normalization() -> Rule<'static> {
    vars!(x, scale, shift);
    let pattern = layer!(Normalization { groups: 1, .. }, x, constant(scale), constant(shift));
    rule("take the projections' biases from a normalization", pattern, move |m, b| {
        let (graph, last) = (m.graph, m[x].rank() - 1);
        let (Some(group), Some(_)) =
            (attention_operands(graph, &m.result), m[x].ty().fixed_shape())
        else {
            return Ok(m.result.clone());
        };
        let (LayerKind::Normalization { axes, epsilon, .. }, channels) =
            (&m.layer.kind, &m[x].shape()[last])
        else {
            unreachable!("it matched")
        };
        let is_by_channel = |row: Var| is_row(m.tensor(row)) && m[row].volume() == *channels;
        require!(
            *axes == [last] && is_by_channel(scale) && is_by_channel(shift),
            "the normalization, its scale or its shift is not along the channels"
        );
        require!(
            channels.is_at_least(FEWEST_CHANNELS),
            "with so few channels, a bias would drown the weights"
        );
        let [scale, shift] = [scale, shift].map(|row| b.cast(&b.flatten(&m[row])?, DType::Float32));
        let (scale, shift, heads, dtype) = (scale?, shift?, &group[0].heads, m.result.dtype());

        // The fused attention needs the tokens outermost. A transpose after the normalization would
        // split its kernel in two, and one before it does not.
        let (swap, order) =
            if heads.batch == 1 { ([0, 1, 2], HEADS_FIRST) } else { ([1, 0, 2], [1, 2, 0, 3]) };
        let rows =
            b.reshape(&m[x], &[heads.batch.clone(), heads.tokens.clone(), channels.clone()])?;
        let filled = |number: f32| b.full(std::slice::from_ref(channels), dtype, number);
        let exact = b.normalize(
            &b.transpose(&rows, &swap)?,
            &filled(1.0)?,
            &filled(OFFSET)?,
            &[2],
            epsilon.0,
        )?;
        let offset = b.cast(&exact, DType::Float16)?;

        // A residual connection needs the normalization's own result.
        let is_rounded = graph
            .sole_reader(&m.result)
            .is_some_and(|next| next.kind == LayerKind::Cast(DType::Float16));
        let z = if is_rounded { b.cast(&offset, dtype)? } else { exact };
        let terms = b.cast(&b.sub(&shift, b.mul(&scale, OFFSET)?)?, dtype)?;
        let own = b.add(b.mul(z, b.cast(&scale, dtype)?)?, terms)?;
        let own = b.reshape(&b.transpose(&own, &swap)?, m.result.shape())?;

        for projection @ Projection { heads, matmul, .. } in &group {
            require!(
                graph.is_read_once(&graph.input(matmul, 1)),
                "shared weights would be in the engine twice"
            );
            b.set_source(matmul.source.clone());
            let product = b.matmul(&offset, &weights_with_bias(b, projection, &scale, &shift)?)?;
            let split =
                b.reshape_axes(&product, 2..3, &[heads.count.into(), heads.width.into()])?;
            m.also_replace(&projection.result, heads.in_order(b, b.transpose(&split, &order)?)?);
        }
        Ok(own)
    })
    .saving_kernels()
}

/// Whether these are queries, keys and values that the fused attention can read from their matmuls.
pub(super) fn suits_fused_attention(graph: &Graph, group: &[Projection]) -> bool {
    let is_operand = |projection: &Projection| {
        let (result, reader) = (&projection.result, graph.sole_reader(&projection.result));
        result.dtype() == DType::Float16
            && result.ty().fixed_shape().is_some()
            && projection.heads.count == group[0].heads.count
            && projection.weights().into_floats().is_some()
            && reader.is_some_and(|reader| matches!(reader.kind, LayerKind::MatrixMultiply(..)))
    };
    group.len() == 3 && group.iter().all(is_operand)
}

/// The float16 queries, keys and values that are projected from `x`, but for casts and reshapes.
fn attention_operands(graph: &Graph, x: &Value) -> Option<Vec<Projection>> {
    graph.readers(x).into_iter().find_map(|layer| match layer.kind {
        LayerKind::Cast(DType::Float16)
        | LayerKind::Shuffle(Shuffle { first: None, second: None, .. }) => {
            let next = graph.output(&layer);
            (next.shape().last() == x.shape().last()).then(|| attention_operands(graph, &next))?
        }
        LayerKind::MatrixMultiply(MatrixOperation::None, _) if layer.inputs[0] == x.tensor_id() => {
            group_of(graph, &layer).ok().filter(|group| suits_fused_attention(graph, group))
        }
        _ => None,
    })
}

/// Weights that give the whole projection from `z + c`.
fn weights_with_bias(
    b: &Builder,
    projection: &Projection,
    scale: &Value,
    shift: &Value,
) -> Result<Value> {
    let weights = projection.weights().into_floats().expect("they are not quantized");
    let weights = b.cast(&weights.into(), DType::Float32)?;
    let [biases, sums] =
        b.chunks(&b.matmul(&b.stack(&[shift.clone(), scale.clone()], 0)?, &weights)?, 0)?;
    let own = projection.bias.as_ref().map(|bias| b.cast(bias, DType::Float32)).transpose()?;
    let biases = own.map_or(Ok(biases.clone()), |own| b.add(&biases, own))?;
    let terms = b.div(b.sub(b.div(biases, OFFSET)?, sums)?, scale.volume())?;
    // Kept, so that each reader of the weights does not multiply again.
    terms.constant().map(Tensor::bytes);
    let exact = b.mul(b.add(b.mul(&weights, b.along(scale, 0, 2)?)?, terms)?, projection.factor)?;
    check_range(
        exact.constant().expect("arithmetic on constants is folded"),
        &[1.0],
        1,
        DType::Float16,
    )?;
    b.cast(&exact, DType::Float16)
}
