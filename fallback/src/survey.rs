//! Converts the whole model once, to learn each value's type and what each node costs.

use std::collections::{HashMap, HashSet};

use trtforge_graph::{Model, Node, ValueId, original_name};
use trtforge_layers::Network;
use trtforge_lower::{Builder, Value};
use trtforge_registry::{Conversion, Start, convert};
use trtforge_runtime::{Input, Length, Profile, Range};
use trtforge_tensor::{Bounds, Dim, Symbol, Tensor};

use crate::annotations::length_names;
use crate::{Error, Request, Result};

pub(crate) struct Survey {
    pub conversion: Conversion,
    /// Of every node that converts. It has no outputs.
    pub network: Network,
    pub lengths: HashMap<String, Dim>,
    /// The named lengths that have bounds.
    ranges: HashMap<String, Range<i64>>,
    /// Whether the inputs' lengths are left open, as in a dry run.
    is_open: bool,
    /// The values that are constants only if the file's hints and the options' bounds hold.
    assumed_constants: HashSet<ValueId>,
}

/// Names each dynamic length, so that it can be recognised in another segment.
pub(crate) fn name_lengths(profile: &mut Profile) {
    for input in &mut profile.inputs {
        for (axis, length) in input.lengths.iter_mut().enumerate() {
            length.name.get_or_insert_with(|| format!("{}_{axis}", input.name));
        }
    }
}

pub(crate) fn start<'s>(
    builder: &Builder,
    profile: &Profile,
    mut lengths: HashMap<String, Dim>,
    is_kept_out: &'s dyn Fn(&Node) -> bool,
) -> Start<'s> {
    let inputs =
        profile.inputs.iter().map(|input| input.add_to(builder, &mut lengths).ok()).collect();
    Start { inputs, lengths, is_kept_out }
}

impl Survey {
    pub fn of(model: &Model, profile: &Profile, request: &Request) -> Result<Self> {
        let (builder, mut lengths) = (Builder::without_patterns(request.options), HashMap::new());
        let extra = request
            .lengths
            .iter()
            .map(|own| Length { range: own.value, name: Some(own.name.clone()) });
        let mut all: Vec<Length> =
            profile.inputs.iter().flat_map(|input| input.lengths.clone()).chain(extra).collect();
        // A repeat of a name is a dimension of its own, with that name's range.
        for repeat in length_names(model) {
            let range = |name: &str| {
                all.iter().find(|own| own.name.as_deref() == Some(name)).map(|own| own.range)
            };
            if let (None, Some(range)) = (range(repeat), range(original_name(repeat))) {
                all.push(Length { range, name: Some(repeat.into()) });
            }
        }
        all.iter().for_each(|length| drop(length.dim(&mut lengths)));
        let is_kept_out = |node: &Node| request.keeps_out(node);
        let start = start(&builder, profile, lengths.clone(), &is_kept_out);
        let conversion = convert(model, start, request.registry, &builder)
            .map_err(|fault| Error::Compile(fault.into()))?;
        Ok(Self {
            conversion,
            lengths,
            assumed_constants: HashSet::new(),
            network: builder.into_layers(),
            is_open: all.iter().any(|length| length.range.max as i64 == Bounds::LENGTH.max),
            ranges: all
                .into_iter()
                .filter_map(|length| Some((length.name?, length.range.map(|&end| end as i64))))
                .chain(profile.inputs.iter().flat_map(Input::named_values))
                .collect(),
        })
    }

    /// Compares with the survey that assumes nothing of the nodes outside TensorRT.
    pub fn find_assumptions(&mut self, model: &Model, proven: &Self) {
        let computed = model.graph.nodes.iter().flat_map(Node::writes);
        let is_assumed = |&id: &ValueId| self.constant(id) != proven.constant(id);
        self.assumed_constants = computed.filter(is_assumed).collect();
    }

    /// A value that is proven to be a constant. An assumed one is computed in a segment instead,
    /// whose engine checks the assumption against its inputs' shapes.
    pub fn constant(&self, id: ValueId) -> Option<&Tensor> {
        self.value(id)?.constant().filter(|_| !self.assumed_constants.contains(&id))
    }

    pub fn is_complete(&self) -> bool {
        self.conversion.refusals.is_empty() && self.conversion.unchecked.is_empty()
    }

    pub fn value(&self, id: ValueId) -> Option<&Value> {
        self.conversion.values.get(id.index())?.as_ref()
    }

    /// A symbol's value at the OPT shapes. One that stands for an expression takes its largest.
    pub fn optimal(&self, symbol: &Symbol) -> i64 {
        match symbol.name().and_then(|name| self.ranges.get(name)) {
            Some(range) => range.opt,
            None => Some(symbol.bounds().max).filter(|&max| max < Bounds::LENGTH.max).unwrap_or(1),
        }
    }

    /// Why a value cannot be an input or an output of an engine.
    pub fn obstacle(&self, id: ValueId) -> Option<String> {
        let Some(value) = self.value(id) else {
            return Some("a value whose type is unknown, or is not one of TensorRT's".into());
        };
        if value.items().is_some() {
            return Some("a sequence".into());
        }
        let elements = value.constant().is_none().then(|| value.known_elements()).flatten();
        let symbols = value.shape().iter().chain(elements.iter().flatten()).flat_map(Dim::symbols);
        symbols.into_iter().find_map(|symbol| match symbol.name() {
            Some(name) if !self.ranges.contains_key(name) => Some(format!(
                "a tensor whose length `{name}` has no bound; --dim NAME=MIN:OPT:MAX gives it one"
            )),
            None if symbol.bounds().max >= Bounds::LENGTH.max && !self.is_open => {
                Some("a tensor whose shape has no bound".into())
            }
            _ => None,
        })
    }

    /// The profile of a segment with these inputs, none of which has an obstacle.
    pub fn profile(&self, model: &Model, inputs: &[ValueId]) -> Profile {
        let value = |id: ValueId| self.value(id).expect("it has no obstacle");
        // OPT shapes must fit together, and that of an unnamed length is not known.
        let mut dims = inputs.iter().flat_map(|&id| value(id).shape());
        let knows_optimum = self.is_open
            || dims.all(|dim| dim.symbols().iter().all(|symbol| symbol.name().is_some()));
        let length = |dim: &Dim| {
            let [min, max] =
                [dim.bounds().min, dim.bounds().max].map(|end| end.clamp(0, Bounds::LENGTH.max));
            let opt = if knows_optimum {
                dim.evaluate(&|symbol| self.optimal(symbol)).clamp(min, max)
            } else {
                max
            };
            let is_named =
                dim.fixed().is_none() && dim.symbols().iter().all(|symbol| symbol.name().is_some());
            Length {
                range: Range { min, opt, max }.map(|&end| end as usize),
                name: is_named.then(|| dim.to_string()),
            }
        };
        let values = |id: ValueId| {
            let range = |index| self.ranges.get(&format!("{}[{index}]", model[id].name)).copied();
            (0..).map_while(range).collect()
        };
        let input = |&id: &ValueId| Input {
            values: values(id),
            name: model[id].name.clone(),
            dtype: value(id).dtype(),
            lengths: value(id).shape().iter().map(length).collect(),
        };
        Profile { inputs: inputs.iter().map(input).collect(), parts: Vec::new() }
    }

    /// At the OPT shapes.
    pub fn bytes(&self, id: ValueId) -> f64 {
        let elements = |value: &Value| {
            value
                .shape()
                .iter()
                .map(|dim| dim.evaluate(&|symbol| self.optimal(symbol)) as f64)
                .product::<f64>()
        };
        self.value(id).map_or(0.0, |value| elements(value) * value.dtype().bits() as f64 / 8.0)
    }
}
