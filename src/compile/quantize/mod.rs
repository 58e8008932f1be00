//! Calibrates a model for a quantized precision: measures it on samples, and finds a plan whose
//! error is within the budget.

mod deviation;
mod harm;
mod measure;
pub(crate) mod report;
mod samples;
mod search;

use std::cell::RefCell;
use std::path::Path;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use trtforge_formats::check_unchanged;
use trtforge_layers::{LayerKind, Target};
use trtforge_passes::precision::Policy;
use trtforge_passes::quantization::{Group, Plan, Scheme, Sites};
use trtforge_tensor::{Tensor, with_threads};

use crate::cache::{Cache, CacheKey};
use crate::compile::half::{Ranges, pinned_nodes};
use crate::compile::{Conversion, Retry};
use crate::error::bad_setting;
use crate::observer::Phase;
use crate::partition::Executor;
use crate::partition::Partition;
use crate::samples::Sample;
use crate::{Error, Fallback, Notice, Profiles, Result, Selector};
use samples::Samples;
use search::Search;

/// The matrices in these operators are exact transforms, not weights that can be quantized.
const EXACT_FAMILIES: [&str; 2] = ["Sampling", "Signal"];

/// What quantization has decided for a model. It is cached, and is no stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Calibration {
    pub plan: Plan,
    /// On the samples that were set aside.
    pub error: Option<f64>,
    pub widened: Vec<Widened>,
    pub ranges: Ranges,
    #[serde(skip)]
    pub set_aside: Vec<Sample>,
    #[serde(skip)]
    pub is_cached: bool,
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

struct Calibrator<'c> {
    conversion: &'c Conversion<'c>,
    samples: Samples,
    /// After the stage `recognise`.
    float: Partition,
    /// One for each segment of `float`.
    sites: Vec<Sites>,
    groups: Vec<Group>,
    executor: RefCell<Executor>,
}

impl Conversion<'_> {
    /// `partition` is the model as recognised for `profiles`, and `policy` has seen no samples.
    pub(crate) fn calibrate(
        &self,
        scheme: Scheme,
        (profiles, partition): (&Profiles, &Partition),
        fallback: Option<&Fallback>,
        policy: &Policy,
    ) -> Result<Calibration> {
        let settings = &self.compiler.settings;
        let (_, groups) = self.groups_of(partition, scheme, policy)?;
        let Some(place) = &settings.calibration else {
            if scheme.has_activations {
                bad_setting!(
                    Calibration,
                    "{} quantizes activations, whose ranges need real samples",
                    settings.precision
                );
            }
            let candidates: Vec<_> =
                with_threads(|| groups.par_iter().flat_map(|group| group.narrowest()).collect());
            return Ok(Calibration {
                plan: Plan::of(&candidates, false),
                ..Calibration::default()
            });
        };
        // One conversion stands for all targets, so that they share the result.
        let compiler = self.compiler.with_settings(|settings| {
            (settings.target, settings.port_types) = (Target::default(), Default::default())
        });
        Conversion { compiler: &compiler, retry: &Retry::default(), ..*self }
            .calibrate_on(place, scheme, profiles, fallback, policy)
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

    fn calibrate_on(
        &self,
        place: &Path,
        scheme: Scheme,
        profiles: &Profiles,
        fallback: Option<&Fallback>,
        policy: &Policy,
    ) -> Result<Calibration> {
        let (settings, observer) = (&self.compiler.settings, &self.compiler.observer);
        let mut in_pieces = None;
        let has_batch_axis = |profiles: &Profiles| {
            let whole = self.recognise(profiles, None).ok();
            in_pieces = whole.filter(|whole| whole.segments[0].network.check_batch_axis().is_ok());
            in_pieces.is_some()
        };
        let samples =
            Samples::scan(place, self.model, &profiles.span, &**observer, has_batch_axis)?;
        let in_pieces = in_pieces.filter(|_| fallback.is_none());
        let converted =
            in_pieces.map_or_else(|| self.recognise(&samples.profiles, fallback), Ok)?;
        let allowed = settings.max_error();
        let outside =
            converted.has_nodes_outside().then(|| trtforge_formats::onnx::export(&converted.outer));
        let outside = outside
            .transpose()
            .map_err(Error::Partition)?
            .map(|file| *blake3::hash(&file.bytes()).as_bytes());
        let key = CacheKey::of(
            converted.segments.iter().map(|segment| &segment.network),
            &(
                "calibration",
                scheme,
                &settings.quantization,
                &settings.half,
                samples.hash.as_bytes(),
                outside,
            ),
        );
        let (cache, set_aside) = (Cache::of(&settings.cache), samples.set_aside.clone());
        // The key stands for the files as they were read, and a change is also the likeliest cause of an error.
        let files = samples.files.clone();
        let check_files =
            || files.check_unchanged().and_then(|()| Ok(check_unchanged(&self.model.files)?));
        if let Some(cached) = cache.as_ref().and_then(|cache| cache.get_value(key)) {
            check_files()?;
            return Ok(Calibration { set_aside, is_cached: true, ..cached });
        }

        observer.notice(&Notice::Calibrating(samples.fitted.len(), set_aside.len()));
        let (sites, groups) = self.groups_of(&converted, scheme, policy)?;
        let executor = Executor::new(converted.outer.clone()).into();
        let calibrator =
            &Calibrator { conversion: self, samples, float: converted, sites, groups, executor };
        let mut policy = policy.clone();
        let mut search = || {
            let _reuse = trtforge_eval::Reuse::start();
            let (references, choices) =
                (calibrator.references(&mut policy)?, calibrator.choices(&mut policy)?);
            Search { calibrator, choices: &choices, policy: &policy, references: &references }
                .run(allowed, settings.quantization.max_error.is_none())
        };
        let found = search();
        check_files()?;
        let (plan, error, widened) = found?;
        let calibration = Calibration {
            plan,
            error: Some(error),
            widened,
            ranges: Ranges::new(policy.samples, &calibrator.float),
            set_aside,
            is_cached: false,
        };
        if let Some((cache, Err(error))) =
            cache.map(|cache| (cache, cache.put_value(key, &calibration)))
        {
            observer.notice(&Notice::NotCached(cache.folder.to_owned(), error.to_string()));
        }
        Ok(calibration)
    }
}

impl Calibrator<'_> {
    fn phase(&self, name: &'static str, steps: usize) -> Phase<'_> {
        self.conversion.compiler.observer.phase(name, steps)
    }

    /// `run_segment` gets the number of a segment and its inputs.
    fn run(
        &self,
        sample: &Sample,
        run_segment: impl FnMut(usize, &[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        if self.conversion.compiler.observer.is_cancelled() {
            return Err(Error::Cancelled);
        }
        let inputs = sample.blame(self.samples.profiles.fit(&sample.read()?))?;
        sample.blame(self.executor.borrow_mut().run(&inputs, &(), run_segment))
    }
}
