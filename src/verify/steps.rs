//! Verifies a model with state: several runs of a session, beside the original model with its state fed back.

use std::collections::HashMap;

use trtforge_layers::State;
use trtforge_tensor::Tensor;

use super::{Comparer, TestData};
use crate::onnx_runtime::OrtModel;
use crate::shapes::sample_tensor;
use crate::shapes::state::{TOKENS, TOTAL};
use crate::tokenizer::{step_shape, text_input};
use crate::{Error, Input, Result};

/// The tokens of a made-up prompt, and the runs after the first.
const PROMPT_TOKENS: usize = 16;
const LATER_RUNS: usize = 4;

/// The last position of a decoder's logits, which is all that its step gives.
fn last_position(logits: &Tensor) -> Tensor {
    let &[batch, tokens, count] = logits.shape() else { return logits.clone() };
    let rows = logits.reshaped(&[batch * tokens, count]);
    let last = (1..=batch).map(|end| rows.rows(end * tokens - 1..end * tokens).bytes().clone());
    Tensor::from_storage(logits.dtype(), &[batch, 1, count], last.collect::<Vec<_>>().concat())
}

impl Comparer<'_, '_> {
    /// The inputs of a run after `earlier` ones. What has nothing to do with tokens stays as in a decoder's first.
    fn made_up_run(&self, earlier: Option<&[Tensor]>, rng: &mut fastrand::Rng) -> Vec<Tensor> {
        let (segment, inputs) =
            (&self.compiled.segments()[0], &self.session.profiles().each()[0].inputs);
        let logits = segment.network.outputs.iter().find(|port| port.name == State::LOGITS);
        let vocabulary = logits.and_then(|port| segment.network[port.tensor].shape.last()?.fixed());
        let mut dims = inputs.iter().flat_map(|input| &input.dims);
        let range = dims.find(|dim| dim.name.as_deref() == Some(TOKENS)).map(|dim| dim.range);
        let (start, capacity) = self.session.context().unwrap_or_default();
        let wanted = if earlier.is_some() { 1 } else { PROMPT_TOKENS.min(capacity / 2) };
        let count = range.map_or(1, |range| wanted.clamp(range.min, range.max));
        let tokens: Vec<_> =
            (0..count).map(|_| rng.u32(..vocabulary.unwrap_or(2) as u32)).collect();
        // A quantized model is right only on a text like its samples.
        let sample = self
            .compiled
            .compiler
            .measurement
            .as_ref()
            .and_then(|all| all.set_aside.first()?.read().ok());
        let ids = inputs
            .iter()
            .zip(sample.unwrap_or_default())
            .find(|(input, _)| input.name == State::INPUT_IDS);
        let real = ids.and_then(|(_, ids)| {
            Some(ids.to_i64().get(start..start + count)?.iter().map(|&id| id as u32).collect())
        });
        let tokens = real.unwrap_or(tokens);
        let tensor = |(at, input): (usize, &Input)| {
            let like =
                earlier.map_or_else(|| input.sample(rng.u64(..)), |earlier| earlier[at].clone());
            let counts_tokens =
                input.dims.iter().any(|dim| matches!(dim.name.as_deref(), Some(TOKENS | TOTAL)));
            let tensor = match text_input(input, Some(&like), start, &tokens) {
                Ok(known) if capacity > 0 => known,
                _ if counts_tokens || (capacity == 0 && input.values.is_empty()) => sample_tensor(
                    input.dtype,
                    &step_shape(input, Some(&like), start, count),
                    rng.u64(..),
                ),
                _ => like,
            };
            segment.network.assumptions.fitted(&input.name, tensor)
        };
        inputs.iter().enumerate().map(tensor).collect()
    }

    /// Runs the original model, and replaces `state` by its next values. Gives the other outputs.
    fn run_original(
        &self,
        reference: &mut OrtModel,
        inputs: &[Tensor],
        state: &mut HashMap<String, Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (compiled, given) = (self.compiled, &self.session.profiles().span);
        let tensor = |input: &Input| match given.names().iter().position(|name| *name == input.name)
        {
            Some(at) => inputs[at].clone(),
            None if input.name == State::IS_FIRST => Tensor::from_bools(&[], [state.is_empty()]),
            None => state.get(&input.name).cloned().unwrap_or_else(|| {
                Tensor::deferred_zeros(input.dtype, &given.first_shape(inputs, input))
            }),
        };
        let results =
            reference.run(&Vec::from_iter(compiled.profiles.span.inputs.iter().map(tensor)))?;
        let mut outputs = Vec::new();
        for (name, result) in
            compiled.model.names(&compiled.model.graph.outputs).into_iter().zip(results)
        {
            let result = result.ok_or_else(|| {
                Error::Partition(format!("output `{name}` is not a tensor of numbers"))
            })?;
            match compiled.state().carried.iter().find(|pair| pair.output == name) {
                Some(pair) => _ = state.insert(pair.input.clone(), result),
                None if name == State::LOGITS && compiled.state().context.is_some() => {
                    outputs.push(last_position(&result))
                }
                None => outputs.push(result),
            }
        }
        Ok(outputs)
    }

    /// Returns true if every output of every run agrees. Stored outputs are those of the first run.
    pub(super) fn on_steps(
        &mut self,
        mut reference: Option<&mut OrtModel>,
        data: TestData,
    ) -> Result<bool> {
        let (mut rng, mut state) = (fastrand::Rng::with_seed(0), HashMap::new());
        let mut inputs = match data {
            TestData::Generated { seed } => {
                rng.seed(seed);
                self.made_up_run(None, &mut rng)
            }
            TestData::Inputs(inputs) | TestData::Stored(inputs, _) => {
                self.session.profiles().fit(inputs)?
            }
        };
        for run in 0..=LATER_RUNS {
            let actual = match self.session.run(&inputs) {
                Err(Error::ContextFull { .. }) if run > 0 => break,
                actual => actual?,
            };
            self.case.expected = match (data, reference.as_deref_mut()) {
                (_, Some(reference)) => self.run_original(reference, &inputs, &mut state)?,
                (TestData::Stored(_, outputs), None) if outputs.len() == actual.len() => {
                    outputs.into()
                }
                _ => {
                    return Err(Error::Inputs(format!(
                        "the model has {} outputs that are no state",
                        actual.len()
                    )));
                }
            };
            let tolerance = self.judge.tolerance(&self.compiled.model);
            let differences =
                tolerance.compare_all(&actual, &self.case.expected, (&[], &Vec::new()));
            let agrees = differences.iter().all(super::Difference::is_tolerated);
            let names = self.session.output_names().into_iter().map(String::from);
            self.record(
                inputs.iter().map(|input| input.shape().to_vec()).collect(),
                names.zip(differences).collect(),
                None,
            );
            if !agrees || reference.is_none() {
                return Ok(agrees);
            }
            inputs = self.made_up_run(Some(&inputs), &mut rng);
        }
        Ok(true)
    }
}
