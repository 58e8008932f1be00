//! A type that TensorRT lacks is held in a wider type, its carrier, with the same values.
//!
//! Arithmetic on a narrow integer is followed by a wrap-around into its range, so results are
//! exact. `uint64` is held as the `int64` with the same bits.

use trtforge_layers::{ElementWiseOperation, LayerKind, ReduceOperation};
use trtforge_tensor::{DType, Minifloat, Tensor};

use crate::ops::is_worth_compressing;
use crate::value::Content;
use crate::{Builder, Result, Value, decline, float64};

const TWO_TO_THE_64: f64 = 18_446_744_073_709_551_616.0;

/// How a layer treats the type of its data.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// Each output element is an input element.
    Moves,
    /// Each output element is an input element, chosen by comparing the inputs.
    Orders,
    /// The result can leave a narrow type's range.
    Computes,
    Divides,
}

/// The layer's effect, and a test of whether an input index is data of the first output's type.
fn data_of(kind: &LayerKind) -> (Effect, fn(usize) -> bool) {
    use ElementWiseOperation as Binary;
    use LayerKind::*;
    match kind {
        ElementWise(Binary::Max | Binary::Min | Binary::Less | Binary::Greater) => {
            (Effect::Orders, |_| true)
        }
        ElementWise(Binary::Div | Binary::FloorDiv) => (Effect::Divides, |_| true),
        ElementWise(_) | Unary(_) => (Effect::Computes, |_| true),
        Reduce { operation: ReduceOperation::Max | ReduceOperation::Min, .. } | TopK { .. } => {
            (Effect::Orders, |i| i == 0)
        }
        Reduce { operation: ReduceOperation::Avg, .. } => (Effect::Divides, |i| i == 0),
        Reduce { .. } | Cumulative { .. } => (Effect::Computes, |i| i == 0),
        Select | Fill(_) | Random(_) => (Effect::Moves, |i| i > 0),
        Concatenation { .. } | ConditionalOutput(_) | Recurrence(_) => (Effect::Moves, |_| true),
        Scatter { .. } => (Effect::Moves, |i| i != 1),
        KvCacheUpdate => (Effect::Moves, |i| i != 2),
        Cast(_) | Shape | Quantize { .. } | Dequantize { .. } | DynamicQuantize { .. } => {
            (Effect::Moves, |_| false)
        }
        _ => (Effect::Moves, |i| i == 0),
    }
}

impl Builder {
    /// The type that layers compute `dtype` in.
    pub fn carrier(&self, dtype: DType) -> Result<DType> {
        use DType::*;
        Ok(match dtype {
            Bool | Int32 | Int64 | Float16 | BFloat16 | Float32 => dtype,
            UInt32 | UInt64 => Int64,
            Float64 if self.keeps_float64(dtype) => return float64::refuse(),
            _ if dtype.is_integer() => Int32,
            _ if dtype.is_float() => Float32,
            _ => decline!("TensorRT has no {dtype} tensors"),
        })
    }

    /// The type that an engine's input or output has for `dtype`.
    pub(crate) fn port_type(&self, dtype: DType) -> Result<DType> {
        match dtype {
            DType::Int8 | DType::UInt8 => Ok(dtype),
            DType::Float64 => Ok(DType::Float32),
            _ => self.carrier(dtype),
        }
    }

    /// The value in its carrier type.
    pub fn carried(&self, value: &Value) -> Result<Value> {
        if value.is_sequence() {
            decline!(
                "TensorRT has no sequences; a sequence converts only if the model makes tensors of it again"
            );
        }
        if let Some((_, [then, otherwise])) = value.either() {
            decline!("a conditional makes it {then} or {otherwise}, and TensorRT needs one rank");
        }
        if let Content::Flat(flat) = &value.content {
            return self.reshape(&self.carried(flat)?, &value.shape);
        }
        if value.is_padded() {
            return Ok(value.in_buffer(self.carried(value.buffer())?));
        }
        if let Some(numbers) = self.without_quantize_layer(value)? {
            return Ok(numbers);
        }
        let carrier = self.carrier(value.dtype)?;
        let Content::Computed(id) = value.content else { return Ok(value.relabelled(carrier)) };
        let id = self.emitter.borrow_mut().cast(id, carrier)?;
        Ok(Value { dtype: carrier, shape: value.shape.clone(), content: Content::Computed(id) })
    }

    /// Applies a layer in the carrier types, and converts its result back to the model's type.
    pub(crate) fn in_carrier_types(
        &self,
        kind: LayerKind,
        inputs: &[Option<&Value>],
    ) -> Result<Vec<Value>> {
        let (effect, is_data) = data_of(&kind);
        let mut data =
            inputs.iter().enumerate().filter_map(|(index, input)| input.filter(|_| is_data(index)));
        let dtype = data.next().map(Value::dtype);
        if let Some(other) = data.find(|other| Some(other.dtype) != dtype) {
            crate::invalid!(
                "the operands have different types, {} and {}",
                dtype.unwrap_or(other.dtype),
                other.dtype
            );
        }
        // Adding 2^63 makes signed comparisons order unsigned numbers correctly. Adding it again
        // undoes that.
        let reorders = dtype == Some(DType::UInt64) && effect == Effect::Orders;
        if dtype == Some(DType::UInt64) && effect == Effect::Divides {
            let (LayerKind::ElementWise(_), [Some(a), Some(b)]) = (&kind, inputs) else {
                decline!("TensorRT cannot average uint64")
            };
            return Ok(vec![self.divide_unsigned(a, b)?]);
        }
        let stays = inputs.iter().flatten().any(|input| input.constant().is_none());
        let mut carried = Vec::with_capacity(inputs.len());
        for (index, input) in inputs.iter().enumerate() {
            carried.push(match input {
                Some(quantized) if index == 0 && matches!(kind, LayerKind::Dequantize { .. }) => {
                    Some((*quantized).clone())
                }
                Some(value) if reorders && is_data(index) => {
                    Some(self.add(self.carried(value)?, i64::MIN)?)
                }
                Some(value) if stays && is_worth_compressing(value) => {
                    Some(self.cast(&self.decompressed(value)?, self.carrier(value.dtype)?)?)
                }
                Some(value) => Some(self.carried(value)?),
                None => None,
            });
        }
        let mut outputs =
            self.apply(kind, &carried.iter().map(Option::as_ref).collect::<Vec<_>>())?;
        if let (Some(dtype), Some(result)) = (dtype, outputs.first_mut())
            && result.dtype != dtype
            && result.dtype != DType::Bool
        {
            *result = match effect {
                Effect::Orders if reorders => self.add(&*result, i64::MIN)?.relabelled(dtype),
                Effect::Moves | Effect::Orders => result.relabelled(dtype),
                Effect::Computes | Effect::Divides => self.narrowed(result, dtype)?,
            };
        }
        Ok(outputs)
    }

    /// Divides uint64 with signed layers. Half the dividend fits in int64, and doubling that
    /// quotient is at most 1 too low, which one correction fixes.
    fn divide_unsigned(&self, a: &Value, b: &Value) -> Result<Value> {
        let (signed_a, signed_b) = (self.carried(a)?, self.carried(b)?);
        let high_half = self.add(self.div(self.sub(&signed_a, i64::MIN)?, 2)?, 1i64 << 62)?;
        let half = self.select(&self.less(&signed_a, 0)?, high_half, self.div(&signed_a, 2)?)?;
        let estimate = self
            .select(&self.less(&signed_b, 0)?, 0, self.mul(self.div(half, &signed_b)?, 2)?)?
            .relabelled(DType::UInt64);
        let is_short = self.at_most(b, self.sub(a, self.mul(&estimate, b)?)?)?;
        self.add(&estimate, self.cast(&is_short, DType::UInt64)?)
    }

    /// Converts as C does; see [`Tensor::cast`].
    pub fn cast(&self, x: &Value, to: DType) -> Result<Value> {
        if x.dtype == to {
            return Ok(x.clone());
        }
        if Minifloat::of(to).is_some() {
            return self.round_to_minifloat(x, to, true);
        }
        if x.dtype.is_real() && to.is_real() && x.constant().is_some() {
            return Ok(x.relabelled(to));
        }
        if self.keeps_float64(x.dtype) || self.keeps_float64(to) {
            return self.cast_float64(x, to);
        }
        if let Some(chosen) = self.choose_after_cast(x, to) {
            return chosen;
        }
        let (wide, carrier) = (self.carried(x)?, self.carrier(to)?);
        let native = |x: &Value, to: DType| match x.dtype == to {
            true => Ok(x.clone()),
            false => self.layer(LayerKind::Cast(to), &[x]),
        };
        let converted = match (x.dtype, to) {
            (DType::UInt64, _) if to.is_float() => {
                let signed = native(&wide, DType::Float32)?;
                native(
                    &self.select(
                        &self.less(&wide, 0)?,
                        self.add(&signed, TWO_TO_THE_64)?,
                        &signed,
                    )?,
                    carrier,
                )?
            }
            (_, DType::UInt64) if x.dtype.is_float() => {
                let x = native(&wide, DType::Float32)?;
                native(
                    &self.select(
                        &self.less(&x, TWO_TO_THE_64 / 2.0)?,
                        &x,
                        self.sub(&x, TWO_TO_THE_64)?,
                    )?,
                    carrier,
                )?
            }
            _ => native(&wide, carrier)?,
        };
        if let Some((low, high)) =
            to.integer_range().filter(|_| x.dtype.is_float() && to.bits() < 8)
        {
            let fits = self.equal(self.clamp(&converted, low, high)?, &converted)?;
            return Ok(self.select(&fits, &converted, 0)?.relabelled(to));
        }
        let source_range =
            if x.dtype == DType::Bool { Some((0, 1)) } else { x.dtype.integer_range() };
        let fits = source_range
            .zip(to.integer_range())
            .is_some_and(|(from, to)| to.0 <= from.0 && from.1 <= to.1);
        if fits { Ok(converted.relabelled(to)) } else { self.narrowed(&converted, to) }
    }

    /// Relabels a carrier as `dtype`. The caller must know that all its values fit `dtype`.
    pub fn reinterpret(&self, x: &Value, dtype: DType) -> Result<Value> {
        Ok(self.cast(x, self.carrier(dtype)?)?.relabelled(dtype))
    }

    /// Brings the values of a carrier into the range of `dtype`.
    fn narrowed(&self, wide: &Value, dtype: DType) -> Result<Value> {
        if wide.constant().is_some() || dtype.bits() >= wide.dtype.bits() {
            return Ok(wide.relabelled(dtype));
        }
        let Some((low, high)) = dtype.integer_range() else {
            return self.round_to_minifloat(wide, dtype, true);
        };
        let period = Value::from(Tensor::from_i64(wide.dtype, &[], vec![high - low + 1]));
        Ok(self.add(self.modulo(&self.sub(wide, low)?, &period)?, low)?.relabelled(dtype))
    }
}
