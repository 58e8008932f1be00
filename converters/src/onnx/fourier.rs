//! Fourier transforms. A short transform is one matmul, and a long one is split into short ones.

use std::f64::consts::{FRAC_PI_2, TAU};

use crate::prelude::*;

/// Up to this signal length, the DFT matrix is small and a single matmul is fastest.
const LONGEST_DIRECT: i64 = 256;

/// The real and the imaginary parts, in float32.
type Complex = [Value; 2];

fn each(z: &Complex, function: impl Fn(&Value) -> Result<Value>) -> Result<Complex> {
    Ok([function(&z[0])?, function(&z[1])?])
}

/// Extends `product`, a real bilinear operation such as a multiply or matmul, to complex operands.
fn complex_product(
    b: &Builder,
    [a, ai]: &Complex,
    [c, ci]: &Complex,
    product: impl Fn(&Value, &Value) -> Result<Value>,
) -> Result<Complex> {
    if ai.is_all(0.0) {
        return Ok([product(a, c)?, product(a, ci)?]);
    }
    Ok([b.sub(product(a, c)?, product(ai, ci)?)?, b.add(product(a, ci)?, product(ai, c)?)?])
}

/// `exp(-2πi · steps / period)`. Each angle is folded into ±π/2 in integers, so that it stays accurate,
/// and the roots on the axes are exact.
fn roots_of_unity(b: &Builder, steps: &Value, period: &Dim) -> Result<Complex> {
    let quarter_steps = b.mul(b.remainder(steps, period)?, 4)?;
    let sine_after = |quarter_turns: i64| {
        let phase = b.add(&quarter_steps, &(period * (quarter_turns + 1)))?;
        let from_peak = b.abs(&b.sub(b.remainder(&phase, &(period * 4))?, &(period * 2))?)?;
        let folded = b.cast(&b.sub(period, from_peak)?, DType::Float32)?;
        b.sin(&b.div(b.mul(folded, FRAC_PI_2)?, period)?)
    };
    Ok([sine_after(1)?, sine_after(2)?])
}

fn twiddles(b: &Builder, shape: [Dim; 2], period: &Dim) -> Result<Complex> {
    roots_of_unity(
        b,
        &b.mul(b.positions(&shape, 0, DType::Int64)?, b.positions(&shape, 1, DType::Int64)?)?,
        period,
    )
}

fn conjugate(b: &Builder, [real, imaginary]: Complex) -> Result<Complex> {
    Ok([real, b.neg(&imaginary)?])
}

/// The forward transform of each row of a matrix.
fn transform(b: &Builder, z: &Complex) -> Result<Complex> {
    let [rows, length] = z[0].dims()?;
    if length.is_at_most(LONGEST_DIRECT) {
        return complex_product(
            b,
            z,
            &twiddles(b, [length.clone(), length.clone()], &length)?,
            |x, y| b.matmul(x, y),
        );
    }
    let factor = length.fixed().and_then(|length| {
        (2..=LONGEST_DIRECT.min(length.isqrt())).rev().find(|factor| length % factor == 0)
    });
    let Some(outer) = factor.map(Dim::from) else { return chirp_transform(b, z) };
    // Cooley-Tukey: reshape each row to `[outer, inner]`, transform the columns, multiply by the
    // twiddle factors, then transform the rows.
    let inner = length.floor_div(&outer);
    let table = each(z, |x| b.reshape(x, &[rows.clone(), outer.clone(), inner.clone()]))?;
    let columns = complex_product(
        b,
        &table,
        &twiddles(b, [outer.clone(), outer.clone()], &outer)?,
        |x, y| b.matmul(y, x),
    )?;
    let twisted = complex_product(
        b,
        &columns,
        &twiddles(b, [outer.clone(), inner.clone()], &length)?,
        |x, y| b.mul(x, y),
    )?;
    let done = transform(b, &each(&twisted, |x| b.merge_axes(x, 0..2))?)?;
    each(&done, |x| {
        b.merge_axes(
            &b.transpose(
                &b.reshape(x, &[rows.clone(), outer.clone(), inner.clone()])?,
                &[0, 2, 1],
            )?,
            1..3,
        )
    })
}

/// Bluestein's algorithm: computes a transform of prime or dynamic length as a convolution whose
/// length is a power of two.
fn chirp_transform(b: &Builder, z: &Complex) -> Result<Complex> {
    let [_, length] = z[0].dims()?;
    // An engine always has bounds, and an exported model may have none.
    if b.parser().is_some() && length.bounds().max >= i32::MAX.into() {
        decline!(unless Remedy::InputShapes, "a transform is as long as its length's bound, and {length} has none");
    }
    let size =
        Dim::from((2 * length.bounds().max.min(i32::MAX.into()) as usize).next_power_of_two());
    let chirp = |places: &Value| {
        roots_of_unity(b, &b.with_rank(&b.mul(places, places)?, 2)?, &(&length * 2))
    };
    let (signal_chirp, places) =
        (chirp(&b.iota(&length, DType::Int64)?)?, b.iota(&size, DType::Int64)?);
    let kernel = conjugate(b, chirp(&b.min(&places, b.sub(&size, &places)?)?)?)?;
    let signal = each(&complex_product(b, z, &signal_chirp, |x, y| b.mul(x, y))?, |x| {
        with_length(b, x, &size)
    })?;
    let spectrum =
        complex_product(b, &transform(b, &signal)?, &transform(b, &kernel)?, |x, y| b.mul(x, y))?;
    complex_product(
        b,
        &each(&inverse_transform(b, spectrum)?, |x| with_length(b, x, &length))?,
        &signal_chirp,
        |x, y| b.mul(x, y),
    )
}

fn inverse_transform(b: &Builder, z: Complex) -> Result<Complex> {
    each(&conjugate(b, transform(b, &conjugate(b, z)?)?)?, |x| b.div(x, &x.shape()[1]))
}

/// Trims or zero-pads each row of a matrix to `length` elements.
fn with_length(b: &Builder, rows: &Value, length: &Dim) -> Result<Value> {
    b.pad(rows, &[(0.into(), length - &rows.shape()[1])], 0)
}

/// The DFT of `x` along `axis`. The last dimension of `x` is 1 (real) or 2 (real and imaginary).
fn fourier(
    b: &Builder,
    x: &Value,
    axis: usize,
    length: &Dim,
    inverse: bool,
    onesided: bool,
) -> Result<Value> {
    let last = x.rank() - 1;
    require!(
        axis < last && !length.is_at_most(0),
        "axis {axis} of {x} cannot be transformed at length {length}"
    );
    if b.is_unbounded_by_data(length) {
        decline!(unless Remedy::InputValues,
            "data decides the transform's length, which needs a bound; make it a constant or, if it is an input, give \
             the range of its values"
        );
    }
    let moved = b.move_axis(&to_float32(b, x)?, axis, last - 1)?;
    let rows = b.merge_axes(&moved, 0..last - 1)?;
    let half = length.floor_div(2) + 1;
    let part = |index: usize| {
        with_length(b, &b.index(&rows, 2, index)?, if inverse && onesided { &half } else { length })
    };
    let real = part(0)?;
    let mut z = match x.shape()[last].fixed() {
        Some(1) => [real.clone(), b.full(real.shape(), DType::Float32, 0)?],
        Some(2) => [real, part(1)?],
        _ => {
            decline!(unless Remedy::InputShapes, "the last dimension of {x} is not fixed at 1 or 2")
        }
    };
    let parts = match (inverse, onesided) {
        (false, false) => transform(b, &z)?.to_vec(),
        (false, true) => each(&transform(b, &z)?, |x| with_length(b, x, &half))?.to_vec(),
        (true, false) => inverse_transform(b, z)?.to_vec(),
        // The omitted half of the spectrum mirrors the given half, so each mirrored frequency
        // counts twice in the real output.
        (true, true) => {
            let is_own_mirror =
                b.equal(b.remainder(&b.mul(b.iota(&half, DType::Int64)?, 2)?, length)?, 0)?;
            z = each(&z, |x| with_length(b, &b.select(&is_own_mirror, x, b.mul(x, 2)?)?, length))?;
            inverse_transform(b, z)?[..1].to_vec()
        }
    };
    let result = b.reshape_axes(&b.stack(&parts, 2)?, 0..1, &moved.shape()[..last - 1])?;
    b.cast(&b.move_axis(&result, last - 1, axis)?, x.dtype())
}

fn dft(op: &Op, b: &Builder) -> Result<Value> {
    let (x, inverse, onesided) =
        (op.input(0)?, op.attribute_or("inverse", false)?, op.attribute_or("onesided", false)?);
    let axis = match op.constant_input(2, "axis")? {
        Some(axis) => resolve_axis(b.element(&axis.into())?.bounds().min, x.rank())?,
        None => op.axis_or("axis", if op.opset() < 20 { 1 } else { -2 }, x.rank())?,
    };
    let length = match op.optional_input(1) {
        Some(length) => b.element(&length)?,
        None if inverse && onesided => (&x.shape()[axis] - 1) * 2,
        None => x.shape()[axis].clone(),
    };
    fourier(b, &x, axis, &length, inverse, onesided)
}

fn stft(op: &Op, b: &Builder) -> Result<Value> {
    let (signal, step, window) = (op.input(0)?, b.element(&op.input(1)?)?, op.optional_input(2));
    let signal = if signal.rank() == 2 { b.unsqueeze(&signal, &[2])? } else { signal };
    let [_, samples, _] = signal.dims()?;
    let length = match op.optional_input(3) {
        Some(length) => b.element(&length).map(|length| {
            if b.is_from_data(&length) { length.clamp(1, &samples) } else { length }
        })?,
        None => window.as_ref().map_or(samples.clone(), Value::volume),
    };
    require!(
        !step.is_at_most(0) && !length.is_at_least(&samples + 1),
        "the frame length {length} or the frame step {step} is invalid for the signal {signal}"
    );
    let grid = [((samples - &length).floor_div(&step) + 1).max(0), length.clone()];
    let places = b.add(
        b.mul(b.positions(&grid, 0, DType::Int32)?, step)?,
        b.positions(&grid, 1, DType::Int32)?,
    )?;
    let frames = b.gather(&signal, &places, 1)?;
    let frames =
        window.map_or(Ok(frames.clone()), |window| b.mul(&frames, b.along(&window, 2, 4)?))?;
    fourier(b, &frames, 2, &length, false, op.attribute_or("onesided", true)?)
}

/// The sum of `coefficients[k] · cos(2πk · n / size)`.
fn cosine_window(op: &Op, b: &Builder, coefficients: &[f32]) -> Result<Value> {
    let size = b.element(&op.input(0)?)?;
    let period = if op.attribute_or("periodic", true)? { size.clone() } else { &size - 1 };
    let angles =
        b.mul(b.iota(&size, DType::Float32)?, b.div(TAU, b.typed(period, DType::Float32)?)?)?;
    let add_term = |sum, (k, &coefficient): (usize, &f32)| {
        b.add(sum, b.mul(b.cos(&b.mul(&angles, k)?)?, coefficient)?)
    };
    let first = Value::number(DType::Float32, coefficients[0].into());
    b.cast(&coefficients.iter().enumerate().skip(1).try_fold(first, add_term)?, output_type(op, b)?)
}

fn output_type(op: &Op, b: &Builder) -> Result<DType> {
    let dtype = dtype_attribute(op, "output_datatype")?.unwrap_or(DType::Float32);
    b.carrier(dtype).map(|_| dtype)
}

fn hamming_window(op: &Op, b: &Builder) -> Result<Value> {
    let (alpha, beta) = if op.opset() < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    cosine_window(op, b, &[op.attribute_or("alpha", alpha)?, -op.attribute_or("beta", beta)?])
}

fn mel_weight_matrix(op: &Op, b: &Builder) -> Result<Value> {
    let number = |index: usize| match op.input(index)?.as_number() {
        Some(number) => Ok(number),
        None => decline!(
            "input {index} is computed at run time; export the model with it as a constant"
        ),
    };
    let [bands, length, rate, low, high] =
        [number(0)?, number(1)?, number(2)?, number(3)?, number(4)?];
    require!(
        (0.0..=65536.0).contains(&bands),
        "input `num_mel_bins` is {bands}, not between 0 and 65536"
    );
    // The bands' edges are evenly spaced on the mel scale, and rounded down to a bin.
    let [low, high] = [low, high].map(|hertz| (hertz / 700.0).ln_1p());
    let edge = |index: usize| {
        ((length + 1.0) * 700.0 * (low + (high - low) * index as f64 / (bands + 2.0)).exp_m1()
            / rate)
            .floor() as f32
    };
    let [start, centre, end] = [0, 1, 2].map(|offset| {
        Value::from(Tensor::vector((0..bands as usize).map(|band| edge(band + offset)).collect()))
    });
    let bins = b.unsqueeze(&b.iota(length as i64 / 2 + 1, DType::Float32)?, &[1])?;
    let (rising, falling) = (
        b.div(b.sub(&bins, &start)?, b.sub(&centre, &start)?)?,
        b.div(b.sub(&end, &bins)?, b.sub(&end, &centre)?)?,
    );
    let slope = b.select(&b.less(&bins, &centre)?, rising, falling)?;
    b.cast(&b.select(&b.equal(bins, centre)?, 1, b.max(slope, 0)?)?, output_type(op, b)?)
}

pub fn table() -> Vec<Converter> {
    vec![
        row("BlackmanWindow", 17.., |op, b| cosine_window(op, b, &[0.42, -0.5, 0.08])),
        row("DFT", 17.., dft),
        row("HammingWindow", 17.., hamming_window),
        row("HannWindow", 17.., |op, b| cosine_window(op, b, &[0.5, -0.5])),
        row("MelWeightMatrix", 17.., mel_weight_matrix),
        row("STFT", 17.., stft),
    ]
}
