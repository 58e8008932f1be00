//! Index arithmetic that the kernels share.

/// Runs `$body` with `$element` as a byte array of the tensor's element size. Byte arrays need
/// no alignment, so mapped weights are read in place.
macro_rules! by_width {
    ($tensor:expr, $element:ident => $body:expr) => {
        match $tensor.dtype().bits() {
            8 => by_width!(@ 1, $element => $body),
            16 => by_width!(@ 2, $element => $body),
            32 => by_width!(@ 4, $element => $body),
            _ => by_width!(@ 8, $element => $body),
        }
    };
    (@ $bytes:literal, $element:ident => $body:expr) => {{
        type $element = [u8; $bytes];
        $body
    }};
}

pub(super) use by_width;

pub fn volume(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// Row-major strides.
pub fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| volume(&shape[axis + 1..])).collect()
}

/// The volume of the axes before `axis`, its dimension, and the volume of the axes after it.
pub fn around(shape: &[usize], axis: usize) -> (usize, usize, usize) {
    (volume(&shape[..axis]), shape[axis], volume(&shape[axis + 1..]))
}

/// Visits every index of `shape` in row-major order.
pub fn for_each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..volume(shape) {
        visit(&index);
        for (position, &length) in index.iter_mut().zip(shape).rev() {
            *position += 1;
            if *position < length {
                break;
            }
            *position = 0;
        }
    }
}

/// Visits every element of `shape` in order, with its position in each operand that broadcasts to it.
#[inline]
pub fn for_each_broadcast<const N: usize>(
    shape: &[usize],
    operands: [&[usize]; N],
    mut visit: impl FnMut([usize; N]),
) {
    for_each_row(shape, operands, |start, steps, length| {
        (0..length).for_each(|at| visit(std::array::from_fn(|n| start[n] + at * steps[n])))
    });
}

/// Combines two operands that broadcast to `shape`, in loops that vectorize.
pub fn zip_broadcast<T: Copy, U>(
    shape: &[usize],
    shapes: [&[usize]; 2],
    [left, right]: [&[T]; 2],
    combine: impl Fn(T, T) -> U,
) -> Vec<U> {
    let mut result = Vec::with_capacity(volume(shape));
    for_each_row(shape, shapes, |[a, b], steps, length| match steps {
        _ if length == 0 => {}
        [0, 0] => result.extend((0..length).map(|_| combine(left[a], right[b]))),
        [0, _] => result.extend(right[b..][..length].iter().map(|&y| combine(left[a], y))),
        [_, 0] => result.extend(left[a..][..length].iter().map(|&x| combine(x, right[b]))),
        _ => {
            result.extend(left[a..][..length].iter().zip(&right[b..]).map(|(&x, &y)| combine(x, y)))
        }
    });
    result
}

/// Visits the longest runs in which each operand has one step, with their starts, steps and length.
#[inline]
fn for_each_row<const N: usize>(
    shape: &[usize],
    operands: [&[usize]; N],
    mut visit: impl FnMut([usize; N], [usize; N], usize),
) {
    // Merge adjacent axes that every operand steps through at one stride, for a long inner loop.
    let mut axes: Vec<(usize, [usize; N])> = Vec::new();
    for (axis, &length) in shape.iter().enumerate().filter(|(_, length)| **length != 1) {
        let steps =
            operands.map(|dims| if dims[axis] == 1 { 0 } else { volume(&dims[axis + 1..]) });
        match axes.last_mut() {
            Some(outer) if outer.1 == steps.map(|step| step * length) => {
                *outer = (outer.0 * length, steps)
            }
            _ => axes.push((length, steps)),
        }
    }
    let (row_length, row_steps) = axes.pop().unwrap_or((1, [0; N]));
    let outer: Vec<usize> = axes.iter().map(|axis| axis.0).collect();
    for_each_index(&outer, |index| {
        let start: [usize; N] =
            std::array::from_fn(|n| index.iter().zip(&axes).map(|(at, axis)| at * axis.1[n]).sum());
        visit(start, row_steps, row_length);
    });
}

/// The start of each line along `axis`. The elements of a line are `around(..).2` apart.
pub fn line_starts(shape: &[usize], axis: usize) -> impl Iterator<Item = usize> + use<> {
    let (outer, length, inner) = around(shape, axis);
    (0..outer * length.min(1)).flat_map(move |o| (0..inner).map(move |i| o * length * inner + i))
}
