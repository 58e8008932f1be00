//! Quantized tensors. TensorRT keeps a constant in 4 or 8 bits only behind a Dequantize layer, and
//! only if it is signed.

use trtforge_layers::{LayerKind, NVFP4_BLOCK, Release};
use trtforge_tensor::{DType, Tensor};

use crate::{Builder, Result, Value, decline};

/// A smaller constant costs less as floats than the layers that would expand it.
const FEWEST_TO_COMPRESS: usize = 1024;

pub(crate) fn is_worth_compressing(value: &Value) -> bool {
    value.constant().is_some_and(|tensor| tensor.len() >= FEWEST_TO_COMPRESS)
        && storage_type(value.dtype).is_some()
}

/// The TensorRT type that can store `dtype`, and the offset to subtract from each element to fit
/// it.
fn storage_type(dtype: DType) -> Option<(DType, f64)> {
    match dtype {
        DType::Int8 | DType::Int4 | DType::Float8E4M3Fn => Some((dtype, 0.0)),
        DType::Int2 | DType::UInt2 => Some((DType::Int4, 0.0)),
        DType::UInt8 => Some((DType::Int8, 128.0)),
        DType::UInt4 => Some((DType::Int4, 8.0)),
        _ => None,
    }
}

/// A constant in its storage type, and the offset that was subtracted from each element.
fn stored(value: &Value) -> Option<(Value, f64)> {
    let ((dtype, offset), tensor) = (storage_type(value.dtype)?, value.constant()?);
    // TensorRT needs a whole number of bytes, and at least one axis.
    if tensor.rank() == 0 || tensor.len() * dtype.bits() % 8 != 0 {
        return None;
    }
    // Flipping each element's top bit subtracts half of its range.
    let top_bits = if dtype == DType::Int4 { 0x88 } else { 0x80 };
    let flipped = || {
        Tensor::from_storage(
            dtype,
            tensor.shape(),
            tensor.bytes().iter().map(|byte| byte ^ top_bits).collect(),
        )
    };
    Some((if offset == 0.0 { tensor.cast(dtype) } else { flipped() }.into(), offset))
}

impl Builder {
    /// The numbers of a quantized tensor as float32. A large constant stays compressed in the engine.
    pub fn decompressed(&self, x: &Value) -> Result<Value> {
        let Some((signed, offset)) = is_worth_compressing(x).then(|| stored(x)).flatten() else {
            return self.cast(x, DType::Float32);
        };
        let floats = self.layer(
            LayerKind::Dequantize { axis: None, to: DType::Float32 },
            &[&signed, &Value::number(DType::Float32, 1.0)],
        )?;
        if offset == 0.0 { Ok(floats) } else { self.add(floats, offset) }
    }

    /// `(x - zero_point) * scale` as one Dequantize layer, which lets TensorRT compute in the
    /// quantized type. `None` unless the quantization is symmetric, with constant scales that the layer takes.
    pub fn dequantize_natively(
        &self,
        x: &Value,
        scale: &Value,
        zero_point: Option<&Value>,
        axis: usize,
        to: DType,
    ) -> Result<Option<Value>> {
        let is_quantize_output =
            x.dtype.bits() == 8 && scale.volume() == 1 && self.is_quantize_output(x);
        let Some((signed, offset)) =
            stored(x).or_else(|| is_quantize_output.then(|| (x.clone(), 0.0)))
        else {
            return Ok(None);
        };
        // ONNX Runtime's int4 scales are signed. TensorRT-RTX's own parser passes such blocks on to the layer,
        // though the header asks for positive scales.
        let may_be_signed = signed.dtype == DType::Int4
            && scale.rank() == 2
            && self.lowering.release == Release::Rtx1_7;
        if !zero_point.map_or(offset == 0.0, |zero| zero.is_all(offset))
            || !are_all(scale, |scale| scale > 0.0 || may_be_signed)
            || scale.dtype != to
        {
            return Ok(None);
        }
        let (axis, scale) = if scale.volume() == 1 {
            (None, self.reshape(scale, &[])?)
        } else {
            (Some(axis), scale.clone())
        };
        self.layer(LayerKind::Dequantize { axis, to }, &[&signed, &scale]).map(Some)
    }

    /// Like [`Builder::dequantize_natively`], for quantizing a computed tensor to int8 or float8
    /// with one scale. It saturates.
    pub fn quantize_natively(
        &self,
        x: &Value,
        scale: &Value,
        zero_point: Option<&Value>,
        to: DType,
    ) -> Result<Option<Value>> {
        let is_symmetric = matches!(to, DType::Int8 | DType::Float8E4M3Fn)
            && zero_point.is_none_or(|zero| zero.is_all(0.0));
        if !is_symmetric
            || !is_positive(scale)
            || scale.volume() != 1
            || scale.dtype != x.dtype
            || x.rank() == 0
        {
            return Ok(None);
        }
        self.layer(LayerKind::Quantize { axis: None, to }, &[x, &self.reshape(scale, &[])?])
            .map(Some)
    }

    fn is_quantize_output(&self, x: &Value) -> bool {
        let is_of_its_type = |kind| match kind {
            LayerKind::Quantize { to, .. } => to == x.dtype,
            kind => matches!(kind, LayerKind::DynamicQuantize { .. }),
        };
        self.producer(x.buffer()).is_some_and(|(kind, _)| is_of_its_type(kind))
    }

    /// NVFP4 as TensorRT's layer: float4 numbers, and each block's scale in units of `unit`. `None`
    /// for what the layer does not take, and for export, since ONNX has no such operator.
    pub fn quantize_dynamically(
        &self,
        x: &Value,
        unit: &Value,
        axis: usize,
    ) -> Result<Option<[Value; 2]>> {
        let fits =
            (2..=3).contains(&x.rank()) && axis + 2 >= x.rank() && x.shape[axis].fixed().is_some();
        if !fits || !is_positive(unit) || x.is_known() || x.is_padded() || self.parser().is_some() {
            return Ok(None);
        }
        let results = self.layer_outputs(
            LayerKind::DynamicQuantize { axis },
            &[Some(x), Some(&self.reshape(unit, &[])?)],
        )?;
        Ok(results.try_into().ok())
    }

    /// NVFP4 as one Dequantize layer. `None` unless the blocks' scales are dequantized float8.
    pub fn dequantize_float4(
        &self,
        x: &Value,
        scale: &Value,
        axis: usize,
        block_size: usize,
    ) -> Result<Option<Value>> {
        let has_float8_scales = matches!(self.producer(scale), Some((LayerKind::Dequantize { .. }, inputs)) if inputs[0].dtype == DType::Float8E4M3Fn);
        let is_weights = x.constant().is_some() && x.rank() == 2 && self.parser().is_none();
        let is_nvfp4 = x.dtype == DType::Float4E2M1
            && block_size == NVFP4_BLOCK
            && has_float8_scales
            && (is_weights || self.is_quantize_output(x))
            && scale.shape.get(axis).is_some_and(|blocks| blocks * block_size == x.shape[axis]);
        is_nvfp4
            .then(|| {
                self.layer(LayerKind::Dequantize { axis: Some(axis), to: scale.dtype }, &[x, scale])
            })
            .transpose()
    }

    /// Only a Dequantize layer reads float8 or float4. For any other reader, this gives a quantize
    /// layer's result as float32.
    pub(crate) fn without_quantize_layer(&self, x: &Value) -> Result<Option<Value>> {
        if !x.dtype.is_float() || x.dtype.bits() > 8 || !self.is_quantize_output(x) {
            return Ok(None);
        }
        let Some((LayerKind::Quantize { .. }, inputs)) = self.producer(x) else {
            decline!("what is quantized dynamically can only be dequantized, with its own scales")
        };
        let ratio = self.cast(&self.div(&inputs[0], &inputs[1])?, DType::Float32)?;
        self.carried(&self.round_to_minifloat(&ratio, x.dtype, true)?).map(Some)
    }
}

fn is_positive(scale: &Value) -> bool {
    are_all(scale, |scale| scale > 0.0)
}

fn are_all(scale: &Value, is_allowed: impl Fn(f32) -> bool) -> bool {
    let is_native = matches!(scale.dtype, DType::Float32 | DType::Float16 | DType::BFloat16);
    is_native
        && scale.constant().is_some_and(|scales| {
            scales.to_f32().iter().all(|scale| is_allowed(*scale) && scale.is_finite())
        })
}
