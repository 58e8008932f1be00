//! Shapes and ranges as users write them.

use std::fmt;
use std::ops::{Rem, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A range of an optimization profile, written `MIN:OPT:MAX` or `MIN:OPT:MAX:STEP`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range<T> {
    /// The least.
    pub min: T,
    /// What the engine is tuned for.
    pub opt: T,
    /// The greatest.
    pub max: T,
    /// If given, only `min` plus a multiple of this is in the range. A shape has a step for each axis.
    #[serde(default = "Option::default", skip_serializing_if = "Option::is_none")]
    pub step: Option<T>,
}

impl<T: Clone> Range<T> {
    /// The getters of `min`, `opt` and `max`.
    pub(crate) const ENDS: Range<fn(&Self) -> T> = Range {
        min: |range| range.min.clone(),
        opt: |range| range.opt.clone(),
        max: |range| range.max.clone(),
        step: None,
    };

    /// The range that holds this value alone.
    pub fn exactly(value: T) -> Self {
        Self::new(value.clone(), value.clone(), value)
    }
}

impl<T> Range<T> {
    /// The range that holds every value from `min` to `max`.
    pub fn new(min: T, opt: T, max: T) -> Self {
        Self { min, opt, max, step: None }
    }

    /// Applies a function to `min`, `opt`, `max` and `step`.
    pub fn map<U>(&self, function: impl Fn(&T) -> U) -> Range<U> {
        let step = self.step.as_ref().map(&function);
        Range { step, ..Range::new(function(&self.min), function(&self.opt), function(&self.max)) }
    }
}

impl<T> Range<T>
where
    T: Copy + Ord + fmt::Display + From<u8> + Sub<Output = T> + Rem<Output = T>,
{
    /// Widens it to hold `other` too. OPT stays. Returns false if no one step then fits both.
    pub(crate) fn widen(&mut self, other: Self) -> bool {
        let (own, step) = (*self, self.step.or(other.step));
        *self = Self { min: own.min.min(other.min), max: own.max.max(other.max), step, ..own };
        [own, other].iter().all(|range| {
            self.is_on_step(range.min) && (range.step == step || range.min == range.max)
        })
    }

    fn is_on_step(&self, value: T) -> bool {
        self.step.is_none_or(|step| (value - self.min) % step == 0.into())
    }

    /// The same without a step that excludes nothing. An error says what is wrong with it.
    pub(crate) fn checked_step(self) -> Result<Self, &'static str> {
        let step = self.step.filter(|&step| self.min != self.max && step != 1.into());
        let range = Self { step, ..self };
        let is_valid = step.is_none_or(|step| step > 0.into())
            && [self.opt, self.max].into_iter().all(|end| range.is_on_step(end));
        is_valid
            .then_some(range)
            .ok_or("needs OPT and MAX to be MIN plus multiples of a positive STEP")
    }

    /// The value of the range that is nearest to this one from below, or else its least.
    pub(crate) fn nearest(&self, value: T) -> T {
        let value = value.clamp(self.min, self.max);
        self.step.map_or(value, |step| value - (value - self.min) % step)
    }

    /// The range in words.
    pub(crate) fn in_words(&self) -> String {
        match *self {
            Range { min, max, .. } if min == max => min.to_string(),
            Range { min, max, step: None, .. } => format!("from {min} to {max}"),
            Range { min, max, step: Some(step), .. } => {
                format!("from {min} to {max} in steps of {step}")
            }
        }
    }

    /// The same, if the value is outside it.
    pub(crate) fn text_if_outside(&self, value: T) -> Option<String> {
        (self.nearest(value) != value).then(|| self.in_words())
    }
}

impl<T: FromStr> Range<T> {
    /// What a list with commas must have meant: a shape if this is a range of shapes, and else a range.
    fn respelled(text: &str) -> Option<String> {
        let text =
            Some(text.replace([' ', '(', ')', '[', ']'], "")).filter(|text| text.contains(','))?;
        let is_valid = |text: &String| {
            matches!(text.split(':').count(), 1 | 3)
                && text.split(':').all(|part| part.parse::<T>().is_ok())
        };
        ["x", ":"].into_iter().map(|separator| text.replace(',', separator)).find(is_valid)
    }
}

/// `VALUE`, `MIN:OPT:MAX` or `MIN:OPT:MAX:STEP`.
impl<T: FromStr<Err: fmt::Display> + Clone> FromStr for Range<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |part: &str| part.trim().parse().map_err(|error| format!("`{part}`: {error}"));
        if let Some(spelling) = Self::respelled(text) {
            return Err(format!("`{text}` has the wrong separators; write `{spelling}`"));
        }
        match text.split(':').collect::<Vec<_>>()[..] {
            [only] => Ok(Self::exactly(parse(only)?)),
            [min, opt, max, ref step @ ..] if step.len() < 2 => Ok(Self {
                step: step.first().map(|step| parse(step)).transpose()?,
                ..Self::new(parse(min)?, parse(opt)?, parse(max)?)
            }),
            _ => Err(format!("`{text}` is neither one value nor MIN:OPT:MAX[:STEP]")),
        }
    }
}

impl<T: fmt::Display + PartialEq> fmt::Display for Range<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.min == self.opt && self.opt == self.max {
            true => write!(f, "{}", self.opt),
            false => {
                write!(f, "{}:{}:{}", self.min, self.opt, self.max)?;
                self.step.iter().try_for_each(|step| write!(f, ":{step}"))
            }
        }
    }
}

/// Dimensions, written `1x3x224x224`. A scalar's shape is written as nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape<T = usize>(pub Vec<T>);

impl<T: FromStr> FromStr for Shape<T> {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let sizes =
            text.split(['x', 'X']).filter(|_| !text.is_empty()).map(|size| size.trim().parse());
        sizes
            .collect::<Result<_, _>>()
            .map(Shape)
            .map_err(|_| "a shape is sizes joined by `x`, such as 1x3x224x224")
    }
}

impl<T: fmt::Display> fmt::Display for Shape<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(T::to_string).collect::<Vec<_>>().join("x"))
    }
}

/// `NAME=VALUE`. The name may itself hold `=` or `:`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Named<T> {
    /// Of an input or a dimension.
    pub name: String,
    /// Its range.
    pub value: T,
}

impl<T: FromStr<Err = String>> FromStr for Named<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text.rsplit_once('=').ok_or("it needs the form NAME=VALUE")?;
        Ok(Self { name: name.to_owned(), value: value.parse()? })
    }
}

/// The ranges of one optimization profile. Each item parses from text, such as `batch=1:8:32`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ShapeOptions {
    /// By the name of an input.
    pub shapes: Vec<Named<Range<Shape>>>,
    /// By the model's name for a dimension.
    pub dims: Vec<Named<Range<usize>>>,
    /// The elements of integer inputs that decide shapes, by the name of the input.
    pub values: Vec<Named<Range<Shape<i64>>>>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Named<Range<Shape>>, String> {
        text.parse()
    }

    #[test]
    fn names_may_hold_the_separators() {
        let option = parse("a=b:0=1x2:2x2:4x2").unwrap();
        assert_eq!((option.name.as_str(), option.value.max.0), ("a=b:0", vec![4, 2]));
        assert_eq!(parse("scalar=").unwrap().value, Range::exactly(Shape(vec![])));
    }

    #[test]
    fn a_malformed_option_says_what_is_expected() {
        assert!(parse("x").unwrap_err().contains("NAME=VALUE"));
        assert!(parse("x=1:2").unwrap_err().contains("MIN:OPT:MAX"));
        for shape in ["x=-1x3", "x=1x"] {
            assert!(parse(shape).unwrap_err().contains("joined by `x`"), "{shape}");
        }
        assert!(parse("x=[1, 3, 8]").unwrap_err().ends_with("write `1x3x8`"));
        assert!("1,2,4".parse::<Range<usize>>().unwrap_err().ends_with("write `1:2:4`"));
    }
}
