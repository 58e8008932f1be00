//! What a session keeps between runs, on the evaluator and on a GPU alike.

use trtforge_layers::{Context, State};
use trtforge_tensor::Tensor;

use super::{Segments, Session};
use crate::error::bad_inputs;
use crate::{Error, Input, Profiles, Result};

/// What a run gives the engine's sampler when nobody reads its token.
pub(super) fn greedy() -> Tensor {
    trtforge_passes::state::sampling(0.0, 0, 1.0, 0.0)
}

pub(super) struct Memory {
    pub state: State,
    /// The inputs that the caller gives.
    pub given: Profiles,
    /// One for each of [`State::carried`], or none before the first run. On a GPU, they are only shapes.
    values: Vec<Tensor>,
    /// The tokens in the caches.
    length: usize,
    /// Whether a run has failed after it may have changed the state.
    is_lost: bool,
}

/// A range of one axis, in a tensor with this many rows there. The others are zeros.
fn rows(x: &Tensor, axis: usize, range: std::ops::Range<usize>, count: usize) -> Tensor {
    let (mut shape, row) = (
        x.shape().to_vec(),
        x.shape()[axis + 1..].iter().product::<usize>() * x.dtype().bits() / 8,
    );
    let mut bytes = Vec::new();
    for block in x.bytes().chunks((shape[axis] * row).max(1)) {
        bytes.extend_from_slice(&block[range.start * row..range.end * row]);
        bytes.resize(bytes.len() + (count - range.len()) * row, 0);
    }
    shape[axis] = count;
    Tensor::from_storage(x.dtype(), &shape, bytes)
}

impl Memory {
    /// `None` for a model with no state. `engine` has all its inputs.
    pub fn new(state: &State, engine: &Profiles) -> Option<Self> {
        let (state, given) = (
            Some(state.clone()).filter(|_| !state.carried.is_empty())?,
            engine.without_state(state),
        );
        Some(Self { state, given, values: Vec::new(), length: 0, is_lost: false })
    }

    /// A mask beyond its range means that the context is full, which says more than its shape does.
    pub fn check_masks(&self, inputs: &[Tensor]) -> Result<()> {
        let Some(Context { capacity, padded_axes, .. }) = &self.state.context else {
            return Ok(());
        };
        for (name, tensor) in self.given.span.names().into_iter().zip(inputs) {
            let axes = padded_axes.iter().filter(|(other, _)| other == name);
            if let Some(&length) = axes
                .filter_map(|(_, axis)| tensor.shape().get(*axis))
                .find(|&length| length > capacity)
            {
                return Err(Error::ContextFull { length, capacity: *capacity });
            }
        }
        Ok(())
    }

    /// The number of new tokens in the caller's inputs, if the caches have room for them.
    fn new_tokens(&self, context: &Context, inputs: &[Tensor]) -> Result<usize> {
        let names = self.given.span.names();
        let given =
            |name: &String| names.iter().position(|other| other == name).map(|at| &inputs[at]);
        let size = |(name, axis): &(String, usize)| Some(given(name)?.shape()[*axis]);
        let count = context.token_axes.iter().find_map(size).unwrap_or(1);
        let starts: Vec<i64> =
            context.starts.iter().filter_map(given).flat_map(|x| x.to_i64().into_owned()).collect();
        if let Some(start) = starts.iter().find(|&&start| start < 0) {
            bad_inputs!("tokens cannot be written at position {start} of a cache");
        }
        let start = starts.iter().max().map_or(self.length, |&start| start as usize);
        let (length, capacity) = (start + count, context.capacity);
        if length > capacity {
            return Err(Error::ContextFull { length, capacity });
        }
        if let Some((name, axis)) =
            context.padded_axes.iter().find(|place| size(place) != Some(length))
        {
            bad_inputs!(
                "axis {axis} of `{name}` must be {length}, for {start} tokens so far and {count} new ones"
            );
        }
        Ok(count)
    }

    /// The engine's inputs for some of the caller's new tokens, of which the earlier ones have been read.
    fn engine_inputs(
        &self,
        engine: &Profiles,
        inputs: &[Tensor],
        (tokens, sampling): (std::ops::Range<usize>, &Tensor),
    ) -> Vec<Tensor> {
        let (mut given, length) = (inputs.iter(), self.length + tokens.len());
        let tensor = |input: &Input| match &*input.name {
            State::LENGTH => Tensor::vector(vec![self.length as i32, length as i32]),
            State::IS_FIRST => Tensor::from_bools(&[], [self.values.is_empty()]),
            State::SAMPLING => sampling.clone(),
            name => match self.state.carried.iter().position(|pair| pair.input == name) {
                Some(at) => self.values.get(at).cloned().unwrap_or_else(|| {
                    Tensor::deferred_zeros(input.dtype, &self.given.span.first_shape(inputs, input))
                }),
                None => {
                    let mut tensor = given.next().expect("the inputs were counted").clone();
                    let Some(context) = &self.state.context else { return tensor };
                    for (_, axis) in context.token_axes.iter().filter(|(other, _)| other == name) {
                        tensor = rows(&tensor, *axis, tokens.clone(), tokens.len());
                    }
                    for (_, axis) in context.padded_axes.iter().filter(|(other, _)| other == name) {
                        tensor = rows(&tensor, *axis, 0..length, input.dims[*axis].range.max);
                    }
                    if context.starts.iter().any(|other| other == name) {
                        let starts = tensor
                            .to_i64()
                            .iter()
                            .map(|start| start + tokens.start as i64)
                            .collect();
                        tensor = Tensor::from_i64(tensor.dtype(), tensor.shape(), starts);
                    }
                    tensor
                }
            },
        };
        engine.span.inputs.iter().map(tensor).collect()
    }
}

/// Runs an engine on all its inputs, and gives at least the shapes of all its outputs.
pub(super) type RunEngine<'r> = &'r mut dyn FnMut(&mut Session, &[Tensor]) -> Result<Vec<Tensor>>;

impl Session {
    fn memory(&mut self) -> &mut Memory {
        self.memory.as_mut().expect("the session has state")
    }

    /// One run of a model with state, in as many chunks as its tokens need. `inputs` fit the caller's profile.
    /// Gives all of the engine's outputs for the last chunk.
    pub(super) fn step(
        &mut self,
        inputs: &[Tensor],
        sampling: &Tensor,
        run: RunEngine,
    ) -> Result<Vec<Tensor>> {
        let memory = self.memory.as_ref().expect("the session has state");
        if memory.is_lost {
            bad_inputs!(
                "an earlier run has failed and left the state undefined; reset the session"
            );
        }
        let (count, chunk) = match &memory.state.context {
            Some(context) => {
                let most = |(name, axis): &(String, usize)| {
                    Some(
                        self.profiles.span.inputs.iter().find(|input| input.name == *name)?.dims
                            [*axis]
                            .range
                            .max,
                    )
                };
                (
                    memory.new_tokens(context, inputs)?,
                    context.token_axes.iter().find_map(most).unwrap_or(1),
                )
            }
            None => (1, 1),
        };
        let mut outputs = Vec::new();
        for first in (0..count).step_by(chunk) {
            let (tokens, memory) =
                (first..count.min(first + chunk), self.memory.as_ref().expect("it has state"));
            let inputs = self.profiles.fit(&memory.engine_inputs(
                &self.profiles,
                inputs,
                (tokens.clone(), sampling),
            ))?;
            outputs = run(self, &inputs).inspect_err(|error| {
                let is_refused =
                    matches!(error, Error::BrokenAssumption(broken) if broken.is_of_an_input());
                self.memory().is_lost = first > 0 || !is_refused;
            })?;
            let names: Vec<_> = self.outputs.iter().map(|(name, _)| name).collect();
            let memory = self.memory.as_mut().expect("it has state");
            let next = |pair: &trtforge_layers::Carried| {
                outputs
                    [names.iter().position(|name| **name == pair.output).expect("it is an output")]
                .clone()
            };
            memory.values = memory.state.carried.iter().map(next).collect();
            memory.length += tokens.len();
        }
        Ok(outputs)
    }

    /// Gives the state its first value, and empties the caches.
    pub fn reset(&mut self) -> Result<()> {
        let Some(memory) = &mut self.memory else { return Ok(()) };
        (memory.values, memory.length, memory.is_lost) = (Vec::new(), 0, true);
        #[cfg(gpu)]
        if let Segments::Loaded(engines) = &mut self.segments {
            engines.with_runner(0, |runner| Ok(runner.reset_state()?))?;
        }
        memory.is_lost = false;
        Ok(())
    }

    /// The number of tokens in a decoder's caches, and the most that they hold.
    pub fn context(&self) -> Option<(usize, usize)> {
        let memory = self.memory.as_ref()?;
        Some((memory.length, memory.state.context.as_ref()?.capacity))
    }

    /// Gives sequence `i` of the batch the caches of sequence `sources[i]`, as beam search needs.
    pub fn reorder(&mut self, sources: &[usize]) -> Result<()> {
        let memory = self
            .memory
            .as_mut()
            .filter(|memory| memory.state.carried.iter().all(|pair| pair.is_cache));
        let Some(memory) = memory else {
            bad_inputs!("only a session whose state is all caches can be reordered")
        };
        let batch = memory.values.first().map_or(0, |cache| cache.shape()[0]);
        if sources.len() != batch || sources.iter().any(|&source| source >= batch) {
            bad_inputs!("the caches hold {batch} sequences, so {sources:?} is no order of them");
        }
        match &mut self.segments {
            Segments::Evaluated(..) => {
                for cache in &mut memory.values {
                    let rows: Vec<_> =
                        sources.iter().map(|&at| cache.rows(at..at + 1).bytes().clone()).collect();
                    *cache = Tensor::from_storage(cache.dtype(), cache.shape(), rows.concat());
                }
                Ok(())
            }
            #[cfg(gpu)]
            Segments::Loaded(engines) => {
                let reordered =
                    engines.with_runner(0, |runner| Ok(runner.reorder_caches(sources)?));
                reordered.inspect_err(|_| memory.is_lost = true)
            }
        }
    }

    /// Reads a text decoder's new tokens, and gives the one that its engine chooses next.
    pub(crate) fn next_token(&mut self, inputs: &[Tensor], sampling: &Tensor) -> Result<u32> {
        let place = self
            .outputs
            .iter()
            .position(|(name, _)| name == State::TOKEN)
            .expect("it generates text");
        let inputs = self.profiles().fit(inputs)?;
        let outputs = self.step(&inputs, sampling, &mut |session, inputs| {
            session.run_engines(inputs, Some(place))
        })?;
        match outputs[place].to_i64()[0] {
            token if token == i64::from(i32::MAX) => {
                Err(Error::Text("the model's logits are not finite".into()))
            }
            token => Ok(token as u32),
        }
    }
}
