//! The indices that a run refuses, although the kernels would give a result for them.
//!
//! TensorRT leaves some undefined, so no converter may rely on them. For a lookup out of range it reads
//! zeros, which would hide a wrong token id, and which an exported model's runtime refuses.

use trtforge_layers::{GatherMode, LayerKind, ScatterMode};
use trtforge_tensor::{Dim, Tensor};

use crate::kernels::indexing::scatter_targets;
use crate::{EvalError, Result};

/// `declared` is the shape that the network gives the first input. `outputs` came from `inputs`.
pub(crate) fn check(
    kind: &LayerKind,
    inputs: &[Option<&Tensor>],
    outputs: &[Tensor],
    declared: &[Dim],
) -> Result<()> {
    let problem = match (kind, inputs) {
        (&LayerKind::Gather { mode, axis, batch_dims }, [Some(data), Some(indices)]) => {
            let axes = match mode {
                GatherMode::Nd => batch_dims..batch_dims + indices.shape()[indices.rank() - 1],
                _ => axis..axis + 1,
            };
            let problem = |(&index, axis): (&i64, usize)| {
                in_lookup(index, data.shape()[axis] as i64, &declared[axis])
            };
            indices.to_i64().iter().zip(axes.cycle()).find_map(problem)
        }
        (&LayerKind::Scatter { mode, axis }, [_, Some(indices), Some(updates)]) => {
            in_scatter([&outputs[0], indices, updates], mode, axis)
        }
        _ => None,
    };
    problem.map_or(Ok(()), |problem| Err(EvalError::Undefined(problem)))
}

fn in_lookup(index: i64, length: i64, declared: &Dim) -> Option<String> {
    // An empty buffer has no position that the indices of padding could name.
    if length == 0 {
        return None;
    }
    if !(-length..length).contains(&index) {
        return Some(format!("the index {index} is out of range for a dimension of {length}"));
    }
    (index < 0 && declared.fixed().is_none())
        .then(|| "TensorRT does not define a negative index into a dynamic axis".into())
}

/// The order of the writes does not matter if the result holds every update.
fn in_scatter(
    [result, indices, updates]: [&Tensor; 3],
    mode: ScatterMode,
    axis: usize,
) -> Option<String> {
    let (_, targets) = scatter_targets(result, indices, mode, axis);
    let size = updates.bytes().len().checked_div(targets.len()).filter(|&size| size > 0)?;
    let conflicts = |(target, update): (Option<usize>, &[u8])| {
        target.is_some_and(|row| result.bytes()[row * size..][..size] != *update)
    };
    targets.into_iter().zip(updates.bytes().chunks(size)).any(conflicts).then(|| {
        "an index is repeated with different updates, and TensorRT does not define which is written"
            .into()
    })
}
