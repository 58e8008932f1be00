//! Chooses the next token in the engine, so that only it comes back to the host.

use trtforge_layers::{Network, ReduceOperation, State, TopKOperation};

use crate::PassError;
use crate::rewrite::prelude::*;

/// Top-k and top-p choose among this many tokens. Sorting a whole vocabulary would take longer than a step.
pub const MOST_CANDIDATES: usize = 256;
/// A parallel sum's last elements differ by rounding, so no draw comes nearer to its end than this.
const LARGEST_DRAW: f32 = 1.0 - 1.0 / (1 << 20) as f32;

/// Gives a finished step the input [`State::SAMPLING`] and the output [`State::TOKEN`], if it has token ids
/// and their logits. Returns whether it has.
pub fn add_sampler(network: &mut Network) -> std::result::Result<bool, PassError> {
    let logits = network.outputs.iter().find(|port| port.name == State::LOGITS);
    let logits = logits.map(|port| port.tensor).filter(|&id| {
        matches!(&network[id].shape[..], [_, last, count] if *last == 1 && count.fixed() > Some(0))
    });
    let has_tokens = network.inputs.iter().any(|port| port.name == State::INPUT_IDS);
    let Some(logits) = logits.filter(|_| has_tokens) else { return Ok(false) };
    let b = Builder::reopen(std::mem::take(network));
    b.set_source(State::TOKEN.into());
    let token = sample(&b, &b.value(logits)).and_then(|token| b.output(State::TOKEN, &token));
    token.map_err(|error| PassError::State(error.to_string()))?;
    *network = b.finish();
    crate::verify(network, "state").map(|()| true)
}

/// The value of the input [`State::SAMPLING`]. `top_k` is 0 for all tokens, and `draw` is uniform below 1.
pub fn sampling(temperature: f32, top_k: usize, top_p: f32, draw: f32) -> Tensor {
    // The likeliest token is the first of one candidate.
    let (temperature, top_k, draw) =
        if temperature == 0.0 { (1.0, 1, 0.0) } else { (temperature, top_k, draw) };
    let cap = if top_k == 0 && top_p == 1.0 { f32::NEG_INFINITY } else { f32::INFINITY };
    let top_k = if top_k == 0 { MOST_CANDIDATES } else { top_k };
    Tensor::new(
        &[1, 1, 5],
        vec![temperature.recip().min(f32::MAX), top_k as f32, top_p, cap, draw * LARGEST_DRAW],
    )
}

/// The first token at which the running sum of the kept weights exceeds a random share of their total.
fn sample(b: &Builder, logits: &Value) -> Result<Value> {
    let settings = b.input(State::SAMPLING, DType::Float32, [1, 1, 5].map(Dim::from).into())?;
    let [inverse_temperature, top_k, top_p, cap, draw] = b.chunks(&settings, 2)?;
    let count = logits.shape()[2].clone();
    let logits = b.cast(&b.slice(logits, 0, Span::new(0, 1))?, DType::Float32)?;
    let least = |x: &Value| b.reduce(ReduceOperation::Min, x, &[2], true);
    let last = |x: &Value| b.slice(x, 2, Span::new(&x.shape()[2] - 1, 1));

    let candidates = count.min(MOST_CANDIDATES);
    let [best, _] = b.top_k(TopKOperation::Max, &logits, &candidates, 2)?;
    let largest = b.slice(&best, 2, Span::new(0, 1))?;
    let weigh = |x: &Value| b.exp(&b.mul(b.sub(x, &largest)?, &inverse_temperature)?);
    let is_in_top_k = b.less(b.iota(&candidates, DType::Float32)?, top_k)?;
    let weights = b.select(&is_in_top_k, weigh(&best)?, 0)?;
    let sums = b.cumulative_sum(&weights, 2, false, false)?;
    let is_in_top_p = b.less(b.sub(&sums, weights)?, b.mul(last(&sums)?, top_p)?)?;
    let threshold = least(&b.select(&b.and(is_in_top_k, is_in_top_p)?, &best, f64::INFINITY)?)?;

    // A NaN stays, and leaves no token.
    let is_kept = b.not(&b.less(&logits, b.min(threshold, cap)?)?)?;
    let weights = b.mul(weigh(&logits)?, b.cast(&is_kept, DType::Float32)?)?;
    let sums = b.cumulative_sum(&weights, 2, false, false)?;
    // A parallel sum may rise by rounding at a token that has no weight.
    let is_reached =
        b.and(b.greater(&sums, b.mul(last(&sums)?, draw)?)?, b.greater(weights, 0)?)?;
    least(&b.select(&is_reached, b.iota(&count, DType::Int32)?, i64::from(i32::MAX))?)
}
