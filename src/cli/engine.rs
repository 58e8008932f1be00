//! From a model file to an engine's plan, with the time that each half takes.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use trtforge_fallback::{Plan, Request, Segment, bisect, named_in};
use trtforge_layers::Network;
use trtforge_runtime::EngineCache;
use trtforge_tensorrt::{BuildOptions, Error, Library, Session, Target};

use super::precision::Precision;
use super::progress::Bars;
use super::terminal::note;
use super::{Environment, cache, model, split};
use crate::{Compiled, Model, Profile, Unbounded};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The engine is for any machine.
    Shipping,
    /// It is for this machine's GPU, and may be profiled there.
    Running,
}

#[derive(Default)]
pub struct Times {
    /// Reading and converting the model, and handing every layer to TensorRT.
    pub convert: Duration,
    pub build: Duration,
    pub is_cached: bool,
}

/// TensorRT's builder failed on these nodes.
#[derive(Debug, thiserror::Error)]
#[error("TensorRT's builder fails at node `{}`: {reason}", .nodes.join("`, `"))]
struct Rejected {
    nodes: Vec<Arc<str>>,
    reason: String,
}

/// A converted model that TensorRT has not seen yet.
pub struct Job<'e> {
    pub compiled: Compiled,
    environment: &'e Environment,
    cache: Option<EngineCache>,
    options: BuildOptions,
    converting: Duration,
}

impl<'e> Job<'e> {
    /// The model's faults are reported before TensorRT's absence, since they need no library.
    pub fn start(
        args: &model::Args,
        purpose: Purpose,
        environment: &'e Environment,
    ) -> Result<Self> {
        let start = Instant::now();
        let model = args.read(environment)?;
        let compiled =
            args.compile(&model, args.profile(&model, Unbounded::Refuse)?, environment)?;
        let converting = start.elapsed();
        Ok(Self { converting, ..Self::of(compiled, args, purpose, environment)? })
    }

    pub fn of(
        compiled: Compiled,
        args: &model::Args,
        purpose: Purpose,
        environment: &'e Environment,
    ) -> Result<Self> {
        ensure!(
            args.builder.targets.len() == 1 || !args.builder.targets.contains(&None),
            "the target `default` cannot be combined with others"
        );
        let is_local = purpose == Purpose::Running;
        let options = BuildOptions {
            tf32: args.precision.level == Precision::Tf32 || args.precision.adds_tf32,
            workspace_bytes: args.builder.workspace_bytes,
            optimization_level: args.builder.optimization_level,
            targets: if is_local && args.builder.targets.is_empty() {
                vec![Target::Current]
            } else {
                args.builder.targets.iter().flatten().copied().collect()
            },
            detailed: is_local || environment.is_tracing(),
            ..crate::build_options(&compiled)
        };
        Ok(Self {
            cache: args.cache.cache(),
            environment,
            compiled,
            options,
            converting: Duration::ZERO,
        })
    }

    pub fn build(self, plan: &mut (dyn Write + Send)) -> Result<(Compiled, Times)> {
        let (library, start) = (Library::load()?, Instant::now());
        let key = || cache::key(&self.compiled.network, &self.options, library);
        let times = match self.cache.as_ref().and_then(|cache| Some((cache, key()?))) {
            None => self.run_builder(plan)?,
            Some((cache, key)) if let Some(cached) = cache.get(key) => {
                plan.write_all(&cached).map_err(Error::Write)?;
                Times { convert: self.converting, build: start.elapsed(), is_cached: true }
            }
            Some((cache, key)) => {
                let mut recorder = cache.record(key, plan);
                let times = self.run_builder(&mut recorder)?;
                if let Err(error) = recorder.finish() {
                    note(format_args!(
                        "note: the engine is not cached in {}: {error}",
                        cache.folder.display()
                    ));
                }
                times
            }
        };
        Ok((self.compiled, times))
    }

    fn run_builder(&self, plan: &mut (dyn Write + Send)) -> Result<Times> {
        let (session, start) = (Session::new(self.environment.logger.clone())?, Instant::now());
        let definition =
            self.environment.measure("convert", || session.define(&self.compiled.network))?;
        let convert = self.converting + start.elapsed();
        let (bars, start) = (Bars::until_interrupted()?, Instant::now());
        let built =
            self.environment.measure("build", || definition.build(&self.options, &bars, plan));
        let times = Times { convert, build: start.elapsed(), is_cached: false };
        drop(definition);
        if let Err(Error::Build(reason)) = &built {
            let nodes = culprits(&self.compiled.network, reason, &self.options, &bars)?;
            ensure!(
                nodes.is_empty(),
                Rejected { nodes, reason: reason.split_whitespace().collect::<Vec<_>>().join(" ") }
            );
        }
        Ok(built.map(|()| times)?)
    }
}

/// The nodes that TensorRT's message names or, failing that, the one that bisection finds.
fn culprits(
    network: &Network,
    message: &str,
    options: &BuildOptions,
    bars: &Bars,
) -> Result<Vec<Arc<str>>> {
    let named = named_in(message, network);
    if !named.is_empty() {
        return Ok(named);
    }
    let builds = |part: &Network| {
        let session = Session::new(Arc::new(|_, _: &str| {}))?;
        match session
            .define(part)
            .and_then(|definition| definition.build(options, bars, &mut std::io::sink()))
        {
            Err(Error::Cancelled) => Err(Error::Cancelled),
            built => Ok(built.is_ok()),
        }
    };
    Ok(bisect(network, builds)?.into_iter().collect())
}

/// A split model with an engine for each segment.
pub struct Built {
    pub plan: Plan,
    pub engines: Vec<Bytes>,
    pub times: Times,
}

impl Built {
    /// Nodes that the builder fails on leave TensorRT, and the model is split again.
    pub fn new(
        model: &Model,
        profile: &Profile,
        mut request: Request,
        args: &model::Args,
        purpose: Purpose,
        environment: &Environment,
    ) -> Result<Self> {
        let mut times = Times { is_cached: true, ..Times::default() };
        loop {
            let start = Instant::now();
            let plan = split::plan(model, profile.clone(), &request, args, environment)?;
            times.convert += start.elapsed();
            let build = |segment: &Segment| -> Result<Bytes> {
                let mut engine = Vec::new();
                let (_, own) = Job::of(segment.compiled.clone(), args, purpose, environment)?
                    .build(&mut engine)?;
                (times.convert, times.build) =
                    (times.convert + own.convert, times.build + own.build);
                times.is_cached &= own.is_cached;
                Ok(engine.into())
            };
            let rejected: Rejected = match plan.segments.iter().map(build).collect() {
                Ok(engines) => return Ok(Self { plan, engines, times }),
                Err(error) => error.downcast()?,
            };
            let is_new =
                |node: &Arc<str>| request.rejected.iter().all(|(known, _)| **known != **node);
            ensure!(rejected.nodes.iter().any(is_new), rejected);
            let reason = format!("TensorRT's builder fails on it: {}", rejected.reason);
            request
                .rejected
                .extend(rejected.nodes.iter().map(|node| (node.to_string(), reason.clone())));
        }
    }
}
