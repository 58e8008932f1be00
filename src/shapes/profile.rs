//! Optimization profiles: the model's declarations, narrowed by the user's ranges.

use std::collections::HashMap;

use trtforge_lower::{Builder, Value};
use trtforge_tensor::{Bounds, DType, Dim, ShapeText, Tensor};

use super::{Named, Range, Shape, ShapeOptions, sample_tensor};
use crate::Result;
use crate::error::bad_inputs;

/// One axis of an input.
#[derive(Clone, Debug, PartialEq)]
pub struct Dimension {
    /// The sizes that it may have.
    pub range: Range<usize>,
    /// Dimensions with one name are equal.
    pub name: Option<String>,
}

/// One input of a model or an engine.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    /// The model's name for it.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// One for each axis.
    pub dims: Vec<Dimension>,
    /// For an input whose elements decide shapes, the range of each. Otherwise empty.
    pub values: Vec<Range<i64>>,
}

/// One of TensorRT's optimization profiles: a range for every input.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// In the model's order.
    pub inputs: Vec<Input>,
}

/// All the optimization profiles of an engine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profiles {
    /// The smallest ranges that hold every profile, with the first one's OPT. Conversion relies on these.
    pub span: Profile,
    /// Empty if `span` is the only profile.
    several: Vec<Profile>,
}

impl Dimension {
    /// Its symbol, which `symbols` shares among the dimensions of one name.
    pub(crate) fn symbol(&self, symbols: &mut HashMap<String, Dim>) -> Dim {
        let bounds = Bounds::new(self.range.min as i64, self.range.max as i64);
        let new = || Dim::symbol(self.name.as_deref(), bounds);
        match &self.name {
            Some(name) => symbols.entry(name.clone()).or_insert_with(new).clone(),
            None => new(),
        }
    }
}

/// One range for all axes or elements.
fn joined<T: Copy + From<u8>>(ranges: &[Range<T>]) -> Range<Shape<T>> {
    let steps = || Shape(ranges.iter().map(|range| range.step.unwrap_or(1.into())).collect());
    let step = ranges.iter().any(|range| range.step.is_some()).then(steps);
    Range { step, ..Range::ENDS.map(|pick| Shape(ranges.iter().map(pick).collect())) }
}

impl Input {
    /// Its MIN, OPT and MAX shapes.
    pub fn range(&self) -> Range<Shape> {
        joined(&Vec::from_iter(self.dims.iter().map(|dim| dim.range)))
    }

    /// The MIN, OPT and MAX of [`Input::values`], if it has any.
    pub fn value_range(&self) -> Option<Range<Shape<i64>>> {
        (!self.values.is_empty()).then(|| joined(&self.values))
    }

    /// Whether it may have more than one shape.
    pub fn is_dynamic(&self) -> bool {
        self.dims.iter().any(|dim| dim.range.min != dim.range.max)
    }

    /// The name of the symbol for each of [`Input::values`], with its range.
    pub(crate) fn named_values(&self) -> impl Iterator<Item = (String, Range<i64>)> {
        let named =
            |(index, range): (usize, &Range<i64>)| (format!("{}[{index}]", self.name), *range);
        self.values.iter().enumerate().map(named)
    }

    /// A tensor at the OPT shape, for when the user gives none.
    pub fn sample(&self, seed: u64) -> Tensor {
        let Shape(shape) = self.range().opt;
        match self.value_range() {
            None => sample_tensor(self.dtype, &shape, seed),
            Some(values) => Tensor::from_i64(self.dtype, &shape, values.opt.0),
        }
    }

    /// Makes it an input of the builder's network.
    pub(crate) fn add_to(
        &self,
        builder: &Builder,
        symbols: &mut HashMap<String, Dim>,
    ) -> trtforge_lower::Result<Value> {
        let shape = self.dims.iter().map(|dim| dim.symbol(symbols)).collect();
        let input = builder.input(&self.name, self.dtype, shape)?;
        let symbol = |(name, range): (String, Range<i64>)| {
            Dim::symbol(Some(&name), Bounds::new(range.min, range.max))
        };
        let elements = Vec::from_iter(self.named_values().map(symbol));
        let axes = self.dims.iter().map(|dim| dim.range.map(|&end| end as i64));
        let ranges = axes.chain(self.values.iter().copied());
        let input = match elements.is_empty() {
            true => input,
            false => builder.with_elements(&input, elements.clone()),
        };
        // A profile has no step, so the engine itself checks it, in any runtime.
        for (dim, range) in input.shape().iter().chain(&elements).zip(ranges) {
            let Some(step) = range.step else { continue };
            let rule = format!("{dim} of {} is {}", self.name, range.in_words());
            let (earlier, offset) = (builder.set_source(rule.into()), dim - range.min);
            builder.assert_equal(&offset, &(offset.floor_div(step) * step))?;
            builder.set_source(earlier);
        }
        Ok(input)
    }

    pub(crate) fn check_shape(&self, sizes: &[usize]) -> Result<()> {
        let (name, shape, rank) = (&self.name, ShapeText(sizes), self.dims.len());
        if sizes.len() != rank {
            bad_inputs!("input `{name}` has the shape {shape}, and the model takes {rank} axes");
        }
        for (axis, (dim, &actual)) in self.dims.iter().zip(sizes).enumerate() {
            if let Some(allowed) = dim.range.text_if_outside(actual) {
                bad_inputs!(
                    "input `{name}` has the shape {shape}, and its axis {axis} must be {allowed}"
                );
            }
        }
        Ok(())
    }

    fn check(&self, tensor: &Tensor) -> Result<()> {
        let name = &self.name;
        self.check_shape(tensor.shape())?;
        for (index, range) in self.values.iter().enumerate() {
            let actual = tensor.to_i64()[index];
            if let Some(allowed) = range.text_if_outside(actual) {
                bad_inputs!("element {index} of input `{name}` is {actual}, and must be {allowed}");
            }
        }
        Ok(())
    }
}

impl Profile {
    /// The inputs' names, in order.
    pub fn names(&self) -> Vec<&str> {
        self.inputs.iter().map(|input| input.name.as_str()).collect()
    }

    /// The options that give exactly these ranges.
    pub(crate) fn options(&self) -> ShapeOptions {
        let shape = |input: &Input| Named { name: input.name.clone(), value: input.range() };
        let values =
            |input: &Input| Some(Named { name: input.name.clone(), value: input.value_range()? });
        let (shapes, values) =
            (self.inputs.iter().map(shape), self.inputs.iter().filter_map(values));
        ShapeOptions { shapes: shapes.collect(), dims: Vec::new(), values: values.collect() }
    }

    /// A tensor for each input at its OPT shape.
    pub fn samples(&self) -> Vec<Tensor> {
        self.inputs.iter().zip(0..).map(|(input, seed)| input.sample(seed)).collect()
    }

    /// The profile that allows only the shapes of these tensors, which fit `profile`.
    pub(crate) fn fixed_at(profile: &Self, tensors: &[Tensor]) -> Self {
        let mut fixed = profile.clone();
        for (input, tensor) in fixed.inputs.iter_mut().zip(tensors) {
            input
                .dims
                .iter_mut()
                .zip(tensor.shape())
                .for_each(|(dim, &size)| dim.range = Range::exactly(size));
        }
        fixed
    }

    pub(super) fn check_count(&self, tensors: &[Tensor]) -> Result<()> {
        if tensors.len() != self.inputs.len() {
            bad_inputs!("the model has {} inputs, not {}", self.inputs.len(), tensors.len());
        }
        Ok(())
    }

    fn check(&self, tensors: &[Tensor]) -> Result<()> {
        self.check_count(tensors)?;
        let mut sizes = HashMap::new();
        for (input, tensor) in self.inputs.iter().zip(tensors) {
            input.check(tensor)?;
            for (dim, &actual) in input.dims.iter().zip(tensor.shape()) {
                let Some(name) = &dim.name else { continue };
                let (earlier, owner) = *sizes.entry(name).or_insert((actual, &input.name));
                if earlier != actual {
                    bad_inputs!(
                        "the model has one dimension `{name}`, which is {earlier} in input `{owner}` and {actual} in input `{}`",
                        input.name
                    );
                }
            }
        }
        Ok(())
    }
}

impl From<Profile> for Profiles {
    fn from(span: Profile) -> Self {
        Self { span, several: Vec::new() }
    }
}

impl Profiles {
    /// `profiles` is not empty.
    pub(crate) fn new(profiles: Vec<Profile>) -> Result<Self> {
        let mut span = profiles[0].clone();
        for (index, other) in
            profiles[1..].iter().flat_map(|profile| profile.inputs.iter().enumerate())
        {
            let input = &mut span.inputs[index];
            if (input.dims.len(), input.values.len()) != (other.dims.len(), other.values.len()) {
                bad_inputs!(
                    "the shapes given for input `{}` differ in their number of axes, or in whether it has values",
                    input.name
                );
            }
            let mut dims = input.dims.iter_mut().zip(&other.dims);
            let mut values = input.values.iter_mut().zip(&other.values);
            if !(dims.all(|(dim, other)| dim.range.widen(other.range))
                && values.all(|(range, other)| range.widen(*other)))
            {
                bad_inputs!(
                    "the profiles of input `{}` differ in a step, and an engine has one for all",
                    input.name
                );
            }
        }
        Ok(Self { span, several: if profiles.len() > 1 { profiles } else { Vec::new() } })
    }

    /// Each optimization profile. There is at least one.
    pub fn each(&self) -> &[Profile] {
        if self.several.is_empty() { std::slice::from_ref(&self.span) } else { &self.several }
    }

    /// Checks one shape for each input against the span, before tensors of those shapes are made.
    pub(crate) fn check_shapes(&self, shapes: &[Vec<usize>]) -> Result<()> {
        self.span.inputs.iter().zip(shapes).try_for_each(|(input, shape)| input.check_shape(shape))
    }

    /// Checks that the tensors' shapes and values lie within one of the profiles.
    pub(crate) fn check(&self, tensors: &[Tensor]) -> Result<()> {
        self.span.check(tensors)?;
        let problem = |profile: &Profile| Some(profile.check(tensors).err()?.to_string());
        match self.several.iter().map(problem).collect::<Option<Vec<_>>>() {
            Some(problems) if !problems.is_empty() => {
                bad_inputs!("the inputs fit none of the profiles: {}", problems.join("; "))
            }
            _ => Ok(()),
        }
    }
}
