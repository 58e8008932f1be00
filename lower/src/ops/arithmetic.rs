//! Elementwise operations.

use trtforge_layers::{ActivationType, ElementWiseOperation, LayerKind, UnaryOperation};
use trtforge_tensor::{DType, Dim, Tensor};

use crate::{Builder, Error, Result, Value};

/// An operand. A bare number gets the type of the other operand.
#[derive(Clone)]
pub enum Arg {
    Value(Value),
    Float(f64),
    Integer(Dim),
}

macro_rules! arg_from {
    ($($from:ty => $convert:expr),* $(,)?) => {$(
        impl From<$from> for Arg {
            fn from(from: $from) -> Self {
                $convert(from)
            }
        }
    )*};
}

arg_from! {
    Value => Arg::Value,
    &Value => |value: &Value| Arg::Value(value.clone()),
    f64 => Arg::Float,
    f32 => |number: f32| Arg::Float(number.into()),
    Dim => Arg::Integer,
    &Dim => |dim: &Dim| Arg::Integer(dim.clone()),
    i32 => |number: i32| Arg::Integer(number.into()),
    i64 => |number: i64| Arg::Integer(number.into()),
    usize => |number: usize| Arg::Integer(number.into()),
}

macro_rules! binary_methods {
    ($($method:ident => $operation:ident),* $(,)?) => {$(
        pub fn $method(&self, a: impl Into<Arg>, b: impl Into<Arg>) -> Result<Value> {
            self.binary(ElementWiseOperation::$operation, a.into(), b.into())
        }
    )*};
}

macro_rules! unary_methods {
    ($($method:ident => $operation:ident),* $(,)?) => {$(
        pub fn $method(&self, x: &Value) -> Result<Value> {
            self.unary(UnaryOperation::$operation, x)
        }
    )*};
}

impl Builder {
    binary_methods! {
        add => Sum, sub => Sub, mul => Prod, div => Div, pow => Pow, min => Min, max => Max,
        and => And, or => Or, xor => Xor, equal => Equal, less => Less, greater => Greater,
    }

    unary_methods! {
        abs => Abs, neg => Neg, not => Not, sign => Sign, exp => Exp, log => Log, sqrt => Sqrt,
        sin => Sin, cos => Cos,
        floor => Floor, ceil => Ceil, round => Round, is_nan => IsNan, is_inf => IsInf,
    }

    /// An operand as a value. A number becomes a scalar of `dtype`.
    pub fn typed(&self, operand: impl Into<Arg>, dtype: DType) -> Result<Value> {
        match operand.into() {
            Arg::Value(value) => Ok(value),
            Arg::Float(number) => self.cast(&Tensor::scalar(number).into(), dtype),
            Arg::Integer(dim) => self.cast(&Value::from_dim(dim), dtype),
        }
    }

    fn pair(&self, a: Arg, b: Arg) -> Result<[Value; 2]> {
        let ((Arg::Value(tensor), _) | (_, Arg::Value(tensor))) = (&a, &b) else {
            return Err(Error::Internal("neither operand is a tensor".into()));
        };
        let dtype = tensor.dtype;
        Ok([self.typed(a, dtype)?, self.typed(b, dtype)?])
    }

    /// Prepends dimensions of 1 until all values have the highest rank among them.
    pub fn aligned<const N: usize>(&self, mut values: [Value; N]) -> Result<[Value; N]> {
        let rank = values.iter().map(Value::rank).max().unwrap_or(0);
        for value in &mut values {
            *value = self.with_rank(value, rank)?;
        }
        Ok(values)
    }

    pub fn binary(&self, operation: ElementWiseOperation, a: Arg, b: Arg) -> Result<Value> {
        use ElementWiseOperation::*;
        let [mut a, mut b] = self.aligned(self.pair(a, b)?)?;
        let neutral = match operation {
            Prod | Div => Some(1.0),
            // Adding zero to a float turns -0.0 into 0.0.
            Sum | Sub if a.dtype.is_integer() => Some(0.0),
            _ => None,
        };
        if a.dtype == b.dtype && neutral.is_some() && b.as_number() == neutral {
            return Ok(a);
        }
        if let Some(decided) = self.decided_logic(operation, [&a, &b]) {
            return decided;
        }
        if a.dtype == DType::Bool
            && b.dtype == DType::Bool
            && !operation.is_logical()
            && operation != Equal
        {
            [a, b] = [self.cast(&a, DType::Int32)?, self.cast(&b, DType::Int32)?];
            return self
                .cast(&self.layer(LayerKind::ElementWise(operation), &[&a, &b])?, DType::Bool);
        }
        self.layer(LayerKind::ElementWise(operation), &[&a, &b])
    }

    /// `a <= b`, which is false if either is NaN.
    pub fn at_most(&self, a: impl Into<Arg>, b: impl Into<Arg>) -> Result<Value> {
        let [a, b] = self.pair(a.into(), b.into())?;
        if a.dtype.is_float() {
            self.or(self.less(&a, &b)?, self.equal(&a, &b)?)
        } else {
            self.not(&self.greater(a, b)?)
        }
    }

    /// Clamps `x`. The result is `high` if `low > high`.
    pub fn clamp(&self, x: &Value, low: impl Into<Arg>, high: impl Into<Arg>) -> Result<Value> {
        self.min(self.max(x, low)?, high)
    }

    /// The integer remainder with the sign of `a`.
    pub fn remainder(&self, a: &Value, b: impl Into<Arg>) -> Result<Value> {
        let b = self.typed(b, a.dtype)?;
        self.sub(a, self.mul(self.div(a, &b)?, &b)?)
    }

    /// The integer remainder with the sign of `b`.
    ///
    /// Avoids TensorRT's floor division, whose remainders are reported to be wrong above 2^24.
    pub fn modulo(&self, a: &Value, b: impl Into<Arg>) -> Result<Value> {
        let b = self.typed(b, a.dtype)?;
        let remainder = self.remainder(a, &b)?;
        if a.dtype.is_unsigned_integer() {
            return Ok(remainder);
        }
        let signed = if b.as_number().is_some_and(|b| b > 0.0) {
            remainder.clone()
        } else {
            self.mul(&remainder, self.sign(&b)?)?
        };
        self.select(&self.less(signed, 0)?, self.add(&remainder, &b)?, &remainder)
    }

    pub fn unary(&self, operation: UnaryOperation, x: &Value) -> Result<Value> {
        match operation {
            UnaryOperation::Abs if x.dtype.is_unsigned_integer() => Ok(x.clone()),
            UnaryOperation::Sign if x.dtype.is_unsigned_integer() => self.min(x, 1),
            _ => self.layer(LayerKind::Unary(operation), &[x]),
        }
    }

    /// An activation that has no parameters.
    pub fn activation(&self, function: ActivationType, x: &Value) -> Result<Value> {
        self.activation_with(function, x, 0.0, 0.0)
    }

    pub fn activation_with(
        &self,
        function: ActivationType,
        x: &Value,
        alpha: f32,
        beta: f32,
    ) -> Result<Value> {
        self.layer(LayerKind::Activation { function, alpha: alpha.into(), beta: beta.into() }, &[x])
    }

    pub fn select(
        &self,
        condition: &Value,
        then: impl Into<Arg>,
        otherwise: impl Into<Arg>,
    ) -> Result<Value> {
        let [then, otherwise] = self.pair(then.into(), otherwise.into())?;
        let [condition, then, otherwise] = self.aligned([condition.clone(), then, otherwise])?;
        let operands = [&condition, &then, &otherwise];
        self.decided_choice(operands).unwrap_or_else(|| self.layer(LayerKind::Select, &operands))
    }
}
