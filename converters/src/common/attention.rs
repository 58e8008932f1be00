//! Scaled dot-product attention and rotary embeddings, on `[batch, heads, tokens, width]`.

use trtforge_layers::{ActivationType::Tanh, CausalMaskKind};

use crate::prelude::*;

/// Splits `[batch, tokens, heads * width]` into `[batch, heads, tokens, width]`. A rank-4 input is
/// already split, and is returned unchanged.
pub fn split_heads(b: &Builder, x: &Value, heads: usize) -> Result<Value> {
    if x.rank() == 4 {
        return Ok(x.clone());
    }
    let [_, _, hidden] = x.dims()?;
    require!(
        heads > 0,
        "{x} cannot be split into heads, since the number of heads is missing or 0"
    );
    b.transpose(&b.reshape_axes(x, 2..3, &[heads.into(), hidden.floor_div(heads)])?, &[0, 2, 1, 3])
}

pub fn merge_heads(b: &Builder, x: &Value) -> Result<Value> {
    b.merge_axes(&b.transpose(x, &[0, 2, 1, 3])?, 2..4)
}

pub fn append_to_past(b: &Builder, past: Option<Value>, new: Value) -> Result<Value> {
    b.concat(&past.into_iter().chain([new]).collect::<Vec<_>>(), 2)
}

#[derive(Default)]
pub struct Attention {
    /// The factor applied to the scores, `1 / sqrt(width)` by default.
    pub scale: Option<f32>,
    /// Limits the scores to `softcap * tanh(scores / softcap)`. 0 means no limit.
    pub softcap: f32,
    /// Additive masks and biases for the scores.
    pub biases: Vec<Value>,
    /// Boolean masks. A query attends to a key only where every mask is true.
    pub allowed: Vec<Value>,
    /// The position of the first query among the keys: an int64 scalar, or `[batch, 1, 1, 1]`. The
    /// default is 0.
    pub first_position: Option<Value>,
    /// The attention window: how many keys a query sees `[before, after]` its own position. `None`
    /// is unlimited, so causal attention is `[None, Some(0)]`.
    pub reach: [Option<usize>; 2],
    /// An attention sink: one extra score per head, which takes a share of the softmax but has no
    /// value vector.
    pub sink: Option<Value>,
    /// Outputs zeros instead of NaN for a query whose keys are all masked.
    pub zeroes_masked_rows: bool,
    pub wants_scores: bool,
}

impl Attention {
    /// Returns the attention output and, if `wants_scores` is set, the scores at four stages: after
    /// the matmul, the softcap, the biases and the softmax.
    pub fn apply(
        mut self,
        b: &Builder,
        query: &Value,
        key: &Value,
        value: &Value,
    ) -> Result<(Value, Vec<Value>)> {
        let ([_, heads, tokens, width], [_, key_heads, key_count, _]) =
            (query.dims()?, key.dims()?);
        value.dims::<4>()?;
        let dtype = query.dtype();
        let scale = match self.scale {
            Some(scale) => b.typed(scale, dtype)?,
            None => b.cast(&b.div(1, b.sqrt(&b.typed(&width, DType::Float32)?)?)?, dtype)?,
        };
        let query = b.mul(query, scale)?;
        let has_native_form = self.softcap == 0.0
            && self.sink.is_none()
            && !self.wants_scores
            && value.dtype() == dtype;
        let is_native = has_native_form
            && value.shape() == key.shape()
            && Dim::all_fixed(&[heads.clone(), key_heads.clone(), width]).is_some();
        if let Some(causal) = self.causal_kind(&tokens, &key_count).filter(|_| is_native) {
            return Ok((
                b.layer(LayerKind::Attention { causal, zeroes_nan: false }, &[&query, key, value])?,
                Vec::new(),
            ));
        }
        self.limit_reach(b, &tokens, &key_count)?;
        let bias = self.total_bias(b, dtype)?.map(|bias| b.with_rank(&bias, 4)).transpose()?;
        let guarded = |x: Value| match bias.as_ref().filter(|_| self.zeroes_masked_rows) {
            Some(bias) => b.select(
                &b.equal(b.reduce(ReduceOperation::Max, bias, &[3], true)?, f64::NEG_INFINITY)?,
                0,
                x,
            ),
            None => Ok(x),
        };
        if let Some(bias) = bias.as_ref().filter(|_| is_native) {
            // The stage `state` has a guard that takes no kernel.
            let zeroes_nan = self.zeroes_masked_rows && b.keeps_caches();
            let kind = LayerKind::Attention { causal: CausalMaskKind::None, zeroes_nan };
            let result = b.layer(kind, &[&query, key, value, bias])?;
            return Ok((if zeroes_nan { result } else { guarded(result)? }, Vec::new()));
        }
        let shared = |x: &Value| b.repeat_each(x, 1, &heads.floor_div(&key_heads));
        let product = b.matmul_transposed(&query, false, &shared(key)?, true)?;
        let capped = if self.softcap > 0.0 {
            b.mul(b.activation(Tanh, &b.div(&product, self.softcap)?)?, self.softcap)?
        } else {
            product.clone()
        };
        let biased = bias.as_ref().map_or(Ok(capped.clone()), |bias| b.add(&capped, bias))?;
        let weights = guarded(self.softmax(b, &biased)?)?;
        let result =
            b.cast(&b.matmul(&b.cast(&weights, value.dtype())?, &shared(value)?)?, dtype)?;
        Ok((result, vec![product, capped, biased, weights]))
    }

    /// The causal mode in which TensorRT's attention layer does all the masking itself, or `None`
    /// if a mask tensor is needed.
    fn causal_kind(&self, tokens: &Dim, key_count: &Dim) -> Option<CausalMaskKind> {
        let first =
            self.first_position.as_ref().map_or(Some(vec![0.into()]), Value::known_elements);
        match (self.reach, first.as_deref()) {
            _ if !self.biases.is_empty() || !self.allowed.is_empty() => None,
            ([None, None], _) => Some(CausalMaskKind::None),
            ([None, Some(0)], Some([first])) if *first == 0 => Some(CausalMaskKind::UpperLeft),
            ([None, Some(0)], Some([first]))
                if *first == key_count - tokens && first.is_at_least(0) =>
            {
                Some(CausalMaskKind::LowerRight)
            }
            _ => None,
        }
    }

    fn limit_reach(&mut self, b: &Builder, tokens: &Dim, key_count: &Dim) -> Result<()> {
        if self.reach == [None, None] {
            return Ok(());
        }
        let shape = [tokens.clone(), key_count.clone()];
        let query_positions = b.add(
            b.positions(&shape, 0, DType::Int64)?,
            self.first_position.clone().unwrap_or(Value::from_dim(0)),
        )?;
        let ahead = b.sub(b.positions(&shape, 1, DType::Int64)?, query_positions)?;
        for (reach, distance) in self.reach.into_iter().zip([b.neg(&ahead)?, ahead]) {
            self.allowed.extend(reach.map(|reach| b.less(distance, reach + 1)).transpose()?);
        }
        Ok(())
    }

    fn total_bias(&self, b: &Builder, dtype: DType) -> Result<Option<Value>> {
        let mut total: Option<Value> = None;
        for bias in &self.biases {
            let bias = b.cast(bias, dtype)?;
            total = Some(total.map_or(Ok(bias.clone()), |total| b.add(total, &bias))?);
        }
        for allowed in &self.allowed {
            total = Some(b.select(
                allowed,
                total.unwrap_or(Value::number(dtype, 0.0)),
                f64::NEG_INFINITY,
            )?);
        }
        Ok(total)
    }

    fn softmax(&self, b: &Builder, scores: &Value) -> Result<Value> {
        in_float32(b, scores, |scores| {
            let Some(sink) = &self.sink else { return b.softmax(scores, 3) };
            let column = b.expand(
                &b.along(&b.cast(sink, DType::Float32)?, 1, 4)?,
                &[&scores.shape()[..3], &[1.into()]].concat(),
            )?;
            b.slice(
                &b.softmax(&b.concat(&[scores.clone(), column], 3)?, 3)?,
                3,
                Span::new(0, &scores.shape()[3]),
            )
        })
    }
}

/// Applies a rotary embedding to the first `2 * angles` elements of each head. `tables` holds the
/// cosines and sines: `[batch, tokens, angles]`, or lookup tables that `positions` indexes.
pub fn rotate(
    b: &Builder,
    x: &Value,
    tables: [Value; 2],
    positions: Option<&Value>,
    interleaved: bool,
) -> Result<Value> {
    let [batch, _, tokens, _] = x.dims()?;
    let Some(angles) = tables[0].shape().last().and_then(Dim::fixed) else {
        decline!(unless Remedy::InputShapes, "the last dimension of the cosine table {} is dynamic", tables[0])
    };
    let for_each_token = |table: &Value| {
        let rows =
            positions.map_or(Ok(table.clone()), |positions| b.gather(table, positions, 0))?;
        b.expand(&rows, &[batch.clone(), tokens.clone(), angles.into()])
    };
    let kind = LayerKind::RotaryEmbedding { interleaved, width: 2 * angles as usize };
    if x.shape()[3].fixed().is_none() {
        decline!(unless Remedy::InputShapes, "the head size of {x} is dynamic");
    }
    b.layer(kind, &[x, &for_each_token(&tables[0])?, &for_each_token(&tables[1])?])
}
