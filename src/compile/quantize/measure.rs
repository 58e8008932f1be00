//! Runs the float model on the samples, and rounds each group's weights by what that shows.

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use trtforge_layers::TensorId;
use trtforge_passes::precision::Policy;
use trtforge_passes::quantization::{Candidate, Group, Statistics};
use trtforge_tensor::{Tensor, with_threads};

use super::Calibrator;
use super::deviation::Expected;
use crate::Result;
use crate::compile::half::observe;

/// The most memory for Hessians. A model that needs more takes several passes over the samples.
const HESSIAN_BYTES: usize = 512 << 20;

/// What there is to choose from for one group.
pub(super) struct Choices {
    /// From the narrowest.
    pub candidates: Vec<Candidate>,
    /// Of its layers, on all the samples that it was fitted to.
    pub flops: f64,
}

impl Calibrator<'_> {
    /// The float model's outputs on the samples that are set aside. `policy` learns their ranges.
    pub(super) fn references(&self, policy: &mut Policy) -> Result<Vec<Vec<Expected>>> {
        let samples = &self.samples.set_aside;
        let mut phase = self.phase("Running the samples that are set aside", samples.len());
        let reference = |sample| {
            let outputs = self.run(sample, |number, inputs| {
                observe(&self.float.segments[number], inputs, policy, &mut |_, _| {})
            })?;
            phase.advance().map(|()| Expected::all(&outputs))
        };
        samples.iter().map(reference).collect()
    }

    /// One for each group. `policy` learns the samples' ranges.
    pub(super) fn choices(&self, policy: &mut Policy) -> Result<Vec<Choices>> {
        let mut bytes = 0;
        let passes: Vec<_> = (self.groups.chunk_by(|last, next| {
            bytes += last.hessian_bytes();
            let fits = bytes + next.hessian_bytes() <= HESSIAN_BYTES;
            bytes *= usize::from(fits);
            fits
        }))
        .collect();
        let mut phase = self.phase("Calibrating", passes.len() * (self.samples.fitted.len() + 1));
        let mut choices = Vec::new();
        for groups in passes {
            let mut meters = Meters::new(groups);
            for sample in &self.samples.fitted {
                self.run(sample, |number, inputs| {
                    observe(&self.float.segments[number], inputs, policy, &mut |id, tensor| {
                        meters.add(number, id, tensor)
                    })
                })?;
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
                        other == at && group.sites[earlier].1.input == id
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
            match &self.groups[at].sites[place].1 {
                site if site.result == id => self.flops[at] += site.flops(tensor),
                site => self.statistics[at].add(site, tensor),
            }
        }
    }
}
