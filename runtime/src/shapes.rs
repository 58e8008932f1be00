//! The `--shape`, `--dim` and `--values` options.

use std::fmt;
use std::str::FromStr;

/// A word of a command that is printed for the user to paste, quoted if a shell would read more into it.
pub fn shell_word(word: &str) -> String {
    match word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:=/".contains(c)) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', "'\\''")),
    }
}

/// The least, the usual and the greatest. An engine is tuned for `opt`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range<T> {
    pub min: T,
    pub opt: T,
    pub max: T,
}

impl<T: Clone> Range<T> {
    /// Each part picks that part of another range.
    pub const ENDS: Range<fn(&Self) -> T> = Range {
        min: |own| own.min.clone(),
        opt: |own| own.opt.clone(),
        max: |own| own.max.clone(),
    };

    pub fn exactly(value: T) -> Self {
        Self { min: value.clone(), opt: value.clone(), max: value }
    }
}

impl<T> Range<T> {
    pub fn map<U>(&self, function: impl Fn(&T) -> U) -> Range<U> {
        Range { min: function(&self.min), opt: function(&self.opt), max: function(&self.max) }
    }
}

impl<T: Copy + Ord + fmt::Display> Range<T> {
    /// It keeps its own OPT.
    pub(crate) fn widen(&mut self, other: Self) {
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
    }

    /// The range in words, if the value is outside it.
    pub(crate) fn unless_it_holds(&self, value: T) -> Option<String> {
        let Range { min, max, .. } = *self;
        (!(min..=max).contains(&value))
            .then(|| if min == max { min.to_string() } else { format!("from {min} to {max}") })
    }
}

/// `VALUE` or `MIN:OPT:MAX`.
impl<T: FromStr<Err: fmt::Display> + Clone> FromStr for Range<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |part: &str| part.trim().parse().map_err(|error| format!("`{part}`: {error}"));
        match text.split(':').collect::<Vec<_>>()[..] {
            [only] => Ok(Self::exactly(parse(only)?)),
            [min, opt, max] => Ok(Self { min: parse(min)?, opt: parse(opt)?, max: parse(max)? }),
            _ => Err(format!("`{text}` is neither one value nor MIN:OPT:MAX")),
        }
    }
}

impl<T: fmt::Display + PartialEq> fmt::Display for Range<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.min == self.opt && self.opt == self.max {
            true => write!(f, "{}", self.opt),
            false => write!(f, "{}:{}:{}", self.min, self.opt, self.max),
        }
    }
}

/// Lengths, written `1x3x224x224`. A scalar's shape is written as nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape<T = usize>(pub Vec<T>);

impl<T: FromStr> FromStr for Shape<T> {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let lengths =
            text.split(['x', 'X']).filter(|_| !text.is_empty()).map(|length| length.trim().parse());
        lengths
            .collect::<Result<_, _>>()
            .map(Shape)
            .map_err(|_| "a shape is lengths joined by `x`, such as 1x3x224x224")
    }
}

impl<T: fmt::Display> fmt::Display for Shape<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(T::to_string).collect::<Vec<_>>().join("x"))
    }
}

/// `NAME=VALUE`. The name may itself hold `=` or `:`.
#[derive(Clone, Debug)]
pub struct Named<T> {
    pub name: String,
    pub value: T,
}

impl<T: FromStr<Err = String>> FromStr for Named<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text.rsplit_once('=').ok_or("it needs the form NAME=VALUE")?;
        Ok(Self { name: name.to_owned(), value: value.parse()? })
    }
}

/// What the user says about the lengths that the model leaves open.
#[derive(Clone, Debug, Default)]
pub struct ShapeOptions {
    /// By the name of an input.
    pub shapes: Vec<Named<Range<Shape>>>,
    /// By the model's name for a length.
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
        for shape in ["x=1,3", "x=-1x3", "x=1x"] {
            assert!(parse(shape).unwrap_err().contains("joined by `x`"), "{shape}");
        }
    }
}
