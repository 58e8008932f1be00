//! The calibration samples. Only one is in memory at a time, so each pass over them reads them again.

use std::ops::Range;
use std::path::{Path, PathBuf};

use trtforge_formats::sample_places;
use trtforge_graph::Model;
use trtforge_tensor::Tensor;

use crate::compile::half::{in_sample, read_sample};
use crate::error::bad_inputs;
use crate::shapes::Unbounded;
use crate::{Profile, Profiles, Result};

/// One sample in this many is set aside to measure the error on, up to `MOST_SET_ASIDE`.
const ONE_IN: usize = 4;
const MOST_SET_ASIDE: usize = 16;
/// A larger batch is run in pieces, so that its activations fit in memory.
const MOST_ROWS: usize = 16;

#[derive(Clone)]
pub(crate) struct Sample {
    pub place: PathBuf,
    /// `None` unless the model has a batch axis.
    pub rows: Option<Range<usize>>,
}

pub(crate) struct Samples {
    /// Those that decide ranges and weights.
    pub fitted: Vec<Sample>,
    pub set_aside: Vec<Sample>,
    /// The shapes that they have. So calibration does not depend on the engine's own ranges.
    pub profiles: Profiles,
    /// Of their contents.
    pub hash: blake3::Hash,
}

fn rows_of(tensor: &Tensor, rows: &Range<usize>) -> Tensor {
    let (size, mut shape) = (tensor.bytes().len() / tensor.shape()[0], tensor.shape().to_vec());
    shape[0] = rows.len();
    Tensor::from_bytes(
        tensor.dtype(),
        shape,
        tensor.bytes().slice(rows.start * size..rows.end * size),
    )
    .expect("an input's elements are whole bytes")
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
        model: &Model,
        engine: &Profile,
        has_batch_axis: impl Fn(&Profiles) -> bool,
    ) -> Result<Self> {
        let (names, mut hasher) = (engine.names(), blake3::Hasher::new());
        let (mut span, mut found) = (None::<Profile>, Vec::new());
        for place in sample_places(place, &names)? {
            let inputs = read_sample(&place, &names)?;
            let own = in_sample(&place, profile_of(model, engine, &inputs))?;
            for tensor in own.fit(&inputs)? {
                hasher.update(format!("{:?}", tensor.shape()).as_bytes()).update(tensor.bytes());
            }
            span = Some(
                in_sample(&place, Profiles::new(span.into_iter().chain([own.span]).collect()))?
                    .span,
            );
            found.push((
                place,
                inputs.first().and_then(|input| input.shape().first().copied()).unwrap_or(0),
            ));
        }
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
        let (is_split, fewest_pieces) =
            (has_batch_axis(&in_pieces), if found.len() == 1 { ONE_IN } else { 1 });
        let pieces = |(place, rows): (PathBuf, usize)| -> Vec<_> {
            if !is_split {
                return vec![Sample { place, rows: None }];
            }
            let count = rows.div_ceil(MOST_ROWS).max(fewest_pieces).min(rows);
            let piece = |at| Sample {
                place: place.clone(),
                rows: Some(at * rows / count..(at + 1) * rows / count),
            };
            (0..count).map(piece).collect()
        };
        let all: Vec<_> = found.into_iter().flat_map(pieces).collect();
        if all.len() < 2 {
            bad_inputs!(
                "{} is one sample, and quantization needs at least two, since it sets some aside to measure the error",
                place.display()
            );
        }
        // Samples may be sorted by kind, so those set aside are spread evenly.
        let (total, count) = (all.len(), (all.len() / ONE_IN).clamp(1, MOST_SET_ASIDE));
        let (mut fitted, mut set_aside) = (Vec::new(), Vec::new());
        for (at, sample) in all.into_iter().enumerate() {
            let is_aside = (at + 1) * count / total > at * count / total;
            if is_aside { &mut set_aside } else { &mut fitted }.push(sample);
        }
        let profiles = if is_split { in_pieces } else { whole.into() };
        Ok(Self { fitted, set_aside, profiles, hash: hasher.finalize() })
    }
}

impl Sample {
    /// With the types of the model's inputs, or an error if it does not lie in `profiles`.
    pub fn read(&self, profiles: &Profiles) -> Result<Vec<Tensor>> {
        let mut inputs = read_sample(&self.place, &profiles.span.names())?;
        if let Some(rows) = &self.rows {
            if inputs.iter().any(|input| input.shape().first() < Some(&rows.end)) {
                bad_inputs!("{} has changed while it was in use", self.place.display());
            }
            inputs.iter_mut().for_each(|input| *input = rows_of(input, rows));
        }
        in_sample(&self.place, profiles.fit(&inputs))
    }

    /// At most this many of its rows, if it has rows.
    pub fn first_rows(&self, count: usize) -> Self {
        let rows =
            self.rows.as_ref().map(|rows| rows.start..rows.end.min(rows.start + count.max(1)));
        Self { rows, ..self.clone() }
    }
}
