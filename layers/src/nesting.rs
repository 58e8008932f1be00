//! Which loops and conditionals each tensor lies in. A network has no subgraphs, so that follows from
//! the boundary layers that the tensor depends on.

use crate::{Layer, LayerKind, Network, Region, TensorId};

pub struct Nesting(Vec<Vec<Region>>);

impl Nesting {
    pub fn of(network: &Network) -> Self {
        let (mut nesting, boundaries) =
            (Self(vec![Vec::new(); network.tensors.len()]), network.boundaries());
        // A region's outputs depend on layers that come later, so one pass is not enough.
        let mut has_changed = !boundaries.is_empty();
        while std::mem::take(&mut has_changed) {
            for layer in &network.layers {
                let mut regions = match layer.kind {
                    LayerKind::LoopOutput { region, .. } | LayerKind::ConditionalOutput(region) => {
                        (boundaries[&region].iter())
                            .flat_map(|&index| nesting.of_inputs(&network.layers[index]))
                            .filter(|&other| other != region)
                            .collect()
                    }
                    LayerKind::Recurrence(region) | LayerKind::Iterator { region, .. } => {
                        vec![region]
                    }
                    LayerKind::ConditionalInput(region) => {
                        [nesting.of_inputs(layer), vec![region]].concat()
                    }
                    _ => nesting.of_inputs(layer),
                };
                regions.sort_by_key(|region| region.0);
                regions.dedup();
                for id in &layer.outputs {
                    has_changed |=
                        std::mem::replace(&mut nesting.0[id.index()], regions.clone()) != regions;
                }
            }
        }
        nesting
    }

    fn of_inputs(&self, layer: &Layer) -> Vec<Region> {
        layer.inputs.iter().flatten().flat_map(|&id| self.regions(id)).copied().collect()
    }

    pub fn regions(&self, id: TensorId) -> &[Region] {
        &self.0[id.index()]
    }
}
