//! A model that is converted, and the steps that make it: convert and recognise, calibrate, and the later stages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use trtforge_formats::check_unchanged;
use trtforge_graph::Model;
use trtforge_layers::State;
use trtforge_lower::Lowering;
use trtforge_passes::precision::{KeptTypes, Policy, Report, TypePlan};
use trtforge_passes::quantization::Plan;

use super::{Compiler, Kept};
use crate::compile::measure::{Measurement, type_plans};
use crate::difference::{Difference, Tolerance};
use crate::partition::{Constraints, Partition};
use crate::reports::{PartitionReport, PrecisionReport, QuantizationReport, RetypedPort};
use crate::tokenizer::{TextFiles, Tokenizer};
use crate::weights::Weighted;
use crate::{DType, Fallback, Profiles, Result, Segment, Stage, Tensor};

/// A converted model: it can be run on the CPU, verified and built.
#[derive(Clone)]
pub struct Compiled {
    pub(crate) compiler: Compiler,
    pub(crate) model: Arc<Model>,
    /// Of all the model's inputs, and of those that hold no state.
    pub(crate) profiles: Profiles,
    given_profiles: Profiles,
    /// What came with a decoder.
    pub(crate) text: Arc<TextFiles>,
    /// After the stage `recognise`, and after the last stage.
    recognised: Arc<Partition>,
    pub(crate) partition: Arc<Partition>,
    policy: Option<Arc<Policy>>,
    precision: PrecisionReport,
    /// For a stripped engine: the model before it was prepared, the same without its LoRAs, and what a refit keeps.
    pub(crate) given: Weighted,
    pub(super) base: Weighted,
    pub(super) types: Option<Arc<KeptTypes>>,
    pub(super) is_plain: bool,
    /// Whether the model was cut from another, whose settings and calibration it keeps.
    is_part: bool,
    #[cfg_attr(not(feature = "tensorrt"), expect(dead_code))]
    pub(crate) conversion_time: Duration,
}

/// How a model is converted again after TensorRT's builder has failed on it.
#[derive(Clone, Default)]
pub(crate) struct Retry {
    /// See [`Lowering::is_plain`].
    pub is_plain: bool,
    /// The nodes that the builder fails on, each with TensorRT's words.
    pub rejected: Vec<(String, String)>,
}

/// For a reduced precision, what was measured, the policy that follows, and each segment's types.
type Measured = (Arc<Measurement>, Arc<Policy>, Vec<TypePlan>);

/// One conversion of a model.
#[derive(Clone, Copy)]
pub(crate) struct Conversion<'c> {
    pub compiler: &'c Compiler,
    pub model: &'c Arc<Model>,
    pub retry: &'c Retry,
    /// The whole model, if this one was cut from it. The settings may then name nodes that it lacks.
    pub whole: Option<&'c Compiled>,
    /// Set for an engine that exists already.
    pub kept: Option<Kept<'c>>,
}

impl<'c> Conversion<'c> {
    pub fn first(compiler: &'c Compiler, model: &'c Arc<Model>) -> Self {
        static NO_RETRY: Retry = Retry { is_plain: false, rejected: Vec::new() };
        Self { compiler, model, retry: &NO_RETRY, whole: None, kept: None }
    }

    fn lowering(&self) -> Lowering {
        let settings = &self.compiler.settings;
        Lowering {
            release: settings.target.release,
            narrow_float64: settings.narrow_float64,
            is_plain: self.retry.is_plain,
            widened_type: settings.precision.other_half_type(),
            narrows_any_node: settings.precision.half_type().is_some()
                && settings.half.float32.is_empty(),
            keeps_caches: settings.context.is_some(),
        }
    }

    /// One segment, or with `fallback` as few as the model allows, after the stage `recognise`.
    pub fn recognise(&self, profiles: &Profiles, fallback: Option<&Fallback>) -> Result<Partition> {
        let (registry, lowering, none) =
            (self.compiler.registry()?, self.lowering(), Fallback::default());
        let constraints = Constraints {
            registry,
            lowering,
            fallback: fallback.unwrap_or(&none),
            inner_dims: self.compiler.settings.inner_dims(self.model),
            rejected: &self.retry.rejected,
            checks_names: self.whole.is_none(),
        };
        match fallback {
            Some(_) => Partition::split(self.model, profiles.span.clone(), &constraints),
            None => Partition::whole(self.model, profiles, &constraints, self.compiler.lists_nodes),
        }
    }

    /// A copy of the recognised model, after the later stages. With no `types`, the layers keep theirs.
    pub fn finish(
        &self,
        recognised: &Partition,
        types: &[TypePlan],
        plan: Option<&Plan>,
    ) -> Result<(Partition, Report)> {
        let mut partition = recognised.clone();
        let (settings, mut report) = (&self.compiler.settings, Report::default());
        for (number, segment) in partition.segments.iter_mut().enumerate() {
            let mut port_types = settings.port_types.clone();
            // Inputs and outputs keep the model's 16-bit type, if the GPUs have it.
            for (name, dtype, _) in segment.retyped_ports() {
                if Some(dtype) == settings.precision.other_half_type()
                    && settings.target.lacks(dtype).is_none()
                    && !settings.half.inputs_and_outputs
                {
                    port_types.entry(name.into()).or_insert(dtype);
                }
            }
            let options = trtforge_passes::Options {
                target: settings.target.clone(),
                precision: types.get(number),
                quantization: plan,
                port_types,
                is_plain: self.retry.is_plain,
            };
            let (of_segment, declined) = trtforge_passes::finish(&mut segment.network, &options)?;
            report.merge(of_segment);
            segment.declined.extend(declined);
        }
        Ok((partition, report))
    }

    fn measured(
        &self,
        (profiles, recognised): (&Profiles, &Partition),
        fallback: Option<&Fallback>,
    ) -> Result<Option<Measured>> {
        let Some(policy) = self.policy(profiles) else { return Ok(None) };
        let Some(kept) = self.kept else {
            return self.measured_anew((profiles, recognised), fallback, policy).map(Some);
        };
        let (mut measurement, policy, _) =
            match kept.is_checked && self.compiler.settings.scheme().is_none() {
                true => (Arc::default(), policy.into(), Vec::new()),
                false => self.measured_anew((profiles, recognised), fallback, policy)?,
            };
        if let Some(measurement) = Arc::get_mut(&mut measurement) {
            measurement.widened.extend(kept.layout.widened.iter().cloned());
        }
        let types = kept.types(recognised, &policy)?;
        Ok(Some((measurement, policy, types)))
    }

    fn measured_anew(
        &self,
        (profiles, recognised): (&Profiles, &Partition),
        fallback: Option<&Fallback>,
        policy: Policy,
    ) -> Result<Measured> {
        let earlier = self.compiler.measurement.clone();
        let (measurement, policy) =
            match (self.whole.and_then(|whole| whole.policy.as_deref()), earlier) {
                (Some(of_whole), Some(earlier)) => (earlier, of_whole.clone()),
                (_, Some(earlier))
                    if earlier.scheme.is_some()
                        && earlier.scheme == self.compiler.settings.scheme() =>
                {
                    (earlier.clone(), earlier.policy_for(&policy, recognised))
                }
                _ if self.compiler.settings.has_state() => {
                    let measurement = self.measure_first_run(&profiles.span)?;
                    let policy = measurement.policy_for(&policy, recognised);
                    (measurement.into(), policy)
                }
                _ => {
                    let (measurement, types) =
                        self.measure((profiles, recognised), fallback, &policy)?;
                    let policy = measurement.policy_for(&policy, recognised);
                    return Ok((measurement.into(), policy.into(), types));
                }
            };
        Ok((measurement, policy.clone().into(), type_plans(recognised, policy)))
    }

    pub fn compile(&self, profiles: Profiles, fallback: Option<&Fallback>) -> Result<Compiled> {
        let start = Instant::now();
        let steps = || -> Result<_> {
            let mut recognised = self.recognise(&profiles, fallback)?;
            if self.compiler.settings.has_state() {
                self.keep_state(&mut recognised)?;
            }
            self.kept.map_or(Ok(()), |kept| kept.check_graph(&recognised))?;
            let measured = self.measured((&profiles, &recognised), fallback)?;
            let (measurement, types) = match &measured {
                Some((measurement, _, types)) => (Some(&**measurement), &types[..]),
                None => (None, &[][..]),
            };
            let plan =
                measurement.and_then(|measurement| Some(&measurement.quantization.as_ref()?.plan));
            let (mut partition, report) = self.finish(&recognised, types, plan)?;
            if self.compiler.settings.context.is_some() {
                self.finish_step(&mut partition, &profiles.span)?;
            }
            let (segments, settings) = (&partition.segments, &self.compiler.settings);
            segments.iter().try_for_each(|segment| settings.check_matmuls(&segment.network))?;
            let precision =
                measurement.map_or_else(PrecisionReport::default, |measurement| PrecisionReport {
                    quantization: (measurement.quantization.as_ref()).map(|quantization| {
                        QuantizationReport::new((measurement, quantization), segments, settings)
                    }),
                    measured: measurement.report(settings.calibration.is_some()),
                    not_measured: measurement.obstacle.clone(),
                    ..PrecisionReport::new(&report, segments)
                });
            Ok((
                recognised,
                partition,
                types.first().map(|types| Arc::new(types.kept())),
                measured.map(|(measurement, policy, _)| (measurement, policy)),
                precision,
            ))
        };
        let converted = self.compiler.observer.measure(Stage::Convert, steps);
        // A file that changed meanwhile is also the likeliest cause of an error.
        check_unchanged(&self.model.files)?;
        let (recognised, partition, types, measured, precision) = converted?;
        let given = Weighted { model: self.model.clone(), is_as_stored: true };
        let (measurement, policy) = measured.unzip();
        let settings = &self.compiler.settings;
        let given_profiles = match &partition.segments[..] {
            [only] if settings.has_state() => only.profiles.without_state(&only.network.state),
            _ => profiles.clone(),
        };
        let text = settings.context.map(|_| TextFiles::beside(self.model)).transpose()?;
        Ok(Compiled {
            given_profiles,
            text: Arc::new(text.unwrap_or_default()),
            compiler: Compiler { measurement, ..self.compiler.clone() },
            model: self.model.clone(),
            profiles,
            recognised: Arc::new(recognised),
            partition: Arc::new(partition),
            policy,
            precision,
            base: given.clone(),
            given,
            types,
            is_plain: self.retry.is_plain,
            is_part: self.whole.is_some(),
            conversion_time: start.elapsed(),
        })
    }
}

impl Compiler {
    /// Converts a model for exactly these profiles.
    #[doc(hidden)]
    pub fn compile_within(&self, model: Arc<Model>, profiles: Profiles) -> Result<Compiled> {
        let conversion = Conversion::first(self, &model);
        conversion.compile(profiles, self.settings.fallback.as_ref())
    }
}

impl Compiled {
    /// The model's inputs, with the shapes that they may have. Those that hold state are left out.
    #[expect(clippy::misnamed_getters, reason = "the caller gives no state")]
    pub fn profiles(&self) -> &Profiles {
        &self.given_profiles
    }

    /// The model that it was made from, with the weights that it has now.
    pub fn model(&self) -> &Model {
        &self.given.model
    }

    /// The compiler that made it.
    pub fn compiler(&self) -> &Compiler {
        &self.compiler
    }

    /// The model's outputs, in order. Those that hold state are left out.
    pub fn output_names(&self) -> Vec<&str> {
        let mut names = self.model.names(&self.model.graph.outputs);
        names.retain(|name| !self.state().hides(name));
        names
    }

    /// The tokenizer, the chat template and the stop tokens that lie beside a decoder.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::new(&self.text)
    }

    pub(crate) fn state(&self) -> &State {
        static NONE: State = State { carried: Vec::new(), context: None };
        self.segments().first().map_or(&NONE, |segment| &segment.network.state)
    }

    /// The networks that become engines, in the order in which they run.
    pub fn segments(&self) -> &[Segment] {
        &self.partition.segments
    }

    /// What runs where and why, if the settings allow fallback.
    pub fn partition(&self) -> Option<PartitionReport> {
        PartitionReport::new(&self.partition).filter(|_| !self.partition.is_whole)
    }

    /// The segments after the stage `recognise`: in the model's own types, and for any target.
    #[doc(hidden)]
    pub fn recognised(&self) -> &[Segment] {
        &self.recognised.segments
    }

    /// What the stage `precision` went by.
    #[doc(hidden)]
    pub fn policy(&self) -> Option<&Policy> {
        self.policy.as_deref()
    }

    /// The whole model's network after the stage `recognise`. A partition is converted again as a whole.
    pub(crate) fn as_whole(&self) -> Result<Segment> {
        let conversion = Conversion::first(&self.compiler, &self.model);
        match self.partition.is_whole {
            true => Ok(self.recognised()[0].clone()),
            false => Ok(conversion.recognise(&self.profiles, None)?.segments.remove(0)),
        }
    }

    #[doc(hidden)]
    pub fn raw_partition(&self) -> &Partition {
        &self.partition
    }

    /// A saved partition has Casts in their place, and float32 changes only when asked to.
    pub(crate) fn retyped_ports(&self) -> Vec<RetypedPort> {
        let whole = self.segments().iter().filter(|_| self.partition.is_whole);
        let retyped =
            whole.flat_map(Segment::retyped_ports).filter(|port| port.1 != DType::Float32);
        retyped
            .map(|(name, in_model, in_engine)| RetypedPort {
                name: name.into(),
                in_model,
                in_engine,
            })
            .collect()
    }

    /// What is in 16 bits or quantized, and what was assumed for that.
    pub fn precision(&self) -> &PrecisionReport {
        &self.precision
    }

    /// How far each output is from the expected one, by the measure that the model's own check took.
    #[doc(hidden)]
    pub fn compare(
        &self,
        tolerance: Tolerance,
        actual: &[Tensor],
        expected: &[Tensor],
    ) -> Vec<Difference> {
        let scales =
            self.compiler.measurement.as_ref().map(|measurement| measurement.scales.clone());
        tolerance.compare_all(
            actual,
            expected,
            (&self.recognised.ties(), &scales.unwrap_or_default()),
        )
    }

    /// Converts a model that was cut from this one, in the same way.
    pub(crate) fn compile_part(&self, part: &Model, profiles: Profiles) -> Result<Self> {
        let (compiler, model) = (&self.compiler, &Arc::new(part.clone()));
        let conversion = Conversion { whole: Some(self), ..Conversion::first(compiler, model) };
        conversion.compile(profiles, compiler.settings.fallback.as_ref())
    }

    /// Converts the model again. A quantization stays. A model in 16 bits alone is measured again,
    /// since a node's layers may differ.
    #[cfg_attr(not(feature = "tensorrt"), expect(dead_code))]
    pub(crate) fn convert_again(&self, compiler: &Compiler, retry: &Retry) -> Result<Self> {
        let conversion = Conversion {
            retry,
            whole: self.is_part.then_some(self),
            ..Conversion::first(compiler, &self.model)
        };
        let compiled =
            conversion.compile(self.profiles.clone(), compiler.settings.fallback.as_ref())?;
        Ok(Self {
            given: self.given.clone(),
            base: self.base.clone(),
            text: self.text.clone(),
            ..compiled
        })
    }
}
