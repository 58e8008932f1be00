//! Layers that the builder fails on in some uses. Converters ask first, and otherwise write the
//! operator in simpler layers.

use trtforge_layers::{InterpolationMode, LayerKind, ParserVersion, Release, Window};
use trtforge_tensor::{Atom, DType, Dim};

use crate::{Builder, Value};

/// After a loop or conditional, a dynamic resize builds only if it is nearest or linear and changes
/// only an image's height and width ("insert_point is not in bb").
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
    /// Whether to apply the workarounds that slow the engine down. The faults are TensorRT-RTX's,
    /// so TensorRT 11 gets these workarounds only after its builder has failed.
    fn avoids_rtx_faults(&self) -> bool {
        self.lowering.release != Release::Enterprise11 || self.lowering.is_plain
    }

    /// The ONNX parser that the network is exported for, if any.
    pub fn parser(&self) -> Option<ParserVersion> {
        if let Release::Parser(version) = self.lowering.release { Some(version) } else { None }
    }

    /// Besides the fault after a loop or conditional, the builder treats a resize's output
    /// dimension as negative if it contains a minimum or maximum.
    pub fn builds_resize(&self, interpolation: InterpolationMode, x: &Value, to: &[Dim]) -> bool {
        let fails = to.iter().any(has_minimum_or_maximum)
            || ((self.regions.get() > 0 || self.lowering.is_plain)
                && resize_fails_after_region(interpolation, x.shape(), to));
        // The parser's table lists no cubic mode, and ONNX Runtime interpolates only images and volumes.
        let is_portable = interpolation == InterpolationMode::Nearest
            || (interpolation == InterpolationMode::Linear
                && (4..=5).contains(&to.len())
                && x.shape()[..2] == to[..2]);
        !(fails && self.avoids_rtx_faults()) && (is_portable || self.parser().is_none())
    }

    /// Inside a loop or conditional, a top-k's `k` must be fixed ("shapeInput is not initialized").
    pub(crate) fn builds_top_k(&self, k: &Dim) -> bool {
        !self.is_in_region() || self.capacity(k).fixed().is_some()
    }

    /// A deconvolution cannot be both strided and dilated.
    pub fn builds_deconvolution(&self, window: &Window) -> bool {
        let is_unit = |steps: &[usize]| steps.iter().all(|&step| step <= 1);
        is_unit(&window.stride) || is_unit(&window.dilation) || !self.avoids_rtx_faults()
    }

    /// Some iterators over a cast tensor fail. Returns the tensor before the cast, whose slices can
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
