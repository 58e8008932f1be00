//! Divides a model into segments for TensorRT, and the rest for ONNX Runtime.

mod annotations;
mod executor;
mod expansion;
mod known_dims;
mod levels;
mod place;
mod report;
mod splitter;
mod stable_forms;
mod survey;
mod wiring;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use trtforge_graph::{DeclaredDim, DeclaredType, Graph, Model, Node, OpKind};
use trtforge_lower::{Lowering, Value};
use trtforge_registry::Registry;

pub use executor::Executor;
pub use expansion::in_onnx_operators;
pub(crate) use wiring::Wiring;

use crate::difference::Ties;
use crate::error::bad_setting;
use crate::onnx_runtime::without_types;
pub use crate::reports::{Cause, Departure, NodeReport, Place};
use crate::settings::check_selector;
use crate::{Fallback, Named, Profile, Profiles, Range, Result, Segment, Setting};
use expansion::{declare_with_names, sketch_types};
use place::Placement;
use splitter::Splitter;
use survey::Survey;

/// The operators by which ONNX Runtime orders or picks rows.
const RANKING_OPERATORS: [&str; 6] =
    ["ArgMax", "ArgMin", "Compress", "NonMaxSuppression", "NonZero", "TopK"];

/// The operator that stands for a segment.
pub(crate) const SEGMENT_OPERATOR: &str = "com.microsoft::EPContext";

pub(crate) fn is_segment(kind: OpKind) -> bool {
    kind == OpKind::named(SEGMENT_OPERATOR)
}

/// The nodes that stand for segments, in order.
pub fn segment_nodes(model: &Model) -> impl Iterator<Item = &Node> {
    let segment = OpKind::named(SEGMENT_OPERATOR);
    model.graph.nodes.iter().filter(move |node| node.kind == segment)
}

pub(crate) fn segment_name(number: usize) -> String {
    format!("segment_{number}")
}

/// The model that is one segment with these inputs and outputs.
pub(crate) fn one_segment_model(inputs: &[&str], outputs: &[&str]) -> Model {
    let mut model = Model::default();
    let [inputs, outputs] = [inputs, outputs]
        .map(|names| names.iter().map(|name| model.add_value(name, None)).collect::<Vec<_>>());
    let nodes = vec![Node::new(&segment_name(0), SEGMENT_OPERATOR, 1, &inputs, &outputs)];
    Model { graph: Graph { inputs, nodes, outputs, constants: Vec::new() }, ..model }
}

/// What decides a partition, besides the model.
#[derive(Clone)]
pub(crate) struct Constraints<'c> {
    pub registry: &'c Registry,
    pub lowering: Lowering,
    pub fallback: &'c Fallback,
    /// Ranges for the dimensions that data decides.
    pub inner_dims: Vec<Named<Range<usize>>>,
    /// The nodes that TensorRT's builder fails on, each with TensorRT's words.
    pub rejected: &'c [(String, String)],
    /// Whether it is an error if the model lacks a node or a dimension that is named above.
    pub checks_names: bool,
}

impl Constraints<'_> {
    /// A node with subgraphs goes wherever any node in them must go.
    fn keeps_out(&self, node: &Node) -> bool {
        let selector = &self.fallback.keep_out;
        !selector.is_empty()
            && node.with_inner_nodes().into_iter().any(|inner| selector.matches(inner))
    }
}

/// A model as segments and the nodes around them. A whole model is one segment and no other node.
#[derive(Clone)]
pub struct Partition {
    /// The model with one `EPContext` node, as yet without an engine, for each segment.
    pub outer: Arc<Model>,
    /// In the order in which they run.
    pub segments: Vec<Segment>,
    /// Whether the model was converted as a whole, without fallback.
    pub is_whole: bool,
    /// One for each node of the main graph. A whole model has them only on request.
    pub nodes: Option<Vec<NodeReport>>,
    /// Why ONNX Runtime could not infer the types after the refused nodes.
    pub inference_failure: Option<String>,
    /// The names of the dimensions that have no bound.
    pub unbounded_dims: Vec<String>,
}

/// For each node's name, the index of the node of the main graph that it is or lies in.
fn owners(graph: &Graph) -> HashMap<String, usize> {
    let owned = |(owner, node): (usize, &Node)| -> Vec<_> {
        node.with_inner_nodes().into_iter().map(|inner| (inner.name.clone(), owner)).collect()
    };
    graph.nodes.iter().enumerate().flat_map(owned).collect()
}

/// The nodes that cannot be on TensorRT for reasons of their own. A later entry replaces an earlier one.
fn departures(
    model: &Model,
    survey: &Survey,
    constraints: &Constraints,
    owners: &HashMap<String, usize>,
) -> Vec<(usize, Departure)> {
    const UNTYPED: &str = "it reads a value whose type is unknown, or is not one of TensorRT's";
    let conversion = &survey.conversion;
    let unchecked =
        conversion.unchecked.iter().map(|node| (node, Departure::new(Cause::Tied, UNTYPED)));
    let computes =
        |node: &Node| !node.writes().all(|id| survey.value(id).is_some_and(Value::is_known));
    let kept =
        model.graph.nodes.iter().filter(|node| constraints.keeps_out(node) && computes(node));
    let kept =
        kept.map(|node| (&node.name, Departure::new(Cause::KeptOut, "an option keeps it out")));
    let rejected = constraints.rejected.iter().map(|(node, reason)| {
        (node, Departure::new(Cause::Rejected, format!("TensorRT's builder fails on it: {reason}")))
    });
    let refused = conversion.refusals.iter().map(|refusal| {
        (&refusal.node, Departure::refused(refusal.reasons.join("; "), &refusal.remedies))
    });
    let all = unchecked.chain(kept).chain(rejected).chain(refused);
    all.filter_map(|(node, departure)| Some((*owners.get(node)?, departure))).collect()
}

fn check_names(model: &Model, constraints: &Constraints) -> Result<()> {
    check_selector(&constraints.fallback.keep_out, model, "keep out")?;
    let names = annotations::dim_names(model);
    for Named { name, value } in &constraints.inner_dims {
        let is_axis = |(value, axis): (&str, &str)| {
            axis.parse::<usize>().is_ok() && model.values.iter().any(|info| info.name == value)
        };
        if !names.contains(&**name) && !name.rsplit_once('_').is_some_and(is_axis) {
            bad_setting!(Dims, "the model has no dimension `{name}`");
        }
        value.checked(Setting::Dims, &format!("`{name}={value}`"))?;
    }
    Ok(())
}

impl Partition {
    pub(crate) fn whole(
        model: &Model,
        profiles: &Profiles,
        constraints: &Constraints,
        lists_nodes: bool,
    ) -> Result<Self> {
        let (mut model, mut nodes) = (Cow::Borrowed(model), None);
        if lists_nodes {
            model.to_mut().make_node_names_unique();
        }
        let list = |builder: &_, conversion, symbols| {
            nodes = lists_nodes.then(|| {
                let survey = Survey::of_conversion(
                    &model,
                    &profiles.span,
                    constraints,
                    (builder, conversion, symbols),
                );
                let (owners, placement) =
                    (&owners(&model.graph), Placement::new(&model, &survey, Vec::new()));
                let splitter = Splitter {
                    placement,
                    constraints,
                    owners,
                    costs: &survey.costs(&model, owners),
                };
                splitter.reports(&splitter.parts(), &survey.unknown_costs())
            });
        };
        let segment = Segment::convert(
            &model,
            profiles.clone(),
            constraints.lowering,
            constraints.registry,
            list,
        )?;
        let [inputs, outputs] = [&segment.network.inputs, &segment.network.outputs]
            .map(|ports| ports.iter().map(|port| port.name.as_str()).collect::<Vec<_>>());
        let outer = Arc::new(one_segment_model(&inputs, &outputs));
        Ok(Self {
            outer,
            segments: vec![segment],
            is_whole: true,
            nodes,
            inference_failure: None,
            unbounded_dims: Vec::new(),
        })
    }

    pub(crate) fn split(
        model: &Model,
        mut profile: Profile,
        constraints: &Constraints,
    ) -> Result<Self> {
        let _span = tracing::debug_span!("partition model").entered();
        let (mut typed, expands) = (model.clone(), model.header.format.expands_to_onnx());
        typed.make_names_unique();
        let owners = owners(&typed.graph);
        survey::name_dynamic_dims(&mut profile);
        let (mut survey, mut inference_failure) =
            (Survey::of(&typed, &profile, constraints)?, None);
        if !survey.is_complete() {
            let proven = if expands {
                sketch_types(&mut typed, &profile, constraints.registry)?;
                typed.clone()
            } else {
                let inferred = annotations::with_inferred_types(&typed, &profile);
                annotations::merge_types(&mut typed, inferred.as_ref().ok(), &profile);
                inferred.unwrap_or_else(|error| {
                    inference_failure = Some(error.to_string());
                    without_types(&typed)
                })
            };
            annotations::name_unknown_dims(&mut typed);
            survey = Survey::of(&typed, &profile, constraints)?;
            let unbounded = Constraints { inner_dims: Vec::new(), ..constraints.clone() };
            survey.find_assumptions(&typed, &Survey::of(&proven, &profile, &unbounded)?);
        }
        if constraints.checks_names {
            check_names(&typed, constraints)?;
        }
        if expands {
            declare_with_names(&mut typed, &survey.conversion.values, &survey.symbols);
        } else {
            declare_types(&mut typed, &survey);
        }

        let costs = survey.costs(&typed, &owners);
        let placement =
            Placement::new(&typed, &survey, departures(&typed, &survey, constraints, &owners));
        let mut splitter = Splitter { placement, constraints, owners: &owners, costs: &costs };
        let (parts, segments) = splitter.segments()?;
        let (nodes, mut outer) =
            (Some(splitter.reports(&parts, &survey.unknown_costs())), splitter.outer(&parts));
        for (&id, &original) in outer.graph.outputs.clone().iter().zip(&model.graph.outputs) {
            outer[id].declared = model[original].declared.clone().or(outer[id].declared.take());
        }
        if expands {
            outer = in_onnx_operators(&outer, &profile, constraints.registry)?;
        }
        stable_forms::stabilize(&mut outer);
        Ok(Self {
            outer: Arc::new(outer),
            segments,
            is_whole: false,
            nodes,
            inference_failure,
            unbounded_dims: survey.unbounded_dims(),
        })
    }

    /// For each of the model's outputs. Between segments it is not followed, so the most of any counts.
    pub(crate) fn ties(&self) -> Vec<Ties> {
        let of_segments = self.segments.iter().flat_map(|segment| Ties::of(&segment.network));
        if self.is_whole {
            return of_segments.collect();
        }
        let ranks = |node: &trtforge_graph::Node| RANKING_OPERATORS.contains(&&*node.kind.key());
        let outside = self.outer.graph.nodes.iter().any(ranks).then_some(Ties::Reorder);
        vec![of_segments.chain(outside).max().unwrap_or_default(); self.outer.graph.outputs.len()]
    }

    pub(crate) fn has_nodes_outside(&self) -> bool {
        self.nodes.iter().flatten().any(|node| matches!(node.place, Place::OnnxRuntime(_)))
    }
}

/// The size of each value of the main graph with this profile's least shapes, or 0 where it is unknown.
pub(crate) fn value_bytes(
    model: &Model,
    profile: &Profile,
    registry: &Registry,
) -> Result<Vec<f64>> {
    let builder = trtforge_lower::Builder::sketch();
    let start = survey::start(&builder, profile, HashMap::new(), &|_| false);
    let values = trtforge_registry::convert(model, start, registry, &builder)?.values;
    let bytes = |value: &Value| {
        let elements =
            value.shape().iter().map(|dim| dim.bounds().min.max(1) as f64).product::<f64>();
        elements * value.dtype().bits() as f64 / 8.0
    };
    Ok(values.iter().map(|value| value.as_ref().map_or(0.0, bytes)).collect())
}

/// Writes the converters' types into the model, for the values that enter or leave a segment.
fn declare_types(model: &mut Model, survey: &Survey) {
    let outputs: HashSet<_> = model.graph.outputs.iter().collect();
    for id in model.graph.nodes.iter().flat_map(Node::writes) {
        let declared = &mut model.values[id.index()].declared;
        let dim = |dim: &trtforge_tensor::Dim| {
            dim.fixed().map_or(DeclaredDim::Unknown, |size| DeclaredDim::Fixed(size as usize))
        };
        match survey.value(id) {
            Some(value) if !value.is_tensor() => *declared = None,
            // An output of another type than the model declares stays an error.
            Some(value)
                if outputs.contains(&id)
                    && declared.as_ref().is_some_and(|ty| ty.dtype != value.dtype()) => {}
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
