//! Derives the bounds of a layer's output from the bounds of its inputs.

use trtforge_layers::{
    Convolution, Distribution, ElementWiseOperation, InterpolationMode, LayerKind, MatrixOperation,
    PoolingType, ReduceOperation,
};
use trtforge_tensor::{DType, Dim, Tensor};

use super::cell::Cell;
use super::envelope::Envelope;
use super::products::{self, Factor};
use super::{Constraint, Operands, counts, pointwise};

/// The most that the weights of a cubic interpolation add up to in absolute value, over three axes.
const CUBIC_GAIN: f64 = 4.0;
/// The assumed ratio of a long softmax's root mean square to its mean.
const SOFTMAX_PEAK: f64 = 64.0;

/// No normal number that is made from 64 random bits is more standard deviations from its mean.
const NORMAL_REACH: f64 = 10.0;

impl Operands<'_> {
    /// The envelope of the layer's output. `None` if only the output's type bounds it.
    pub(super) fn result_envelope(&self) -> Option<Envelope> {
        let dtype = Some(self.result.dtype).filter(|&dtype| dtype != DType::Bool)?;
        // Integers wrap.
        self.exact_envelope().filter(|envelope| {
            dtype.integer_range().is_none_or(|(low, high)| {
                envelope.cells.iter().all(|cell| low as f64 <= cell.low && cell.high <= high as f64)
            })
        })
    }

    /// The same, if the output's type held every number.
    fn exact_envelope(&self) -> Option<Envelope> {
        use LayerKind::*;
        let (kind, rank) = (&self.layer.kind, self.result.shape.len());
        match *kind {
            Cast(to) if to.is_float() || self.network[self.id(0)].dtype.is_integer() => {
                return Some(self.envelope(0).clone());
            }
            Cast(_) => return Some(self.envelope(0).map(Cell::or_zero)),
            MatrixMultiply(left, right) => return Some(self.matmul(left, right)),
            Shape => {
                return Some(Envelope::along(0, 1, self.shape(0).iter().map(length).collect()))
                    .filter(|lengths| !lengths.cells.is_empty());
            }
            Fill(_) => {
                let steps = self.result.shape.iter().map(|dim| {
                    let [_, usual, most] = counts(dim);
                    Cell { high: most, ..Cell::uniform(0.0, usual) }.times(self.envelope(2).whole())
                });
                return Some(Envelope::all(rank, steps.fold(self.envelope(1).whole(), Cell::plus)));
            }
            Random(distribution) => {
                let [first, second] = [1, 2].map(|index| self.envelope(index).whole());
                let cell = match distribution {
                    Distribution::Uniform => {
                        Cell::uniform(first.low.min(second.low), first.high.max(second.high))
                    }
                    Distribution::Normal => {
                        let spread = second.bound();
                        Cell::centred(
                            first.bound() + NORMAL_REACH * spread,
                            first.mean_square() + spread * spread,
                        )
                    }
                };
                return Some(Envelope::all(rank, cell));
            }
            _ => {}
        }
        let x = self.envelope(0);
        if let Some(moved) = self.moved() {
            return Some(moved);
        }
        if self.result.dtype.is_integer() {
            match kind {
                // Division leaves no integer larger.
                ElementWise(ElementWiseOperation::Div | ElementWiseOperation::FloorDiv) => {
                    let quotients =
                        pointwise::binary(ElementWiseOperation::Div, x, self.envelope(1))?;
                    let largest = x.whole().bound();
                    return Some(quotients.map(|cell| Cell {
                        low: cell.low.floor().max(-largest),
                        high: cell.high.ceil().min(largest),
                        ..cell
                    }));
                }
                ElementWise(ElementWiseOperation::Pow) => return None,
                ElementWise(_) | Cumulative { .. } | Reduce { .. } | Unary(_) => {}
                _ => return None,
            }
        }
        if let Some(norm) = self.divides_by_norm() {
            let [_, usual, _] = counts(&self.volume(&norm.axes));
            return Some(Envelope::all(
                rank,
                Cell::centred(norm.factor.sqrt().recip(), (norm.factor * usual).recip().min(1.0)),
            ));
        }
        let per_channel = || x.collapsed(|axis| axis > 1).map(Cell::or_zero);
        Some(match kind {
            Activation { .. } | Unary(_) => pointwise::function(kind, x, None),
            ElementWise(ElementWiseOperation::Prod)
                if self.layer.inputs[0] == self.layer.inputs[1] =>
            {
                pointwise::power(x, 2.0)
            }
            ElementWise(operation) => pointwise::binary(*operation, x, self.envelope(1))?,
            ParametricRelu => x.zip(self.envelope(1), |x, slope| x.either(x.times(slope))),
            Scale { axis, scale, shift } => {
                let scaled = with_channels(x.clone(), *axis, scale.as_ref(), Cell::times);
                with_channels(scaled, *axis, shift.as_ref(), Cell::plus)
            }
            Convolution(layer) => self.convolution(layer, false)?,
            Deconvolution(layer) => self.convolution(layer, true)?,
            Attention { .. } => {
                // In grouped-query attention, the values have fewer heads than the output.
                let shares_heads = self.shape(2)[1] != self.result.shape[1];
                self.envelope(2)
                    .collapsed(|axis| axis == 2 || (axis == 1 && shares_heads))
                    .map(Cell::or_zero)
            }
            RotaryEmbedding { .. } => {
                let gain =
                    (self.envelope(1).whole().bound() + self.envelope(2).whole().bound()).max(1.0);
                x.collapsed(|axis| axis == 3)
                    .map(|cell| Cell::centred(cell.bound() * gain, cell.mean_square()))
            }
            Normalization { axes, groups, .. } => {
                let mut count = self.volume(axes);
                if *groups > 1 {
                    count = count * self.shape(0)[1].floor_div(*groups);
                }
                let normalized = Envelope::all(rank, Cell::centred(counts(&count)[2].sqrt(), 1.0));
                normalized.zip(self.envelope(1), Cell::times).zip(self.envelope(2), Cell::plus)
            }
            SoftMax { axis } => {
                let mean = counts(&self.shape(0)[*axis])[1].recip();
                // A small share of the elements usually takes most of the weight.
                let variance = mean.min((SOFTMAX_PEAK * mean).powi(2));
                Envelope::all(rank, Cell { low: 0.0, high: 1.0, mean, variance })
            }
            Reduce { operation, axes, keep_dims } => {
                let mut reduced = axes
                    .iter()
                    .try_fold(x.clone(), |x, &axis| self.reduced(*operation, &x, axis))?;
                axes.iter()
                    .rev()
                    .filter(|_| !keep_dims)
                    .for_each(|&axis| _ = reduced.shape.remove(axis));
                reduced
            }
            Cumulative { .. } => {
                let axis = self.known(1).constant.as_ref()?.to_i64()[0].rem_euclid(rank as i64);
                let [_, usual, most] = counts(&self.shape(0)[axis as usize]);
                Envelope::all(rank, x.whole().summed([0.0, usual, most]))
            }
            Pooling(layer) if layer.function == PoolingType::Average => per_channel(),
            // The maximum of a window lies about one standard deviation above the mean.
            Pooling(_) => {
                per_channel().map(|cell| Cell { mean: cell.mean + cell.variance.sqrt(), ..cell })
            }
            Resize(_) | GridSample { .. } => {
                let is_cubic = matches!(
                    kind,
                    Resize(trtforge_layers::Resize { interpolation: InterpolationMode::Cubic, .. })
                        | GridSample { interpolation: InterpolationMode::Cubic, .. }
                );
                let cells = x
                    .collapsed(|axis| axis > 1 || self.shape(0)[axis] != self.result.shape[axis])
                    .map(Cell::or_zero);
                cells.map(|cell| {
                    if is_cubic {
                        Cell::centred(cell.bound() * CUBIC_GAIN, 0.0).estimated_as(cell)
                    } else {
                        cell
                    }
                })
            }
            Lrn { alpha, beta, k, .. } if alpha.0 >= 0.0 => {
                x.map(|cell| cell.times(Cell::exactly(f64::from(k.0.powf(-beta.0)))).or_zero())
            }
            Dequantize { .. } => Envelope::all(rank, x.whole().times(self.envelope(1).whole())),
            _ => return None,
        })
    }

    fn volume(&self, axes: &[usize]) -> Dim {
        axes.iter().map(|&axis| &self.result.shape[axis]).product()
    }

    fn factor(&self, index: usize, operation: MatrixOperation) -> Factor<'_> {
        Factor {
            known: self.known(index),
            shape: self.shape(index),
            operation,
            is_left: index == 0,
        }
    }

    fn matmul(&self, left: MatrixOperation, right: MatrixOperation) -> Envelope {
        let mut product = products::matmul(&self.factor(0, left), &self.factor(1, right));
        let rows = product.shape.len() - 2;
        for (axis, operation) in [(rows + 1, right), (rows, left)] {
            if operation == MatrixOperation::Vector {
                product.shape.remove(axis);
            }
        }
        product
    }

    /// An attention layer's `query · keyᵀ`.
    pub(super) fn scores(&self) -> Envelope {
        let shares_heads = self.shape(0)[1] != self.shape(1)[1];
        let [query, key] = [0, 1].map(|index| {
            self.envelope(index).collapsed(|axis| axis == 2 || (axis == 1 && shares_heads))
        });
        products::sum(&query.zip(&key, Cell::times), 3, &self.shape(0)[3])
    }

    fn convolution(&self, layer: &Convolution, is_transposed: bool) -> Option<Envelope> {
        let x = self.envelope(0);
        let sums = match &layer.kernel {
            Some(kernel) => products::convolution(x, layer, kernel, is_transposed),
            None => {
                let terms = self.shape(1).iter().product::<Dim>().floor_div(layer.output_channels);
                let term = x.whole().or_zero().times(self.envelope(1).whole());
                Envelope::all(x.shape.len(), term.summed(counts(&terms)))
            }
        };
        Some(match self.layer.inputs.get(2) {
            Some(Some(_)) => sums.map(|cell| cell.plus(self.envelope(2).whole())),
            _ => with_channels(sums, 1, layer.bias.as_ref(), Cell::plus),
        })
    }

    fn reduced(&self, operation: ReduceOperation, x: &Envelope, axis: usize) -> Option<Envelope> {
        let length = &self.shape(0)[axis];
        match operation {
            ReduceOperation::Sum => Some(products::sum(x, axis, length)),
            // The elements of a channel are correlated, so averaging lowers their variance only a
            // little.
            ReduceOperation::Avg => Some(
                x.collapsed(|other| other == axis)
                    .map(|cell| Cell { variance: cell.variance / 4.0, ..cell }),
            ),
            ReduceOperation::Max | ReduceOperation::Min => Some(x.collapsed(|other| other == axis)),
            ReduceOperation::Prod => None,
        }
    }

    /// The constraint that the output's elements satisfy together, if any.
    pub(super) fn result_constraint(&self) -> Option<Constraint> {
        use {ElementWiseOperation::*, LayerKind::*};
        let constraint_of = |index: usize| self.known(index).constraint;
        let is_constant = |index: usize| {
            self.known(index).constant.as_ref().is_some_and(|tensor| {
                tensor.shape().iter().product::<usize>() == self.envelope(index).cells.len()
            })
        };
        let keeps_length =
            |index: usize, axis: usize| self.shape(index)[axis] == self.result.shape[axis];
        if let Some(norm) = self.divides_by_norm() {
            return norm.axes.last().map(|&axis| Constraint::Ellipsoid(axis));
        }
        match &self.layer.kind {
            Normalization { axes, .. } if is_constant(1) && is_constant(2) => {
                axes.last().map(|&axis| Constraint::Ellipsoid(axis))
            }
            SoftMax { axis } => Some(Constraint::Simplex(*axis)),
            Cast(to) if to.is_float() => constraint_of(0),
            ConditionalInput(_) | Identity => constraint_of(0),
            Shuffle(layer) => Some(match constraint_of(0)? {
                Constraint::Ellipsoid(axis) => Constraint::Ellipsoid(self.shuffled_axis(layer, axis)?),
                Constraint::Simplex(axis) => Constraint::Simplex(self.shuffled_axis(layer, axis)?),
            }),
            ElementWise(operation @ (Sum | Sub | Prod | Div)) => {
                let index = usize::from(is_constant(0) && *operation != Div);
                let is_affine = is_constant(1 - index);
                constraint_of(index).filter(|constraint| matches!(constraint, Constraint::Ellipsoid(axis) if is_affine && keeps_length(index, *axis)))
            }
            // A Select that replaces some probabilities with zeros, as a mask does, keeps the
            // simplex.
            Select => [1, 2].into_iter().find_map(|index| {
                let is_zero = || self.envelope(3 - index).whole().bound() == 0.0;
                constraint_of(index).filter(|constraint| matches!(constraint, Constraint::Simplex(axis) if keeps_length(index, *axis) && is_zero()))
            }),
            _ => None,
        }
    }
}

/// Combines each channel with its entry in `numbers`, or every channel with a single entry.
fn with_channels(
    x: Envelope,
    axis: usize,
    numbers: Option<&Tensor>,
    combine: fn(Cell, Cell) -> Cell,
) -> Envelope {
    let Some(numbers) = numbers else { return x };
    let cells = numbers.to_f64().iter().map(|&number| Cell::exactly(number)).collect();
    x.zip(&Envelope::along(axis, x.shape.len(), cells), combine)
}

fn length(dim: &Dim) -> Cell {
    let [low, usual, high] = counts(dim);
    Cell { low, high, ..Cell::exactly(usual.min(high)) }
}
