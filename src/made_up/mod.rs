//! Inputs that a model accepts, for when the user gives none.
//!
//! Only the reference knows which those are, so each guess is tried on it.

mod dimensions;
mod values;

use std::collections::VecDeque;

use trtforge_graph::Model;
use trtforge_layers::Assumptions;
use trtforge_tensor::{DType, Tensor};

use crate::{Error, Profile, Result};
pub(crate) use dimensions::Corner;
use dimensions::{Dimensions, Guess, Point};
use values::{MOST_SETTINGS, Style, Uses, uses};

/// Runs the model, and gives those of its outputs that are tensors of numbers.
pub type Reference<'r> = &'r mut dyn FnMut(&[Tensor]) -> Result<Vec<Option<Tensor>>>;

/// With fewer sets, single integers and booleans would take too few values.
const FEWEST_SETS_FOR_INTEGERS: usize = 4;

const LONG_LENGTHS: [i64; 2] = [1_000, 16_000];

pub enum Generated {
    Accepted {
        inputs: Vec<Tensor>,
        outputs: Vec<Option<Tensor>>,
    },
    /// The reference takes no inputs at or near these shapes.
    Rejected {
        shapes: Vec<Vec<usize>>,
        error: Error,
    },
}

/// Gives a set of inputs at each corner of one optimization profile.
pub struct Generator<'g> {
    model: &'g Model,
    profile: &'g Profile,
    reference: Reference<'g>,
    /// The ranges that some inputs must stay within.
    assumptions: Vec<&'g Assumptions>,
    uses: Uses,
    dimensions: Dimensions<'g>,
    /// The guess that the reference accepted last comes first.
    guesses: Vec<Guess>,
    corners: VecDeque<Corner>,
    has_integers: bool,
    visited: Vec<Point>,
    rng: fastrand::Rng,
    /// What floats are multiplied by, other than a few that hold settings.
    pub(crate) magnitude: f32,
}

impl<'g> Generator<'g> {
    pub fn new(
        model: &'g Model,
        profile: &'g Profile,
        reference: Reference<'g>,
        seed: u64,
    ) -> Self {
        let (uses, dimensions) = (uses(model), Dimensions::of(profile));
        let mut inputs = model.graph.inputs.iter().zip(&profile.inputs);
        let has_integers =
            inputs.any(|(&id, input)| uses.is_free(id, input) || input.dtype == DType::Bool);
        let corners = dimensions.corners();
        let count = corners.len().max(if has_integers { FEWEST_SETS_FOR_INTEGERS } else { 0 });
        Self {
            guesses: dimensions.guesses(),
            corners: corners.into_iter().cycle().take(count).collect(),
            visited: Vec::new(),
            assumptions: Vec::new(),
            magnitude: 1.0,
            rng: fastrand::Rng::with_seed(seed),
            model,
            profile,
            reference,
            uses,
            dimensions,
            has_integers,
        }
    }

    /// For a model in a reduced precision: the inputs stay within these ranges, and images resemble photos.
    pub(crate) fn for_reduced(
        mut self,
        assumptions: impl IntoIterator<Item = &'g Assumptions>,
    ) -> Self {
        (self.assumptions, self.uses.has_pictures) = (assumptions.into_iter().collect(), true);
        self
    }

    /// The sets that it takes for a single boolean to have both values.
    pub(crate) fn fewest_sets(&self) -> usize {
        1 + usize::from(self.profile.inputs.iter().any(Uses::is_flag))
    }

    fn attempt(&mut self, point: &Point, style: Style) -> Generated {
        // False, true, true, false: each value meets both ends of a single range.
        let flag = self.visited.len().div_ceil(2) % 2 == 1;
        let inputs = self.model.graph.inputs.iter().zip(&self.profile.inputs).zip(point);
        let inputs: Vec<_> = inputs
            .map(|((&id, input), (shape, values))| match values.is_empty() {
                true => {
                    let mut tensor =
                        self.uses.values((id, input), shape, (style, flag), &mut self.rng);
                    if input.dtype.is_float()
                        && tensor.len() > MOST_SETTINGS
                        && self.magnitude != 1.0
                    {
                        let scaled = tensor.to_f32().iter().map(|x| x * self.magnitude).collect();
                        tensor = Tensor::from_f32(input.dtype, shape, scaled);
                    }
                    self.assumptions
                        .iter()
                        .fold(tensor, |tensor, all| all.fitted(&input.name, tensor))
                }
                false => Tensor::from_i64(input.dtype, shape, values.clone()),
            })
            .collect();
        match (self.reference)(&inputs) {
            Ok(outputs) => Generated::Accepted { inputs, outputs },
            Err(error) => Generated::Rejected {
                shapes: point.iter().map(|(shape, _)| shape.clone()).collect(),
                error,
            },
        }
    }

    /// Picks the most varied style of values that leaves no more outputs blank than `safe` does.
    fn best_values(&mut self, point: &Point, safe: Generated) -> Generated {
        let mut best = safe;
        let bolder_styles: &[_] =
            if self.has_integers { &[Style::Signed, Style::SmallIntegers] } else { &[] };
        for &style in bolder_styles {
            let bolder = self.attempt(point, style);
            if blanks(&bolder) <= blanks(&best) {
                best = bolder;
                break;
            }
        }
        // An integer may be a length that masks the rest: a dimension, or a count of audio samples.
        let longest = point.iter().flat_map(|(shape, _)| shape).max().map(|&length| length as i64);
        let lengths = longest.into_iter().chain(LONG_LENGTHS).filter(|_| self.has_integers);
        for style in
            [Style::Positive].into_iter().chain(lengths.map(Style::Length)).collect::<Vec<_>>()
        {
            let other = (blanks(&best) > [0; 2]).then(|| self.attempt(point, style));
            best = other.filter(|other| blanks(other) < blanks(&best)).unwrap_or(best);
        }
        best
    }

    /// `None` if the corner leads to a point that another one has covered.
    pub(crate) fn at(&mut self, corner: Corner) -> Option<Generated> {
        let (mut tried, mut first_rejection) = (Vec::new(), None);
        for index in 0..self.guesses.len() {
            let point = self.dimensions.point(corner, &self.guesses[index]);
            let Some(point) = point.filter(|point| !tried.contains(point)) else { continue };
            if self.visited.contains(&point)
                && !self.has_integers
                && !matches!(corner, Corner::Small { .. })
            {
                return None;
            }
            if let Corner::Small { .. } = corner {
                let longest = point
                    .iter()
                    .flat_map(|(shape, _)| shape.last())
                    .max()
                    .map_or(1, |&length| length as i64);
                let typical = self.attempt(&point, Style::Typical(longest));
                if blanks(&typical)[0] == 0 {
                    self.guesses[..=index].rotate_right(1);
                    self.visited.push(point);
                    return Some(typical);
                }
            }
            match self.attempt(&point, Style::Ones) {
                rejected @ Generated::Rejected { .. } => {
                    _ = first_rejection.get_or_insert(rejected)
                }
                accepted => {
                    self.guesses[..=index].rotate_right(1);
                    let best = self.best_values(&point, accepted);
                    self.visited.push(point);
                    return Some(best);
                }
            }
            tried.push(point);
        }
        first_rejection
    }
}

/// How many outputs are all NaN, and how many are all zeros.
fn blanks(generated: &Generated) -> [usize; 2] {
    let Generated::Accepted { outputs, .. } = generated else { return [usize::MAX; 2] };
    [f32::is_finite, |number: f32| number.is_finite() && number != 0.0].map(|is_shown| {
        let lacks = |output: &&Tensor| !output.to_f32().iter().copied().any(is_shown);
        outputs.iter().flatten().filter(lacks).count()
    })
}

impl Iterator for Generator<'_> {
    type Item = Generated;

    fn next(&mut self) -> Option<Generated> {
        loop {
            let corner = self.corners.pop_front()?;
            if let Some(generated) = self.at(corner) {
                return Some(generated);
            }
        }
    }
}
