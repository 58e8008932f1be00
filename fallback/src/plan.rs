//! A model split into segments.

use std::collections::{BTreeMap, HashMap, HashSet};

use trtforge_graph::{DeclaredDim, DeclaredType, Format, Graph, Model, Node, OpKind, Selector};
use trtforge_lower::{Options, Value};
use trtforge_registry::Registry;
use trtforge_runtime::{Compiled, Named, Profile, Range, StaticCost, static_costs};

use crate::expansion::{declare_with_names, in_onnx_operators, sketch_types};
use crate::place::Placement;
use crate::splitter::Splitter;
use crate::survey::{self, Survey};
use crate::{Cause, Departure, Error, Result, annotations, stable_forms};

#[derive(Clone)]
pub struct Request<'r> {
    pub registry: &'r Registry,
    pub options: Options,
    pub keep_out: Selector,
    /// Bounds for lengths that data decides.
    pub lengths: Vec<Named<Range<usize>>>,
    /// A segment of fewer nodes stays out. If given, costs are not judged.
    pub min_segment_size: Option<usize>,
    /// Nodes that TensorRT's builder failed on, with its words.
    pub rejected: Vec<(String, String)>,
    /// Whether the model is a part of the one that the names above are from.
    pub is_partial: bool,
}

impl<'r> Request<'r> {
    /// A node with subgraphs goes wherever any node in them must go.
    pub(crate) fn keeps_out(&self, node: &Node) -> bool {
        !self.keep_out.is_empty()
            && node.with_inner_nodes().into_iter().any(|own| self.keep_out.matches(own))
    }

    pub fn new(registry: &'r Registry) -> Self {
        Self {
            registry,
            options: Options::default(),
            keep_out: Selector::default(),
            lengths: Vec::new(),
            min_segment_size: None,
            rejected: Vec::new(),
            is_partial: false,
        }
    }
}

pub struct Segment {
    pub name: String,
    pub compiled: Compiled,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// Resolved while converting, or a computation on shapes that each side makes for itself.
    Resolved,
    Segment(usize),
    Runtime(Departure),
}

pub struct NodeReport {
    pub name: String,
    pub kind: OpKind,
    pub place: Place,
    /// Zero if it does not convert.
    pub cost: StaticCost,
    /// The nodes whose results it reads.
    pub producers: Vec<usize>,
}

pub struct Plan {
    /// The model with one `EPContext` node, as yet without an engine, for each segment.
    pub outer: Model,
    pub profile: Profile,
    /// In the order in which they run.
    pub segments: Vec<Segment>,
    /// One for each node of the main graph.
    pub nodes: Vec<NodeReport>,
    /// Why ONNX Runtime could not tell the types after the refused nodes.
    pub inference_failure: Option<Error>,
}

/// The node of the main graph that each node is, or lies in.
fn owners(graph: &Graph) -> HashMap<String, usize> {
    let owned = |(owner, node): (usize, &Node)| -> Vec<_> {
        node.with_inner_nodes().into_iter().map(|own| (own.name.clone(), owner)).collect()
    };
    graph.nodes.iter().enumerate().flat_map(owned).collect()
}

fn departures(
    model: &Model,
    survey: &Survey,
    request: &Request,
    owners: &HashMap<String, usize>,
) -> Vec<(usize, Departure)> {
    let of = |name: &String, cause, reason: &str| {
        Some((*owners.get(name)?, Departure { cause, reason: reason.into() }))
    };
    let conversion = &survey.conversion;
    let unchecked = conversion.unchecked.iter().map(|node| {
        of(node, Cause::Tied, "it reads a value whose type is unknown, or is not one of TensorRT's")
    });
    let computes =
        |node: &Node| !node.writes().all(|id| survey.value(id).is_some_and(Value::is_known));
    let kept = model.graph.nodes.iter().filter(|node| request.keeps_out(node) && computes(node));
    let kept = kept.map(|node| of(&node.name, Cause::KeptOut, "an option keeps it out"));
    let rejected = request.rejected.iter().map(|(node, reason)| of(node, Cause::Rejected, reason));
    let refused = conversion
        .refusals
        .iter()
        .map(|own| of(&own.node, Cause::Refused, &own.reasons.join("; ")));
    unchecked.chain(kept).chain(rejected).chain(refused).flatten().collect()
}

fn check_lengths(model: &Model, request: &Request) -> Result<()> {
    let names = annotations::length_names(model);
    request.lengths.iter().try_for_each(|length| match names.contains(&*length.name) {
        true => Ok(length.value.check(&format!("--dim {}={}", length.name, length.value))?),
        false => Err(Error::Unfit(format!(
            "--dim names `{}`, and the model has no such length",
            length.name
        ))),
    })
}

impl Plan {
    pub fn new(model: &Model, mut profile: Profile, request: &Request) -> Result<Self> {
        let _span = tracing::debug_span!("split model").entered();
        let mut typed = model.clone();
        typed.make_names_unique();
        let owners = owners(&typed.graph);
        survey::name_lengths(&mut profile);
        let (mut survey, mut inference_failure) = (Survey::of(&typed, &profile, request)?, None);
        if !survey.is_complete() {
            let proven = match model.header.format {
                Format::Onnx => {
                    let inferred = annotations::with_inferred_types(&typed, &profile);
                    annotations::merge_types(&mut typed, inferred.as_ref().ok(), &profile);
                    inferred.unwrap_or_else(|error| {
                        inference_failure = Some(error);
                        annotations::without_types(&typed)
                    })
                }
                Format::TensorFlow => {
                    sketch_types(&mut typed, &profile, request.registry)?;
                    typed.clone()
                }
            };
            annotations::name_unknown_lengths(&mut typed);
            survey = Survey::of(&typed, &profile, request)?;
            let unbounded = Request { lengths: Vec::new(), ..request.clone() };
            survey.find_assumptions(&typed, &Survey::of(&proven, &profile, &unbounded)?);
        }
        if !request.is_partial {
            request.keep_out.check(&typed.graph, "keep out").map_err(Error::Unfit)?;
            check_lengths(&typed, request)?;
        }
        match model.header.format {
            Format::Onnx => declare_types(&mut typed, &survey),
            Format::TensorFlow => {
                declare_with_names(&mut typed, &survey.conversion.values, &survey.lengths)
            }
        }

        let mut costs = vec![StaticCost::default(); typed.graph.nodes.len()];
        for (name, cost) in static_costs(&survey.network, &|symbol| survey.optimal(symbol)).1 {
            owners.get(name).into_iter().for_each(|&node| costs[node] += cost);
        }
        let placement =
            Placement::new(&typed, &survey, departures(&typed, &survey, request, &owners));
        let mut splitter = Splitter { placement, request, owners: &owners, costs: &costs };
        let (parts, segments) = splitter.settle()?;
        let nodes = splitter.reports(&parts);
        let mut outer = splitter.outer(&parts, &segments);
        for (&id, &original) in outer.graph.outputs.clone().iter().zip(&model.graph.outputs) {
            outer[id].declared = model[original].declared.clone().or(outer[id].declared.take());
        }
        if model.header.format == Format::TensorFlow {
            outer = in_onnx_operators(&outer, &profile, request.registry)?;
        }
        stable_forms::stabilize(&mut outer);
        Ok(Self { outer, profile, segments, nodes, inference_failure })
    }

    /// The nodes that run on ONNX Runtime, grouped by why.
    pub fn departures(&self) -> BTreeMap<&Departure, Vec<&NodeReport>> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for node in &self.nodes {
            if let Place::Runtime(departure) = &node.place {
                groups.entry(departure).or_default().push(node);
            }
        }
        groups
    }
}

/// Writes the converters' types into the model, for the values that will cross.
fn declare_types(model: &mut Model, survey: &Survey) {
    let outputs: HashSet<_> = model.graph.outputs.iter().collect();
    for id in model.graph.nodes.iter().flat_map(Node::writes) {
        let declared = &mut model.values[id.index()].declared;
        let dim = |dim: &trtforge_tensor::Dim| {
            dim.fixed().map_or(DeclaredDim::Unknown, |length| DeclaredDim::Fixed(length as usize))
        };
        match survey.value(id) {
            Some(value) if value.items().is_some() => *declared = None,
            // An output of another type than the model declares stays an error.
            Some(value)
                if outputs.contains(&id)
                    && declared.as_ref().is_some_and(|own| own.dtype != value.dtype()) => {}
            Some(value) => {
                *declared = Some(DeclaredType {
                    dtype: value.dtype(),
                    shape: Some(value.shape().iter().map(dim).collect()),
                })
            }
            None => {}
        }
    }
}

impl Segment {
    /// A port of another type than the model's value gets a name of its own, as a Cast lies between.
    pub(crate) fn new(number: usize, mut compiled: Compiled) -> Self {
        let name = format!("segment_{number}");
        let widened: HashSet<String> =
            compiled.widened_ports().iter().map(|port| port.0.into()).collect();
        let ports = compiled
            .network
            .inputs
            .iter_mut()
            .chain(&mut compiled.network.outputs)
            .map(|port| &mut port.name);
        for port in ports.chain(compiled.profile.inputs.iter_mut().map(|input| &mut input.name)) {
            if widened.contains(port) {
                *port = format!("{port}~{name}");
            }
        }
        Self { name, compiled }
    }
}
