//! Asks TensorRT to sum float16 products in float32, as the evaluator does.

use std::collections::{HashMap, HashSet};

use trtforge_tensor::{DType, Dim};

use crate::{Layer, LayerKind, Network, Origins, TensorId, TensorType};

impl Network {
    /// The same network, in which each float16 matmul and convolution has its operands cast up and its result
    /// cast down. TensorRT takes that form for float16 operands with float32 sums, and keeps float16 weights.
    /// Bfloat16 always has such sums.
    pub fn with_float32_sums(&self, in_convolutions: bool) -> Self {
        let (origins, mut wide) = (Origins::of(self), Self { layers: Vec::new(), ..self.clone() });
        // A cast would part quantized operands from their matmul.
        let is_dequantized = |id: TensorId| {
            let mut before = std::iter::successors(origins.producer(id), |layer| {
                origins.producer(layer.operands().next()?)
            });
            let source = before.find(|layer| {
                !matches!(layer.kind, LayerKind::Shuffle(_) | LayerKind::ElementWise(_))
            });
            source.is_some_and(|layer| matches!(layer.kind, LayerKind::Dequantize { .. }))
        };
        let convolutions =
            if in_convolutions { self.convolutions_to_ask() } else { HashSet::new() };
        for (index, layer) in self.layers.iter().enumerate() {
            let is_asked = (matches!(layer.kind, LayerKind::MatrixMultiply(..))
                || convolutions.contains(&index))
                && self[layer.outputs[0]].dtype == DType::Float16
                && !layer.operands().any(is_dequantized);
            match is_asked {
                true => wide.add_widened(layer.clone()),
                false => wide.layers.push(layer.clone()),
            }
        }
        wide
    }

    /// The builder really computes a convolution in float32 if it shares its input's cast with another layer, or
    /// if the ranges fix one of its dynamic dimensions. Of those that share an input, the largest window is asked.
    fn convolutions_to_ask(&self) -> HashSet<usize> {
        let (mut largest, mut others) = (HashMap::new(), HashSet::new());
        for (index, layer) in self.layers.iter().enumerate() {
            match &layer.kind {
                LayerKind::Convolution(convolution) | LayerKind::Deconvolution(convolution) => {
                    let (input, taps) = (
                        layer.operands().next(),
                        convolution.window.size.iter().product::<usize>(),
                    );
                    let varying = |id: TensorId| {
                        self[id]
                            .shape
                            .iter()
                            .filter(|dim| dim.bounds().min < dim.bounds().max)
                            .count()
                    };
                    if input.map(varying) == Some(varying(layer.outputs[0])) {
                        let known = largest.entry(input).or_insert((taps, index));
                        *known = (taps, index).max(*known);
                    }
                }
                LayerKind::Cast(DType::Float32) | LayerKind::MatrixMultiply(..) => {
                    others.extend(layer.inputs.clone())
                }
                _ => {}
            }
        }
        largest
            .into_iter()
            .filter(|(input, _)| !others.contains(input))
            .map(|(_, (_, index))| index)
            .collect()
    }

    fn add(
        &mut self,
        like: &Layer,
        kind: LayerKind,
        input: Option<TensorId>,
        ty: TensorType,
    ) -> TensorId {
        let (inputs, output) = (input.into_iter().map(Some).collect(), self.add_tensor(ty));
        self.layers.push(Layer {
            kind,
            inputs,
            outputs: vec![output],
            source: like.source.clone(),
        });
        output
    }

    fn add_widened(&mut self, mut layer: Layer) {
        let (original, result) = (layer.clone(), layer.outputs[0]);
        let channels =
            |id: TensorId| self[id].shape.get(1).and_then(Dim::fixed).unwrap_or(0) as usize;
        let (inputs, is_transposed) = (
            layer.inputs[0].map_or(0, channels),
            matches!(layer.kind, LayerKind::Deconvolution(_)),
        );
        if let LayerKind::Convolution(convolution) | LayerKind::Deconvolution(convolution) =
            &mut layer.kind
        {
            let (outputs, groups) = (convolution.output_channels, convolution.groups);
            let channels =
                if is_transposed { [inputs, outputs / groups] } else { [outputs, inputs / groups] };
            let kernel = convolution
                .kernel
                .take()
                .map(|kernel| kernel.reshaped(&[&channels[..], &convolution.window.size].concat()));
            if let Some(kernel) = kernel {
                layer.inputs.resize(layer.inputs.len().max(2), None);
                let ty = TensorType::of(&kernel);
                layer.inputs[1] = Some(self.add(&original, LayerKind::Constant(kernel), None, ty));
            }
            convolution.bias = convolution.bias.take().map(|bias| bias.cast(DType::Float32));
        }
        let widened = |network: &Self, id: TensorId| TensorType {
            dtype: DType::Float32,
            ..network[id].clone()
        };
        for input in layer.inputs.iter_mut().flatten() {
            *input = self.add(
                &original,
                LayerKind::Cast(DType::Float32),
                Some(*input),
                widened(self, *input),
            );
        }
        let sums = self.add_tensor(widened(self, result));
        self.layers.push(Layer { outputs: vec![sums], ..layer });
        self.layers.push(Layer {
            kind: LayerKind::Cast(DType::Float16),
            inputs: vec![Some(sums)],
            ..original
        });
    }
}
