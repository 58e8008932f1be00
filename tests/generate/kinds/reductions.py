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
