//! A conditional as ONNX's If. Regions are flat in a network, and subgraphs in ONNX.

use trtforge_graph::{Attribute, DeclaredType, ValueId};
use trtforge_layers::{Layer, LayerKind, Region, TensorId};

use super::writer::{Scope, Writer, declared, operand};

impl<'w> Writer<'w> {
    pub fn boundary(
        &self,
        region: Region,
        is_wanted: impl Fn(&LayerKind) -> bool,
    ) -> Vec<&'w Layer> {
        self.facts.boundary(region).filter(|layer| is_wanted(&layer.kind)).collect()
    }

    pub fn typed(&mut self, id: TensorId) -> (ValueId, DeclaredType) {
        (self.value(id), declared(&self.network[id]))
    }

    pub fn conditional(&mut self, region: Region) -> Vec<(TensorId, ValueId)> {
        let outputs = self.boundary(region, |kind| matches!(kind, LayerKind::ConditionalOutput(_)));
        let condition =
            self.input(self.boundary(region, |kind| matches!(kind, LayerKind::Condition(_)))[0], 0);
        let branches = [("then_branch", 0), ("else_branch", 1)].map(|(name, side)| {
            self.scopes.push(Scope { region: Some(region), ..Scope::default() });
            let results: Vec<_> =
                outputs.iter().map(|layer| self.typed(operand(layer, side))).collect();
            (name, Attribute::Graph(self.subgraph(Vec::new(), &results)))
        });
        let results =
            self.node_with_outputs("If", &[Some(condition)], branches.into(), outputs.len());
        outputs.iter().map(|layer| layer.outputs[0]).zip(results).collect()
    }
}
