//! Packed weights give the bits that their layers give, and stay narrow.

use std::borrow::Cow;

use fastrand::Rng;
use trtforge_layers::ElementWiseOperation::{Div, Prod, Sub};
use trtforge_layers::{
    Layer, LayerKind, MatrixOperation, Network, Port, Shuffle, TensorId, TensorType,
};
use trtforge_tensor::{DType, Tensor};

use super::{computed, fractions, whole};
use crate::Evaluator;

const DEPTH: usize = 1024;
const COLUMNS: usize = 1000;

/// A tensor of the network, with its value.
type Known = (TensorId, Tensor);

#[derive(Default)]
struct Chain(Network);

impl Chain {
    fn layer(&mut self, kind: LayerKind, inputs: &[&Known]) -> Known {
        let value = computed(&kind, &inputs.iter().map(|input| &input.1).collect::<Vec<_>>());
        let id = self.0.add_tensor(TensorType::of(&value));
        let inputs = inputs.iter().map(|input| Some(input.0)).collect();
        self.0.layers.push(Layer { kind, inputs, outputs: vec![id], source: "node".into() });
        (id, value)
    }

    fn constant(&mut self, tensor: Tensor) -> Known {
        self.layer(LayerKind::Constant(tensor), &[])
    }

    /// Multiplies by the weights in three runs. Gives the kept bytes over those of the constants.
    fn kept_share(mut self, weights: &Known, operation: MatrixOperation, rows: usize) -> f64 {
        let x = fractions(&mut Rng::with_seed(0), weights.1.dtype(), &[rows, DEPTH]);
        let input = (self.0.add_tensor(TensorType::of(&x)), x);
        let (output, expected) = self
            .layer(LayerKind::MatrixMultiply(MatrixOperation::None, operation), &[&input, weights]);
        self.0.inputs.push(Port { name: "x".into(), tensor: input.0 });
        self.0.outputs.push(Port { name: "y".into(), tensor: output });
        let mut evaluator = Evaluator::new(Cow::Borrowed(&self.0));
        for run in 0..3 {
            assert!(run > 1 || evaluator.kept_bytes() == 0, "one run packs nothing");
            let outputs = evaluator.run(std::slice::from_ref(&input.1), &|| false).unwrap();
            assert!(outputs[0] == expected, "run {run} of {:?}", self.0.layers);
        }
        evaluator.kept_bytes() as f64 / self.0.weights().map(Tensor::size).sum::<usize>() as f64
    }

    /// As the embedding table of a real model, which leaves room for the padding of panels.
    fn with_table() -> Self {
        let mut chain = Self::default();
        chain.constant(Tensor::vector(vec![0f32; 8192]));
        chain
    }
}

#[test]
fn float_weights_are_packed_in_their_own_type() {
    let rng = &mut Rng::with_seed(1);
    for (dtype, rows) in [(DType::Float32, 1), (DType::Float16, 20), (DType::BFloat16, 3)] {
        let mut chain = Chain::with_table();
        let weights = chain.constant(fractions(rng, dtype, &[COLUMNS, DEPTH]));
        let share = chain.kept_share(&weights, MatrixOperation::Transpose, rows);
        assert!((0.9..=1.0).contains(&share), "{dtype}: {share}");
    }
}

#[test]
fn quantized_weights_are_not_expanded() {
    let rng = &mut Rng::with_seed(2);
    let types = [DType::Int4, DType::Int8, DType::Float8E4M3Fn, DType::Float4E2M1];
    for (stored, to, rows) in types
        .into_iter()
        .flat_map(|stored| [(stored, DType::Float32, 1), (stored, DType::Float16, 9)])
    {
        let mut chain = Chain::with_table();
        let codes = chain.constant(whole(rng, stored, &[DEPTH, COLUMNS]));
        let (shape, axis) =
            if stored.bits() == 4 { (vec![DEPTH / 64, COLUMNS], 0) } else { (vec![COLUMNS], 1) };
        let scales = fractions(rng, to, &shape).to_f32().iter().map(|x| x + 0.6).collect();
        let scales = chain.constant(Tensor::from_f32(to, &shape, scales));
        let weights =
            chain.layer(LayerKind::Dequantize { axis: Some(axis), to }, &[&codes, &scales]);
        let share = chain.kept_share(&weights, MatrixOperation::None, rows);
        assert!((0.9..=1.0).contains(&share), "{stored} to {to}: {share}");
    }
}

#[test]
fn zero_points_and_transposes_keep_weights_narrow_and_other_steps_are_not_kept() {
    let (rng, to) = (&mut Rng::with_seed(3), DType::Float16);
    for (last, shares) in [(Prod, 0.9..=1.0), (Div, 0.0..=0.0)] {
        let mut chain = Chain::with_table();
        let constants = [
            whole(rng, DType::Int8, &[COLUMNS, DEPTH]),
            Tensor::scalar(1f32).cast(to),
            whole(rng, to, &[COLUMNS, 1]),
            fractions(rng, to, &[COLUMNS, 1]),
        ];
        let [codes, one, zeros, scales] = constants.map(|tensor| chain.constant(tensor));
        let weights = chain.layer(LayerKind::Dequantize { axis: None, to }, &[&codes, &one]);
        let weights = chain.layer(LayerKind::ElementWise(Sub), &[&weights, &zeros]);
        let weights = chain.layer(LayerKind::ElementWise(last), &[&weights, &scales]);
        let transpose = Shuffle { first: Some(vec![1, 0]), ..Shuffle::default() };
        let weights = chain.layer(LayerKind::Shuffle(transpose), &[&weights]);
        let share = chain.kept_share(&weights, MatrixOperation::None, 2);
        assert!(shares.contains(&share), "{last:?}: {share}");
    }
}
