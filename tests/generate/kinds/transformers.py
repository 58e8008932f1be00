import numpy as np
from draft import Length, at, kind, least


def joined(d, first, second):
    return Length(d.name(), [at(first, data_set) + at(second, data_set) for data_set in (0, 1)])


def key_mask(d, batch, keys):
    """No mask, the number of keys that count, or a flag for each key."""
    match d.int(0, 2):
        case 0:
            return d.input([batch], "int32", low=1, high=least(keys))
        case 1:
            return d.input(
                [batch, keys],
                "int32",
                lambda s, _: (d.rng.random(s) < 0.7) | (np.arange(s[1]) == 0),
            )
    return ""


@kind
def attention(d):
    d.opset, batch, tokens, new = 23, d.length(1, 2), d.length(), d.length()
    key_heads, width, value_width = d.int(1, 2), d.pick(4, 8), d.pick(4, 8)
    heads, options, keys, past = key_heads * d.int(1, 2), {}, new, []
    sizes = [(heads, tokens, width), (key_heads, new, width), (key_heads, new, value_width)]
    if d.chance():
        operands = [d.input([batch, *size]) for size in sizes]
    else:
        operands = [d.input([batch, n, count * each]) for count, n, each in sizes]
        options = {"q_num_heads": heads, "kv_num_heads": key_heads}
    if d.chance():
        before = d.length()
        keys = joined(d, before, new)
        past = [d.input([batch, key_heads, before, each]) for each in (width, value_width)]
    shape = [*d.pick([], [batch, 1], [batch, heads]), tokens, keys]
    mask = d.input(shape, d.pick("bool", "float32")) if d.chance(0.6) else ""
    options |= {"is_causal": d.flag(), "scale": d.pick(None, 0.3), "softcap": d.pick(None, 2.0)}
    # ONNX Runtime does not give zeros for a row that is wholly masked.
    d.use_reference = True
    d.node("Attention", *operands, mask, *past, outputs=3 if past else 1, **options)


@kind
def rotary_embedding(d):
    d.opset, batch, tokens, heads, width = 23, d.length(1, 2), d.length(), d.int(1, 3), 8
    turned = d.pick(0, 4)
    x = d.input(d.pick([batch, heads, tokens, width], [batch, tokens, heads * width]))
    tables = [d.weights([9, (turned or width) // 2]) for _ in "cs"]
    positions = d.input([batch, tokens], "int64", low=0, high=8)
    options = {"interleaved": d.flag(), "num_heads": heads, "rotary_embedding_dim": turned}
    if d.chance():
        d.node("RotaryEmbedding", x, *tables, positions, **options)
    else:
        d.node("com.microsoft::RotaryEmbedding", x, positions, *tables, **options)


@kind
def projecting_attention(d):
    batch, tokens, heads, before = d.length(1, 2), d.length(), d.int(1, 3), d.length()
    weights = [d.weights([*rows, heads * 12], low=-1, high=1) for rows in ([5], [])]
    past = d.input([2, batch, heads, before, 4]) if d.chance() else ""
    keys = joined(d, before, tokens) if past else tokens
    bias = d.input([batch, heads, tokens, keys]) if not past and d.chance() else ""
    operands = d.input([batch, tokens, 5]), *weights, key_mask(d, batch, keys), past, bias
    options = {"num_heads": heads, "unidirectional": d.flag(), "scale": d.pick(None, 0.3)}
    d.node("com.microsoft::Attention", *operands, outputs=2 if past else 1, **options)


@kind
def multi_head_attention(d):
    batch, tokens, heads, before = d.length(1, 2), d.length(), d.int(1, 3), d.length()
    is_causal, past = d.flag(), []
    keys = new = tokens if is_causal else d.length()
    operands = [d.input([batch, length, heads * 4]) for length in (tokens, new, new)]
    if d.chance():
        keys, past = joined(d, before, new), [d.input([batch, heads, before, 4]) for _ in "kv"]
    operands += [d.pick("", d.weights([heads * 12])), key_mask(d, batch, keys)]
    operands += [d.input([1, heads, tokens, keys]) if d.chance() else "", *past]
    options = {"num_heads": heads, "unidirectional": is_causal, "outputs": 3 if past else 1}
    d.node("com.microsoft::MultiHeadAttention", *operands, **options)


@kind
def group_query_attention(d):
    key_heads, before = d.int(1, 2), d.length(0, 4)
    batch, tokens = d.pick((1, d.length()), (2, 1))
    heads, keys = key_heads * d.int(1, 2), joined(d, before, tokens)
    if d.chance():
        operands = [d.input([batch, tokens, n * 16]) for n in (heads, key_heads, key_heads)]
    else:
        operands = [d.input([batch, tokens, (heads + 2 * key_heads) * 16]), "", ""]
    operands += [d.input([batch, key_heads, before, 16]) for _ in "kv"]
    # As exporters do, take both lengths from the attention mask.
    mask = d.input([batch, keys], "int32", low=1, high=1)
    sums = d.node("ReduceSum", mask, d.constant([1]), keepdims=0)
    operands.append(d.node("Sub", sums, d.constant(1, "int32")))
    operands.append(d.node("Cast", d.node("Gather", d.node("Shape", mask), d.constant(1)), to=6))
    options = {"num_heads": heads, "kv_num_heads": key_heads, "softcap": d.pick(None, 2.0)}
    if d.chance():
        operands += [d.weights([12, 8], low=-1, high=1) for _ in "cs"]
        options |= {"do_rotary": 1, "rotary_interleaved": d.flag()}
    options |= {"local_window_size": d.pick(-1, 2), "smooth_softmax": d.pick(None, None, 1)}
    d.node("com.microsoft::GroupQueryAttention", *operands, outputs=3, **options)


@kind
def embed_layer_normalization(d):
    shape = [d.length(), d.length()]
    ids, segments = (d.input(shape, "int32", low=0, high=high) for high in (6, 1))
    weights = [d.weights(size) for size in ([7, 4], [5, 4], [2, 4], [4], [4])]
    mask = d.input(shape, "int32", lambda s, _: np.arange(s[1]) < d.rng.integers(1, 6, (s[0], 1)))
    d.node("com.microsoft::EmbedLayerNormalization", ids, segments, *weights, mask, outputs=3)


@kind
def skip_normalization(d):
    shape, is_simplified = [d.length(), d.length(), 6], d.chance()
    name = "SkipSimplifiedLayerNormalization" if is_simplified else "SkipLayerNormalization"
    weights = [d.weights([6]) for _ in range(d.int(1, 2 if is_simplified else 3))]
    outputs = d.node("com.microsoft::" + name, d.input(shape), d.input(shape), *weights, outputs=4)
    d.nodes[-1].output[1:3] = ["", ""]
    d.outputs = outputs[::3]


@kind
def root_mean_square_normalization(d):
    d.opset, shape = 23, [*d.shape(0, 2), 6]
    name, axis = d.pick("RMSNormalization", "SimplifiedLayerNormalization"), d.axis(len(shape))
    d.node(name, d.input(shape), d.weights(shape[axis:]), axis=axis, epsilon=d.pick(1e-5, 0.1))


@kind
def gelu_variants(d):
    name = d.pick("Gelu", "BiasGelu", "FastGelu", "QuickGelu")
    bias = [d.weights([4])] * (name == "BiasGelu" or (name == "FastGelu" and d.chance()))
    d.node("com.microsoft::" + name, d.input([*d.shape(1, 2), 4], low=-9, high=9), *bias)


@kind
def fused_matmul(d):
    batch, inner, options, operands = d.length(), d.length(), {"alpha": d.pick(None, 0.5)}, []
    for name, matrix in ("A", [d.length(), inner]), ("B", [inner, d.length()]):
        is_transposed, is_batch_inside = d.flag(), d.flag()
        rows, columns = matrix[::-1] if is_transposed else matrix
        operands.append(
            d.input([rows, batch, columns] if is_batch_inside else [batch, rows, columns])
        )
        options |= {"trans" + name: is_transposed, "transBatch" + name: is_batch_inside}
    d.node("com.microsoft::FusedMatMul", *operands, **options)
