//! Layers that the builder fails on in some uses. Converters ask first, and otherwise write the
//! operator in simpler layers.

use trtforge_layers::{InterpolationMode, LayerKind, Network, Window};
use trtforge_tensor::{Atom, DType, Dim};

use crate::{Builder, Value};

/// Whether the network has a loop or conditional, and a layer that fails in such a network. It must
/// then be converted again with [`Builder::beside_regions`].
pub fn fails_beside_regions(network: &Network) -> bool {
    network.layers.iter().any(|layer| layer.kind.region().is_some())
        && network.layers.iter().any(|layer| match &layer.kind {
            LayerKind::Attention(_) => true,
            LayerKind::Resize(resize) => {
                let [from, to] = [layer.inputs[0], Some(layer.outputs[0])]
                    .map(|id| id.map_or(&[][..], |id| &network[id].shape));
                resize_fails_after_region(resize.interpolation, from, to)
            }
            _ => false,
        })
}

/// After a loop or conditional, a dynamic resize builds only if it is a nearest or linear one of an
/// image's height and width ("insert_point is not in bb").
fn resize_fails_after_region(interpolation: InterpolationMode, from: &[Dim], to: &[Dim]) -> bool {
    let is_dynamic = Dim::all_fixed(from).and(Dim::all_fixed(to)).is_none();
    let is_of_image = from.len() == 4 && from[..2] == to[..2];
    is_dynamic && !(is_of_image && interpolation != InterpolationMode::Cubic)
}

fn has_minimum_or_maximum(dim: &Dim) -> bool {
    dim.terms().iter().flat_map(|term| &term.factors).any(|atom| match atom {
        Atom::Symbol(_) => false,
        Atom::FloorDiv(a, b) => has_minimum_or_maximum(a) || has_minimum_or_maximum(b),
        Atom::Min(..) | Atom::Max(..) => true,
    })
}

impl Builder {
    /// An attention layer fails inside a loop or conditional, and can crash the builder beside one.
    pub fn builds_attention(&self) -> bool {
        !self.is_beside_regions
    }

    /// The builder also takes an output dimension with a minimum or maximum in it to be negative.
    pub fn builds_resize(&self, interpolation: InterpolationMode, x: &Value, to: &[Dim]) -> bool {
        !(to.iter().any(has_minimum_or_maximum)
            || (self.is_beside_regions && resize_fails_after_region(interpolation, x.shape(), to)))
    }

    /// Inside a loop or conditional, a top-k's `k` must be fixed ("shapeInput is not initialized").
    pub(crate) fn builds_top_k(&self, k: &Dim) -> bool {
        k.fixed().is_some() || self.open_regions.get() == 0
    }

    /// A deconvolution cannot be both strided and dilated.
    pub fn builds_deconvolution(&self, window: &Window) -> bool {
        [&window.stride, &window.dilation].iter().any(|steps| steps.iter().all(|&step| step <= 1))
    }

    /// Some iterators over a cast tensor fail. Gives the tensor before the cast, whose slices can
    /// be cast one by one.
    pub(crate) fn before_cast(&self, x: &Value) -> Option<Value> {
        let (LayerKind::Cast(to), mut inputs) = self.producer(x)? else { return None };
        let is_plain_float =
            |dtype| matches!(dtype, DType::Float16 | DType::BFloat16 | DType::Float32);
        inputs.pop().filter(|source| {
            to == x.dtype()
                && is_plain_float(to)
                && is_plain_float(source.dtype())
                && source.shape() == x.shape()
        })
    }
}
