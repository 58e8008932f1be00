//! What a network costs, as far as its shapes tell.

use std::collections::HashMap;

use trtforge_layers::{Layer, LayerKind, MatrixOperation, Network, TensorId};
use trtforge_tensor::{Dim, Symbol};

use crate::{Compiled, Input};

/// A product and a sum count as two operations. Any other layer that computes counts one for
/// each element, and a loop's body counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StaticCost {
    pub flops: u64,
    pub weight_bytes: u64,
}

impl std::ops::AddAssign for StaticCost {
    fn add_assign(&mut self, other: Self) {
        self.flops = self.flops.saturating_add(other.flops);
        self.weight_bytes += other.weight_bytes;
    }
}

impl Compiled {
    /// The total and each node's share, at the inputs' OPT shapes. Shared weights count once, for
    /// the first node that uses them.
    pub fn static_costs(&self) -> (StaticCost, Vec<(&str, StaticCost)>) {
        static_costs(&self.network, &self.optimal_values())
    }

    /// The FLOPs of the matmuls, convolutions and attention layers in 16 bits, and of them all.
    pub fn product_flops(&self) -> [u64; 2] {
        let (network, value_of, mut flops) = (&self.network, self.optimal_values(), [0u64; 2]);
        for layer in network.layers.iter().filter(|layer| layer.kind.is_product()) {
            let own = cost_of(network, layer, &|dim| dim.evaluate(&value_of).max(0) as u64).flops;
            let first = usize::from(network[layer.outputs[0]].dtype.bits() > 16);
            flops[first..].iter_mut().for_each(|total| *total = total.saturating_add(own));
        }
        flops
    }

    /// Each symbol's value at the inputs' OPT shapes.
    fn optimal_values(&self) -> impl Fn(&Symbol) -> i64 {
        let mut optimal = HashMap::new();
        for (port, input) in self.network.inputs.iter().zip(&self.profile.inputs) {
            let lengths = self.network[port.tensor].shape.iter().zip(&input.lengths);
            optimal.extend(
                lengths
                    .filter_map(|(dim, length)| Some((dim.as_symbol()?, length.range.opt as i64))),
            );
        }
        let values: HashMap<_, _> =
            self.profile.inputs.iter().flat_map(Input::named_values).collect();
        move |symbol: &Symbol| {
            optimal
                .get(symbol)
                .copied()
                .or_else(|| Some(values.get(symbol.name()?)?.opt))
                .unwrap_or(1)
        }
    }
}

/// The total and each node's share, with these lengths.
pub fn static_costs<'n>(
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
        Convolution(own) => {
            product(&[&output, &taps(&own.window.size), &[2 * input[1] / own.groups as u64]])
        }
        Deconvolution(own) => {
            product(&[&input, &taps(&own.window.size), &[2 * output[1] / own.groups as u64]])
        }
        MatrixMultiply(left, _) => product(&[
            &output,
            &[2, input[input.len() - 1 - usize::from(*left == MatrixOperation::Transpose)]],
        ]),
        Attention(_) => product(&[&output, &[4, lengths(layer.inputs[1].as_ref())[2]]]),
        Pooling(own) => product(&[&output, &taps(&own.window.size)]),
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
    StaticCost {
        flops,
        weight_bytes: weights.iter().map(|tensor| tensor.bytes().len() as u64).sum(),
    }
}
