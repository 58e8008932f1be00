//! Layers that rearrange, pick or generate elements.

use trtforge_graph::ValueId;
use trtforge_layers::{GatherMode, Layer, Reshape, ScatterMode, Shuffle, TopKOperation};
use trtforge_tensor::{DType, Dim, Tensor};

use crate::writer::{Writer, operand};

impl Writer<'_> {
    pub(super) fn shuffle(&mut self, layer: &Layer, shuffle: &Shuffle) -> ValueId {
        let x = self.input(layer, 0);
        let x = self.transpose(x, shuffle.first.as_deref().unwrap_or_default());
        let shape = match &shuffle.reshape {
            Reshape::Keep => None,
            Reshape::To(shape) => Some(self.integers(shape.iter().copied())),
            Reshape::Input => Some(self.input_as_int64(layer, 1)),
        };
        let x = shape.map_or(x, |shape| {
            if shuffle.zero_is_placeholder {
                self.node("Reshape", &[x, shape])
            } else {
                self.reshape(x, shape)
            }
        });
        self.transpose(x, shuffle.second.as_deref().unwrap_or_default())
    }

    /// Element `index` of a shape input, as an int64 scalar.
    pub(super) fn element_of(
        &mut self,
        layer: &Layer,
        input: usize,
        index: usize,
        known: Option<i64>,
    ) -> ValueId {
        match known {
            Some(number) => self.integer(number),
            None => {
                let vector = self.input_as_int64(layer, input);
                self.element(vector, index)
            }
        }
    }

    pub(super) fn fill(&mut self, layer: &Layer, dtype: DType) -> ValueId {
        let shape = &self.result_type(layer).shape;
        let known = |index: usize| self.facts.constant(operand(layer, index)).map(Tensor::to_f64);
        let (start, deltas) = (known(1).map(|start| start[0]), known(2));
        let delta_of = |axis: usize| deltas.as_ref().map(|deltas| deltas[axis]);
        let varying: Vec<_> =
            (0..shape.len()).filter(|&axis| delta_of(axis) != Some(0.0)).collect();
        let mut sum = (start != Some(0.0) || varying.is_empty()).then(|| self.input(layer, 1));
        for &axis in &varying {
            let count = self.element_of(layer, 0, axis, shape[axis].fixed());
            let positions = self.positions(count);
            let mut term = self.cast(positions, DType::Int64, dtype);
            if delta_of(axis) != Some(1.0) {
                let deltas = self.input(layer, 2);
                let delta = self.element(deltas, axis);
                term = self.node("Mul", &[term, delta]);
            }
            if shape.len() > 1 {
                term = self.along(
                    "Unsqueeze",
                    term,
                    &(0..shape.len()).filter(|&other| other != axis).collect::<Vec<_>>(),
                );
            }
            sum = Some(sum.map_or(term, |sum| self.node("Add", &[sum, term])));
        }
        let sum = sum.expect("it has a start or a term");
        if varying.len() == shape.len() {
            return sum;
        }
        let shape = self.input_as_int64(layer, 0);
        self.node("Expand", &[sum, shape])
    }

    pub(super) fn gathered(
        &mut self,
        layer: &Layer,
        mode: GatherMode,
        axis: usize,
        batch_dims: usize,
    ) -> ValueId {
        let x = self.input(layer, 0);
        let indices = if mode == GatherMode::Nd {
            self.input_as_int64(layer, 1)
        } else {
            self.input(layer, 1)
        };
        match mode {
            GatherMode::Default => self.gather(x, indices, axis),
            GatherMode::Element => {
                self.node_with("GatherElements", &[x, indices], vec![("axis", axis.into())])
            }
            GatherMode::Nd => {
                self.node_with("GatherND", &[x, indices], vec![("batch_dims", batch_dims.into())])
            }
        }
    }

    /// Parsers before 10.9 refuse ScatterND with any `reduction`, even `none`.
    pub(super) fn scatter(&mut self, layer: &Layer, mode: ScatterMode, axis: usize) -> ValueId {
        let (indices, operands) =
            (self.input_as_int64(layer, 1), [0, 2].map(|index| self.input(layer, index)));
        self.on_numbers(self.result_type(layer).dtype, &operands, |writer, x| match mode {
            ScatterMode::Element => writer.node_with(
                "ScatterElements",
                &[x[0], indices, x[1]],
                vec![("axis", axis.into())],
            ),
            ScatterMode::Nd => writer.node("ScatterND", &[x[0], indices, x[1]]),
        })
    }

    /// ONNX Runtime has OneHot for few types.
    pub(super) fn one_hot(&mut self, layer: &Layer, axis: usize) -> ValueId {
        let (result, indices, values) =
            (self.result_type(layer), self.input_as_int64(layer, 0), self.input(layer, 1));
        let depth = Dim::fixed(&result.shape[axis]).expect("the rules require it");
        let indices = self.along("Unsqueeze", indices, &[axis]);
        let matches = [0, -depth].map(|first| {
            let shape = [vec![depth as usize], vec![1; result.shape.len() - axis - 1]].concat();
            let classes = self.constant(Tensor::new(&shape, (first..first + depth).collect()));
            self.node("Equal", &[indices, classes])
        });
        let (is_on, values) =
            (self.node("Or", &matches), [1, 0].map(|index| self.element(values, index)));
        self.select(is_on, values, result.dtype)
    }

    /// ONNX has the batch and the sequence on the first two axes.
    pub(super) fn reverse_sequence(
        &mut self,
        layer: &Layer,
        batch_axis: usize,
        sequence_axis: usize,
    ) -> ValueId {
        let (x, lengths, rank) = (
            self.input(layer, 0),
            self.input_as_int64(layer, 1),
            self.result_type(layer).shape.len(),
        );
        let mut order: Vec<_> = (0..rank).collect();
        order.sort_by_key(|axis| ![batch_axis, sequence_axis].contains(axis));
        let is_batch_first = batch_axis < sequence_axis;
        // The operator takes bfloat16 only in an opset that no parser names yet.
        let dtype = self.result_type(layer).dtype;
        let wide = if dtype == DType::BFloat16 { DType::Float32 } else { dtype };
        let x = self.cast(x, dtype, wide);
        let x = self.transpose(x, &order);
        let x = self.node_with(
            "ReverseSequence",
            &[x, lengths],
            vec![("batch_axis", (!is_batch_first).into()), ("time_axis", is_batch_first.into())],
        );
        let mut places: Vec<_> = (0..rank).collect();
        places.sort_by_key(|&place| order[place]);
        let x = self.transpose(x, &places);
        self.cast(x, wide, dtype)
    }

    pub(super) fn top_k(
        &mut self,
        layer: &Layer,
        operation: TopKOperation,
        k: Option<usize>,
        axis: usize,
        index_type: DType,
    ) -> [ValueId; 2] {
        let x = self.input(layer, 0);
        let k = match k {
            Some(k) => self.integers([k as i64]),
            None => {
                let k = self.input_as_int64(layer, 1);
                self.stack(&[k])
            }
        };
        let attributes =
            vec![("axis", axis.into()), ("largest", (operation == TopKOperation::Max).into())];
        let results = self.node_with_outputs("TopK", &[Some(x), Some(k)], attributes, 2);
        [results[0], self.cast(results[1], DType::Int64, index_type)]
    }
}
