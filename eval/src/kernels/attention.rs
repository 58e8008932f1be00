//! Attention, its cache and rotary embedding, on `[batch, heads, tokens, width]`.

use rayon::prelude::*;
use trtforge_layers::CausalMaskKind;
use trtforge_tensor::{DType, Tensor};

use super::elementwise::update;
use super::matrix::{Matrix, unaligned};
use super::packed::Packed;
use super::product::{Size, multiply};
use super::view::View;
use super::{Inputs, movement, pieces, reduce};
use crate::buffers::Buffer;
use crate::{EvalError, Result};

/// The scores of this many queries are held at once.
const QUERIES: usize = 48;

fn axes(x: &Tensor) -> [usize; 4] {
    x.shape().try_into().expect("the rules check the rank")
}

pub fn attend(inputs: &Inputs, causal: CausalMaskKind, zeroes_nan: bool) -> Tensor {
    let ([batches, heads, tokens, width], [_, key_heads, all_keys, _]) =
        (axes(&inputs[0]), axes(&inputs[1]));
    let key_count = keys_in_use(inputs.optional(3), all_keys);
    let queries = pieces::cast(&inputs[0], DType::Float32);
    let mask = inputs.optional(3).map(|mask| {
        (mask.dtype() == DType::Bool, View::broadcast(mask, &[batches, heads, tokens, all_keys]))
    });
    let lookahead = match causal {
        CausalMaskKind::None => key_count as i64,
        CausalMaskKind::UpperLeft => 0,
        CausalMaskKind::LowerRight => key_count as i64 - tokens as i64,
    };
    // `row` counts the queries of all heads.
    let hide = |row: usize, scores: &mut [f32]| {
        match mask
            .as_ref()
            .map(|(is_boolean, mask)| (is_boolean, mask.floats(row * all_keys, key_count)))
        {
            Some((true, mask)) => {
                update(scores, &mask, |x, shows| if shows != 0.0 { x } else { f32::NEG_INFINITY })
            }
            Some((false, mask)) => update(scores, &mask, |x, bias| x + bias),
            None => {}
        }
        let visible = ((row % tokens) as i64 + lookahead + 1).clamp(0, key_count as i64);
        scores[visible as usize..].fill(f32::NEG_INFINITY);
    };
    let mut result = Buffer::of::<f32>(queries.len());
    // The heads that share keys and values are one tall matrix of queries.
    let group = (heads / key_heads.max(1) * tokens * width).max(1);
    result.elements::<f32>().par_chunks_mut(group).enumerate().for_each(|(number, result)| {
        let [keys, values] = [1, 2].map(|index| {
            let rows = inputs[index].reshaped(&[batches * key_heads * all_keys, width]);
            rows.rows(number * all_keys..number * all_keys + key_count)
        });
        let keys = Matrix::new(&keys, 0, [width, key_count]).stored_transposed(true);
        let [keys, values] = [keys, Matrix::new(&values, 0, [key_count, width])]
            .map(|matrix| Packed::new(matrix, DType::Float32, Vec::new()));
        result.par_chunks_mut(QUERIES * width).enumerate().for_each(|(part, result)| {
            let (top, rows) = (number * group / width + part * QUERIES, result.len() / width);
            let mut scores = Buffer::of::<f32>(rows * key_count);
            let scores = scores.elements::<f32>();
            let size = Size { rows, depth: width, columns: key_count };
            multiply(
                size,
                &unaligned(&queries)[top * width..],
                (&keys, 0),
                &mut |row, column, sums| {
                    scores[row * key_count + column..][..sums.len()].copy_from_slice(sums)
                },
            );
            for (row, scores) in (top..).zip(scores.chunks_mut(key_count.max(1))) {
                hide(row, scores);
                reduce::softmax_lines(scores, key_count);
                // One weight is NaN only if all are.
                if zeroes_nan && scores[0].is_nan() {
                    scores.fill(0.0);
                }
            }
            let size = Size { rows, depth: key_count, columns: width };
            multiply(size, bytemuck::cast_slice(scores), (&values, 0), &mut |row, column, sums| {
                result[row * width + column..][..sums.len()].copy_from_slice(sums)
            });
        });
    });
    pieces::cast(&result.into_tensor(DType::Float32, queries.shape()), inputs[0].dtype())
}

pub fn update_cache(cache: &Tensor, new: &Tensor, starts: &Tensor) -> Result<Tensor> {
    let ([_, heads, capacity, width], tokens) = (axes(cache), new.shape()[2]);
    let (starts, row) = (starts.to_i64(), width * cache.dtype().bits() / 8);
    if let Some(start) = starts.iter().find(|&&at| at < 0 || at as usize + tokens > capacity) {
        let problem = format!("{tokens} tokens from {start} on do not fit a cache of {capacity}");
        return Err(EvalError::Undefined(problem));
    }
    let mut result = Buffer::of::<u8>(cache.size());
    let sequences = result.elements::<u8>().par_chunks_mut((capacity * row).max(1));
    sequences.enumerate().for_each(|(number, rows)| {
        rows.copy_from_slice(&cache.bytes()[number * rows.len()..][..rows.len()]);
        rows[starts[number / heads] as usize * row..][..tokens * row]
            .copy_from_slice(&new.bytes()[number * tokens * row..][..tokens * row]);
    });
    Ok(result.into_tensor(cache.dtype(), cache.shape()))
}

/// How many of the first keys a mask shows to any query. Most of a cache is as a rule unused.
fn keys_in_use(mask: Option<&Tensor>, key_count: usize) -> usize {
    let Some(mask) = mask.filter(|mask| mask.shape()[3] == key_count && key_count > 0) else {
        return key_count;
    };
    let hidden = if mask.dtype() == DType::Bool { 0.0 } else { f32::NEG_INFINITY };
    let last = |row: &[f32]| row.iter().rposition(|&x| x != hidden).unwrap_or(0);
    1 + mask.to_f32().chunks(key_count).map(last).max().unwrap_or(0)
}

pub fn rotate(inputs: &Inputs, interleaved: bool, width: usize) -> Tensor {
    let [batches, heads, tokens, head] = axes(&inputs[0]);
    let pairs = if width == 0 { head } else { width } / 2;
    let by_token = |table: &Tensor| match inputs.optional(3) {
        None => table.clone(),
        Some(positions) => {
            let row = |&position: &i64| {
                usize::try_from(position).ok().filter(|&row| row < table.shape()[0])
            };
            movement::take(
                table,
                0,
                &positions.to_i64().iter().map(row).collect::<Vec<_>>(),
                &[batches, tokens, pairs],
            )
        }
    };
    let [cosines, sines] = [1, 2].map(|index| by_token(&inputs[index]).to_f32().into_owned());
    pieces::floats(inputs[0].dtype(), inputs[0].shape(), head, |first, values| {
        pieces::read(&inputs[0], first, values);
        for (number, vector) in (first / head..).zip(values.chunks_mut(head)) {
            let start = (number / (heads * tokens) * tokens + number % tokens) * pairs;
            let angles = cosines[start..][..pairs].iter().zip(&sines[start..]);
            let turn = |((x, y), (cos, sin)): ((&mut f32, &mut f32), (&f32, &f32))| {
                (*x, *y) = (cos * *x - sin * *y, sin * *x + cos * *y)
            };
            if interleaved {
                vector.as_chunks_mut().0.iter_mut().map(|[x, y]| (x, y)).zip(angles).for_each(turn);
            } else {
                let (firsts, seconds) = vector.split_at_mut(pairs);
                firsts.iter_mut().zip(seconds).zip(angles).for_each(turn);
            }
        }
    })
}
