//! How far a quantized model's outputs are from the float model's.

use trtforge_tensor::Tensor;

use crate::difference::{LEAST_SPREAD, is_fill_beside};

/// Of a larger output, only this many elements are compared, so that references stay small.
const MOST_ELEMENTS: usize = 1 << 18;
/// A prime step through the elements, which no axis can fall in with.
const STEP: u64 = 2_654_435_761;

/// What is kept of one output of the float model.
pub(super) struct Expected {
    shape: Vec<usize>,
    /// The finite elements, by their positions. A mask's fill values would hide the others' errors.
    elements: Vec<(usize, f64)>,
}

impl Expected {
    pub fn all(outputs: &[Tensor]) -> Vec<Self> {
        outputs.iter().map(Self::of).collect()
    }

    fn of(output: &Tensor) -> Self {
        let places = (0..output.len().min(MOST_ELEMENTS) as u64)
            .map(|at| (at * STEP % output.len() as u64) as usize);
        let value_at = elements_of(output);
        let mut elements: Vec<_> =
            places.map(|at| (at, value_at(at))).filter(|(_, value)| value.is_finite()).collect();
        elements.sort_by(|a, b| a.1.abs().total_cmp(&b.1.abs()));
        let starts_fill = |pair: &[(usize, f64)]| {
            pair[0].1 != 0.0 && is_fill_beside(pair[1].1.abs(), pair[0].1.abs())
        };
        if let Some(last) =
            elements.windows(2).position(starts_fill).filter(|_| output.dtype().is_float())
        {
            elements.truncate(last + 1);
        }
        // In the order of memory, each comparison reads them faster.
        elements.sort_unstable_by_key(|element| element.0);
        Self { shape: output.shape().into(), elements }
    }
}

/// Reads elements without a float64 copy of a large output.
fn elements_of(tensor: &Tensor) -> Box<dyn Fn(usize) -> f64 + '_> {
    if tensor.dtype().is_float() {
        let values = tensor.to_f32();
        Box::new(move |at| values[at].into())
    } else {
        let values = tensor.to_i64();
        Box::new(move |at| values[at] as f64)
    }
}

/// The sums over all samples, for one output.
#[derive(Clone, Default)]
struct Sums {
    /// The float elements that were compared, their sum and squares, and the squared differences.
    count: f64,
    total: f64,
    squares: f64,
    gaps: f64,
    /// The elements that are integers and differ, or lie in an output of another shape.
    wrong: f64,
    all: f64,
}

#[derive(Default)]
pub(super) struct Deviation(Vec<Sums>);

impl Deviation {
    pub fn add(&mut self, actual: &[Tensor], expected: &[Expected]) {
        self.0.resize(expected.len(), Sums::default());
        for ((sums, actual), expected) in self.0.iter_mut().zip(actual).zip(expected) {
            if actual.shape() != expected.shape {
                let count = expected.elements.len().max(1) as f64;
                (sums.wrong, sums.all) = (sums.wrong + count, sums.all + count);
                continue;
            }
            let value_at = elements_of(actual);
            for &(at, value) in &expected.elements {
                let gap = value_at(at) - value;
                sums.all += 1.0;
                if actual.dtype().is_float() {
                    sums.count += 1.0;
                    sums.total += value;
                    sums.squares += value * value;
                    sums.gaps += if gap.is_nan() { f64::INFINITY } else { gap * gap };
                } else {
                    sums.wrong += f64::from(gap != 0.0);
                }
            }
        }
    }

    /// For each output: the root mean square of the differences over the standard deviation of the
    /// right values, or the share of wrong elements. An offset, as logits have, does not lower it.
    fn errors(&self) -> impl Iterator<Item = f64> {
        self.0.iter().map(|sums| {
            let spread = (sums.squares - sums.total.powi(2) / sums.count)
                .max(sums.squares * LEAST_SPREAD.powi(2));
            let of_floats = if sums.gaps > 0.0 { (sums.gaps / spread).sqrt() } else { 0.0 };
            of_floats.max(sums.wrong / sums.all.max(1.0))
        })
    }

    /// The error of the worst output. `None` if no element was compared.
    pub fn worst(&self) -> Option<f64> {
        self.0.iter().any(|sums| sums.all > 0.0).then(|| self.errors().fold(0.0, f64::max))
    }

    /// Independent causes add up in this.
    pub fn squared(&self) -> f64 {
        self.errors().map(|error| error * error).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(actual: Tensor, expected: Tensor) -> Option<f64> {
        let mut deviation = Deviation::default();
        deviation.add(&[actual], &Expected::all(&[expected]));
        deviation.worst()
    }

    #[test]
    fn neither_an_offset_nor_a_mask_hides_an_error() {
        let of = |actual: &[f32], expected: &[f32]| {
            error(Tensor::vector(actual.into()), Tensor::vector(expected.into()))
        };
        assert_eq!(of(&[-1.5, 1.5], &[-1.0, 1.0]), Some(0.5));
        assert_eq!(of(&[18.5, 21.5], &[19.0, 21.0]), Some(0.5));
        assert_eq!(of(&[-1.5, 1.5, -1e9], &[-1.0, 1.0, -1e9]), Some(0.5));
        assert_eq!(of(&[f32::NAN, 1.0], &[-1.0, 1.0]), Some(f64::INFINITY));
        assert_eq!(of(&[1.0], &[1.0, 2.0]), Some(1.0));
        assert_eq!(of(&[1.0], &[f32::NAN]), None);
        assert_eq!(
            error(Tensor::vector(vec![1i64, 2, 3, 900]), Tensor::vector(vec![1i64, 2, 3, 901])),
            Some(0.25)
        );
    }
}
