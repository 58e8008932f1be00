//! Attention, and the other operators of sequence models.

use trtforge_layers::{Padding, TripLimit, Window};

use super::activation::swish;
use crate::common::attention::{Attention, append_to_past, merge_heads, rotate, split_heads};
use crate::prelude::*;

fn attention(op: &Op, b: &Builder) -> Result<[Option<Value>; 4]> {
    let ([query, key, value], past) = (op.inputs()?, op.optional_input(4));
    let (query_heads, key_heads) =
        (op.attribute_or("q_num_heads", 0)?, op.attribute_or("kv_num_heads", 0)?);
    let queries = split_heads(b, &query, query_heads)?;
    let keys = append_to_past(b, past.clone(), split_heads(b, &key, key_heads)?)?;
    let values = append_to_past(b, op.optional_input(5), split_heads(b, &value, key_heads)?)?;
    // `softmax_precision` is only validated: the softmax runs in float32, which is at least as
    // precise as any other type TensorRT has.
    dtype_attribute(op, "softmax_precision")?.map(|precision| b.carrier(precision)).transpose()?;

    let window = |name: &str| op.attribute_or(name, -1i64).map(|size| usize::try_from(size).ok());
    let (left, right) = (window("left_window_size")?, window("right_window_size")?);
    let mut attention = Attention {
        scale: op.optional_attribute("scale")?,
        softcap: op.attribute_or("softcap", 0.0)?,
        first_position: past
            .map(|past| past.dims::<4>())
            .transpose()?
            .map(|dims| Value::from_dim(&dims[2])),
        reach: [left, if op.attribute_or("is_causal", false)? { Some(0) } else { right }],
        zeroes_masked_rows: true,
        wants_scores: op.wants_output(3),
        ..Attention::default()
    };
    if let Some(mask) = op.optional_input(3) {
        // If the mask covers fewer keys than there are, the remaining keys are masked out.
        let missing =
            [(Dim::from(0), &keys.shape()[2] - mask.shape().last().unwrap_or(&keys.shape()[2]))];
        match mask.dtype() {
            DType::Bool => attention.allowed.push(b.pad(&mask, &missing, 0)?),
            _ => attention.biases.push(b.pad(
                &b.cast(&mask, query.dtype())?,
                &missing,
                f64::NEG_INFINITY,
            )?),
        }
    }
    if let Some(lengths) = op.optional_input(6) {
        let lengths = b.along(&lengths, 0, 4)?;
        attention.allowed.push(b.less(b.iota(&keys.shape()[2], lengths.dtype())?, &lengths)?);
        attention.first_position.get_or_insert(b.sub(lengths, &queries.shape()[2])?);
    }
    let (result, scores) = attention.apply(b, &queries, &keys, &values)?;
    let result = if query.rank() == 3 { merge_heads(b, &result)? } else { result };
    Ok([
        Some(result),
        Some(keys),
        Some(values),
        scores.get(op.attribute_or("qk_matmul_output_mode", 0usize)?).cloned(),
    ])
}

fn rotary_embedding(op: &Op, b: &Builder) -> Result<Value> {
    let [x, cosines, sines] = op.inputs()?;
    let heads = split_heads(b, &x, op.attribute_or("num_heads", 0)?)?;
    let width = Some(op.attribute_or("rotary_embedding_dim", 0usize)?)
        .filter(|&width| width > 0)
        .map_or(heads.shape()[3].clone(), Dim::from);
    require!(
        cosines.shape().last().is_some_and(|angles| !(angles * 2).differs_from(&width)),
        "the last dimension of the cosine table {cosines} must be half the rotary dimension {width}"
    );
    let turned = rotate(
        b,
        &heads,
        [cosines, sines],
        op.optional_input(3).as_ref(),
        op.attribute_or("interleaved", false)?,
    )?;
    if x.rank() == 3 { merge_heads(b, &turned) } else { Ok(turned) }
}

fn tensor_scatter(op: &Op, b: &Builder) -> Result<Value> {
    let [cache, update] = op.inputs()?;
    require!(
        cache.rank() == update.rank(),
        "the update {update} must have the same rank as the cache {cache}"
    );
    let axis = op.axis_or("axis", -2, cache.rank())?;
    let is_circular = op.choice("mode", &[("linear", false), ("circular", true)])?;
    if b.keeps_caches() && !is_circular && (axis, cache.rank()) == (2, 4) {
        let starts = op.optional_input(2).unwrap_or(Value::from_dim(0));
        let starts = b.expand(&starts, &cache.shape()[..1])?;
        return b.layer(LayerKind::KvCacheUpdate, &[&cache, &update, &starts]);
    }
    let mut places = b.positions(update.shape(), axis, DType::Int64)?;
    if let Some(starts) = op.optional_input(2) {
        places = b.add(places, b.along(&starts, 0, cache.rank())?)?;
    }
    if is_circular {
        places = b.remainder(&places, &cache.shape()[axis])?;
    }
    b.scatter_elements(&cache, &b.expand(&places, update.shape())?, &update, axis)
}

pub(crate) fn linear_attention(op: &Op, b: &Builder) -> Result<[Option<Value>; 3]> {
    let rules = [
        ("gated_delta", (true, true)),
        ("linear", (false, false)),
        ("gated", (true, false)),
        ("delta", (false, true)),
    ];
    let ((is_gated, is_delta), [query, key, value], past) =
        (op.choice("update_rule", &rules)?, op.inputs()?, op.optional_input(3));
    op.ignore(&["chunk_size"]);
    let (query_heads, key_heads): (usize, usize) =
        (op.attribute("q_num_heads")?, op.attribute("kv_num_heads")?);
    let state_heads = op.attribute_or("v_num_heads", 0usize)?.max(key_heads);
    let heads_of = |x: &Value, heads: usize, wanted: usize| {
        b.repeat_each(
            &split_heads(b, x, heads)?,
            1,
            &wanted.max(heads).checked_div(heads).unwrap_or(1).into(),
        )
    };
    let (queries, keys, values) = (
        heads_of(&query, query_heads, state_heads)?,
        heads_of(&key, key_heads, state_heads)?,
        heads_of(&value, state_heads, 0)?,
    );
    let ([batch, output_heads, tokens, key_width], [.., value_width]) =
        (queries.dims()?, values.dims::<4>()?);
    let state_type = past.as_ref().map_or(query.dtype(), Value::dtype);
    let shape = [batch, state_heads.into(), key_width.clone(), value_width];

    let steps = b.repeat();
    steps.limit(TripLimit::Count, &Value::from_dim(&tokens))?;
    // The loop reads one token per iteration, as column or row vectors that broadcast against the
    // state `[batch, heads, key_width, value_width]`.
    let each = |x: &Value, axis: usize| steps.iterate(&to_float32(b, x)?, axis, false);
    let token = |x: &Value, new_axis: usize| b.unsqueeze(&each(x, 2)?, &[new_axis]);
    let before = steps.recurrence(&past.map_or_else(
        || b.full(&shape, DType::Float32, 0),
        |past| b.reshape(&to_float32(b, &past)?, &shape),
    )?)?;
    let (mut state, column, mut written) = (before.clone(), token(&keys, 3)?, token(&values, 2)?);
    if is_gated {
        state = b.mul(state, b.exp(&token(&heads_of(&op.input(4)?, state_heads, 0)?, 3)?)?)?;
    }
    if is_delta {
        let rates = b.unsqueeze(&b.transpose(&op.input(5)?, &[0, 2, 1])?, &[3])?;
        written = b.mul(
            token(&rates, 3)?,
            b.sub(written, b.matmul_transposed(&column, true, &state, false)?)?,
        )?;
    }
    let state = b.add(state, b.mul(column, written)?)?;
    steps.update(&before, &state)?;
    let readers =
        b.reshape_axes(&queries, 1..2, &[state_heads.into(), output_heads.floor_div(state_heads)])?;
    let readers = each(&readers, 3)?;
    let read =
        b.merge_axes(&steps.collect(&b.matmul(&readers, &state)?, &tokens, 1, false)?, 2..5)?;

    let scaled = match op.attribute_or("scale", 0f32)? {
        0.0 => b.div(read, b.sqrt(&b.typed(key_width, DType::Float32)?)?)?,
        scale => b.mul(read, scale)?,
    };
    let trajectory = op
        .wants_output(2)
        .then(|| b.cast(&steps.collect(&state, &tokens, 1, false)?, state_type))
        .transpose()?;
    Ok([
        Some(b.cast(&scaled, query.dtype())?),
        Some(b.cast(&steps.last(&before)?, state_type)?),
        trajectory,
    ])
}

pub(crate) fn causal_conv_with_state(op: &Op, b: &Builder) -> Result<[Value; 2]> {
    let ([x, kernel], dilation) = (op.inputs()?, op.attribute_or("dilation", 1usize)?);
    let ([_, _, length], Some(&[channels, _, size])) =
        (x.dims()?, kernel.ty().fixed_shape().as_deref())
    else {
        decline!("the kernel {kernel} must have three fixed dimensions")
    };
    let window = Window {
        size: vec![size],
        stride: vec![1],
        dilation: vec![dilation],
        padding: Padding::none(1),
    };
    let history = window.extent(0) - 1;
    let whole = match op.optional_input(3) {
        Some(past) => b.concat(&[past, x.clone()], 2)?,
        None => b.pad(&x, &[(history.clone(), 0.into())], 0)?,
    };
    let bias = op.optional_input(2);
    let mut result =
        if length == 0 { x } else { b.convolve(&whole, &kernel, bias.as_ref(), window, channels)? };
    if op.choice("activation", &[("none", false), ("silu", true), ("swish", true)])? {
        result = swish(b, &result, 1.0)?;
    }
    Ok([result, b.slice(&whole, 2, Span::new(length, history))?])
}

pub fn table() -> Vec<Converter> {
    vec![
        row("Attention", 23.., attention),
        row("CausalConvWithState", 27.., causal_conv_with_state),
        row("LinearAttention", 27.., linear_attention),
        row("RotaryEmbedding", 23.., rotary_embedding),
        row("TensorScatter", 24.., tensor_scatter),
    ]
}
