//! Makes up the inputs of a check that has no samples.

use std::cell::RefCell;

use trtforge_passes::precision;
use trtforge_tensor::{DType, Tensor};

use super::trials::{FEWEST_KEPT, Trials};
use crate::difference::Expected;
use crate::made_up::{Corner, Generated, Generator};
use crate::samples::Sample;
use crate::{Error, Result};

/// Sets of generated inputs are added while their work stays within this. So a large model gets one, and a
/// small one up to `MOST_SETS`.
const GENERATED_WORK: usize = 1 << 24;
const MOST_SETS: usize = 64;
/// The batch and the tokens of each set. The last goes for all further ones.
const SMALL_SIZES: [(i64, i64); 4] = [(1, 16), (2, 16), (4, 24), (32, 32)];
/// What float inputs are multiplied by in turn. Digits that suffice near 1 may not for larger values.
const MAGNITUDES: [f32; 8] = [1.0, 3.0, 1.0, 12.0, 40.0, 0.125, 100.0, 2.0];
/// Float16's digits suffice for all but the largest, which saturate a trained model. Those wait until after this
/// many sets, so they reach only a model so small that float32 costs it no time.
const LARGEST_AT_FIRST: (f32, usize) = (12.0, 24);
/// A signal may have to be this long.
const LARGER_SIZES: [i64; 2] = [256, 4096];

impl Trials<'_> {
    /// Makes up small inputs, and runs the float32 network on them, whose ranges `policy` learns.
    /// Returns why it accepts none, if so.
    pub fn generate(&mut self, policy: &mut precision::Policy) -> Result<Option<String>> {
        let assumptions = &policy.declared_ranges();
        let is_float16 = policy.dtype == DType::Float16;
        // A quantization's budget is for usual inputs, so it never gets the largest.
        let is_quantized = self.conversion.compiler.settings.scheme().is_some();
        policy.samples.are_generated = true;
        let runs = RefCell::new(Vec::new());
        let mut run = |inputs: &[Tensor]| {
            let sample = Sample::generated(inputs.into());
            let (outputs, choices) =
                self.run_float(&sample, Some(&mut policy.samples), &mut |_, _, _| {})?;
            runs.borrow_mut().push((inputs.to_vec(), choices));
            Ok(outputs.into_iter().map(Some).collect())
        };
        let profile = &self.profiles.each()[0];
        let mut generator =
            Generator::new(self.conversion.model, profile, &mut run, 0).for_reduced([assumptions]);
        let small =
            SMALL_SIZES.into_iter().chain(std::iter::repeat(SMALL_SIZES[SMALL_SIZES.len() - 1]));
        let small =
            small.take(MOST_SETS).map(|(batch, tokens)| (Corner::Small { batch, tokens }, true));
        let larger = LARGER_SIZES.map(|tokens| Corner::Small { batch: 1, tokens });
        let others = [Corner::All(false), Corner::Opt]
            .into_iter()
            .chain(larger)
            .map(|corner| (corner, false));
        let (mut accepted, mut spent, mut problem) =
            (Vec::new(), 0, "no shapes suit it".to_owned());
        let mut tried = None;
        for (corner, is_wanted) in small.chain(others) {
            let is_enough = accepted.len() >= generator.fewest_sets()
                && spent + 4 * self.work() > GENERATED_WORK;
            if is_enough || !(is_wanted || accepted.is_empty()) {
                break;
            }
            // Sizes that the model has rejected are not tried again.
            if accepted.is_empty() && tried.replace(corner) == Some(corner) {
                continue;
            }
            let (magnitude, (largest, sets)) =
                (MAGNITUDES[accepted.len() % MAGNITUDES.len()], LARGEST_AT_FIRST);
            let waits = is_float16 && (is_quantized || accepted.len() < sets);
            self.magnitude.set(if waits { magnitude.min(largest) } else { magnitude });
            generator.magnitude = self.magnitude.get();
            match generator.at(corner) {
                Some(Generated::Accepted { inputs, outputs }) => {
                    let expected = self.kept(&outputs.into_iter().flatten().collect::<Vec<_>>());
                    let run = runs.take().into_iter().find(|(tried, _)| *tried == inputs);
                    let (_, choices) = run.expect("accepted inputs have been run");
                    let scores: Vec<_> =
                        choices.scores.iter().map(|(_, scores)| scores.clone()).collect();
                    let scores = Expected::new(&scores, &[], self.tolerance, FEWEST_KEPT);
                    match expected.shows_anything() || scores.shows_anything() {
                        true => accepted.push((
                            Sample::generated(inputs),
                            Some(expected),
                            (choices, scores),
                        )),
                        false => problem = "its outputs have no finite element".into(),
                    }
                    spent += self.work();
                }
                Some(Generated::Rejected { error: Error::Cancelled, .. }) => {
                    return Err(Error::Cancelled);
                }
                Some(Generated::Rejected { error, .. }) => problem = error.to_string(),
                None => {}
            }
        }
        (self.samples, self.expected, self.choices) = accepted.into_iter().collect();
        Ok(self.samples.is_empty().then_some(problem))
    }
}
