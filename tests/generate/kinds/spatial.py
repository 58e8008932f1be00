from draft import FLOATS, kind


def window(d, dilated=True):
    """The spatial lengths of an input, and the attributes of a window that fits them."""
    rank = d.pick(1, 2, 2, 3)
    size = d.ints(rank, 1, 3)
    attributes = {"kernel_shape": size, "strides": d.ints(rank, 1, 3)}
    if d.chance(0.3):
        # ONNX Runtime's automatic padding ignores dilation, and a stride beyond the window.
        attributes["strides"] = [d.int(1, length) for length in size]
        attributes["auto_pad"] = d.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        attributes["pads"] = [d.int(0, length - 1) for length in size * 2]
        if dilated and d.chance(0.4):
            attributes["dilations"] = d.ints(rank, 1, 2)
    return [d.length(5, 9) for _ in size], attributes


def convolution_operands(d, lengths, size, transposed, dtype="float32"):
    groups, inputs, outputs = d.ints(3, 1, 3)
    channels = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
    x = d.input([d.length(1, 2), groups * inputs, *lengths], dtype)
    bias = [d.weights([groups * outputs], dtype)] if d.chance() else []
    return [x, d.weights([*channels, *size], dtype), *bias], groups


@kind
def convolution(d):
    lengths, attributes = window(d)
    size = attributes["kernel_shape"] if d.chance() else attributes.pop("kernel_shape")
    operands, groups = convolution_operands(d, lengths, size, False, d.pick(*FLOATS))
    d.node("Conv", *operands, group=groups, **attributes)


@kind
def convolution_transposed(d):
    lengths, attributes = window(d)
    size, strides = attributes["kernel_shape"], attributes["strides"]
    if "pads" in attributes and d.chance(0.3):
        lengths = d.ints(len(size), 3, 5)
        del attributes["pads"]
        full = [(n - 1) * stride + k for n, stride, k in zip(lengths, strides, size, strict=True)]
        attributes["output_shape"] = [length - d.int(0, 2) for length in full]
    elif d.chance():
        attributes["output_padding"] = [d.int(0, stride - 1) for stride in strides]
    operands, groups = convolution_operands(d, lengths, size, True)
    d.node("ConvTranspose", *operands, group=groups, **attributes)


def pooled(d, dtype="float32"):
    lengths, attributes = window(d)
    if "pads" in attributes:
        attributes["ceil_mode"] = d.flag()
    return d.input([d.length(1, 2), d.length(1, 3), *lengths], dtype), attributes


@kind
def max_pool(d):
    x, attributes = pooled(d, d.pick("float32", "float32", "int8", "uint8"))
    d.node("MaxPool", x, outputs=d.int(1, 2), storage_order=d.flag(), **attributes)


@kind
def average_pool(d):
    x, attributes = pooled(d)
    # With all three, ONNX Runtime departs from ONNX's tests.
    is_ambiguous = "dilations" in attributes and attributes["ceil_mode"]
    d.node("AveragePool", x, count_include_pad=0 if is_ambiguous else d.flag(), **attributes)


@kind
def global_pool(d):
    d.node(d.pick("GlobalAveragePool", "GlobalMaxPool"), d.input(d.shape(3, 5)))


def resize_target(d, rank):
    """The `scales` and `sizes` inputs for the last `rank` axes."""
    if d.chance():
        return [d.constant([d.pick(0.5, 0.6, 1, 1.37, 1.5, 2, 3) for _ in range(rank)], "float32")]
    return ["", d.node("Shape", d.input([d.length(1, 11) for _ in range(rank)]))]


@kind
def resize_interpolating(d):
    # ONNX Runtime copies the input whenever the shape stays, whatever the scales are.
    d.opset, d.use_reference = 19, True
    shape = [d.length(2, 8) for _ in range(d.int(1, 4))]
    axes = d.axes(len(shape)) if d.chance(0.3) else list(range(len(shape)))[-2:]
    transforms = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
    transform = d.pick(*transforms.split(), "tf_crop_and_resize")
    corners = [d.float(-0.2, 0.4) for _ in axes] + [d.float(0.6, 1.2) for _ in axes]
    d.node(
        "Resize",
        d.input(shape),
        d.constant(corners, "float32") if transform == "tf_crop_and_resize" else "",
        *resize_target(d, len(axes)),
        axes=axes,
        mode=d.pick("linear", "cubic"),
        coordinate_transformation_mode=transform,
        antialias=d.pick(0, 0, 1),
        exclude_outside=d.flag(),
        cubic_coeff_a=d.pick(None, -0.5),
        extrapolation_value=d.pick(None, 7.0),
    )


@kind
def resize_nearest(d):
    shape = [d.length(1, 2), 2, d.pick(4, 8), d.length(4, 8)]
    scales = d.constant([1, 1, d.pick(0.5, 1.5, 2, 4), d.pick(0.5, 0.75, 2, 4)], "float32")
    transforms = "half_pixel pytorch_half_pixel asymmetric tf_half_pixel_for_nn"
    d.opset = 11
    d.node(
        "Resize",
        d.input(shape, d.pick("float32", "float32", "uint8", "int32")),
        d.constant([], "float32"),
        scales,
        coordinate_transformation_mode=d.pick(*transforms.split()),
        nearest_mode=d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    )


@kind
def resize_before_opset_11(d):
    d.opset, x = d.pick(7, 9, 10), d.input([1, 2, d.length(3, 6), d.length(3, 6)])
    scales = [1.0, 1.0, d.pick(1.5, 2.0, 0.75 if d.opset == 10 else 3.0), d.pick(2.0, 2.5)]
    operator, mode = "Resize" if d.opset == 10 else "Upsample", d.pick("nearest", "linear")
    if d.opset == 7:
        d.node(operator, x, scales=scales, mode=mode)
    else:
        d.node(operator, x, d.constant(scales, "float32"), mode=mode)
