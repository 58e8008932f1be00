//! Sums up what quantization did.

use std::collections::{HashMap, HashSet};

use trtforge_layers::ElementWiseOperation::Sum;
use trtforge_layers::{Architecture, Layer, LayerKind, Network, Origins, Release, TensorId};
use trtforge_passes::quantization::{Format, Scheme};

use super::Quantization;
use crate::compile::measure::Measurement;
use crate::reports::{QuantizationReport, WideGroup};
use crate::{Segment, Settings};

/// Each matmul and convolution that has quantized weights, with its scheme.
pub(crate) fn quantized_layers(network: &Network) -> Vec<(&Layer, Scheme)> {
    let origins = Origins::of(network);
    let producer = |id: Option<TensorId>| origins.producer(id?);
    // Weights may have a zero point added.
    let format = |id: Option<TensorId>, is_weights: bool| {
        let passes_on = |layer: &&Layer| {
            matches!(layer.kind, LayerKind::Shuffle(_))
                || (is_weights && layer.kind == LayerKind::ElementWise(Sum))
        };
        let mut before =
            std::iter::successors(producer(id), |layer| producer(*layer.inputs.first()?));
        let layer = before.find(|layer| !passes_on(layer))?;
        let codes = layer
            .inputs
            .first()
            .copied()?
            .filter(|_| matches!(layer.kind, LayerKind::Dequantize { .. }))?;
        Format::of(network[codes].dtype)
    };
    let scheme = |layer: &Layer| {
        Some(Scheme {
            format: format(*layer.inputs.get(1)?, true)?,
            has_activations: format(layer.inputs[0], false).is_some(),
            has_small_blocks: false,
        })
    };
    let products = network.layers.iter().filter(|layer| layer.kind.is_product());
    products.filter_map(|layer| Some((layer, scheme(layer)?))).collect()
}

fn why_not_accelerated(layer: &Layer, scheme: Scheme, release: Release) -> Option<&'static str> {
    let is_rtx = release == Release::Rtx1_7;
    match (scheme.format, scheme.has_activations) {
        (_, false) => Some(
            "quantized weights alone save memory and its traffic, and the arithmetic stays in floats",
        ),
        (Format::Int8, _) if is_rtx => Some(
            "TensorRT-RTX accelerates int8 for weights only; int8 activations pay on TensorRT 10 and 11",
        ),
        (Format::Fp8, _) if is_rtx && matches!(layer.kind, LayerKind::Convolution(_)) => {
            Some("TensorRT-RTX accelerates fp8 for matmuls, and not for convolutions")
        }
        _ => None,
    }
}

impl QuantizationReport {
    pub(crate) fn new(
        (measurement, quantization): (&Measurement, &Quantization),
        segments: &[Segment],
        settings: &Settings,
    ) -> Self {
        let mut report = Self {
            error: quantization.error,
            max_error: settings.max_error(),
            set_aside: measurement.set_aside.len(),
            cached: measurement.is_cached,
            ..Self::default()
        };
        for segment in segments {
            report.add(segment, settings.target.release);
        }
        for widened in &quantization.widened {
            let kind = widened.scheme.map_or("floats".into(), |scheme| scheme.to_string());
            let reason = if widened.is_reached {
                "they harm the outputs most"
            } else {
                "no sample reaches them"
            };
            match report
                .kept_wide
                .iter_mut()
                .find(|group| group.kind == kind && group.reason == reason)
            {
                Some(group) => group.nodes.extend(widened.nodes.clone()),
                None => report.kept_wide.push(WideGroup {
                    kind,
                    reason: reason.into(),
                    nodes: widened.nodes.clone(),
                }),
            }
        }
        report
    }

    fn add(&mut self, segment: &Segment, release: Release) {
        let (network, quantized) = (&segment.network, quantized_layers(&segment.network));
        let schemes: HashMap<_, _> =
            quantized.iter().map(|(layer, scheme)| (layer.outputs[0], *scheme)).collect();
        for (layer, flops) in segment.product_flops() {
            let scheme = schemes.get(&layer.outputs[0]).copied();
            let name = scheme
                .map_or(network[layer.outputs[0]].dtype.to_string(), |scheme| scheme.to_string());
            let total = self.flops.entry(name).or_default();
            *total = total.saturating_add(flops);
            let reason = scheme
                .and_then(|scheme| why_not_accelerated(layer, scheme, release))
                .map(String::from);
            self.not_accelerated
                .extend(reason.filter(|reason| !self.not_accelerated.contains(reason)));
        }
        let mut seen = HashSet::new();
        for weights in
            network.weights().filter(|weights| seen.insert(weights.reshaped(&[weights.len()])))
        {
            *self.weight_bytes.entry(weights.dtype().to_string()).or_default() +=
                weights.size() as u64;
        }
        self.oldest_gpu = self.oldest_gpu.max(Some(Architecture::oldest_for(network)));
    }
}
