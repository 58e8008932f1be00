//! Caches of a fixed capacity. The number of tokens so far is a dimension that data decides, so the masks
//! and positions that a model computes from it are padded as any other tensor is.

use trtforge_layers::{CausalMaskKind, LayerKind, SampleMode};
use trtforge_tensor::{Bounds, DType, Dim};

use super::Buffers;
use crate::{Builder, Result, Value};

#[doc(hidden)]
impl Builder {
    /// Whether operators that write into a cache become TensorRT's cache layer.
    pub fn keeps_caches(&self) -> bool {
        self.lowering.keeps_caches
    }

    /// The number of tokens so far, which is at most `most` and padded to `rows`. `counts` holds it without and
    /// with the new `tokens`. From now on, no dimension is made exact to save work.
    pub fn context_length(
        &self,
        counts: &Value,
        tokens: &Dim,
        most: usize,
        rows: usize,
    ) -> Result<Dim> {
        let [before, after] = self.chunks(&self.cast(counts, DType::Int64)?, 0)?;
        let length = self.new_length(&after, Bounds::new(1, most as i64), rows.into())?;
        // Computing it would take a copy of `tokens` to the GPU in each step.
        self.emitter.borrow_mut().hold_dim(&length - tokens, &before)?;
        self.lengths.borrow_mut().context = Some(length.clone());
        Ok(length)
    }

    pub(crate) fn has_context(&self) -> bool {
        self.lengths.borrow().context.is_some()
    }

    /// The tensor of this shape that lies at the start of a buffer.
    pub fn padded(&self, buffer: Value, shape: &[Dim]) -> Result<Value> {
        Buffers::of(self, []).tensor(buffer, shape)
    }

    /// Whether an axis is that of a cache's tokens. The rows beyond them are zeros.
    pub(super) fn is_cache_axis(&self, x: &Value, axis: usize) -> bool {
        let source = |x: &Value| {
            let (kind, mut inputs) = self.producer(x)?;
            match kind {
                LayerKind::Cast(_) | LayerKind::Shuffle(_) => {}
                LayerKind::Slice(slice) if slice.outside == SampleMode::StrictBounds => {
                    slice.start?.iter().all(|&start| start == 0).then_some(())?
                }
                _ => return None,
            }
            Some(inputs.swap_remove(0))
        };
        let first = || std::iter::successors(Some(x.buffer().clone()), source).last();
        self.lengths.borrow().context.as_ref() == Some(&x.shape[axis])
            && matches!(
                first().and_then(|x| self.producer(&x)),
                Some((LayerKind::KvCacheUpdate, _))
            )
    }
}

impl Buffers<'_> {
    /// The buffer with zeros as the padding of this axis.
    pub(super) fn zeroed(&self, x: &Value, axis: usize) -> Result<Value> {
        if self.b.is_cache_axis(x, axis) { self.buffer(x) } else { self.masked(x, [axis], 0) }
    }

    /// Attention to padded keys. Its mask hides the padding, since TensorRT's key lengths are unreliable.
    pub(super) fn attention(&self, kind: LayerKind, inputs: &[Option<&Value>]) -> Result<Value> {
        let (b, LayerKind::Attention { causal, zeroes_nan }) = (self.b, kind) else {
            unreachable!("it is an attention")
        };
        let [query, key, value] = [0, 1, 2].map(|at| inputs[at].expect("the rules require it"));
        let ([.., tokens, _], keys) = (query.dims::<4>()?, &key.shape[2]);
        let (scores, dtype) = ([1.into(), 1.into(), tokens.clone(), keys.clone()], query.dtype);
        let is_allowed = |lookahead: Dim| {
            let [queries, keys] = [2, 3].map(|axis| b.positions(&scores, axis, DType::Int64));
            b.at_most(keys?, b.add(queries?, lookahead)?)
        };
        let mut mask = match (inputs.get(3).copied().flatten(), causal) {
            (Some(mask), _) => mask.clone(),
            (None, CausalMaskKind::None) => b.full(&[1, 1, 1, 1].map(Dim::from), dtype, 0)?,
            (None, CausalMaskKind::UpperLeft) => is_allowed(0.into())?,
            (None, CausalMaskKind::LowerRight) => is_allowed(keys - &tokens)?,
        };
        if mask.dtype == DType::Bool {
            mask = b.select(&mask, Value::number(dtype, 0.0), f64::NEG_INFINITY)?;
        }
        let mask = b.expand(&mask, std::slice::from_ref(keys))?;
        let operands = [
            self.buffer(query)?,
            self.zeroed(key, 2)?,
            self.zeroed(value, 2)?,
            self.masked(&mask, [3], f64::NEG_INFINITY)?,
        ];
        b.layer(
            LayerKind::Attention { causal: CausalMaskKind::None, zeroes_nan },
            &operands.each_ref(),
        )
    }
}
