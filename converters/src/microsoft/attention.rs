//! ONNX Runtime's attention operators.

use super::quantized::integer_matmul;
use crate::common::attention::{Attention, append_to_past, merge_heads, rotate, split_heads};
use crate::onnx::slice::split_into;
use crate::prelude::*;

/// Reads the attribute `scale`, where ONNX Runtime writes 0 to mean the default.
fn scale(op: &Op) -> Result<Option<f32>> {
    Ok(op.optional_attribute("scale")?.filter(|&scale| scale != 0.0))
}

/// The masking and attention shared by Attention and MultiHeadAttention. A masked key is not
/// excluded: `mask_filter_value` is added to its score.
fn attend(
    op: &Op,
    b: &Builder,
    [queries, keys, values]: [&Value; 3],
    [mask, bias]: [Option<Value>; 2],
    first_position: Dim,
) -> Result<Value> {
    let ([batch, _, tokens, _], key_count) = (queries.dims()?, &keys.shape()[2]);
    let mut attention =
        Attention { scale: scale(op)?, biases: bias.into_iter().collect(), ..Attention::default() };
    let filter =
        Value::number(queries.dtype(), op.attribute_or("mask_filter_value", -10000f32)?.into());
    if let Some(mask) = mask {
        let limit =
            |part: usize| b.along(&b.slice(&mask, 0, Span::new(&batch * part, &batch))?, 0, 4);
        let places = b.iota(key_count, mask.dtype())?;
        let is_kept = match mask.shape() {
            [length] if *length == &batch * 2 => {
                b.and(b.less(&places, limit(0)?)?, b.at_most(limit(1)?, &places)?)?
            }
            [length] if !length.differs_from(&batch) => b.less(places, limit(0)?)?,
            [_, _] => b.greater(b.unsqueeze(&mask, &[1, 2])?, 0)?,
            [_, _, _] => b.greater(b.unsqueeze(&mask, &[1])?, 0)?,
            _ => decline!(
                "the mask is {mask}; use one of shape [batch], [batch, keys] or [batch, queries, keys]"
            ),
        };
        attention.biases.push(b.select(&is_kept, 0, filter)?);
    }
    if op.attribute_or("unidirectional", false)? && tokens != 1 {
        (attention.first_position, attention.reach) =
            (Some(Value::from_dim(first_position)), [None, Some(0)]);
    }
    merge_heads(b, &attention.apply(b, queries, keys, values)?.0)
}

fn attention(op: &Op, b: &Builder) -> Result<[Value; 2]> {
    let product = b.matmul(&op.input(0)?, &op.input(1)?)?;
    self_attention(op, b, product, [3, 4, 5].map(|at| op.optional_input(at)))
}

fn quantized_attention(op: &Op, b: &Builder) -> Result<[Value; 2]> {
    let product = integer_matmul(op, b, [3, 4], [6, 7])?;
    self_attention(op, b, product, [op.optional_input(5), op.optional_input(8), None])
}

/// `product` has the queries, keys and values without their bias.
fn self_attention(
    op: &Op,
    b: &Builder,
    product: Value,
    [mask, past, bias]: [Option<Value>; 3],
) -> Result<[Value; 2]> {
    for name in ["do_rotary", "past_present_share_buffer"] {
        if op.attribute_or(name, false)? {
            decline!("attribute `{name}` is set; optimize the model without that fusion");
        }
    }
    op.ignore(&["rotary_embedding_dim"]);
    let projected = super::fused::add_optional_input(op, b, product, 2)?;
    let sizes = match op.optional_attribute::<Vec<usize>>("qkv_hidden_sizes")? {
        Some(sizes) => sizes.into_iter().map(Dim::from).collect(),
        None => vec![projected.dims::<3>()?[2].floor_div(3); 3],
    };
    let Ok([query, key, value]) = <[Value; 3]>::try_from(split_into(b, &projected, 2, &sizes)?)
    else {
        invalid!("`qkv_hidden_sizes` must have three elements")
    };
    let heads = op.attribute("num_heads")?;
    let extended = |x: &Value, part: usize| {
        append_to_past(
            b,
            past.as_ref().map(|past| b.index(past, 0, part)).transpose()?,
            split_heads(b, x, heads)?,
        )
    };
    let (queries, keys, values) =
        (split_heads(b, &query, heads)?, extended(&key, 0)?, extended(&value, 1)?);
    let result = attend(
        op,
        b,
        [&queries, &keys, &values],
        [mask, bias],
        &keys.shape()[2] - &queries.shape()[2],
    )?;
    Ok([result, if op.wants_output(1) { b.stack(&[keys, values], 0)? } else { keys }])
}

fn multi_head_attention(op: &Op, b: &Builder) -> Result<[Value; 3]> {
    let heads: usize = op.attribute("num_heads")?;
    // A packed tensor is `[batch, tokens, heads, parts, width]`.
    let unpack = |packed: &Value, part: usize| b.merge_axes(&b.index(packed, 3, part)?, 2..4);
    let mut parts = match (op.input(0)?, op.optional_input(1), op.optional_input(2)) {
        (query, Some(key), Some(value)) => [query, key, value],
        (query, Some(packed), None) => [query, unpack(&packed, 0)?, unpack(&packed, 1)?],
        (packed, None, _) => [unpack(&packed, 0)?, unpack(&packed, 1)?, unpack(&packed, 2)?],
    };
    if let Some(bias) = op.optional_input(3) {
        let (hidden, [total]) = (parts[0].dims::<3>()?[2].clone(), bias.dims()?);
        let biases =
            split_into(b, &bias, 0, &[hidden.clone(), hidden.clone(), total - hidden * 2])?;
        // Keys and values that are already split into heads already include their bias.
        for (part, bias) in parts.iter_mut().zip(biases).filter(|(part, _)| part.rank() == 3) {
            *part = b.add(&*part, bias)?;
        }
    }
    let ([query, key, value], past) =
        (parts.map(|part| split_heads(b, &part, heads)), op.optional_input(6));
    let first_position =
        past.as_ref().map(Value::dims::<4>).transpose()?.map_or(0.into(), |dims| dims[2].clone());
    let (keys, values) =
        (append_to_past(b, past, key?)?, append_to_past(b, op.optional_input(7), value?)?);
    Ok([
        attend(
            op,
            b,
            [&query?, &keys, &values],
            [4, 5].map(|at| op.optional_input(at)),
            first_position,
        )?,
        keys,
        values,
    ])
}

/// Returns the KV cache, `[batch, heads, capacity, width]`, with each batch entry's new tokens
/// written after that entry's past tokens.
fn append_to_cache(
    b: &Builder,
    past: Option<Value>,
    new: &Value,
    past_lengths: &Value,
    capacity: &Dim,
) -> Result<Value> {
    let [batch, heads, tokens, width] = new.dims()?;
    let shape = [batch, heads, capacity.clone(), width];
    let old = match &past {
        Some(past) => b.pad_axis(past, 2, (0.into(), capacity - &past.dims::<4>()?[2]), 0)?,
        None => b.full(&shape, new.dtype(), 0)?,
    };
    if b.keeps_caches() && past.is_some() {
        return b.layer(LayerKind::KvCacheUpdate, &[&old, new, &b.flatten(past_lengths)?]);
    }
    let kept = b.select(&b.less(b.positions(&shape, 2, DType::Int64)?, past_lengths)?, old, 0)?;
    let places = b.add(b.along(&b.iota(tokens, DType::Int64)?, 2, 4)?, past_lengths)?;
    b.scatter_elements(&kept, &b.expand(&places, new.shape())?, new, 2)
}

fn group_query_attention(op: &Op, b: &Builder) -> Result<[Value; 3]> {
    let (heads, key_heads): (usize, usize) =
        (op.attribute("num_heads")?, op.attribute("kv_num_heads")?);
    let [mut queries, mut key, value] = match op.optional_input(1) {
        Some(key) => [
            split_heads(b, &op.input(0)?, heads)?,
            split_heads(b, &key, key_heads)?,
            split_heads(b, &op.input(2)?, key_heads)?,
        ],
        None => {
            let packed = split_heads(b, &op.input(0)?, heads + 2 * key_heads)?;
            split_into(b, &packed, 1, &[heads, key_heads, key_heads].map(Dim::from))?
                .try_into()
                .expect("there are three sizes")
        }
    };
    let (tokens, past) = (queries.shape()[2].clone(), op.optional_input(3));
    let total = op.input(6)?;
    // Without a past cache, the total sequence length is the number of new tokens.
    let total = if past.is_none() { tokens.clone() } else { b.element(&total)? };
    let capacity = past
        .as_ref()
        .map(Value::dims::<4>)
        .transpose()?
        .map_or(total.clone(), |dims| dims[2].max(&total));
    let lengths = b.along(&b.add(b.cast(&op.input(5)?, DType::Int64)?, 1)?, 0, 4)?;
    // The first prompt starts at position 0, however much of it is padding.
    let past_lengths = b.mul(b.sub(&lengths, &tokens)?, Dim::from(1) - total.equal(&tokens))?;

    let (tables, given_positions) =
        (op.optional_input(7).zip(op.optional_input(8)), op.optional_input(9));
    let interleaved = op.attribute_or("rotary_interleaved", false)?;
    if op.attribute_or("do_rotary", false)? {
        let Some(tables) = tables else {
            invalid!("`do_rotary` is set, but input `cos_cache` or `sin_cache` is missing")
        };
        let positions = given_positions.map_or_else(
            || b.add(b.squeeze(&past_lengths, &[1, 2])?, b.iota(&tokens, DType::Int64)?),
            Ok,
        )?;
        let turn = |x: &Value| rotate(b, x, tables.clone().into(), Some(&positions), interleaved);
        (queries, key) = (turn(&queries)?, turn(&key)?);
    }
    let keys = append_to_cache(b, past, &key, &past_lengths, &capacity)?;
    let values = append_to_cache(b, op.optional_input(4), &value, &past_lengths, &capacity)?;
    let bias = op
        .optional_input(10)
        .map(|bias| b.pad(&bias, &[(0.into(), &capacity - &bias.dims::<4>()?[3])], 0))
        .transpose()?;
    let is_smooth = op.attribute_or("smooth_softmax", 0i64)? == 1;
    let window = op.attribute_or("local_window_size", -1i64)?;
    let attention = Attention {
        // Otherwise every query sees the first key.
        zeroes_masked_rows: bias.is_some() || window > 0,
        scale: scale(op)?,
        softcap: op.attribute_or("softcap", 0.0)?,
        biases: bias.into_iter().collect(),
        allowed: vec![b.less(b.iota(capacity, DType::Int64)?, lengths)?],
        first_position: Some(past_lengths),
        // `local_window_size` includes the query's own position, and `reach` does not.
        reach: [
            usize::try_from(window.saturating_sub(1)).ok(),
            op.attribute_or("causal", true)?.then_some(0),
        ],
        sink: op.optional_input(11).or(is_smooth.then(|| Value::number(DType::Float32, 0.0))),
        wants_scores: false,
    };
    Ok([merge_heads(b, &attention.apply(b, &queries, &keys, &values)?.0)?, keys, values])
}

fn rotary_embedding(op: &Op, b: &Builder) -> Result<Value> {
    let [x, mut positions, cosines, sines] = op.inputs()?;
    if op.attribute_or("is_packed_batching", false)? || op.attribute_or("scale", 1f32)? != 1.0 {
        decline!("attributes `is_packed_batching` and `scale` must have their defaults");
    }
    let [_, angles] = cosines.dims()?;
    let heads = match (
        op.attribute_or("num_heads", 0usize)?,
        x.shape().last().and_then(|hidden| hidden.floor_div(&angles * 2).fixed()),
    ) {
        (0, Some(heads)) => heads as usize,
        (heads, _) => heads,
    };
    let split = split_heads(b, &x, heads)?;
    let width = op.attribute_or("rotary_embedding_dim", 0usize)?;
    let used =
        Span::new(0, if width > 0 { Dim::from(width / 2) } else { split.shape()[3].floor_div(2) });
    // A single position id is the position of the first token.
    if positions.rank() < 2 {
        positions = b.add(&positions, b.iota(&split.shape()[2], positions.dtype())?)?;
    }
    let tables = [b.slice(&cosines, 1, used.clone())?, b.slice(&sines, 1, used)?];
    let turned =
        rotate(b, &split, tables, Some(&positions), op.attribute_or("interleaved", false)?)?;
    if x.rank() == 3 { merge_heads(b, &turned) } else { Ok(turned) }
}

/// T5's bias for each head and pair of positions, by the bucket of their distance.
fn relative_position_bias(op: &Op, b: &Builder) -> Result<Value> {
    let [table, queries, keys] = op.inputs()?;
    let ([count, heads], furthest) = (table.dims()?, op.attribute::<usize>("max_distance")? as i64);
    let both_ways = op.attribute_or("is_bidirectional", false)?;
    let buckets = count.fixed().unwrap_or(0) / (1 + i64::from(both_ways));
    let exact = buckets / 2;
    require!(
        (1..furthest).contains(&exact) && furthest <= 1 << 20,
        "the table {table} does not suit a `max_distance` of {furthest}"
    );
    let bucket = |offset: i64| {
        let distance = if both_ways { offset.abs() } else { (-offset).max(0) };
        let share = (distance as f32 / exact as f32).ln() / (furthest as f32 / exact as f32).ln();
        let far = (exact + (share * (buckets - exact) as f32).max(0.0) as i64).min(buckets - 1);
        (if distance < exact { distance } else { far })
            + if both_ways && offset > 0 { buckets } else { 0 }
    };
    let [queries, keys] =
        [queries, keys].map(|length| b.iota(b.element(&length)?.max(0), DType::Int64));
    let offsets = b.clamp(&b.sub(keys?, b.unsqueeze(&queries?, &[1])?)?, -furthest, furthest)?;
    // The table is stored by columns.
    let buckets = Tensor::vector((-furthest..=furthest).map(bucket).collect());
    let by_offset = b.gather(&b.reshape(&table, &[1.into(), heads, count])?, &buckets.into(), 2)?;
    b.gather(&by_offset, &b.add(offsets, furthest)?, 2)
}

pub fn table() -> Vec<Converter> {
    vec![
        row("com.microsoft::QAttention", 1.., quantized_attention),
        row("com.microsoft::RelativePositionBias", 1.., relative_position_bias),
        row("com.microsoft::Attention", 1.., attention),
        row("com.microsoft::GroupQueryAttention", 1.., group_query_attention),
        row("com.microsoft::MultiHeadAttention", 1.., multi_head_attention),
        row("com.microsoft::RotaryEmbedding", 1.., rotary_embedding),
    ]
}
