//! Whether outputs that agree show anything. Two tensors of NaN agree, and so do two that a mask has
//! made zero, whatever was computed before it.

use std::collections::HashSet;

use trtforge_graph::{Model, ValueId};
use trtforge_tensor::Tensor;

use super::{Blank, Comparison, Difference};
use crate::reports::some_of;
use crate::{Compiled, Error, Result};

/// The values that depend on the elements of an input, and not only on its shape.
fn from_data(model: &Model) -> HashSet<ValueId> {
    let mut values: HashSet<_> = model.graph.inputs.iter().copied().collect();
    for node in &model.graph.nodes {
        let reads_shape = matches!(&*node.kind.key(), "Shape" | "Size");
        if !reads_shape && node.reads().any(|id| values.contains(&id)) {
            values.extend(node.writes());
        }
    }
    values
}

/// The user's own inputs may rightly leave some outputs empty, as a decoder's cache does, or zero.
/// `expected` has the outputs' types.
pub(super) fn require(
    compiled: &Compiled,
    comparisons: &[Comparison],
    expected: &[Tensor],
    are_inputs_given: bool,
) -> Result<()> {
    let model = &*compiled.model;
    let (mut outputs, from_data) = (model.graph.outputs.clone(), from_data(model));
    outputs.retain(|&id| !compiled.state().hides(&model[id].name));
    let blanks = |index: usize| {
        let differences = comparisons.iter().filter_map(move |each| each.outputs.get(index));
        differences.map(|(_, difference)| Difference::blank(difference))
    };
    // A class or a flag is often 0, so integers count as masked only if every output is blank.
    let has_values = (0..outputs.len()).any(|index| blanks(index).any(|blank| blank.is_none()));
    let may_be_zero = |index: usize| {
        let is_integer = expected.get(index).is_some_and(|tensor| !tensor.dtype().is_float());
        are_inputs_given || !from_data.contains(&outputs[index]) || (is_integer && has_values)
    };
    let is_shown = |index: usize| {
        blanks(index)
            .any(|blank| blank.is_none() || (blank == Some(Blank::Zeros) && may_be_zero(index)))
    };
    let allows_empty = are_inputs_given && (0..outputs.len()).any(is_shown);
    let is_excused =
        |index: usize| allows_empty && blanks(index).all(|blank| blank == Some(Blank::Empty));
    let lacking: Vec<_> =
        (0..outputs.len()).filter(|&index| !is_shown(index) && !is_excused(index)).collect();
    if lacking.is_empty() {
        return Ok(());
    }
    let has_zeros =
        lacking.iter().any(|&index| blanks(index).any(|blank| blank == Some(Blank::Zeros)));
    let names: Vec<_> = lacking.iter().map(|&index| model[outputs[index]].name.as_str()).collect();
    Err(Error::Unverified(format!(
        "the comparison proved nothing of {}, which had no finite value{} on either side; inputs that produce some are needed",
        some_of(&names),
        if has_zeros { " but 0" } else { "" }
    )))
}
