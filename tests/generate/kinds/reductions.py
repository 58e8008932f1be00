from draft import FLOATS, NUMBERS, kind


def reduction(d, operator, x, rank):
    axes = d.axes(rank) if rank and d.chance(0.8) else None
    if d.opset < 18 and (operator != "ReduceSum" or d.opset < 13):
        d.node(operator, x, axes=axes, keepdims=d.flag())
    else:
        d.node(operator, x, d.constant(axes or []), keepdims=d.flag())


@kind
def reduce_floats(d):
    d.opset, shape = d.pick(11, 13, 18), d.shape(0)
    names = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
    x = d.input(shape, d.pick(*FLOATS), low=0.5, high=1.5)
    reduction(d, "Reduce" + d.pick(*names.split()), x, len(shape))


@kind
def reduce_integers(d):
    shape, name = d.shape(), d.pick("L1", "Max", "Mean", "Min", "Sum", "SumSquare")
    is_extreme = name in ("Max", "Min")
    x = d.input(shape, d.pick(*NUMBERS[3:], "bool"), wild=is_extreme)
    reduction(d, "Reduce" + name, x, len(shape))


@kind
def reduce_nothing(d):
    shape = [d.length(0, 1), d.length(0, 2), 3]
    d.node("Reduce" + d.pick("Sum", "Prod", "Max", "Min", "L2"), d.input(shape), d.constant([0, 1]))


@kind
def cumulative_sum(d):
    shape = d.shape(empty=True)
    x, axis = d.input(shape, d.pick("float32", "int32", "int64")), d.constant(d.axis(len(shape)))
    d.node("CumSum", x, axis, exclusive=d.flag(), reverse=d.flag())


@kind
def softmax(d):
    d.opset, shape = d.pick(11, 13), d.shape()
    x = d.input(shape, low=-60, high=60)
    d.node(d.pick("Softmax", "LogSoftmax"), x, axis=d.axis(len(shape)))


@kind
def layer_normalization(d):
    shape, dtype = [*d.shape(0, 3), d.length(2, 6)], d.pick(*FLOATS)
    axis = d.axis(len(shape))
    parameters = [d.weights(shape[axis:], dtype) for _ in range(d.int(1, 2))]
    x, epsilon = d.input(shape, dtype), d.pick(None, 0.1)
    d.node("LayerNormalization", x, *parameters, outputs=d.pick(1, 3), axis=axis, epsilon=epsilon)


def matrix_shapes(d):
    batch, inner = d.shape(0, 2), d.length()
    left = [inner] if d.chance(0.2) else [*d.broadcastable(batch), d.length(), inner]
    right = [inner] if d.chance(0.2) else [*d.broadcastable(batch), inner, d.length()]
    return left, right


@kind
def matmul(d):
    (left, right), dtype = matrix_shapes(d), d.pick(*FLOATS)
    d.node("MatMul", d.input(left, dtype), d.weights(right, dtype))


@kind
def gemm(d):
    d.opset, (rows, inner, columns) = d.pick(11, 13), d.shape(3, 3)
    flip_a, flip_b = d.flag(), d.flag()
    a = d.input([inner, rows] if flip_a else [rows, inner])
    b = d.weights([columns, inner] if flip_b else [inner, columns])
    c = d.weights(d.broadcastable([rows, columns])) if d.chance(0.7) else ""
    scales = {name: d.pick(None, 0.5, 0.0, -2.0) for name in ("alpha", "beta")}
    d.node("Gemm", a, b, c, transA=flip_a, transB=flip_b, **scales)


@kind
def einsum(d):
    equations = "bij,bjk->bik ij,j ii->i ...ij->...ji i,j->ij bhid,bhjd->bhij ij,jk,kl->il ijk->j"
    equation = d.pick(*equations.split(), "iij,jk->ki", "...i,...i->...", "ji,kj", "ij,ij->")
    lengths = {letter: d.length() for letter in "bhijkld."}
    terms = equation.split("->")[0].replace("...", "..").split(",")
    dtype = d.pick("float32", "float32", "int64")
    d.node("Einsum", *(d.input([lengths[c] for c in t], dtype) for t in terms), equation=equation)


@kind
def determinant(d):
    size = d.int(1, 6)
    d.node("Det", d.input([*d.shape(0, 2), size, size], low=-1, high=1))


@kind
def channel_normalization(d):
    shape = [d.length(), 6, d.length(2, 5), *d.shape(0, 2)]
    x, weights = d.input(shape), [d.weights([6]) for _ in range(3)]
    match d.int(0, 4):
        case 0:
            d.node("BatchNormalization", x, *weights, d.weights([6], low=0.5, high=2))
        case 1:
            d.node("InstanceNormalization", x, *weights[:2], epsilon=0.1)
        case 2:
            d.node("GroupNormalization", x, *weights[:2], num_groups=d.pick(1, 2, 6), epsilon=0.1)
        case 3:
            d.node("LRN", x, size=d.pick(1, 3, 5, 17), alpha=0.3, beta=d.pick(0.75, 2.5))
        case 4:
            d.node("LpNormalization", x, axis=d.axis(len(shape)), p=d.int(1, 2))


@kind
def loss(d):
    batch, rest = d.length(2, 5), d.shape(0, 2)
    operands = d.input([batch, 4, *rest]), d.input([batch, *rest], "int64", low=0, high=3)
    weights = [d.weights([4], low=0.5, high=2)] * d.flag()
    name = d.pick("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    options = {"reduction": d.pick("none", "sum", "mean"), "ignore_index": d.pick(None, 1)}
    d.node(name, *operands, *weights, **options)
