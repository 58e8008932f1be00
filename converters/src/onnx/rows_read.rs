//! Finds what reads a node's result, and how many of its leading rows the model goes on to use.

use trtforge_graph::{Attribute, Graph, Model, Node, ValueId};

use crate::prelude::*;

/// How many readers deep the search goes.
const MAX_DEPTH: usize = 12;

/// Every graph of a model, each with the node that holds it.
struct Graphs<'m>(Vec<(&'m Graph, Option<&'m Node>)>);

/// An upper bound on the rows of output 0 that can reach the model's outputs. `None` if any can.
pub(super) fn rows_read(op: &Op) -> Option<i64> {
    let (model, node) = op.in_model();
    let graphs = Graphs::of(model);
    // A node that another converter applies is not in the model.
    graphs.nodes().find(|other| std::ptr::eq(*other, node))?;
    graphs.rows_read(node.outputs.first().copied()??, MAX_DEPTH)
}

/// The nodes that read output 0. `None` if a graph gives it out.
pub(super) fn readers<'m>(op: &Op<'m>) -> Option<Vec<&'m Node>> {
    let (model, node) = op.in_model();
    let (graphs, id) = (Graphs::of(model), node.outputs.first().copied()??);
    graphs.nodes().find(|other| std::ptr::eq(*other, node))?;
    let is_private = graphs.0.iter().all(|(graph, _)| !graph.outputs.contains(&id));
    is_private.then(|| graphs.nodes().filter(|node| node.inputs.contains(&Some(id))).collect())
}

impl<'m> Graphs<'m> {
    fn of(model: &'m Model) -> Self {
        let nodes = model.graph.nodes.iter().flat_map(Node::with_inner_nodes);
        let inner = nodes.flat_map(|node| node.subgraphs().map(move |graph| (graph, Some(node))));
        Self([(&model.graph, None)].into_iter().chain(inner).collect())
    }

    fn nodes(&self) -> impl Iterator<Item = &'m Node> {
        self.0.iter().flat_map(|(graph, _)| &graph.nodes)
    }

    fn rows_read(&self, id: ValueId, depth: usize) -> Option<i64> {
        let (depth, mut most) = (depth.checked_sub(1)?, 0);
        for (graph, owner) in &self.0 {
            for (index, _) in graph.outputs.iter().enumerate().filter(|(_, output)| **output == id)
            {
                let conditional = owner.filter(|owner| *owner.kind.key() == *"If")?;
                most = most.max(self.rows_read(conditional.outputs.get(index).copied()??, depth)?);
            }
        }
        for node in self.nodes() {
            for (index, _) in
                node.inputs.iter().enumerate().filter(|(_, input)| **input == Some(id))
            {
                most = most.max(self.rows_read_by(node, index, depth)?);
            }
        }
        Some(most)
    }

    /// The rows that a node uses of its input `index`.
    fn rows_read_by(&self, node: &Node, index: usize, depth: usize) -> Option<i64> {
        let list = |name: &str, index: usize| match (node.attribute(name), node.inputs.get(index)) {
            (Some(Attribute::Ints(numbers)), _) => Some(numbers.clone()),
            (_, Some(&Some(id))) => self.integers(id),
            _ => None,
        };
        let axis = match node.attribute("axis") {
            Some(&Attribute::Int(axis)) => axis,
            _ => 0,
        };
        let keeps_rows = match (&*node.kind.key(), index) {
            ("Cast" | "Identity", 0) => true,
            ("Gather", 0) => axis > 0,
            ("Gather", 1) => axis == 0,
            ("Squeeze", 0) => list("axes", 1)?.iter().all(|&axis| axis > 0),
            ("Slice", 0) => {
                let has_steps = matches!(node.inputs.get(4), Some(Some(_)));
                let is_prefix = list("axes", 3)? == [0]
                    && list("starts", 1)? == [0]
                    && (!has_steps || list("steps", 4)? == [1]);
                if is_prefix {
                    return list("ends", 2)?.first().copied().filter(|&end| end >= 0);
                }
                list("axes", 3)?.iter().all(|&axis| axis > 0)
            }
            _ => false,
        };
        keeps_rows.then(|| self.rows_read(node.outputs.first().copied()??, depth))?
    }

    /// The elements of a constant, in the forms that exporters write for a slice's bounds.
    fn integers(&self, id: ValueId) -> Option<Vec<i64>> {
        let of_tensor =
            |tensor: &Tensor| tensor.dtype().is_integer().then(|| tensor.to_i64().into_owned());
        let mut constants = self.0.iter().flat_map(|(graph, _)| &graph.constants);
        if let Some((_, tensor)) = constants.find(|(other, _)| *other == id) {
            return of_tensor(tensor);
        }
        let producer = self.nodes().find(|node| node.writes().any(|output| output == id))?;
        match (&*producer.kind.key(), producer.attributes.first()) {
            ("Constant", Some((_, Attribute::Tensor(tensor)))) => of_tensor(tensor),
            ("Constant", Some((_, Attribute::Ints(numbers)))) => Some(numbers.clone()),
            ("Identity" | "Reshape" | "Unsqueeze", _) => {
                self.integers(producer.inputs.first().copied()??)
            }
            _ => None,
        }
    }
}
