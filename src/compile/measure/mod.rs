//! Measures a model in a reduced precision against its float32 form, on the evaluator: on the user's
//! samples, or else on small generated inputs.

mod generated;
pub(crate) mod harm;
mod ranges;
mod samples;
mod steering;
pub(crate) mod trials;
pub(crate) mod widen;

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trtforge_formats::check_unchanged;
use trtforge_layers::Target;
use trtforge_passes::precision::{Policy, TypePlan};
use trtforge_passes::quantization::Scheme;
use trtforge_tensor::DType;

use super::quantize::Quantization;
use super::{Conversion, Retry};
use crate::cache::{Cache, CacheKey};
use crate::difference::{Tolerance, UsualScales};
use crate::partition::Partition;
use crate::reports::{MeasuredError, MeasuredOn};
use crate::samples::Sample;
use crate::{Error, Fallback, Notice, Precision, Profiles, Result};
use ranges::Ranges;
use samples::Samples;
use trials::Trials;
use widen::Widener;

/// What measuring has decided for a model. It is cached, and is no stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Measurement {
    pub ranges: Ranges,
    /// The nodes that the check keeps in float32.
    pub widened: HashSet<String>,
    pub quantization: Option<Quantization>,
    /// What the quantization was asked for.
    pub scheme: Option<Scheme>,
    /// The worst error of an output on any set of inputs, its limit, and the number of sets.
    worst: Option<(f64, f64, usize)>,
    /// Why the model runs on no generated inputs.
    pub obstacle: Option<String>,
    pub scales: UsualScales,
    /// The user's samples that a quantization's error was measured on.
    #[serde(skip)]
    pub set_aside: Vec<Sample>,
    #[serde(skip)]
    pub is_cached: bool,
}

impl Measurement {
    /// The policy with what was measured, for a conversion of the model.
    pub fn policy_for(&self, policy: &Policy, recognised: &Partition) -> Policy {
        Policy {
            samples: self.ranges.on(recognised),
            widened: self.widened.clone(),
            ..policy.clone()
        }
    }

    pub fn report(&self, has_samples: bool) -> Option<MeasuredError> {
        let (error, limit, sets) = self.worst?;
        let on = if has_samples { MeasuredOn::Samples } else { MeasuredOn::GeneratedInputs };
        let mut widened = Vec::from_iter(self.widened.clone());
        widened.sort();
        Some(MeasuredError { on, sets, error, limit, widened, cached: self.is_cached })
    }
}

/// One for each segment.
pub(crate) fn type_plans(recognised: &Partition, policy: Policy) -> Vec<TypePlan> {
    let policy = Arc::new(policy);
    recognised
        .segments
        .iter()
        .map(|segment| TypePlan::new(&segment.network, policy.clone()))
        .collect()
}

impl Conversion<'_> {
    /// `recognised` is the model for the engine's `profiles`. Also gives the types of its layers.
    pub(crate) fn measure(
        &self,
        (profiles, recognised): (&Profiles, &Partition),
        fallback: Option<&Fallback>,
        policy: &Policy,
    ) -> Result<(Measurement, Vec<TypePlan>)> {
        let (settings, observer) = (&self.compiler.settings, &self.compiler.observer);
        let is_quantized = settings.scheme().is_some();
        let may_narrow =
            recognised.segments.iter().any(|segment| TypePlan::may_narrow(&segment.network));
        if !(may_narrow || is_quantized || policy.narrows_ports || settings.calibration.is_some()) {
            return Ok((Measurement::default(), type_plans(recognised, policy.clone())));
        }
        if let Some(scheme) = settings.scheme() {
            self.check_quantizable(recognised, scheme, policy)?;
        }
        // One conversion of the samples' own shapes stands for all ranges and targets, so that they share a
        // quantization.
        let is_shared = is_quantized && settings.calibration.is_some();
        let compiler = self.compiler.with_settings(|settings| {
            if is_shared {
                // The size of int4's blocks depends on the release.
                let release = if settings.precision == Precision::Int4 {
                    settings.target.release
                } else {
                    Default::default()
                };
                (settings.target, settings.port_types) =
                    (Target { release, ..Target::default() }, Default::default())
            }
        });
        let no_retry = Retry::default();
        let conversion = Conversion {
            compiler: &compiler,
            retry: if is_shared { &no_retry } else { self.retry },
            ..*self
        };
        let mut in_pieces = None;
        let has_batch_axis = |profiles: &Profiles| {
            let whole = conversion.recognise(profiles, None).ok();
            in_pieces = whole.filter(|whole| whole.segments[0].network.check_batch_axis().is_ok());
            in_pieces.is_some()
        };
        let scan = |place| {
            Samples::scan(place, (self.model, profiles), is_quantized, &**observer, has_batch_axis)
        };
        let samples = settings.calibration.as_deref().map(scan).transpose()?;
        let of_samples =
            samples.as_ref().filter(|samples| is_shared || !samples.fit_engine).map(|samples| {
                let in_pieces = in_pieces.filter(|_| fallback.is_none());
                let float =
                    in_pieces.map_or_else(|| conversion.recognise(&samples.profiles, fallback), Ok);
                float.map(|float| (&samples.profiles, float))
            });
        let of_samples = of_samples.transpose()?;
        let float = of_samples
            .as_ref()
            .map_or((profiles, recognised), |(profiles, float)| (*profiles, float));

        let mut types = None;
        let measurement = conversion.cached(float, samples.as_ref(), || {
            let (measurement, of_float) = conversion.measure_on(float, samples.as_ref(), policy)?;
            types = Some(of_float).filter(|_| of_samples.is_none());
            Ok(measurement)
        })?;
        let widen = |types: Vec<TypePlan>| {
            let pairs = types.iter().zip(&recognised.segments);
            pairs
                .map(|(types, segment)| types.widened(&segment.network, &measurement.widened))
                .collect()
        };
        let types = types.map_or_else(
            || type_plans(recognised, measurement.policy_for(policy, recognised)),
            widen,
        );
        let set_aside = samples
            .iter()
            .flat_map(|samples| samples.set_aside.iter().map(|&at| samples.all[at].clone()));
        Ok((Measurement { set_aside: set_aside.collect(), ..measurement }, types))
    }

    fn cached(
        &self,
        (profiles, float): (&Profiles, &Partition),
        samples: Option<&Samples>,
        measure: impl FnOnce() -> Result<Measurement>,
    ) -> Result<Measurement> {
        let (settings, observer) = (&self.compiler.settings, &self.compiler.observer);
        let key = || -> Result<_> {
            let outside =
                float.has_nodes_outside().then(|| trtforge_formats::onnx::export(&float.outer));
            let outside = outside.transpose().map_err(Error::Partition)?;
            let rest = (
                ("measurement", settings.precision, &settings.quantization, &settings.half),
                (&settings.port_types, settings.target.release, self.retry.is_plain),
                self.kept.map(|kept| (&kept.layout.widened, &kept.layout.forms)),
                samples.map(|samples| samples.hash.as_bytes()),
                // Generated inputs can have these shapes, which no network holds.
                Vec::from_iter(
                    profiles
                        .span
                        .inputs
                        .iter()
                        .filter(|_| samples.is_none())
                        .map(|input| input.range().opt),
                ),
                outside.map(|file| *blake3::hash(&file.bytes()).as_bytes()),
            );
            Ok(CacheKey::of(float.segments.iter().map(|segment| &segment.network), &rest))
        };
        let cache =
            Cache::of(&settings.cache).map(|cache| key().map(|key| (cache, key))).transpose()?;
        let cached = cache.as_ref().and_then(|(cache, key)| cache.get_value(*key));
        let measurement =
            cached.map_or_else(measure, |cached| Ok(Measurement { is_cached: true, ..cached }));
        // The key stands for the files as they were read, and a change is also the likeliest cause of an error.
        samples.map_or(Ok(()), |samples| samples.files.check_unchanged())?;
        check_unchanged(&self.model.files)?;
        let measurement = measurement?;
        // An obstacle, such as a missing library, may be gone next time.
        if let Some((cache, key)) =
            cache.filter(|_| !measurement.is_cached && measurement.obstacle.is_none())
            && let Err(error) = cache.put_value(key, &measurement)
        {
            observer.notice(&Notice::NotCached(cache.folder.to_owned(), error.to_string()));
        }
        Ok(measurement)
    }

    /// Also gives the types of `float`'s layers before any was widened.
    fn measure_on(
        &self,
        float: (&Profiles, &Partition),
        samples: Option<&Samples>,
        policy: &Policy,
    ) -> Result<(Measurement, Vec<TypePlan>)> {
        let (_span, _reuse) =
            (tracing::debug_span!("measure").entered(), trtforge_eval::Reuse::start());
        let (settings, mut measurement) = (&self.compiler.settings, Measurement::default());
        measurement.scheme = settings.scheme();
        // An output in bfloat16 has its digits, whatever computes it.
        let outputs = float.1.segments.iter().flat_map(|segment| &segment.outputs);
        let coarsest = outputs.map(|output| output.dtype).find(|&dtype| dtype == DType::BFloat16);
        let coarsest = coarsest.unwrap_or(policy.dtype);
        let mut tolerance = Tolerance::of(&Default::default(), coarsest);
        if settings.scheme().is_some() {
            tolerance = tolerance.with_budget(settings.max_error());
        } else if samples.is_none() {
            tolerance = tolerance.for_generated_inputs();
        }
        let given = samples.map_or(Vec::new(), |samples| samples.all.clone());
        let mut trials = Trials::new(self, float, tolerance, given);
        let mut policy = policy.clone();
        if samples.is_none() {
            measurement.obstacle = trials.generate(&mut policy)?;
        }
        let all: Vec<_> = (0..trials.samples.len()).collect();
        let calibrator = settings.scheme().map(|scheme| {
            let set_aside = samples.map_or(&all, |samples| &samples.set_aside);
            self.calibrator(&mut trials, scheme, set_aside, &mut policy)
        });
        let calibrator = calibrator.transpose()?;
        if calibrator.is_none() && samples.is_some() {
            let mut phase = trials.phase("Running the samples", all.len());
            for &at in &all {
                trials.measure(at, &mut policy.samples, &mut |_, _, _| {})?;
                phase.advance()?;
            }
        }
        let scales = trials.share_scales();
        measurement.scales = if samples.is_some() { scales } else { Vec::new() };
        measurement.ranges = Ranges::new(policy.samples.clone(), float.1);
        let types = type_plans(float.1, policy);
        let worst = match calibrator {
            Some(calibrator) => {
                let (quantization, widened, worst) = calibrator.search(&trials, &types)?;
                (measurement.quantization, measurement.widened) = (Some(quantization), widened);
                worst
            }
            None if all.is_empty() => None,
            None => {
                let (widened, worst) = Widener {
                    trials: &trials,
                    types: &types,
                    samples: &all,
                    limit: tolerance.limit,
                }
                .run()?;
                measurement.widened = widened;
                Some(worst)
            }
        };
        measurement.worst = worst.map(|error| (error, tolerance.limit, all.len()));
        Ok((measurement, types))
    }
}
