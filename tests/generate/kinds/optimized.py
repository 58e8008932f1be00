"""What ONNX Runtime's optimizers and quantizers write. NumPy stands in for CUDA's kernels."""

import numpy as np
from draft import kind

from kinds.plugins import plugin
from kinds.quantized import codes, quantized, scale
from kinds.spatial import convolution_operands, window


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@kind
def fused_activation(d):
    name, parameters = d.pick(("Relu", []), ("LeakyRelu", [0.2]), ("HardSigmoid", [0.3, 0.4]))
    if d.chance():
        name, parameters = d.pick((name, parameters), ("Clip", [-1.0, 2.0]))
        lengths, attributes = window(d)
        operands, groups = convolution_operands(d, lengths, attributes["kernel_shape"], False)
        attributes |= {"activation": name, "activation_params": parameters or None, "group": groups}
        d.node("com.microsoft::FusedConv", *operands, **attributes)
    else:
        named = dict(zip(("activation_alpha", "activation_beta"), parameters, strict=False))
        operands = d.input([d.length(), 4]), d.weights([3, 4]), d.weights([3])
        d.node("com.microsoft::FusedGemm", *operands, transB=1, activation=name, **named)


@kind
def channels_last(d):
    shape, groups, activates = [d.length(1, 2), d.length(3, 5), 4, 6], d.int(1, 3), d.flag()

    def normalize(x, gamma, beta, skip=None, bias=0):
        x = x if skip is None else x + skip[:, None, None] + bias
        parts = x.astype(float).reshape(len(x), -1, groups, 6 // groups)
        centred = parts - parts.mean((1, 3), keepdims=True)
        y = (centred / np.sqrt(parts.var((1, 3), keepdims=True) + 1e-5)).reshape(
            x.shape
        ) * gamma + beta
        return (np.float32(y * sigmoid(y) if activates else y), x)[: 1 + (skip is not None)]

    def convolve(x, kernel, bias):
        windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))
        return (np.einsum("nhwcij,oijc->nhwo", windows, kernel) + bias,)

    options = {"groups": groups, "activation": activates}
    match d.int(0, 4):
        case 0:
            operands = d.input(shape), d.weights([6]), d.weights([6])
            plugin(d, "com.microsoft::GroupNorm", normalize, *operands, **options)
        case 1:
            operands = d.input(shape), *map(d.weights, ([6], [6], [shape[0], 6], [6]))
            plugin(d, "com.microsoft::SkipGroupNorm", normalize, *operands, outputs=2, **options)
        case 2:
            operands = d.input(shape), d.weights([5, 2, 3, 6]), d.weights([5])
            plugin(d, "com.microsoft::NhwcConv", convolve, *operands)
        case 3:
            x = d.input(shape, "uint8", wild=True)
            d.node("com.microsoft::NhwcMaxPool", x, kernel_shape=[2, 3], pads=[1, 0, 0, 1])
        case 4:
            weights = codes(d, [5, 6, 2, 3], "uint8"), scale(d), codes(d, [], "uint8")
            operands = *quantized(d, shape, "uint8"), *weights, d.constant(4, "float32"), weights[2]
            d.node("com.microsoft::QLinearConv", *operands, channels_last=1)


@kind
def experts(d):
    count, hidden, inner, tokens = d.int(2, 5), 64, d.pick(32, 64), d.length()
    name = d.pick("swiglu", "swiglu", "relu", "gelu", "silu")
    options = {"k": d.int(1, 2), "activation_type": name, "normalize_routing_weights": d.flag()}
    if name == "swiglu":
        options |= {"swiglu_fusion": 1, "swiglu_limit": d.pick(None, 0.7)}
        options |= {"activation_alpha": 1.702, "activation_beta": d.pick(0.0, 1.0)}
    operands, zero_points = (
        [d.input([1, tokens, hidden], low=-1, high=1), d.input([tokens, count])],
        [],
    )
    is_float, block, has_zero_points = d.chance(0.4), d.pick(None, 32), d.flag()
    for outputs, inputs in ((inner * (1 + (name == "swiglu")), hidden), (hidden, inner)):
        if is_float:
            operands.append(d.weights([count, outputs, inputs], low=-0.3, high=0.3))
        else:
            blocks = [inputs // block] if block else []
            operands += [
                codes(d, [count, outputs, inputs // 2], "uint8"),
                scale(d, [count, outputs, *blocks]),
            ]
            packed = [outputs, (blocks[0] + 1) // 2] if block else [outputs // 2]
            zero_points.append(codes(d, [count, *packed], "uint8") if has_zero_points else "")
        operands.append(d.pick("", d.weights([count, outputs])))
    if is_float:
        d.node("com.microsoft::MoE", *operands, **options)
    else:
        options |= {"block_size": block, "normalize_routing_weights": 1}
        d.node("com.microsoft::QMoE", *operands, "", "", "", *zero_points, **options)


@kind
def quantized_sequence(d):
    batch, tokens, width = d.length(1, 2), d.length(), 8

    def parameters(shape):
        return scale(d, shape), codes(d, shape, "uint8")

    match d.int(0, 2):
        case 0:
            x, weights = (
                quantized(d, [batch, tokens, width], "uint8"),
                codes(d, [width, 24], "uint8"),
            )
            step, zero = d.constant(2**-10, "float32"), codes(d, [], "uint8")
            lengths = d.pick("", d.input([batch], "int32", low=1, high=1))
            operands = x[0], weights, d.weights([24]), x[1], step, lengths, x[2], zero
            d.node("com.microsoft::QAttention", *operands, num_heads=2, unidirectional=d.flag())
        case 1:
            ids = [d.input([batch, tokens], "int32", low=0, high=1) for _ in "ws"]
            tables = [codes(d, shape, "uint8") for shape in ([5, width],) * 3 + ([width],) * 2]
            scales, zeros = zip(*(parameters([]) for _ in tables), strict=True)
            d.node(
                "com.microsoft::QEmbedLayerNormalization",
                *ids,
                *tables,
                "",
                *scales,
                *zeros,
                outputs=2,
            )
        case 2:
            direction = d.pick("forward", "bidirectional")
            ways = 1 + (direction != "forward")
            weights = [codes(d, [ways, rows, 12], "uint8") for rows in (width, 3)]
            each = [
                x
                for _ in weights
                for x in (d.constant([2**-7] * ways, "float32"), codes(d, [ways], "uint8"))
            ]
            operands = (
                d.input([tokens, batch, width]),
                *weights,
                d.weights([ways, 24]),
                *[""] * 4,
                *each,
            )
            d.node(
                "com.microsoft::DynamicQuantizeLSTM",
                *operands,
                outputs=3,
                hidden_size=3,
                direction=direction,
            )


@kind
def scattered_blocks(d):
    bits, inner, columns = d.pick(4, 8), d.pick(32, 64), d.int(1, 40)
    weights, order = codes(d, [columns, inner // 16, 2 * bits], "uint8"), d.rng.permutation(inner)
    operands = weights, scale(d, [columns, inner // 16]), "", d.constant(order // 16, "int32")
    options = {"K": inner, "N": columns, "bits": bits, "block_size": 16}
    d.node("com.microsoft::MatMulNBits", d.input([d.length(), inner]), *operands, **options)


@kind
def gated_recurrence(d):
    batch, tokens = d.length(1, 2), d.length()

    def each(width, **bounds):
        return d.input([batch, tokens, width], **bounds)

    match d.int(0, 4):
        case 0:
            operands = *(each(8, low=-0.5, high=0.5) for _ in "qkv"), d.input([batch, 2, 4, 4])
            gates = each(2, low=-1, high=0), each(2, low=0, high=1)
            d.node(
                "com.microsoft::LinearAttention",
                *operands,
                *gates,
                outputs=2,
                q_num_heads=2,
                kv_num_heads=2,
            )
        case 1:
            operands = (
                d.input([batch, 4, tokens]),
                d.weights([4, 1, 3]),
                d.weights([4]),
                d.input([batch, 4, 2]),
            )
            d.node(
                "com.microsoft::CausalConvWithState",
                *operands,
                outputs=2,
                ndim=1,
                activation="silu",
            )
        case 2:
            d.node(
                "com.microsoft::GatedRMSNorm",
                each(8),
                d.weights([4]),
                each(8),
                activation=d.pick("silu", "sigmoid"),
            )
        case 3:
            d.node(
                "com.microsoft::LinearAttentionGate",
                each(3),
                d.weights([3]),
                d.weights([3]),
                each(3),
                outputs=2,
            )
        case 4:
            d.node("com.microsoft::GatedAdd", each(4), each(4), each(1))


@kind
def fused_bias(d):
    batch, tokens, both_ways = d.length(1, 2), d.length(2, 30), d.flag()

    def softmax(x, bias):
        odds = np.exp(x + bias)
        return (odds / odds.sum((1, 2), keepdims=True),)

    def gelu(x, weights, bias):
        y = x @ weights + bias
        return (np.float32(y * sigmoid((8 / np.pi) ** 0.5 * (y + 0.044715 * y**3))),)

    def by_distance(table, count, _):
        result, buckets = np.zeros([1, 3, count, count], np.float32), 8 >> both_ways
        for query, key in np.ndindex(count, count):
            distance, exact = abs(key - query) if both_ways else max(query - key, 0), buckets // 2
            bucket = distance
            if distance >= exact:
                bucket = exact + int(np.log(distance / exact) / np.log(21 / exact) * exact)
            bucket = min(bucket, buckets - 1) + buckets * (both_ways and key > query)
            result[0, :, query, key] = table.reshape(3, 8)[:, bucket]
        return (result,)

    x = d.input([batch, tokens, 4])
    match d.int(0, 3):
        case 0:
            plugin(
                d,
                "com.microsoft::BiasAdd",
                lambda x, bias, y: (x + bias + y,),
                x,
                d.weights([4]),
                x,
            )
        case 1:
            plugin(
                d,
                "com.microsoft::BiasSoftmax",
                softmax,
                x,
                d.input([1, tokens, 4]),
                axis=1,
                is_inner_broadcast=0,
            )
        case 2:
            plugin(d, "com.microsoft::GemmFastGelu", gelu, x, d.weights([4, 3]), d.weights([3]))
        case 3:
            count = d.node("Gather", d.node("Shape", x), d.constant(1))
            options = {"max_distance": 21, "is_bidirectional": both_ways}
            plugin(
                d,
                "com.microsoft::RelativePositionBias",
                by_distance,
                d.weights([8, 3]),
                count,
                count,
                **options,
            )


@kind
def inverse(d):
    size = d.length(1, 7)

    def far_from_singular(shape, _):
        """The large elements are off the diagonal, so that rows must change places."""
        return d.rng.uniform(-0.3, 0.3, shape) + 3 * d.rng.permutation(np.eye(shape[-1]))

    d.node("com.microsoft::Inverse", d.input([*d.shape(0, 2), size, size], make=far_from_singular))


@kind
def table_of_codes(d):
    inner, columns, block = d.pick(16, 24, 64), d.int(1, 9), d.pick(16, 32)
    weights = codes(d, [inner * columns // 2], "uint8")
    scales = scale(d, [-(-inner * columns // block)])
    options = {"K": inner, "N": columns, "block_size": block, "quant_type": d.flag()}
    d.node("com.microsoft::MatMulBnb4", d.input([d.length(), inner]), weights, scales, **options)
