"""Each function proposes a few nodes for a graph, and gives their results."""

import numpy as np
from onnx import numpy_helper

from .graph import BOOL, FLOAT, I64_MAX, I64_MIN, INT32, INT64, NARROW, Reject, code


def unary(g):
    x = g.pick(FLOAT, INT64, INT32, BOOL)
    kinds = {
        FLOAT: "Relu Tanh Sigmoid Abs Neg Erf Sin Softplus Floor Round Sign Exp HardSwish Elu",
        BOOL: "Not",
    }
    return g.op(g.r.choice(kinds.get(x.dtype, "Abs Neg Sign").split()), x)


def binary(g):
    x = g.pick()
    kinds = {BOOL: "And Or Xor Equal", FLOAT: "Add Sub Mul Div Max Min Less GreaterOrEqual"}
    kind = g.r.choice(
        kinds.get(x.dtype, "Add Sub Mul Div Mod Max Min Equal Greater LessOrEqual").split()
    )
    a, b = g.r.sample([x, g.partner(x)], 2)
    if kind in ("Div", "Mod") and x.dtype != FLOAT:
        b = g.nonzero(b, x.dtype)
    return g.op(kind, a, b, **({"fmod": g.r.randint(0, 1)} if kind == "Mod" else {}))


def where(g):
    x = g.pick(FLOAT, INT64, INT32)
    return g.op("Where", g.partner(x, BOOL), *g.r.sample([x, g.partner(x)], 2))


def cast(g):
    x = g.pick()
    return g.op(
        "Cast",
        x,
        to=code(g.r.choice([FLOAT, FLOAT, INT64, INT32, BOOL] + NARROW * (x.dtype != FLOAT))),
    )


def lengths(g):
    x = g.pick(rank=(1, 9))
    return g.arithmetic(g.length_of(x, g.axis(x)), g.r.randint(1, 4))


def shape_vector(g):
    return g.op(g.r.choice(["Shape", "Shape", "Size"]), g.pick(rank=(1, 9)))


def sliced(g):
    x, r = g.pick(rank=(1, 9)), g.r
    axes = r.sample(range(x.rank), r.randint(1, min(2, x.rank)))
    steps = [r.choice([1, 1, 1, 2, 3, -1, -1, -2, -3]) for _ in axes]

    def limit(far):
        return g.const([far]) if r.random() < 0.4 else g.number(-5, 5)

    starts = g.op("Concat", *[limit(0 if step > 0 else -1) for step in steps], axis=0)
    ends = g.op("Concat", *[limit(I64_MAX if step > 0 else I64_MIN) for step in steps], axis=0)
    return g.op("Slice", x, starts, ends, g.const(axes), g.const(steps))


def reshape(g):
    x, r = g.pick(rank=(1, 9)), g.r
    parts = [
        g.length_of(x, axis)
        if x.length(axis) is None or r.random() < 0.2
        else g.const([x.length(axis)])
        for axis in range(x.rank)
    ]
    way, at = r.randrange(5), r.randrange(x.rank)
    way = 4 if way == 0 and at == 0 else way
    if way == 0:
        parts[at - 1 : at + 1] = [g.op("Mul", parts[at - 1], parts[at])]
    elif way == 1:
        factor = g.const([r.choice([1, 2, 3])])
        parts[at : at + 1] = r.sample([factor, g.op("Div", parts[at], factor)], 2)
    elif way == 2:
        r.shuffle(parts)
    elif way == 3:
        parts = [g.const([0])] * at + [g.const([-1])]
    else:
        parts = r.sample([g.number(1, 3), g.const([-1])], 2)
    has_wildcard = way >= 3 or r.random() < 0.4
    if has_wildcard and way < 3:
        parts[r.randrange(len(parts))] = g.const([-1])
    if has_wildcard and min(a.size for a in x.at) == 0:  # ONNX leaves -1 undefined beside a 0.
        raise Reject
    return g.op(
        "Reshape", x, g.op("Concat", *parts, axis=0), allowzero=int(way < 3 and r.random() < 0.3)
    )


def layout(g):
    x, r = g.pick(rank=(1, 9)), g.r
    way = r.randrange(6)
    if way == 0:
        return g.op("Unsqueeze", x, g.const([r.randint(-x.rank - 1, x.rank)]))
    if way == 1:
        return g.op("Squeeze", x, g.const([g.axis(x)]))
    if way == 2:
        return g.op("Flatten", x, axis=r.randint(0, x.rank))
    return g.op("Transpose", x, perm=r.sample(range(x.rank), x.rank))


def concat(g):
    x = g.pick(rank=(1, 9))
    axis = g.r.randrange(x.rank)

    def fits(v):
        return all(
            np.array_equal(np.delete(a.shape, axis), np.delete(b.shape, axis))
            for a, b in zip(x.at, v.at, strict=False)
        )

    return g.op(
        "Concat",
        x,
        *[g.pick(x.dtype, rank=(x.rank, x.rank), like=fits) for _ in range(g.r.randint(1, 2))],
        axis=axis,
    )


def split(g):
    x = g.pick(rank=(1, 9))
    axis = g.axis(x)
    if g.r.random() < 0.5:
        return g.op("Split", x, outputs=2, axis=axis, num_outputs=2)
    first = g.number(0, 2)
    return g.op(
        "Split",
        x,
        g.op("Concat", first, g.op("Sub", g.length_of(x, axis), first), axis=0),
        outputs=2,
        axis=axis,
    )


def grow(g):
    x, r = g.pick(rank=(1, 4)), g.r
    way = r.randrange(4)

    def vector(count, default, low, high):
        parts = [
            g.op("Min", g.number(low, high), g.const([6]))
            if r.random() < 0.4
            else g.const([default])
            for _ in range(count)
        ]
        return g.op("Concat", *[g.op("Max", part, g.const([low])) for part in parts], axis=0)

    if way == 0:
        return g.op(
            "Expand",
            x,
            g.op("Shape", g.pick(rank=(1, 4)))
            if r.random() < 0.5
            else vector(x.rank + r.randint(0, 1), 1, 1, 3),
        )
    if way == 1:
        return g.op("Tile", x, vector(x.rank, 1, 1, 3))
    mode = r.choice(["constant", "constant", "edge", "reflect", "wrap"])
    if min(a.size for a in x.at) == 0:
        raise Reject
    return g.op(
        "Pad",
        x,
        vector(
            2 * x.rank,
            0,
            -1 if mode == "constant" and min(map(x.shortest, range(x.rank))) > 2 else 0,
            2,
        ),
        mode=mode,
    )


def generate(g):
    r = g.r
    if r.random() < 0.6:
        return g.op(
            "Range",
            g.scalar(g.number(-2, 2)),
            g.scalar(g.number(-4, 6)),
            g.const(r.choice([1, 1, 2, -1, -2])),
        )
    value = numpy_helper.from_array(g.data(r.choice([FLOAT, INT64, BOOL]), [1]))
    return g.op("ConstantOfShape", g.op("Shape", g.pick(rank=(1, 9))), value=value)


def reduce(g):
    x, r = g.pick(FLOAT, INT64, INT32, rank=(1, 9)), g.r
    axes = r.sample(range(x.rank), r.randint(1, min(2, x.rank)))
    kinds = ["ReduceSum"] + ["ReduceMax", "ReduceMin", "ReduceL1"] * (min(a.size for a in x.at) > 0)
    kinds += ["ReduceMean", "ReduceL2", "ReduceLogSumExp"] * (x.dtype == FLOAT and len(kinds) > 1)
    return g.op(r.choice(kinds), x, g.const(axes), keepdims=r.randint(0, 1))


def along_axis(g):
    x, r = g.pick(FLOAT, INT64, rank=(1, 9)), g.r
    way, axis = r.randrange(6), g.axis(x)
    if way == 0:
        return g.op("CumSum", x, g.const(axis), exclusive=r.randint(0, 1), reverse=r.randint(0, 1))
    if way == 1:
        return g.op("Trilu", x, g.scalar(g.number(-2, 2)), upper=r.randint(0, 1))
    if min(a.size for a in x.at) == 0:
        raise Reject
    if way == 2:
        return g.op(
            r.choice(["ArgMax", "ArgMin"]),
            x,
            axis=axis,
            keepdims=r.randint(0, 1),
            select_last_index=r.randint(0, 1),
        )
    if way == 3:
        k = g.op("Min", g.op("Max", g.number(1, 3), g.const([1])), g.length_of(x, axis))
        return g.op("TopK", x, k, outputs=2, axis=axis, largest=r.randint(0, 1))[
            : 1 + (x.dtype == FLOAT)
        ]
    return g.op(r.choice(["Softmax", "LogSoftmax"]), x, axis=axis)


def gather(g):
    x, r = g.pick(rank=(1, 9)), g.r
    axis, way = g.axis(x), r.randrange(3)
    reach = x.shortest(axis)
    if reach == 0:
        raise Reject
    if way == 0:
        return g.op(
            "Gather",
            x,
            g.const(g.rng.integers(-reach, reach, r.choice([[], [1], [3], [2, 2]]))),
            axis=axis,
        )
    indices = g.op(
        "Mod",
        g.pick(INT64, rank=(0, 2)) if way == 1 else g.number(-3, 3),
        g.scalar(g.length_of(x, axis)),
        fmod=r.randint(0, 1),
    )
    return g.op("Gather", x, indices, axis=axis)


def product(g):
    x, r = g.pick(FLOAT, rank=(1, 4)), g.r
    way = r.randrange(3)
    if way == 0 and x.length(-1):
        return g.op("MatMul", x, g.const(g.data(FLOAT, [x.length(-1), r.randint(1, 4)]), FLOAT))
    if way == 1 and x.rank > 1:
        swapped = g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return g.op("MatMul", *r.sample([g.op("Tanh", x), swapped], 2))
    if min(a.size for a in x.at) == 0:
        raise Reject
    return g.op(
        "MatMul", x, g.pick(FLOAT, rank=(1, 4), like=lambda v: min(a.size for a in v.at) > 0)
    )


def spatial(g):
    x, r = g.pick(FLOAT, rank=(3, 4), like=lambda v: min(a.size for a in v.at) > 0), g.r
    count, way = x.rank - 2, r.randrange(4)
    kernel, strides = (
        [r.randint(1, 3) for _ in range(count)],
        [r.randint(1, 2) for _ in range(count)],
    )
    pads = [r.randint(0, size - 1) for size in kernel * 2]
    if any(
        x.shortest(2 + axis) + pads[axis] + pads[count + axis] < kernel[axis]
        for axis in range(count)
    ):
        raise Reject
    padding = (
        {"pads": pads}
        if r.random() < 0.7 or min(kernel) < 2
        else {"auto_pad": r.choice(["SAME_UPPER", "SAME_LOWER"])}
    )
    if way == 0 and x.length(1):
        return g.op(
            "Conv",
            x,
            g.const(g.data(FLOAT, [2, x.length(1), *kernel]), FLOAT),
            strides=strides,
            **padding,
        )
    if way == 1:
        ceil_mode = r.randint(0, 1) * ("pads" in padding)
        return g.op(
            r.choice(["MaxPool", "AveragePool"]),
            x,
            kernel_shape=kernel,
            strides=strides,
            ceil_mode=ceil_mode,
            **padding,
        )
    if way == 2:
        return g.op(
            "Resize",
            x,
            "",
            g.const([1, 1] + [r.choice([1, 2, 1.5]) for _ in range(count)], FLOAT),
            mode="linear",
        )
    sizes = [g.op("Shape", x, end=2)] + [
        g.op("Max", g.number(1, 5), g.const([2])) for _ in range(count)
    ]
    return g.op(
        "Resize",
        x,
        "",
        "",
        g.op("Concat", *sizes, axis=0),
        mode="linear",
        coordinate_transformation_mode="align_corners",
    )


def idiom(g):
    """Layer normalization, GELU or attention in pieces, exact or nearly so."""
    x, r = g.pick(FLOAT, rank=(2, 4), like=lambda v: min(a.size for a in v.at) > 0), g.r
    way = r.randrange(4)
    if way == 0:
        axes = g.const([r.choice([-1, -1, -1, -2])])
        centred = g.op("Sub", x, g.op("ReduceMean", x, axes))
        variance = g.op("ReduceMean", g.op("Pow", centred, g.const(2, FLOAT)), axes)
        normal = g.op(
            "Div",
            centred,
            g.op("Sqrt", g.op("Add", variance, g.const(r.choice([1e-2, 0.5]), FLOAT))),
        )
        return g.op(
            r.choice(["Add", "Mul"]),
            g.op(r.choice(["Add", "Mul"]), normal, g.partner(x)),
            g.partner(x),
        )
    if way == 1:
        gate = g.op(
            "Add",
            g.op("Erf", g.op("Div", x, g.const(r.choice([2**0.5, 1.4]), FLOAT))),
            g.const(1, FLOAT),
        )
        return g.op("Mul", g.op("Mul", x, gate), g.const(0.5, FLOAT))
    q = g.op("Unsqueeze", x, g.const(list(range(4 - x.rank)))) if x.rank < 4 else x
    scores = g.op(
        "Mul",
        g.op("MatMul", q, g.op("Transpose", g.op("Tanh", q), perm=[0, 1, 3, 2])),
        g.const(0.5, FLOAT),
    )
    if r.random() < 0.6:
        order = g.op("Range", g.const(0), g.scalar(g.length_of(x, -2)), g.const(1))
        is_seen = g.op(
            "LessOrEqual",
            order,
            g.op("Unsqueeze", order, g.const([1])) if r.random() < 0.6 else g.const(1),
        )
        scores = g.op(
            "Add",
            scores,
            g.op("Where", is_seen, g.const(0, FLOAT), g.const(r.choice([-1e4, -np.inf]), FLOAT)),
        )
    weights = g.op("Softmax", scores, axis=r.choice([-1, -1, -1, 2]))
    return [g.op("MatMul", weights, g.op("Sin", q))] + [weights] * (r.random() < 0.2)


def conditional(g):
    x = g.pick(FLOAT, rank=(1, 9))
    if g.r.random() < 0.6:
        return g.branch(lambda: g.same_shape(x, x, 1), lambda: g.same_shape(x, x, 1))
    axis = g.r.randrange(x.rank)
    sides = [lambda: g.op("Concat", x, x, axis=axis), lambda: g.op("Neg", x)]
    sides.append(lambda: g.op("Slice", x, g.const([1]), g.const([I64_MAX]), g.const([axis])))
    return g.branch(*g.r.sample(sides, 2))


def repeat(g):
    x = g.pick(FLOAT)
    return g.loop(x, x, 0)


# Each with how often it is picked.
STEPS = {
    unary: 4,
    binary: 9,
    where: 2,
    cast: 3,
    lengths: 3,
    shape_vector: 1,
    sliced: 8,
    reshape: 7,
    layout: 6,
    concat: 3,
    split: 2,
    grow: 6,
    generate: 2,
    reduce: 3,
    along_axis: 4,
    gather: 3,
    product: 5,
    spatial: 4,
    idiom: 4,
    conditional: 7,
    repeat: 7,
}
