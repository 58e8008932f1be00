use std::cell::{Cell, RefCell};

use trtforge_graph::{Graph, Model, Node, OpKind};
use trtforge_lower::{Result, Value, decline, invalid, require};
use trtforge_tensor::Tensor;

use crate::dispatch::Dispatcher;
use crate::{Body, Enter, FromAttribute};

/// The graph that each body became, with the position of its attribute.
pub(crate) type Recorded = RefCell<Vec<(usize, Option<Graph>)>>;

/// A node as one converter sees it.
///
/// `Op` records which attributes and inputs the converter reads. A converter that leaves one unread
/// has declined, since its result would ignore something that the model asks for.
pub struct Op<'a> {
    pub(crate) node: &'a Node,
    inputs: &'a [Option<Value>],
    pub(crate) dispatcher: &'a Dispatcher<'a>,
    bodies: &'a [Body<'a>],
    recorded: &'a Recorded,
    inputs_read: Vec<Cell<bool>>,
    attributes_read: Vec<Cell<bool>>,
}

/// Converts an axis that may be negative, counting from the end, to one counted from the start.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let from_start = if axis < 0 { axis + rank as i64 } else { axis };
    require!((0..rank as i64).contains(&from_start), "axis {axis} is out of range for rank {rank}");
    Ok(from_start as usize)
}

/// [`resolve_axis`] for a list, in which no axis may repeat.
pub fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        require!(!resolved.contains(&axis), "axis {axis} is listed twice");
        resolved.push(axis);
    }
    Ok(resolved)
}

impl<'a> Op<'a> {
    pub(crate) fn new(
        node: &'a Node,
        inputs: &'a [Option<Value>],
        dispatcher: &'a Dispatcher<'a>,
        bodies: &'a [Body<'a>],
        recorded: &'a Recorded,
    ) -> Self {
        let inputs_read = inputs.iter().map(|input| Cell::new(input.is_none())).collect();
        Self {
            node,
            inputs,
            dispatcher,
            bodies,
            recorded,
            inputs_read,
            attributes_read: vec![Cell::new(false); node.attributes.len()],
        }
    }

    pub fn name(&self) -> &str {
        &self.node.name
    }

    pub fn kind(&self) -> OpKind {
        self.node.kind
    }

    pub fn opset(&self) -> u32 {
        self.node.opset
    }

    /// The model and the node, for a converter that looks at the node's readers.
    pub fn in_model(&self) -> (&'a Model, &'a Node) {
        (self.dispatcher.model, self.node)
    }

    /// Optional inputs that are left out count too.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    /// Whether anything reads this output.
    pub fn wants_output(&self, index: usize) -> bool {
        matches!(self.node.outputs.get(index), Some(Some(_)))
    }

    pub fn optional_input(&self, index: usize) -> Option<Value> {
        self.inputs_read.get(index)?.set(true);
        self.inputs[index].clone()
    }

    pub fn input(&self, index: usize) -> Result<Value> {
        match self.optional_input(index) {
            Some(value) => Ok(value),
            None => invalid!("input {index} is missing"),
        }
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(&self) -> Result<[Value; N]> {
        let values = (0..N).map(|index| self.input(index)).collect::<Result<Vec<_>>>()?;
        Ok(values.try_into().expect("there are N values"))
    }

    /// The inputs from `first` on.
    pub fn inputs_from(&self, first: usize) -> Result<Vec<Value>> {
        (first..self.inputs.len()).map(|index| self.input(index)).collect()
    }

    /// An optional input that has to be a constant. `what` names it in the refusal.
    pub fn constant_input(&self, index: usize, what: &str) -> Result<Option<Tensor>> {
        let Some(value) = self.optional_input(index) else { return Ok(None) };
        match value.constant() {
            Some(tensor) if tensor.dtype().is_real() => Ok(Some(tensor.clone())),
            Some(_) => invalid!("input `{what}` is {value}, not numbers"),
            None => decline!(
                "input `{what}` is computed at run time; export the model with it as a constant"
            ),
        }
    }

    /// Integers that are the attribute `name` in older opsets, and a constant input in newer ones.
    pub fn integers(&self, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        match self.constant_input(index, name)? {
            Some(tensor) => Ok(Some(tensor.to_i64().into_owned())),
            None => self.optional_attribute(name),
        }
    }

    pub fn optional_attribute<T: FromAttribute<'a>>(&self, name: &str) -> Result<Option<T>> {
        let Some(index) = self.node.attributes.iter().position(|(key, _)| key == name) else {
            return Ok(None);
        };
        self.attributes_read[index].set(true);
        match T::from_attribute(&self.node.attributes[index].1) {
            Some(value) => Ok(Some(value)),
            None => invalid!("attribute `{name}` is not {}", T::EXPECTED),
        }
    }

    pub fn attribute<T: FromAttribute<'a>>(&self, name: &str) -> Result<T> {
        match self.optional_attribute(name)? {
            Some(value) => Ok(value),
            None => invalid!("attribute `{name}` is missing"),
        }
    }

    pub fn attribute_or<T: FromAttribute<'a>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.optional_attribute(name)?.unwrap_or(default))
    }

    /// An attribute that names one of `rank` axes.
    pub fn axis_or(&self, name: &str, default: i64, rank: usize) -> Result<usize> {
        resolve_axis(self.attribute_or(name, default)?, rank)
    }

    /// A string attribute that picks one of `choices`. The first is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let text = self.optional_attribute::<&str>(name)?.unwrap_or(choices[0].0);
        match choices.iter().find(|(known, _)| *known == text) {
            Some(&(_, choice)) => Ok(choice),
            None => {
                let known: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
                decline!(
                    "attribute `{name}` is `{text}`, but the supported values are: {}",
                    known.join(", ")
                )
            }
        }
    }

    /// Marks attributes as read because they cannot change the result.
    pub fn ignore(&self, names: &[&str]) {
        let attributes = self.node.attributes.iter().zip(&self.attributes_read);
        attributes
            .filter(|((name, _), _)| names.contains(&name.as_str()))
            .for_each(|(_, read)| read.set(true));
    }

    /// Converts a subgraph and returns its outputs. Each value that it captures goes through
    /// `enter`.
    pub fn convert_graph(
        &self,
        graph: &Graph,
        arguments: &[Value],
        enter: Enter,
    ) -> Result<Vec<Value>> {
        let mut stand_ins = self.node.subgraphs().take(self.bodies.len());
        let Some(position) = stand_ins.position(|stand_in| std::ptr::eq(stand_in, graph)) else {
            return self.dispatcher.subgraph(graph, arguments, enter);
        };
        let (results, graph) = self.dispatcher.run_body(self.bodies[position], arguments, enter)?;
        self.recorded.borrow_mut().push((position, graph));
        Ok(results)
    }

    pub(crate) fn check_all_read(&self) -> Result<()> {
        if let Some(index) = self.attributes_read.iter().position(|read| !read.get()) {
            decline!("attribute `{}` is not supported", self.node.attributes[index].0);
        }
        if let Some(index) = self.inputs_read.iter().position(|read| !read.get()) {
            decline!("input {index} is not supported");
        }
        Ok(())
    }
}
