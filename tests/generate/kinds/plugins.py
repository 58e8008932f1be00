"""Plugin nodes, against references that follow the plugins' documentation in plain loops."""

import ml_dtypes
import numpy as np
from draft import kind
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from kinds.selections import boxes_near_each_other


def plugin(d, operator, compute, *inputs, outputs=1, **attributes):
    """Adds a node, whose expected outputs `compute` gives from its inputs."""
    domain, _, name = operator.rpartition("::")

    def run(_self, *arrays, **_attributes):
        return compute(*arrays)

    d.use_reference = True
    d.reference_operators.append(type(name, (OpRun,), {"op_domain": domain, "_run": run}))
    d.node(operator, *inputs, outputs=outputs, **attributes)


def overlap(a, b, shared_margin=0, margin=0):
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    shared = np.prod(sides + shared_margin) * (sides >= 0).all()
    return shared / (np.prod(a[2:] - a[:2] + margin) + np.prod(b[2:] - b[:2] + margin) - shared)


def detections(boxes, scores, passes, suppresses, total, shortlist=None):
    """For each image, `total` rows of found, the box, the score, the class and the anchor."""
    rows = np.zeros([len(scores), total, 8], np.float32)
    boxes = np.broadcast_to(boxes, [*scores.shape, 4])
    for image, own in enumerate(scores):
        kept = []
        for anchor, label in sorted(np.ndindex(own.shape), key=lambda at: -own[at]):
            box, score = boxes[image, anchor, label], own[anchor, label]
            is_listed = shortlist is None or (own[:, label] > score).sum() < shortlist
            if (
                is_listed
                and passes(score, label)
                and not any(suppresses(np.array(row[1:5]), box, row[6] == label) for row in kept)
            ):
                kept.append([1, *box, score, label, anchor])
        rows[image, : len(kept)] = np.reshape(kept, [-1, 8])[:total]
    return rows[..., 0] > 0, rows[..., 1:5], rows[..., 5], rows[..., 6], rows[..., 7]


@kind
def efficient_nms(d):
    batch, count, classes, total = d.length(1, 2), d.length(1, 20), d.int(1, 3), d.int(1, 12)
    centred, activates, agnostic, background = d.flag(), d.flag(), d.flag(), d.int(-1, 1)
    least, most = d.float(0.1, 0.7), d.float(0.1, 0.6)
    boxes = boxes_near_each_other(d, [batch, count, *[classes] * d.flag()], centred)
    inputs = [boxes, d.input([batch, count, classes])]
    inputs += [
        boxes_near_each_other(d, [d.pick(1, batch), count], centred) for _ in range(d.flag())
    ]

    def compute(boxes, scores, anchors=None):
        boxes = boxes if boxes.ndim == 4 else boxes[:, :, None]
        if anchors is not None and centred:
            centres, sides = anchors[:, :, None, :2], anchors[:, :, None, 2:]
            boxes = np.concatenate(
                [boxes[..., :2] * sides + centres, np.exp(boxes[..., 2:]) * sides], -1
            )
        elif anchors is not None:
            boxes = boxes + anchors[:, :, None]
        if centred:
            half = boxes[..., 2:] / 2
            boxes = np.concatenate([boxes[..., :2] - half, boxes[..., :2] + half], -1)
        found, boxes, scores, labels, _ = detections(
            boxes,
            1 / (1 + np.exp(-scores)) if activates else scores,
            lambda score, label: score >= least and label != background,
            lambda a, b, is_rival: (agnostic or is_rival) and overlap(a, b) >= most,
            total,
        )
        return found.sum(1, np.int32, keepdims=True), boxes, scores, labels.astype(np.int32)

    attributes = {"box_coding": centred, "score_activation": activates, "class_agnostic": agnostic}
    attributes |= {"score_threshold": least, "iou_threshold": most, "background_class": background}
    operator = d.pick("TRT::", "trt::") + "EfficientNMS_TRT"
    plugin(
        d,
        operator,
        compute,
        *inputs,
        outputs=4,
        max_output_boxes=total,
        plugin_version="1",
        **attributes,
    )


@kind
def batched_nms(d):
    batch, count, classes, total = d.length(1, 2), d.length(1, 20), d.int(1, 3), d.int(1, 8)
    shares, normalized, caffe, clips, is_mmdeploy = (d.flag() for _ in range(5))
    least, most, shortlist, background = (
        d.float(0, 1),
        d.float(0.1, 0.6),
        d.int(3, 24),
        d.int(-1, 1),
    )
    sets, is_dynamic = 1 if shares else classes, d.flag()
    inputs = [boxes_near_each_other(d, [batch, count, sets]), d.input([batch, count, classes])]
    in_pixels = not (normalized or is_mmdeploy)

    def compute(boxes, scores):
        found, kept, scores, labels, anchors = detections(
            boxes,
            scores,
            lambda score, label: score > least and label != background,
            lambda a, b, is_rival: (
                is_rival and overlap(a, b, in_pixels and caffe, in_pixels) > most
            ),
            total,
            shortlist,
        )
        kept = kept.clip(0, 1) if clips else kept
        if not is_mmdeploy:
            return (
                found.sum(1, np.int32, keepdims=bool(is_dynamic)),
                kept,
                scores,
                np.where(found, labels, -1),
            )
        indices = anchors + labels * boxes.shape[1] * (sets > 1)
        rows = np.concatenate([kept, scores[..., None]], -1)
        return rows, *(np.where(found, x, -1).astype(np.int32) for x in (labels, indices))

    values = [classes, background, shortlist, total, least, most, normalized, clips]
    if is_mmdeploy:
        names = [
            "num_classes",
            "background_label_id",
            "topk",
            "keep_topk",
            "score_threshold",
            "iou_threshold",
            "is_normalized",
            "clip_boxes",
        ]
        operator, others = "mmdeploy::TRTBatchedNMS", {"outputs": 3, "return_index": 1}
    else:
        names = [
            "numClasses",
            "backgroundLabelId",
            "topK",
            "keepTopK",
            "scoreThreshold",
            "iouThreshold",
            "isNormalized",
            "clipBoxes",
        ]
        operator = "trt::BatchedNMSDynamic_TRT" if is_dynamic else "trt::BatchedNMS_TRT"
        others = {"outputs": 4, "shareLocation": shares, "caffeSemantics": caffe}
    plugin(d, operator, compute, *inputs, **dict(zip(names, values, strict=True)), **others)


def bilinear(image, y, x):
    """The channels of `[channels, height, width]` at a point, with zeros around the image."""
    rows, columns = (
        np.maximum(0, 1 - abs(np.arange(n) - at))
        for n, at in zip(image.shape[1:], (y, x), strict=True)
    )
    return image @ columns @ rows


@kind
def deformable_attention(d):
    batch, queries, heads, width, points = d.length(1, 2), d.length(), *d.ints(3, 1, 3)
    sizes, is_mmcv = np.array([d.ints(2, 1, 5) for _ in range(d.int(1, 3))]), d.flag()
    ends, shape = np.cumsum(sizes.prod(1)), [batch, queries, heads, len(sizes), points]

    def compute(values, sizes, starts, places, weights):
        result = np.zeros([*weights.shape[:3], width], np.float32)
        for at in np.ndindex(weights.shape):
            (entry, query, head, level, _), (x, y) = at, places[at]
            pixels = values[entry, starts[level] : ends[level], head].T.reshape(
                width, *sizes[level]
            )
            result[entry, query, head] += weights[at] * bilinear(
                pixels, y * sizes[level, 0] - 0.5, x * sizes[level, 1] - 0.5
            )
        return (result.reshape(*result.shape[:2], -1) if is_mmcv else result,)

    inputs = [
        d.input([batch, int(ends[-1]), heads, width]),
        d.constant(sizes),
        d.constant(ends - sizes.prod(1)),
    ]
    inputs += [d.input([*shape, 2], low=-0.2, high=1.2), d.input(shape, low=0, high=1)]
    operator = (
        "mmdeploy::MMCVMultiScaleDeformableAttention"
        if is_mmcv
        else "trt::MultiscaleDeformableAttnPlugin_TRT"
    )
    plugin(d, operator, compute, *inputs)


@kind
def deformable_convolution_plugin(d):
    (stride, dilation, kernel), padding = (
        (np.array(d.ints(2, 1, 2)) for _ in range(3)),
        np.array(d.ints(2, 0, 1)),
    )
    size, groups, fields, batch = (
        np.array(d.ints(2, 3, 5)),
        d.int(1, 2),
        d.int(1, 2),
        d.length(1, 2),
    )
    places = ((size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1).tolist()
    taps, way = int(kernel.prod()), d.int(0, 2)

    def compute(x, offsets, *rest):
        mask, weights, *bias = (np.ones_like(offsets), *rest) if way == 2 else rest
        result = np.zeros([len(x), 2, *places], np.float32) + np.reshape(bias or 0, [-1, 1, 1])
        for entry, out, row, column, channel, i, j in np.ndindex(*result.shape, *weights.shape[1:]):
            source = out // (2 // groups) * (4 // groups) + channel
            tap = source // (4 // fields) * taps + i * kernel[1] + j
            at = (
                stride * (row, column)
                - padding
                + dilation * (i, j)
                + offsets[entry, 2 * tap : 2 * tap + 2, row, column]
            )
            sample = bilinear(x[entry, source, None], *at)[0] * mask[entry, tap, row, column]
            result[entry, out, row, column] += sample * weights[out, channel, i, j]
        return (result.astype(np.float32),)

    inputs = [d.input([batch, 4, *size.tolist()]), d.input([batch, 2 * fields * taps, *places])]
    inputs += [d.input([batch, fields * taps, *places], low=0, high=1) for _ in range(way < 2)]
    inputs += [
        d.weights([2, 4 // groups, *kernel.tolist()]),
        *(d.weights([2]) for _ in range(way < 2 and d.flag())),
    ]
    operator = [
        "trt::ModulatedDeformConv2d",
        "mmcv::MMCVModulatedDeformConv2d",
        "mmdeploy::MMCVDeformConv2d",
    ][way]
    counts = (
        {"group": groups, "deformable_group": fields}
        if way == 0
        else {"groups": groups, "deform_groups": fields}
    )
    window = {
        "stride": stride.tolist(),
        "dilation": dilation.tolist(),
        "padding": padding.repeat(1 + (way == 2)).tolist(),
    }
    if way == 0:
        # NVIDIA's plugin takes the width first.
        window = {name: pair[::-1] for name, pair in window.items()}
    plugin(d, operator, compute, *inputs, **window, **counts)


@kind
def roi_align_plugin(d):
    bins, ratio, aligned, mode, scale = (
        d.ints(2, 1, 3),
        d.int(0, 2),
        d.flag(),
        d.pick("avg", "max"),
        d.pick(1.0, 0.5),
    )

    def make(sizes, _):
        low = d.rng.uniform(0, 2, [sizes[0], 2])
        return np.c_[d.rng.integers(0, 2, sizes[0]), low, low + d.rng.uniform(0.5, 3, low.shape)]

    def compute(x, regions):
        result = np.zeros([len(regions), x.shape[1], *bins], np.float32)
        for number, row, column in np.ndindex(len(regions), *bins):
            start, end = regions[number, [[2, 1], [4, 3]]] * scale - 0.5 * aligned
            step = np.maximum(end - start, 0 if aligned else 1) / bins
            grid = np.full(2, ratio) if ratio else np.ceil(step).astype(int)
            points = (
                start + step * ((row, column) + (np.array(at) + 0.5) / grid)
                for at in np.ndindex(*grid)
            )
            samples = [bilinear(x[int(regions[number, 0])], *point.clip(0, 5)) for point in points]
            result[number, :, row, column] = (np.mean if mode == "avg" else np.max)(samples, 0)
        return (result,)

    attributes = {
        "output_height": bins[0],
        "output_width": bins[1],
        "spatial_scale": scale,
        "sampling_ratio": ratio,
    }
    inputs = [d.input([2, d.int(1, 3), 6, 6]), d.input([d.length(), 5], make=make)]
    plugin(
        d,
        d.pick("mmcv", "mmdeploy") + "::MMCVRoiAlign",
        compute,
        *inputs,
        mode=mode,
        aligned=aligned,
        **attributes,
    )


@kind
def grid_sampler_plugin(d):
    nearest, border, corners, batch = d.flag(), d.flag(), d.flag(), d.length(1, 2)

    def compute(x, grid):
        last = np.array(x.shape[2:]) - 1
        places = (grid[..., ::-1] + 1) / 2 * (last if corners else last + 1) - 0.5 * (not corners)
        places = places.clip(0, last) if border else places
        places = places.round() if nearest else places
        samples = [bilinear(x[at[0]], *places[at]) for at in np.ndindex(grid.shape[:3])]
        return (
            np.reshape(samples, [*grid.shape[:3], -1]).transpose(0, 3, 1, 2).astype(np.float32),
        )

    inputs = [
        d.input([batch, *d.ints(3, 2, 4)]),
        d.input([batch, *d.ints(2, 1, 3), 2], low=-1.3, high=1.3),
    ]
    modes = {"interpolation_mode": nearest, "padding_mode": border, "align_corners": corners}
    plugin(d, d.pick("mmcv", "mmdeploy") + "::grid_sampler", compute, *inputs, **modes)


@kind
def pillar_scatter(d):
    frames, most = d.length(1, 2), d.length(1, 6)

    def places(shape, _):
        pixels = np.array([d.rng.permutation(12)[: shape[1]] for _ in range(shape[0])])
        return np.stack([0 * pixels, 0 * pixels, pixels // 4, pixels % 4], -1)

    def compute(pillars, places, counts):
        image = np.zeros([len(pillars), 5, 3, 4], np.float32)
        for frame, pillar in np.ndindex(pillars.shape[:2]):
            if pillar < counts[frame]:
                image[frame, :, *places[frame, pillar, 2:]] = pillars[frame, pillar]
        return (image,)

    inputs = d.input([frames, most, 5]), d.input([frames, most, 4], "int32", make=places)
    counts = d.input([frames], "int32", low=0, high=4)
    plugin(d, "PillarScatterPlugin", compute, *inputs, counts, dense_shape=[3, 4])


@kind
def tensorrt_roi_align(d):
    averages, shifts, count = d.flag(), d.flag(), d.length()
    options = {
        "output_height": 2,
        "output_width": 3,
        "sampling_ratio": d.int(0, 2),
        "spatial_scale": 0.5,
    }

    def regions(shape, _):
        low = d.rng.uniform(0, 4, [shape[0], 2])
        return np.c_[low, low + d.rng.uniform(1, 6, low.shape)]

    def compute(*inputs):
        modes = {"mode": ("max", "avg")[averages]}
        modes["coordinate_transformation_mode"] = ("output_half_pixel", "half_pixel")[shifts]
        node = helper.make_node("RoiAlign", [*"xri"], ["y"], **options, **modes)
        return tuple(ReferenceEvaluator(node).run(None, dict(zip("xri", inputs, strict=True))))

    inputs = (
        d.input([2, 2, 6, 7]),
        d.input([count, 4], make=regions),
        d.input([count], "int32", low=0, high=1),
    )
    plugin(
        d,
        "ROIAlign_TRT",
        compute,
        *inputs,
        mode=averages,
        coordinate_transformation_mode=shifts,
        **options,
    )


@kind
def modelopt_blocks(d):
    def each(scales):
        return np.repeat(scales, 32, -1)

    def to_float8(x):
        largest = np.abs(x).reshape(len(x), -1, 32).max(-1)
        scales = np.float32(2 ** np.ceil(np.log2(largest / 448)))
        return (x / each(scales)).astype(ml_dtypes.float8_e4m3fn), scales

    def from_codes(codes, scales):
        scales = 2 ** (np.float32(scales) - 127) if scales.dtype == np.uint8 else scales
        return (codes.astype(np.float32) * each(scales),)

    x, options = d.input([d.length(), 64]), {"axis": -1, "block_size": 32}
    if d.chance():
        plugin(d, "trt::TRT_MXFP8DynamicQuantize", to_float8, x, outputs=2, **options)
        plugin(d, "trt::TRT_MXFP8DequantizeLinear", from_codes, *d.outputs, **options)
        x, operator = d.outputs[0], "trt::TRT_MXFP8DequantizeLinear"
        codes = d.constant(d.values([32, 64], "float32"), ml_dtypes.float8_e4m3fn)
        scales = d.constant(d.rng.integers(120, 128, [32, 2]), "uint8")
    else:
        operator = d.pick("trt::TRT_INT4DequantizeLinear", "trt::DequantizeLinear")
        codes = d.constant(d.rng.integers(-8, 8, [32, 64]), ml_dtypes.int4)
        scales = d.constant(d.rng.uniform(0.01, 0.1, [32, 2]), "float32")
    plugin(d, operator, from_codes, codes, scales, **options)
    d.node("Gemm", x, d.outputs[0], transB=1)
