//! Each fast kernel against its definition.

use fastrand::Rng;
use trtforge_layers::*;
use trtforge_tensor::{DType, Tensor};

use super::{computed, fractions, whole};

fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![vec![]], |all, &length| {
        all.iter().flat_map(|index| (0..length).map(|at| [&index[..], &[at]].concat())).collect()
    })
}

/// An axis of 1 broadcasts.
fn place(shape: &[usize], index: &[usize]) -> usize {
    shape.iter().zip(index).fold(0, |place, (length, at)| place * length + at % length)
}

fn reader(x: &Tensor) -> impl Fn(&[usize]) -> f32 {
    let values = x.to_f32();
    move |index| values[place(x.shape(), index)]
}

#[track_caller]
fn assert_defined(result: &Tensor, definition: impl Fn(&[usize]) -> f32, case: &LayerKind) {
    let expected = indices(result.shape()).iter().map(|index| definition(index)).collect();
    let expected = Tensor::from_f32(result.dtype(), result.shape(), expected);
    assert!(result.to_f32() == expected.to_f32(), "{case:?} gives another {result:?}");
}

fn any_float(rng: &mut Rng) -> DType {
    rng.choice([DType::Float32, DType::Float16, DType::BFloat16]).unwrap()
}

#[test]
fn matmuls_have_any_size_layout_and_batch() {
    use MatrixOperation::{None as Plain, Transpose};
    let rng = &mut Rng::with_seed(1);
    for [rows, depth, columns] in
        [[1, 600, 150], [7, 257, 33], [800, 9, 17], [13, 3, 1100], [5, 0, 4]]
    {
        for (left, right) in [(Plain, Plain), (Plain, Transpose), (Transpose, Plain)] {
            let (dtype, kind) = (any_float(rng), LayerKind::MatrixMultiply(left, right));
            let laid = |operation, [batch, a, b]: [usize; 3]| {
                if operation == Plain { [batch, a, b] } else { [batch, b, a] }
            };
            let batches = [rng.usize(1..=2), rng.usize(1..=2)];
            let a = whole(rng, dtype, &laid(left, [batches[0], rows, depth]));
            let b = whole(rng, dtype, &laid(right, [batches[1], depth, columns]));
            let (of_a, of_b) = (reader(&a), reader(&b));
            let term = |at: &[usize], k| {
                of_a(&laid(left, [at[0], at[1], k])) * of_b(&laid(right, [at[0], k, at[2]]))
            };
            assert_defined(
                &computed(&kind, &[&a, &b]),
                |at| (0..depth).map(|k| term(at, k)).sum(),
                &kind,
            );
        }
    }
}

/// With an image that it fits into.
fn any_window(rng: &mut Rng, most_dilation: usize) -> (Window, Vec<usize>) {
    let rank = rng.usize(2..=3);
    let mut each = |most: usize| (0..rank).map(|_| rng.usize(1..=most)).collect::<Vec<_>>();
    let (mut size, mut stride, dilation) = (each(4), each(3), each(most_dilation));
    let (mut spare, [mut before, mut after]) =
        (each(if rank == 2 { 40 } else { 9 }), [each(4), each(4)]);
    if rng.bool() {
        [&mut size, &mut stride, &mut spare].into_iter().for_each(|along| along[rank - 1] = 1);
    }
    for padding in [&mut before, &mut after] {
        padding.iter_mut().zip(&size).for_each(|(padding, size)| *padding %= size);
    }
    let image = (0..rank).map(|axis| (size[axis] - 1) * dilation[axis] + spare[axis]).collect();
    let padding = Padding { mode: PaddingMode::ExplicitRoundDown, before, after };
    (Window { size, stride, dilation, padding }, image)
}

/// Each tap of a window that lies in the image, with its pixel.
fn taps(window: &Window, at: &[usize], image: &[usize]) -> Vec<[Vec<usize>; 2]> {
    let pixel = |tap: &[usize]| -> Option<Vec<usize>> {
        let padded =
            |axis: usize| at[axis] * window.stride[axis] + tap[axis] * window.dilation[axis];
        let along = |axis| {
            padded(axis).checked_sub(window.padding.before[axis]).filter(|&at| at < image[axis])
        };
        (0..at.len()).map(along).collect()
    };
    indices(&window.size).into_iter().filter_map(|tap| Some([pixel(&tap)?, tap])).collect()
}

#[test]
fn convolutions_and_deconvolutions_have_any_window() {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..60 {
        let ((window, image), dtype) = (any_window(rng, 7), any_float(rng));
        let (groups, channels, maps) =
            (rng.usize(1..=2), rng.choice([1, 3, 30]).unwrap(), rng.choice([1, 2, 7]).unwrap());
        let x = whole(rng, dtype, &[&[2, groups * channels], &image[..]].concat());
        let kernel = whole(rng, dtype, &[&[groups * maps, channels], &window.size[..]].concat());
        let (of_x, of_kernel, bias) =
            (reader(&x), reader(&kernel), whole(rng, dtype, &[groups * maps]));
        let layer = |output_channels, bias| Convolution {
            window: window.clone(),
            output_channels,
            groups,
            kernel: Some(kernel.clone()),
            bias,
        };
        // The place of each term's pixel, and its weight.
        let terms = |at: &[usize]| {
            let taps = taps(&window, &at[2..], &image);
            let term = |channel: usize, [pixel, tap]: &[Vec<usize>; 2]| {
                let plane = [at[0], at[1] / maps * channels + channel];
                ([&plane, &pixel[..]].concat(), of_kernel(&[&[at[1], channel], &tap[..]].concat()))
            };
            (0..channels)
                .flat_map(|channel| taps.iter().map(move |tap| term(channel, tap)))
                .collect::<Vec<_>>()
        };
        let kind = LayerKind::Convolution(layer(groups * maps, Some(bias.clone())));
        let y = computed(&kind, &[&x]);
        let sum = |at: &[usize]| {
            terms(at).iter().map(|(pixel, weight)| of_x(pixel) * weight).sum::<f32>()
        };
        assert_defined(&y, |at| sum(at) + bias.to_f32()[at[1]], &kind);

        // A deconvolution is the transpose of that convolution.
        let (y, kind) = (
            whole(rng, dtype, y.shape()),
            LayerKind::Deconvolution(layer(groups * channels, None)),
        );
        let mut sums = vec![0.0; x.len()];
        for (at, value) in indices(y.shape()).iter().zip(&*y.to_f32()) {
            terms(at)
                .iter()
                .for_each(|(pixel, weight)| sums[place(x.shape(), pixel)] += value * weight);
        }
        assert_defined(&computed(&kind, &[&y]), |at| sums[place(x.shape(), at)], &kind);
    }
}

#[test]
fn poolings_have_any_window() {
    let rng = &mut Rng::with_seed(3);
    for function in [PoolingType::Max, PoolingType::Average].repeat(15) {
        let ((window, image), dtype) = (any_window(rng, 1), any_float(rng));
        let x = whole(rng, dtype, &[&[2, 19], &image[..]].concat());
        let (of_x, layer) = (
            reader(&x),
            Pooling { function, window: window.clone(), average_excludes_padding: true },
        );
        let pooled = |at: &[usize]| {
            let taps = taps(&window, &at[2..], &image);
            let values = taps.iter().map(|[pixel, _]| of_x(&[&at[..2], pixel].concat()));
            match function {
                PoolingType::Max => values.fold(f32::MIN, f32::max),
                _ => values.sum::<f32>() / taps.len() as f32,
            }
        };
        let kind = LayerKind::Pooling(layer);
        assert_defined(&computed(&kind, &[&x]), pooled, &kind);
    }
}

#[test]
fn layouts_are_read_from_any_element_on() {
    let rng = &mut Rng::with_seed(4);
    for _ in 0..30 {
        let (mut shape, mut order, dtype) = ([1, 3, 19, 45, 11], [0, 1, 2, 3, 4], any_float(rng));
        rng.shuffle(&mut shape);
        rng.shuffle(&mut order);
        let (x, axis) = (fractions(rng, dtype, &shape), order[0]);
        let of_x = reader(&x);
        let check = |kind, inputs: &[&Tensor], definition: &dyn Fn(&[usize]) -> f32| {
            assert_defined(&computed(&kind, inputs), definition, &kind)
        };

        let transpose = Shuffle { first: Some(order.into()), ..Shuffle::default() };
        let moved = |at: &[usize]| {
            [0, 1, 2, 3, 4].map(|axis| at[order.iter().position(|&to| to == axis).unwrap()])
        };
        check(LayerKind::Shuffle(transpose), &[&x], &|at| of_x(&moved(at)));

        let narrow = shape.map(|length| if rng.bool() { length } else { 1 });
        let y = fractions(rng, dtype, &narrow);
        let of_y = reader(&y);
        check(LayerKind::ElementWise(ElementWiseOperation::Sub), &[&y, &x], &|at| {
            of_y(at) - of_x(at)
        });

        let (steps, margin) = (shape.map(|_| rng.choice([1i64, 1, -1]).unwrap()), rng.i64(-1..=0));
        let starts: Vec<_> =
            (0..5).map(|at| if steps[at] > 0 { margin } else { shape[at] as i64 - 1 }).collect();
        let size = Some(shape.map(|length| length.div_ceil(rng.usize(1..=2)) as i64).into());
        let slice = Slice {
            start: Some(starts.clone()),
            size,
            stride: Some(steps.into()),
            outside: SampleMode::Clamp,
        };
        let source = |at: &[usize]| {
            [0, 1, 2, 3, 4].map(|n| (starts[n] + steps[n] * at[n] as i64).max(0) as usize)
        };
        check(LayerKind::Slice(slice), &[&x], &|at| of_x(&source(at)));

        check(LayerKind::Concatenation { axis }, &[&x, &x, &x], &of_x);

        let reversed = Tensor::vector((0..shape[axis] as i64).rev().collect());
        let with =
            |at: &[usize], index: usize| of_x(&[&at[..axis], &[index], &at[axis + 1..]].concat());
        let gather = LayerKind::Gather { mode: GatherMode::Default, axis, batch_dims: 0 };
        check(gather, &[&x, &reversed], &|at| with(at, shape[axis] - 1 - at[axis]));

        let sum = LayerKind::Reduce {
            operation: ReduceOperation::Sum,
            axes: vec![axis],
            keep_dims: true,
        };
        check(sum, &[&x], &|at| {
            (0..shape[axis]).map(|index| f64::from(with(at, index))).sum::<f64>() as f32
        });
    }
}

#[test]
fn attention_is_a_softmax_between_two_matmuls() {
    let rng = &mut Rng::with_seed(5);
    let [queries, keys, values, bias] =
        [[2, 4, 70, 24], [2, 2, 300, 24], [2, 2, 300, 24], [2, 1, 70, 300]]
            .map(|shape| fractions(rng, DType::Float32, &shape));
    let kind = LayerKind::Attention { causal: CausalMaskKind::None, zeroes_nan: false };
    let fused = computed(&kind, &[&queries, &keys, &values, &bias]);

    let matmul = |right, a: &Tensor, b: &Tensor| {
        let kind = LayerKind::MatrixMultiply(MatrixOperation::None, right);
        computed(&kind, &[&a.reshaped(&[2, 2, 140, a.shape()[3]]), b])
    };
    let scores = matmul(MatrixOperation::Transpose, &queries, &keys).reshaped(&[2, 4, 70, 300]);
    let scores = computed(&LayerKind::ElementWise(ElementWiseOperation::Sum), &[&scores, &bias]);
    let weights = computed(&LayerKind::SoftMax { axis: 3 }, &[&scores]);
    assert!(fused == matmul(MatrixOperation::None, &weights, &values).reshaped(fused.shape()));
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let rng = &mut Rng::with_seed(6);
    let [x, row, weights, kernel, ones] =
        [[2, 40, 31, 300], [1, 1, 1, 300], [1, 1, 300, 333], [40, 40, 3, 3], [1; 4]]
            .map(|shape| fractions(rng, DType::Float32, &shape));
    let window = Window {
        size: vec![3, 3],
        stride: vec![2, 1],
        dilation: vec![1, 1],
        padding: Padding::none(2),
    };
    let convolution =
        Convolution { window, output_channels: 40, groups: 1, kernel: Some(kernel), bias: None };
    let matmul = LayerKind::MatrixMultiply(MatrixOperation::None, MatrixOperation::None);
    let layers = [
        (matmul.clone(), vec![&x, &weights]),
        (matmul, vec![&row, &weights]),
        (LayerKind::Convolution(convolution.clone()), vec![&x]),
        (LayerKind::Deconvolution(convolution), vec![&x]),
        (LayerKind::SoftMax { axis: 1 }, vec![&x]),
        (
            LayerKind::Normalization { axes: vec![3], epsilon: 1e-5.into(), groups: 1 },
            vec![&x, &row, &row],
        ),
        (LayerKind::ElementWise(ElementWiseOperation::Prod), vec![&x, &ones]),
    ];
    for (kind, inputs) in &layers {
        let [one, others @ ..] = [1, 2, 7, 64].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| computed(kind, inputs))
        });
        assert!(others.iter().all(|other| *other == one), "{}", kind.name());
    }
}

#[test]
fn vectorized_functions_keep_their_digits_and_their_limits() {
    let magnitudes = (0..=f32::INFINITY.to_bits()).step_by(1 << 14).map(f32::from_bits);
    let x = Tensor::vector(magnitudes.chain([f32::NAN]).flat_map(|x| [x, -x]).collect());
    let check = |kind: LayerKind, exact: fn(f64) -> f64| {
        for (&x, &y) in x.to_f32().iter().zip(&*computed(&kind, &[&x]).to_f32()) {
            let exact = exact(x.into()) as f32;
            let is_near = (y - exact).abs() <= 4.0 * f32::EPSILON * exact.abs() + f32::MIN_POSITIVE;
            let is_right =
                if exact.is_finite() { is_near } else { y.to_string() == exact.to_string() };
            assert!(is_right, "{kind:?} of {x} is {exact}, not {y}");
        }
    };
    let activation =
        |function| LayerKind::Activation { function, alpha: 1.0.into(), beta: 1.0.into() };
    check(LayerKind::Unary(UnaryOperation::Exp), f64::exp);
    check(LayerKind::Unary(UnaryOperation::Erf), libm::erf);
    check(activation(ActivationType::Tanh), f64::tanh);
    check(activation(ActivationType::Sigmoid), |x| 1.0 / (1.0 + (-x).exp()));
    check(activation(ActivationType::Softplus), |x| x.max(0.0) + (-x.abs()).exp().ln_1p());
}
