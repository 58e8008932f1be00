//! Makes a run fail on inputs that conversion did not allow for, since the result could be wrong.
//!
//! ONNX has no assertion. So an output is reshaped to its own shape, which costs no kernel, or to a
//! larger one if a condition does not hold.

use trtforge_graph::ValueId;
use trtforge_layers::{LayerKind, ReduceOperation, TensorId};
use trtforge_tensor::{Bounds, DType};

use super::writer::{Writer, operand};
use crate::Limits;

impl Writer<'_> {
    /// The network's outputs. `inputs` have the ranges that conversion relied on.
    pub fn guarded_outputs(&mut self, inputs: &[Limits]) -> Vec<ValueId> {
        let network = self.network;
        let at_top_level = network.layers.iter().flat_map(|layer| &layer.outputs);
        let in_order: Vec<_> = at_top_level
            .filter(|&&id| self.facts.regions(id).is_empty() && self.facts.constant(id).is_none())
            .collect();
        in_order.into_iter().for_each(|&id| _ = self.value(id));
        let mut outputs = Vec::new();
        for port in &network.outputs {
            self.source = port.name.as_str().into();
            outputs.push(self.value(port.tensor));
        }
        self.source = "inputs_are_within_the_exported_bounds".into();
        if let Some(holds) = self.conditions(inputs) {
            let guarded = network
                .outputs
                .iter()
                .enumerate()
                .find_map(|(index, port)| Some((index, self.guarded(port.tensor, holds)?)));
            guarded.into_iter().for_each(|(index, value)| outputs[index] = value);
        }
        outputs
    }

    /// 1 or 0, as a vector of one element. `None` if there is nothing to check.
    fn conditions(&mut self, inputs: &[Limits]) -> Option<ValueId> {
        let (network, mut tests, mut checked) = (self.network, Vec::new(), Vec::new());
        for (port, input) in network.inputs.iter().zip(inputs) {
            let (x, ty) = (self.value(port.tensor), &network[port.tensor]);
            for (axis, (dim, (_, bounds))) in ty.shape.iter().zip(&input.dims).enumerate() {
                if let Some(bounds) =
                    bounds.filter(|_| dim.fixed().is_none() && !checked.contains(&dim))
                {
                    checked.push(dim);
                    let length = self.length(x, axis, dim);
                    tests.extend(self.within(length, bounds));
                }
            }
            for (index, &range) in input.values.iter().enumerate() {
                let (wide, flat) = (self.converted(x, ty, DType::Int64), self.integers([-1]));
                let elements = self.node("Reshape", &[wide, flat]);
                let element = self.element(elements, index);
                tests.extend(self.within(element, range));
            }
        }
        for assertion in network.layers.iter().filter(|layer| layer.kind == LayerKind::Assertion) {
            tests.push(self.input_as(assertion, 0, &[]));
        }
        let numbers: Vec<_> =
            tests.into_iter().map(|test| self.cast(test, DType::Bool, DType::Int64)).collect();
        let numbers = (!numbers.is_empty()).then(|| self.stack(&numbers))?;
        Some(self.reduce(ReduceOperation::Min, numbers, &[0], true))
    }

    fn within(&mut self, number: ValueId, range: Bounds) -> [ValueId; 2] {
        [("Greater", range.min.saturating_sub(1)), ("Less", range.max.saturating_add(1))].map(
            |(operator, limit)| {
                let limit = self.integer(limit);
                self.node(operator, &[number, limit])
            },
        )
    }

    /// `None` for a tensor of bytes that no layer computes from a wider type.
    fn guarded(&mut self, id: TensorId, holds: ValueId) -> Option<ValueId> {
        let (dtype, layer) = (self.network[id].dtype, self.facts.producer(id));
        if dtype.bits() <= 8 && dtype != DType::Bool {
            let wider = operand(layer.filter(|layer| matches!(layer.kind, LayerKind::Cast(_)))?, 0);
            let guarded = self.guarded(wider, holds)?;
            return Some(self.converted(guarded, &self.network[wider], dtype));
        }
        let (x, rank) = (self.value(id), self.network[id].shape.len());
        let (shape, holds) =
            (self.node("Shape", &[x]), self.with_number("Sub", holds, DType::Int64, 1.0));
        let dims = if rank == 0 { self.integers([1]) } else { shape };
        let tried = self.node("Sub", &[dims, holds]);
        let x = self.reshape(x, tried);
        Some(self.reshape(x, shape))
    }
}
