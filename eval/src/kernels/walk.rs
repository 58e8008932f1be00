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
pub fn for_each_broadcast<const N: usize>(
    shape: &[usize],
    operands: [&[usize]; N],
    mut visit: impl FnMut([usize; N]),
) {
    let step =
        |position: usize, (&at, &length): (&usize, &usize)| position * length + at.min(length - 1);
    for_each_index(shape, |index| visit(operands.map(|dims| index.iter().zip(dims).fold(0, step))));
}

/// The start of each line along `axis`. The elements of a line are `around(..).2` apart.
pub fn line_starts(shape: &[usize], axis: usize) -> impl Iterator<Item = usize> + use<> {
    let (outer, length, inner) = around(shape, axis);
    (0..outer * length.min(1)).flat_map(move |o| (0..inner).map(move |i| o * length * inner + i))
}
