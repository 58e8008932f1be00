//! A model that is ready to run: on the CPU evaluator, or with its engines loaded on a GPU.

#[cfg(gpu)]
mod engines;
#[cfg(gpu)]
mod load;
#[cfg(gpu)]
mod on_device;
mod refit;
#[cfg(gpu)]
mod runtime_cache;
mod state;
mod timings;

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trtforge_eval::Evaluator;
use trtforge_formats::{Direction, check_unchanged};
use trtforge_graph::SourceFile;
use trtforge_tensor::{DType, Tensor};

#[cfg(gpu)]
pub(crate) use load::profiles_of;
use state::{Memory, greedy};
pub use timings::{BenchSettings, Inference, LayerTimes, StepSettings, Timings};

use crate::files::{pin, read_assigned};
use crate::partition::{Executor, Partition};
use crate::shapes::Unbounded;
use crate::{Artifact, Compiled, Error, Notice, Observer, Profiles, Result, ShapeOptions, Stage};
#[cfg(gpu)]
use {
    crate::Input,
    crate::error::bad_inputs,
    trtforge_cuda::ForeignStream,
    trtforge_tensorrt::{Allocate, Operand},
};

/// Where the segments run. The other nodes run on ONNX Runtime, on the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    /// trtforge's evaluator, on the network that TensorRT would get. It needs no library.
    #[default]
    Cpu,
    /// The engines, on the GPU with this number among those that `CUDA_VISIBLE_DEVICES` allows.
    Gpu(usize),
}

impl Device {
    /// Fails if this machine lacks the device.
    pub fn check(self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            #[cfg(gpu)]
            Self::Gpu(number) => Ok(trtforge_cuda::on_gpu(number, |_| ())?),
            #[cfg(not(gpu))]
            Self::Gpu(_) => Err(Error::no_gpu()),
        }
    }
}

/// How a session runs. A [`Device`] converts to this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SessionSettings {
    /// Where the segments run.
    pub device: Device,
    /// Launches each engine's repeated runs as one CUDA graph.
    pub cuda_graph: bool,
    /// Times each layer for the profiler `tensorrt`, which makes every run slower.
    pub time_layers: bool,
    /// Keeps the details of a detailed engine in its NVTX markers, which makes each launch slower.
    pub detailed_markers: bool,
    /// A file with the kernels that TensorRT-RTX compiled in an earlier session; see
    /// [`Session::save_runtime_cache`]. With one, a run waits until its shapes' kernels are compiled.
    pub runtime_cache: Option<PathBuf>,
}

impl From<Device> for SessionSettings {
    fn from(device: Device) -> Self {
        Self { device, ..Self::default() }
    }
}

/// Runs one model any number of times. It can move between threads.
pub struct Session {
    executor: Executor,
    segments: Segments,
    /// With the inputs that hold state.
    profiles: Profiles,
    /// Each output's name and, unless the engine decides it, its type.
    outputs: Vec<(String, Option<DType>)>,
    memory: Option<Memory>,
    /// The model whose weights a stripped engine has.
    origin: Option<Compiled>,
    /// The files that are still mapped.
    sources: Vec<SourceFile>,
    observer: Arc<dyn Observer>,
}

enum Segments {
    /// With an evaluator for each segment.
    Evaluated(Arc<Partition>, Vec<Evaluator<'static>>),
    #[cfg(gpu)]
    Loaded(engines::Engines),
}

impl Compiled {
    /// On a GPU this builds the engines first: for that GPU, unless the target names others.
    /// Inputs and outputs have the model's types, even where the engine's are wider.
    pub fn session(&self, settings: impl Into<SessionSettings>) -> Result<Session> {
        let settings: SessionSettings = settings.into();
        settings.device.check()?;
        if let Device::Gpu(number) = settings.device {
            return self.session_of(&self.for_gpu(number).build()?, settings);
        }
        if settings.runtime_cache.is_some() {
            let notice = Notice::NoEffect("the runtime cache", "nothing runs on a GPU");
            self.compiler.observer.notice(&notice);
        }
        let evaluators = self
            .segments()
            .iter()
            .map(|segment| Evaluator::new(Cow::Owned(segment.network.clone())));
        Ok(Session {
            executor: Executor::new(self.partition.outer.clone()),
            segments: Segments::Evaluated(self.partition.clone(), evaluators.collect()),
            memory: Memory::new(self.state(), self.session_profiles()),
            profiles: self.session_profiles().clone(),
            outputs: self.output_types(),
            origin: (!self.compiler.settings.weights.is_in_plan()).then(|| self.clone()),
            sources: self.model.files.clone(),
            observer: self.compiler.observer.clone(),
        })
    }

    /// For an artifact that this model has built.
    pub(crate) fn session_of(
        &self,
        artifact: &Artifact,
        settings: SessionSettings,
    ) -> Result<Session> {
        let (profiles, outputs) = (self.session_profiles().clone(), self.output_types());
        let memory = Memory::new(self.state(), &profiles);
        Ok(Session { profiles, outputs, memory, ..artifact.session(settings)? })
    }

    /// A decoder's step has other inputs than its model.
    fn session_profiles(&self) -> &Profiles {
        if self.partition.is_whole { &self.segments()[0].profiles } else { &self.profiles }
    }

    fn output_types(&self) -> Vec<(String, Option<DType>)> {
        if self.partition.is_whole {
            let outputs = self.segments()[0].outputs.iter();
            return outputs.map(|output| (output.name.clone(), Some(output.dtype))).collect();
        }
        self.output_names().into_iter().map(|name| (name.into(), None)).collect()
    }

    /// The same model, whose engines are built for this machine's GPU of that number, unless the
    /// target names others.
    pub fn for_gpu(&self, number: usize) -> Self {
        let mut local = self.clone();
        local.compiler = self.compiler.with_settings(|settings| {
            settings.target.gpus.get_or_insert(vec![trtforge_layers::Architecture::Current]);
            settings.target.current_gpu = number;
        });
        local
    }
}

impl Artifact {
    /// Loads the engines onto a GPU. They can hold code for it, so load only those that you trust.
    /// A stripped engine gets its weights, or on the CPU its model is evaluated.
    pub fn session(&self, settings: impl Into<SessionSettings>) -> Result<Session> {
        let mut settings: SessionSettings = settings.into();
        settings.runtime_cache.iter_mut().for_each(pin);
        let Device::Gpu(number) = settings.device else {
            if let Some(compiled) = self.compiled()? {
                return compiled.session(settings);
            }
            let path = self.sources.first().map_or("the artifact".into(), |file| file.path.clone());
            return Err(Error::AlreadyBuilt(path));
        };
        self.fitting()?.session_on_gpu(number, settings)
    }

    #[cfg(not(gpu))]
    pub(crate) fn shape_inputs(&self, _: usize) -> Result<Vec<String>> {
        Err(Error::no_gpu())
    }

    #[cfg(not(gpu))]
    fn session_on_gpu(&self, _: usize, _: SessionSettings) -> Result<Session> {
        Err(Error::no_gpu())
    }
}

impl Session {
    /// The inputs, with the shapes that they may have. Those that hold state are left out.
    pub fn profiles(&self) -> &Profiles {
        self.memory.as_ref().map_or(&self.profiles, |memory| &memory.given)
    }

    /// The outputs' names, in order. Those that hold state are left out.
    pub fn output_names(&self) -> Vec<&str> {
        self.outputs.iter().map(|(name, _)| name.as_str()).filter(|name| self.shows(name)).collect()
    }

    fn shows(&self, output: &str) -> bool {
        self.memory.as_ref().is_none_or(|memory| !memory.state.hides(output))
    }

    /// Whether its model takes token ids and gives their logits, and was compiled with a context.
    pub fn generates_text(&self) -> bool {
        self.memory.is_some() && self.profiles.generates_text()
    }

    /// Reads one tensor for each input, as [`read_inputs`](crate::read_inputs) does.
    pub fn read_inputs(&self, place: &std::path::Path) -> Result<Vec<Tensor>> {
        let names = self.profiles().span.names();
        let tensors = read_assigned(place, Direction::Input, &names, names.len(), &*self.observer)?;
        Ok(tensors.into_iter().flatten().collect())
    }

    /// Made-up inputs for timing, at the OPT of each range in `chosen`, and else of the first profile.
    pub fn sample_inputs(&self, chosen: &ShapeOptions) -> Result<Vec<Tensor>> {
        let mut profile = self.profiles().each()[0].clone();
        profile.choose(chosen)?;
        // No engine bounds a dimension that only ONNX Runtime reads. This names it in an error.
        if profile.is_open() {
            Profiles::resolve(
                self.executor.model(),
                std::slice::from_ref(chosen),
                Unbounded::Refuse,
            )?;
        }
        self.profiles().check_shapes(
            &profile.inputs.iter().map(|input| input.range().opt.0).collect::<Vec<_>>(),
        )?;
        let assumptions: Vec<_> = match &self.segments {
            Segments::Evaluated(partition, _) => {
                partition.segments.iter().map(|segment| &segment.network.assumptions).collect()
            }
            #[cfg(gpu)]
            Segments::Loaded(engines) => {
                engines.engines().map(|engine| engine.assumptions()).collect()
            }
        };
        let fitted = |(name, tensor)| {
            assumptions.iter().fold(tensor, |tensor, all| all.fitted(name, tensor))
        };
        self.profiles().fit(
            &profile.names().into_iter().zip(profile.samples()).map(fitted).collect::<Vec<_>>(),
        )
    }

    /// Takes one tensor for each input, and returns one for each output, both in the model's order.
    /// A float of another width is rounded, and an integer of another type is taken if it fits.
    ///
    /// The state stays on the device for the next run. A text decoder gives its last position's logits.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.memory.as_ref().map_or(Ok(()), |memory| memory.check_masks(inputs))?;
        let inputs = self.profiles().fit(inputs)?;
        let outputs = match self.memory {
            Some(_) => self.step(&inputs, &greedy(), &mut |session, inputs| {
                session.run_engines(inputs, None)
            })?,
            None => self.run_engines(&inputs, None)?,
        };
        let shown =
            outputs.into_iter().zip(&self.outputs).filter(|(_, (name, _))| self.shows(name));
        Ok(shown.map(|(tensor, (_, dtype))| tensor.cast(dtype.unwrap_or(tensor.dtype()))).collect())
    }

    /// On all the inputs and outputs. If `only` one output is wanted, the others may be just shapes.
    #[cfg_attr(not(gpu), expect(unused_variables))]
    fn run_engines(&mut self, inputs: &[Tensor], only: Option<usize>) -> Result<Vec<Tensor>> {
        let observer = &*self.observer;
        let outputs =
            self.executor.run(inputs, observer, |number, inputs| match &mut self.segments {
                Segments::Evaluated(partition, evaluators) => observer.measure(Stage::Run, || {
                    partition.segments[number].run_with(&mut evaluators[number], inputs, observer)
                }),
                #[cfg(gpu)]
                Segments::Loaded(engines) => engines.run(number, inputs, only, observer),
            });
        check_unchanged(&self.sources)?;
        outputs
    }

    /// [`Session::run`] for tensors that stay on the GPU, in the order of the caller's stream and in
    /// the caller's memory. The model must be one engine. Tensors on the GPU have the engine's types.
    ///
    /// # Safety
    /// As for [`Runner::run_into`](crate::tensorrt::Runner::run_into).
    #[cfg(gpu)]
    #[expect(unsafe_code)]
    pub unsafe fn run_into(
        &mut self,
        inputs: Vec<Operand>,
        stream: ForeignStream,
        allocate: Allocate,
    ) -> Result<()> {
        if !self.is_one_engine() {
            bad_inputs!(
                "this model runs wholly or partly on the CPU, so its inputs must be there too"
            );
        }
        let span = &self.profiles().span;
        if inputs.len() != span.inputs.len() {
            bad_inputs!("the model has {} inputs, not {}", span.inputs.len(), inputs.len());
        }
        let fit = |(operand, input): (Operand, &Input)| match operand {
            Operand::Host(tensor) => input.fit(&tensor).map(Operand::Host),
            Operand::Device { ref shape, .. } => input.check_shape(shape).map(|()| operand),
        };
        let inputs = inputs.into_iter().zip(&span.inputs).map(fit).collect::<Result<_>>()?;
        // SAFETY: the caller vouches for the operands.
        unsafe {
            match &mut self.segments {
                Segments::Loaded(engines) if self.memory.is_none() => {
                    engines.run_into(inputs, stream, allocate).map(drop)
                }
                _ => self.step_into(inputs, stream, allocate),
            }
        }
    }

    /// What TensorRT's inspector says of each engine's layers: its JSON, or a line for each layer.
    pub fn describe_engines(&self, as_json: bool) -> Result<Vec<String>> {
        match (&self.segments, as_json) {
            (Segments::Evaluated(..), _) => Ok(Vec::new()),
            #[cfg(gpu)]
            (Segments::Loaded(engines), _) => engines.describe(as_json),
        }
    }

    /// Writes the kernels that have been compiled so far to [`SessionSettings::runtime_cache`], if any.
    pub fn save_runtime_cache(&self) -> Result<()> {
        match &self.segments {
            Segments::Evaluated(..) => Ok(()),
            #[cfg(gpu)]
            Segments::Loaded(engines) => engines.save_runtime_cache(),
        }
    }
}
