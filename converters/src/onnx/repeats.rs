//! `torch.repeat_interleave` by a vector, which TorchScript's exporter writes as a loop that appends items of
//! differing lengths to a sequence. TensorRT's loops cannot, so it becomes one Gather.

use trtforge_graph::{Attribute, Graph, Node, ValueId};

use super::rows_read::readers;
use super::sequence::as_stack;
use crate::prelude::*;

fn producer(body: &Graph, id: ValueId) -> Option<&Node> {
    body.nodes.iter().find(|node| node.writes().any(|output| output == id))
}

/// The inputs of the node in `body` that gives `id`, if it is of this kind.
fn inputs_of<const N: usize>(body: &Graph, id: ValueId, kind: &str) -> Option<[ValueId; N]> {
    let node = producer(body, id).filter(|node| *node.kind.key() == *kind)?;
    node.inputs.iter().copied().collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// What the body reads: the two sequences, its condition, -1, the new axis, the dimensions before and after the count, and the
/// item's final shape.
fn operands(body: &Graph) -> Option<[ValueId; 8]> {
    let (&[iteration, _, state], &[continues, next]) = (&body.inputs[..], &body.outputs[..]) else {
        return None;
    };
    let [earlier, item] = inputs_of(body, next, "SequenceInsert")?;
    let [expanded, shape] = inputs_of(body, item, "Reshape")?;
    let [column, sizes] = inputs_of(body, expanded, "Expand")?;
    let [piece, axis] = inputs_of(body, column, "Unsqueeze")?;
    // The exporter turns each -1 of `expand` into 1.
    let [is_kept, ones, sizes] = inputs_of(body, sizes, "Where")?;
    let [compared, kept] = inputs_of(body, is_kept, "Equal")?;
    let [also_ones, minus] = inputs_of(body, kept, "Mul")?;
    let is_one = matches!(producer(body, ones)?.attribute("value"), Some(Attribute::Tensor(one)) if *one.to_f32() == [1.0]);
    inputs_of::<1>(body, ones, "ConstantOfShape")
        .filter(|_| is_one && [compared, also_ones] == [sizes, ones])?;
    let [before, count, after] = inputs_of(body, sizes, "Concat")?;
    let [[pieces, at], [counts, also_at]] =
        [inputs_of(body, piece, "SequenceAt")?, inputs_of(body, count, "SequenceAt")?];
    let [condition] = inputs_of(body, continues, "Cast")?;
    (earlier == state && [at, also_at] == [iteration; 2])
        .then_some([pieces, counts, condition, minus, axis, before, after, shape])
}

/// The loop's sequence with all its items joined, if only a concatenation along that axis reads it.
pub(super) fn interleaved(
    op: &Op,
    b: &Builder,
    body: &Graph,
    trips: &Dim,
) -> Result<Option<Value>> {
    let Some(ids) = operands(body).filter(|_| b.joins_nodes()) else { return Ok(None) };
    let constants = body.nodes.iter().filter(|node| *node.kind.key() == *"Constant");
    let lookup = Graph {
        inputs: Vec::new(),
        constants: body.constants.clone(),
        nodes: constants.cloned().collect(),
        outputs: ids.to_vec(),
    };
    let is_from_body = |id: &ValueId| {
        let writes =
            |graph: &Graph| graph.nodes.iter().flat_map(Node::writes).any(|own| own == *id);
        body.inputs.contains(id) || (writes(body) && !writes(&lookup))
    };
    if ids.iter().any(is_from_body) {
        return Ok(None);
    }
    let values = op.convert_graph(&lookup, &[], &|captured| Ok(captured.clone()))?;
    let lists = values[4..].iter().map(|list| Some(list.constant()?.to_i64().to_vec()));
    let Some([new_axis, before, after, shape]) =
        lists.collect::<Option<Vec<_>>>().and_then(|lists| <[_; 4]>::try_from(lists).ok())
    else {
        return Ok(None);
    };
    let (pieces, counts) = (as_stack(b, &values[0])?, as_stack(b, &values[1])?);
    let (dims, axis) = (&pieces.shape()[1..], before.len().saturating_sub(1));
    let keeps = |sizes: &[i64], placeholder: i64| {
        let is_kept = |(at, (dim, &size)): (usize, (&Dim, &i64))| {
            *dim == size || size == if at == axis { -1 } else { placeholder }
        };
        sizes.len() == dims.len() && dims.iter().zip(sizes).enumerate().all(is_kept)
    };
    let joins = |node: &Node| {
        *node.kind.key() == *"ConcatFromSequence"
            && matches!(node.attribute("axis"), Some(&Attribute::Int(own)) if own == axis as i64)
            && matches!(node.attribute("new_axis"), None | Some(Attribute::Int(0)))
    };
    let is_it = values[2].is_all(1.0)
        && values[3].is_all(-1.0)
        && new_axis == [axis as i64 + 1]
        && keeps(&[before, after].concat(), -1)
        && keeps(&shape, 0)
        && (&dims[axis], shape[axis]) == (&1.into(), -1)
        && [&pieces.shape()[0], &counts.volume()] == [trips; 2]
        && readers(op).is_some_and(|readers| readers.into_iter().all(joins));
    if !is_it {
        return Ok(None);
    }
    let counts = b.flatten(&counts)?;
    let (ends, total) = (b.cumulative_sum(&counts, 0, false, false)?, b.sum(&counts, &[0])?);
    let places = b.iota(b.element(&total)?.max(0), DType::Int64)?;
    let is_past = b.at_most(b.unsqueeze(&ends, &[0])?, b.unsqueeze(&places, &[1])?)?;
    let sources = b.flatten(&b.sum(&b.cast(&is_past, DType::Int64)?, &[1])?)?;
    let x = b.merge_axes(&b.move_axis(&pieces, 0, axis)?, axis..axis + 2)?;
    Ok(Some(Value::sequence(x.dtype(), vec![b.gather(&x, &sources, axis)?])))
}
