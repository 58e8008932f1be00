//! Normalizations, rotary embeddings and attention.

use trtforge_graph::ValueId;
use trtforge_layers::{Layer, ReduceOperation};
use trtforge_tensor::{DType, Dim, Tensor};

use crate::writer::{Writer, optional};

/// The opset that brought Attention and RotaryEmbedding.
const TRANSFORMER_OPSET: u32 = 23;

impl Writer<'_> {
    /// GroupNormalization is not used, since its meaning changed in opset 21 and the parser's in 10.9.
    pub(super) fn normalization(
        &mut self,
        layer: &Layer,
        axes: &[usize],
        epsilon: f32,
        groups: usize,
    ) -> ValueId {
        let (x, ty) = (self.input(layer, 0), self.result_type(layer));
        let is_trailing = axes.iter().copied().eq(axes[0]..ty.shape.len());
        let inner: Option<Vec<usize>> = Dim::all_fixed(&ty.shape[axes[0]..])
            .map(|dims| dims.iter().map(|&length| length as usize).collect());
        let spans_inner = |index: usize| {
            let shape = &self.input_type(layer, index).shape;
            shape[..axes[0]].iter().all(|dim| *dim == 1) && shape[axes[0]..] == ty.shape[axes[0]..]
        };
        let epsilon_attribute = || ("epsilon", epsilon.into());
        if let Some(inner) =
            inner.filter(|_| groups == 1 && is_trailing && spans_inner(1) && spans_inner(2))
        {
            let [scale, bias] = [1, 2].map(|index| self.input_as(layer, index, &inner));
            return self.node_with(
                "LayerNormalization",
                &[x, scale, bias],
                vec![("axis", axes[0].into()), epsilon_attribute()],
            );
        }
        // The parser takes InstanceNormalization in float32 and float16 only.
        let dtype = if ty.dtype == DType::Float16 { ty.dtype } else { DType::Float32 };
        let sets =
            if groups > 1 { Some(groups as i64) } else { ty.shape.get(1).and_then(Dim::fixed) };
        let normalized = match sets.filter(|_| is_trailing && axes[0] == 2) {
            Some(sets) => {
                let (wide, flat) = (self.cast(x, ty.dtype, dtype), self.integers([0, sets, -1]));
                let rows = if groups > 1 { self.node("Reshape", &[wide, flat]) } else { wide };
                let [ones, zeros] = [1.0, 0.0].map(|number| {
                    self.constant(Tensor::from_f32(
                        dtype,
                        &[sets as usize],
                        vec![number; sets as usize],
                    ))
                });
                let (rows, shape) = (
                    self.node_with(
                        "InstanceNormalization",
                        &[rows, ones, zeros],
                        vec![epsilon_attribute()],
                    ),
                    self.node("Shape", &[x]),
                );
                let image = if groups > 1 { self.reshape(rows, shape) } else { rows };
                self.cast(image, dtype, ty.dtype)
            }
            None => {
                let wide = self.cast(x, ty.dtype, DType::Float32);
                let standard = self.standardized(wide, axes, epsilon);
                self.cast(standard, DType::Float32, ty.dtype)
            }
        };
        let [scale, bias] = [1, 2].map(|index| self.input(layer, index));
        let scaled = self.node("Mul", &[normalized, scale]);
        self.node("Add", &[scaled, bias])
    }

    fn standardized(&mut self, x: ValueId, axes: &[usize], epsilon: f32) -> ValueId {
        let mean = self.reduce(ReduceOperation::Avg, x, axes, true);
        let centred = self.node("Sub", &[x, mean]);
        let squares = self.node("Mul", &[centred, centred]);
        let variance = self.reduce(ReduceOperation::Avg, squares, axes, true);
        let variance = self.with_number("Add", variance, DType::Float32, epsilon);
        let deviation = self.node("Sqrt", &[variance]);
        self.node("Div", &[centred, deviation])
    }

    /// The stage `fuse` leaves an attention layer only if the parser takes it.
    pub(super) fn causal_attention(&mut self, layer: &Layer) -> ValueId {
        let inputs = self.inputs(layer);
        self.opset = self.opset.max(TRANSFORMER_OPSET);
        self.node_with(
            "Attention",
            &inputs,
            vec![("is_causal", true.into()), ("scale", 1f32.into())],
        )
    }

    pub(super) fn rotary_embedding(
        &mut self,
        layer: &Layer,
        interleaved: bool,
        width: usize,
    ) -> ValueId {
        let [x, cosines, sines] = [0, 1, 2].map(|index| self.input(layer, index));
        let positions = optional(layer, 3).map(|_| self.input_as_int64(layer, 3));
        if self.parser.has_rotary_embedding() {
            self.opset = self.opset.max(TRANSFORMER_OPSET);
            let inputs: Vec<_> = [x, cosines, sines].into_iter().chain(positions).collect();
            return self.node_with(
                "RotaryEmbedding",
                &inputs,
                vec![("interleaved", interleaved.into()), ("rotary_embedding_dim", width.into())],
            );
        }
        let (shape, angles) = (&self.result_type(layer).shape, &self.input_type(layer, 1).shape);
        let pairs = &angles[angles.len() - 1];
        let [zero, half, whole, end] = match pairs.fixed() {
            Some(pairs) => [0, pairs, 2 * pairs, i64::MAX].map(|index| self.integers([index])),
            None => {
                let half = self.length(cosines, angles.len() - 1, pairs);
                let whole = self.node("Add", &[half, half]);
                [
                    self.integers([0]),
                    self.stack(&[half]),
                    self.stack(&[whole]),
                    self.integers([i64::MAX]),
                ]
            }
        };
        let [one, two, last_axis] = [1, 2, 3].map(|number| self.integers([number]));
        let ranges = if interleaved {
            [[zero, whole, two], [one, whole, two]]
        } else {
            [[zero, half, one], [half, whole, one]]
        };
        let [first, second] =
            ranges.map(|[start, end, step]| self.node("Slice", &[x, start, end, last_axis, step]));
        let [cosines, sines] = [cosines, sines].map(|table| {
            let by_token = positions.map_or(table, |positions| self.gather(table, positions, 0));
            self.along("Unsqueeze", by_token, &[1])
        });
        let mut parts = Vec::from([("Sub", cosines, sines), ("Add", sines, cosines)].map(
            |(operator, of_first, of_second)| {
                let terms =
                    [[first, of_first], [second, of_second]].map(|pair| self.node("Mul", &pair));
                self.node(operator, &terms)
            },
        ));
        if interleaved {
            let columns = [parts[0], parts[1]].map(|part| self.along("Unsqueeze", part, &[4]));
            let (woven, leading) = (self.concat(&columns, 4), self.integers([0; 3]));
            let shape = self.concat(&[leading, whole], 0);
            parts = vec![self.node("Reshape", &[woven, shape])];
        }
        if width != 0 && shape[3] != width as i64 {
            parts.push(self.node("Slice", &[x, whole, end, last_axis]));
        }
        if parts.len() == 1 { parts[0] } else { self.concat(&parts, 3) }
    }
}
