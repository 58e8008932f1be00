//! Puts a plan's quantized weights, and Quantize and Dequantize layers, into a network.

use rustc_hash::FxHashMap;
use trtforge_layers::{ElementWiseOperation, GatherMode, Network, Release, TensorId};

use super::plan::{Activations, Quantized};
use super::sites::Role;
use super::{Format, Plan, Site, Sites};
use crate::PassError;
use crate::precision::Scaling;
use crate::rewrite::Graph;
use crate::rewrite::prelude::*;

/// Float16's smallest number, to which a smaller scale is raised.
pub(crate) const SMALLEST_SCALE: f32 = 1.0 / (1 << 24) as f32;
/// Below this, a float16 scale has too few digits for the weights that matter most.
const SMALLEST_LEADING_SCALE: f32 = 64.0 * SMALLEST_SCALE;

impl Sites {
    /// Quantizes the network of these sites in its own types, to measure what that costs.
    pub fn simulate(
        &self,
        network: &mut Network,
        plan: &Plan,
    ) -> std::result::Result<(), PassError> {
        let mut quantizer = Quantizer::new(self, plan, Release::default());
        let quantize = rule("quantize", Pattern::Any, |m, b| {
            Ok(quantizer.replace(m, b, &m.layer, Scaling::default())?.unwrap_or(m.result.clone()))
        });
        Graph::rewrite(network, "precision", [quantize]).map(drop)
    }
}

pub(crate) struct Quantizer<'p> {
    /// By the index of the layer.
    sites: FxHashMap<usize, (Site, &'p Quantized)>,
    is_measured: bool,
    release: Release,
    /// For each input of a convolution, the same after its Quantize and Dequantize layers.
    convolved: FxHashMap<TensorId, (Value, &'p Activations, Site)>,
}

impl<'p> Quantizer<'p> {
    pub fn new(sites: &Sites, plan: &'p Plan, release: Release) -> Self {
        let sites =
            sites.0.iter().filter_map(|site| Some((site.layer, (site.clone(), plan.get(site)?))));
        Self {
            sites: sites.collect(),
            is_measured: plan.is_measured,
            release,
            convolved: FxHashMap::default(),
        }
    }

    /// The quantized form of the matched layer, if it has one. `layer` is that layer in its chosen type.
    pub fn replace(
        &mut self,
        m: &Match,
        b: &Builder,
        layer: &Layer,
        scaling: Scaling,
    ) -> Result<Option<Value>> {
        let Some((site, quantized)) = self.sites.get(&m.index) else {
            return self.skip_connection(m, b, layer);
        };
        let dtype = m.graph.input(layer, 0).dtype();
        let [first, second] = scaling.exponents;
        let exponents = if site.role == Role::Table { [0, first] } else { [first, second] };
        let mut writer = Writer { b, site, quantized, exponents, dtype, scale_type: dtype };
        // The builder warns of each 16-bit scale of a convolution. ONNX ties a scale's type to the result's.
        let is_convolution = matches!(site.role, Role::Convolution { .. });
        if (is_convolution || !writer.are_scales_in_range())
            && !matches!(self.release, Release::Parser(_))
        {
            writer.scale_type = DType::Float32;
        }
        if !writer.are_scales_in_range() || (scaling.needs_digits && !self.is_measured) {
            return Ok(None);
        }
        let (first, terms) = (
            m.graph.input(layer, 0),
            times_power_of_two(&quantized.bias_correction, exponents.iter().sum()),
        );
        Ok(Some(match layer.kind.clone() {
            LayerKind::Convolution(mut convolution) => {
                let x = writer.activation(first.clone())?;
                self.convolved.extend(first.tensor_id().zip(
                    quantized.activations.as_ref().map(|known| (x.clone(), known, site.clone())),
                ));
                let shape = [
                    &[site.width, site.channels() / convolution.groups],
                    &convolution.window.size[..],
                ]
                .concat();
                convolution.kernel = None;
                if let Some(bias) = convolution.bias.as_mut().filter(|_| !terms.is_empty()) {
                    let sums =
                        bias.to_f32().iter().zip(&terms).map(|(bias, term)| bias + term).collect();
                    *bias = Tensor::from_f32(bias.dtype(), bias.shape(), sums);
                }
                let kind = LayerKind::Convolution(convolution);
                b.like(&Layer { kind, ..layer.clone() }, &[(0, &x), (1, &writer.weights(&shape)?)])?
            }
            LayerKind::MatrixMultiply(..) => writer.matmul(m, first, terms)?,
            _ if quantized.is_width_first => {
                b.like(layer, &[(0, &writer.weights(quantized.codes.shape())?)])?
            }
            _ => {
                let kind = LayerKind::Gather { mode: GatherMode::Default, axis: 1, batch_dims: 0 };
                let columns = b.emit(
                    kind,
                    &[&writer.weights(quantized.codes.shape())?, &m.graph.input(layer, 1)],
                )?;
                b.move_axis(&columns, 0, columns.rank() - 1)?
            }
        }))
    }

    /// A residual sum reads the quantized tensor that its block's convolutions read. TensorRT then fuses
    /// the sum, and writes no float copy of that tensor.
    fn skip_connection(&self, m: &Match, b: &Builder, sum: &Layer) -> Result<Option<Value>> {
        let skip = |place: usize| {
            let other = m.graph.producer(&m.graph.input(sum, 1 - place))?;
            let quantized = self.convolved.get(&sum.inputs[place]?)?;
            matches!(other.kind, LayerKind::Convolution(_)).then_some((place, quantized))
        };
        let found = (sum.kind == LayerKind::ElementWise(Sum)).then(|| skip(0).or_else(|| skip(1)));
        let Some((place, (x, activations, site))) = found.flatten() else { return Ok(None) };
        let inverses = activations.factors.iter().flatten().map(|factor| factor.recip()).collect();
        b.like(
            sum,
            &[(
                place,
                &by_channel(b, Prod, x.clone(), 1, inverses, (site, "inverses", site.input))?,
            )],
        )
        .map(Some)
    }
}

/// Combines each channel along an axis with its number, if there are any.
fn by_channel(
    b: &Builder,
    operation: ElementWiseOperation,
    x: Value,
    axis: usize,
    numbers: Vec<f32>,
    (site, purpose, owner): (&Site, &str, TensorId),
) -> Result<Value> {
    if numbers.is_empty() {
        return Ok(x);
    }
    let numbers = site.calibrated(Tensor::vector(numbers).cast(x.dtype()), (purpose, owner));
    let numbers = b.along(&numbers.into(), axis, x.rank())?;
    b.emit(LayerKind::ElementWise(operation), &[&x, &numbers])
}

fn times_power_of_two(numbers: &[f32], exponent: i32) -> Vec<f32> {
    numbers.iter().map(|number| number * 2f32.powi(exponent)).collect()
}

/// Writes one site's layers.
struct Writer<'w> {
    b: &'w Builder,
    site: &'w Site,
    quantized: &'w Quantized,
    /// The activation and the weights are multiplied by these powers of two.
    exponents: [i32; 2],
    /// The type that the layer computes in.
    dtype: DType,
    scale_type: DType,
}

impl Writer<'_> {
    fn are_scales_in_range(&self) -> bool {
        let Quantized { scales, unit, .. } = self.quantized;
        let leading = unit.unwrap_or_else(|| scales.to_f32().iter().copied().fold(0.0, f32::max));
        let scales = [self.quantized.scale_for(self.site), Some(leading)];
        let fits = |(scale, exponent): (Option<f32>, i32)| {
            scale.is_none_or(|scale| scale * 2f32.powi(exponent) >= SMALLEST_LEADING_SCALE)
        };
        self.scale_type != DType::Float16 || scales.into_iter().zip(self.exponents).all(fits)
    }

    fn scales(&self, shape: &[usize], scales: &[f32], exponent: i32) -> Tensor {
        let smallest = if self.scale_type == DType::Float16 { SMALLEST_SCALE } else { 0.0 };
        let scales =
            scales.iter().map(|scale| (scale * 2f32.powi(exponent)).max(smallest)).collect();
        Tensor::from_f32(self.scale_type, shape, scales)
    }

    fn dequantize(&self, x: &Value, scales: &Value, axis: Option<usize>) -> Result<Value> {
        self.b.emit(LayerKind::Dequantize { axis, to: self.dtype }, &[x, scales])
    }

    fn weights(&self, shape: &[usize]) -> Result<Value> {
        let Quantized { scheme, is_width_first, codes, scales, unit, .. } = self.quantized;
        let (exponent, depth_axis) = (self.exponents[1], usize::from(*is_width_first));
        let own = |shape: &[usize], scales: &[f32]| -> Value {
            self.site.calibrated(self.scales(shape, scales, exponent), self.site.fingerprint).into()
        };
        let (scales, axis) = match (unit, scheme.block()) {
            (Some(unit), _) => {
                let multiples = scales.to_f32().iter().map(|scale| scale / unit).collect();
                let multiples = Tensor::from_f32(DType::Float8E4M3Fn, scales.shape(), multiples);
                (self.dequantize(&multiples.into(), &own(&[], &[*unit]), None)?, depth_axis)
            }
            (None, Some(_)) => (own(scales.shape(), &scales.to_f32()), depth_axis),
            (None, None) => (own(&[scales.len()], &scales.to_f32()), 1 - depth_axis),
        };
        self.dequantize(&codes.reshaped(shape).into(), &scales, Some(axis))
    }

    fn activation(&self, x: Value) -> Result<Value> {
        let (Some(Activations { offsets, factors, .. }), Some(scale)) =
            (&self.quantized.activations, self.quantized.scale_for(self.site))
        else {
            return Ok(x);
        };
        let (b, axis, format) = (self.b, self.site.channel_axis(), self.quantized.scheme.format);
        let offsets = times_power_of_two(offsets.as_deref().unwrap_or_default(), self.exponents[0]);
        let (site, factors) = (self.site, factors.clone().unwrap_or_default());
        let x = by_channel(b, Sub, x, axis, offsets, (site, "offsets", site.input))?;
        let x = by_channel(b, Prod, x, axis, factors, (site, "factors", site.input))?;
        let scale =
            site.calibrated(self.scales(&[], &[scale], self.exponents[0]), site.input).into();
        if format != Format::Nvfp4 {
            let codes =
                b.emit(LayerKind::Quantize { axis: None, to: format.dtype() }, &[&x, &scale])?;
            return self.dequantize(&codes, &scale, None);
        }
        // The layer takes at most three axes, and the builder fails on some that are dynamic.
        let rows = b.merge_axes(&x, 0..x.rank() - 1)?;
        let results = b.emit_outputs(LayerKind::DynamicQuantize { axis: 1 }, &[&rows, &scale])?;
        self.dequantize(&results[0], &self.dequantize(&results[1], &scale, None)?, Some(1))
    }

    fn matmul(&self, m: &Match, x: Value, mut terms: Vec<f32>) -> Result<Value> {
        let (b, x) = (self.b, self.activation(x)?);
        let weights = b.with_rank(&self.weights(self.quantized.codes.shape())?, x.rank())?;
        let right = if self.quantized.is_width_first {
            MatrixOperation::Transpose
        } else {
            MatrixOperation::None
        };
        let product =
            b.emit(LayerKind::MatrixMultiply(MatrixOperation::None, right), &[&x, &weights])?;
        // A matmul with no bias gets one only for offsets. A small correction is not worth it.
        let next =
            m.graph.sole_reader(&m.result).filter(|next| next.kind == LayerKind::ElementWise(Sum));
        let has_bias = next.is_some_and(|sum| m.graph.with_constant(&sum).is_some());
        let has_offsets =
            self.quantized.activations.as_ref().is_some_and(|known| known.offsets.is_some());
        terms.retain(|_| has_bias || has_offsets);
        let (product, owner) =
            (b.reshape(&product, m.result.shape())?, (self.site, "terms", self.site.result));
        by_channel(b, Sum, product, m.result.rank() - 1, terms, owner)
    }
}
