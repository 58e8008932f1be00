//! A session's engines on a GPU, each with one execution context.

use std::sync::Arc;

use trtforge_cuda::{CallerContext, CudaContext, ForeignStream};
use trtforge_graph::{Model, Node};
use trtforge_profiler::cost;
use trtforge_tensor::Tensor;
use trtforge_tensorrt::{
    Allocate, ContextOptions, Engine, EnginePort, Operand, Runner, Step, StepTimes,
};

use super::runtime_cache::RuntimeCache;
use super::{SessionSettings, StepSettings};
use crate::partition::segment_nodes;
use crate::{Error, Observer, Result, Stage};

/// `None` after the context's options have changed.
type CurrentRunner<'e> = Option<Runner<'e>>;

self_cell::self_cell! {
    struct EngineWithRunner {
        owner: Engine,
        #[covariant]
        dependent: CurrentRunner,
    }
}

struct LoadedEngine {
    cell: EngineWithRunner,
    /// For each of the engine's inputs, its position among those of the segment's node.
    input_order: Vec<usize>,
    /// For each of the node's outputs, its position among the engine's.
    output_order: Vec<usize>,
}

pub(super) struct Engines {
    each: Vec<LoadedEngine>,
    options: ContextOptions,
    runtime_cache: Option<RuntimeCache>,
    /// Whether a failed refit has left a mix of old and new weights.
    pub is_spoiled: bool,
    /// While this is set, each engine's run is timed so, and its times are added to the list.
    pub step_times: Option<(StepSettings, Vec<StepTimes>)>,
}

pub(super) fn names(ports: &[EnginePort]) -> Vec<&str> {
    ports.iter().map(|port| port.name.as_str()).collect()
}

impl LoadedEngine {
    /// A stored node's values have the names of its engine's inputs and outputs, in any order.
    fn new(engine: Engine, model: &Model, node: &Node) -> Result<Self> {
        let missing = |name: &str| {
            Error::Partition(format!(
                "node `{}` and its engine do not both have `{name}`",
                node.name
            ))
        };
        let positions = |wanted: &[&str], among: &[&str]| -> Result<Vec<usize>> {
            let position = |name: &&str| {
                among.iter().position(|other| other == name).ok_or_else(|| missing(name))
            };
            wanted.iter().map(position).collect()
        };
        let [reads, writes] = [node.reads().collect::<Vec<_>>(), node.writes().collect()]
            .map(|ids| model.names(&ids));
        Ok(Self {
            input_order: positions(&names(engine.inputs()), &reads)?,
            output_order: positions(&writes, &names(engine.outputs()))?,
            cell: EngineWithRunner::new(engine, |_| None),
        })
    }
}

/// Adds one inference to the costs of the stage `run`. Its buffers are allocated already.
pub(super) fn measured_run(
    runner: &mut Runner,
    with_transfers: bool,
    observer: &dyn Observer,
) -> Result<()> {
    let context = cost::Context { stream: Some(runner.context().stream().clone()) };
    Ok(observer.measure_queued(Stage::Run, &context, |queued| {
        runner.run_steps(with_transfers, |step| {
            if step == Step::Download {
                queued();
            }
        })
    })?)
}

impl Engines {
    /// `engines` are those of the model's segments, in order.
    pub fn new(
        mut engines: Vec<Engine>,
        model: &Model,
        settings: SessionSettings,
        observer: &dyn Observer,
    ) -> Result<Self> {
        let load_cache = |path| RuntimeCache::load(path, &mut engines, observer);
        let runtime_cache = settings.runtime_cache.map(load_cache).transpose()?.flatten();
        let options = ContextOptions {
            cuda_graph: settings.cuda_graph,
            time_layers: settings.time_layers,
            detailed_markers: settings.detailed_markers,
            // Otherwise a short run would end before it had any kernel to keep.
            specialize_eagerly: runtime_cache.is_some(),
            stream: None,
        };
        let each = engines.into_iter().zip(segment_nodes(model));
        let each = each
            .map(|(engine, node)| LoadedEngine::new(engine, model, node))
            .collect::<Result<_>>()?;
        let mut engines =
            Self { each, options, runtime_cache, is_spoiled: false, step_times: None };
        (0..engines.len()).try_for_each(|number| engines.with_runner(number, |_| Ok(())))?;
        Ok(engines)
    }

    pub fn len(&self) -> usize {
        self.each.len()
    }

    pub fn times_layers(&self) -> bool {
        self.options.time_layers
    }

    /// Makes the contexts fit for timing: they compile a shape's kernels before they first run it.
    pub fn prepare_for_timing(&mut self, time_layers: bool) {
        if !self.options.specialize_eagerly || self.options.time_layers != time_layers {
            (self.options.specialize_eagerly, self.options.time_layers) = (true, time_layers);
            for engine in &mut self.each {
                engine.cell.with_dependent_mut(|_, runner| *runner = None);
            }
        }
    }

    pub fn with_runner<T>(
        &mut self,
        number: usize,
        work: impl FnOnce(&mut Runner) -> Result<T>,
    ) -> Result<T> {
        if self.is_spoiled {
            return Err(Error::Refit(
                "a refit has failed, so the session needs another before it runs".into(),
            ));
        }
        let _caller = CallerContext::enter(self.gpu())?;
        self.each[number].cell.with_dependent_mut(|engine, current| match current {
            Some(runner) => work(runner),
            None => work(current.insert(Runner::new(engine.context(&self.options)?))),
        })
    }

    /// Takes and gives the tensors of the segment's node. With `only`, no other output leaves the GPU.
    pub fn run(
        &mut self,
        number: usize,
        inputs: &[Tensor],
        only: Option<usize>,
        observer: &dyn Observer,
    ) -> Result<Vec<Tensor>> {
        let _span = tracing::debug_span!("run engine").entered();
        let engine = &self.each[number];
        let ports = engine.input_order.iter().zip(engine.cell.borrow_owner().inputs());
        let named = ports.clone().map(|(&position, port)| (&*port.name, &inputs[position]));
        let named = named.filter(|(name, _)| !engine.cell.borrow_owner().state().hides(name));
        let only = only.map(|position| engine.output_order[position]);
        // Timing takes any values.
        let is_checked = self.step_times.is_none()
            && engine.cell.borrow_owner().assumptions().check_inputs(named)?;
        let inputs: Vec<_> =
            ports.map(|(&position, port)| inputs[position].cast(port.dtype)).collect();
        let sleeps = self.step_times.as_ref().map(|(settings, _)| settings.sleeps);
        let (times, outputs) = self.with_runner(number, |runner| {
            runner.load(&inputs)?;
            let count = runner.context().engine().outputs().len();
            (0..count)
                .filter(|&at| only.is_some_and(|only| only != at))
                .for_each(|at| runner.skip_download(at));
            let times = match sleeps {
                Some(sleeps) => Some(runner.time_steps(true, sleeps)?),
                None => measured_run(runner, true, observer).map(|()| None)?,
            };
            Ok((times, runner.outputs()?))
        })?;
        self.step_times.iter_mut().for_each(|(_, all)| all.extend(times));
        let engine = self.each[number].cell.borrow_owner();
        let named = names(engine.outputs()).into_iter().zip(&outputs);
        engine.assumptions().check_outputs(named.filter(|_| is_checked && only.is_none()))?;
        Ok(self.each[number]
            .output_order
            .iter()
            .map(|&position| outputs[position].clone())
            .collect())
    }

    /// For a model that is one engine. Gives the shapes of the outputs that hold state.
    #[expect(unsafe_code)]
    pub unsafe fn run_into(
        &mut self,
        inputs: Vec<Operand>,
        stream: ForeignStream,
        allocate: Allocate,
    ) -> Result<Vec<Tensor>> {
        let engine = &self.each[0];
        let ports = engine.input_order.iter().zip(engine.cell.borrow_owner().inputs());
        let on_host = ports.clone().filter_map(|(&position, port)| match &inputs[position] {
            Operand::Host(tensor) => Some((&*port.name, tensor)),
            Operand::Device { .. } => None,
        });
        let on_host = on_host.filter(|(name, _)| !engine.cell.borrow_owner().state().hides(name));
        engine.cell.borrow_owner().assumptions().check_inputs(on_host)?;
        let ordered = ports.map(|(&position, port)| match &inputs[position] {
            Operand::Host(tensor) => Operand::Host(tensor.cast(port.dtype)),
            on_device => on_device.clone(),
        });
        let (ordered, output_order) = (ordered.collect::<Vec<_>>(), engine.output_order.clone());
        // Outputs that only the engine has come after the model's.
        let allocate = &mut |index, dtype, shape: &[usize]| {
            let position = output_order.iter().position(|&of_engine| of_engine == index);
            allocate(position.unwrap_or(output_order.len() + index), dtype, shape)
        };
        self.with_runner(0, |runner| {
            // SAFETY: the caller vouches for the operands.
            unsafe { runner.run_into(&ordered, stream, allocate) }?;
            let (context, engine) = (runner.context(), runner.context().engine());
            let shape = |&at: &usize| {
                let shape = context.shape(engine.inputs().len() + at).unwrap_or_default();
                Tensor::deferred_zeros(engine.outputs()[at].dtype, shape)
            };
            Ok(output_order
                .iter()
                .filter(|_| !engine.state().carried.is_empty())
                .map(shape)
                .collect())
        })
    }

    fn gpu(&self) -> &Arc<CudaContext> {
        self.each[0].cell.borrow_owner().gpu()
    }

    pub fn engines(&self) -> impl Iterator<Item = &Engine> {
        self.each.iter().map(|engine| engine.cell.borrow_owner())
    }

    pub fn describe(&self, as_json: bool) -> Result<Vec<String>> {
        self.engines().map(|engine| Ok(engine.describe(as_json)?)).collect()
    }

    pub fn save_runtime_cache(&self) -> Result<()> {
        self.runtime_cache.as_ref().map_or(Ok(()), |cache| cache.save(self.engines()))
    }
}
