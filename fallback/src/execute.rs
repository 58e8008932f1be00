//! Runs a model whose `EPContext` nodes are segments.

use std::collections::HashMap;

use trtforge_graph::{DeclaredDim, DeclaredType, Graph, Model, Node, OpKind, ValueId};
use trtforge_runtime::Compiled;
use trtforge_tensor::Tensor;

use crate::onnx_runtime::{Session, Use};
use crate::slice::Wiring;
use crate::{Error, Result, SEGMENT_OPERATOR};

pub(crate) fn is_segment(kind: OpKind) -> bool {
    kind == OpKind::named(SEGMENT_OPERATOR)
}

/// The nodes that stand for segments, in order.
pub fn segment_nodes(model: &Model) -> impl Iterator<Item = &Node> {
    model.graph.nodes.iter().filter(|node| is_segment(node.kind))
}

/// The model whose one segment is this.
pub fn standing_for(compiled: &Compiled) -> Model {
    let mut model = Model::default();
    let [inputs, outputs] = [&compiled.network.inputs, &compiled.network.outputs].map(|ports| {
        ports.iter().map(|port| model.add_value(&port.name, None)).collect::<Vec<_>>()
    });
    let nodes = vec![Node::new("segment_0", SEGMENT_OPERATOR, 1, &inputs, &outputs)];
    Model { graph: Graph { inputs, nodes, outputs, constants: Vec::new() }, ..model }
}

/// The nodes between two segments.
struct Stage {
    session: Session,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
}

type Tensors = HashMap<ValueId, Tensor>;

pub struct Executor<'m> {
    model: &'m Model,
    wiring: Wiring,
    /// By their first node. They are made in the first run, which tells their inputs' types.
    stages: HashMap<usize, Stage>,
}

impl<'m> Executor<'m> {
    pub fn new(model: &'m Model) -> Self {
        Self { model, wiring: Wiring::of(model), stages: HashMap::new() }
    }

    /// `run_segment` gets the number of a segment and its inputs.
    pub fn run<E: From<Error>>(
        &mut self,
        inputs: &[Tensor],
        mut run_segment: impl FnMut(usize, &[Tensor]) -> std::result::Result<Vec<Tensor>, E>,
    ) -> std::result::Result<Vec<Tensor>, E> {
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
                    run_segment(segments, &take(self.model, &known, &self.wiring.reads[run[0]])?)?;
                known.extend(
                    node.outputs
                        .iter()
                        .zip(outputs)
                        .filter_map(|(id, tensor)| Some(((*id)?, tensor))),
                );
                segments += 1;
                continue;
            }
            if !self.stages.contains_key(&run[0]) {
                self.stages.insert(run[0], self.stage(run, &known)?);
            }
            let stage = self.stages.get_mut(&run[0]).expect("it is made above");
            let outputs = stage.session.run(&take(self.model, &known, &stage.inputs)?)?;
            known.extend(
                stage.outputs.iter().zip(outputs).filter_map(|(&id, tensor)| Some((id, tensor?))),
            );
        }
        Ok(take(self.model, &known, &graph.outputs)?)
    }

    /// Only tensors pass between stages. A sequence is made again from the tensors that went into it.
    fn stage(&self, run: &[usize], known: &Tensors) -> Result<Stage> {
        let (model, last) = (self.model, run[run.len() - 1]);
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
        Ok(Stage { session: Session::of(&part, Use::Speed)?, inputs, outputs })
    }
}

fn take(model: &Model, known: &Tensors, ids: &[ValueId]) -> Result<Vec<Tensor>> {
    let missing =
        |id: ValueId| Error::Unfit(format!("`{}` is not a tensor of numbers", model[id].name));
    ids.iter().map(|&id| known.get(&id).cloned().ok_or_else(|| missing(id))).collect()
}
