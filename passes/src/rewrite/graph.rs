//! The driver. It alone knows who reads a tensor, whether it is an output, and which loop or branch it
//! is in.

use std::cell::OnceCell;
use std::collections::HashSet;

use trtforge_layers::{Layer, LayerKind, Nesting, Network, TensorId};
use trtforge_lower::{Builder, Error, Result, Value};

use super::{Declined, Match, Rule};
use crate::PassError;

/// Among the readers of a tensor, stands for one of the network's outputs.
const OUTPUT: usize = usize::MAX;

/// A network while rules are applied to it. Tensors and layers keep their indices until the end.
pub(crate) struct Graph {
    pub b: Builder,
    /// For each tensor, the live layer behind each read of it.
    readers: Vec<Vec<usize>>,
    is_live: Vec<bool>,
    /// The layers that were live after the last rule, each after those that it reads.
    order: Vec<usize>,
    nesting: OnceCell<Nesting>,
    declined: Vec<Declined>,
}

impl Graph {
    /// Offers every layer to each rule in turn, and verifies the result.
    pub fn rewrite<'r>(
        network: &mut Network,
        stage: &'static str,
        rules: impl IntoIterator<Item = Rule<'r>>,
    ) -> std::result::Result<Vec<Declined>, PassError> {
        let _span = tracing::debug_span!("stage", name = stage).entered();
        let (mut graph, mut has_changed) = (Self::open(std::mem::take(network)), false);
        for mut rule in rules {
            has_changed |= graph.apply(&mut rule)?;
        }
        let declined = std::mem::take(&mut graph.declined);
        *network = graph.close();
        if has_changed {
            crate::verify(network, stage)?;
        }
        Ok(declined)
    }

    fn open(network: Network) -> Self {
        let (mut readers, count) = (vec![Vec::new(); network.tensors.len()], network.layers.len());
        for (index, layer) in network.layers.iter().enumerate() {
            layer.inputs.iter().flatten().for_each(|id| readers[id.index()].push(index));
        }
        network.outputs.iter().for_each(|port| readers[port.tensor.index()].push(OUTPUT));
        let (b, is_live, order) =
            (Builder::reopen(network), vec![true; count], (0..count).collect());
        Self { b, readers, is_live, order, nesting: OnceCell::new(), declined: Vec::new() }
    }

    fn close(self) -> Network {
        let mut network = self.b.into_layers();
        let mut layers: Vec<_> = network.layers.drain(..).map(Some).collect();
        network.layers.extend(self.order.into_iter().flat_map(|index| layers[index].take()));
        // TensorRT wants a tensor of its own for each input and output.
        let mut taken: HashSet<_> = network.inputs.iter().map(|port| port.tensor).collect();
        for index in 0..network.outputs.len() {
            let port = network.outputs[index].clone();
            if !taken.insert(port.tensor) {
                let copy = network.add_tensor(network[port.tensor].clone());
                let (inputs, source) = (vec![Some(port.tensor)], port.name.into());
                network.layers.push(Layer {
                    kind: LayerKind::Identity,
                    inputs,
                    outputs: vec![copy],
                    source,
                });
                network.outputs[index].tensor = copy;
            }
        }
        network.remove_dead_layers();
        network
    }

    /// Returns whether the rule replaced anything.
    fn apply(&mut self, rule: &mut Rule) -> std::result::Result<bool, PassError> {
        let _span = tracing::debug_span!("rule", name = rule.name).entered();
        let (mut wanted, mut has_changed) = (Vec::new(), false);
        let skips_regions = rule.is_outside_regions && !self.b.network().boundaries().is_empty();
        for index in self.order.clone() {
            let first_new = self.b.network().layers.len();
            if let Some(m) =
                self.is_live[index].then(|| Match::at(self, index, &rule.pattern)).flatten()
                && !(skips_regions && self.is_in_region(&m.layer))
            {
                self.b.replacing(index);
                let (node, patch) = (m.layer.source.clone(), self.patch(rule, m));
                match patch {
                    Ok(patch) => patch
                        .into_iter()
                        .for_each(|(old, new)| has_changed |= self.replace(old, new)),
                    Err(Error::Declined(reason) | Error::DeclinedUnless(_, reason)) => {
                        tracing::debug!("did not {} at {node:?}: {reason}", rule.name);
                        let (rule, costs_speed) = (rule.name, rule.saves_kernels);
                        self.declined.push(Declined { rule, node, reason, costs_speed });
                    }
                    Err(error) => {
                        return Err(PassError::Rule {
                            rule: rule.name,
                            node,
                            problem: error.to_string(),
                        });
                    }
                }
            }
            wanted.push(index);
            wanted.extend(first_new..self.b.network().layers.len());
        }
        if has_changed {
            self.nesting.take();
            self.order = self.sorted(wanted);
        }
        Ok(has_changed)
    }

    /// Each tensor that the rule replaces, with its replacement.
    fn patch(&self, rule: &mut Rule, m: Match) -> Result<Vec<(TensorId, TensorId)>> {
        let result = (rule.replace)(&m, &self.b)?;
        let pairs = [(m.result, result)].into_iter().chain(m.others.take());
        let ids = |(old, new): (Value, Value)| {
            if (old.dtype(), old.rank()) != (new.dtype(), new.rank()) {
                return Err(Error::Internal(format!("it replaces {old} by {new}")));
            }
            Ok((self.b.tensor(&old)?, self.b.tensor(&new)?))
        };
        pairs.filter(|(old, new)| old != new).map(ids).collect()
    }

    /// Makes the readers of `old` read `new`, which may itself be computed from `old`.
    fn replace(&mut self, old: TensorId, new: TensorId) -> bool {
        let mut network = self.b.network_mut();
        self.readers.resize(network.tensors.len(), Vec::new());
        self.is_live.resize(network.layers.len(), false);
        let readers = std::mem::take(&mut self.readers[old.index()]);
        for &reader in &readers {
            let read = match reader {
                OUTPUT => {
                    network.outputs.iter_mut().map(|port| &mut port.tensor).find(|id| **id == old)
                }
                _ => network.layers[reader].inputs.iter_mut().flatten().find(|id| **id == old),
            };
            *read.expect("it is a reader") = new;
        }
        drop(network);
        self.readers[new.index()].extend(readers);
        [new, old].into_iter().for_each(|id| self.update_liveness(id));
        old != new
    }

    /// Brings a tensor's layer to life if it is read, or lets it die if not, and so on backwards.
    fn update_liveness(&mut self, id: TensorId) {
        let (network, mut pending) = (self.b.network(), vec![id]);
        while let Some(id) = pending.pop() {
            let Some(index) = self.b.producer_index(id) else { continue };
            let layer = &network.layers[index];
            let is_read = layer.outputs.iter().any(|id| !self.readers[id.index()].is_empty());
            if std::mem::replace(&mut self.is_live[index], is_read) == is_read {
                continue;
            }
            for &input in layer.inputs.iter().flatten() {
                let readers = &mut self.readers[input.index()];
                match is_read {
                    true => readers.push(index),
                    // A constant may have thousands of readers, and the earliest die first.
                    false => {
                        _ = readers.iter().position(|&at| at == index).map(|at| readers.remove(at))
                    }
                }
                pending.push(input);
            }
        }
    }

    /// The live layers in this order, except that each comes after those that it reads.
    fn sorted(&self, mut pending: Vec<usize>) -> Vec<usize> {
        let network = self.b.network();
        let (mut order, mut is_placed) = (Vec::new(), vec![false; network.layers.len()]);
        pending.retain(|&index| self.is_live.get(index) == Some(&true));
        pending.reverse();
        while let Some(&index) = pending.last() {
            let layer = &network.layers[index];
            let earlier =
                if matches!(layer.kind, LayerKind::Recurrence(_)) { 1 } else { usize::MAX };
            let producers =
                layer.inputs.iter().take(earlier).flat_map(|id| self.b.producer_index((*id)?));
            let waiting = pending.len();
            pending.extend(producers.filter(|&producer| !is_placed[producer]));
            pending[waiting..].reverse();
            if pending.len() == waiting {
                pending.pop();
                order.extend((!std::mem::replace(&mut is_placed[index], true)).then_some(index));
            }
        }
        order
    }

    /// `None` for an output of the network.
    pub(super) fn reader_indices(&self, id: TensorId) -> Option<&[usize]> {
        let readers = self.readers.get(id.index()).map_or(&[][..], Vec::as_slice);
        (!readers.contains(&OUTPUT)).then_some(readers)
    }

    /// A layer for each read of a tensor, in the order in which they were added.
    pub fn readers(&self, x: &Value) -> Vec<Layer> {
        let mut readers = self.reads(x).to_vec();
        readers.sort_unstable();
        readers
            .into_iter()
            .filter_map(|index| self.b.network().layers.get(index).cloned())
            .collect()
    }

    fn reads(&self, x: &Value) -> &[usize] {
        self.b.tensor(x).ok().and_then(|id| self.readers.get(id.index())).map_or(&[], Vec::as_slice)
    }

    pub fn is_output(&self, x: &Value) -> bool {
        self.reads(x).contains(&OUTPUT)
    }

    pub fn is_read_once(&self, x: &Value) -> bool {
        self.reads(x).len() == 1 && !self.is_output(x)
    }

    pub fn sole_reader(&self, x: &Value) -> Option<Layer> {
        self.is_read_once(x).then(|| self.readers(x).pop())?
    }

    /// `None` for a constant or an input of the network.
    pub fn producer(&self, x: &Value) -> Option<Layer> {
        Some(self.b.network().layers[self.b.producer_index(x.tensor_id()?)?].clone())
    }

    /// # Panics
    /// If the layer lacks this input.
    pub fn input(&self, layer: &Layer, index: usize) -> Value {
        self.b.value(layer.inputs[index].expect("the layer's rules require this input"))
    }

    pub fn output(&self, layer: &Layer) -> Value {
        self.b.value(layer.outputs[0])
    }

    /// The two operands of a layer as a computed tensor of the result's shape, and a constant.
    pub fn with_constant(&self, layer: &Layer) -> Option<(Value, trtforge_tensor::Tensor)> {
        let &[Some(a), Some(b)] = &layer.inputs[..] else { return None };
        let [a, b] = [a, b].map(|id| self.b.value(id));
        let split = |x: &Value, constant: &Value| Some((x.clone(), constant.constant()?.clone()));
        split(&a, &b)
            .or_else(|| split(&b, &a))
            .filter(|(x, _)| x.shape() == self.output(layer).shape())
    }

    /// Whether a layer that was there before this rule began lies in a loop or conditional.
    pub fn is_in_region(&self, layer: &Layer) -> bool {
        !self
            .nesting
            .get_or_init(|| Nesting::of(&self.b.network()))
            .regions(layer.outputs[0])
            .is_empty()
    }
}
