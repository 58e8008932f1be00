import numpy as np
from draft import EVERY_TYPE, FLOATS, at, kind, least

REDUCTIONS = ("add", "mul", "max", "min")


def distinct(d, shape, dtype="float32"):
    """An input in which no value repeats."""
    return d.input(shape, dtype, make=lambda s, _: d.rng.permutation(np.prod(s)).reshape(s) - 9)


@kind
def scatter_elements(d):
    shape, dtype = d.shape(), d.pick("float32", "int32", "int64", "uint8")
    axis, reduction = d.axis(len(shape)), d.pick(None, *REDUCTIONS)
    places = [d.length(1, least(length)) for length in shape]
    if reduction:
        places[axis] = d.length(1, 9)

    def indices(sizes, data_set):
        length = at(shape[axis], data_set)
        if reduction:
            return d.rng.integers(-length, length, sizes)
        unique = d.rng.permuted(np.indices(sizes)[axis], axis=axis)
        return unique - length * d.rng.integers(0, 2, sizes)

    operands = d.input(shape, dtype), d.input(places, "int64", indices), d.input(places, dtype)
    d.node("ScatterElements", *operands, axis=axis, reduction=reduction)


@kind
def scatter_nd(d):
    shape, dtype, reduction = d.shape(), d.pick("float32", "int64"), d.pick(None, *REDUCTIONS)
    depth = d.int(1, len(shape))
    count = d.length(0, 12) if reduction else d.length(1, least(shape[0]))

    def indices(sizes, data_set):
        columns = [d.rng.integers(-at(n, data_set), at(n, data_set), sizes[0]) for n in shape]
        if not reduction:
            columns[0] = d.rng.permutation(at(shape[0], data_set))[: sizes[0]]
        return np.stack(columns[:depth], -1)

    places, updates = d.input([count, depth], "int64", indices), [count, *shape[depth:]]
    d.node("ScatterND", d.input(shape, dtype), places, d.input(updates, dtype), reduction=reduction)


@kind
def top_k(d):
    shape, dtype = d.shape(), d.pick("float32", "int32", "int64")
    axis = d.axis(len(shape))
    x = d.input(shape, dtype, wild=dtype != "float32" and d.chance())
    k = d.constant([d.int(0, least(shape[axis]))])
    d.node("TopK", x, k, outputs=2, axis=axis, largest=d.flag())


@kind
def top_k_beyond_the_layer(d):
    x = d.input([d.int(1, 2), d.length(4000, 4200)], d.pick("float32", "float32", "int64"))
    d.node("TopK", x, d.constant([d.int(3841, 4000)]), outputs=2, largest=d.flag())


@kind
def arg_extreme(d):
    shape, dtype = d.shape(), d.pick("float32", "float16", "int32", "int64", "uint8", "int8")
    x = d.input(shape, dtype, wild="int" in dtype and d.chance())
    options = {"axis": d.axis(len(shape)), "keepdims": d.flag(), "select_last_index": d.flag()}
    d.node(d.pick("ArgMax", "ArgMin"), x, **options)


@kind
def hardmax(d):
    d.opset, shape = d.pick(11, 13), d.shape()
    d.node("Hardmax", distinct(d, shape), axis=d.axis(len(shape)))


@kind
def one_hot(d):
    shape, depth = d.shape(1, 3), d.int(1, 5)
    x, values = d.input(shape, "int64", low=-depth - 1, high=depth + 1), d.weights([2])
    d.node("OneHot", x, d.constant(depth), values, axis=d.axis(len(shape) + 1))


@kind
def trilu(d):
    x = d.input(d.shape(2, empty=True), d.pick("float32", "int64", "bool"), wild=True)
    d.node("Trilu", x, d.weights([], "int64", low=-4, high=4), upper=d.flag())


@kind
def reverse_sequence(d):
    shape, batch_axis = d.shape(2), d.flag()
    lengths = d.input([shape[batch_axis]], "int64", low=1, high=least(shape[1 - batch_axis]))
    x = d.input(shape, d.pick(*EVERY_TYPE), wild=True)
    d.node("ReverseSequence", x, lengths, batch_axis=batch_axis, time_axis=1 - batch_axis)


@kind
def depth_and_space(d):
    block, dtype = d.int(1, 3), d.pick("float32", "uint8")
    x = d.input([d.length(), block * block * d.int(1, 2), d.length(), d.length()], dtype)
    y = d.node("DepthToSpace", x, blocksize=block, mode=d.pick("DCR", "CRD"))
    if d.chance():
        d.node("SpaceToDepth", y, blocksize=block)


@kind
def center_crop_pad(d):
    shape = d.shape()
    axes = d.axes(len(shape))
    d.node("CenterCropPad", d.input(shape), d.constant(d.ints(len(axes), 1, 6)), axes=axes)


@kind
def sequences(d):
    shape, dtype = [d.int(2, 4), *d.shape(0, 2)], d.pick(*FLOATS[:1], "int64")
    parts = d.node("SplitToSequence", d.input(shape, dtype), keepdims=0)
    parts = d.node("SequenceInsert", parts, d.input(shape[1:], dtype), d.constant(d.int(-2, 2)))
    parts = d.node("SequenceErase", parts, d.constant(d.int(-3, 2)))
    if d.chance():
        d.node("SequenceAt", parts, d.constant(d.int(-2, 1)))
    else:
        d.node("ConcatFromSequence", parts, axis=d.axis(len(shape)), new_axis=1)


@kind
def scatter_by_shapes(d):
    """Windows at equal distances, in one scatter or in one for each tap, as `torch.istft` has."""
    frames, size, hop, offset, width = (
        d.length(),
        d.int(1, 7),
        d.int(1, 4),
        d.int(0, 2),
        d.int(1, 3),
    )
    reduction = d.pick("add", "add", "add", "max")
    windows = d.input([frames, size, width])
    count = d.node("Gather", d.node("Shape", windows), d.constant(0))
    starts = d.node("Mul", d.node("Range", d.constant(0), count, d.constant(1)), d.constant(hop))
    data = d.input([5 * hop + size + 2, width])

    def scatter(data, places, updates):
        places = d.node("Reshape", places, d.constant([-1, 1]))
        updates = d.node("Reshape", updates, d.constant([-1, width]))
        return d.node("ScatterND", data, places, updates, reduction=reduction)

    if d.chance():
        column = d.node("Unsqueeze", starts, d.constant([1]))
        scatter(data, d.node("Add", column, d.constant([np.arange(size) + offset])), windows)
        return
    if d.chance():
        windows = d.node("Expand", d.weights([1, size, 1]), d.node("Shape", windows))
    for tap in d.pick(range(size), range(size)[::-1], d.rng.permutation(size)):
        places = d.node("Add", starts, d.constant(tap + offset))
        data = scatter(data, places, d.node("Gather", windows, d.constant(tap), axis=1))
