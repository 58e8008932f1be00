//! A loop as ONNX's Scan or Loop.

use trtforge_graph::{Attribute, DeclaredType, ValueId};
use trtforge_layers::{Layer, LayerKind, LoopOutput, Region, TensorId, TripLimit};
use trtforge_tensor::{DType, Dim, Tensor};

use super::writer::{Scope, Writer, declared, operand};

/// The boundary layers of one loop.
struct Boundary<'n> {
    region: Region,
    count: Option<&'n Layer>,
    condition: Option<TensorId>,
    states: Vec<&'n Layer>,
    iterators: Vec<&'n Layer>,
    stacks: Vec<&'n Layer>,
}

fn scalar(dtype: DType) -> DeclaredType {
    DeclaredType { dtype, shape: Some(Vec::new()) }
}

/// The axis of an iterator or of a stacked output, and whether it goes in reverse.
fn direction(layer: &Layer) -> (usize, bool) {
    match layer.kind {
        LayerKind::Iterator { axis, reverse, .. } => (axis, reverse),
        LayerKind::LoopOutput { axis, kind, .. } => (axis, kind == LoopOutput::Reverse),
        _ => unreachable!("no other layer has a direction"),
    }
}

impl Writer<'_> {
    pub fn repetition(&mut self, region: Region) -> Vec<(TensorId, ValueId)> {
        let limit = |limit| {
            self.boundary(region, |kind| *kind == LayerKind::TripLimit(region, limit)).pop()
        };
        let outputs = self.boundary(region, |kind| matches!(kind, LayerKind::LoopOutput { .. }));
        let (lasts, stacks): (Vec<_>, Vec<_>) = outputs.into_iter().partition(|layer| {
            matches!(layer.kind, LayerKind::LoopOutput { kind: LoopOutput::LastValue, .. })
        });
        let boundary = Boundary {
            region,
            count: limit(TripLimit::Count),
            condition: limit(TripLimit::While).map(|layer| operand(layer, 0)),
            states: self.boundary(region, |kind| matches!(kind, LayerKind::Recurrence(_))),
            iterators: self.boundary(region, |kind| matches!(kind, LayerKind::Iterator { .. })),
            stacks,
        };
        let results = if self.is_scan(&boundary) {
            self.scan(&boundary)
        } else {
            self.general_loop(&boundary)
        };
        let last = |layer: &Layer| {
            let state =
                boundary.states.iter().position(|state| state.outputs[0] == operand(layer, 0));
            (layer.outputs[0], results[state.expect("a last value is a recurrence's")])
        };
        let stacked = results[results.len() - boundary.stacks.len()..].iter().copied();
        lasts
            .into_iter()
            .map(last)
            .chain(boundary.stacks.iter().map(|layer| layer.outputs[0]).zip(stacked))
            .collect()
    }

    /// Whether the loop visits every slice of some floats, of which there is at least one. The parser
    /// needs a state too.
    fn is_scan(&self, boundary: &Boundary) -> bool {
        let Some(count) = boundary.count.and_then(|layer| self.facts.dimension(operand(layer, 0)))
        else {
            return false;
        };
        let Boundary { states, iterators, stacks, .. } = boundary;
        boundary.condition.is_none()
            && count.is_at_least(1)
            && !states.is_empty()
            && !iterators.is_empty()
            && iterators
                .iter()
                .all(|layer| self.input_type(layer, 0).shape[direction(layer).0] == count)
            && stacks.iter().all(|layer| self.result_type(layer).shape[direction(layer).0] == count)
            && [states, iterators, stacks]
                .into_iter()
                .flatten()
                .all(|layer| self.result_type(layer).dtype.is_float())
    }

    /// Opens a body in which the results of these layers are parameters, after `leading` others.
    fn open_body(
        &mut self,
        region: Region,
        types: &[DeclaredType],
        leading: usize,
        layers: &[&Layer],
    ) -> Vec<ValueId> {
        let name = format!("{}/state", self.source);
        let parameters: Vec<_> =
            types.iter().map(|ty| self.model.add_value(&name, Some(ty.clone()))).collect();
        let values = layers
            .iter()
            .map(|layer| layer.outputs[0])
            .zip(parameters[leading..].iter().copied())
            .collect();
        self.scopes.push(Scope { region: Some(region), values, nodes: Vec::new() });
        parameters
    }

    /// The parser makes iterators of a Scan's inputs, where a Loop needs gathers.
    fn scan(
        &mut self,
        Boundary { region, states, iterators, stacks, .. }: &Boundary,
    ) -> Vec<ValueId> {
        let entering = [&states[..], iterators].concat();
        let inputs: Vec<_> = entering.iter().map(|layer| Some(self.input(layer, 0))).collect();
        let types: Vec<_> =
            entering.iter().map(|layer| declared(self.result_type(layer))).collect();
        let parameters = self.open_body(*region, &types, 0, &entering);
        let results = states
            .iter()
            .map(|layer| operand(layer, 1))
            .chain(stacks.iter().map(|layer| operand(layer, 0)));
        let results: Vec<_> = results.map(|id| self.typed(id)).collect();
        let mut attributes = vec![
            ("body", Attribute::Graph(self.subgraph(parameters, &results))),
            ("num_scan_inputs", iterators.len().into()),
        ];
        for (layers, names) in [
            (iterators, ["scan_input_axes", "scan_input_directions"]),
            (stacks, ["scan_output_axes", "scan_output_directions"]),
        ] {
            let (axes, directions) = layers
                .iter()
                .map(|layer| direction(layer))
                .map(|(axis, reverse)| (axis as i64, i64::from(reverse)))
                .unzip();
            attributes.extend(
                names
                    .into_iter()
                    .zip([axes, directions].map(Attribute::Ints))
                    .filter(|_| !layers.is_empty()),
            );
        }
        self.node_with_outputs("Scan", &inputs, attributes, results.len())
    }

    /// A loop's condition for these values of its states, in the current graph. TensorRT tests it
    /// before each iteration, and ONNX takes it from the iteration before.
    fn condition_for(
        &mut self,
        region: Region,
        condition: TensorId,
        states: &[&Layer],
        values: &[ValueId],
    ) -> ValueId {
        let values =
            states.iter().map(|layer| layer.outputs[0]).zip(values.iter().copied()).collect();
        self.scopes.push(Scope { region: Some(region), values, nodes: Vec::new() });
        let result = self.value(condition);
        let nodes = self.scopes.pop().unwrap_or_default().nodes;
        self.scope().nodes.extend(nodes);
        result
    }

    fn general_loop(&mut self, boundary: &Boundary) -> Vec<ValueId> {
        let &Boundary { region, condition, ref states, ref iterators, ref stacks, .. } = boundary;
        // The parser makes a stacked output as long as the trip count. So that is the stack's length,
        // and a count that may be lower becomes a condition.
        let limit =
            stacks.first().map(|&layer| (layer, 1)).or(boundary.count.map(|layer| (layer, 0)));
        let (trips, length) = (
            limit.map(|(layer, index)| self.input_as_int64(layer, index)),
            limit.map(|(layer, index)| operand(layer, index)),
        );
        let lower_count = boundary
            .count
            .filter(|layer| layer.inputs[0] != length)
            .map(|layer| self.input_as_int64(layer, 0));
        let mut firsts: Vec<_> = states.iter().map(|layer| self.input(layer, 0)).collect();
        let goes_on = |writer: &mut Self, values: &[ValueId], step: ValueId| {
            let holds =
                condition.map(|condition| writer.condition_for(region, condition, states, values));
            let is_early = lower_count.map(|count| writer.node("Less", &[step, count]));
            holds.into_iter().chain(is_early).reduce(|a, b| writer.node("And", &[a, b]))
        };
        let zero = self.integer(0);
        let starts = goes_on(self, &firsts, zero);
        let wholes: Vec<_> = iterators.iter().map(|layer| self.iterated(layer)).collect();

        let mut types = vec![scalar(DType::Int64), scalar(DType::Bool)];
        types.extend(states.iter().map(|layer| declared(self.result_type(layer))));
        // Parsers differ in the type of ONNX's own counter, so a state counts in its place.
        let counts = !iterators.is_empty() || lower_count.is_some();
        if counts {
            types.push(scalar(DType::Int64));
            firsts.push(zero);
        }
        let parameters = self.open_body(region, &types, 2, states);
        let counter = parameters[parameters.len() - 1];
        for (layer, whole) in iterators.iter().zip(wholes) {
            let slice = self.gather(whole, counter, direction(layer).0);
            self.scope().values.insert(layer.outputs[0], slice);
        }
        let mut nexts: Vec<_> = states.iter().map(|layer| self.input(layer, 1)).collect();
        let steps: Vec<_> = stacks.iter().map(|layer| self.typed(operand(layer, 0))).collect();
        if counts {
            nexts.push(self.with_number("Add", counter, DType::Int64, 1.0));
        }
        let continues = goes_on(self, &nexts, nexts.last().copied().unwrap_or(zero));
        let continues = continues.unwrap_or_else(|| self.constant(Tensor::from_bools(&[], [true])));
        let results = [continues].into_iter().chain(nexts).zip(types.drain(1..)).chain(steps);
        let body = self.subgraph(parameters, &results.collect::<Vec<_>>());

        // With a condition, the builder does not unroll the loop, which can take it minutes. ONNX's
        // reference evaluator needs one too. The parser warns of one beside a stacked output.
        let always = stacks.is_empty().then(|| self.constant(Tensor::from_bools(&[], [true])));
        let inputs: Vec<_> = [trips, starts.or(always)]
            .into_iter()
            .chain(firsts.iter().copied().map(Some))
            .collect();
        let mut results = self.node_with_outputs(
            "Loop",
            &inputs,
            vec![("body", Attribute::Graph(body))],
            firsts.len() + stacks.len(),
        );
        for (layer, steps) in stacks.iter().zip(&mut results[firsts.len()..]) {
            let is_full = starts.is_none() && length == layer.inputs[1];
            *steps = self.stacked(layer, *steps, is_full);
        }
        results
    }

    /// What an iterator reads. TensorRT refuses to gather from an empty axis
    /// even in a loop that never runs, so an axis that may be empty gets one more slice.
    fn iterated(&mut self, layer: &Layer) -> ValueId {
        let (axis, reverse) = direction(layer);
        let (whole, ty) = (self.input(layer, 0), self.input_type(layer, 0));
        let whole = if reverse { self.reversed(whole, axis) } else { whole };
        if ty.shape[axis].is_at_least(1) {
            return whole;
        }
        let pads =
            self.integers((0..2 * ty.shape.len()).map(|at| (at == ty.shape.len() + axis).into()));
        self.on_numbers(ty.dtype, &[whole], |writer, x| writer.node("Pad", &[x[0], pads]))
    }

    fn reversed(&mut self, x: ValueId, axis: usize) -> ValueId {
        let [start, end, axes, step] =
            [-1, -i64::MAX, axis as i64, -1].map(|number| self.integers([number]));
        self.node("Slice", &[x, start, end, axes, step])
    }

    /// A dimension, from the first tensor written so far that has it.
    fn dimension(&mut self, dim: &Dim) -> Option<ValueId> {
        if let Some(length) = dim.fixed() {
            return Some(self.integer(length));
        }
        let written = self.scopes.iter().flat_map(|scope| &scope.values);
        let holders = written.filter_map(|(&id, &x)| {
            Some((id.index(), x, self.network[id].shape.iter().position(|other| other == dim)?))
        });
        let (_, x, axis) = holders.min()?;
        Some(self.length(x, axis, dim))
    }

    /// Gives ONNX's stack of a loop's steps the length, the order and the axis of TensorRT's.
    fn stacked(&mut self, layer: &Layer, mut steps: ValueId, is_full: bool) -> ValueId {
        let (axis, reverse) = direction(layer);
        let (step, result) = (self.input_type(layer, 0), self.result_type(layer));
        let unknown = Dim::symbol(None, trtforge_tensor::Bounds::LENGTH);
        let count = self.length(steps, 0, if is_full { &result.shape[axis] } else { &unknown });
        // After no iteration, ONNX Runtime makes each dynamic dimension of a step 0.
        if step.fixed_shape().is_none()
            && !(is_full && result.shape[axis].is_at_least(1))
            && let Some(dims) =
                step.shape.iter().map(|dim| self.dimension(dim)).collect::<Option<Vec<_>>>()
        {
            let shape = self.stack(&[&[count], &dims[..]].concat());
            steps = self.reshape(steps, shape);
        }
        if reverse {
            steps = self.reversed(steps, 0);
        }
        if !is_full {
            let (length, rank) = (self.input_as_int64(layer, 1), result.shape.len());
            let mut pads = vec![self.integer(0); 2 * rank];
            pads[rank] = self.node("Sub", &[length, count]);
            let pads = self.stack(&pads);
            steps = self
                .on_numbers(step.dtype, &[steps], |writer, x| writer.node("Pad", &[x[0], pads]));
        }
        let order: Vec<_> = (1..=axis).chain([0]).chain(axis + 1..result.shape.len()).collect();
        self.transpose(steps, &order)
    }
}
