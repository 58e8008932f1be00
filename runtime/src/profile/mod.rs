//! The shapes that each input may have: the model's declarations, narrowed by the user's options.

mod resolve;

use std::collections::HashMap;

use trtforge_lower::{Builder, Value};
use trtforge_tensor::{Bounds, DType, Dim, ShapeText, Tensor};

use crate::{Range, Result, Shape, misfit, sample_tensor};
pub use resolve::Unbounded;

/// One axis of an input.
#[derive(Clone, Debug)]
pub struct Length {
    pub range: Range<usize>,
    /// Lengths with one name are equal.
    pub name: Option<String>,
}

/// One input of a model.
#[derive(Clone, Debug)]
pub struct Input {
    pub name: String,
    pub dtype: DType,
    pub lengths: Vec<Length>,
    /// For an input whose elements decide shapes, the range of each. Otherwise empty.
    pub values: Vec<Range<i64>>,
}

/// What an engine's inputs may be.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// In the model's order. Their ranges span all the parts.
    pub inputs: Vec<Input>,
    /// The engine's optimization profiles, if it has several.
    pub parts: Vec<Profile>,
}

pub(crate) fn quoted<'n>(names: impl IntoIterator<Item = &'n str>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| format!("`{name}`")).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

impl Length {
    /// Its symbol, which `named` shares among the lengths of one name.
    pub fn dim(&self, named: &mut HashMap<String, Dim>) -> Dim {
        let new = || {
            Dim::symbol(
                self.name.as_deref(),
                Bounds::new(self.range.min as i64, self.range.max as i64),
            )
        };
        match &self.name {
            Some(name) => named.entry(name.clone()).or_insert_with(new).clone(),
            None => new(),
        }
    }
}

impl Input {
    pub fn range(&self) -> Range<Shape> {
        Range::ENDS
            .map(|pick| Shape(self.lengths.iter().map(|length| pick(&length.range)).collect()))
    }

    /// [`Input::values`], as `--values` gives them.
    pub fn value_range(&self) -> Option<Range<Shape<i64>>> {
        let range = Range::ENDS.map(|pick| Shape(self.values.iter().map(pick).collect()));
        (!self.values.is_empty()).then_some(range)
    }

    pub fn is_dynamic(&self) -> bool {
        self.lengths.iter().any(|length| length.range.min != length.range.max)
    }

    /// The name of each of [`Input::values`], with its range.
    pub fn named_values(&self) -> impl Iterator<Item = (String, Range<i64>)> {
        self.values
            .iter()
            .enumerate()
            .map(|(index, range)| (format!("{}[{index}]", self.name), *range))
    }

    /// A tensor at the OPT shape, for when the user gives none.
    pub fn sample(&self, seed: u64) -> Tensor {
        let Shape(shape) = self.range().opt;
        match &self.values[..] {
            [] => sample_tensor(self.dtype, &shape, seed),
            values => {
                Tensor::from_i64(self.dtype, &shape, values.iter().map(|range| range.opt).collect())
            }
        }
    }

    /// Adds it to a network.
    pub fn add_to(
        &self,
        builder: &Builder,
        named: &mut HashMap<String, Dim>,
    ) -> trtforge_lower::Result<Value> {
        let input = builder.input(
            &self.name,
            self.dtype,
            self.lengths.iter().map(|length| length.dim(named)).collect(),
        )?;
        let symbol = |(name, range): (String, Range<i64>)| {
            Dim::symbol(Some(&name), Bounds::new(range.min, range.max))
        };
        Ok(if self.values.is_empty() {
            input
        } else {
            builder.with_elements(&input, self.named_values().map(symbol).collect())
        })
    }

    fn check(&self, tensor: &Tensor) -> Result<()> {
        let (name, shape) = (&self.name, ShapeText(tensor.shape()));
        if tensor.dtype() != self.dtype {
            misfit!("input `{name}` is {}, and the model takes {}", tensor.dtype(), self.dtype);
        }
        if tensor.rank() != self.lengths.len() {
            misfit!(
                "input `{name}` has the shape {shape}, and the model takes {} axes",
                self.lengths.len()
            );
        }
        for (axis, (length, &actual)) in self.lengths.iter().zip(tensor.shape()).enumerate() {
            if let Some(allowed) = length.range.unless_it_holds(actual) {
                misfit!(
                    "input `{name}` has the shape {shape}, and its axis {axis} must be {allowed}"
                );
            }
        }
        for (index, range) in self.values.iter().enumerate() {
            let actual = tensor.to_i64()[index];
            if let Some(allowed) = range.unless_it_holds(actual) {
                misfit!("element {index} of input `{name}` is {actual}, and must be {allowed}");
            }
        }
        Ok(())
    }
}

impl Profile {
    /// One for each optimization profile.
    pub fn each(&self) -> &[Profile] {
        if self.parts.is_empty() { std::slice::from_ref(self) } else { &self.parts }
    }

    /// Checks one tensor for each input, as an engine would.
    pub fn check(&self, tensors: &[Tensor]) -> Result<()> {
        if tensors.len() != self.inputs.len() {
            misfit!("the model has {} inputs, not {}", self.inputs.len(), tensors.len());
        }
        let mut named = HashMap::new();
        for (input, tensor) in self.inputs.iter().zip(tensors) {
            input.check(tensor)?;
            for (length, &actual) in input.lengths.iter().zip(tensor.shape()) {
                let Some(symbol) = &length.name else { continue };
                let (earlier, owner) = *named.entry(symbol).or_insert((actual, &input.name));
                if earlier != actual {
                    misfit!(
                        "the model has one length `{symbol}`, which is {earlier} in input `{owner}` and {actual} in input `{}`",
                        input.name
                    );
                }
            }
        }
        let problems: Option<Vec<_>> =
            self.parts.iter().map(|part| Some(part.check(tensors).err()?.to_string())).collect();
        match problems.filter(|problems| !problems.is_empty()) {
            Some(problems) => {
                misfit!("the inputs fit none of the profiles: {}", problems.join("; "))
            }
            None => Ok(()),
        }
    }
}
