//! Takes the kernels of a decoder's engine apart into its two steps.

use trtforge_layers::State;
use trtforge_tensorrt::{ListedStep, ListedTensor};

use super::kernels::operations;
use crate::Profiles;

/// A kernel's name may leave out operations beyond this many.
const MOST_NAMED: usize = 25;

/// The number of the fused graph that a kernel belongs to, as in `__myl_Tran_myl3_7`.
fn graph_number(step: &ListedStep) -> Option<u32> {
    step.name.rsplit_once("_myl")?.1.split('_').next()?.parse().ok()
}

/// TensorRT lists the profiles in turn, each with as many fused graphs of its own.
fn first_of_second_profile(steps: &[ListedStep]) -> Option<usize> {
    let mut graphs: Vec<_> = steps.iter().filter_map(graph_number).collect();
    graphs.dedup();
    let second = graphs.get(graphs.len() / 2).filter(|_| graphs.len() > 1);
    steps.iter().position(|step| {
        step.name.ends_with("[profile 1]")
            || second.is_some_and(|&number| graph_number(step) == Some(number))
    })
}

/// An update lists a whole cache among its inputs and its outputs, and writes only so many rows.
fn count_rows_written(step: &mut ListedStep, caches: &[[i64; 2]], rows: i64) {
    let is_cache = |tensor: &ListedTensor| {
        caches.iter().any(|cache| tensor.shape.len() == 4 && tensor.shape.ends_with(cache))
    };
    let operations = operations(&step.name);
    if operations.contains(&"Scat") || operations.len() >= MOST_NAMED {
        for written in step.outputs.iter_mut().filter(|tensor| is_cache(tensor)) {
            if let Some(at) = step.inputs.iter().position(|read| read == written) {
                step.inputs.remove(at);
                written.shape[2] = rows;
            }
        }
    }
}

/// The kernels for one token, and those for a chunk of a prompt. With one profile, they are the same.
pub(super) fn decoder_steps(
    mut steps: Vec<ListedStep>,
    profiles: &Profiles,
    state: &State,
) -> [Vec<ListedStep>; 2] {
    let is_cache =
        |name: &str| state.carried.iter().any(|pair| pair.is_cache && pair.input == name);
    let caches = profiles.span.inputs.iter().filter(|input| is_cache(&input.name));
    let caches: Vec<_> =
        caches.map(|cache| [2, 3].map(|axis| cache.dims[axis].range.max as i64)).collect();
    let second = first_of_second_profile(&steps).filter(|_| profiles.each().len() > 1);
    let prefill = second.map_or(steps.clone(), |at| steps.split_off(at));
    [(steps, 1), (prefill, -1)].map(|(mut steps, rows)| {
        steps.iter_mut().for_each(|step| count_rows_written(step, &caches, rows));
        steps
    })
}
