//! Casts and quantization.

use trtforge_formats::onnx::dtype_to_code;
use trtforge_graph::ValueId;
use trtforge_layers::{Layer, LayerKind, NVFP4_BLOCK, TensorId, TensorType};
use trtforge_tensor::{DType, Tensor};

use crate::writer::{Writer, operand};

/// The opset that brought scales for blocks.
const BLOCKS_OPSET: u32 = 21;
const FLOAT4_OPSET: u32 = 23;

impl Writer<'_> {
    /// TensorRT 10 casts uint8 only to and from floats, and int8 only by quantizing. Float32 holds
    /// both exactly.
    pub(crate) fn converted(&mut self, x: ValueId, ty: &TensorType, to: DType) -> ValueId {
        let is_byte = |dtype| matches!(dtype, DType::Int8 | DType::UInt8);
        if ty.dtype == to || !(is_byte(ty.dtype) || is_byte(to)) {
            return self.cast(x, ty.dtype, to);
        }
        // Quantization takes no scalar.
        let is_wrapped = ty.shape.is_empty() && [ty.dtype, to].contains(&DType::Int8);
        let x = if is_wrapped { self.along("Unsqueeze", x, &[0]) } else { x };
        let (one, zero) = (self.number(DType::Float32, 1.0), self.number(DType::Int8, 0.0));
        let floats = match ty.dtype {
            DType::Int8 => self.node("DequantizeLinear", &[x, one, zero]),
            from if from.is_float() && to == DType::Int8 => {
                let truncated = self.cast(x, from, DType::Int32);
                self.cast(truncated, DType::Int32, DType::Float32)
            }
            from => self.cast(x, from, DType::Float32),
        };
        let result = match to {
            DType::Int8 => self.node("QuantizeLinear", &[floats, one, zero]),
            _ => self.cast(floats, DType::Float32, to),
        };
        if is_wrapped { self.along("Squeeze", result, &[0]) } else { result }
    }

    /// ONNX has no such operator, so this is the node that NVIDIA's parser knows.
    pub(super) fn quantized_dynamically(
        &mut self,
        layer: &Layer,
        axis: usize,
    ) -> Vec<(TensorId, ValueId)> {
        let inputs = [self.input(layer, 0), self.input(layer, 1)].map(Some);
        let scale_type = i64::from(dtype_to_code(DType::Float8E4M3Fn));
        let attributes = vec![
            ("axis", axis.into()),
            ("block_size", NVFP4_BLOCK.into()),
            ("scale_type", scale_type.into()),
        ];
        self.model.header.opsets.insert("trt".into(), 1);
        let results = self.node_with_outputs("trt::TRT_FP4DynamicQuantize", &inputs, attributes, 2);
        layer.outputs.iter().copied().zip(results).collect()
    }

    pub(super) fn rescaled(&mut self, layer: &Layer, axis: Option<usize>, to: DType) -> ValueId {
        let (data, scale) = (self.input_type(layer, 0), self.input_type(layer, 1));
        if let (DType::Float4E2M1, Some(axis)) = (data.dtype, axis) {
            self.opset = self.opset.max(FLOAT4_OPSET);
            let (inputs, blocks) = (self.inputs(layer), ("block_size", NVFP4_BLOCK.into()));
            return self.node_with(
                "DequantizeLinear",
                &inputs,
                vec![("axis", axis.into()), blocks],
            );
        }
        let mut shape = scale.fixed_shape().expect("scales are constants");
        let mut attributes = Vec::new();
        if shape.iter().all(|&length| length == 1) {
            shape.clear();
        } else if shape.len() == 1 && data.shape.len() > 1 {
            attributes.push(("axis", axis.expect("the rules require it").into()));
        } else {
            let axis =
                (0..shape.len()).find(|&axis| data.shape[axis] != shape[axis] as i64).unwrap_or(0);
            attributes.push(("axis", axis.into()));
            let size = data.shape[axis].fixed().expect("blocks divide it") / shape[axis] as i64;
            if size > 1 || shape.len() > 1 {
                attributes.push(("block_size", size.into()));
                self.opset = self.opset.max(BLOCKS_OPSET);
            }
        }
        let (x, scales) = (self.value(operand(layer, 0)), self.input_as(layer, 1, &shape));
        let zeros = |dtype| Tensor::from_f32(dtype, &shape, vec![0.0; shape.iter().product()]);
        if matches!(layer.kind, LayerKind::Dequantize { .. }) {
            // With one scale and no zero point, ONNX Runtime's optimizer requantizes to uint8.
            let zero = shape.is_empty().then(|| self.constant(zeros(data.dtype)));
            let result = self.node_with(
                "DequantizeLinear",
                &[&[x, scales], zero.as_slice()].concat(),
                attributes,
            );
            return self.cast(result, scale.dtype, to);
        }
        let zeros = self.constant(zeros(to));
        let x = self.cast(x, data.dtype, scale.dtype);
        self.node_with("QuantizeLinear", &[x, scales, zeros], attributes)
    }
}
