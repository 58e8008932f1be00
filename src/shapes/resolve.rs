//! Works out each input's ranges from the model and the shape options.

use std::collections::{BTreeSet, HashMap};

use trtforge_graph::{DeclaredDim, Model, ValueInfo};
use trtforge_tensor::{Bounds, DType, ShapeText, Tensor};

use super::terms::range_from_terms;
use super::{Dimension, Input, Named, Profile, Profiles, Range, Shape, ShapeOptions, quoted};
use crate::error::{bad_inputs, bad_setting};
use crate::{Error, OpenInput, Result, Setting};

/// TensorRT's limit for a tensor that decides shapes.
const MOST_VALUES: usize = 64;
const LARGEST: usize = Bounds::LENGTH.max as usize;

/// What to do with a dimension that neither the model nor the options bound.
#[derive(Clone, Copy)]
pub enum Unbounded<'t> {
    /// An engine needs bounds, so this is an error.
    Refuse,
    /// Allow any size from this one on.
    AllowFrom(usize),
    /// Take it from these tensors, one for each input.
    From(&'t [Tensor]),
}

impl OpenInput {
    /// Whether a dimension's name is an expression over dimensions of these inputs, whose ranges give it one.
    pub(crate) fn follows_from(name: &str, inputs: &[Self]) -> bool {
        let names: BTreeSet<_> = inputs
            .iter()
            .flat_map(|input| &input.declared)
            .flatten()
            .filter_map(dim_name)
            .collect();
        range_from_terms(name, &|term| names.contains(term).then(|| Range::exactly(1))).is_some()
    }
}

/// The range of each named dimension, and the option that gave it, in words.
type NamedRanges = HashMap<String, (Range<usize>, String)>;

fn bound_by_name(
    named: &mut NamedRanges,
    (name, range): (&str, Range<usize>),
    (setting, source): (Setting, &str),
) -> Result<()> {
    let (earlier, earlier_source) =
        named.entry(name.into()).or_insert_with(|| (range, source.into()));
    if *earlier != range {
        let problem = format!(
            "the model has one dimension `{name}`, which is {earlier} in {earlier_source} and {range} in {source}"
        );
        return Err(Error::Setting(setting, problem));
    }
    Ok(())
}

impl Range<usize> {
    /// The range as a profile holds it. `source` is the option that gave it, in words.
    pub(crate) fn checked(self, setting: Setting, source: &str) -> Result<Self> {
        let checked = match [self.min, self.opt, self.max, LARGEST].is_sorted() {
            true => self.checked_step().map_err(String::from),
            false => Err(format!("needs MIN <= OPT <= MAX <= {LARGEST}")),
        };
        checked.map_err(|needs| {
            Error::Setting(setting, format!("{source} has the range {self}, and {needs}"))
        })
    }
}

impl OpenInput {
    /// With the ranges that the model fixes, and those of its shape option.
    fn new(
        info: &ValueInfo,
        given: Option<&Range<Shape>>,
        sample: Option<&Tensor>,
        named: &mut NamedRanges,
    ) -> Result<(Self, DType)> {
        let name = info.name.clone();
        let Some(ty) = &info.declared else {
            bad_inputs!(
                "input `{name}` is not a tensor of a known type, which is all that an engine takes"
            )
        };
        let rank = given.map(|range| range.opt.0.len()).or(sample.map(Tensor::rank));
        let declared = ty.shape.clone().or(rank.map(|rank| vec![DeclaredDim::Unknown; rank]));
        let dims = declared.as_deref().unwrap_or_default();
        let mut ranges: Vec<_> = dims.iter().map(|dim| dim.fixed().map(Range::exactly)).collect();
        if let Some(given) = given {
            let (source, text) = (format!("the shape `{name}={given}`"), ShapeText(dims));
            if [&given.min, &given.opt, &given.max]
                .into_iter()
                .chain(&given.step)
                .any(|shape| shape.0.len() != dims.len())
            {
                bad_setting!(
                    Shapes,
                    "{source} does not have the {} axes of the model's {text}",
                    dims.len()
                );
            }
            for (axis, dim) in dims.iter().enumerate() {
                let range = given.map(|shape| shape.0[axis]).checked(Setting::Shapes, &source)?;
                if *ranges[axis].get_or_insert(range) != range {
                    bad_setting!(
                        Shapes,
                        "{source} does not fit the model's {text}, where axis {axis} is fixed at {dim}"
                    );
                }
                if let Some(name) = dim_name(dim) {
                    bound_by_name(named, (name, range), (Setting::Shapes, &source))?;
                }
            }
        }
        Ok((Self { name, declared, ranges }, ty.dtype))
    }

    fn is_open(&self) -> bool {
        self.declared.is_none() || self.ranges.contains(&None)
    }
}

fn dim_name(dim: &DeclaredDim) -> Option<&str> {
    if let DeclaredDim::Named(name) = dim { Some(name) } else { None }
}

impl Profiles {
    /// Bounds a model's inputs, with options for each optimization profile, or with none.
    #[doc(hidden)]
    pub fn resolve(model: &Model, options: &[ShapeOptions], unbounded: Unbounded) -> Result<Self> {
        let none = [ShapeOptions::default()];
        let options = if options.is_empty() { &none } else { options };
        let each = options.iter().map(|options| Profile::resolve(model, options, unbounded));
        let profiles = Self::new(each.collect::<Result<_>>()?)?;
        if let Unbounded::From(tensors) = unbounded {
            profiles.fit(tensors)?;
        }
        Ok(profiles)
    }
}

impl Profile {
    /// The names that a model's inputs give their dimensions.
    pub(crate) fn dim_names(model: &Model) -> BTreeSet<&str> {
        let shapes =
            model.graph.inputs.iter().filter_map(|&id| model[id].declared.as_ref()?.shape.as_ref());
        shapes.flatten().filter_map(dim_name).collect()
    }

    fn resolve(model: &Model, options: &ShapeOptions, unbounded: Unbounded) -> Result<Self> {
        let mut named = ranges_by_name(model, options)?;
        let given = shapes_by_input(model, options)?;
        let sample = |index: usize| match unbounded {
            Unbounded::From(tensors) => tensors.get(index),
            _ => None,
        };
        let draft = |(index, &id): (usize, _)| {
            let info: &ValueInfo = &model[id];
            OpenInput::new(info, given.get(&*info.name).copied(), sample(index), &mut named)
        };
        let mut drafts =
            model.graph.inputs.iter().enumerate().map(draft).collect::<Result<Vec<_>>>()?;
        for (index, (draft, _)) in drafts.iter_mut().enumerate() {
            for (axis, (dim, range)) in
                draft.declared.iter().flatten().zip(&mut draft.ranges).enumerate()
            {
                let default = match unbounded {
                    Unbounded::Refuse => None,
                    Unbounded::AllowFrom(min) => Some(Range::new(min, 1, LARGEST)),
                    // A sample of another rank is reported when the inputs are checked.
                    Unbounded::From(_) => {
                        let size = sample(index).and_then(|tensor| tensor.shape().get(axis));
                        Some(Range::exactly(size.copied().unwrap_or(1)))
                    }
                };
                let range_of = |name: &str| named.get(name).map(|known| known.0);
                // A sample's own size is surer than a name.
                let by_terms = |name: &str| {
                    range_from_terms(name, &range_of).filter(|_| sample(index).is_none())
                };
                *range = range
                    .or(dim_name(dim).and_then(|name| range_of(name).or_else(|| by_terms(name))))
                    .or(default);
            }
        }
        if drafts.iter().any(|(draft, _)| draft.is_open()) {
            let open = drafts.into_iter().map(|(draft, _)| draft).filter(OpenInput::is_open);
            return Err(Error::Unbounded(open.collect()));
        }
        let input = |(OpenInput { name, declared, ranges }, dtype)| {
            let dims = declared.iter().flatten().zip(ranges.into_iter().flatten());
            let dims =
                dims.map(|(dim, range)| Dimension { range, name: dim_name(dim).map(String::from) });
            Input { name, dtype, dims: dims.collect(), values: Vec::new() }
        };
        let mut profile = Self { inputs: drafts.into_iter().map(input).collect() };
        options.values.iter().try_for_each(|option| profile.bound_values(option))?;
        Ok(profile)
    }

    fn bound_values(&mut self, Named { name, value }: &Named<Range<Shape<i64>>>) -> Result<()> {
        let Some(input) = self.inputs.iter_mut().find(|input| input.name == *name) else {
            bad_setting!(
                Values,
                "the model has no input `{name}`; its inputs are {}",
                quoted(self.names())
            )
        };
        let (option, count) =
            (format!("`{name}={value}`"), input.dims.first().map_or(1, |dim| dim.range.opt));
        let is_small = !input.is_dynamic() && input.dims.len() <= 1 && count <= MOST_VALUES;
        if !matches!(input.dtype, DType::Int32 | DType::Int64) || !is_small {
            bad_setting!(
                Values,
                "{option} needs an int32 or int64 scalar, or a vector of a fixed length up to {MOST_VALUES}"
            );
        }
        if [&value.min, &value.opt, &value.max]
            .into_iter()
            .chain(&value.step)
            .any(|end| end.0.len() != count)
            || !input.values.is_empty()
        {
            bad_setting!(
                Values,
                "{option} must be given once, with the {count} elements of the input"
            );
        }
        input.values = (0..count).map(|index| value.map(|end| end.0[index])).collect();
        let limit = LARGEST as i64;
        if !input
            .values
            .iter()
            .all(|range| [-limit, range.min, range.opt, range.max, limit].is_sorted())
        {
            bad_setting!(Values, "{option} needs -{limit} <= MIN <= OPT <= MAX <= {limit}");
        }
        for range in &mut input.values {
            let problem = |needs| Error::Setting(Setting::Values, format!("{option} {needs}"));
            *range = range.checked_step().map_err(problem)?;
        }
        Ok(())
    }
}

fn shapes_by_input<'o>(
    model: &Model,
    options: &'o ShapeOptions,
) -> Result<HashMap<&'o str, &'o Range<Shape>>> {
    let (inputs, mut given) = (model.names(&model.graph.inputs), HashMap::new());
    let known: BTreeSet<_> = inputs.iter().copied().collect();
    for Named { name, value } in &options.shapes {
        if !known.contains(&**name) {
            bad_setting!(
                Shapes,
                "the model has no input `{name}`; its inputs are {}",
                quoted(inputs)
            );
        }
        if given.insert(&**name, value).is_some_and(|earlier| earlier != value) {
            bad_setting!(Shapes, "input `{name}` is given two shapes");
        }
    }
    Ok(given)
}

fn ranges_by_name(model: &Model, options: &ShapeOptions) -> Result<NamedRanges> {
    let (names, mut named) = (Profile::dim_names(model), NamedRanges::new());
    for Named { name, value } in &options.dims {
        if !names.contains(&**name) {
            bad_setting!(
                Dims,
                "no input has a dimension `{name}`; the named ones are {}",
                quoted(names)
            );
        }
        let source = format!("`{name}={value}`");
        bound_by_name(
            &mut named,
            (name, value.checked(Setting::Dims, &source)?),
            (Setting::Dims, &source),
        )?;
    }
    Ok(named)
}
