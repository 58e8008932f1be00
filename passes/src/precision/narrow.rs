//! Gives each layer its chosen type. A 16-bit result is widened again at once, so that every replacement
//! keeps its type. A 16-bit reader takes the result before that, and the unread casts are dead code.

use rustc_hash::FxHashMap;
use trtforge_layers::{Network, Shuffle, TensorId};

use super::choose::Choice;
use super::masks::fit_mask;
use super::{Policy, TypePlan};
use crate::quantization::{Quantizer, SMALLEST_SCALE};
use crate::rewrite::prelude::*;

/// A 16-bit tensor that holds its values times `2^exponent`.
#[derive(Clone)]
struct ScaledTensor {
    narrow: Value,
    exponent: i32,
}

/// Converts between float32 tensors and the 16-bit ones that stand for them.
pub(super) struct Narrowing<'p> {
    pub policy: &'p Policy,
    /// For each float32 tensor that is widened from 16 bits, its source.
    sources: FxHashMap<TensorId, ScaledTensor>,
}

impl Narrowing<'_> {
    /// Scales in float32, where that neither overflows nor rounds. Other types stay.
    pub fn narrow(&self, b: &Builder, x: &Value, exponent: i32) -> Result<Value> {
        match x.tensor_id().and_then(|id| self.sources.get(&id)) {
            Some(source) if source.exponent == exponent => Ok(source.narrow.clone()),
            _ if x.dtype() != DType::Float32 => Ok(x.clone()),
            _ if let Some(weights) = self.narrow_int4(b, x, exponent)? => Ok(weights),
            _ => b.cast(&b.mul(x, 2f64.powi(exponent))?, self.policy.dtype),
        }
    }

    /// Int4 weights get 16-bit scales, since a cast after them would expand them in each run.
    fn narrow_int4(&self, b: &Builder, x: &Value, exponent: i32) -> Result<Option<Value>> {
        let to = self.policy.dtype;
        match b.producer(x) {
            Some((LayerKind::Shuffle(Shuffle { first: None, second: None, .. }), inputs))
                if inputs[0].rank() == 2 =>
            {
                self.narrow_int4(b, &inputs[0], exponent)?
                    .map(|matrix| b.reshape(&matrix, x.shape()))
                    .transpose()
            }
            Some((LayerKind::Dequantize { axis, .. }, inputs))
                if inputs[0].dtype() == DType::Int4 =>
            {
                let Some(scales) = inputs[1].constant() else { return Ok(None) };
                let scale = |scale: &f32| {
                    (scale.abs() * 2f32.powi(exponent)).max(SMALLEST_SCALE).copysign(*scale)
                };
                let scales = Tensor::from_f32(
                    to,
                    scales.shape(),
                    scales.to_f32().iter().map(scale).collect(),
                );
                b.beside(x, || {
                    b.emit(LayerKind::Dequantize { axis, to }, &[&inputs[0], &scales.into()])
                })
                .map(Some)
            }
            _ => Ok(None),
        }
    }

    fn widen(&mut self, b: &Builder, narrow: Value, exponent: i32) -> Result<Value> {
        let wide = b.mul(b.cast(&narrow, DType::Float32)?, 2f64.powi(-exponent))?;
        self.sources.extend(wide.tensor_id().map(|id| (id, ScaledTensor { narrow, exponent })));
        Ok(wide)
    }
}

/// `network` is the one that the rule is applied to. Bounds need its float weights, so a layer is
/// quantized only as it gets its type.
pub(crate) fn narrow<'r>(
    network: &Network,
    plan: &'r TypePlan,
    mut quantizer: Option<Quantizer<'r>>,
) -> Rule<'r> {
    let TypePlan { policy, sizes, choices } = plan;
    let mask_size = |layer: &Layer| layer.inputs.get(3).copied().flatten().map(|mask| sizes[mask]);
    let mask_sizes: Vec<_> = network.layers.iter().map(mask_size).collect();
    let mut narrowing = Narrowing { policy, sources: FxHashMap::default() };
    let replace = move |m: &Match, b: &Builder| {
        let (mut layer, choice) = (m.layer.clone(), choices[m.index]);
        let mut quantized = |layer: &Layer| {
            quantizer
                .as_mut()
                .map_or(Ok(None), |quantizer| quantizer.replace(m, b, layer, choice.scaling()))
        };
        let Choice::Narrow(exponents, _) = choice else {
            let read = layer.inputs.first().and_then(|id| narrowing.sources.get(&(*id)?));
            return match read.filter(|_| layer.kind == LayerKind::Shape) {
                Some(source) => b.like(&layer, &[(0, &source.narrow)]),
                None => Ok(quantized(&layer)?.unwrap_or(m.result.clone())),
            };
        };
        let mut inputs: Vec<_> = layer.inputs.iter().map(|id| id.map(|id| b.value(id))).collect();
        if let (LayerKind::Attention { .. }, Some(size), [Some(query), _, _, Some(mask)]) =
            (&layer.kind, mask_sizes[m.index], &mut inputs[..])
        {
            (*query, *mask) = fit_mask(
                b,
                &narrowing,
                &narrowing.narrow(b, query, exponents.of_input(0))?,
                mask,
                size,
            )?;
        }
        for (index, (id, input)) in layer.inputs.iter_mut().zip(inputs).enumerate() {
            let narrow = input
                .map(|input| b.tensor(&narrowing.narrow(b, &input, exponents.of_input(index))?));
            *id = narrow.transpose()?;
        }
        let weights = match &mut layer.kind {
            LayerKind::Convolution(layer) | LayerKind::Deconvolution(layer) => {
                vec![&mut layer.kernel, &mut layer.bias]
            }
            LayerKind::Scale { scale, shift, .. } => vec![scale, shift],
            _ => Vec::new(),
        };
        for (weights, index) in weights.into_iter().zip(1..) {
            let narrow =
                |weights: Tensor| narrowing.narrow(b, &weights.into(), exponents.of_input(index));
            *weights = weights
                .take()
                .map(narrow)
                .transpose()?
                .and_then(|narrow| narrow.constant().cloned());
        }
        let result = quantized(&layer)?.map_or_else(|| b.like(&layer, &[]), Ok)?;
        if m.result.dtype() == DType::Float32 {
            narrowing.widen(b, result, exponents.result)
        } else {
            Ok(result)
        }
    };
    rule("compute in 16 bits", Pattern::Any, replace)
}
