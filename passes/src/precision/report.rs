//! What stayed in float32, and what the 16-bit layers rest on.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use trtforge_layers::{Assumptions, Network, ValueRange};

use crate::precision::choose::Choice;
use crate::precision::scaling::Evidence;
use crate::precision::{ESTIMATE_MARGIN, GENERATED_MARGIN, Reason, SAMPLE_MARGIN, TypePlan};

#[derive(Debug, Default)]
pub struct Report {
    /// The nodes that stay in float32 for a reason of their own.
    pub float32: BTreeMap<Reason, Vec<Arc<str>>>,
    /// The inputs that are declared or assumed to stay within a range.
    pub inputs: BTreeMap<String, ValueRange>,
    /// The nodes whose size is estimated and not bounded.
    pub estimated: Vec<Arc<str>>,
    /// The nodes that only samples let into 16 bits, and whether those were generated.
    pub calibrated: Vec<Arc<str>>,
    are_samples_generated: bool,
    /// The 16-bit outputs that no bound keeps in range.
    pub unbounded_outputs: Vec<String>,
}

impl Report {
    pub(crate) fn of(network: &Network, plan: &TypePlan, assumptions: &Assumptions) -> Self {
        let (inputs, unbounded_outputs) =
            (assumptions.inputs.clone(), plan.unbounded_outputs(network));
        let (mut report, mut seen) = (
            Self {
                inputs,
                unbounded_outputs,
                are_samples_generated: plan.policy.samples.are_generated,
                ..Self::default()
            },
            HashSet::new(),
        );
        for (layer, &choice) in network.layers.iter().zip(&plan.choices) {
            let (nodes, group) = match choice {
                Choice::Keep(reason) => (report.float32.entry(reason).or_default(), Ok(reason)),
                Choice::Narrow(_, Evidence::Estimate) => (&mut report.estimated, Err(false)),
                Choice::Narrow(_, Evidence::Samples) => (&mut report.calibrated, Err(true)),
                Choice::Narrow(..) | Choice::Leave => continue,
            };
            nodes.extend(seen.insert((group, &layer.source)).then(|| layer.source.clone()));
        }
        report
    }

    /// Adds the report of another part of the model.
    pub fn merge(&mut self, other: Self) {
        other
            .float32
            .into_iter()
            .for_each(|(reason, nodes)| self.float32.entry(reason).or_default().extend(nodes));
        self.inputs.extend(other.inputs);
        self.estimated.extend(other.estimated);
        self.calibrated.extend(other.calibrated);
        self.are_samples_generated |= other.are_samples_generated;
        self.unbounded_outputs.extend(other.unbounded_outputs);
    }

    /// Each thing that must hold for the results to be right, with the names that it is about.
    pub fn assumptions(&self) -> Vec<(String, Vec<&str>)> {
        let mut of_inputs = BTreeMap::<_, Vec<_>>::new();
        for (name, ValueRange { low, high, least_peak }) in &self.inputs {
            let range =
                if *low == -high { format!("±{high}") } else { format!("{low} and {high}") };
            let size = if *least_peak > 0.0 {
                format!(", and are not all below {least_peak:.0e}")
            } else {
                String::new()
            };
            of_inputs
                .entry(format!("these inputs stay within {range}{size}"))
                .or_default()
                .push(name.as_str());
        }
        let (margin, samples) = if self.are_samples_generated {
            (GENERATED_MARGIN, "generated inputs")
        } else {
            (SAMPLE_MARGIN, "the samples")
        };
        let others = [
            (
                format!(
                    "these nodes, which lie several matmuls or convolutions past an input with no normalization, stay within {ESTIMATE_MARGIN} times the size that their weights suggest"
                ),
                self.estimated.iter().map(|name| &**name).collect(),
            ),
            (
                format!("these nodes stay within {margin} times their largest value on {samples}"),
                self.calibrated.iter().map(|name| &**name).collect(),
            ),
            (
                "these 16-bit outputs stay within ±65504".into(),
                self.unbounded_outputs.iter().map(String::as_str).collect::<Vec<_>>(),
            ),
        ];
        of_inputs.into_iter().chain(others).filter(|(_, names)| !names.is_empty()).collect()
    }
}
