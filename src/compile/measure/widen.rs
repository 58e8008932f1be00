//! Checks a model's 16-bit form against its float32 one, and widens the nodes at fault.

use std::collections::HashSet;

use trtforge_passes::precision::TypePlan;

use super::harm::{fewest, harms};
use super::trials::Trials;
use crate::partition::Partition;
use crate::{Error, Result};

/// The shares of the tolerance that an error may reach. Other inputs differ more from generated ones than from
/// samples, and most in a small model, whose errors average out less. Only such a one gets several sets.
const OF_SAMPLES: f64 = 0.8;
const OF_ONE_SET: f64 = 0.6;
const OF_SEVERAL_SETS: f64 = 0.4;
/// After an error beyond the limit on generated inputs, up to this cost is spent to bring the error down to this share.
/// What is left then is spread over all layers, so a large model need only come within `OF_SAMPLES`.
const COST_FOR_AIM: f64 = 0.08;
const AIM: f64 = 0.1;
/// The work to spend on one search for the nodes at fault, and the trials that it then takes.
const SEARCH_WORK: usize = 1 << 33;
const TRIALS: [usize; 2] = [32, 256];
const FIRST_RUNS: usize = 8;
/// A node of another type may take a kernel of its own. That for all nodes counts as this share of the work.
const COST_OF_KERNELS: f64 = 0.25;

pub(crate) struct Widener<'w> {
    pub trials: &'w Trials<'w>,
    /// One for each segment.
    pub types: &'w [TypePlan],
    /// The samples that must pass.
    pub samples: &'w [usize],
    pub limit: f64,
}

fn worst(errors: impl IntoIterator<Item = f64>) -> f64 {
    errors.into_iter().fold(0.0, f64::max)
}

/// A node that is in 16 bits.
struct Suspect {
    node: String,
    /// The squared error that it causes.
    harm: f64,
    /// Of widening it, as a share of the work.
    cost: f64,
}

/// How many of the first suspects to widen for an error of `aim`. It goes by their harms, since one measured
/// error can be low by chance.
fn cheap(suspects: &[Suspect], aim: f64, budget: f64) -> usize {
    let (mut harm, mut cost) = (suspects.iter().map(|suspect| suspect.harm).sum::<f64>(), 0.0);
    let is_worthwhile = |suspect: &&Suspect| {
        let is_needed = harm > aim * aim;
        (harm, cost) = (harm - suspect.harm, cost + suspect.cost);
        is_needed && cost <= budget
    };
    suspects.iter().take_while(is_worthwhile).count().max(1)
}

impl Widener<'_> {
    fn varied(
        &self,
        vary: impl Fn(&TypePlan, &trtforge_layers::Network) -> TypePlan,
    ) -> Vec<TypePlan> {
        let pairs = self.types.iter().zip(&self.trials.float.segments);
        pairs.map(|(types, segment)| vary(types, &segment.network)).collect()
    }

    /// The networks that would be built, after all their stages.
    fn finished(&self, types: &[TypePlan]) -> Result<Partition> {
        Ok(self.trials.conversion.finish(self.trials.float, types, None)?.0)
    }

    fn errors(&self, widened: &HashSet<String>, samples: &[usize]) -> Result<Vec<f64>> {
        let reduced =
            self.finished(&self.varied(|types, network| types.widened(network, widened)))?;
        let errors = samples.iter().map(|&at| self.trials.errors(&reduced, at).map(worst));
        let errors: Vec<_> = errors.collect::<Result<_>>()?;
        tracing::debug!(widened = widened.len(), error = worst(errors.clone()), "check of 16 bits");
        Ok(errors)
    }

    /// The nodes to keep in float32, and the worst error of a sample that is then left.
    pub fn run(&self) -> Result<(HashSet<String>, f64)> {
        let (mut share, budget) = match self.samples.len() {
            _ if !self.trials.are_generated => (OF_SAMPLES, 0.0),
            1 => (OF_ONE_SET, COST_FOR_AIM),
            _ => (OF_SEVERAL_SETS, COST_FOR_AIM),
        };
        let (limit, mut widened, mut failed) = (self.limit, HashSet::new(), Vec::new());
        loop {
            let errors = self.errors(&widened, self.samples)?;
            let pairs = self.samples.iter().copied().zip(errors);
            let (sample, error) =
                pairs.max_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a sample");
            if error <= limit * share {
                return Ok((widened, error));
            }
            let all: HashSet<_> =
                self.narrow_nodes(self.types).into_iter().map(String::from).collect();
            let least = worst(self.errors(&all, &[sample])?);
            if least > limit * share {
                // What is left with every layer in float32 comes from the inputs' and outputs' types, or
                // else is as far as two float32 results lie apart.
                let settings = &self.trials.conversion.compiler.settings;
                let error = worst(self.errors(&all, self.samples)?);
                return match error > limit
                    && (settings.half.inputs_and_outputs || !settings.port_types.is_empty())
                {
                    true => Err(Error::PortsTooNarrow { error, limit }),
                    false => Ok((all, error)),
                };
            }
            let suspects = self.suspects(&widened, sample)?;
            if suspects.is_empty() {
                return Ok((widened, error));
            }
            failed.push(sample);
            let with = |count: usize| {
                widened
                    .iter()
                    .chain(suspects[..count].iter().map(|suspect| &suspect.node))
                    .cloned()
                    .collect::<HashSet<_>>()
            };
            // A model that has proved sensitive may be more so on real inputs, so what is cheap is widened too.
            let least = if error > limit { cheap(&suspects, limit * AIM, budget) } else { 1 };
            if error > limit && self.samples.len() == 1 {
                share = OF_SAMPLES;
            }
            let mut is_enough =
                |count| Ok(worst(self.errors(&with(count), &failed)?) <= limit * share);
            let count = match is_enough(least)? {
                true => least,
                false => fewest(suspects.len().min(least + 1)..suspects.len(), &mut is_enough)?,
            };
            widened = with(count);
        }
    }

    /// Each once, in order.
    fn narrow_nodes(&self, types: &[TypePlan]) -> Vec<&str> {
        let (pairs, mut seen) = (types.iter().zip(&self.trials.float.segments), HashSet::new());
        let nodes = pairs.flat_map(|(types, segment)| types.narrow_nodes(&segment.network));
        nodes.filter(|node| seen.insert(*node)).collect()
    }

    /// The nodes that are still in 16 bits. Those that do the most harm for their cost come first.
    fn suspects(&self, widened: &HashSet<String>, sample: usize) -> Result<Vec<Suspect>> {
        let nodes =
            self.narrow_nodes(&self.varied(|types, network| types.widened(network, widened)));
        let most_trials = (SEARCH_WORK / self.trials.work()).clamp(TRIALS[0], TRIALS[1]);
        let mut phase = self.trials.phase("Finding the layers that need float32", most_trials);
        // A product rounds the most, and widening it widens the layers that follow it.
        let layers = self.trials.float.segments.iter().flat_map(|segment| &segment.network.layers);
        let products: HashSet<_> =
            layers.filter(|layer| layer.kind.is_product()).map(|layer| &*layer.source).collect();
        let is_product = |at: usize| products.contains(nodes[at]);
        let harms = harms(nodes.len(), [FIRST_RUNS, most_trials], is_product, |runs| {
            let harm = |run: &std::ops::Range<usize>| {
                let narrow = nodes[run.clone()].iter().copied().collect();
                let reduced =
                    self.finished(&self.varied(|types, network| types.only(network, &narrow)))?;
                let error = worst(self.trials.errors(&reduced, sample)?);
                tracing::debug!(
                    first = nodes[run.start],
                    count = run.len(),
                    error,
                    "harm of 16 bits"
                );
                phase.advance().map(|()| error.min(1e3).powi(2))
            };
            runs.iter().map(harm).collect()
        })?;
        let costs = self.trials.costs.borrow();
        let of_all = costs.values().sum::<f64>().max(1.0);
        let cost = |node: &str| {
            costs.get(node).map_or(1.0, |cost| cost.max(1.0)) / of_all
                + COST_OF_KERNELS / nodes.len() as f64
        };
        let suspect =
            |(&node, harm): (&&str, f64)| Suspect { node: node.into(), harm, cost: cost(node) };
        let mut suspects: Vec<_> = nodes.iter().zip(harms).map(suspect).collect();
        suspects.sort_by(|a, b| (b.harm / b.cost).total_cmp(&(a.harm / a.cost)));
        Ok(suspects)
    }
}
