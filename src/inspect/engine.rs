//! One engine's report, from what was converted or from what is loaded.

use std::collections::BTreeMap;

use trtforge_layers::{Architecture, State, Target};
use trtforge_tensorrt::{BuildLog, ListedStep};

use super::kernels;
use super::steps::decoder_steps;
use crate::compile::quantize::report::quantized_layers;
use crate::reports::{
    DeclinedRewrite, EngineReport, EngineTotals, Finding, FindingKind, InputRange, PortReport,
    StepReport, WaitReport,
};
use crate::{Input, Profile, Profiles, Segment};

/// TensorRT-RTX stores a weight again for each profile whose kernel needs another layout.
fn repeated_weights(segment: &Segment, log: &BuildLog) -> Option<Finding> {
    let once: usize = segment.network.weights().map(|tensor| tensor.size()).sum();
    let copies = (log.weight_bytes? as f64 / once as f64).round() as usize;
    let count = copies.min(segment.profiles.each().len());
    (count > 1 && once > 0).then(|| Finding {
        kind: FindingKind::RepeatedWeights,
        count,
        kernels: Vec::new(),
        nodes: Vec::new(),
    })
}

impl EngineReport {
    pub(crate) fn of_build(segment: &Segment, target: &Target, log: &BuildLog) -> Self {
        let network = &segment.network;
        let quantized =
            quantized_layers(network).into_iter().filter(|(_, scheme)| scheme.has_activations);
        let quantized: Vec<_> = quantized.map(|(layer, _)| &*layer.source).collect();
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for declined in segment.declined.iter().filter(|declined| declined.costs_speed) {
            nodes
                .entry((declined.rule, &declined.reason))
                .or_default()
                .push(declined.node.to_string());
        }
        let declined = nodes.into_iter().map(|((rule, reason), nodes)| DeclinedRewrite {
            rewrite: rule.into(),
            reason: reason.clone(),
            nodes,
        });
        let name = |gpu| match gpu {
            Architecture::Current => "this machine's".into(),
            named => named.to_string(),
        };
        let mut report = Self {
            inputs: PortReport::list(network, &network.inputs),
            outputs: PortReport::list(network, &network.outputs),
            gpus: target.gpus_for(network).into_iter().map(name).collect(),
            weight_bytes: log.weight_bytes,
            activation_bytes: log.activation_bytes,
            declined: declined.collect(),
            ..Self::default()
        }
        .with_steps((&segment.profiles, &network.state), log.steps(), &quantized);
        // The log names only the nodes before a wait, and `check` those that cause it.
        let WaitReport { dimensions, conditions } = WaitReport::new(segment);
        let causes = kernels::distinct([&dimensions, &conditions].into_iter());
        if let Some(waits) = report
            .findings
            .first_mut()
            .filter(|first| first.kind == FindingKind::HostWait && !causes.is_empty())
        {
            waits.nodes = causes;
        }
        report.findings.extend(repeated_weights(segment, log));
        report
    }

    fn with_steps(
        self,
        (profiles, state): (&Profiles, &State),
        steps: Option<Vec<ListedStep>>,
        quantized: &[&str],
    ) -> Self {
        let range = |input: &Input| InputRange {
            name: input.name.clone(),
            shape: input.range(),
            values: input.value_range(),
        };
        let ranges = |profile: &Profile| {
            let inputs = profile.inputs.iter().zip(&profiles.span.inputs);
            inputs
                .filter(|(_, span)| span.is_dynamic() || !span.values.is_empty())
                .map(|(input, _)| range(input))
                .collect()
        };
        let whole = Self { profiles: profiles.each().iter().map(ranges).collect(), ..self };
        let with = |steps: &[ListedStep]| {
            let (kernels, findings) = kernels::analyse(steps, quantized);
            Self { kernels: Some(kernels), findings, ..whole.clone() }
        };
        match (steps, &state.context) {
            (Some(steps), Some(_)) => {
                let each = decoder_steps(steps, profiles, state).map(|steps| with(&steps));
                let step = |engine: &Self| StepReport {
                    totals: EngineTotals::of(std::slice::from_ref(engine)),
                    kernels: engine.kernels.clone().unwrap_or_default(),
                    findings: engine.findings.clone(),
                };
                Self { steps: each.iter().map(step).collect(), ..each[0].clone() }
            }
            (Some(steps), None) => with(&steps),
            (None, _) => whole,
        }
    }
}

#[cfg(gpu)]
impl crate::Artifact {
    pub(super) fn inspect_on(&self, gpu: usize) -> crate::Result<crate::reports::InspectReport> {
        use trtforge_tensorrt::{Engine, EnginePort, Library, inspected_steps};

        use crate::Notice;
        use crate::reports::{InspectReport, ReportedDim};

        let port = |port: &EnginePort| {
            let dim = |(axis, &length): (usize, &i64)| match port.dimension_names.get(axis) {
                Some(Some(name)) if length < 0 => ReportedDim::Dynamic(name.clone()),
                _ => kernels::dimension(length),
            };
            PortReport {
                name: port.name.clone(),
                dtype: port.dtype,
                shape: port.shape.iter().enumerate().map(dim).collect(),
            }
        };
        let loaded = self.load_engines(gpu)?;
        let gpus: Vec<_> = trtforge_cuda::Driver::load()?
            .gpus()?
            .get(gpu)
            .iter()
            .map(ToString::to_string)
            .collect();
        let report = |engine: &Engine| -> crate::Result<_> {
            let steps = inspected_steps(&engine.describe(true)?).filter(|steps| !steps.is_empty());
            let problem = match &steps {
                None => Some("TensorRT's inspector lists none"),
                Some(steps) if steps.iter().all(|step| step.layer_type.is_empty()) => Some(
                    "the engine keeps only their names; inspect its model, or build it with details",
                ),
                Some(_) => None,
            };
            problem.inspect(|&problem| self.observer.notice(&Notice::NoKernels(problem.into())));
            let memory = engine.memory();
            Ok(EngineReport {
                inputs: engine.inputs().iter().map(port).collect(),
                outputs: engine.outputs().iter().map(port).collect(),
                gpus: gpus.clone(),
                weight_bytes: memory.weight_bytes,
                activation_bytes: memory.activation_bytes,
                ..EngineReport::default()
            }
            .with_steps(
                (&crate::session::profiles_of(engine)?, engine.state()),
                steps,
                &[],
            ))
        };
        let engines = loaded.iter().map(report).collect::<crate::Result<Vec<_>>>()?;
        Ok(InspectReport::new(Library::load()?.version.to_string(), engines, None))
    }
}
