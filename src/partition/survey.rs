//! What a conversion of the whole model shows: each value's type and what each node costs.

use std::collections::{HashMap, HashSet};

use trtforge_graph::{DeclaredDim, Model, Node, ValueId, original_name};
use trtforge_layers::{MAX_RANK, Network};
use trtforge_lower::{Builder, Remedy, Value};
use trtforge_registry::{Conversion, Start, convert};
use trtforge_tensor::{Bounds, Dim, Symbol, Tensor};

use super::annotations::dim_names;
use super::known_dims::known_dims;
use super::{Cause, Constraints, Departure};
use crate::reports::StaticCost;
use crate::segment::flops::{static_costs, unknown_costs};
use crate::{Dimension, Input, Profile, Range, Result};

pub(crate) struct Survey {
    pub conversion: Conversion,
    /// The layers of every node that converts. It has no outputs.
    pub network: Network,
    /// The symbol of each named dimension.
    pub symbols: HashMap<String, Dim>,
    /// The named dimensions that have bounds.
    ranges: HashMap<String, Range<i64>>,
    /// Whether the inputs' dimensions are left open, as in a dry run.
    is_open: bool,
    /// The dimensions that data decides, as the host knows them.
    waited: Vec<Symbol>,
    /// A named symbol for each dimension that data decides in an engine, and that nothing there bounds.
    aliases: HashMap<Symbol, Dim>,
    /// The values that are constants only if the file's hints and the given ranges hold.
    assumed_constants: HashSet<ValueId>,
}

/// Names each dynamic dimension, so that it can be recognised in another segment.
pub(crate) fn name_dynamic_dims(profile: &mut Profile) {
    for input in &mut profile.inputs {
        for (axis, dim) in input.dims.iter_mut().enumerate() {
            dim.name.get_or_insert_with(|| format!("{}_{axis}", input.name));
        }
    }
}

pub(crate) fn start<'s>(
    builder: &Builder,
    profile: &Profile,
    mut symbols: HashMap<String, Dim>,
    is_kept_out: &'s dyn Fn(&Node) -> bool,
) -> Start<'s> {
    let inputs =
        profile.inputs.iter().map(|input| input.add_to(builder, &mut symbols).ok()).collect();
    Start { inputs, lengths: symbols, is_kept_out, known_dims: &|_, _| Vec::new() }
}

impl Survey {
    /// The dimensions of the inputs, those inside the model that have a range, and repeats of them.
    fn dimensions(model: &Model, profile: &Profile, constraints: &Constraints) -> Vec<Dimension> {
        let extra = constraints
            .inner_dims
            .iter()
            .map(|dim| Dimension { range: dim.value, name: Some(dim.name.clone()) });
        let mut all: Vec<Dimension> =
            profile.inputs.iter().flat_map(|input| input.dims.clone()).chain(extra).collect();
        // A repeat of a name is a dimension of its own, with that name's range.
        let mut ranges = HashMap::new();
        all.iter()
            .rev()
            .for_each(|dim| ranges.extend(dim.name.clone().map(|name| (name, dim.range))));
        for repeat in dim_names(model).into_iter().filter(|&name| !ranges.contains_key(name)) {
            let range = ranges.get(original_name(repeat));
            all.extend(range.map(|&range| Dimension { range, name: Some(repeat.into()) }));
        }
        all
    }

    pub fn of(model: &Model, profile: &Profile, constraints: &Constraints) -> Result<Self> {
        let (builder, mut symbols) = (Builder::node_by_node(constraints.lowering), HashMap::new());
        Self::dimensions(model, profile, constraints)
            .iter()
            .for_each(|dim| drop(dim.symbol(&mut symbols)));
        let is_kept_out = |node: &Node| constraints.keeps_out(node);
        let start = start(&builder, profile, symbols.clone(), &is_kept_out);
        let known_dims = &|node: &Node, inputs: &[Option<Value>]| known_dims(model, node, inputs);
        let conversion =
            convert(model, Start { known_dims, ..start }, constraints.registry, &builder)?;
        Ok(Self::of_conversion(model, profile, constraints, (&builder, conversion, symbols)))
    }

    pub fn of_conversion(
        model: &Model,
        profile: &Profile,
        constraints: &Constraints,
        (builder, conversion, symbols): (&Builder, Conversion, HashMap<String, Dim>),
    ) -> Self {
        let all = Self::dimensions(model, profile, constraints);
        let survey = Self {
            conversion,
            symbols,
            assumed_constants: HashSet::new(),
            waited: builder.waited_symbols(),
            network: builder.network().clone(),
            aliases: HashMap::new(),
            is_open: all.iter().any(|dim| dim.range.max as i64 == Bounds::LENGTH.max),
            ranges: all
                .into_iter()
                .filter_map(|dim| Some((dim.name?, dim.range.map(|&end| end as i64))))
                .chain(profile.inputs.iter().flat_map(Input::named_values))
                .collect(),
        };
        survey.with_aliases(model)
    }

    /// Names each unbounded dimension after the first tensor that has it, so that a setting can bound it.
    fn with_aliases(mut self, model: &Model) -> Self {
        let of_inputs = Profile::dim_names(model);
        for id in model.graph.nodes.iter().flat_map(Node::writes) {
            let shape = self.value(id).map_or(Vec::new(), |value| value.shape().to_vec());
            for (axis, symbol) in
                shape.iter().enumerate().filter_map(|(axis, dim)| Some((axis, dim.as_symbol()?)))
            {
                let is_decided =
                    self.waited.contains(symbol) && symbol.bounds().max >= Bounds::LENGTH.max;
                let declared =
                    model[id].declared.as_ref().and_then(|ty| ty.shape.as_ref()?.get(axis));
                let name = match declared {
                    Some(DeclaredDim::Named(name)) if !of_inputs.contains(&**name) => name.clone(),
                    _ => format!("{}_{axis}", model[id].name),
                };
                if is_decided {
                    let bounds = self
                        .ranges
                        .get(&name)
                        .map_or(Bounds::LENGTH, |range| Bounds::new(range.min, range.max));
                    self.aliases
                        .entry(symbol.clone())
                        .or_insert_with(|| Dim::symbol(Some(&name), bounds));
                }
            }
        }
        self
    }

    /// A dimension as another segment knows it.
    fn named(&self, dim: &Dim) -> Dim {
        dim.substitute(&|symbol| self.aliases.get(symbol).cloned())
    }

    fn is_unbounded(&self, symbol: &Symbol) -> bool {
        let symbol = self.aliases.get(symbol).and_then(Dim::as_symbol).unwrap_or(symbol);
        match symbol.name() {
            Some(name) => {
                !self.ranges.contains_key(name) && symbol.bounds().max >= Bounds::LENGTH.max
            }
            None => symbol.bounds().max >= Bounds::LENGTH.max && !self.is_open,
        }
    }

    /// The names of all dimensions that have no bound.
    pub fn unbounded_dims(&self) -> Vec<String> {
        let dims = self.conversion.values.iter().flatten().flat_map(Value::shape);
        let mut symbols: Vec<_> = dims
            .flat_map(|dim| self.named(dim).symbols())
            .filter(|symbol| self.is_unbounded(symbol))
            .collect();
        symbols.sort();
        let mut seen = HashSet::new();
        symbols
            .iter()
            .filter_map(Symbol::name)
            .filter(|&name| seen.insert(name))
            .map(String::from)
            .collect()
    }

    /// The names of the nodes whose FLOPs are not known.
    pub fn unknown_costs(&self) -> HashSet<&str> {
        let refused = self
            .conversion
            .refusals
            .iter()
            .map(|refusal| &refusal.node)
            .chain(&self.conversion.unchecked);
        refused
            .map(String::as_str)
            .chain(
                unknown_costs(&self.network, &|symbol| self.is_unbounded(symbol))
                    .collect::<Vec<_>>(),
            )
            .collect()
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

    /// The cost of each node of the main graph, with that of the nodes in it.
    pub fn costs(&self, model: &Model, owners: &HashMap<String, usize>) -> Vec<StaticCost> {
        let mut costs = vec![StaticCost::default(); model.graph.nodes.len()];
        for (name, cost) in static_costs(&self.network, &|symbol| self.optimal(symbol)).1 {
            owners.get(name).into_iter().for_each(|&node| costs[node] += cost);
        }
        costs
    }

    /// A symbol's value at the OPT shapes. One that stands for an expression takes its largest.
    pub fn optimal(&self, symbol: &Symbol) -> i64 {
        let symbol = self.aliases.get(symbol).and_then(Dim::as_symbol).unwrap_or(symbol);
        match symbol.name().and_then(|name| self.ranges.get(name)) {
            Some(range) => range.opt,
            None => Some(symbol.bounds().max).filter(|&max| max < Bounds::LENGTH.max).unwrap_or(1),
        }
    }

    /// Whether an engine can output the value. Unlike an input, it needs no bounds for that.
    pub fn can_be_output(&self, id: ValueId) -> bool {
        self.value(id).is_some_and(|value| value.is_tensor() && value.rank() <= MAX_RANK)
    }

    /// Why a value cannot be an input of an engine.
    pub fn obstacle(&self, id: ValueId) -> Option<Departure> {
        let tied = |what: &str| {
            Departure::new(Cause::Tied, format!("{what} cannot be an engine's input or output"))
        };
        let Some(value) = self.value(id) else {
            return Some(tied("a value whose type is unknown, or is not one of TensorRT's,"));
        };
        if value.is_sequence() {
            return Some(tied("a sequence"));
        }
        if !value.is_tensor() {
            return Some(tied("a value whose rank depends on a condition"));
        }
        if value.rank() > MAX_RANK {
            return Some(tied(&format!("a tensor with more than {MAX_RANK} axes")));
        }
        let elements = value.constant().is_none().then(|| value.known_elements()).flatten();
        let dims = value.shape().iter().chain(elements.iter().flatten());
        let unbounded = dims
            .flat_map(|dim| self.named(dim).symbols())
            .find(|symbol| self.is_unbounded(symbol))?;
        Some(match unbounded.name() {
            Some(_) => Departure {
                remedies: [Remedy::DimensionRange].into(),
                ..Departure::new(Cause::Tied, "an engine's input needs a bound for each dimension")
            },
            None => Departure::new(Cause::Tied, "an engine's input needs a bound for its shape"),
        })
    }

    /// The profile of a segment with these inputs, none of which has an obstacle.
    pub fn profile(&self, model: &Model, inputs: &[ValueId]) -> Profile {
        let value = |id: ValueId| self.value(id).expect("it has no obstacle");
        // OPT shapes must fit together, and that of an unnamed dimension is not known.
        let mut dims = inputs.iter().flat_map(|&id| value(id).shape());
        let knows_optimum = self.is_open
            || dims
                .all(|dim| self.named(dim).symbols().iter().all(|symbol| symbol.name().is_some()));
        let dimension = |dim: &Dim| {
            let dim = &self.named(dim);
            let [min, max] =
                [dim.bounds().min, dim.bounds().max].map(|end| end.clamp(0, Bounds::LENGTH.max));
            let opt = if knows_optimum {
                dim.evaluate(&|symbol| self.optimal(symbol)).clamp(min, max)
            } else {
                max
            };
            let is_named =
                dim.fixed().is_none() && dim.symbols().iter().all(|symbol| symbol.name().is_some());
            let given = dim.as_symbol().and_then(|symbol| self.ranges.get(symbol.name()?));
            let step =
                given.filter(|given| given.min == min && min < max).and_then(|given| given.step);
            Dimension {
                range: Range { step, ..Range::new(min, opt, max) }.map(|&end| end as usize),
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
            dims: value(id).shape().iter().map(dimension).collect(),
        };
        Profile { inputs: inputs.iter().map(input).collect() }
    }

    /// A value's size at the OPT shapes.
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
