//! The text form of a network, for people and for snapshot tests.

use std::fmt;

use trtforge_tensor::{ShapeText, Tensor};

use crate::{Network, TensorId, TensorType};

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, ShapeText(&self.shape))
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Number the tensors in order of definition, which hides the gaps that dead layers leave.
        let mut numbers = vec![0; self.tensors.len()];
        let computed = self.layers.iter().flat_map(|layer| &layer.outputs);
        for (number, id) in self.inputs.iter().map(|port| &port.tensor).chain(computed).enumerate()
        {
            numbers[id.index()] = number;
        }
        let name = |id: TensorId| format!("%{}", numbers[id.index()]);
        let typed = |id: TensorId| format!("{}: {}", name(id), self[id]).replace('\n', "\\n");

        for port in &self.inputs {
            writeln!(f, "{} = input {:?}", typed(port.tensor), port.name)?;
        }
        for layer in &self.layers {
            let outputs: Vec<_> = layer.outputs.iter().map(|&id| typed(id)).collect();
            let inputs: String =
                layer.inputs.iter().map(|id| format!(" {}", id.map_or("_".into(), name))).collect();
            let equals = if outputs.is_empty() { "" } else { " = " };
            write!(f, "{}{equals}{:?}{inputs}", outputs.join(", "), layer.kind)?;
            if !layer.source.is_empty() {
                write!(f, "  # {:?}", layer.source)?;
                let weights = layer.kind.weights().into_iter().filter(|weights| weights.len() > 1);
                weights
                    .flat_map(Tensor::recipe)
                    .try_for_each(|recipe| write!(f, ", from {recipe}"))?;
            }
            writeln!(f)?;
        }
        self.outputs
            .iter()
            .try_for_each(|port| writeln!(f, "output {:?} = {}", port.name, name(port.tensor)))
    }
}
