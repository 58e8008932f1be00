//! Widens the most harmful groups until the error is within the budget.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};

use trtforge_passes::precision::TypePlan;
use trtforge_passes::quantization::{Candidate, Form, Plan};

use super::choices::{self, Choices};
use super::{Calibrator, Quantization, Widened};
use crate::compile::measure::harm::fewest;
use crate::compile::measure::trials::Trials;
use crate::compile::measure::widen::Widener;
use crate::compile::refit::build_anew;
use crate::error::bad_inputs;
use crate::{Error, Result};

/// For each group, the index of its candidate. One past the last means that it stays in floats.
type Levels = Vec<usize>;

/// With no budget given, layers are widened for an error this small, while those that it takes are
/// no more than this share of the model.
const AIM: f64 = 0.01;
const SHARE_FOR_AIM: f64 = 0.1;
/// No sample may come closer to the limit of verification, whose reference differs in its last bits.
const OF_LIMIT: f64 = 0.95;

/// Gives a group its next wider candidate.
struct Step {
    group: usize,
    /// The larger of the group's shares of the FLOPs and of the weights.
    share: f64,
}

struct Search<'s> {
    calibrator: &'s Calibrator,
    trials: &'s Trials<'s>,
    types: &'s [TypePlan],
}

/// A plan, its error on the samples that are set aside, and the worst error of any one sample.
type Found = (Levels, f64, f64);

impl Calibrator {
    /// Also gives the nodes that must be in float32, and the worst error of any sample.
    pub fn search(
        mut self,
        trials: &Trials,
        types: &[TypePlan],
    ) -> Result<(Quantization, HashSet<String>, Option<f64>)> {
        let (narrowest, mut widened) = (vec![0; self.choices.len()], HashSet::new());
        if trials.samples.is_empty() {
            return Ok((self.quantization(trials, &narrowest, None), widened, None));
        }
        if !trials.are_generated
            && !self.set_aside.iter().any(|&at| trials.expected(at).shows_anything())
        {
            bad_inputs!(
                "the model gives no finite value on the samples that are set aside, so its error cannot be measured"
            );
        }
        if trials.conversion.kept.is_some() {
            let (levels, error, worst) = Search { calibrator: &self, trials, types }.kept()?;
            let error = (!trials.are_generated).then_some(error);
            return Ok((self.quantization(trials, &levels, error), widened, Some(worst)));
        }
        let mut types = types.to_vec();
        let mut found =
            Search { calibrator: &self, trials, types: &types }.run(trials.are_generated);
        // The fault may lie with the layers in 16 bits, and wider weights are made only when they are needed.
        if let Err(Error::TooInaccurate { allowed, .. }) = found {
            let all: Vec<_> = (0..trials.samples.len()).collect();
            (widened, _) =
                Widener { trials, types: &types, samples: &all, limit: allowed / 2.0 }.run()?;
            for (types, segment) in types.iter_mut().zip(&trials.float.segments) {
                *types = types.widened(&segment.network, &widened);
            }
            if trials.are_generated {
                self.choices = choices::without_samples(trials, &self.groups, usize::MAX);
            }
            if trials.are_generated || !widened.is_empty() {
                found = Search { calibrator: &self, trials, types: &types }.run(false);
            }
        }
        let (levels, error, worst) = found?;
        let error = (!trials.are_generated).then_some(error);
        Ok((self.quantization(trials, &levels, error), widened, Some(worst)))
    }

    fn plan(&self, trials: &Trials, levels: &Levels) -> Plan {
        let chosen = self
            .choices
            .iter()
            .zip(levels)
            .filter_map(|(group, &level)| group.candidates.get(level));
        Plan::of(chosen, !trials.are_generated)
    }

    fn quantization(&self, trials: &Trials, levels: &Levels, error: Option<f64>) -> Quantization {
        let groups = self.groups.iter().zip(&self.choices).zip(levels);
        let widened =
            groups.filter(|((_, choices), level)| **level > 0 || choices.candidates.is_empty());
        let widened = widened.map(|((group, choices), &level)| Widened {
            nodes: group.sites.iter().map(|(_, site)| site.node.to_string()).collect(),
            scheme: choices.candidates.get(level).map(|candidate| candidate.scheme),
            is_reached: !choices.candidates.is_empty(),
        });
        let forms =
            self.choices.iter().zip(levels).map(|(own, &level)| Form::of(&own.candidates, level));
        Quantization {
            plan: self.plan(trials, levels),
            error,
            widened: widened.collect(),
            forms: forms.collect(),
        }
    }
}

impl Search<'_> {
    /// For each of these samples, the error of each output of the network that would be built.
    fn errors(&self, levels: &Levels, samples: &[usize]) -> Result<Vec<Vec<f64>>> {
        let Trials { conversion, float, .. } = self.trials;
        let plan = self.calibrator.plan(self.trials, levels);
        let (partition, _) = conversion.finish(float, self.types, Some(&plan))?;
        samples.iter().map(|&at| self.trials.errors(&partition, at)).collect()
    }

    /// The error of the worst output over the samples that are set aside, and the worst of one of them.
    fn error(&self, levels: &Levels) -> Result<[f64; 2]> {
        let errors = self.errors(levels, &self.calibrator.set_aside)?;
        let of_output = |at: usize| {
            (errors.iter().map(|errors| errors[at].powi(2)).sum::<f64>() / errors.len() as f64)
                .sqrt()
        };
        let error = (0..errors[0].len()).map(of_output).fold(0.0, f64::max);
        tracing::debug!(widened = levels.iter().sum::<usize>(), error, "quantization trial");
        Ok([error, errors.into_iter().flatten().fold(0.0, f64::max)])
    }

    /// The group to widen at each step: first those that remove the most harm for the FLOPs and the
    /// bytes that get wider.
    fn steps(&self) -> Result<Vec<Step>> {
        let (Calibrator { groups, choices, .. }, harms) =
            (self.calibrator, self.calibrator.harms(self.trials)?);
        let all_flops = choices.iter().map(|group| group.flops).sum::<f64>().max(1.0);
        let all_weights = groups.iter().map(|group| group.size() as f64).sum::<f64>();
        let mut steps = Vec::new();
        for (at, Choices { candidates, flops }) in choices.iter().enumerate() {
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

    /// The budget is for real inputs. On generated ones, a model need only pass verification.
    fn allowed(&self) -> f64 {
        match self.trials.are_generated {
            true => self.trials.tolerance.limit * OF_LIMIT,
            false => self.trials.conversion.compiler.settings.max_error(),
        }
    }

    /// The plan of an engine that exists, if the new weights stay within the budget in it.
    fn kept(&self) -> Result<Found> {
        let forms = self.calibrator.groups.iter().map(|group| group.form.unwrap_or_default());
        let levels = forms.map(|form| form.level).collect();
        let [error, worst] = self.error(&levels)?;
        let (worst, allowed) = (self.worst_sample(&levels, worst)?, self.allowed());
        let is_within = error <= allowed && worst <= self.trials.tolerance.limit * OF_LIMIT;
        if !(is_within || self.trials.conversion.kept.is_some_and(|kept| kept.is_checked)) {
            return build_anew(format!(
                "quantized as the engine is, the new weights have an error of {error:.3}, and {worst:.3} on one sample, where {allowed:.3} is allowed"
            ));
        }
        Ok((levels, error, worst))
    }

    /// The narrowest plan that is found within the budget, and at which no sample fails verification. With
    /// no budget given, the few layers that cause much of the error are widened even within it.
    fn run(&self, only_narrowest: bool) -> Result<Found> {
        let Self { calibrator: Calibrator { choices, .. }, trials, .. } = self;
        let (settings, limit) = (&trials.conversion.compiler.settings, trials.tolerance.limit);
        let allowed = self.allowed();
        let has_aim = settings.quantization.max_error.is_none() && !trials.are_generated;
        let (aim, narrowest) = (if has_aim { AIM } else { allowed }, vec![0; choices.len()]);
        let first = self.error(&narrowest)?;
        if first[0] <= aim {
            let worst = self.worst_sample(&narrowest, first[1])?;
            if worst <= limit * OF_LIMIT {
                return Ok((narrowest, first[0], worst));
            }
        }
        let steps = if only_narrowest { Vec::new() } else { self.steps()? };
        let after = |count: usize| {
            let mut levels = narrowest.clone();
            steps[..count].iter().for_each(|step| levels[step.group] += 1);
            levels
        };
        // Beyond the last of these, no matmul or convolution would be left.
        let has_flops = |step: &Step| choices[step.group].flops > 0.0;
        let most = steps.iter().rposition(has_flops).unwrap_or(steps.len().saturating_sub(1));
        let shares = steps[..most].iter().scan(0.0, |sum, step| {
            *sum += step.share;
            Some(*sum)
        });
        let cheap = shares.take_while(|&sum| has_aim && sum <= SHARE_FOR_AIM).count();

        let mut phase =
            trials.phase("Widening the most harmful layers", 2 * (most + 1).ilog2() as usize);
        let mut errors = BTreeMap::from([(0, first)]);
        let mut errors_after = |count: usize| -> Result<[f64; 2]> {
            if let Entry::Vacant(entry) = errors.entry(count) {
                entry.insert(self.error(&after(count))?);
                phase.advance()?;
            }
            Ok(errors[&count])
        };
        let mut count = match errors_after(cheap)?[0] {
            error if error <= aim => fewest(0..cheap, |count| Ok(errors_after(count)?[0] <= aim))?,
            error if error.min(first[0]) <= allowed => usize::from(error < first[0]) * cheap,
            _ => fewest(cheap + 1..most + 1, |count| Ok(errors_after(count)?[0] <= allowed))?,
        };
        let mut least = f64::INFINITY;
        while count <= most {
            let [error, worst] = errors_after(count)?;
            let worst = self.worst_sample(&after(count), worst)?;
            if worst <= limit * OF_LIMIT && error <= allowed {
                return Ok((after(count), error, worst));
            }
            least = least.min(error.max(worst * allowed / limit / OF_LIMIT));
            // Each try runs every sample, so it takes a quarter of the steps that are left.
            count += (most + 1 - count).div_ceil(4);
        }
        let of_trials =
            errors.into_values().map(|[error, _]| error).filter(|&error| error > allowed);
        Err(Error::TooInaccurate { least: of_trials.fold(least, f64::min), allowed })
    }

    /// The worst error of any sample, given that of those which are set aside.
    fn worst_sample(&self, levels: &Levels, of_set_aside: f64) -> Result<f64> {
        let others =
            (0..self.trials.samples.len()).filter(|at| !self.calibrator.set_aside.contains(at));
        let errors = self.errors(levels, &others.collect::<Vec<_>>())?;
        Ok(errors.into_iter().flatten().fold(of_set_aside, f64::max))
    }
}
