//! Second-order error feedback: each weight makes up for the rounding of those before it. This is
//! GPTQ (Frantar et al., 2023) in the form of QuIP (Chee et al., 2023), which needs no inverse.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, Axis, s};

/// Rows are worked on this many at a time, so that matmuls do most of the arithmetic.
const BLOCK: usize = 64;
/// Added to the Hessian's diagonal, as a share of each element and of their median.
const DAMPING: f32 = 0.01;
/// Correlations from few rows are partly chance. This share times channels over rows is added too.
const SHRINKAGE: f32 = 0.5;

pub(super) struct Feedback {
    /// The rows of the weights, from the quietest input to the loudest.
    order: Vec<usize>,
    /// In that order and above the diagonal: how much of each later row's error a row takes on.
    shares: Array2<f32>,
    /// For each row, what its squared error costs once the others have made up for it.
    pub costs: Vec<f32>,
}

impl Feedback {
    /// `hessian` sums over this many rows of inputs, which are then multiplied by `factors`. `None`
    /// if it is degenerate.
    pub fn new(hessian: &Array2<f32>, rows: usize, factors: Option<&[f32]>) -> Option<Self> {
        let (size, factor) = (hessian.nrows(), |at: usize| factors.map_or(1.0, |all| all[at]));
        let entry = |a: usize, b: usize| hessian[(a.min(b), a.max(b))] * factor(a) * factor(b);
        let mut order: Vec<_> = (0..size).collect();
        order.sort_by(|&a, &b| entry(a, a).total_cmp(&entry(b, b)));
        let active: Vec<_> = order.iter().map(|&at| entry(at, at)).filter(|&x| x > 0.0).collect();
        let floor = DAMPING * active.get(active.len() / 2)?;
        let growth = 1.0 + DAMPING + SHRINKAGE * size as f32 / rows as f32;
        let mut shares = Array2::from_shape_fn((size, size), |(a, b)| match a.cmp(&b) {
            std::cmp::Ordering::Less => entry(order[a], order[b]),
            std::cmp::Ordering::Equal => entry(order[a], order[a]) * growth + floor,
            std::cmp::Ordering::Greater => 0.0,
        });
        cholesky(&mut shares)?;
        let mut costs = vec![0.0; size];
        for (at, mut row) in shares.outer_iter_mut().enumerate() {
            costs[order[at]] = row[at].powi(2);
            row *= row[at].recip();
        }
        Some(Self { order, shares, costs })
    }

    /// `round` gets a row's number and the values to aim for, and replaces them by those that result.
    pub fn round(&self, weights: &Array2<f32>, mut round: impl FnMut(usize, &mut [f32])) {
        // A row holds its weights until it is rounded, and then its error.
        let mut rows = weights.select(Axis(0), &self.order);
        for start in (0..rows.nrows()).step_by(BLOCK).rev() {
            let end = (start + BLOCK).min(rows.nrows());
            let mut targets = rows.slice(s![start..end, ..]).to_owned();
            let (shares, errors) =
                (self.shares.slice(s![start..end, end..]), rows.slice(s![end.., ..]));
            general_mat_mul(1.0, &shares, &errors, 1.0, &mut targets);
            for at in (start..end).rev() {
                let mut target = targets.row_mut(at - start);
                (at + 1..end)
                    .for_each(|done| target.scaled_add(self.shares[(at, done)], &rows.row(done)));
                round(self.order[at], target.as_slice_mut().expect("it is row-major"));
                rows.row_mut(at).scaled_add(-1.0, &target);
            }
        }
    }
}

/// Replaces the upper triangle of a positive definite `H` by `U`, where `H = UᵀU`.
fn cholesky(matrix: &mut Array2<f32>) -> Option<()> {
    let size = matrix.nrows();
    for start in (0..size).step_by(BLOCK) {
        let count = BLOCK.min(size - start);
        let (done, mut block) =
            matrix.multi_slice_mut((s![..start, start..], s![start..start + count, start..]));
        general_mat_mul(-1.0, &done.slice(s![.., ..count]).t(), &done, 1.0, &mut block);
        for at in 0..count {
            let (above, mut row) = block.multi_slice_mut((s![..at, at..], s![at, at..]));
            above.outer_iter().for_each(|earlier| row.scaled_add(-earlier[0], &earlier));
            row *= Some(row[0].sqrt().recip()).filter(|inverse| inverse.is_normal())?;
        }
    }
    Some(())
}
