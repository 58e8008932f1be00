//! Layers that the builder fails on, each in another form that computes the same.

use trtforge_layers::{ActivationType, Convolution, Layer, LayerKind, Network};
use trtforge_tensor::{DType, Tensor};

use crate::edit::Editor;

/// The builder has no deconvolution in bfloat16 ("Could not infer output types").
pub(crate) fn widen_bfloat16_deconvolutions(network: &mut Network) -> bool {
    let is_deconvolution = |layer: &Layer| matches!(layer.kind, LayerKind::Deconvolution(_));
    Editor::new(network).replace_layers(is_deconvolution, |editor, layer| {
        let (LayerKind::Deconvolution(narrow), mut ty) =
            (&layer.kind, editor.network[layer.outputs[0]].clone())
        else {
            return None;
        };
        (std::mem::replace(&mut ty.dtype, DType::Float32) == DType::BFloat16).then_some(())?;
        let widened = |weights: &Option<Tensor>| Some(weights.as_ref()?.cast(ty.dtype));
        let wide = Convolution {
            kernel: widened(&narrow.kernel),
            bias: widened(&narrow.bias),
            ..narrow.clone()
        };
        let inputs =
            layer.inputs.iter().map(|&id| Some(editor.add(LayerKind::Cast(ty.dtype), &[id?])));
        let inputs = inputs.collect();
        let result = editor.add_typed(LayerKind::Deconvolution(wide), inputs, ty);
        Some(editor.add(LayerKind::Cast(DType::BFloat16), &[result]))
    })
}

/// The builder fails on an Elu between two loops ("shape.cpp"), and not on a Selu whose factor is 1.
pub(crate) fn write_elu_as_selu(network: &mut Network) -> bool {
    let (has_regions, mut has_changed) = (!network.boundaries().is_empty(), false);
    for layer in network.layers.iter_mut().filter(|_| has_regions) {
        if let LayerKind::Activation { function: function @ ActivationType::Elu, beta, .. } =
            &mut layer.kind
        {
            (*function, *beta, has_changed) = (ActivationType::Selu, 1.0.into(), true);
        }
    }
    has_changed
}
