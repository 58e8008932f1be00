//! Puts a plan's quantized weights, and Quantize and Dequantize layers, into a network.

use rustc_hash::{FxHashMap, FxHashSet};
use trtforge_layers::ElementWiseOperation::{self, Prod, Sub, Sum};
use trtforge_layers::{GatherMode, Layer, LayerKind, MatrixOperation, Network, Release, TensorId};
use trtforge_tensor::{DType, Dim, Tensor};

use super::plan::{Activations, Quantized};
use super::sites::Role;
use super::{Format, Plan, Site, Sites};
use crate::Options;
use crate::edit::Editor;
use crate::precision::{Held, Holdings};

/// Float16's smallest number, to which a smaller scale is raised.
const SMALLEST_SCALE: f32 = 1.0 / (1 << 24) as f32;
/// Below this, a float16 scale has too few digits for the weights that matter most.
const SMALLEST_LEADING_SCALE: f32 = 64.0 * SMALLEST_SCALE;

impl Sites {
    /// Quantizes a network in its own types, to measure what that costs.
    pub fn simulate(&self, network: &mut Network, plan: &Plan) {
        self.insert(network, plan, &Holdings::default(), &Options::default());
    }

    /// The tensors in loops that several sites read. The builder fails to merge such matmuls if it
    /// sees that their weights alone are quantized, so zeros are added to those.
    fn siblings_in_loops(&self, network: &Network) -> FxHashSet<TensorId> {
        let mut inside = FxHashSet::<TensorId>::default();
        for layer in network
            .layers
            .iter()
            .filter(|layer| !matches!(layer.kind, LayerKind::LoopOutput { .. }))
        {
            let starts =
                matches!(layer.kind, LayerKind::Recurrence(_) | LayerKind::Iterator { .. });
            if starts || layer.inputs.iter().flatten().any(|id| inside.contains(id)) {
                inside.extend(&layer.outputs);
            }
        }
        let mut read = FxHashSet::default();
        let is_inside = |site: &&Site| inside.contains(&site.result);
        self.0
            .iter()
            .filter(is_inside)
            .map(|site| site.input)
            .filter(|&id| !read.insert(id))
            .collect()
    }

    /// `holdings` tells what the choice of precisions has made of each site.
    pub(crate) fn insert(
        &self,
        network: &mut Network,
        plan: &Plan,
        holdings: &Holdings,
        options: &Options,
    ) -> bool {
        let sites: FxHashMap<_, _> =
            self.0.iter().filter_map(|site| Some((site.result, (site, plan.get(site)?)))).collect();
        let is_of_interest = |layer: &Layer| {
            layer.kind == LayerKind::ElementWise(Sum)
                || layer.outputs.first().is_some_and(|id| sites.contains_key(id))
        };
        let in_loops = self.siblings_in_loops(network);
        let mut inputs = FxHashMap::default();
        Editor::new(network).replace_layers(is_of_interest, |editor, layer| {
            let Some(&(site, quantized)) = sites.get(&layer.outputs[0]) else {
                return skip_connection(editor, layer, &inputs);
            };
            let held = holdings.get(&site.result).copied().unwrap_or_default();
            let dtype = editor.network[site.result].dtype;
            let hides_weights = options.is_plain || in_loops.contains(&site.input);
            let mut writer =
                Writer { editor, site, quantized, held, dtype, scale_type: dtype, hides_weights };
            // The builder warns of each 16-bit scale of a convolution. ONNX ties a scale's type to the result's.
            let is_convolution = matches!(site.role, Role::Convolution { .. });
            if (is_convolution || !writer.are_scales_in_range())
                && !matches!(options.target.release, Release::Parser(_))
            {
                writer.scale_type = DType::Float32;
            }
            (writer.are_scales_in_range() && (plan.is_measured || !held.needs_digits))
                .then(|| writer.layer(layer, &mut inputs))
        })
    }
}

/// An activation after its Quantize and Dequantize layers.
struct Input<'p> {
    tensor: TensorId,
    activations: &'p Activations,
}

/// By the float tensor, and by whether convolutions read it.
type Inputs<'p> = FxHashMap<(TensorId, bool), Input<'p>>;

/// A residual sum reads the quantized tensor that its block's convolutions read. TensorRT then fuses
/// the sum, and writes no float copy of that tensor.
fn skip_connection(editor: &mut Editor, sum: &Layer, inputs: &Inputs) -> Option<TensorId> {
    let &[Some(a), Some(b)] = &sum.inputs[..] else { return None };
    let is_convolved = |id| {
        editor.producer(id).is_some_and(|layer| matches!(layer.kind, LayerKind::Convolution(_)))
    };
    let skip = |place: usize, x, other| {
        Some((place, inputs.get(&(x, true)).filter(|_| is_convolved(other))?))
    };
    let (place, Input { tensor, activations }) = skip(0, a, b).or_else(|| skip(1, b, a))?;
    let restored = match &activations.factors {
        Some(factors) => by_channel(
            editor,
            Prod,
            *tensor,
            1,
            factors.iter().map(|factor| factor.recip()).collect(),
        ),
        None => *tensor,
    };
    Some(editor.repeat(sum, place, restored))
}

/// Combines each channel along an axis with its number.
fn by_channel(
    editor: &mut Editor,
    operation: ElementWiseOperation,
    x: TensorId,
    axis: usize,
    numbers: Vec<f32>,
) -> TensorId {
    let mut shape = vec![1; editor.shape(x).len()];
    shape[axis] = numbers.len();
    let numbers = editor.constant(Tensor::from_f32(editor.network[x].dtype, &shape, numbers));
    editor.add(LayerKind::ElementWise(operation), &[x, numbers])
}

fn times_power_of_two(numbers: &[f32], exponent: i32) -> Vec<f32> {
    numbers.iter().map(|number| number * 2f32.powi(exponent)).collect()
}

/// Writes one site's layers.
struct Writer<'w, 'n, 'p> {
    editor: &'w mut Editor<'n>,
    site: &'w Site,
    quantized: &'p Quantized,
    held: Held,
    /// The type that the layer computes in.
    dtype: DType,
    scale_type: DType,
    /// See [`Sites::siblings_in_loops`].
    hides_weights: bool,
}

impl<'p> Writer<'_, '_, 'p> {
    fn exponents(&self) -> [i32; 2] {
        let [first, second] = self.held.exponents;
        if self.site.role == Role::Table { [0, first] } else { [first, second] }
    }

    fn are_scales_in_range(&self) -> bool {
        let Quantized { scales, unit, activations, .. } = self.quantized;
        let leading = unit.unwrap_or_else(|| scales.to_f32().iter().copied().fold(0.0, f32::max));
        let scales = [activations.as_ref().map(|activations| activations.scale), Some(leading)];
        let fits = |(scale, exponent): (Option<f32>, i32)| {
            scale.is_none_or(|scale| scale * 2f32.powi(exponent) >= SMALLEST_LEADING_SCALE)
        };
        self.scale_type != DType::Float16 || scales.into_iter().zip(self.exponents()).all(fits)
    }

    fn scales(&mut self, shape: &[usize], scales: &[f32], exponent: i32) -> TensorId {
        let (factor, smallest) = (
            2f32.powi(exponent),
            if self.scale_type == DType::Float16 { SMALLEST_SCALE } else { 0.0 },
        );
        let scales = scales.iter().map(|scale| (scale * factor).max(smallest)).collect();
        self.editor.constant(Tensor::from_f32(self.scale_type, shape, scales))
    }

    fn dequantize(&mut self, x: TensorId, scales: TensorId, axis: Option<usize>) -> TensorId {
        self.editor.add(LayerKind::Dequantize { axis, to: self.dtype }, &[x, scales])
    }

    /// Each site gets layers of its own, which the builder needs. It stores equal constants once.
    fn weights(&mut self, shape: &[usize]) -> TensorId {
        let Quantized { scheme, is_width_first, codes, scales, unit, .. } = self.quantized;
        let (exponent, depth_axis) = (self.exponents()[1], usize::from(*is_width_first));
        let (scales, axis) = match (unit, scheme.format.block()) {
            (Some(unit), _) => {
                let multiples = scales.to_f32().iter().map(|scale| scale / unit).collect();
                let multiples = self.editor.constant(Tensor::from_f32(
                    DType::Float8E4M3Fn,
                    scales.shape(),
                    multiples,
                ));
                let unit = self.scales(&[], &[*unit], exponent);
                (self.dequantize(multiples, unit, None), depth_axis)
            }
            (None, Some(_)) => {
                (self.scales(scales.shape(), &scales.to_f32(), exponent), depth_axis)
            }
            (None, None) => {
                (self.scales(&[scales.len()], &scales.to_f32(), exponent), 1 - depth_axis)
            }
        };
        let codes = self.editor.constant(codes.reshaped(shape));
        self.dequantize(codes, scales, Some(axis))
    }

    fn activation(&mut self, x: TensorId, inputs: &mut Inputs<'p>) -> TensorId {
        let Some(activations) = &self.quantized.activations else { return x };
        let key = (x, self.site.role != Role::Matmul);
        if let Some(input) = inputs.get(&key).filter(|input| input.activations == activations) {
            return input.tensor;
        }
        let (axis, format) = (self.site.channel_axis(), self.quantized.scheme.format);
        let offsets = activations
            .offsets
            .as_deref()
            .map(|offsets| times_power_of_two(offsets, self.exponents()[0]));
        let x = offsets.map_or(x, |offsets| by_channel(self.editor, Sub, x, axis, offsets));
        let x = activations
            .factors
            .clone()
            .map_or(x, |factors| by_channel(self.editor, Prod, x, axis, factors));
        let scale = self.scales(&[], &[activations.scale], self.exponents()[0]);
        let tensor = if format == Format::Nvfp4 {
            // The layer takes at most three axes, and the builder fails on some that are dynamic.
            let rows = self.editor.as_matrix(x);
            let results = self
                .editor
                .add_with_outputs(LayerKind::DynamicQuantize { axis: 1 }, &[rows, scale]);
            let scales = self.dequantize(results[1], scale, None);
            self.dequantize(results[0], scales, Some(1))
        } else {
            let codes = self
                .editor
                .add(LayerKind::Quantize { axis: None, to: format.dtype() }, &[x, scale]);
            self.dequantize(codes, scale, None)
        };
        inputs.insert(key, Input { tensor, activations });
        tensor
    }

    fn layer(&mut self, layer: &Layer, inputs: &mut Inputs<'p>) -> TensorId {
        let (matrix, first) =
            (self.quantized.codes.shape(), layer.inputs[0].expect("it is required"));
        let terms =
            times_power_of_two(&self.quantized.bias_correction, self.exponents().iter().sum());
        let (kind, operands) = match layer.kind.clone() {
            LayerKind::Convolution(mut convolution) => {
                let channels = self.site.channels() / convolution.groups;
                let shape = [&[self.site.width, channels], &convolution.window.size[..]].concat();
                convolution.kernel = None;
                if let Some(bias) = convolution.bias.as_mut().filter(|_| !terms.is_empty()) {
                    let sums =
                        bias.to_f32().iter().zip(&terms).map(|(bias, term)| bias + term).collect();
                    *bias = Tensor::from_f32(bias.dtype(), bias.shape(), sums);
                }
                (
                    LayerKind::Convolution(convolution),
                    [self.activation(first, inputs), self.weights(&shape)],
                )
            }
            LayerKind::MatrixMultiply(..) => return self.matmul(first, terms, inputs),
            gather if self.quantized.is_width_first => {
                (gather, [self.weights(matrix), self.site.input])
            }
            _ => {
                let kind = LayerKind::Gather { mode: GatherMode::Default, axis: 1, batch_dims: 0 };
                let table = self.weights(matrix);
                let columns = self.editor.add(kind, &[table, self.site.input]);
                let order: Vec<_> = (1..self.editor.shape(columns).len()).chain([0]).collect();
                return self.editor.transpose(columns, &order);
            }
        };
        let ty = self.editor.network[layer.outputs[0]].clone();
        self.editor.add_typed(kind, operands.map(Some).into(), ty)
    }

    fn matmul(&mut self, x: TensorId, terms: Vec<f32>, inputs: &mut Inputs<'p>) -> TensorId {
        let (matrix, x) = (self.quantized.codes.shape(), self.activation(x, inputs));
        let (mut weights, rank) = (self.weights(matrix), self.editor.shape(x).len());
        if self.hides_weights && self.quantized.activations.is_none() {
            let zeros = vec![0.0; matrix[1]];
            weights = by_channel(self.editor, Sum, weights, 1, zeros);
        }
        if rank > 2 {
            let dims: Vec<_> =
                vec![1; rank - 2].iter().chain(matrix).map(|&length| Dim::from(length)).collect();
            weights = self.editor.reshape(weights, &dims, None);
        }
        let right = if self.quantized.is_width_first {
            MatrixOperation::Transpose
        } else {
            MatrixOperation::None
        };
        let mut result =
            self.editor.add(LayerKind::MatrixMultiply(MatrixOperation::None, right), &[x, weights]);
        let shape = self.editor.shape(self.site.result).to_vec();
        if shape.len() > rank {
            result = self.editor.reshape(result, &shape, None);
        }
        if !terms.is_empty() && self.takes_a_term() {
            result = by_channel(self.editor, Sum, result, shape.len() - 1, terms);
        }
        result
    }

    /// A matmul with no bias gets one only for offsets. A small correction is not worth it.
    fn takes_a_term(&self) -> bool {
        let next = self
            .editor
            .sole_reader(self.site.result)
            .filter(|next| next.kind == LayerKind::ElementWise(Sum));
        next.is_some_and(|sum| self.editor.with_constant(sum).is_some())
            || self
                .quantized
                .activations
                .as_ref()
                .is_some_and(|activations| activations.offsets.is_some())
    }
}
