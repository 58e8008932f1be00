//! Each layer in ONNX's operators: those that TensorRT 10.3's parser converts rightly, and that
//! ONNX Runtime has kernels for.

mod arithmetic;
mod indexing;
mod slice;
mod spatial;
mod transformer;
mod types;

use trtforge_graph::ValueId;
use trtforge_layers::{Layer, LayerKind, TensorId};

use super::writer::Writer;

impl Writer<'_> {
    /// Returns the value of each of the layer's outputs or, for a region's output, of all the region's.
    pub(super) fn layer(&mut self, layer: &Layer) -> Vec<(TensorId, ValueId)> {
        use LayerKind::*;
        let result = match &layer.kind {
            ConditionalOutput(region) => return self.conditional(*region),
            LoopOutput { region, .. } => return self.repetition(*region),
            TopK { operation, k, axis, indices } => {
                return layer
                    .outputs
                    .iter()
                    .copied()
                    .zip(self.top_k(layer, *operation, *k, *axis, *indices))
                    .collect();
            }
            Activation { function, alpha, beta } => {
                self.activation(layer, *function, alpha.0, beta.0)
            }
            Attention { .. } => self.causal_attention(layer),
            Cast(to) => {
                let x = self.input(layer, 0);
                self.converted(x, self.input_type(layer, 0), *to)
            }
            Concatenation { axis } => {
                let parts = self.inputs(layer);
                self.concat(&parts, *axis)
            }
            ConditionalInput(_) => self.input(layer, 0),
            Convolution(convolution) => self.convolution(layer, convolution, false),
            Cumulative { exclusive, reverse } => self.cumulative(layer, *exclusive, *reverse),
            Deconvolution(convolution) => self.convolution(layer, convolution, true),
            Dequantize { axis, to } | Quantize { axis, to } => self.rescaled(layer, *axis, *to),
            DynamicQuantize { axis } => return self.quantized_dynamically(layer, *axis),
            ElementWise(operation) => self.element_wise(layer, *operation),
            Fill(dtype) => self.fill(layer, *dtype),
            Gather { mode, axis, batch_dims } => self.gathered(layer, *mode, *axis, *batch_dims),
            GridSample { interpolation, align_corners, outside } => {
                self.grid_sample(layer, *interpolation, *align_corners, *outside)
            }
            Identity => self.same_operator(layer, "Identity"),
            Lrn { window, alpha, beta, k } => {
                let (x, size) = (self.input(layer, 0), ("size", (*window).into()));
                self.node_with(
                    "LRN",
                    &[x],
                    vec![
                        size,
                        ("alpha", alpha.0.into()),
                        ("beta", beta.0.into()),
                        ("bias", k.0.into()),
                    ],
                )
            }
            MatrixMultiply(left, right) => self.matmul(layer, [*left, *right]),
            Normalization { axes, epsilon, groups } => {
                self.normalization(layer, axes, epsilon.0, *groups)
            }
            OneHot { axis } => self.one_hot(layer, *axis),
            ParametricRelu => self.same_operator(layer, "PRelu"),
            Pooling(pooling) => self.pooling(layer, pooling),
            Random(distribution) => self.random(layer, *distribution),
            Reduce { operation, axes, keep_dims } => {
                self.reduction(layer, *operation, axes, *keep_dims)
            }
            KvCacheUpdate => unreachable!("a model with state is not exported"),
            Resize(resize) => self.resize(layer, resize),
            ReverseSequence { batch_axis, sequence_axis } => {
                self.reverse_sequence(layer, *batch_axis, *sequence_axis)
            }
            RotaryEmbedding { interleaved, width } => {
                self.rotary_embedding(layer, *interleaved, *width)
            }
            Scale { axis, scale, shift } => {
                self.scale(layer, *axis, scale.as_ref(), shift.as_ref())
            }
            Scatter { mode, axis } => self.scatter(layer, *mode, *axis),
            Select => {
                let inputs = self.inputs(layer);
                self.select(inputs[0], [inputs[1], inputs[2]], self.result_type(layer).dtype)
            }
            Shape => self.same_operator(layer, "Shape"),
            Shuffle(shuffle) => self.shuffle(layer, shuffle),
            Slice(slice) => self.slice(layer, slice),
            SoftMax { axis } => {
                let x = self.input(layer, 0);
                self.node_with("Softmax", &[x], vec![("axis", (*axis).into())])
            }
            Unary(operation) => self.unary(layer, *operation),
            Assertion
            | Condition(_)
            | Constant(_)
            | Iterator { .. }
            | Recurrence(_)
            | TripLimit(..) => {
                unreachable!("{} layers are written where they are read", layer.kind.name())
            }
        };
        vec![(layer.outputs[0], result)]
    }

    fn inputs(&mut self, layer: &Layer) -> Vec<ValueId> {
        layer.inputs.iter().flatten().map(|&id| self.value(id)).collect()
    }

    fn same_operator(&mut self, layer: &Layer, operator: &str) -> ValueId {
        let inputs = self.inputs(layer);
        self.node(operator, &inputs)
    }
}
