"""Cases for the operators on images."""

import itertools

import tensorflow as tf
from case import Input, frozen, weights

raw, PADDINGS = tf.raw_ops, ("SAME", "VALID")


def channels_first(x, function):
    return tf.transpose(function(tf.transpose(x, [0, 3, 1, 2])), [0, 2, 3, 1])


@frozen(x=Input("n h w 4"))
def convolutions(x):
    windows = itertools.product([(1, 1), (3, 2)], [1, 2, [1, 3, 2, 1]], PADDINGS)
    explicit = [[0, 0], [1, 2], [3, 0], [0, 0]]
    return {
        "plain": [tf.nn.conv2d(x, weights(*size, 4, 1), *rest) for size, *rest in windows],
        "explicit": tf.nn.conv2d(x, weights(2, 2, 4, 1), 2, explicit),
        "dilated": [tf.nn.conv2d(x, weights(3, 2, 4, 1), s, "SAME", dilations=2) for s in (1, 2)],
        "grouped": tf.nn.conv2d(x, weights(3, 3, 2, 2), 2, "SAME"),
        "depthwise": [
            tf.nn.depthwise_conv2d(x, weights(3, 3, 4, 2), [1, 3, 3, 1], "SAME"),
            tf.nn.depthwise_conv2d(x, weights(2, 3, 4, 1), [1] * 4, "VALID", dilations=[2, 3]),
        ],
        "atrous": [tf.nn.atrous_conv2d(x, weights(3, 3, 4, 1), 2, own) for own in PADDINGS],
        "line": [
            tf.nn.conv1d(x[:, 0], weights(3, 4, 2), 2, "SAME"),
            tf.nn.convolution(x[:, 0], weights(3, 4, 2), padding="SAME", dilations=3),
        ],
        "volume": tf.nn.conv3d(x[..., None], weights(2, 3, 2, 1, 1), [1, 2, 2, 3, 1], "SAME"),
    }


@frozen(x=Input("n h w 2"))
def transposed_convolutions(x):
    """Each is the gradient of a convolution, which is how it gets its sizes."""

    def back(convolve, x=x):
        y = convolve(x)
        return tf.gradients(y, x, tf.tanh(y))[0]

    def plain(size, *rest, **more):
        return back(lambda x: tf.nn.conv2d(x, weights(*size, 2, 3), *rest, **more))

    windows = itertools.product([(1, 1), (3, 4)], [1, [1, 3, 2, 1]], PADDINGS)
    volume, steps = weights(2, 3, 2, 1, 2), [1, 2, 2, 1, 1]
    return {
        "plain": [plain(*window) for window in windows],
        "explicit": plain((2, 2), 2, [[0, 0], [1, 2], [3, 0], [0, 0]]),
        "atrous": back(lambda x: tf.nn.atrous_conv2d(x, weights(3, 2, 2, 1), 2, "SAME")),
        "depthwise": back(
            lambda x: tf.nn.depthwise_conv2d(x, weights(3, 3, 2, 2), [1, 2, 2, 1], "SAME")
        ),
        "volume": back(lambda x: tf.nn.conv3d(x, volume, steps, "SAME"), x[..., None]),
    }


@frozen(x=Input("n 2 h w"))
def without_cpu_kernels(x):
    """TensorFlow computes these on the CPU only through XLA."""

    @tf.function(jit_compile=True, autograph=False)
    def compiled(x):
        kernel, steps = weights(3, 2, 2, 3), [1, 1, 2, 3]
        y = tf.nn.conv2d(x, kernel, steps, "SAME", "NCHW", dilations=2)
        return {
            "convolved": y,
            "back": tf.nn.conv2d_transpose(y, kernel, tf.shape(x), steps, "SAME", "NCHW", 2),
            "pooled": [pool(x, 3, 2, "SAME", "NCHW") for pool in (tf.nn.max_pool, tf.nn.avg_pool)],
            "depth": tf.nn.space_to_depth(x[:, :, :4, :6], 2, "NCHW"),
        }

    return compiled(x)


@frozen(x=Input("n h w 2"))
def pooling(x):
    windows = list(itertools.product([2, [1, 3, 4, 1]], [2, [1, 1, 3, 1]], PADDINGS))
    explicit = [[0, 0], [1, 0], [2, 1], [0, 0]]
    statistics = weights(2), weights(2), weights(2), weights(2) ** 2
    batch_norm = tf.compat.v1.nn.fused_batch_norm
    return {
        "max": [tf.nn.max_pool2d(x, *window) for window in windows],
        "average": [tf.nn.avg_pool2d(x, *window) for window in windows],
        "explicit": tf.nn.max_pool2d(x, 3, 2, explicit),
        "v2": raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 2, 1], padding="SAME"),
        "volume": [pool(x[..., None], 2, 2, "SAME") for pool in (tf.nn.max_pool, tf.nn.avg_pool)],
        "inference": batch_norm(x, *statistics, is_training=False)[0],
        "training": batch_norm(x, *statistics[:2])[0],
        "first": channels_first(
            x, lambda x: batch_norm(x, *statistics, data_format="NCHW", is_training=False)[0]
        ),
        "response": tf.nn.local_response_normalization(tf.tile(x, [1, 1, 1, 2]), 1, 2, 0.3, 0.6),
    }


@frozen(x=Input("n h w 1"), boxes=Input("3 4", low=-0.1, high=1.1))
def resizing(x, boxes):
    modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    sizes = [[5, 9], [1, 3], tf.shape(x)[1:3] * [2, 1]]
    outputs = {
        name: [getattr(raw, name)(images=x, size=size, **mode) for size in sizes for mode in modes]
        for name in ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic")
    }
    crops = [([3, 4], "bilinear", 9), ([2, 1], "bilinear"), ([4, 3], "nearest")]
    images = [0, 0, tf.shape(x)[0] - 1]
    return {
        **outputs,
        "of_bytes": tf.image.resize(tf.cast(x * 50 + 120, tf.uint8), [4, 4]),
        "crop": [tf.image.crop_and_resize(x, boxes, images, *crop) for crop in crops],
    }


@frozen(x=Input("n h w 4"))
def blocks(x):
    paddings, crops = tf.required_space_to_batch_paddings(tf.shape(x)[1:3], [2, 3])
    spread, steps = tf.space_to_batch(x, [2, 3], paddings), [1, 3, 4, 1]
    return {
        "depth": [tf.nn.depth_to_space(x[:, :2], 2), tf.nn.space_to_depth(x[:, :4, :6], 2)],
        "batch": [spread[..., 0], tf.batch_to_space(tf.cumsum(spread[..., :1], 1), [2, 3], crops)],
        "patches": [
            tf.image.extract_patches(x[..., :2], [1, 2, 3, 1], steps, [1, 2, 1, 1], padding)
            for padding in PADDINGS
        ],
    }
