//! Gives each matmul of quantized weights in a loop or conditional an input of its own.
//!
//! The builder merges such matmuls if they read one tensor, as those of a gated layer do, and inside a
//! region it then fails ("op->parent()", "_M_range_check").

use rustc_hash::FxHashMap;
use trtforge_layers::{Layer, LayerKind, Nesting, Network, TensorId};

use crate::edit::Editor;

pub(crate) fn separate_shared_inputs(network: &mut Network) -> bool {
    let nesting = Nesting::of(network);
    let is_candidate = |layer: &Layer| {
        matches!(layer.kind, LayerKind::MatrixMultiply(..))
            && !nesting.regions(layer.outputs[0]).is_empty()
    };
    let (mut readers, mut copies) =
        (FxHashMap::<_, usize>::default(), FxHashMap::<_, Vec<_>>::default());
    Editor::new(network).replace_layers(is_candidate, |editor, layer| {
        let (x, weights) = (layer.inputs[0]?, layer.inputs[1]?);
        (editor.is_dequantized(weights) && !editor.is_dequantized(x)).then_some(())?;
        let count = readers.entry(editor.before_views(x)).or_default();
        let earlier = Some(std::mem::replace(count, *count + 1)).filter(|&earlier| earlier > 0)?;
        let copies = copies.entry(x).or_insert_with(|| vec![x]);
        while copies.len() <= earlier {
            copies.push(editor.opaque_copy(copies[copies.len() - 1]));
        }
        Some(editor.repeat(layer, 0, copies[earlier]))
    })
}

impl Editor<'_> {
    /// The builder sees through these layers.
    fn before_views(&self, id: TensorId) -> TensorId {
        let before = |&id: &TensorId| {
            let layer = self.producer(id)?;
            layer.inputs.first().copied()?.filter(|_| {
                use LayerKind::*;
                matches!(layer.kind, Cast(_) | ConditionalInput(_) | Identity | Shuffle(_))
            })
        };
        std::iter::successors(Some(id), before).last().unwrap_or(id)
    }

    fn is_dequantized(&self, id: TensorId) -> bool {
        let layer = self.producer(self.before_views(id));
        layer.is_some_and(|layer| matches!(layer.kind, LayerKind::Dequantize { .. }))
    }
}
