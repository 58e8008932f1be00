//! Calibrates a model for a quantized precision: rounds its weights, and finds a plan whose error is within
//! the budget.

mod choices;
mod harm;
pub(crate) mod report;
mod search;

use serde::{Deserialize, Serialize};
use trtforge_layers::LayerKind;
use trtforge_passes::precision::Policy;
use trtforge_passes::quantization::{Form, Group, Plan, Scheme, Sites};

use crate::compile::Conversion;
use crate::compile::half::pinned_nodes;
use crate::compile::measure::trials::Trials;
use crate::error::bad_setting;
use crate::partition::Partition;
use crate::{Error, Notice, Result, Selector};
use choices::Choices;

/// The matrices in these operators are exact transforms, not weights that can be quantized.
const EXACT_FAMILIES: [&str; 2] = ["Sampling", "Signal"];

/// What quantization has decided for a model.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Quantization {
    pub plan: Plan,
    /// On the user's samples that were set aside.
    pub error: Option<f64>,
    pub widened: Vec<Widened>,
    /// One for each group.
    pub forms: Vec<Form>,
}

/// Nodes that are wider than the precision asks.
#[derive(Serialize, Deserialize)]
pub(crate) struct Widened {
    pub nodes: Vec<String>,
    /// `None` for floats.
    pub scheme: Option<Scheme>,
    /// False if no sample gave them an input other than zeros.
    pub is_reached: bool,
}

pub(crate) struct Calibrator {
    /// One for each segment.
    sites: Vec<Sites>,
    groups: Vec<Group>,
    /// One for each group.
    choices: Vec<Choices>,
    /// The indices of the samples that measure the error.
    set_aside: Vec<usize>,
}

impl Conversion<'_> {
    pub(crate) fn check_quantizable(
        &self,
        float: &Partition,
        scheme: Scheme,
        policy: &Policy,
    ) -> Result<()> {
        let settings = &self.compiler.settings;
        // With no samples, the calibration itself finds the same on the same network.
        if settings.calibration.is_some() || scheme.has_activations {
            self.groups_of(float, scheme, policy)?;
        }
        if settings.calibration.is_none() && scheme.has_activations {
            bad_setting!(
                Calibration,
                "{} quantizes activations, whose ranges need real samples",
                settings.precision
            );
        }
        Ok(())
    }

    fn groups_of(
        &self,
        float: &Partition,
        scheme: Scheme,
        policy: &Policy,
    ) -> Result<(Vec<Sites>, Vec<Group>)> {
        let networks = || float.segments.iter().map(|segment| &segment.network);
        let exact =
            Selector { kinds: EXACT_FAMILIES.map(String::from).into(), ..Selector::default() };
        let left_alone = &pinned_nodes(&exact, self.model) | &policy.pinned;
        let sites: Vec<_> = networks().map(|network| Sites::of(network, &left_alone)).collect();
        let groups = Group::all(&sites, scheme);
        if groups.is_empty() {
            let is_quantized = networks()
                .flat_map(|network| &network.layers)
                .any(|layer| matches!(layer.kind, LayerKind::Dequantize { .. }));
            return Err(Error::NothingToQuantize {
                precision: self.compiler.settings.precision,
                is_quantized,
            });
        }
        Ok((sites, groups))
    }

    /// Runs the float32 network on the user's samples, whose ranges `policy` learns, and rounds the weights.
    pub(crate) fn calibrator(
        &self,
        trials: &mut Trials,
        scheme: Scheme,
        set_aside: &[usize],
        policy: &mut Policy,
    ) -> Result<Calibrator> {
        let (sites, mut groups) = self.groups_of(trials.float, scheme, policy)?;
        let forms = self.kept.map_or(&[][..], |kept| &kept.layout.forms);
        groups.iter_mut().zip(forms).for_each(|(group, &form)| group.form = Some(form));
        let most = forms.iter().map(|form| form.level).max().unwrap_or(0) + 1;
        let choices = match trials.are_generated {
            true => choices::without_samples(trials, &groups, most),
            false => {
                let notice =
                    Notice::Calibrating(trials.samples.len() - set_aside.len(), set_aside.len());
                self.compiler.observer.notice(&notice);
                choices::on_samples(trials, &groups, set_aside, &mut policy.samples)?
            }
        };
        Ok(Calibrator { sites, groups, choices, set_aside: set_aside.into() })
    }
}
