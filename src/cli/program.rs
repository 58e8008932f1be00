//! A model that is ready to run: whole or split, on the evaluator or on the GPU.

use std::path::Path;

use anyhow::{Result, ensure};
use bytes::Bytes;
use trtforge_fallback::{Executor, Plan, Request, is_saved, saved_engines, standing_for};

use super::terminal::note;
use super::{Environment, model, split};
use crate::{Compiled, Model, Profile, Tensor};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Device {
    /// Evaluate the network that `build` gives TensorRT; needs no library
    Cpu,
    /// Build the engine, or load a saved one, and run it on the first GPU
    Gpu,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[cfg(gpu)]
    #[command(flatten)]
    pub gpu: super::gpu::Args,
}

pub struct Setup<'s> {
    model: &'s model::Args,
    environment: &'s Environment,
    #[cfg(gpu)]
    gpu: Option<(&'s super::gpu::Args, std::sync::Arc<trtforge_cuda::CudaContext>)>,
    device: Device,
}

impl Args {
    /// A missing GPU is reported before any work is done.
    pub fn setup<'s>(
        &'s self,
        model: &'s model::Args,
        device: Device,
        environment: &'s Environment,
    ) -> Result<Setup<'s>> {
        #[cfg(not(gpu))]
        ensure!(device == Device::Cpu, super::no_gpu());
        Ok(Setup {
            model,
            environment,
            #[cfg(gpu)]
            gpu: (device == Device::Gpu)
                .then(super::gpu::open)
                .transpose()?
                .map(|gpu| (&self.gpu, gpu)),
            device,
        })
    }
}

pub struct Program {
    /// With a node for each segment.
    pub outer: Model,
    pub profile: Profile,
    /// Empty for a saved model.
    segments: Vec<Compiled>,
    /// Empty on the CPU.
    #[cfg_attr(not(feature = "tensorrt"), expect(dead_code))]
    pub engines: Vec<Bytes>,
    explanation: Vec<String>,
}

impl Program {
    pub fn new(model: &Model, profile: Profile, setup: &Setup) -> Result<Self> {
        Self::with_request(model, profile, setup.model.request(model)?, setup)
    }

    /// For a part of the model, which may lack nodes and lengths that the options name.
    pub fn of_part(part: &Model, profile: Profile, setup: &Setup) -> Result<Self> {
        Self::with_request(
            part,
            profile,
            Request { is_partial: true, ..setup.model.request(part)? },
            setup,
        )
    }

    fn with_request(
        model: &Model,
        profile: Profile,
        request: Request,
        setup: &Setup,
    ) -> Result<Self> {
        let (args, environment) = (setup.model, setup.environment);
        if is_saved(model) {
            ensure!(
                setup.device == Device::Gpu,
                "{} holds TensorRT engines, which run only on a GPU; on the CPU, run its source with --fallback",
                args.path.display()
            );
            return Self::saved(model.clone(), profile, &args.path);
        }
        #[cfg(gpu)]
        if setup.device == Device::Gpu {
            use super::engine::{Built, Job, Purpose::Running};
            if args.fallback {
                let built = Built::new(model, &profile, request, args, Running, environment)?;
                return Ok(Self::split(built.plan, built.engines));
            }
            let mut engine = Vec::new();
            let job =
                Job::of(args.compile(model, profile, environment)?, args, Running, environment)?;
            let (compiled, _) = job.build(&mut engine)?;
            return Ok(Self::whole(compiled, vec![engine.into()]));
        }
        Ok(match args.fallback {
            true => {
                Self::split(split::plan(model, profile, &request, args, environment)?, Vec::new())
            }
            false => Self::whole(args.compile(model, profile, environment)?, Vec::new()),
        })
    }

    fn whole(compiled: Compiled, engines: Vec<Bytes>) -> Self {
        let (outer, profile) = (standing_for(&compiled), compiled.profile.clone());
        Self { outer, profile, segments: vec![compiled], engines, explanation: Vec::new() }
    }

    pub fn split(plan: Plan, engines: Vec<Bytes>) -> Self {
        let explanation = split::explanation(&plan);
        let segments = plan.segments.into_iter().map(|segment| segment.compiled).collect();
        Self { outer: plan.outer, profile: plan.profile, segments, engines, explanation }
    }

    pub fn saved(outer: Model, profile: Profile, path: &Path) -> Result<Self> {
        let engines = saved_engines(&outer, path)?;
        Ok(Self { outer, profile, segments: Vec::new(), engines, explanation: Vec::new() })
    }

    /// Tells what left TensorRT.
    pub fn explain(&self) {
        self.explanation.iter().for_each(note);
    }

    pub fn run(&self, inputs: &[Tensor], setup: &Setup) -> Result<Vec<Tensor>> {
        self.profile.check(inputs)?;
        let environment = setup.environment;
        Executor::new(&self.outer).run(inputs, |number, inputs| {
            #[cfg(gpu)]
            if let Some((args, gpu)) = &setup.gpu {
                let engine = args.load(&self.engines[number], gpu.clone(), environment)?;
                return self.through_engine(number, &engine, inputs, |inputs| {
                    args.run_once(&engine, inputs, environment)
                });
            }
            Ok(environment.measure("run", || self.segments[number].run_on_cpu(inputs))?)
        })
    }

    /// Takes and gives a segment's tensors as its node has them, while `run` does as its engine does.
    #[cfg(gpu)]
    pub fn through_engine(
        &self,
        number: usize,
        engine: &trtforge_tensorrt::Engine,
        inputs: &[Tensor],
        run: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        if let Some(compiled) = self.segments.get(number) {
            return Ok(compiled.model_outputs(&run(&compiled.engine_inputs(inputs)?)?));
        }
        // A saved node's values have the names of its engine's ports, in any order.
        let node =
            trtforge_fallback::segment_nodes(&self.outer).nth(number).expect("it is running");
        let [reads, writes] = [node.reads().collect::<Vec<_>>(), node.writes().collect()]
            .map(|ids| self.outer.names(&ids));
        let [takes, gives] = [engine.inputs(), engine.outputs()]
            .map(|ports| ports.iter().map(|port| port.name.as_str()).collect::<Vec<_>>());
        let reorder = |tensors: &[Tensor], from: &[&str], to: &[&str]| -> Result<Vec<Tensor>> {
            let pick = |name: &&str| match from.iter().position(|own| own == name) {
                Some(index) => Ok(tensors[index].clone()),
                None => {
                    anyhow::bail!("node `{}` and its engine do not both have `{name}`", node.name)
                }
            };
            to.iter().map(pick).collect()
        };
        reorder(&run(&reorder(inputs, &reads, &takes)?)?, &gives, &writes)
    }
}
