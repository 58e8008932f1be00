//! Reads a user's samples, and for quantization sets some aside.

use std::path::Path;
use std::sync::Arc;

use trtforge_graph::Model;
use trtforge_tensor::Tensor;

use crate::error::bad_inputs;
use crate::samples::{Sample, SampleFiles};
use crate::shapes::Unbounded;
use crate::{Observer, Profile, Profiles, Result};

/// One sample in this many is set aside to measure the error on, up to `MOST_SET_ASIDE`.
const ONE_IN: usize = 4;
const MOST_SET_ASIDE: usize = 16;
/// A larger batch is run in pieces, so that its activations fit in memory.
const MOST_ROWS: usize = 16;

pub(crate) struct Samples {
    pub all: Vec<Sample>,
    /// The indices of those that decide no weights, and only measure the error. They are in memory, since
    /// each trial runs them, and so does `verify` later.
    pub set_aside: Vec<usize>,
    pub files: Arc<SampleFiles>,
    /// The shapes that they have.
    pub profiles: Profiles,
    /// Whether the engine's own ranges hold them all.
    pub fit_engine: bool,
    /// Of their contents.
    pub hash: blake3::Hash,
}

/// The profile that holds just these tensors. `engine` tells which inputs decide shapes.
fn profile_of(model: &Model, engine: &Profile, inputs: &[Tensor]) -> Result<Profiles> {
    let mut profile = Profiles::resolve(model, &[], Unbounded::From(inputs))?.span;
    for ((input, of_engine), tensor) in profile.inputs.iter_mut().zip(&engine.inputs).zip(inputs) {
        if tensor.dtype().is_float() && tensor.to_f32().iter().any(|value| value.is_nan()) {
            bad_inputs!("input `{}` holds NaN, which has no range to calibrate", input.name);
        }
        if !of_engine.values.is_empty() {
            input.values =
                tensor.to_i64().iter().map(|&value| crate::Range::exactly(value)).collect();
        }
    }
    Ok(profile.into())
}

impl Samples {
    /// `has_batch_axis` is asked about the samples' profile with any smaller first dimension.
    pub fn scan(
        place: &Path,
        (model, engine): (&Model, &Profiles),
        sets_aside: bool,
        observer: &dyn Observer,
        has_batch_axis: impl FnOnce(&Profiles) -> bool,
    ) -> Result<Self> {
        let mut fit_engine = true;
        let (mut span, mut found, mut hasher) =
            (None::<Profile>, Vec::new(), blake3::Hasher::new());
        let files = SampleFiles::scan(place, (model, &engine.span), observer, |sample, inputs| {
            let own = sample.blame(profile_of(model, &engine.span, &inputs))?;
            fit_engine &= engine.fit(&inputs).is_ok();
            for tensor in sample.blame(own.fit(&inputs))? {
                hasher.update(format!("{:?}", tensor.shape()).as_bytes()).update(tensor.bytes());
            }
            let both = span.take().into_iter().chain([own.span]).collect();
            span = Some(sample.blame(Profiles::new(both))?.span);
            let rows = inputs.first().and_then(|input| input.shape().first().copied());
            found.push((sample, rows.unwrap_or(0)));
            Ok(())
        })?;
        let whole = span.expect("a place is at least one sample");
        let mut in_pieces = whole.clone();
        for (input, &id) in in_pieces.inputs.iter_mut().zip(&model.graph.inputs) {
            let declared =
                model[id].declared.as_ref().and_then(|ty| ty.shape.as_ref()?.first()?.fixed());
            if let (Some(first), None) = (input.dims.first_mut(), declared) {
                first.range.min = first.range.min.min(1);
                first.range.opt = first.range.opt.min(MOST_ROWS);
                first.range.max = first.range.max.clamp(2, MOST_ROWS);
            }
        }
        let in_pieces = Profiles::from(in_pieces);
        let is_large = found.iter().any(|(_, rows)| *rows > MOST_ROWS);
        let is_split = (sets_aside || is_large) && has_batch_axis(&in_pieces);
        let fewest_pieces = if sets_aside && found.len() == 1 { ONE_IN } else { 1 };
        let pieces = |(sample, rows): (Sample, usize)| -> Vec<_> {
            if !is_split {
                return vec![sample];
            }
            let count = rows.div_ceil(MOST_ROWS).max(fewest_pieces).min(rows);
            let piece = |at| {
                let mut piece = sample.clone();
                piece.rows = Some(at * rows / count..(at + 1) * rows / count);
                piece
            };
            (0..count).map(piece).collect()
        };
        let mut all: Vec<_> = found.into_iter().flat_map(pieces).collect();
        if all.len() < 2 && sets_aside {
            bad_inputs!(
                "{} is one sample, and quantization needs at least two, since it sets some aside to measure the error",
                place.display()
            );
        }
        // Samples may be sorted by kind, so those set aside are spread evenly.
        let (total, count) = (all.len(), (all.len() / ONE_IN).clamp(1, MOST_SET_ASIDE));
        let is_set_aside = |at: &usize| sets_aside && (at + 1) * count / total > at * count / total;
        let set_aside: Vec<_> = (0..total).filter(is_set_aside).collect();
        for &at in &set_aside {
            all[at] = all[at].in_memory()?;
        }
        if is_split && !sets_aside {
            fit_engine = all
                .iter()
                .all(|piece| piece.read().is_ok_and(|inputs| engine.fit(&inputs).is_ok()));
        }
        let profiles = if is_split { in_pieces } else { whole.into() };
        Ok(Self { all, set_aside, files, profiles, fit_engine, hash: hasher.finalize() })
    }
}
