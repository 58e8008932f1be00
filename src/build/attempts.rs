//! Builds every segment, and converts the model again when TensorRT's builder fails on one.

use std::time::Duration;

use trtforge_formats::check_unchanged;
use trtforge_layers::Release;
use trtforge_tensorrt::{Library, Product};

use super::engine::{BuiltEngine, PlanFile};
use crate::artifact::Origin;
use crate::artifact::stored::{self, Provider};
use crate::compile::Retry;
use crate::reports::{BuildReport, EngineReport, EngineTotals};
use crate::tokenizer::TextFiles;
use crate::{Artifact, Compiled, Error, Notice, Result};

pub(crate) fn installed_release() -> Result<Release> {
    Ok(match Library::load()?.version.product {
        Product::Rtx => Release::Rtx1_7,
        Product::Enterprise => Release::Enterprise11,
    })
}

impl Compiled {
    /// A plain engine that is not cached is built into `output`, if there is one.
    pub(super) fn build_artifact(&self, output: Option<PlanFile>) -> Result<Artifact> {
        let version = Library::load()?.version;
        let release = installed_release()?;
        let provider =
            if release == Release::Rtx1_7 { Provider::Rtx } else { Provider::Enterprise };
        let compiler = self.compiler.with_settings(|settings| settings.target.release = release);
        let (mut retry, has_fallback) = (Retry::default(), compiler.settings.fallback.is_some());
        let is_stripped = !compiler.settings.weights.is_in_plan();
        let is_in_onnx = has_fallback || is_stripped || self.text.has_tokenizer();
        let mut attempt = match release == self.compiler.settings.target.release {
            true => self.clone(),
            false => self.convert_again(&compiler, &retry)?,
        };
        if release == Release::Rtx1_7 && compiler.settings.builder.timing_cache.is_some() {
            let reason =
                "TensorRT-RTX times no kernels while it builds; its runtime cache keeps kernels";
            compiler.observer.notice(&Notice::NoEffect("the timing cache", reason));
        }
        let mut converting = Duration::ZERO;
        let engines = 'attempts: loop {
            converting += attempt.conversion_time;
            attempt.check_buildable()?;
            let mut engines = Vec::new();
            for segment in attempt.segments() {
                match attempt.build_engine(segment, output.filter(|_| !is_in_onnx))? {
                    Ok(engine) => engines.push(engine),
                    Err(rejected) => {
                        #[cfg(gpu)]
                        attempt.check_current_gpu(&rejected.reason)?;
                        let notice = if retry.is_plain {
                            let nodes = attempt.nodes_at_fault(segment, &rejected)?;
                            retry.move_out(nodes, rejected.reason, has_fallback)?
                        } else {
                            Notice::Retrying(rejected.reason)
                        };
                        compiler.observer.notice(&notice);
                        // Without the rejected nodes, the usual lowering gets another chance.
                        retry.is_plain = !retry.is_plain;
                        attempt = self.convert_again(&compiler, &retry)?;
                        continue 'attempts;
                    }
                }
            }
            break engines;
        };
        attempt
            .quantization_notices(&compiler.settings.target)
            .iter()
            .for_each(|notice| compiler.observer.notice(notice));
        let mut report = BuildReport {
            tensorrt: version.to_string(),
            plain_lowering: retry.is_plain,
            ..attempt.build_report(&engines, converting)
        };
        if compiler.settings.builder.list_kernels {
            if engines.iter().any(|engine| engine.log.steps().is_none()) {
                let reason = "this TensorRT's log has no list of them that trtforge can read";
                compiler.observer.notice(&Notice::NoKernels(reason.into()));
            }
            let pairs = attempt.segments().iter().zip(&engines);
            report.engines = pairs
                .map(|(segment, engine)| {
                    EngineReport::of_build(segment, &compiler.settings.target, &engine.log)
                })
                .collect();
            report.totals = EngineTotals::of(&report.engines);
        }
        let plans: Vec<_> = engines.into_iter().map(|engine| engine.plan).collect();
        let model = is_in_onnx.then(|| {
            let model =
                stored::with_engines(&attempt.partition, &plans, provider, &report.tensorrt);
            if has_fallback { model } else { stored::with_text(model, &self.text) }
        });
        // The weights that stay on ONNX Runtime were copied just now.
        check_unchanged(&self.model.files)?;
        Ok(Artifact {
            model: model.map(Into::into),
            origin: is_stripped.then(|| Origin::Built(attempt).into()),
            plans,
            report,
            sources: self.model.files.clone(),
            is_mapped: false,
            samples: [compiler.sample_files(), TextFiles::paths_beside(&self.model)].concat(),
            text: self.text.clone(),
            observer: compiler.observer,
        })
    }

    /// No node is to blame if the build is for a GPU that this TensorRT does not support.
    #[cfg(gpu)]
    fn check_current_gpu(&self, reason: &str) -> Result<()> {
        let target = &self.compiler.settings.target;
        let is_local = target.release != Release::Rtx1_7
            || target.gpus.iter().flatten().any(|&gpu| gpu == crate::Architecture::Current);
        match is_local.then(|| crate::requirements::unmet(target.current_gpu)).flatten() {
            Some(unmet) => {
                Err(Error::Unavailable(format!("{unmet}. TensorRT's builder says: {reason}")))
            }
            None => Ok(()),
        }
    }

    /// A partition must have an engine, and ONNX Runtime must be able to load its other nodes.
    fn check_buildable(&self) -> Result<()> {
        if self.segments().is_empty() {
            return Err(Error::NoEngine(self.partition().unwrap_or_default().into()));
        }
        stored::check_nodes_outside(&self.partition)
    }

    fn build_report(&self, engines: &[BuiltEngine], converting: Duration) -> BuildReport {
        BuildReport {
            convert_s: (converting + engines.iter().map(|engine| engine.times.define).sum())
                .as_secs_f64(),
            build_s: engines
                .iter()
                .map(|engine| engine.times.build)
                .sum::<Duration>()
                .as_secs_f64(),
            layers: self.segments().iter().map(|segment| segment.network.layers.len()).sum(),
            cached: engines.iter().all(|engine| engine.is_cached),
            engine_bytes: engines.iter().map(|engine| engine.plan.len() as u64).sum(),
            retyped: self.retyped_ports(),
            partition: self.partition(),
            ..BuildReport::default()
        }
    }
}

impl Retry {
    /// Fails unless fallback can take a node that it has not taken yet.
    fn move_out(
        &mut self,
        nodes: Vec<String>,
        reason: String,
        has_fallback: bool,
    ) -> Result<Notice> {
        let is_new = |node: &String| self.rejected.iter().all(|(known, _)| known != node);
        if !has_fallback || !nodes.iter().any(is_new) {
            return Err(Error::Rejected { nodes, reason, can_fall_back: !has_fallback });
        }
        self.rejected.extend(nodes.iter().map(|node| (node.clone(), reason.clone())));
        Ok(Notice::MovedOut(nodes))
    }
}
