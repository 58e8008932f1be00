//! Combinations of the ends of a profile's ranges, and the ways in which a model may tie them.

use crate::{Input, Profile, Range};

/// Beyond this many, variables share their patterns of ends, and no relations are tried.
const MOST_VARIABLES: usize = 8;

/// A dynamic dimension, or an element of an input that decides shapes.
struct Variable {
    name: Option<String>,
    range: Range<i64>,
    role: Role,
}

#[derive(Clone, Copy)]
enum Role {
    Batch,
    /// An axis of an integer input, where each element stands for much work.
    Tokens,
    Other,
    Value,
}

/// A variable that is the sum of others and a number.
#[derive(Clone, Debug, PartialEq)]
struct Relation {
    sum: usize,
    terms: Vec<usize>,
    offset: i64,
}

/// One guess at how the variables depend on each other.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Guess {
    /// Whether variables with one range are one variable. Otherwise those with one name are.
    ties_equal_ranges: bool,
    relations: Vec<Relation>,
}

/// Which variables are at their MAX, or how small they are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Corner {
    All(bool),
    /// Those whose number has this bit set, or cleared. Any two differ in some bit.
    Mixed(u32, bool),
    /// As near as the ranges allow to this batch and this many tokens. An image or a signal gets four times that.
    Small {
        batch: i64,
        tokens: i64,
    },
    Opt,
}

/// For each input, its shape and, if it decides shapes, its elements.
pub(crate) type Point = Vec<(Vec<usize>, Vec<i64>)>;

pub(crate) struct Dimensions<'p> {
    profile: &'p Profile,
    /// For each input in turn, its axes and then its values.
    slots: Vec<Variable>,
}

impl<'p> Dimensions<'p> {
    pub fn of(profile: &'p Profile) -> Self {
        let slots = profile.inputs.iter().flat_map(|input| {
            let axes = input.dims.iter().enumerate().map(|(axis, dim)| Variable {
                name: dim.name.clone(),
                range: dim.range.map(|&end| end as i64),
                role: match axis {
                    0 if input.dims.len() > 1 => Role::Batch,
                    _ if input.dtype.is_float() => Role::Other,
                    _ => Role::Tokens,
                },
            });
            axes.chain(input.values.iter().map(|&range| Variable {
                name: None,
                range,
                role: Role::Value,
            }))
        });
        Self { profile, slots: slots.collect() }
    }

    /// The first slot of each variable.
    fn variables(&self, ties_equal_ranges: bool) -> Vec<usize> {
        let varies = |&slot: &usize| self.slots[slot].range.min != self.slots[slot].range.max;
        (0..self.slots.len())
            .filter(varies)
            .filter(|&slot| self.first_like(slot, ties_equal_ranges) == slot)
            .collect()
    }

    fn first_like(&self, slot: usize, ties_equal_ranges: bool) -> usize {
        let variable = &self.slots[slot];
        let is_like = |other: &Variable| match ties_equal_ranges {
            true => other.range == variable.range,
            false => variable.name.is_some() && other.name == variable.name,
        };
        self.slots[..slot].iter().position(is_like).unwrap_or(slot)
    }

    /// Every pair of variables meets in all four combinations of their ends.
    pub fn corners(&self) -> Vec<Corner> {
        let count = self.variables(false).len().min(MOST_VARIABLES);
        let mixed = (0..count.next_power_of_two().ilog2())
            .flat_map(|bit| [false, true].map(|end| Corner::Mixed(bit, end)));
        [false, true].into_iter().take(1 + count.min(1)).map(Corner::All).chain(mixed).collect()
    }

    /// What names such as `past_sequence_length + sequence_length` and `total_sequence_length` say.
    fn named_relations(&self) -> Vec<Relation> {
        let find = |is_it: &dyn Fn(&str) -> bool| {
            self.slots.iter().position(|variable| variable.name.as_deref().is_some_and(is_it))
        };
        let relation = |sum: usize| {
            let name = self.slots[sum].name.as_deref()?;
            let spelled = match name.strip_prefix("total_") {
                Some(rest) => format!("past_{rest} + {rest}"),
                None => name.contains('+').then(|| name.to_owned())?,
            };
            let mut relation = Relation { sum, terms: Vec::new(), offset: 0 };
            for term in spelled.split('+').map(str::trim) {
                match term.parse::<i64>() {
                    Ok(number) => relation.offset = relation.offset.checked_add(number)?,
                    Err(_) => relation.terms.push(find(&|name| name == term)?),
                }
            }
            Some(relation)
        };
        self.variables(false).into_iter().filter_map(relation).collect()
    }

    /// The likeliest first.
    pub fn guesses(&self) -> Vec<Guess> {
        let mut guesses =
            vec![Guess { ties_equal_ranges: false, relations: self.named_relations() }];
        guesses.extend(
            [false, true]
                .map(|ties_equal_ranges| Guess { ties_equal_ranges, relations: Vec::new() }),
        );
        for ties_equal_ranges in [false, true] {
            let variables = Some(self.variables(ties_equal_ranges))
                .filter(|variables| variables.len() <= MOST_VARIABLES)
                .unwrap_or_default();
            let pairs = || variables.iter().flat_map(|&a| variables.iter().map(move |&b| (a, b)));
            let terms = pairs()
                .filter(|(a, b)| a < b)
                .map(|(a, b)| vec![a, b])
                .chain(variables.iter().map(|&term| vec![term]));
            for terms in terms {
                let sums = variables.iter().filter(|sum| !terms.contains(sum));
                guesses.extend(sums.map(|&sum| Guess {
                    ties_equal_ranges,
                    relations: vec![Relation { sum, terms: terms.clone(), offset: 0 }],
                }));
            }
        }
        guesses
    }

    /// The point nearest to the corner at which the guess holds, if the ranges have one.
    pub fn point(&self, corner: Corner, guess: &Guess) -> Option<Point> {
        let mut numbers: Vec<_> = self.slots.iter().map(|variable| variable.range.min).collect();
        for (number, slot) in self.variables(guess.ties_equal_ranges).into_iter().enumerate() {
            let Variable { range: range @ Range { min, opt, max, .. }, role, .. } =
                self.slots[slot];
            numbers[slot] = match (corner, role) {
                (Corner::All(true), _) => max,
                (Corner::Mixed(bit, is_set), _) if (number >> bit & 1 == 1) == is_set => max,
                (Corner::All(_) | Corner::Mixed(..), _) => min,
                (Corner::Small { batch, .. }, Role::Batch) => range.nearest(batch),
                (Corner::Small { tokens, .. }, Role::Tokens) => range.nearest(tokens),
                (Corner::Small { tokens, .. }, Role::Other) => range.nearest(4 * tokens),
                (Corner::Small { .. }, Role::Value) | (Corner::Opt, _) => opt,
            };
        }
        for Relation { sum, terms, offset } in &guess.relations {
            let total = |numbers: &[i64]| {
                terms.iter().map(|&term| numbers[term]).fold(*offset, i64::saturating_add)
            };
            let clamped = |slot: usize, number: i64| self.slots[slot].range.nearest(number);
            numbers[*sum] = clamped(*sum, total(&numbers));
            for &term in terms {
                numbers[term] = clamped(
                    term,
                    numbers[term].saturating_add(numbers[*sum].saturating_sub(total(&numbers))),
                );
            }
            if total(&numbers) != numbers[*sum] {
                return None;
            }
        }
        let mut numbers =
            (0..numbers.len()).map(|slot| numbers[self.first_like(slot, guess.ties_equal_ranges)]);
        let of_input = |input: &Input| {
            let shape =
                numbers.by_ref().take(input.dims.len()).map(|length| length as usize).collect();
            (shape, numbers.by_ref().take(input.values.len()).collect())
        };
        Some(self.profile.inputs.iter().map(of_input).collect())
    }
}
