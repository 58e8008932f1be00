//! Offers each node to its converters, in order of priority.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;

use trtforge_graph::{DeclaredDim, Graph, Model, Node, OpKind, ValueId};
use trtforge_lower::{Builder, Error, Remedy, Value, decline, require};
use trtforge_tensor::{Bounds, Dim};

use crate::op::Recorded;
use crate::recorder::Recorder;
use crate::{Body, Converter, Enter, Op, Registry};

/// A node that no converter accepts.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Refusal {
    pub node: String,
    #[serde(rename = "op")]
    pub kind: OpKind,
    /// One reason for each converter that was tried, or the reason that none was.
    pub reasons: Vec<String>,
    /// The settings that would let a converter accept the node.
    pub remedies: BTreeSet<Remedy>,
}

impl Refusal {
    pub(crate) fn of(node: &Node, reason: String) -> Self {
        let (reasons, remedies) = (vec![reason], BTreeSet::new());
        Self { node: node.name.clone(), kind: node.kind, reasons, remedies }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node `{}` ({}): {}", self.node, self.kind, self.reasons.join("; "))
    }
}

/// An error that stops the conversion, so that a fallback cannot hide it.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("the model is invalid at node `{node}` ({kind}): {reason}")]
    InvalidModel { node: String, kind: OpKind, reason: String },
    #[error("converter `{converter}` has a bug, at node `{node}` ({kind}): {reason}")]
    Bug { node: String, kind: OpKind, converter: String, reason: String },
}

#[derive(Default)]
pub struct Conversion {
    /// The graph's outputs. If no node was refused, none is missing or a stand-in.
    pub outputs: Vec<Option<Value>>,
    /// Every value, by id. A refused node's outputs are stand-ins of their declared types.
    pub values: Vec<Option<Value>>,
    pub refusals: Vec<Refusal>,
    /// Nodes that have a converter, but read a refused node's output of unknown type.
    pub unchecked: Vec<String>,
}

/// What a conversion starts from.
pub struct Start<'s> {
    /// The graph's inputs, with `None` for one that cannot be an engine input.
    pub inputs: Vec<Option<Value>>,
    /// The dimension that each name in the model's declared shapes stands for.
    pub lengths: HashMap<String, Dim>,
    /// Whether a node will run outside the engine. Only the types of such a node's outputs are
    /// used.
    pub is_kept_out: &'s dyn Fn(&Node) -> bool,
    pub known_dims: KnownDims<'s>,
}

/// From a node that does not convert and its inputs, the dimensions that are known of each output
/// that it writes. It may give nothing.
pub type KnownDims<'k> = &'k dyn Fn(&Node, &[Option<Value>]) -> Vec<Vec<Option<Dim>>>;

/// Converts every node of a model that can be converted.
pub fn convert(
    model: &Model,
    start: Start,
    registry: &Registry,
    builder: &Builder,
) -> Result<Conversion, Fault> {
    let is_kept_out = start.is_kept_out;
    let dispatcher = Dispatcher::new(model, start, registry, builder);
    let conversion = dispatcher.graph(&model.graph, is_kept_out)?;
    let values = dispatcher.values.take().into_iter().map(|binding| Some(binding?.value));
    Ok(Conversion { values: values.collect(), ..conversion })
}

#[derive(Clone)]
struct Binding {
    value: Value,
    /// Whether the value derives from a stand-in for a refused node's output.
    is_guess: bool,
}

/// A kind's converters, looked up once for each conversion.
type Candidates = Rc<[Arc<Converter>]>;

pub(crate) struct Dispatcher<'a> {
    pub model: &'a Model,
    registry: &'a Registry,
    pub builder: &'a Builder,
    pub recorder: Option<RefCell<Recorder>>,
    values: RefCell<Vec<Option<Binding>>>,
    /// The converters of each kind, by the kind's index.
    candidates: RefCell<Vec<Option<Candidates>>>,
    known_dims: KnownDims<'a>,
    /// The named dimensions, for the shapes of stand-ins.
    symbols: RefCell<HashMap<String, Dim>>,
}

pub(crate) enum Outcome {
    Converted(Vec<Option<Value>>),
    Refused(Refusal),
    Unchecked,
}

impl<'a> Dispatcher<'a> {
    pub fn new(
        model: &'a Model,
        start: Start<'a>,
        registry: &'a Registry,
        builder: &'a Builder,
    ) -> Self {
        builder.allow_for(model.graph.node_count(), model.graph.weight_bytes());
        let dispatcher = Self {
            model,
            registry,
            builder,
            recorder: None,
            values: RefCell::new(vec![None; model.values.len()]),
            candidates: RefCell::default(),
            known_dims: start.known_dims,
            symbols: RefCell::new(start.lengths),
        };
        for (&id, input) in model.graph.inputs.iter().zip(start.inputs) {
            dispatcher.bind(id, input, false);
        }
        dispatcher
    }

    pub fn value(&self, id: ValueId) -> Option<Value> {
        Some(self.binding(id)?.value)
    }

    pub fn bind_constants(&self, graph: &Graph) {
        for (id, tensor) in &graph.constants {
            self.bind(*id, Some(tensor.named(&self.model[*id].name).into()), false);
        }
    }

    fn bind(&self, id: ValueId, value: Option<Value>, is_guess: bool) {
        self.values.borrow_mut()[id.index()] = value.map(|value| Binding { value, is_guess });
    }

    /// Changes the value of an id that has one.
    pub fn rebind(&self, id: ValueId, value: Value) {
        self.values.borrow_mut()[id.index()]
            .iter_mut()
            .for_each(|binding| binding.value = value.clone());
    }

    fn binding(&self, id: ValueId) -> Option<Binding> {
        self.values.borrow()[id.index()].clone()
    }

    fn graph(
        &self,
        graph: &Graph,
        is_kept_out: &dyn Fn(&Node) -> bool,
    ) -> Result<Conversion, Fault> {
        let mut conversion = Conversion::default();
        self.bind_constants(graph);
        graph.nodes.iter().try_for_each(|node| self.step(node, is_kept_out, &mut conversion))?;
        conversion.outputs = graph.outputs.iter().map(|&id| self.value(id)).collect();
        Ok(conversion)
    }

    pub fn step(
        &self,
        node: &Node,
        is_kept_out: &dyn Fn(&Node) -> bool,
        conversion: &mut Conversion,
    ) -> Result<(), Fault> {
        let _span =
            tracing::debug_span!("convert node", name = node.name, op = %node.kind).entered();
        let read: Option<Vec<Binding>> = node.reads().map(|id| self.binding(id)).collect();
        let is_guess = read.as_ref().is_none_or(|read| read.iter().any(|binding| binding.is_guess));
        let outer = self.builder.set_source(node.name.as_str().into());
        let has_inputs =
            read.as_ref().is_some_and(|read| read.iter().all(|binding| binding.value.is_tensor()));
        let outcome = match read {
            Some(_) => self.offer_bound(node),
            None => self.offer(node, None, &[], &RefCell::default()),
        };
        let outcome = match outcome {
            // The file's declared types may be stale, so an error that follows from them proves
            // nothing.
            Err(Fault::InvalidModel { .. }) if is_guess => Outcome::Unchecked,
            Ok(Outcome::Converted(values)) if is_kept_out(node) && !self.is_resolved(&values) => {
                let opaque = |value: Value| match value.is_tensor() {
                    false => None,
                    true => self.builder.placeholder(value.dtype(), value.shape().to_vec()).ok(),
                };
                Outcome::Converted(values.into_iter().map(|value| opaque(value?)).collect())
            }
            Err(_) if is_kept_out(node) => Outcome::Unchecked,
            outcome => outcome?,
        };
        self.builder.set_source(outer);
        match outcome {
            Outcome::Converted(values) => {
                let outputs =
                    node.outputs.iter().zip(values).filter_map(|(id, value)| Some(((*id)?, value)));
                outputs.for_each(|(id, value)| self.bind(id, value, is_guess));
                return Ok(());
            }
            Outcome::Refused(refusal) => conversion.refusals.push(refusal),
            Outcome::Unchecked => conversion.unchecked.push(node.name.clone()),
        }
        let is_dynamic = |id: ValueId| {
            self.model[id]
                .declared
                .iter()
                .flat_map(|ty| &ty.shape)
                .flatten()
                .any(|dim| dim.fixed().is_none())
        };
        let inputs: Vec<_> = node.inputs.iter().map(|&id| self.value(id?)).collect();
        let known = if has_inputs && node.writes().any(is_dynamic) {
            (self.known_dims)(node, &inputs)
        } else {
            Vec::new()
        };
        for (index, id) in node.writes().enumerate() {
            self.bind(id, self.stand_in(id, known.get(index).map_or(&[], Vec::as_slice)), true);
        }
        Ok(())
    }

    /// Whether a node's outputs are known values that must be kept, even if it runs outside the
    /// engine: a reader that expands into ONNX operators needs its inputs' known values.
    fn is_resolved(&self, values: &[Option<Value>]) -> bool {
        self.model.header.format.expands_to_onnx() && values.iter().flatten().all(Value::is_known)
    }

    fn candidates(&self, kind: OpKind) -> Candidates {
        let mut cache = self.candidates.borrow_mut();
        let needed = cache.len().max(kind.index() + 1);
        cache.resize(needed, None);
        cache[kind.index()].get_or_insert_with(|| self.registry.candidates(kind).into()).clone()
    }

    /// Tries the node's converters in order. `inputs` is `None` if the type of any input is
    /// unknown. `bodies` replace the subgraphs in the node's first attributes.
    pub fn offer(
        &self,
        node: &Node,
        inputs: Option<&[Option<Value>]>,
        bodies: &[Body],
        recorded: &Recorded,
    ) -> Result<Outcome, Fault> {
        let candidates = self.candidates(node.kind);
        let offered: Vec<_> =
            candidates.iter().filter(|converter| converter.opsets.contains(node.opset)).collect();
        if offered.is_empty() {
            return Ok(Outcome::Refused(Refusal::of(node, self.why_no_converter(node))));
        }
        let Some(inputs) = inputs else { return Ok(Outcome::Unchecked) };
        // Converters copy sequences, so a sequence's items count towards the limit.
        let items: usize = inputs.iter().flatten().filter_map(Value::items).map(<[_]>::len).sum();
        if let Err(reason) = self.builder.count_steps(1 + items / 64) {
            return Ok(Outcome::Refused(Refusal::of(node, reason.to_string())));
        }
        let (mut reasons, mut remedies) = (Vec::new(), BTreeSet::new());
        for converter in &offered {
            let (name, kind) = (|| node.name.clone(), node.kind);
            let reason =
                match self.attempt(converter, &Op::new(node, inputs, self, bodies, recorded)) {
                    Ok(outputs) => return Ok(Outcome::Converted(outputs)),
                    Err(Error::Declined(reason)) => reason,
                    Err(Error::DeclinedUnless(remedy, reason)) => {
                        remedies.insert(remedy);
                        reason
                    }
                    Err(Error::Invalid(reason)) => {
                        return Err(Fault::InvalidModel { node: name(), kind, reason });
                    }
                    Err(Error::Internal(reason)) => {
                        return Err(Fault::Bug {
                            node: name(),
                            kind,
                            converter: converter.name.clone(),
                            reason,
                        });
                    }
                };
            let is_only = offered.len() == 1;
            reasons.push(if is_only { reason } else { format!("{}: {reason}", converter.name) });
        }
        Ok(Outcome::Refused(Refusal {
            node: node.name.clone(),
            kind: node.kind,
            reasons,
            remedies,
        }))
    }

    fn attempt(
        &self,
        converter: &Converter,
        op: &Op,
    ) -> trtforge_lower::Result<Vec<Option<Value>>> {
        let outputs = catch_unwind(AssertUnwindSafe(|| (converter.function)(op, self.builder)))
            .unwrap_or_else(|panic| {
                let message = panic
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or(panic.downcast_ref::<&str>().copied());
                Err(Error::Internal(format!("it panicked: {}", message.unwrap_or_default())))
            })?;
        op.check_all_read()?;
        match (0..op.output_count())
            .find(|&index| op.wants_output(index) && !matches!(outputs.get(index), Some(Some(_))))
        {
            Some(index) => decline!("output {index} is not supported"),
            None => Ok(outputs),
        }
    }

    fn why_no_converter(&self, node: &Node) -> String {
        let ranges: Vec<String> =
            self.registry.opsets(node.kind).iter().map(ToString::to_string).collect();
        if ranges.is_empty() {
            return "no converter is registered for this operator; export the model without it, or register one".into();
        }
        format!(
            "the model uses opset {}, and the converters cover {}; export it with one of those",
            node.opset,
            ranges.join(", ")
        )
    }

    /// A value of the type that the file declares, if it declares one, with the dimensions that are known.
    fn stand_in(&self, id: ValueId, known: &[Option<Dim>]) -> Option<Value> {
        let declared = self.model[id].declared.as_ref()?;
        let mut symbols = self.symbols.borrow_mut();
        let dims = declared.shape.as_ref()?;
        let known =
            |axis: usize| known.get(axis).filter(|_| known.len() == dims.len()).cloned().flatten();
        let shape = dims.iter().enumerate().map(|(axis, dim)| match dim {
            _ if let Some(known) = known(axis) => known,
            DeclaredDim::Fixed(length) => Dim::from(*length),
            DeclaredDim::Named(name) => symbols
                .entry(name.clone())
                .or_insert_with(|| Dim::symbol(Some(name), Bounds::LENGTH))
                .clone(),
            DeclaredDim::Unknown => Dim::symbol(None, Bounds::LENGTH),
        });
        self.builder.placeholder(declared.dtype, shape.collect()).ok()
    }

    pub fn subgraph(
        &self,
        graph: &Graph,
        arguments: &[Value],
        enter: Enter,
    ) -> trtforge_lower::Result<Vec<Value>> {
        require!(
            graph.inputs.len() == arguments.len(),
            "its subgraph has {} inputs, not {}",
            graph.inputs.len(),
            arguments.len()
        );
        let captured: Vec<_> =
            graph.captures().into_iter().filter_map(|id| Some((id, self.binding(id)?))).collect();
        let entered = captured
            .iter()
            .map(|(_, outer)| enter(&outer.value))
            .collect::<trtforge_lower::Result<Vec<_>>>()?;
        captured
            .iter()
            .zip(entered)
            .for_each(|((id, outer), inner)| self.bind(*id, Some(inner), outer.is_guess));
        graph
            .inputs
            .iter()
            .zip(arguments)
            .for_each(|(&id, argument)| self.bind(id, Some(argument.clone()), false));
        let conversion = self.graph(graph, &|_| false);
        captured
            .into_iter()
            .for_each(|(id, outer)| self.bind(id, Some(outer.value), outer.is_guess));

        let conversion = conversion.map_err(|fault| match fault {
            Fault::InvalidModel { node, kind, reason } => {
                Error::Invalid(format!("in its subgraph, node `{node}` ({kind}): {reason}"))
            }
            bug => Error::Internal(bug.to_string()),
        })?;
        let refused: Vec<String> = conversion.refusals.iter().map(Refusal::to_string).collect();
        match conversion.outputs.into_iter().collect::<Option<Vec<_>>>() {
            Some(outputs) if refused.is_empty() && conversion.unchecked.is_empty() => {
                outputs.iter().map(|output| self.builder.merged(output)).collect()
            }
            _ if refused.is_empty() => {
                decline!("its subgraph reads the result of a node that does not convert")
            }
            _ => Err(declined(
                &conversion.refusals,
                format!("in its subgraph, {}", refused.join("; ")),
            )),
        }
    }
}

/// Declines because other nodes were refused, and passes on the first remedy among them.
pub(crate) fn declined(refusals: &[Refusal], reason: String) -> Error {
    match refusals.iter().find_map(|refusal| refusal.remedies.first()) {
        Some(&remedy) => Error::DeclinedUnless(remedy, reason),
        None => Error::Declined(reason),
    }
}
