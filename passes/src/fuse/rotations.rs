//! Gives a decoder's queries and keys one rotary embedding. One kernel then turns both and updates the caches.

use trtforge_layers::SampleMode;

use crate::rewrite::Graph;
use crate::rewrite::prelude::*;

/// The rotary embedding that alone reads a tensor.
pub(super) fn rotation_of(graph: &Graph, x: &Value) -> Option<Layer> {
    graph.sole_reader(x).filter(|layer| matches!(layer.kind, LayerKind::RotaryEmbedding { .. }))
}

/// The heads that a layer takes, if it is a slice that takes nothing else.
fn heads_taken(graph: &Graph, layer: &Layer) -> Option<std::ops::Range<i64>> {
    let LayerKind::Slice(slice) = &layer.kind else { return None };
    let (&[0, first, 0, 0], part, all) =
        (slice.start.as_deref()?, graph.output(layer), graph.input(layer, 0))
    else {
        return None;
    };
    let is_dense = slice.outside == SampleMode::StrictBounds
        && slice.stride == Some(vec![1; 4])
        && [0, 2, 3].iter().all(|&axis| part.shape()[axis] == all.shape()[axis]);
    Some(first..first + part.shape()[1].fixed()?).filter(|_| is_dense)
}

pub(super) fn join() -> Rule<'static> {
    vars!(all, part);
    let pattern = layer!(RotaryEmbedding { .. }, part.is(layer!(Slice(_), all)));
    rule("rotate queries and keys together", pattern, move |m, b| {
        let Some(own) = heads_taken(m.graph, &m.layer_of(part)) else {
            return Ok(m.result.clone());
        };
        let next = m.graph.readers(&m[all]).into_iter().find_map(|slice| {
            let heads = heads_taken(m.graph, &slice).filter(|heads| heads.start == own.end)?;
            let other = rotation_of(m.graph, &m.graph.output(&slice))?;
            (other.kind == m.layer.kind && other.inputs[1..] == m.layer.inputs[1..])
                .then_some((heads, other))
        });
        let Some((heads, other)) = next else { return Ok(m.result.clone()) };
        let mut operands: Vec<_> = m.layer.operands().map(|id| b.value(id)).collect();
        operands[0] = b.slice(&m[all], 1, Span::new(own.start, heads.end - own.start))?;
        let both = b.emit(m.layer.kind.clone(), &operands.iter().collect::<Vec<_>>())?;
        let taken = |heads: std::ops::Range<i64>| {
            b.slice(&both, 1, Span::new(heads.start - own.start, heads.end - heads.start))
        };
        m.also_replace(&m.graph.output(&other), taken(heads)?);
        taken(own.clone())
    })
}
