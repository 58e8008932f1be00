//! The type in which a GPU sums the products of float16 operands. The evaluator takes float32.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use trtforge::convert::{Builder, Value};
use trtforge::tensorrt::BuildOptions;
use trtforge::{DType, Tensor};
use trtforge_layers::{Padding, Window};

use super::{engine, prefix, runner};
use crate::trial;

const TERMS: usize = 4096;
const COLUMNS: usize = 64;
/// A float16 sum that has reached `LARGE` loses even a block of `SMALL` terms.
const LARGE: f32 = 2048.0;
const SMALL: f32 = 1.0 / 64.0;

/// Multiplies `[rows, TERMS]` by `[TERMS, COLUMNS]`.
type Product = fn(&Builder, &Value, &Value) -> Result<Value>;

pub fn trials() -> Vec<Trial> {
    let forms: [(&str, Product); 3] = [
        ("matmul", |b, x, weights| Ok(b.matmul(x, weights)?)),
        ("matmul_of_widened_operands", |b, x, weights| {
            let [x, weights] = [b.cast(x, DType::Float32)?, b.cast(weights, DType::Float32)?];
            Ok(b.cast(&b.matmul(&x, &weights)?, DType::Float16)?)
        }),
        ("convolution", |b, x, weights| {
            let image = |matrix: &Value| b.unsqueeze(matrix, &[2, 3]);
            let padding = Padding::none(2);
            let window =
                Window { size: vec![1; 2], stride: vec![1; 2], dilation: vec![1; 2], padding };
            Ok(b.convolve(&image(x)?, &image(&b.transpose(weights, &[1, 0])?)?, None, window, 1)?)
        }),
    ];
    // One row takes another kernel than many.
    let each = forms.into_iter().flat_map(|form| [(form, 1), (form, 128)]);
    each.map(|((name, product), rows)| {
        trial(format!("{}questions::sums::{name}_{rows}", prefix()), move || {
            sums_in_float32(product, rows)
        })
    })
    .collect()
}

fn sums_in_float32(product: Product, rows: usize) -> Result<()> {
    let term = |at: usize| match at % TERMS {
        0 => LARGE,
        last if last == TERMS - 1 => -LARGE,
        _ => SMALL,
    };
    let x = Tensor::from_f32(DType::Float16, &[rows, TERMS], (0..rows * TERMS).map(term).collect());
    let ones = Tensor::from_f32(DType::Float16, &[TERMS, COLUMNS], vec![1.0; TERMS * COLUMNS]);
    let b = Builder::default();
    let input = b.input("x", DType::Float16, vec![rows.into(), TERMS.into()])?;
    b.output("y", &product(&b, &input, &ones.into())?)?;
    let sums = runner(&engine(&b.finish(), BuildOptions::default())?)?.run(&[x])?.remove(0);
    let exact = (TERMS - 2) as f32 * SMALL;
    let wrong = sums.to_f32().iter().copied().find(|&sum| sum != exact);
    ensure!(
        wrong.is_none(),
        "the GPU sums in float16: it gives {wrong:?}, and float32 gives {exact}"
    );
    Ok(())
}
