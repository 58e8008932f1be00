//! The bounds of layers that only move elements from their inputs to their output.

use trtforge_layers::{GatherMode, LayerKind, LoopOutput, SampleMode, Shuffle, Slice};
use trtforge_tensor::Dim;

use super::Operands;
use super::cell::Cell;
use super::envelope::{Envelope, matching_runs};

fn permuted(shape: &[Dim], order: &Option<Vec<usize>>) -> Vec<Dim> {
    order
        .as_ref()
        .map_or(shape.to_vec(), |order| order.iter().map(|&axis| shape[axis].clone()).collect())
}

/// Where an axis is after a transpose.
fn place_of(axis: usize, order: &Option<Vec<usize>>) -> usize {
    order.iter().flatten().position(|&source| source == axis).unwrap_or(axis)
}

impl Operands<'_> {
    pub(super) fn moved(&self) -> Option<Envelope> {
        use LayerKind::*;
        let (x, rank) = (self.envelope(0), self.result.shape.len());
        let with_axes = |mut envelope: Envelope, axes: std::ops::Range<usize>, count: usize| {
            envelope.shape.splice(axes, vec![1; count]);
            envelope
        };
        Some(match &self.layer.kind {
            ConditionalInput(_) | Identity => x.clone(),
            Shuffle(layer) => {
                let ([from, to], transposed) =
                    (self.reshape(layer), |x: Envelope, order: &Option<Vec<usize>>| {
                        order.as_ref().map_or(x.clone(), |order| x.transposed(order))
                    });
                transposed(transposed(x.clone(), &layer.first).reshaped(&from, &to), &layer.second)
            }
            Slice(layer) => self.sliced(layer),
            Concatenation { axis } => {
                let parts = 0..self.layer.inputs.len();
                let fixed = |index| {
                    Some((self.envelope(index), self.shape(index)[*axis].fixed()? as usize))
                };
                let varies_elsewhere = parts.clone().any(|index| {
                    self.envelope(index)
                        .shape
                        .iter()
                        .enumerate()
                        .any(|(other, &length)| other != *axis && length > 1)
                });
                let fixed = parts
                    .clone()
                    .map(fixed)
                    .collect::<Option<Vec<_>>>()
                    .filter(|_| !varies_elsewhere);
                fixed.and_then(|parts| Envelope::concatenated(&parts, *axis)).or_else(|| {
                    let parts =
                        parts.map(|index| self.envelope(index).collapsed(|other| other == *axis));
                    parts.reduce(|a, b| a.zip(&b, Cell::either))
                })?
            }
            Gather { mode: GatherMode::Default, axis, .. } => {
                let rows = x.collapsed(|other| other == *axis).map(Cell::or_zero);
                with_axes(rows, *axis..axis + 1, self.shape(1).len())
            }
            Gather { .. } | ReverseSequence { .. } | TopK { .. } => {
                Envelope::all(rank, x.whole().or_zero())
            }
            Scatter { .. } => Envelope::all(rank, x.whole().either(self.envelope(2).whole())),
            // A cache holds only what earlier runs have written, and zeros.
            KvCacheUpdate => self.envelope(1).collapsed(|axis| axis == 2).map(Cell::or_zero),
            OneHot { .. } => Envelope::all(rank, self.envelope(1).whole()),
            Select => {
                // PyTorch writes Softplus as a choice of `x` where that is large.
                let level = self.known(0).exceeds.filter(|(x, _)| *x == self.id(1));
                let level = level.map_or(f64::NEG_INFINITY, |(_, level)| level);
                self.envelope(1).zip(self.envelope(2), |chosen, other| match chosen.high < level {
                    true => other,
                    false => Cell { low: chosen.low.max(level), ..chosen }.either(other),
                })
            }
            ConditionalOutput(_) => x.zip(self.envelope(1), Cell::either),
            Iterator { axis, .. } => {
                with_axes(x.collapsed(|other| other == *axis), *axis..axis + 1, 0)
            }
            LoopOutput { kind: self::LoopOutput::LastValue, .. } => x.clone(),
            LoopOutput { axis, .. } => with_axes(x.map(Cell::or_zero), *axis..*axis, 1),
            _ => return None,
        })
    }

    /// The shapes before and after a shuffle's reshape.
    fn reshape(&self, layer: &Shuffle) -> [Vec<Dim>; 2] {
        let rank = self.result.shape.len();
        let after = (0..rank).map(|axis| self.result.shape[place_of(axis, &layer.second)].clone());
        [permuted(self.shape(0), &layer.first), after.collect()]
    }

    /// Where an axis is after a shuffle, unless the reshape splits or merges it.
    pub(super) fn shuffled_axis(&self, layer: &Shuffle, axis: usize) -> Option<usize> {
        let ([from, to], axis) = (self.reshape(layer), place_of(axis, &layer.first));
        let (_, run) =
            matching_runs(&from, &to).into_iter().find(|(run, _)| run.contains(&axis))?;
        let volume: Dim = to[run.clone()].iter().product();
        let place = run
            .into_iter()
            .find(|&candidate| to[candidate] == from[axis] && volume == from[axis])?;
        Some(place_of(place, &layer.second))
    }

    fn sliced(&self, layer: &Slice) -> Envelope {
        let mut x = self.envelope(0).clone();
        for (axis, length) in self.result.shape.iter().enumerate() {
            let old = x.shape[axis] as i64;
            let span = || {
                Some((layer.start.as_ref()?[axis], length.fixed()?, layer.stride.as_ref()?[axis]))
            };
            let is_inside = |&(start, size, stride): &(i64, i64, i64)| {
                (1..=old).contains(&size)
                    && [start, start + (size - 1) * stride].iter().all(|end| (0..old).contains(end))
            };
            x = match span().filter(is_inside) {
                _ if old == 1 => continue,
                Some((start, size, stride)) => {
                    x.picked(axis, size as usize, |at| (start + at as i64 * stride) as usize)
                }
                None => x.collapsed(|other| other == axis),
            };
        }
        match (layer.outside, self.layer.inputs.get(4)) {
            (SampleMode::Fill, Some(Some(_))) => {
                x.map(|cell| cell.either(self.envelope(4).cells[0]).estimated_as(cell))
            }
            (SampleMode::Fill, _) => x.map(Cell::or_zero),
            _ => x,
        }
    }
}
