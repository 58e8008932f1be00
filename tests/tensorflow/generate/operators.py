"""A case for each family of operators that has no window."""

import numpy as np
import tensorflow as tf
from case import Input, frozen, random, weights

raw = tf.raw_ops


def each(names, **operands):
    return {name: getattr(raw, name)(**operands) for name in names.split()}


@frozen(x=Input("n 5"), k=Input("n 5", "int32", -9, 9))
def unary(x, k):
    special = x * [1, np.inf, np.nan, 0, -np.inf]
    return {
        **each("Abs Asinh Atan Ceil Cos Cosh Erf Exp Floor Inv Neg Reciprocal Rint", x=x),
        **each("Round Sigmoid Sign Sin Sinh Square Tan Tanh", x=x),
        **each("Acos Asin Atanh", x=x / 2.1),
        **each("Acosh Log Rsqrt Sqrt", x=x + 3.5),
        **each("Elu LeakyRelu Relu Relu6 Selu Softplus Softsign", features=x * 4),
        **each("IsFinite IsInf IsNan", x=special),
        "erfc": [tf.math.erfc(x), tf.math.log(tf.math.erfc(x + 4))],
        "gelu": [tf.nn.gelu(x), tf.nn.gelu(x, approximate=True), tf.nn.silu(x)],
        "integer": [tf.abs(k), tf.sign(k), tf.square(k), raw.Round(x=k), tf.nn.relu(k)],
        "not": tf.logical_not(k > 0),
    }


@frozen(expect="no-onnx-form", x=Input("n 5"))
def newer_than_fallback(x):
    return {
        **each("Expm1 Log1p", x=x * 1e-6),
        "cumprod": [tf.math.cumprod(x, 1), tf.math.cumprod(x, 0, True, True)],
    }


@frozen(x=Input("n 6"), y=Input("6"), k=Input("n 6", "int32", -20, 20))
def binary(x, y, k):
    divisors, holes = tf.constant([3, -3, 7, -7, 1, -2]), y * [0, 1, 0, 1, 1, 1]
    integers = "FloorDiv FloorMod Mod TruncateDiv TruncateMod Div Maximum Equal NotEqual"
    return {
        **each("Add AddV2 Sub Mul Div RealDiv Maximum Minimum SquaredDifference", x=x, y=y),
        **each("FloorDiv FloorMod Mod Less LessEqual Greater GreaterEqual", x=x, y=y),
        **each("DivNoNan MulNoNan", x=x, y=holes),
        **each("Xdivy Xlogy", x=holes, y=x + 3),
        **each("LogicalAnd LogicalOr", x=x > 0, y=y > 0),
        **each("BitwiseAnd BitwiseOr BitwiseXor", x=k, y=divisors),
        "integer": list(each(integers, x=k, y=divisors).values()),
        "of_lengths": [(tf.shape(x) - 5) // divisors[:2], (tf.shape(x) - 5) % divisors[:2]],
        "invert": tf.bitwise.invert(k),
        "pow": [tf.pow(x + 3, y), tf.pow(k, 3)],
        "atan2": [tf.atan2(x, y), tf.atan2(holes, x), tf.atan2(holes, holes)],
        "add_n": tf.add_n([x, x * y, x]),
        "clip": raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=0.5),
        "select": [tf.where(x > y, x, y), raw.Select(condition=x[:, 0] > 0, x=x, y=-x)],
        "cast": [tf.cast(x * 5, own) for own in (tf.int32, tf.int64, tf.bool, tf.float16)],
        "bias": [tf.nn.bias_add(x, y), tf.nn.bias_add(tf.stack([x, x], 2), y, "NCW")],
    }


@frozen(x=Input("n t 4"), k=Input("n", "int32", -1, 5))
def shapes(x, k):
    n, t = tf.shape(x)[0], tf.shape(x)[1]
    lengths = tf.minimum(tf.maximum(k, 0), t)
    return {
        "read": [tf.shape(x, tf.int64), tf.size(x), raw.Rank(input=x), *tf.shape_n([x, x[0]])],
        "reshape": [tf.reshape(x, [-1, 2]), tf.reshape(x, [n * t, 2, -1]), x[:, :0]],
        "axes": [tf.expand_dims(x, -1), tf.squeeze(x[:, :1], [1]), tf.transpose(x, [2, 0, 1])],
        "pack": [tf.stack([x, -x], -2), tf.stack([n, t, 2]), tf.concat([x, x * 2], 1)],
        "unpack": tf.unstack(x, axis=2)[:2],
        "split": [*tf.split(x, 2, -1), *tf.split(x, [1, -1, 1], 1)],
        "tile": [tf.tile(x, [2, 1, n]), tf.broadcast_to(x[:, :1], [2, n, t, 4])],
        "broadcast": tf.broadcast_dynamic_shape(tf.shape(x), [2, 1, 1, 4]),
        "same": [tf.stop_gradient(x), tf.ensure_shape(x, [None, None, 4]), raw.Snapshot(input=x)],
        "checked": tf.debugging.check_numerics(x, "finite"),
        "format": raw.DataFormatVecPermute(x=tf.stack([n, t, 5, 4])),
        "inverse": tf.transpose(x, tf.math.invert_permutation([1, 2, 0])),
        "fill": [tf.fill([n, 2], 1.5), raw.ZerosLike(x=x), raw.OnesLike(x=k)],
        "range": [tf.range(n, t * 3, 2), tf.range(0.0, tf.cast(t, tf.float32), 0.75)],
        "uniform": tf.reduce_sum(tf.constant(0.25, shape=[300, 300])) + x,
        "one_hot": [tf.one_hot(k, 4), tf.one_hot(k, t, 5, -1, axis=0)],
        "band": [tf.linalg.band_part(x, -1, 0), tf.linalg.band_part(x, 1, 2), tf.eye(t)],
        "reverse": [tf.reverse(x, [0, -1]), tf.reverse_sequence(x, lengths, 1, 0)],
        "reverse_last": tf.reverse_sequence(x, tf.maximum(k, 0), 2, 0),
        "roll": tf.roll(x, [2, -5], [1, 2]),
        "pad": [tf.pad(x, [[0, 1], [n, 0], [2, 1]], constant_values=3), tf.pad(k, [[1, 2]])],
        "mirror": [tf.pad(x, [[0, 0], [2, 1], [0, 3]], mode) for mode in ("REFLECT", "SYMMETRIC")],
    }


def random_index():
    def end():
        return None if random.random() < 0.3 else int(random.integers(-12, 12))

    def part():
        if random.random() < 0.25:
            return int(random.integers(-3, 3))
        return slice(end(), end(), int(random.choice([1, 1, 2, 3, -1, -2])))

    index = [part() for _ in range(random.integers(1, 4))]
    for extra in [Ellipsis, None, None]:
        if random.random() < 0.4:
            index.insert(random.integers(len(index) + 1), extra)
    return tuple(index)


@frozen(x=Input("t h 4"), at=Input("", "int32", 0, 2))
def slices(x, at):
    t = tf.shape(x)[0]
    return {
        "random": [x[random_index()] for _ in range(40)],
        "by_shapes": [x[: t - 1, t // 2 :], x[t - 1], x[::-1, t:0:-2], x[t - 5 :]],
        "by_data": [x[at], x[1:, at - 2, ::2], tf.slice(x, [0, at, 1], [-1, 3, 2])],
        "slice": [tf.slice(x, [1, 0, 2], [2, -1, 1]), tf.slice(x, [0, t, 0], [t, -1, -1])],
    }


@frozen(x=Input("n 5 t 2"), k=Input("n 3", "int32", 0, 3), rows=Input("n 4"))
def indexing(x, k, rows):
    base, places = tf.constant(weights(3, 4)), k[:, :1]
    return {
        "gather": [tf.gather(x, k, axis=axis) for axis in (1, 2, -3)],
        "batched": [tf.gather(x, k, axis=axis, batch_dims=1) for axis in (1, 2)],
        "gather_nd": [tf.gather_nd(x[0], k[:, :2]), tf.gather_nd(x, k[:, :2], batch_dims=1)],
        "update": tf.tensor_scatter_nd_update(rows, [[0, 1], [0, 3]], [7.0, 8.0]),
        **each("TensorScatterAdd TensorScatterSub", tensor=base, indices=places, updates=rows),
        **each("TensorScatterMax TensorScatterMin", tensor=base, indices=places, updates=rows),
        "scatter": tf.scatter_nd(places, rows, [3, 4]),
        "segments": tf.math.unsorted_segment_sum(rows, k[:, 1] - 1, 3),
    }


@frozen(x=Input("n t 4"), k=Input("n 5", "int32", -9, 9))
def reductions(x, k):
    names = "Sum Mean Prod Max Min EuclideanNorm"
    return {
        "one": list(each(names, input=x, axis=1).values()),
        "kept": list(each(names, input=x, axis=[0, -1], keep_dims=True).values()),
        "none": list(each("Sum Mean Max", input=x, axis=tf.zeros([0], tf.int32)).values()),
        "integer": list(each("Sum Mean Max Min", input=k, axis=1).values()),
        "all": [tf.reduce_sum(x), tf.reduce_all(k > -8, 1), tf.reduce_any(k > 7, 0)],
        "arg": [tf.argmax(x, 1), tf.argmin(x, -1, tf.int32), tf.argmax(k // 4, 1)],
        "top": [*tf.math.top_k(x, 2), *tf.math.top_k(k // 4, 3), tf.argsort(x, 1)],
        "cumsum": [tf.cumsum(x, 1), tf.cumsum(k, -1, exclusive=True, reverse=True)],
        "softmax": [tf.nn.softmax(x), tf.nn.softmax(x, 1), tf.nn.log_softmax(x)],
        "moments": [*tf.nn.moments(x, [1]), tf.nn.l2_normalize(x, 2), tf.reduce_logsumexp(x, 1)],
    }


@frozen(x=Input("n t 4"))
def products(x):
    w = weights(4, 4)
    return {
        "matrix": [tf.matmul(x[0], w), tf.matmul(w, x[0], transpose_a=True, transpose_b=True)],
        "batch": [tf.matmul(x, w), tf.matmul(x, x, adjoint_b=True), tf.matmul(x, x, True)],
        "einsum": [tf.einsum("abc,cde->abde", x, weights(4, 2, 3)), tf.einsum("...i->...", x)],
        "tensordot": tf.tensordot(x, w, 1),
    }


@frozen(x=Input("n 6 3"))
def quantization(x):
    q, ends = tf.quantization, ([-1.0, -0.3, 0.2], [1.0, 1.7, 1.1])
    return {
        "args": q.fake_quant_with_min_max_args(x, -1.1, 1.6, 4),
        "vars": q.fake_quant_with_min_max_vars(x, -0.7, 1.9, narrow_range=True),
        "channels": q.fake_quant_with_min_max_vars_per_channel(x, *ends, num_bits=5),
        "found": q.quantize_and_dequantize_v2(x, *ends, num_bits=5, axis=2),
        "given": q.quantize_and_dequantize_v2(x, -1, 1.5, True, 4, True, narrow_range=True),
        "unsigned": q.quantize_and_dequantize_v2(x, 0, 1.5, False, 4, True, "HALF_UP"),
        "v3": raw.QuantizeAndDequantizeV3(input=x, input_min=-1, input_max=1.2, num_bits=6),
    }


@frozen(boxes=Input("n h 2 4", low=-0.1, high=1.1), scores=Input("n h 2", low=0, high=1))
def combined_suppression(boxes, scores):
    suppress = tf.image.combined_non_max_suppression
    return {
        "by_class": list(suppress(boxes, scores, 3, 5, 0.2, 0.3)),
        "shared": list(suppress(boxes[:, :, :1], scores, 4, 9, 0.1, 0.5, True, False)),
    }


@frozen(expect="split", x=Input("h 4"), k=Input("h", "int32", 0, 4))
def fallback_shapes_from_data(x, k):
    features = tf.nn.relu(tf.matmul(x, weights(4, 4)))
    chosen = tf.boolean_mask(features, k > 0)
    count, boxes, scores = tf.shape(chosen)[0], tf.sigmoid(features), x[:, 0]
    kept = tf.image.non_max_suppression(boxes, scores, 4, 0.1, -1.0)
    padded = raw.NonMaxSuppressionV4(
        boxes=boxes,
        scores=scores,
        max_output_size=9,
        iou_threshold=0.2,
        score_threshold=0.0,
        pad_to_max_output_size=True,
    )
    return {
        "masked": [tf.matmul(chosen, weights(4, 2)), tf.pad(chosen, [[count // 2, 0], [0, 0]])],
        "where": tf.where(x > 1),
        "unique": list(tf.unique(k)),
        "by_data": [tf.range(k[0]), x[: k[1], ::-1], tf.tile(k, k[:1])],
        "kept": tf.gather(boxes, kept),
        "padded": list(padded),
        "scored": list(tf.image.non_max_suppression_with_scores(boxes, scores, 3, 0.3)),
        "looped": tf.map_fn(lambda row: row * tf.reduce_sum(row), chosen),
        "double": tf.cast((tf.cast(x, tf.float64) + 1e9 + 0.1) - 1e9, tf.float32),
    }
