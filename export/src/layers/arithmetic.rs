//! Layers that do arithmetic on their elements.

use trtforge_graph::ValueId;
use trtforge_layers::{
    ActivationType, Distribution, ElementWiseOperation, Layer, LayerKind, MatrixOperation,
    ReduceOperation, Shuffle, TensorId, UnaryOperation,
};
use trtforge_tensor::{DType, Tensor};

use crate::writer::{Writer, operand};

/// The most digits that a converter splits an int64 into.
const MOST_DIGITS: i64 = 64;

impl Writer<'_> {
    pub(super) fn activation(
        &mut self,
        layer: &Layer,
        function: ActivationType,
        alpha: f32,
        beta: f32,
    ) -> ValueId {
        use ActivationType::*;
        let (x, dtype) = (self.input(layer, 0), self.result_type(layer).dtype);
        let (first, second) = (("alpha", alpha.into()), |name| (name, beta.into()));
        let (operator, attributes) = match function {
            Relu => ("Relu", vec![]),
            Sigmoid => ("Sigmoid", vec![]),
            Tanh => ("Tanh", vec![]),
            Softsign => ("Softsign", vec![]),
            LeakyRelu => ("LeakyRelu", vec![first]),
            Elu => ("Elu", vec![first]),
            ThresholdedRelu => ("ThresholdedRelu", vec![first]),
            Selu => ("Selu", vec![first, second("gamma")]),
            HardSigmoid => ("HardSigmoid", vec![first, second("beta")]),
            GeluErf => ("Gelu", vec![]),
            GeluTanh => ("Gelu", vec![("approximate", "tanh".into())]),
            Softplus | ScaledTanh => {
                let x = self.times(x, dtype, beta);
                let x = self.node(if function == Softplus { "Softplus" } else { "Tanh" }, &[x]);
                return self.times(x, dtype, alpha);
            }
            Clip => {
                let [low, high] = [alpha, beta].map(|limit| self.number(dtype, limit));
                if Tensor::from_f32(dtype, &[2], vec![alpha, beta])
                    .to_f32()
                    .iter()
                    .all(|limit| limit.is_finite())
                {
                    return self.node("Clip", &[x, low, high]);
                }
                // The parser makes Clip an activation, whose limits must be finite.
                let x = self.node("Min", &[x, high]);
                return self.node("Max", &[x, low]);
            }
        };
        self.node_with(operator, &[x], attributes)
    }

    fn times(&mut self, x: ValueId, dtype: DType, factor: f32) -> ValueId {
        if factor == 1.0 { x } else { self.with_number("Mul", x, dtype, factor) }
    }

    pub(super) fn unary(&mut self, layer: &Layer, operation: UnaryOperation) -> ValueId {
        let operator = match operation {
            UnaryOperation::Recip => "Reciprocal".into(),
            UnaryOperation::IsNan => "IsNaN".into(),
            named_alike => format!("{named_alike:?}"),
        };
        self.same_operator(layer, &operator)
    }

    pub(super) fn element_wise(
        &mut self,
        layer: &Layer,
        operation: ElementWiseOperation,
    ) -> ValueId {
        use ElementWiseOperation::*;
        let dtype = self.input_type(layer, 0).dtype;
        // ONNX Runtime's optimizer makes `1 / b * c` into `c / b`, even for integers.
        let is_inverse = self
            .facts
            .constant(operand(layer, 0))
            .is_some_and(|a| a.len() == 1 && a.to_f64()[0] == 1.0);
        let (operator, then) = match operation {
            Div if is_inverse && dtype.is_float() => {
                let b = self.input(layer, 1);
                return self.node("Reciprocal", &[b]);
            }
            // ONNX Runtime compares no bfloat16, and float32 holds it exactly.
            Equal | Greater | Less if dtype == DType::BFloat16 => {
                let sides: Vec<_> = self
                    .inputs(layer)
                    .into_iter()
                    .map(|x| self.cast(x, dtype, DType::Float32))
                    .collect();
                return self.node(&format!("{operation:?}"), &sides);
            }
            Sum => ("Add".into(), None),
            Prod => ("Mul".into(), None),
            Equal if dtype == DType::Bool => ("Xor".into(), Some("Not")),
            FloorDiv if dtype.is_float() => ("Div".into(), Some("Floor")),
            Div | FloorDiv if dtype.is_integer() => {
                let (mut a, mut b) = (self.input(layer, 0), self.divisor(layer, dtype));
                if is_inverse {
                    (a, b) = (self.number(dtype, -1.0), self.node("Neg", &[b]));
                }
                let truncates = operation == Div || self.facts.is_never_negative(layer.outputs[0]);
                return if truncates {
                    self.node("Div", &[a, b])
                } else {
                    self.floor_div(a, b, dtype)
                };
            }
            named_alike => (format!("{named_alike:?}"), None),
        };
        let result = self.same_operator(layer, &operator);
        then.map_or(result, |operator| self.node(operator, &[result]))
    }

    /// Arithmetic on shapes is outside the branch that needs it, so it runs where the model would not
    /// divide at all. Its divisor is then 1 in place of 0.
    fn divisor(&mut self, layer: &Layer, dtype: DType) -> ValueId {
        let divisor = self.input(layer, 1);
        if !self.facts.has_regions() || self.facts.constant(operand(layer, 1)).is_some() {
            return divisor;
        }
        let (is_zero, one) =
            (self.with_number("Equal", divisor, dtype, 0.0), self.number(dtype, 1.0));
        self.node("Where", &[is_zero, one, divisor])
    }

    /// ONNX's integer division rounds towards zero.
    pub(super) fn floor_div(&mut self, a: ValueId, b: ValueId, dtype: DType) -> ValueId {
        let quotient = self.node("Div", &[a, b]);
        let multiple = self.node("Mul", &[quotient, b]);
        let remainder = self.node("Sub", &[a, multiple]);
        let [is_below, is_above, is_negative] =
            [("Less", remainder), ("Greater", remainder), ("Less", b)]
                .map(|(operator, x)| self.with_number(operator, x, dtype, 0.0));
        let is_rounded_up = self.select(is_negative, [is_above, is_below], DType::Bool);
        let excess = self.cast(is_rounded_up, DType::Bool, dtype);
        self.node("Sub", &[quotient, excess])
    }

    pub(super) fn select(
        &mut self,
        condition: ValueId,
        [then, otherwise]: [ValueId; 2],
        dtype: DType,
    ) -> ValueId {
        if dtype != DType::Bool {
            return self.node("Where", &[condition, then, otherwise]);
        }
        // ONNX Runtime has no Where for booleans.
        let opposite = self.node("Not", &[condition]);
        let sides = [[condition, then], [opposite, otherwise]].map(|pair| self.node("And", &pair));
        self.node("Or", &sides)
    }

    pub(crate) fn reduce(
        &mut self,
        operation: ReduceOperation,
        x: ValueId,
        axes: &[usize],
        keep_dims: bool,
    ) -> ValueId {
        let operator = if operation == ReduceOperation::Avg {
            "ReduceMean".into()
        } else {
            format!("Reduce{operation:?}")
        };
        let axes = self.integers(axes.iter().map(|&axis| axis as i64));
        self.node_with(&operator, &[x, axes], vec![("keepdims", keep_dims.into())])
    }

    /// ONNX Runtime sums int64 in float64, which loses the low bits of a number that is put together
    /// from its digits. So a short axis is added term by term.
    pub(super) fn reduction(
        &mut self,
        layer: &Layer,
        operation: ReduceOperation,
        axes: &[usize],
        keep_dims: bool,
    ) -> ValueId {
        let (x, ty) = (self.input(layer, 0), self.input_type(layer, 0));
        let is_exact_sum =
            operation == ReduceOperation::Sum && ty.dtype == DType::Int64 && axes.len() == 1;
        let Some(count) = ty.shape[axes[0]]
            .fixed()
            .filter(|count| is_exact_sum && (1..=MOST_DIGITS).contains(count))
        else {
            return self.reduce(operation, x, axes, keep_dims);
        };
        let term = |writer: &mut Self, index| {
            let index = if keep_dims { writer.integers([index]) } else { writer.integer(index) };
            writer.gather(x, index, axes[0])
        };
        let first = term(self, 0);
        (1..count).fold(first, |sum, index| {
            let term = term(self, index);
            self.node("Add", &[sum, term])
        })
    }

    pub(super) fn cumulative(&mut self, layer: &Layer, exclusive: bool, reverse: bool) -> ValueId {
        let inputs = self.inputs(layer);
        self.node_with(
            "CumSum",
            &inputs,
            vec![("exclusive", exclusive.into()), ("reverse", reverse.into())],
        )
    }

    pub(super) fn scale(
        &mut self,
        layer: &Layer,
        axis: usize,
        scale: Option<&Tensor>,
        shift: Option<&Tensor>,
    ) -> ValueId {
        let (mut x, rank) = (self.input(layer, 0), self.result_type(layer).shape.len());
        for (operator, numbers) in [("Mul", scale), ("Add", shift)] {
            let Some(numbers) = numbers else { continue };
            let numbers = self.constant(
                numbers.reshaped(&[vec![numbers.len()], vec![1; rank - axis - 1]].concat()),
            );
            x = self.node(operator, &[x, numbers]);
        }
        x
    }

    /// The dequantized weights that a tensor holds with more axes. Parsers fuse only those of two.
    fn dequantized_matrix(&self, id: TensorId) -> Option<TensorId> {
        let layer = self.facts.producer(id)?;
        let LayerKind::Shuffle(Shuffle { first: None, second: None, .. }) = layer.kind else {
            return None;
        };
        let (matrix, shape) = (operand(layer, 0), &self.network[id].shape);
        let is_dequantized =
            matches!(self.facts.producer(matrix)?.kind, LayerKind::Dequantize { .. });
        (is_dequantized && self.network[matrix].shape == shape.last_chunk::<2>()?).then_some(matrix)
    }

    pub(super) fn matmul(&mut self, layer: &Layer, operations: [MatrixOperation; 2]) -> ValueId {
        let rank = self.input_type(layer, 0).shape.len()
            + usize::from(operations[0] == MatrixOperation::Vector);
        let operands = [0, 1].map(|side| {
            let weights = self.facts.constant(operand(layer, side)).map(Tensor::shape);
            let (x, own_rank) = match weights {
                // Runtimes have their fast kernels for weights of two axes.
                Some([batch @ .., rows, columns])
                    if side == 1
                        && operations[1] != MatrixOperation::Vector
                        && batch.iter().all(|&length| length == 1) =>
                {
                    (self.input_as(layer, side, &[*rows, *columns]), 2)
                }
                _ => match self.dequantized_matrix(operand(layer, side)).filter(|_| side == 1) {
                    Some(matrix) => (self.value(matrix), 2),
                    None => (self.input(layer, side), rank),
                },
            };
            match operations[side] {
                MatrixOperation::None => x,
                MatrixOperation::Transpose => self.transpose(
                    x,
                    &(0..own_rank - 2).chain([own_rank - 1, own_rank - 2]).collect::<Vec<_>>(),
                ),
                MatrixOperation::Vector => self.along("Unsqueeze", x, &[rank - 2 + side]),
            }
        });
        let product = self.node("MatMul", &operands);
        let added: Vec<_> = (0..2)
            .filter(|&side| operations[side] == MatrixOperation::Vector)
            .map(|side| rank - 2 + side)
            .collect();
        if added.is_empty() { product } else { self.along("Squeeze", product, &added) }
    }

    pub(super) fn random(&mut self, layer: &Layer, distribution: Distribution) -> ValueId {
        let (shape, first, second) =
            (self.input_as_int64(layer, 0), self.input(layer, 1), self.input(layer, 2));
        let like = self.node("ConstantOfShape", &[shape]);
        let numbers = self.node(&format!("Random{distribution:?}Like"), &[like]);
        let spread = if distribution == Distribution::Uniform {
            self.node("Sub", &[second, first])
        } else {
            second
        };
        let numbers = self.node("Mul", &[numbers, spread]);
        self.node("Add", &[numbers, first])
    }
}
