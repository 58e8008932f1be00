//! Settles each input's ranges from the model and the options.

use std::collections::{BTreeSet, HashMap};

use trtforge_graph::{DeclaredDim, Model, ValueInfo};
use trtforge_tensor::{Bounds, DType, ShapeText, Tensor};

use super::{Input, Length, Profile, quoted};
use crate::{Named, Range, Result, Shape, ShapeOptions, misfit, shell_word};

/// TensorRT's limit for a tensor that decides shapes.
const MOST_VALUES: usize = 64;
const LONGEST: usize = Bounds::LENGTH.max as usize;

/// What to do with a length that neither the model nor an option gives.
#[derive(Clone, Copy)]
pub enum Unbounded<'t> {
    /// An engine needs bounds, so this is an error that prints the options to add.
    Refuse,
    /// Allow any positive length.
    Allow,
    /// Take it from these tensors, one for each input.
    From(&'t [Tensor]),
}

/// An input whose lengths are being settled.
struct Draft<'m> {
    name: &'m str,
    dtype: DType,
    declared: Vec<DeclaredDim>,
    ranges: Vec<Option<Range<usize>>>,
}

/// The range of each named length, and the option that gave it.
type NamedRanges = HashMap<String, (Range<usize>, String)>;

fn settle(named: &mut NamedRanges, name: &str, range: Range<usize>, option: &str) -> Result<()> {
    let (earlier, source) =
        named.entry(name.to_owned()).or_insert_with(|| (range, option.to_owned()));
    if *earlier != range {
        misfit!(
            "the model has one length `{name}`, which {source} makes {earlier} and {option} makes {range}"
        );
    }
    Ok(())
}

impl Range<usize> {
    /// `option` is what gave the range.
    pub fn check(self, option: &str) -> Result<()> {
        if !(self.min <= self.opt && self.opt <= self.max && self.max <= LONGEST) {
            misfit!("{option} has the range {self}, and needs MIN <= OPT <= MAX <= {LONGEST}");
        }
        Ok(())
    }
}

impl<'m> Draft<'m> {
    fn new(
        info: &'m ValueInfo,
        given: Option<&Range<Shape>>,
        sample: Option<&Tensor>,
        named: &mut NamedRanges,
    ) -> Result<Self> {
        let name = &info.name;
        let Some(declared) = &info.declared else {
            misfit!(
                "input `{name}` is not a tensor of a known type, which is all that an engine takes"
            )
        };
        let rank = given.map(|range| range.opt.0.len()).or(sample.map(Tensor::rank));
        let Some(dims) =
            declared.shape.clone().or(rank.map(|rank| vec![DeclaredDim::Unknown; rank]))
        else {
            misfit!(
                "the model gives input `{name}` no shape; add --shape {name}=1x3x224x224, with its lengths"
            )
        };
        let mut draft = Self {
            name,
            dtype: declared.dtype,
            ranges: dims.iter().map(|dim| dim.fixed().map(Range::exactly)).collect(),
            declared: dims,
        };
        if let Some(given) = given {
            draft.apply(given, named)?;
        }
        Ok(draft)
    }

    fn apply(&mut self, given: &Range<Shape>, named: &mut NamedRanges) -> Result<()> {
        let option = format!("--shape {}={given}", self.name);
        let declared = ShapeText(&self.declared);
        if [&given.min, &given.opt, &given.max]
            .iter()
            .any(|shape| shape.0.len() != self.declared.len())
        {
            misfit!(
                "{option} does not have the {} axes of the model's {declared}",
                self.declared.len()
            );
        }
        for (axis, dim) in self.declared.iter().enumerate() {
            let range = given.map(|shape| shape.0[axis]);
            range.check(&option)?;
            if *self.ranges[axis].get_or_insert(range) != range {
                misfit!(
                    "{option} does not fit the model's {declared}, where axis {axis} is fixed at {dim}"
                );
            }
            if let DeclaredDim::Named(name) = dim {
                settle(named, name, range, &option)?;
            }
        }
        Ok(())
    }

    /// The options that would bound it.
    fn missing_options(&self) -> Vec<String> {
        let open: Vec<&DeclaredDim> = self
            .declared
            .iter()
            .zip(&self.ranges)
            .filter(|(_, range)| range.is_none())
            .map(|(dim, _)| dim)
            .collect();
        if !open.contains(&&DeclaredDim::Unknown) {
            return open
                .iter()
                .map(|name| format!("--dim {}", shell_word(&format!("{name}=MIN:OPT:MAX"))))
                .collect();
        }
        let shape = |blank: &str, pick: fn(&Range<usize>) -> usize| {
            self.ranges
                .iter()
                .map(|range| range.as_ref().map_or(blank.into(), |range| pick(range).to_string()))
                .collect::<Vec<_>>()
                .join("x")
        };
        let shapes = [shape("MIN", |r| r.min), shape("OPT", |r| r.opt), shape("MAX", |r| r.max)];
        vec![format!("--shape {}", shell_word(&format!("{}={}", self.name, shapes.join(":"))))]
    }
}

impl Profile {
    /// Bounds the inputs of a model.
    pub fn resolve(model: &Model, options: &ShapeOptions, unbounded: Unbounded) -> Result<Self> {
        Self::resolve_several(model, std::slice::from_ref(options), unbounded)
    }

    /// [`Profile::resolve`] with options for each of several optimization profiles.
    pub fn resolve_several(
        model: &Model,
        options: &[ShapeOptions],
        unbounded: Unbounded,
    ) -> Result<Self> {
        let parts = options
            .iter()
            .map(|own| Self::part(model, own, unbounded))
            .collect::<Result<Vec<_>>>()?;
        let Some((first, rest)) = parts.split_first() else {
            misfit!("there are no options for any profile")
        };
        let mut whole = first.clone();
        for (input, other) in rest.iter().flat_map(|part| part.inputs.iter().enumerate()) {
            let input = &mut whole.inputs[input];
            if (input.lengths.len(), input.values.len())
                != (other.lengths.len(), other.values.len())
            {
                misfit!(
                    "the profiles do not agree on the axes of input `{}`, or on whether it has values",
                    input.name
                );
            }
            input
                .lengths
                .iter_mut()
                .zip(&other.lengths)
                .for_each(|(own, other)| own.range.widen(other.range));
            input.values.iter_mut().zip(&other.values).for_each(|(own, other)| own.widen(*other));
        }
        whole.parts = if rest.is_empty() { Vec::new() } else { parts };
        if let Unbounded::From(tensors) = unbounded {
            whole.check(tensors)?;
        }
        Ok(whole)
    }

    fn part(model: &Model, options: &ShapeOptions, unbounded: Unbounded) -> Result<Self> {
        let infos: Vec<&ValueInfo> = model.graph.inputs.iter().map(|&id| &model[id]).collect();
        let mut named = named_by_dims(&infos, options)?;
        let mut given = HashMap::new();
        for option in &options.shapes {
            if !infos.iter().any(|info| info.name == option.name) {
                misfit!(
                    "--shape names `{}`, and the model's inputs are {}",
                    option.name,
                    quoted(infos.iter().map(|info| &*info.name))
                );
            }
            if given
                .insert(&option.name, &option.value)
                .is_some_and(|earlier| *earlier != option.value)
            {
                misfit!("--shape gives input `{}` two shapes", option.name);
            }
        }
        let sample = |index: usize| {
            if let Unbounded::From(tensors) = unbounded { tensors.get(index) } else { None }
        };
        let draft = |index: usize| {
            Draft::new(
                infos[index],
                given.get(&infos[index].name).copied(),
                sample(index),
                &mut named,
            )
        };
        let mut drafts = (0..infos.len()).map(draft).collect::<Result<Vec<_>>>()?;

        for (index, draft) in drafts.iter_mut().enumerate() {
            for (axis, (dim, range)) in draft.declared.iter().zip(&mut draft.ranges).enumerate() {
                let default = match unbounded {
                    Unbounded::Refuse => None,
                    Unbounded::Allow => Some(Range { min: 1, opt: 1, max: LONGEST }),
                    // A sample of another rank is reported when the inputs are checked.
                    Unbounded::From(_) => Some(Range::exactly(
                        sample(index)
                            .and_then(|tensor| tensor.shape().get(axis).copied())
                            .unwrap_or(1),
                    )),
                };
                let by_name = if let DeclaredDim::Named(name) = dim {
                    named.get(name).map(|known| known.0)
                } else {
                    None
                };
                *range = range.or(by_name).or(default);
            }
        }
        refuse_open_lengths(&drafts)?;
        let input = |draft: Draft| {
            let name = |dim: DeclaredDim| {
                if let DeclaredDim::Named(name) = dim { Some(name) } else { None }
            };
            let lengths = draft.declared.into_iter().zip(draft.ranges.into_iter().flatten());
            Input {
                name: draft.name.to_owned(),
                dtype: draft.dtype,
                lengths: lengths.map(|(dim, range)| Length { range, name: name(dim) }).collect(),
                values: Vec::new(),
            }
        };
        let mut inputs: Vec<Input> = drafts.into_iter().map(input).collect();
        options.values.iter().try_for_each(|option| bound_values(&mut inputs, option))?;
        Ok(Self { inputs, parts: Vec::new() })
    }
}

fn bound_values(
    inputs: &mut [Input],
    Named { name, value }: &Named<Range<Shape<i64>>>,
) -> Result<()> {
    let names = quoted(inputs.iter().map(|input| &*input.name));
    let Some(input) = inputs.iter_mut().find(|input| input.name == *name) else {
        misfit!("--values names `{name}`, and the model's inputs are {names}")
    };
    let (option, count) = (
        format!("--values {name}={value}"),
        input.lengths.first().map_or(1, |length| length.range.opt),
    );
    if !matches!(input.dtype, DType::Int32 | DType::Int64)
        || input.is_dynamic()
        || input.lengths.len() > 1
        || count > MOST_VALUES
    {
        misfit!(
            "{option} needs an int32 or int64 scalar, or a vector of a fixed length up to {MOST_VALUES}"
        );
    }
    if [&value.min, &value.opt, &value.max].iter().any(|end| end.0.len() != count)
        || !input.values.is_empty()
    {
        misfit!("{option} must be given once, with the {count} elements of the input");
    }
    input.values = (0..count).map(|index| value.map(|end| end.0[index])).collect();
    let limit = LONGEST as i64;
    if !input
        .values
        .iter()
        .all(|range| [-limit, range.min, range.opt, range.max, limit].is_sorted())
    {
        misfit!("{option} needs -{limit} <= MIN <= OPT <= MAX <= {limit}");
    }
    Ok(())
}

fn named_by_dims(infos: &[&ValueInfo], options: &ShapeOptions) -> Result<NamedRanges> {
    let dims = infos.iter().filter_map(|info| info.declared.as_ref()?.shape.as_ref()).flatten();
    let names: BTreeSet<&str> = dims
        .filter_map(
            |dim| if let DeclaredDim::Named(name) = dim { Some(name.as_str()) } else { None },
        )
        .collect();
    let mut named = NamedRanges::new();
    for dim in &options.dims {
        if !names.contains(dim.name.as_str()) {
            misfit!(
                "--dim names `{}`, and the named lengths of the model's inputs are {}",
                dim.name,
                quoted(names)
            );
        }
        let option = format!("--dim {}={}", dim.name, dim.value);
        dim.value.check(&option)?;
        settle(&mut named, &dim.name, dim.value, &option)?;
    }
    Ok(named)
}

fn refuse_open_lengths(drafts: &[Draft]) -> Result<()> {
    let (mut inputs, mut options) = (Vec::new(), Vec::new());
    for draft in drafts.iter().filter(|draft| draft.ranges.contains(&None)) {
        inputs.push(format!("`{}` {}", draft.name, ShapeText(&draft.declared)));
        for option in draft.missing_options() {
            if !options.contains(&option) {
                options.push(option);
            }
        }
    }
    if !inputs.is_empty() {
        misfit!(
            "an engine needs bounds for the dynamic inputs {}; add, with numbers: {}",
            inputs.join(", "),
            options.join(" ")
        );
    }
    Ok(())
}
