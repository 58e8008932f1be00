//! Runs a model whose `EPContext` nodes are segments. The other nodes run on ONNX Runtime.

use std::collections::HashMap;
use std::sync::Arc;

use trtforge_graph::{DeclaredDim, DeclaredType, Graph, Model, ValueId};
use trtforge_tensor::Tensor;

use crate::onnx_runtime::{OrtModel, Purpose};
use crate::partition::{Wiring, is_segment};
use crate::{Error, Observer, Result, Stage};

/// The nodes between two segments.
struct Stretch {
    nodes: OrtModel,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
}

type Tensors = HashMap<ValueId, Tensor>;

pub struct Executor {
    model: Arc<Model>,
    wiring: Wiring,
    /// By the index of their first node. Each is loaded in the first run, which shows its inputs' types.
    stretches: HashMap<usize, Stretch>,
}

impl Executor {
    pub fn new(model: Arc<Model>) -> Self {
        Self { wiring: Wiring::of(&model), model, stretches: HashMap::new() }
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// `run_segment` gets the number of a segment and its inputs.
    pub fn run(
        &mut self,
        inputs: &[Tensor],
        observer: &dyn Observer,
        mut run_segment: impl FnMut(usize, &[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let (graph, mut segments) = (&self.model.graph, 0);
        let mut known: Tensors = graph
            .inputs
            .iter()
            .copied()
            .zip(inputs.to_vec())
            .chain(graph.constants.clone())
            .collect();
        let indices: Vec<usize> = (0..graph.nodes.len()).collect();
        for run in indices
            .chunk_by(|&a, &b| !is_segment(graph.nodes[a].kind) && !is_segment(graph.nodes[b].kind))
        {
            let node = &graph.nodes[run[0]];
            if is_segment(node.kind) {
                let outputs =
                    run_segment(segments, &take(&self.model, &known, &self.wiring.reads[run[0]])?)?;
                known.extend(
                    node.outputs
                        .iter()
                        .zip(outputs)
                        .filter_map(|(id, tensor)| Some(((*id)?, tensor))),
                );
                segments += 1;
                continue;
            }
            if !self.stretches.contains_key(&run[0]) {
                self.stretches.insert(run[0], self.stretch(run, &known)?);
            }
            let stretch = self.stretches.get_mut(&run[0]).expect("it is made above");
            let inputs = take(&self.model, &known, &stretch.inputs)?;
            let outputs = observer.measure_host_part(Stage::Run, || stretch.nodes.run(&inputs))?;
            known.extend(
                stretch.outputs.iter().zip(outputs).filter_map(|(&id, tensor)| Some((id, tensor?))),
            );
        }
        take(&self.model, &known, &graph.outputs)
    }

    /// Only tensors pass between stretches. A sequence is made again from the tensors that went into it.
    fn stretch(&self, run: &[usize], known: &Tensors) -> Result<Stretch> {
        let (model, last) = (&*self.model, run[run.len() - 1]);
        let may_be_repeated =
            |node: usize| model.graph.nodes[node].writes().any(|id| model[id].declared.is_none());
        let is_wanted = |id: &ValueId| {
            self.wiring.outputs.contains(id)
                || self.wiring.readers[id.index()]
                    .iter()
                    .any(|&reader| reader > last || may_be_repeated(reader))
        };
        let outputs: Vec<_> = run
            .iter()
            .flat_map(|&node| model.graph.nodes[node].writes())
            .filter(is_wanted)
            .collect();
        let graph = Graph {
            outputs: outputs.clone(),
            ..self.wiring.slice(model, run, |id, _| !known.contains_key(&id))
        };
        let (inputs, mut part) = (graph.inputs.clone(), model.extract(graph));
        for (id, tensor) in part.graph.inputs.clone().into_iter().zip(take(model, known, &inputs)?)
        {
            part[id].declared = Some(DeclaredType {
                dtype: tensor.dtype(),
                shape: Some(vec![DeclaredDim::Unknown; tensor.rank()]),
            });
        }
        Ok(Stretch { nodes: OrtModel::of(&part, Purpose::Speed)?, inputs, outputs })
    }
}

fn take(model: &Model, known: &Tensors, ids: &[ValueId]) -> Result<Vec<Tensor>> {
    let missing =
        |id: ValueId| Error::Partition(format!("`{}` is not a tensor of numbers", model[id].name));
    ids.iter().map(|&id| known.get(&id).cloned().ok_or_else(|| missing(id))).collect()
}
