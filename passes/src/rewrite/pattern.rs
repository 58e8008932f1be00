//! Patterns of layers, written as the formulas that they compute.

use std::ops::{Add, BitOr, Div, Mul, Sub};
use std::rc::Rc;

use trtforge_layers::{ElementWiseOperation, LayerKind, MatrixOperation, UnaryOperation};

/// Stands for one tensor, which is the same wherever a pattern repeats the name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Var {
    name: &'static str,
    /// Set for the divisor that [`scaled`] takes in place of a factor.
    is_divisor: bool,
}

impl Var {
    pub const fn new(name: &'static str) -> Self {
        Self { name, is_divisor: false }
    }

    pub(super) fn as_divisor(self) -> Self {
        Self { is_divisor: true, ..self }
    }

    /// Names what `pattern` matches.
    pub fn is(self, pattern: impl Into<Pattern>) -> Pattern {
        Pattern::Named(self, pattern.into().into())
    }
}

/// Declares a [`Var`] for each name.
macro_rules! vars {
    ($($name:ident),+) => {
        $(let $name = Var::new(stringify!($name));)+
    };
}
pub(crate) use vars;

#[derive(Clone)]
pub(crate) enum Pattern {
    Any,
    /// A constant of one element: this number, or any.
    Number(Option<f64>),
    Named(Var, Rc<Pattern>),
    /// A layer, and its first inputs.
    Layer(Rc<dyn Fn(&LayerKind) -> bool>, Rc<[Pattern]>),
    Either(Rc<[Pattern; 2]>),
    /// The same, where each layer may read its inputs through casts between float types.
    ThroughCasts(Rc<Pattern>),
}

impl Pattern {
    /// False if the pattern cannot end in such a layer. It is the cheap test that most layers fail.
    pub(super) fn may_end_in(&self, kind: &LayerKind) -> bool {
        match self {
            Self::Any | Self::Number(_) => true,
            Self::Named(_, inner) | Self::ThroughCasts(inner) => inner.may_end_in(kind),
            Self::Layer(is_it, _) => is_it(kind),
            Self::Either(both) => both.iter().any(|one| one.may_end_in(kind)),
        }
    }

    /// Also matches where a 16-bit model computes some of the layers in float32.
    pub fn through_casts(self) -> Self {
        Self::ThroughCasts(self.into())
    }
}

impl From<Var> for Pattern {
    fn from(name: Var) -> Self {
        name.is(Self::Any)
    }
}

impl From<f64> for Pattern {
    fn from(number: f64) -> Self {
        Self::Number(Some(number))
    }
}

pub(crate) fn layer_where<const N: usize>(
    is_it: impl Fn(&LayerKind) -> bool + 'static,
    inputs: [Pattern; N],
) -> Pattern {
    Pattern::Layer(Rc::new(is_it), inputs.into())
}

/// A layer whose kind matches a Rust pattern, with patterns for its first inputs.
macro_rules! layer {
    ($kind:pat $(, $input:expr)* $(,)?) => {{
        use trtforge_layers::LayerKind::*;
        layer_where(|kind| matches!(kind, $kind), [$(Pattern::from($input)),*])
    }};
}
pub(crate) use layer;

pub(crate) fn constant(name: Var) -> Pattern {
    name.is(layer!(Constant(_)))
}

/// A constant of one element.
pub(crate) fn number(name: Var) -> Pattern {
    name.is(Pattern::Number(None))
}

pub(crate) fn unary(operation: UnaryOperation, x: impl Into<Pattern>) -> Pattern {
    layer_where(move |kind| *kind == LayerKind::Unary(operation), [x.into()])
}

/// A matmul that transposes neither operand.
pub(crate) fn matmul(a: impl Into<Pattern>, b: impl Into<Pattern>) -> Pattern {
    layer!(MatrixMultiply(MatrixOperation::None, MatrixOperation::None), a.into(), b.into())
}

/// `x`, or `x` times or over a number, which [`Match::factor`](super::Match::factor) gives.
pub(crate) fn scaled(x: impl Into<Pattern>, factor: Var) -> Pattern {
    let x = x.into();
    (x.clone() * number(factor)) | (x.clone() / number(factor.as_divisor())) | x
}

/// `x` to a whole power, as a Pow layer or as products.
pub(crate) fn power(x: Var, exponent: u32) -> Pattern {
    match exponent {
        1 => x.into(),
        _ => {
            binary(ElementWiseOperation::Pow, x.into(), f64::from(exponent).into())
                | (x * power(x, exponent - 1))
        }
    }
}

fn binary(operation: ElementWiseOperation, a: Pattern, b: Pattern) -> Pattern {
    let in_order =
        |inputs| layer_where(move |kind| *kind == LayerKind::ElementWise(operation), inputs);
    match operation {
        ElementWiseOperation::Sum | ElementWiseOperation::Prod => {
            in_order([a.clone(), b.clone()]) | in_order([b, a])
        }
        _ => in_order([a, b]),
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $combine:expr;)*) => {$(
        impl<T: Into<Pattern>> $trait<T> for Pattern {
            type Output = Pattern;
            fn $method(self, other: T) -> Pattern {
                $combine(self, other.into())
            }
        }
        impl<T: Into<Pattern>> $trait<T> for Var {
            type Output = Pattern;
            fn $method(self, other: T) -> Pattern {
                $combine(self.into(), other.into())
            }
        }
    )*};
}

operators! {
    Add add |a, b| binary(ElementWiseOperation::Sum, a, b);
    Sub sub |a, b| binary(ElementWiseOperation::Sub, a, b);
    Mul mul |a, b| binary(ElementWiseOperation::Prod, a, b);
    Div div |a, b| binary(ElementWiseOperation::Div, a, b);
    BitOr bitor |a, b| Pattern::Either([a, b].into());
}
