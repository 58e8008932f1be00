//! Identity layers around the outputs of loops and conditionals. TensorRT removes them again.

use rustc_hash::FxHashSet;

use crate::rewrite::prelude::*;

/// The builder loses a tensor's type ("myelinTypeNone") if a branch outputs the tensor several times.
pub(super) fn copy_repeated_results() -> Rule<'static> {
    let mut taken = FxHashSet::default();
    rule("copy a result that branches repeat", layer!(ConditionalOutput(_)), move |m, b| {
        let mut layer = m.layer.clone();
        for input in layer.inputs.iter_mut().flatten().filter(|id| !taken.insert(**id)) {
            *input = b.unshared(LayerKind::Identity, vec![Some(*input)], *input);
        }
        if layer == m.layer { Ok(m.result.clone()) } else { b.like(&layer, &[]) }
    })
}

/// The builder fails ("No nesting relationship") if a loop's body directly reads the output of an
/// earlier loop or conditional.
pub(super) fn separate() -> Rule<'static> {
    rule(
        "separate a region's output from its readers",
        layer!(LoopOutput { .. } | ConditionalOutput(_)),
        |m, b| {
            let (output, is_read) = (m.layer.outputs[0], !m.graph.readers(&m.result).is_empty());
            Ok(b.value(if is_read {
                b.unshared(LayerKind::Identity, vec![Some(output)], output)
            } else {
                output
            }))
        },
    )
}
