//! Float64 arithmetic on widened floats, where float32 loses nothing that the result keeps.

use std::f64::consts::TAU;

use trtforge_layers::{ElementWiseOperation, LayerKind, ReduceOperation, UnaryOperation};
use trtforge_tensor::{DType, Tensor};

use crate::{Builder, Result, Value};

/// So many roundings to float32 stay below an eighth of one to float16.
const MOST_ROUNDINGS: f64 = 1024.0;
/// The sizes that float32 holds with all its digits.
const NORMAL: [f64; 2] = [f32::MIN_POSITIVE as f64, f32::MAX as f64];
/// A whole turn, for the integer part of an angle's factor.
const TURN: i64 = 1 << 24;

/// What is known of a float64 tensor that is held in float32.
#[derive(Clone)]
pub(crate) struct Narrowed {
    /// Its relative error, in roundings to float32.
    roundings: f64,
    /// The least and the greatest size of its finite elements that are not 0.
    sizes: [f64; 2],
    /// Sums of such terms do not cancel.
    is_never_negative: bool,
    /// An exact tensor and a constant whose product it is.
    factors: Option<(Value, Tensor)>,
}

impl Narrowed {
    pub fn widened_from(dtype: DType) -> Self {
        let sizes =
            if dtype == DType::Float16 { [2f64.powi(-24), 65504.0] } else { [0.0, NORMAL[1]] };
        Self { roundings: 0.0, sizes, is_never_negative: false, factors: None }
    }

    fn of_constant(tensor: &Tensor) -> Self {
        let numbers = tensor.to_f64();
        let sizes = || numbers.iter().map(|x| x.abs()).filter(|&size| size > 0.0);
        let sizes = [sizes().fold(1.0, f64::min), sizes().fold(1.0, f64::max)];
        Self {
            roundings: 1.0,
            sizes,
            is_never_negative: numbers.iter().all(|&x| x >= 0.0),
            factors: None,
        }
    }

    pub fn is_exact(&self) -> bool {
        self.roundings == 0.0
    }

    pub fn is_exact_in(&self, dtype: DType) -> bool {
        matches!(dtype, DType::Float16 | DType::BFloat16) && self.roundings <= MOST_ROUNDINGS
    }

    /// `None` for a layer that can magnify a relative error.
    fn after(kind: &LayerKind, known: &[Self], operands: &[&Value]) -> Option<Self> {
        use {ElementWiseOperation::*, LayerKind::*};
        let (a, b) = (&known[0], known.last()?);
        let ([low, high], [other_low, other_high]) = (a.sizes, b.sizes);
        let is_never_negative = a.is_never_negative && b.is_never_negative;
        let (roundings, sizes) = match kind {
            ElementWise(Prod) => (a.roundings + b.roundings, [low * other_low, high * other_high]),
            ElementWise(Div) => (a.roundings + b.roundings, [low / other_high, high / other_low]),
            ElementWise(Sum) if is_never_negative => {
                (a.roundings.max(b.roundings), [low.min(other_low), high + other_high])
            }
            Unary(UnaryOperation::Sqrt) => (a.roundings, a.sizes.map(f64::sqrt)),
            Unary(UnaryOperation::Recip) => (a.roundings, [high.recip(), low.recip()]),
            Reduce { operation: ReduceOperation::Sum | ReduceOperation::Avg, axes, .. }
                if is_never_negative =>
            {
                let count: f64 =
                    axes.iter().map(|&axis| operands[0].shape[axis].bounds().max as f64).product();
                (a.roundings + count.sqrt(), [low / count, high * count])
            }
            _ => return None,
        };
        let is_square = *kind == ElementWise(Prod) && operands[0] == operands[1];
        let fits = [a.sizes, b.sizes, sizes]
            .iter()
            .all(|[low, high]| NORMAL[0] <= *low && *high <= NORMAL[1]);
        let roundings = if fits { roundings + 1.0 } else { f64::INFINITY };
        Some(Self {
            roundings,
            sizes,
            is_never_negative: is_never_negative || is_square,
            factors: None,
        })
    }
}

impl Builder {
    pub(crate) fn known_error(&self, x: &Value) -> Option<Narrowed> {
        let own = self.narrowed_float64.borrow().get(&x.tensor_id()?).cloned();
        own.or_else(|| match self.producer(x)? {
            (LayerKind::Shuffle(_), inputs) => {
                self.known_error(&inputs[0]).filter(Narrowed::is_exact)
            }
            _ => None,
        })
    }

    /// Applies a layer in float32, if its error is known. A later cast decides whether that is small enough.
    pub(crate) fn in_float32_with_known_error(
        &self,
        kind: &LayerKind,
        operands: &[&Value],
    ) -> Result<Option<Value>> {
        let known = operands
            .iter()
            .map(|x| x.constant().map(Narrowed::of_constant).or_else(|| self.known_error(x)));
        let Some(known) = known.collect::<Option<Vec<_>>>().filter(|_| self.joins_nodes()) else {
            return Ok(None);
        };
        if let (LayerKind::Unary(UnaryOperation::Sin | UnaryOperation::Cos), Some((x, rates))) =
            (kind, &known[0].factors)
        {
            self.has_rounded_float64.set(true);
            let result = self.layer(kind.clone(), &[&self.angle_within_turns(x, rates)?])?;
            return Ok(Some(result.relabelled(DType::Float64)));
        }
        let Some(mut result) = Narrowed::after(kind, &known, operands) else { return Ok(None) };
        let singles = Vec::from_iter(operands.iter().map(|x| x.relabelled(DType::Float32)));
        if *kind == LayerKind::ElementWise(ElementWiseOperation::Prod) {
            let is_slow = |rates: &&Tensor| rates.to_f64().iter().all(|rate| rate.abs() <= TAU);
            let factors = |at: usize| {
                Some((singles[at].clone(), operands[1 - at].constant().filter(is_slow)?.clone()))
            };
            result.factors = (0..2).filter(|&at| known[at].is_exact()).find_map(factors);
        }
        let single = self.layer(kind.clone(), &Vec::from_iter(&singles))?;
        let Some(id) = single.tensor_id() else { return Ok(None) };
        self.narrowed_float64.borrow_mut().insert(id, result);
        Ok(Some(single.relabelled(DType::Float64)))
    }

    /// `x · rates`, less whole turns. Those are counted in integers, so a large `x` costs no digits.
    fn angle_within_turns(&self, x: &Value, rates: &Tensor) -> Result<Value> {
        let (unit, numbers) = (TAU / TURN as f64, rates.to_f64());
        let steps = Vec::from_iter(numbers.iter().map(|rate| (rate / unit).round() as i64));
        let rest = Vec::from_iter(
            numbers.iter().zip(&steps).map(|(rate, &steps)| (rate - steps as f64 * unit) as f32),
        );
        let (whole, shape) = (self.round(x)?, rates.shape());
        let count = self.cast(
            &self.select(&self.less(self.abs(&whole)?, 2f64.powi(38))?, &whole, 0)?,
            DType::Int64,
        )?;
        let within =
            self.remainder(&self.mul(count, Value::from(Tensor::new(shape, steps)))?, TURN)?;
        let fine = self.add(
            self.mul(&whole, Value::from(Tensor::new(shape, rest)))?,
            self.mul(self.sub(x, &whole)?, Value::from(rates.cast(DType::Float32)))?,
        )?;
        self.add(self.mul(self.cast(&within, DType::Float32)?, unit)?, fine)
    }
}
