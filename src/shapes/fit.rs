//! Gives a tensor the type that an input has, where no value is lost.

use trtforge_tensor::{DType, Tensor};

use super::{Input, Profiles};
use crate::Result;
use crate::error::bad_inputs;

impl Profiles {
    /// Gives each tensor its input's type, and checks the tensors as an engine would.
    pub fn fit(&self, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        self.span.check_count(tensors)?;
        let fitted = self.span.inputs.iter().zip(tensors).map(|(input, tensor)| input.fit(tensor));
        let fitted = fitted.collect::<Result<Vec<_>>>()?;
        self.check(&fitted).map(|()| fitted)
    }
}

impl Input {
    /// NumPy's default types are float64 and int64, whatever a model takes. Floats are rounded, and
    /// integers and booleans must keep their values. One kind is never taken for the other: an
    /// image of integers has as a rule not been scaled.
    pub(crate) fn fit(&self, tensor: &Tensor) -> Result<Tensor> {
        let (name, from, to) = (&self.name, tensor.dtype(), self.dtype);
        if from == to {
            return Ok(tensor.clone());
        }
        let is_whole = |dtype: DType| dtype.is_integer() || dtype == DType::Bool;
        if !(from.is_float() && to.is_float() || is_whole(from) && is_whole(to)) {
            bad_inputs!("input `{name}` is {from}, and the model takes {to}");
        }
        let cast = tensor.cast(to);
        let lost = if from.is_float() {
            let (before, after) = (tensor.to_f64(), cast.to_f64());
            let mut pairs = before.iter().zip(&*after);
            pairs
                .find(|(old, new)| old.is_finite() != new.is_finite())
                .map(|pair| format!("{:e}", pair.0))
        } else {
            let mut pairs = whole_numbers(tensor).into_iter().zip(whole_numbers(&cast));
            pairs.find(|(old, new)| old != new).map(|pair| pair.0.to_string())
        };
        match lost {
            Some(value) => {
                bad_inputs!("input `{name}` holds {value}, which does not fit the model's {to}")
            }
            None => Ok(cast),
        }
    }
}

fn whole_numbers(tensor: &Tensor) -> Vec<i128> {
    let is_unsigned = tensor.dtype() == DType::UInt64;
    let widen = |&bits: &i64| if is_unsigned { (bits as u64).into() } else { i128::from(bits) };
    tensor.to_i64().iter().map(widen).collect()
}
