//! Widens the most harmful groups until the error is within the budget.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use trtforge_passes::precision::Policy;
use trtforge_passes::quantization::{Candidate, Plan};

use super::deviation::{Deviation, Expected};
use super::measure::Choices;
use super::{Calibrator, Widened};
use crate::error::bad_inputs;
use crate::{Error, Result};

/// For each group, the index of its candidate. One past the last means that it stays in floats.
type Levels = Vec<usize>;

/// With no budget given, layers are widened for an error this small, while those that it takes are
/// no more than this share of the model.
const AIM: f64 = 0.01;
const SHARE_FOR_AIM: f64 = 0.1;

/// Gives a group its next wider candidate.
struct Step {
    group: usize,
    /// The larger of the group's shares of the FLOPs and of the weights.
    share: f64,
}

pub(super) struct Search<'s> {
    pub calibrator: &'s Calibrator<'s>,
    pub choices: &'s [Choices],
    pub policy: &'s Policy,
    /// One for each sample that is set aside.
    pub references: &'s [Vec<Expected>],
}

impl Search<'_> {
    fn plan(&self, levels: &Levels) -> Plan {
        Plan::of(
            self.choices
                .iter()
                .zip(levels)
                .filter_map(|(group, &level)| group.candidates.get(level)),
            true,
        )
    }

    /// The error of the network that would be built, after all its stages.
    fn error(&self, levels: &Levels) -> Result<f64> {
        let Calibrator { conversion, float, samples, .. } = self.calibrator;
        let (partition, _) =
            conversion.finish(float, Some(self.policy), Some(&self.plan(levels)))?;
        let mut deviation = Deviation::default();
        for (sample, expected) in samples.set_aside.iter().zip(self.references) {
            let outputs = self
                .calibrator
                .run(sample, |number, inputs| partition.segments[number].run_on_cpu(inputs))?;
            deviation.add(&outputs, expected);
        }
        let Some(error) = deviation.worst() else {
            bad_inputs!(
                "the model gives no finite value on the samples that are set aside, so its error cannot be measured"
            );
        };
        tracing::debug!(widened = levels.iter().sum::<usize>(), error, "quantization trial");
        Ok(error)
    }

    /// The group to widen at each step: first those that remove the most harm for the FLOPs and the
    /// bytes that get wider.
    fn steps(&self) -> Result<Vec<Step>> {
        let (groups, harms) = (&self.calibrator.groups, self.calibrator.harms(self.choices)?);
        let all_flops = self.choices.iter().map(|group| group.flops).sum::<f64>().max(1.0);
        let all_weights = groups.iter().map(|group| group.size() as f64).sum::<f64>();
        let mut steps = Vec::new();
        for (at, Choices { candidates, flops }) in self.choices.iter().enumerate() {
            let share = (flops / all_flops).max(groups[at].size() as f64 / all_weights);
            let state = |level: usize| match candidates.get(level) {
                Some(Candidate { scheme, noise, .. }) => {
                    (harms[at] * noise / candidates[0].noise, scheme.format.dtype().bits())
                }
                None => (0.0, 16),
            };
            let mut gain = f64::INFINITY;
            for level in 0..candidates.len() {
                let ((harm, bits), (next_harm, next_bits)) = (state(level), state(level + 1));
                let removed = if level == 0 { harms[at] } else { harm } - next_harm;
                gain = gain.min(removed / share / (next_bits - bits) as f64);
                steps.push((gain, Step { group: at, share }));
            }
        }
        steps.sort_by(|a, b| b.0.total_cmp(&a.0));
        Ok(steps.into_iter().map(|(_, step)| step).collect())
    }

    /// The narrowest plan that is found within `allowed`, its error, and what it keeps wider. With
    /// `has_aim`, the few layers that cause much of the error are widened even within the budget.
    pub fn run(&self, allowed: f64, has_aim: bool) -> Result<(Plan, f64, Vec<Widened>)> {
        let (aim, narrowest) = (if has_aim { AIM } else { allowed }, vec![0; self.choices.len()]);
        let first = self.error(&narrowest)?;
        let steps = if first <= aim { Vec::new() } else { self.steps()? };
        let after = |count: usize| {
            let mut levels = narrowest.clone();
            steps[..count].iter().for_each(|step| levels[step.group] += 1);
            levels
        };
        // Beyond the last of these, no matmul or convolution would be left.
        let has_flops = |step: &Step| self.choices[step.group].flops > 0.0;
        let most = steps.iter().rposition(has_flops).unwrap_or(steps.len().saturating_sub(1));
        let shares = steps[..most].iter().scan(0.0, |sum, step| {
            *sum += step.share;
            Some(*sum)
        });
        let cheap = shares.take_while(|&sum| has_aim && sum <= SHARE_FOR_AIM).count();

        let mut phase = self
            .calibrator
            .phase("Widening the most harmful layers", 2 * (most + 1).ilog2() as usize);
        let mut errors = BTreeMap::from([(0, first)]);
        let mut error_after = |count: usize| -> Result<f64> {
            if let Entry::Vacant(entry) = errors.entry(count) {
                entry.insert(self.error(&after(count))?);
                phase.advance()?;
            }
            Ok(errors[&count])
        };
        let count = match error_after(cheap)? {
            error if error <= aim => fewest(0..cheap, |count| Ok(error_after(count)? <= aim))?,
            error if error.min(first) <= allowed => {
                if error < first {
                    cheap
                } else {
                    0
                }
            }
            _ => fewest(cheap + 1..most + 1, |count| Ok(error_after(count)? <= allowed))?,
        };
        if count > most {
            return Err(Error::TooInaccurate {
                least: errors.into_values().fold(first, f64::min),
                allowed,
            });
        }
        Ok((self.plan(&after(count)), errors[&count], self.widened(&after(count))))
    }

    fn widened(&self, levels: &Levels) -> Vec<Widened> {
        let groups = self.calibrator.groups.iter().zip(self.choices).zip(levels);
        let widened =
            groups.filter(|((_, choices), level)| **level > 0 || choices.candidates.is_empty());
        widened
            .map(|((group, choices), &level)| Widened {
                nodes: group.sites.iter().map(|(_, site)| site.node.to_string()).collect(),
                scheme: choices.candidates.get(level).map(|candidate| candidate.scheme),
                is_reached: !choices.candidates.is_empty(),
            })
            .collect()
    }
}

/// The first of `counts` that is enough, or their end. As a rule few are, so it looks there first.
fn fewest(counts: Range<usize>, mut is_enough: impl FnMut(usize) -> Result<bool>) -> Result<usize> {
    let (mut low, mut high) = (counts.start, counts.end);
    while low < high {
        let middle = low.midpoint(high).min(3 * low + 2);
        if is_enough(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok(high)
}
