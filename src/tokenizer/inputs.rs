//! What a text decoder's inputs hold, by the names that exporters give them.

use trtforge_layers::State;
use trtforge_tensor::Tensor;

use crate::shapes::state::{TOKENS, TOTAL};
use crate::{Error, Input, Result};

/// An input's shape for so many tokens after `start` earlier ones. Its other axes are as in `like`, or least.
pub(crate) fn step_shape(
    input: &Input,
    like: Option<&Tensor>,
    start: usize,
    count: usize,
) -> Vec<usize> {
    let size = |(axis, dim): (usize, &crate::Dimension)| match dim.name.as_deref() {
        Some(TOKENS) => count,
        Some(TOTAL) => start + count,
        _ => like.map_or(dim.range.min, |like| like.shape()[axis]),
    };
    input.dims.iter().enumerate().map(size).collect()
}

/// An input for these tokens, which follow `start` earlier ones. Each sequence of a batch gets the same.
pub(crate) fn text_input(
    input: &Input,
    like: Option<&Tensor>,
    start: usize,
    tokens: &[u32],
) -> Result<Tensor> {
    let (shape, end) = (step_shape(input, like, start, tokens.len()), start + tokens.len());
    let length = shape.last().copied().unwrap_or(1);
    let row: Vec<_> = match input.name.trim_start_matches("decoder_") {
        State::INPUT_IDS => tokens.iter().map(|&token| token as usize).collect(),
        "attention_mask" if shape.len() == 2 => {
            (0..length).map(|at| usize::from(at < end)).collect()
        }
        "position_ids" | "cache_position" => (start..end).collect(),
        "write_indices" => vec![start],
        "nonpad_kv_seqlen" => vec![end],
        "token_type_ids" => vec![0],
        name => {
            return Err(Error::Text(format!(
                "the model has an input `{name}`, which does not follow from a text"
            )));
        }
    };
    let values = row.iter().map(|&value| value as i64).cycle().take(shape.iter().product());
    Ok(Tensor::new(&shape, values.collect()).cast(input.dtype))
}
