//! What a network costs, as far as its shapes tell.

use std::collections::{HashMap, HashSet};

use trtforge_layers::{Layer, LayerKind, MatrixOperation, Network, TensorId};
use trtforge_tensor::{Bounds, Dim, Symbol};

use crate::reports::{MatmulFlops, StaticCost};
use crate::{Input, Segment};

impl Segment {
    /// The total and each node's share, at the inputs' OPT shapes. Shared weights count once, for
    /// the first node that uses them.
    pub fn static_costs(&self) -> (StaticCost, Vec<(&str, StaticCost)>) {
        static_costs(&self.network, &self.optimal_values())
    }

    /// The FLOPs of the matmuls, convolutions and attention layers in 16 bits, and of them all.
    pub fn matmul_flops(&self) -> MatmulFlops {
        let (network, mut flops) = (&self.network, [0u64; 2]);
        for (layer, of_layer) in self.product_flops() {
            let first = usize::from(network[layer.outputs[0]].dtype.bits() > 16);
            flops[first..].iter_mut().for_each(|total| *total = total.saturating_add(of_layer));
        }
        MatmulFlops { in_16_bits: flops[0], all: flops[1], is_complete: self.knows_all_flops() }
    }

    /// Each matmul, convolution and attention layer, with its FLOPs at the inputs' OPT shapes.
    pub(crate) fn product_flops(&self) -> impl Iterator<Item = (&Layer, u64)> {
        let value_of = self.optimal_values();
        let products = self.network.layers.iter().filter(|layer| layer.kind.is_product());
        products.map(move |layer| {
            (
                layer,
                cost_of(&self.network, layer, &|dim| dim.evaluate(&value_of).max(0) as u64).flops,
            )
        })
    }

    /// False if a layer computes on a dimension that data decides and nothing bounds.
    pub(crate) fn knows_all_flops(&self) -> bool {
        let of_inputs: HashSet<_> = self
            .network
            .inputs
            .iter()
            .flat_map(|port| &self.network[port.tensor].shape)
            .flat_map(Dim::symbols)
            .collect();
        let is_unknown = |symbol: &Symbol| {
            symbol.bounds().max >= Bounds::LENGTH.max && !of_inputs.contains(symbol)
        };
        unknown_costs(&self.network, &is_unknown).next().is_none()
    }

    /// Each symbol's value at the inputs' OPT shapes. One that data decides takes its bound.
    fn optimal_values(&self) -> impl Fn(&Symbol) -> i64 {
        let mut optimal = HashMap::new();
        for (port, input) in self.network.inputs.iter().zip(&self.profiles.span.inputs) {
            let dims = self.network[port.tensor].shape.iter().zip(&input.dims);
            optimal.extend(
                dims.filter_map(|(dim, given)| Some((dim.as_symbol()?, given.range.opt as i64))),
            );
        }
        let values: HashMap<_, _> =
            self.profiles.span.inputs.iter().flat_map(Input::named_values).collect();
        move |symbol: &Symbol| {
            optimal
                .get(symbol)
                .copied()
                .or_else(|| Some(values.get(symbol.name()?)?.opt))
                .or(Some(symbol.bounds().max).filter(|&max| max < Bounds::LENGTH.max))
                .unwrap_or(1)
        }
    }
}

/// The total and each node's share, with these values of the symbols.
pub(crate) fn static_costs<'n>(
    network: &'n Network,
    value_of: &dyn Fn(&Symbol) -> i64,
) -> (StaticCost, Vec<(&'n str, StaticCost)>) {
    let (mut total, mut nodes, mut positions) = (StaticCost::default(), Vec::new(), HashMap::new());
    for layer in &network.layers {
        let cost = cost_of(network, layer, &|dim| dim.evaluate(value_of).max(0) as u64);
        let position = *positions.entry(&layer.source).or_insert(nodes.len());
        nodes.resize(nodes.len().max(position + 1), (&*layer.source, StaticCost::default()));
        nodes[position].1 += cost;
        total += cost;
    }
    (total, nodes)
}

/// A dynamic dimension that is summed over counts as this long.
const USUAL_LENGTH: u64 = 64;

/// About how many FLOPs each element of a layer's result takes.
pub(crate) fn flops_per_element(network: &Network, layer: &Layer) -> f64 {
    let length = |dim: &Dim| dim.fixed().map_or(USUAL_LENGTH, |length| length.max(1) as u64);
    let elements: f64 =
        network[layer.outputs[0]].shape.iter().map(|dim| length(dim) as f64).product();
    cost_of(network, layer, &length).flops as f64 / elements
}

/// The nodes whose FLOPs depend on an unknown symbol, with repeats.
pub(crate) fn unknown_costs<'n>(
    network: &'n Network,
    is_unknown: &dyn Fn(&Symbol) -> bool,
) -> impl Iterator<Item = &'n str> {
    let flops = move |layer: &Layer, unknown: u64| {
        let length = |dim: &Dim| {
            if dim.fixed().is_none() && dim.symbols().iter().any(is_unknown) { unknown } else { 1 }
        };
        cost_of(network, layer, &length).flops
    };
    network
        .layers
        .iter()
        .filter(move |layer| flops(layer, 1) != flops(layer, 1 << 20))
        .map(|layer| &*layer.source)
}

fn cost_of(network: &Network, layer: &Layer, length: &dyn Fn(&Dim) -> u64) -> StaticCost {
    use LayerKind::*;
    let lengths = |id: Option<&TensorId>| {
        id.map_or(Vec::new(), |&id| network[id].shape.iter().map(length).collect())
    };
    let (input, output) =
        (lengths(layer.inputs.iter().flatten().next()), lengths(layer.outputs.first()));
    let product = |lists: &[&[u64]]| lists.concat().into_iter().fold(1, u64::saturating_mul);
    let taps = |size: &[usize]| size.iter().map(|&length| length as u64).collect::<Vec<_>>();
    let flops = match &layer.kind {
        Convolution(layer) => {
            product(&[&output, &taps(&layer.window.size), &[2 * input[1] / layer.groups as u64]])
        }
        Deconvolution(layer) => {
            product(&[&input, &taps(&layer.window.size), &[2 * output[1] / layer.groups as u64]])
        }
        MatrixMultiply(left, _) => product(&[
            &output,
            &[2, input[input.len() - 1 - usize::from(*left == MatrixOperation::Transpose)]],
        ]),
        Attention { .. } => product(&[&output, &[4, lengths(layer.inputs[1].as_ref())[2]]]),
        Pooling(layer) => product(&[&output, &taps(&layer.window.size)]),
        Cumulative { .. } | Normalization { .. } | Reduce { .. } | SoftMax { .. } | TopK { .. } => {
            product(&[&input])
        }
        Lrn { .. }
        | RotaryEmbedding { .. }
        | Scale { .. }
        | Activation { .. }
        | Dequantize { .. }
        | ElementWise(_)
        | GridSample { .. }
        | ParametricRelu
        | Quantize { .. }
        | Resize(_)
        | Unary(_) => product(&[&output]),
        _ => 0,
    };
    let weights = layer.kind.weights();
    StaticCost { flops, weight_bytes: weights.iter().map(|tensor| tensor.size() as u64).sum() }
}
