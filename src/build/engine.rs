//! One segment's engine, from the cache or from TensorRT's builder.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;
use std::time::Instant;

use bytes::Bytes;
use trtforge_formats::{check_unchanged, is_plan, map_private_file};
use trtforge_layers::Network;
use trtforge_tensorrt::{self as tensorrt, BuildLog, BuildOptions, Library, Product, ShapeRange};

use super::blame;
use super::worker::{self, Built, Failure, Times};
use crate::cache::{Cache, CacheKey};
use crate::files::read_if_present;
use crate::{
    Compiled, Error, Input, Notice, Observer, OutputFile, Precision, Profile, Range, Result,
    Segment, Settings,
};

pub(super) struct BuiltEngine {
    pub plan: Bytes,
    pub times: Times,
    pub is_cached: bool,
    pub log: BuildLog,
}

/// TensorRT's builder fails on a network, or dies, and lacks neither memory nor workspace.
pub(super) struct Rejection {
    /// Set if TensorRT refused one of this node's layers outright.
    node: Option<String>,
    pub reason: String,
}

/// A file that the builder writes a plan straight into, and the path that it will have.
#[derive(Clone, Copy)]
pub(super) struct PlanFile<'f> {
    pub file: &'f File,
    pub path: &'f Path,
}

impl Segment {
    /// The options with which TensorRT builds this segment.
    pub fn build_options(&self, settings: &Settings) -> BuildOptions {
        let range = |input: &Input| {
            let Range { min, opt, max, .. } = input.range();
            let values = input.value_range().map(|range| [range.min.0, range.opt.0, range.max.0]);
            ShapeRange { input: input.name.clone(), min: min.0, opt: opt.0, max: max.0, values }
        };
        let ranges = |profile: &Profile| {
            let inputs = profile.inputs.iter().zip(&self.profiles.span.inputs);
            let varying = inputs.filter(|(_, span)| span.is_dynamic() || !span.values.is_empty());
            varying.map(|(input, _)| range(input)).collect()
        };
        BuildOptions {
            profiles: self.profiles.each().iter().map(ranges).collect(),
            tf32: settings.precision == Precision::Tf32 || settings.builder.tf32,
            workspace_bytes: settings.builder.workspace_bytes,
            optimization_level: settings.builder.optimization_level,
            targets: settings.target.gpus.clone().unwrap_or_default(),
            // TensorRT logs the kernels only in a detailed build.
            detailed: settings.builder.keep_node_names
                || (settings.builder.list_kernels && !settings.builder.hide_layer_names),
            hide_layer_names: settings.builder.hide_layer_names,
            excluded_tactics: settings.builder.excluded_tactics.clone(),
            timing_cache: None,
        }
    }
}

impl Compiled {
    /// With no `output`, the plan is held in memory. A cached plan is not written to `output`.
    pub(super) fn build_engine(
        &self,
        segment: &Segment,
        output: Option<PlanFile>,
    ) -> Result<std::result::Result<BuiltEngine, Rejection>> {
        let (settings, observer) = (&*self.compiler.settings, &*self.compiler.observer);
        let (options, library, start) =
            (segment.build_options(settings), Library::load()?, Instant::now());
        let (gpu, network) = (settings.target.current_gpu, &self.for_builder(&segment.network).0);
        let not_cached = |cache: &Cache, error: io::Error| {
            observer.notice(&Notice::NotCached(cache.folder.to_owned(), error.to_string()));
        };
        let key = || CacheKey::of_engine(network, &options, gpu, library);
        let cache = Cache::of(&settings.cache).and_then(|cache| Some((cache, key()?)));
        let cached = cache.as_ref().and_then(|(cache, key)| {
            let log =
                if options.detailed { cache.get_value(key.of_log())? } else { BuildLog::default() };
            Some((cache.get(*key).filter(|plan| is_plan(plan))?, log))
        });
        if let Some((plan, log)) = cached {
            check_unchanged(&self.model.files)?;
            let times = Times { build: start.elapsed(), ..Times::default() };
            return Ok(Ok(BuiltEngine { plan, times, is_cached: true, log }));
        }
        let cache = cache.filter(|(cache, _)| {
            cache.create_folder().map_err(|error| not_cached(cache, error)).is_ok()
        });

        let unwritten = |error| match output {
            Some(output) => Error::write(output.path, error),
            None => tensorrt::Error::Write(error).into(),
        };
        let mut file = output
            .map_or_else(worker::memory_file, |output| output.file.try_clone())
            .map_err(unwritten)?;
        // An earlier attempt may have written a part of a plan.
        file.set_len(0).and_then(|()| file.rewind()).map_err(unwritten)?;
        let timing_cache = settings
            .builder
            .timing_cache
            .as_deref()
            .filter(|_| library.version.product != Product::Rtx);
        let options = BuildOptions {
            timing_cache: timing_cache.map(read_if_present).transpose()?,
            ..options
        };
        let beside = output
            .and_then(|output| Some(std::path::absolute(output.path).ok()?.parent()?.to_owned()));
        let outcome =
            worker::build(network, &options, gpu, Some(&file), beside.as_deref(), observer)?;
        // Otherwise the plan could hold other weights than the key stands for.
        check_unchanged(&self.model.files)?;
        let Built { times, timings, log, plan_bytes } = match outcome {
            Ok(built) => built,
            Err(Failure::Write(code)) => return Err(unwritten(io::Error::from_raw_os_error(code))),
            Err(failure) => return rejection(failure).map(Err),
        };
        if let Some((path, timings)) = timing_cache.zip(timings) {
            OutputFile::write(path, &[timings])?;
        }
        let plan = map_private_file(&file).map_err(unwritten)?;
        if plan.len() as u64 != plan_bytes || !is_plan(&plan) {
            let problem = format!(
                "the builder wrote {plan_bytes} bytes, and the {} that arrived are no whole engine",
                plan.len()
            );
            return Err(unwritten(io::Error::other(problem)));
        }
        if let Some((cache, key)) = cache {
            let put_log =
                |()| if options.detailed { cache.put_value(key.of_log(), &log) } else { Ok(()) };
            cache
                .put(key, &plan)
                .and_then(put_log)
                .unwrap_or_else(|error| not_cached(&cache, error));
        }
        Ok(Ok(BuiltEngine { plan, times, is_cached: false, log }))
    }

    /// The nodes that TensorRT's words name or, failing that, the first at which the build fails.
    pub(super) fn nodes_at_fault(
        &self,
        segment: &Segment,
        rejected: &Rejection,
    ) -> Result<Vec<String>> {
        let named = blame::named_in(&rejected.reason, &segment.network)
            .into_iter()
            .map(|node| node.to_string());
        let named: Vec<_> = rejected.node.clone().into_iter().chain(named).collect();
        if !named.is_empty() {
            return Ok(named);
        }
        let (options, observer) =
            (segment.build_options(&self.compiler.settings), Quiet(&*self.compiler.observer));
        let gpu = self.compiler.settings.target.current_gpu;
        let builds = |prefix: &Network| match worker::build(
            &self.for_builder(prefix).0,
            &options,
            gpu,
            None,
            None,
            &observer,
        )? {
            Ok(_) => Ok(true),
            Err(failure) => rejection(failure).map(|_| false),
        };
        Ok(blame::bisect(&segment.network, builds)?.iter().map(ToString::to_string).collect())
    }
}

/// Any other failure is an error that no node is to blame for.
fn rejection(failure: Failure) -> Result<Rejection> {
    let one_line = |text: String| text.split_whitespace().collect::<Vec<_>>().join(" ");
    Err(match failure {
        Failure::Rejected { node, reason } => {
            return Ok(Rejection { node, reason: one_line(reason) });
        }
        Failure::OutOfMemory(reason) => tensorrt::Error::OutOfMemory(one_line(reason)).into(),
        Failure::Workspace(reason) => tensorrt::Error::Workspace(one_line(reason)).into(),
        Failure::Write(code) => tensorrt::Error::Write(io::Error::from_raw_os_error(code)).into(),
        Failure::Unable(reason) => Error::Unavailable(reason),
    })
}

/// For trial builds, whose errors would only repeat the first.
struct Quiet<'o>(&'o dyn Observer);

impl Observer for Quiet<'_> {
    fn logger(&self) -> std::sync::Arc<dyn trtforge_logger::Logger> {
        std::sync::Arc::new(|_, _: &str| {})
    }

    fn progress(&self, progress: crate::Progress) {
        self.0.progress(progress);
    }

    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}
