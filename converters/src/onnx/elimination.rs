//! Determinants and inverses, by Gaussian elimination with partial pivoting.

use trtforge_layers::{TopKOperation, TripLimit};

use super::selection::first_extreme;
use crate::prelude::*;

/// An inverse up to this size needs no loop, so its steps fuse and it fits into a CUDA graph.
const LARGEST_UNROLLED: i64 = 4;

/// `[batch, size, size]`, in float32.
fn square_matrices(b: &Builder, x: &Value) -> Result<Value> {
    require!(
        x.rank() >= 2 && !x.shape()[x.rank() - 1].differs_from(&x.shape()[x.rank() - 2]),
        "{x} is not a square matrix or a batch of square matrices"
    );
    b.merge_axes(&to_float32(b, x)?, 0..x.rank() - 2)
}

/// Matrices whose row `k` has changed places with the later one that has the largest element in column `k`.
struct Pivoted {
    matrix: Value,
    /// The number of each row, and that of the one that was chosen.
    rows: Value,
    chosen: Value,
    row: Value,
    column: Value,
    pivot: Value,
}

impl Pivoted {
    fn new(b: &Builder, matrix: &Value, k: &Value) -> Result<Self> {
        let (rows, here) = (b.positions(matrix.shape(), 1, DType::Int64)?, b.flatten(k)?);
        let candidates = b.select(&b.less(&rows, k)?, -1, b.abs(&b.gather(matrix, &here, 2)?)?)?;
        let chosen = first_extreme(b, TopKOperation::Max, &candidates, 1)?;
        let order =
            b.select(&b.equal(&rows, k)?, &chosen, b.select(&b.equal(&rows, &chosen)?, k, &rows)?)?;
        let matrix = b.gather_elements(matrix, &b.expand(&order, matrix.shape())?, 1)?;
        let (row, column) = (b.gather(&matrix, &here, 1)?, b.gather(&matrix, &here, 2)?);
        Ok(Self { pivot: b.gather(&row, &here, 2)?, matrix, rows, chosen, row, column })
    }
}

fn determinant(op: &Op, b: &Builder) -> Result<Value> {
    let (x, columns) = (op.input(0)?, b.repeat());
    let matrices = square_matrices(b, &x)?;
    columns.limit(TripLimit::Count, &Value::from_dim(&matrices.shape()[2]))?;
    let (k, before) = (columns.iteration()?, columns.recurrence(&matrices)?);
    let product = columns.recurrence(&b.full(
        &[matrices.shape()[0].clone(), 1.into(), 1.into()],
        DType::Float32,
        1,
    )?)?;
    let Pivoted { matrix, rows, chosen, row, column, pivot } = Pivoted::new(b, &before, &k)?;
    let is_eliminated = b.and(b.greater(rows, &k)?, b.not(&b.equal(&pivot, 0)?)?)?;
    let factors = b.select(&is_eliminated, b.div(column, &pivot)?, 0)?;
    columns.update(&before, &b.sub(matrix, b.mul(factors, row)?)?)?;
    columns.update(
        &product,
        &b.mul(&product, b.select(&b.equal(chosen, k)?, &pivot, b.neg(&pivot)?)?)?,
    )?;
    b.cast(&b.reshape(&columns.last(&product)?, &x.shape()[..x.rank() - 2])?, x.dtype())
}

/// The steps that make a matrix the identity make the identity beside it the inverse.
fn inverse(op: &Op, b: &Builder) -> Result<Value> {
    let x = op.input(0)?;
    let matrices = square_matrices(b, &x)?;
    let (shape, size) = (matrices.shape(), &matrices.shape()[2]);
    let is_diagonal =
        b.equal(b.positions(shape, 1, DType::Int64)?, b.positions(shape, 2, DType::Int64)?)?;
    let both =
        b.concat(&[matrices.clone(), b.expand(&b.cast(&is_diagonal, DType::Float32)?, shape)?], 2)?;
    let step = |before: &Value, k: &Value| {
        let Pivoted { matrix, rows, row, column, pivot, .. } = Pivoted::new(b, before, k)?;
        let unit = b.div(row, pivot)?;
        b.select(&b.equal(rows, k)?, &unit, b.sub(matrix, b.mul(column, &unit)?)?)
    };
    let reduced = match size.fixed().filter(|&size| size <= LARGEST_UNROLLED) {
        Some(size) => (0..size).try_fold(both, |before, k| step(&before, &Value::from_dim(k)))?,
        None => {
            let columns = b.repeat();
            columns.limit(TripLimit::Count, &Value::from_dim(size))?;
            let before = columns.recurrence(&both)?;
            columns.update(&before, &step(&before, &columns.iteration()?)?)?;
            columns.last(&before)?
        }
    };
    b.cast(&b.reshape(&b.slice(&reduced, 2, Span::new(size, size))?, x.shape())?, x.dtype())
}

pub fn table() -> Vec<Converter> {
    vec![row("Det", 11.., determinant), row("com.microsoft::Inverse", 1.., inverse)]
}
