//! What a network's 16-bit layers assume of the values at its inputs and outputs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use trtforge_tensor::{DType, Tensor, vectorized};

/// No layer can check these, so whoever runs the network on host tensors does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assumptions {
    /// By the name of an input.
    pub inputs: BTreeMap<String, ValueRange>,
    /// The outputs that show an overflow in a layer whose size is not proven, by not being finite.
    pub finite_outputs: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ValueRange {
    pub low: f64,
    pub high: f64,
    /// A tensor whose elements are all smaller loses its digits in float16. 0 if it cannot.
    pub least_peak: f64,
}

#[derive(Debug, thiserror::Error)]
pub enum BrokenAssumption {
    #[error("input `{name}` holds {value}, and the engine's 16-bit layers assume values from {} to {}", range.low, range.high)]
    OutOfRange { name: String, value: f32, range: ValueRange },
    #[error(
        "input `{name}` holds nothing larger than {peak:e}, which is too small for the engine's 16-bit layers"
    )]
    TooSmall { name: String, peak: f32 },
    #[error(
        "output `{0}` is not finite, so a 16-bit layer has probably exceeded the size that was assumed of it"
    )]
    NotFinite(String),
}

impl BrokenAssumption {
    /// Whether it was found before anything ran.
    pub fn is_of_an_input(&self) -> bool {
        !matches!(self, Self::NotFinite(_))
    }
}

/// The least and the greatest element that is not NaN, and whether all are finite.
fn extremes(tensor: &Tensor) -> ([f32; 2], bool) {
    // The bits of floats order as integers do, once negative ones are mirrored. Integers vectorize.
    let ordered = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let values = tensor.to_f32();
    let (low, high, is_finite) = vectorized(
        #[inline(always)]
        || {
            let (mut low, mut high, mut is_finite) = (i32::MAX, i32::MIN, true);
            for value in &*values {
                let key = ordered(value.to_bits() as i32);
                low = low.min(if value.is_nan() { i32::MAX } else { key });
                high = high.max(if value.is_nan() { i32::MIN } else { key });
                is_finite &= value.is_finite();
            }
            (low, high, is_finite)
        },
    );
    ([low, high].map(|key| f32::from_bits(ordered(key) as u32)), is_finite)
}

impl ValueRange {
    /// An element of the tensor that lies outside.
    pub fn outlier(&self, tensor: &Tensor) -> Option<f32> {
        self.outside(extremes(tensor).0, tensor.dtype())
    }

    /// A value at an end of the range may have been rounded outwards to its type.
    fn outside(&self, extremes: [f32; 2], dtype: DType) -> Option<f32> {
        let ends = Tensor::vector(vec![self.low, self.high]);
        let rounded = if dtype.is_float() { ends.cast(dtype) } else { ends };
        let [low, high] = [0, 1].map(|end| rounded.to_f32()[end]);
        extremes.into_iter().find(|&value| value < low || value > high)
    }

    fn fitted(&self, tensor: &Tensor) -> Tensor {
        let values = tensor.to_f64();
        let fit = |&value: &f64| {
            // Floats keep their distance from the point of the range that is nearest to 0, as far as it has room.
            let centre = 0f64.clamp(self.low, self.high);
            let is_below = centre == self.high || (value < 0.0 && centre > self.low);
            let room = if is_below { self.low - centre } else { self.high - centre };
            match tensor.dtype().is_float() {
                true => centre + (value.abs() * room.abs().min(1.0)).min(room.abs()).copysign(room),
                false => value.min(self.high.floor()).max(self.low.ceil()),
            }
        };
        Tensor::new(tensor.shape(), values.iter().map(fit).collect()).cast(tensor.dtype())
    }
}

impl Assumptions {
    /// Brings a made-up tensor for an input into the input's range.
    pub fn fitted(&self, name: &str, tensor: Tensor) -> Tensor {
        self.inputs.get(name).map_or(tensor.clone(), |range| range.fitted(&tensor))
    }

    /// Returns whether the inputs that it looked at are finite, so that the outputs should be.
    pub fn check_inputs<'t>(
        &self,
        inputs: impl IntoIterator<Item = (&'t str, &'t Tensor)>,
    ) -> Result<bool, BrokenAssumption> {
        let (mut are_finite, mut too_small, mut has_usual_size) = (true, None, false);
        for (name, tensor) in inputs {
            let range = self.inputs.get(name);
            if range.is_none() && (self.finite_outputs.is_empty() || !tensor.dtype().is_float()) {
                continue;
            }
            let ([low, high], is_finite) = extremes(tensor);
            are_finite &= is_finite;
            let Some(&range) = range else { continue };
            if let Some(value) = range.outside([low, high], tensor.dtype()) {
                return Err(BrokenAssumption::OutOfRange { name: name.into(), value, range });
            }
            // A state that has decayed is harmless beside an input of usual size, and zeros are exact.
            match high.max(-low) {
                peak if peak > 0.0 && f64::from(peak) < range.least_peak => {
                    too_small = Some(BrokenAssumption::TooSmall { name: name.into(), peak })
                }
                peak => has_usual_size |= peak > 0.0 && range.least_peak > 0.0,
            }
        }
        too_small.filter(|_| !has_usual_size).map_or(Ok(are_finite), Err)
    }

    pub fn check_outputs<'t>(
        &self,
        outputs: impl IntoIterator<Item = (&'t str, &'t Tensor)>,
    ) -> Result<(), BrokenAssumption> {
        let mut watched =
            outputs.into_iter().filter(|(name, _)| self.finite_outputs.contains(*name));
        let broken = watched.find(|(_, tensor)| !extremes(tensor).1);
        broken.map_or(Ok(()), |(name, _)| Err(BrokenAssumption::NotFinite(name.into())))
    }
}
