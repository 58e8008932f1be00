//! Runs the float model on the samples, and rounds each group's weights by what that shows.

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use trtforge_layers::TensorId;
use trtforge_passes::precision::Samples;
use trtforge_passes::quantization::{Candidate, Group, Statistics};
use trtforge_tensor::{Tensor, with_threads};

use crate::Result;
use crate::compile::measure::trials::Trials;

/// The most memory for Hessians. A model that needs more takes several passes over the samples.
const HESSIAN_BYTES: usize = 512 << 20;

/// What there is to choose from for one group.
pub(super) struct Choices {
    /// From the narrowest.
    pub candidates: Vec<Candidate>,
    /// Of its layers, on all the samples that it was fitted to, or else at the OPT shapes.
    pub flops: f64,
}

/// For each group, its first `most` candidates, in which each weight is rounded to the nearest number.
pub(super) fn without_samples(trials: &Trials, groups: &[Group], most: usize) -> Vec<Choices> {
    let segments = trials.float.segments.iter().enumerate();
    let flops: FxHashMap<_, _> = segments
        .flat_map(|(number, segment)| {
            segment.product_flops().map(move |(layer, flops)| ((number, layer.outputs[0]), flops))
        })
        .collect();
    let choices = |group: &Group| {
        let of_sites =
            group.sites.iter().filter_map(|(number, site)| flops.get(&(*number, site.result)));
        Choices {
            candidates: group.narrowest(most),
            flops: of_sites.map(|&flops| flops as f64).sum(),
        }
    };
    with_threads(|| groups.par_iter().map(choices).collect())
}

/// One for each group, fitted to the samples that are not set aside. `ranges` learns those of all samples.
pub(super) fn on_samples(
    trials: &mut Trials,
    groups: &[Group],
    set_aside: &[usize],
    ranges: &mut Samples,
) -> Result<Vec<Choices>> {
    let mut bytes = 0;
    let passes: Vec<_> = (groups.chunk_by(|last, next| {
        bytes += last.hessian_bytes();
        let fits = bytes + next.hessian_bytes() <= HESSIAN_BYTES;
        bytes *= usize::from(fits);
        fits
    }))
    .collect();
    let fitted: Vec<_> = (0..trials.samples.len()).filter(|at| !set_aside.contains(at)).collect();
    let mut phase =
        trials.phase("Calibrating", set_aside.len() + passes.len() * (fitted.len() + 1));
    for &at in set_aside {
        trials.measure(at, ranges, &mut |_, _, _| {})?;
        phase.advance()?;
    }
    let mut choices = Vec::new();
    for groups in passes {
        let mut meters = Meters::new(groups);
        for &at in &fitted {
            trials.measure(at, ranges, &mut |number, id, tensor| meters.add(number, id, tensor))?;
            phase.advance()?;
        }
        let measured = groups.par_iter().zip(meters.statistics).zip(meters.flops);
        let measured = measured.map(|((group, statistics), flops)| Choices {
            candidates: group.candidates(Some(&statistics)),
            flops,
        });
        with_threads(|| choices.par_extend(measured));
        phase.advance()?;
    }
    Ok(choices)
}

struct Meters<'g> {
    groups: &'g [Group],
    /// By a segment's number and a tensor in it: each group, and its site, that reads or writes it.
    watched: FxHashMap<(usize, TensorId), Vec<[usize; 2]>>,
    statistics: Vec<Statistics>,
    flops: Vec<f64>,
}

impl<'g> Meters<'g> {
    fn new(groups: &'g [Group]) -> Self {
        let mut watched = FxHashMap::<_, Vec<[usize; 2]>>::default();
        for (at, group) in groups.iter().enumerate() {
            for (place, (segment, site)) in group.sites.iter().enumerate() {
                for id in
                    [site.result].into_iter().chain(group.uses_statistics().then_some(site.input))
                {
                    let watchers = watched.entry((*segment, id)).or_default();
                    let is_repeat = |&[other, earlier]: &[usize; 2]| {
                        other == at && group.sites[earlier].1.input == id && site.input == id
                    };
                    if !watchers.iter().any(is_repeat) {
                        watchers.push([at, place]);
                    }
                }
            }
        }
        Self {
            groups,
            watched,
            statistics: groups.iter().map(Group::statistics).collect(),
            flops: vec![0.0; groups.len()],
        }
    }

    fn add(&mut self, segment: usize, id: TensorId, tensor: &Tensor) {
        for &[at, place] in self.watched.get(&(segment, id)).into_iter().flatten() {
            match &self.groups[at].sites[place] {
                (_, site) if site.result == id => self.flops[at] += site.flops(tensor),
                site => self.statistics[at].add(site, tensor),
            }
        }
    }
}
