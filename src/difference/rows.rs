//! Matches the rows of outputs that a ranking orders or picks. Any rounding makes rows whose scores nearly
//! tie change places, and lets one in or out where the list is cut off.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::Range;

use trtforge_layers::{Layer, LayerKind, Nesting, Network};
use trtforge_tensor::Tensor;

use super::expected::{Output, gap};

/// Rows lie along the first axis, or along the second after a batch.
pub(super) const ROW_AXES: usize = 2;
/// Rows that differ by more than this many times the limit, or by half their scale, are not the same row.
const PARTNER_MARGIN: f64 = 8.0;
/// Among more columns, one may fall by chance.
const WIDEST_WITH_SCORES: usize = 8;
/// The most elements that are compared in the search for partners.
const MOST_COMPARISONS: usize = 1 << 27;

/// What a near tie can do to an output, as its network shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Ties {
    #[default]
    None,
    /// An element or a row gives way to another, as after an argmax or a threshold.
    Replace,
    /// Rows also change places, as after a sort or a selection.
    Reorder,
}

/// The layers that rank or compare what comes from a matmul or a convolution, and so may be rounded.
pub(crate) fn choosing_layers(network: &Network) -> impl Iterator<Item = &Layer> {
    let is_rounded = network.downstream(|layer, follows| {
        (follows || layer.kind.is_product()) && layer.kind != LayerKind::Shape
    });
    network.layers.iter().filter(move |layer| {
        let chooses = match layer.kind {
            LayerKind::ElementWise(operation) => operation.is_comparison(),
            _ => matches!(layer.kind, LayerKind::TopK { .. }),
        };
        chooses && layer.operands().any(|id| is_rounded[id.index()] && network[id].dtype.is_float())
    })
}

impl Ties {
    /// One for each output.
    pub fn of(network: &Network) -> Vec<Self> {
        // A converter's own test for a special case, such as a range of 0, is no choice of the model's.
        let selects = network.layers.iter().filter(|layer| layer.kind == LayerKind::Select);
        let guards: HashSet<_> = selects.map(|select| (select.inputs[0], &select.source)).collect();
        let choices = choosing_layers(network)
            .filter(|layer| !guards.contains(&(Some(layer.outputs[0]), &layer.source)));
        let choices: HashSet<_> = choices.map(|layer| layer.outputs[0]).collect();
        let chooses = |layer: &Layer| layer.outputs.iter().any(|id| choices.contains(id));
        let is_chosen = network.downstream(|layer, follows| follows || chooses(layer));
        let nesting = Nesting::of(network);
        let is_ordered = network.downstream(|layer, follows| match layer.kind {
            // A loop that takes the best row each time is a sort.
            LayerKind::TopK { k, .. } if chooses(layer) => {
                k != Some(1) || !nesting.regions(layer.outputs[0]).is_empty()
            }
            LayerKind::Cumulative { .. } => {
                follows || layer.operands().any(|id| is_chosen[id.index()])
            }
            _ => follows,
        });
        let of_output = |at: usize| match (is_chosen[at], is_ordered[at]) {
            (false, _) => Self::None,
            (true, false) => Self::Replace,
            (true, true) => Self::Reorder,
        };
        network.outputs.iter().map(|port| of_output(port.tensor.index())).collect()
    }
}

/// The share of rows or elements that differ, less the few that near ties give by chance.
pub(super) fn share_beyond_chance(differing: usize, all: usize) -> f64 {
    differing.saturating_sub(all.isqrt() / 3) as f64 / all.max(1) as f64
}

/// One output on both sides, as rows of equal width.
struct Table<'t> {
    output: &'t Output,
    width: usize,
    expected: Cow<'t, [f64]>,
    actual: Cow<'t, [f64]>,
}

impl Table<'_> {
    /// The mean square of the differences over their scales. Integers must be equal.
    fn distance(
        &self,
        [expected, actual]: [usize; 2],
        columns: impl ExactSizeIterator<Item = usize>,
    ) -> f64 {
        let count = columns.len().max(1) as f64;
        let square = |column: usize| {
            let at = expected * self.width + column;
            match gap(self.expected[at], self.actual[actual * self.width + column]) {
                0.0 => 0.0,
                _ if self.output.parts.is_empty() => f64::INFINITY,
                gap => (gap / self.output.scale_at(at)).powi(2),
            }
        };
        columns.map(square).sum::<f64>() / count
    }

    /// The columns of floats that never rise from row to row on one side. Those hold scores.
    fn falling(&self, values: &[f64], rows: &Range<usize>) -> Vec<usize> {
        let falls = |&column: &usize| {
            rows.clone().map(|row| values[row * self.width + column]).is_sorted_by(|a, b| a >= b)
        };
        (0..self.width)
            .filter(|_| !self.output.parts.is_empty() && self.width <= WIDEST_WITH_SCORES)
            .filter(falls)
            .collect()
    }
}

/// The rows of one item of a batch: on the expected side, and on the actual one.
struct Lists<'l> {
    tables: &'l [Table<'l>],
    rows: [Range<usize>; 2],
    is_taken: [Vec<bool>; 2],
}

impl Lists<'_> {
    /// Pairs the rows that are still free, the nearest first, as far as they lie within `furthest`.
    fn pair(
        &mut self,
        reach: usize,
        furthest: f64,
        distance: impl Fn([usize; 2]) -> f64,
    ) -> Vec<[usize; 2]> {
        let in_tables = |pair: [usize; 2]| [0, 1].map(|side| self.rows[side].start + pair[side]);
        let mut candidates = Vec::new();
        for row in (0..self.rows[0].len()).filter(|&row| !self.is_taken[0][row]) {
            for other in row.saturating_sub(reach)..self.rows[1].len().min(row + reach + 1) {
                let distance = distance(in_tables([row, other]));
                candidates
                    .extend((distance <= furthest * furthest).then_some((distance, [row, other])));
            }
        }
        candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
        let [expected, actual] = &mut self.is_taken;
        let take = |&[row, other]: &[usize; 2]| {
            let are_free = !expected[row] && !actual[other];
            (expected[row], actual[other]) = (expected[row] || are_free, actual[other] || are_free);
            are_free
        };
        candidates.into_iter().map(|(_, pair)| pair).filter(take).map(in_tables).collect()
    }

    /// The rows that agree, and how many more gave way to another row with the same scores.
    fn partners(&mut self, reach: usize, limit: f64) -> (Vec<[usize; 2]>, usize) {
        let (tables, [expected, actual]) = (self.tables, &self.rows);
        let scores: Vec<_> =
            tables.iter().map(|table| table.falling(&table.expected, expected)).collect();
        // If the scores fall on both sides and partners share them, then only near ties have changed places.
        let is_sorted = tables.iter().zip(&scores).any(|(table, columns)| {
            table.falling(&table.actual, actual).iter().any(|column| columns.contains(column))
        });
        let reach = if is_sorted || scores.iter().all(Vec::is_empty) { reach } else { 0 };
        let partners = self.pair(reach, (limit * PARTNER_MARGIN).min(0.5), |pair| {
            tables.iter().map(|table| table.distance(pair, 0..table.width)).fold(0.0, f64::max)
        });
        let rivals = self.pair(reach, limit, |pair| {
            let of_table = |(table, columns): (&Table, &Vec<usize>)| {
                table.distance(pair, columns.iter().copied())
            };
            tables.iter().zip(&scores).map(of_table).fold(0.0, f64::max)
        });
        // A fault in what the rows hold beside their scores would leave few partners.
        let rivals = rivals.len().min(partners.len()) * usize::from(is_sorted && reach > 0);
        (partners, rivals)
    }
}

/// Gives each expected row its partner's values, or its own if it has none, and the share of rows with no
/// partner and no rival. The first `axes` axes are the batch, if any, and the rows. `None` if the rows cannot
/// be matched.
pub(super) fn match_rows(
    pairs: &[(&Output, Tensor)],
    axes: usize,
    limit: f64,
) -> Option<(Vec<Tensor>, f64)> {
    let [expected, actual] = [&pairs[0].0.shape[..axes], &pairs[0].1.shape()[..axes]];
    let (counts, batch) =
        ([expected[axes - 1], actual[axes - 1]], expected[..axes - 1].iter().product::<usize>());
    let mut tables = Vec::new();
    for (output, tensor) in pairs {
        let row =
            Some(&output.tensor.shape()[axes..]).filter(|row| *row == &tensor.shape()[axes..])?;
        let (expected, actual) = (output.tensor.to_f64(), tensor.to_f64());
        tables.push(Table { output, width: row.iter().product(), expected, actual });
    }
    let width: usize = tables.iter().map(|table| table.width).sum();
    // A single float finds a partner by chance.
    if expected[..axes - 1] != actual[..axes - 1]
        || (width == 1 && !tables[0].output.parts.is_empty())
    {
        return None;
    }
    let (most, may_move) =
        (counts[0].max(counts[1]), pairs.iter().all(|(output, _)| output.ties == Ties::Reorder));
    // A single integer finds a partner by chance too, if it may move anywhere.
    let reach = if width == 1 { (most / 2).max(2) } else { most };
    let reach = reach.min(MOST_COMPARISONS / (2 * most * batch * width).max(1));
    let mut matched: Vec<_> = tables.iter().map(|table| table.expected.to_vec()).collect();
    let (mut unmatched, mut of_lists) = (0, 0.0);
    for item in 0..batch {
        let (rows, is_taken) = (
            counts.map(|count| item * count..(item + 1) * count),
            counts.map(|count| vec![false; count]),
        );
        let (partners, rivals) = Lists { tables: &tables, rows, is_taken }
            .partners(reach * usize::from(may_move), limit);
        unmatched += most - partners.len() - rivals;
        of_lists += share_beyond_chance(most - partners.len() - rivals, most) / batch as f64;
        for (Table { width, actual, .. }, matched) in tables.iter().zip(&mut matched) {
            for [to, from] in partners.iter().map(|pair| pair.map(|row| row * width)) {
                matched[to..to + width].copy_from_slice(&actual[from..from + width]);
            }
        }
    }
    let tensors = pairs.iter().zip(matched).map(|((output, _), values)| {
        Tensor::new(output.tensor.shape(), values).cast(output.tensor.dtype())
    });
    // Each ranked list of a batch has its own cut-off.
    let of_all = share_beyond_chance(unmatched, most * batch);
    Some((tensors.collect(), if may_move { of_all.min(of_lists) } else { of_all }))
}
