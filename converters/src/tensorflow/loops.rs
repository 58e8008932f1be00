//! While. Its subgraphs `cond` and `body` take the values that change, and capture the others.
//!
//! A loop that only counts up to known limits gets a trip count. A list that it fills in order
//! becomes a stacked output, where rewriting the whole list in each pass would take quadratic time.

use std::collections::HashSet;

use trtforge_graph::{Graph, Node, OpKind, ValueId};
use trtforge_registry::Enter;

use super::control::truth;
use super::lists::{Blank, filled};
use super::prelude::*;
use crate::common::operands::as_is;

struct While<'w> {
    op: &'w Op<'w>,
    s: &'w Standard<'w>,
    condition: &'w Graph,
    body: &'w Graph,
    first: Vec<Value>,
}

/// The operator that computes a value of this graph, and its inputs.
fn producer(graph: &Graph, id: ValueId) -> Option<(String, Vec<ValueId>)> {
    let node = graph.nodes.iter().find(|node| node.writes().any(|own| own == id))?;
    Some((
        node.kind.key().strip_prefix(OpKind::TENSORFLOW)?.into(),
        node.inputs.iter().flatten().copied().collect(),
    ))
}

fn read_count(graph: &Graph, id: ValueId) -> usize {
    graph
        .nodes
        .iter()
        .flat_map(Node::reads)
        .chain(graph.outputs.iter().copied())
        .filter(|&own| own == id)
        .count()
}

/// The graph without the nodes that depend on these inputs.
fn without(graph: &Graph, inputs: &[ValueId]) -> (Graph, HashSet<ValueId>) {
    let (mut rest, mut gone) = (graph.clone(), inputs.iter().copied().collect::<HashSet<_>>());
    rest.nodes.retain(|node| {
        let depends = node.reads().any(|id| gone.contains(&id));
        gone.extend(node.writes().filter(|_| depends));
        !depends
    });
    (rest, gone)
}

impl While<'_> {
    /// A number that is the same in every pass, and known from shapes.
    fn invariant(&self, graph: &Graph, id: ValueId) -> Option<Dim> {
        self.s.b.count_steps(graph.nodes.len() / 16).ok()?;
        let (rest, varying) = without(graph, &graph.inputs);
        let is_captured = producer(graph, id).is_none();
        let nodes = if is_captured { Vec::new() } else { rest.nodes };
        let part = Some(Graph { inputs: Vec::new(), nodes, outputs: vec![id], ..rest })
            .filter(|_| !varying.contains(&id))?;
        self.s.b.element(&self.op.convert_graph(&part, &[], &as_is).ok()?[0]).ok()
    }

    /// Where an input of this graph starts, if the body adds 1 to it.
    fn counter(&self, graph: &Graph, id: ValueId) -> Option<Dim> {
        let position = graph.inputs.iter().position(|&own| own == id)?;
        let (operator, inputs) = producer(self.body, self.body.outputs[position])?;
        let ("Add" | "AddV2", &[own, step]) = (&*operator, &inputs[..]) else { return None };
        (own == self.body.inputs[position] && self.invariant(self.body, step)? == 1)
            .then(|| self.s.b.element(&self.first[position]).ok())?
    }

    /// How many passes this part of the condition allows.
    fn count(&self, id: ValueId, depth: usize) -> Option<Dim> {
        let (operator, inputs) = producer(self.condition, id).filter(|_| depth < 4)?;
        let [a, b] = inputs.try_into().ok()?;
        let distance =
            || Some(self.invariant(self.condition, b)? - self.counter(self.condition, a)?);
        match &*operator {
            "LogicalAnd" => Some(self.count(a, depth + 1)?.min(self.count(b, depth + 1)?)),
            "Less" => distance(),
            "LessEqual" => Some(distance()? + 1),
            _ => None,
        }
    }

    /// What each pass adds to a blank list, if it writes item `i` in pass `i` and reads none.
    fn appended(&self, position: usize) -> Option<ValueId> {
        let (list, next) = (self.body.inputs[position], self.body.outputs[position]);
        let (blank, (operator, inputs)) =
            (Blank::of(&self.first[position])?, producer(self.body, next)?);
        let is_pass =
            |index: ValueId| self.counter(self.body, index).is_some_and(|start| start == 0);
        let item = match (&*operator, &inputs[..]) {
            ("TensorListSetItem", &[own, index, item])
            | ("TensorArrayWriteV3", &[_, index, item, own])
                if own == list && is_pass(index) =>
            {
                item
            }
            ("TensorListPushBack", &[own, item]) if own == list && blank.length == 0 => item,
            _ => return None,
        };
        (read_count(self.body, list) == 1 && read_count(self.body, next) == 1).then_some(item)
    }

    /// A trial pass tells the shapes of the blank lists that the loop has to carry.
    fn give_lists_shapes(&mut self, body: &Graph, carried: &[usize]) -> Result<()> {
        if carried.iter().all(|&position| self.first[position].items().is_none()) {
            return Ok(());
        }
        let (b, trial) = (self.s.b, self.s.b.repeat());
        let stand_in = |first: &Value| {
            if first.items().is_some() {
                Ok(first.clone())
            } else {
                b.placeholder(first.dtype(), first.shape().to_vec())
            }
        };
        let arguments = carried
            .iter()
            .map(|&position| stand_in(&self.first[position]))
            .collect::<Result<Vec<_>>>()?;
        for (&position, next) in
            carried.iter().zip(self.op.convert_graph(body, &arguments, &as_is)?)
        {
            if let Some(blank) = Blank::of(&self.first[position]) {
                if blank.grows || !trial.is_known_outside(next.shape()) {
                    decline!(
                        "the size of a list is decided inside the loop; give the list its size when it is made"
                    );
                }
                self.first[position] =
                    filled(self.s, &self.first[position], next.shape().get(1..))?;
            }
        }
        Ok(())
    }

    fn holds(&self, arguments: &[Value]) -> Result<Value> {
        truth(self.s, &self.op.convert_graph(self.condition, arguments, &as_is)?[0])
    }
}

fn repeat(op: &Op, s: &Standard) -> Result<Vec<Value>> {
    let mut own = While {
        op,
        s,
        condition: op.attribute("cond")?,
        body: op.attribute("body")?,
        first: op.inputs_from(0)?,
    };
    let counts = [own.condition.inputs.len(), own.body.inputs.len(), own.body.outputs.len()];
    require!(
        counts == [own.first.len(); 3] && own.condition.outputs.len() == 1,
        "its subgraphs do not fit its inputs"
    );
    let count = own.count(own.condition.outputs[0], 0).map(|count| count.max(0));
    let appended = |position| Some((position, own.appended(position).filter(|_| count.is_some())?));
    let stacked: Vec<(usize, ValueId)> = (0..own.first.len()).filter_map(appended).collect();
    let carried: Vec<usize> = (0..own.first.len())
        .filter(|position| stacked.iter().all(|own| own.0 != *position))
        .collect();

    let pick = |ids: &[ValueId]| carried.iter().map(|&position| ids[position]).collect::<Vec<_>>();
    let lists: Vec<_> = stacked.iter().map(|&(position, _)| own.body.inputs[position]).collect();
    let outputs =
        pick(&own.body.outputs).into_iter().chain(stacked.iter().map(|&(_, item)| item)).collect();
    let body = Graph { inputs: pick(&own.body.inputs), outputs, ..without(own.body, &lists).0 };
    own.give_lists_shapes(&body, &carried)?;

    let running = Value::number(DType::Bool, 1.0);
    let continues =
        |values: &[Value]| if count.is_some() { Ok(running.clone()) } else { own.holds(values) };
    let pass = |arguments: &[Value], _: Enter| {
        let next = op.convert_graph(&body, &arguments[2..], &as_is)?;
        Ok([vec![continues(&next)?], next].concat())
    };
    let mut call = Call::new(
        "Loop",
        [&continues(&own.first)?]
            .into_iter()
            .chain(carried.iter().map(|&position| &own.first[position])),
    );
    call.inputs.insert(0, count.clone().map(Value::from_dim));
    let results =
        op.apply(Call { bodies: vec![("body", &pass)], outputs: own.first.len(), ..call })?;

    let mut outputs = own.first.clone();
    for (position, result) in
        carried.iter().copied().chain(stacked.iter().map(|own| own.0)).zip(results)
    {
        outputs[position] = match Blank::of(&outputs[position]) {
            Some(blank) => {
                s.pad(&result, 0, &[(0.into(), (blank.length - &result.shape()[0]).max(0))], 0)?
            }
            None => result,
        };
    }
    Ok(outputs)
}

pub fn table() -> Vec<Converter> {
    vec![row("While", repeat)]
}
