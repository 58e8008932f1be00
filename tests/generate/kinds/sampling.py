import numpy as np
from draft import kind

from kinds.spatial import window


def boxes(d, sizes, reach):
    corners = np.sort(d.rng.uniform(-1, reach, (sizes[0], 2, 2)), axis=1)
    return corners.reshape(-1, 4)


@kind
def grid_sample(d):
    batch, rank = d.length(1, 2), d.pick(2, 2, 3)
    x = d.input([batch, 2, *(d.length(2, 5) for _ in range(rank))])
    grid = d.input([batch, *d.shape(rank, rank), rank], low=-1.6, high=1.6)
    options = {"mode": d.pick("linear", "nearest", "cubic"), "align_corners": d.flag()}
    d.node("GridSample", x, grid, padding_mode=d.pick("zeros", "border", "reflection"), **options)


@kind
def affine_grid(d):
    rank = d.int(2, 3)
    size = d.constant([2, 1, *d.ints(rank, 2, 4)])
    d.node("AffineGrid", d.input([2, rank, rank + 1]), size, align_corners=d.flag())


@kind
def roi_align(d):
    x, count = d.input([2, 2, d.length(6, 9), d.length(6, 9)]), d.length()
    regions = d.input([count, 4], make=lambda sizes, _: boxes(d, sizes, 6))
    options = {"output_height": d.int(1, 3), "output_width": d.int(1, 3)}
    options |= {"sampling_ratio": d.int(0, 2), "spatial_scale": d.pick(1.0, 0.5)}
    options["coordinate_transformation_mode"] = d.pick("half_pixel", "output_half_pixel")
    images = d.input([count], "int64", low=0, high=1)
    d.node("RoiAlign", x, regions, images, mode=d.pick("avg", "avg", "max"), **options)


@kind
def max_roi_pool(d):
    def regions(sizes, _):
        return np.column_stack([d.rng.integers(0, 2, sizes[0]), boxes(d, sizes, 11)])

    x, shape = d.input([2, 2, d.length(6, 9), d.length(6, 9)]), d.ints(2, 1, 3)
    places = d.input([d.length(), 5], make=regions)
    d.node("MaxRoiPool", x, places, pooled_shape=shape, spatial_scale=d.pick(1.0, 0.5))


@kind
def deformable_convolution(d):
    d.opset, groups, offset_groups, batch = 22, d.int(1, 2), d.int(1, 2), d.length(1, 2)
    size, strides, pads = d.ints(2, 1, 3), d.ints(2, 1, 2), d.ints(4, 0, 1)
    places = [(6 + pads[a] + pads[a + 2] - size[a]) // strides[a] + 1 for a in (0, 1)]
    taps = offset_groups * size[0] * size[1]
    operands = [d.input([batch, 4, 6, 6]), d.weights([2, 4 // groups, *size])]
    operands += [
        d.input([batch, 2 * taps, *places]),
        d.weights([2]),
        d.input([batch, taps, *places]),
    ]
    options = {"group": groups, "offset_group": offset_groups, "strides": strides, "pads": pads}
    d.node("DeformConv", *operands[: d.int(3, 5)], **options)


@kind
def columns_to_image(d):
    rank = d.int(1, 3)
    image, block, strides = d.ints(rank, 5, 7), d.ints(rank, 1, 3), d.ints(rank, 1, 3)
    pads, dilations = d.ints(2 * rank, 0, 1), d.ints(rank, 1, 2)
    padded = np.add(image, pads[:rank]) + pads[rank:]
    places = np.prod((padded - np.multiply(dilations, np.subtract(block, 1)) - 1) // strides + 1)
    x = d.input([d.length(1, 2), 2 * int(np.prod(block)), int(places)])
    options = {"strides": strides, "pads": pads, "dilations": dilations}
    # ONNX Runtime misplaces dilated blocks unless the image has two axes.
    d.use_reference = rank != 2
    d.node("Col2Im", x, d.constant(image), d.constant(block), **options)


@kind
def pool_with_indices(d):
    lengths, attributes = window(d)
    x = d.input([d.length(1, 2), 2, *lengths], d.pick("float32", "int8"))
    d.node("MaxPool", x, outputs=2, storage_order=d.flag(), **attributes)


@kind
def power_pool(d):
    lengths, attributes = window(d)
    d.node("LpPool", d.input([d.length(1, 2), 2, *lengths]), p=d.int(1, 3), **attributes)
