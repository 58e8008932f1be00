"""Small networks of common kinds, on which our engines are timed beside the parser's."""

import numpy as np
import onnx
from draft import Length
from onnxruntime.transformers.float16 import convert_float_to_float16
from random_cases import write_case


def weights(d, *shape, fan_in):
    return d.constant(d.rng.normal(0, fan_in**-0.5, shape), "float32")


def convolutional(d, channels=64):
    x = d.input([Length("batch", [1, 8]), channels, 56, 56])
    for _ in range(6):
        y = x
        for _ in range(2):
            kernel = weights(d, channels, channels, 3, 3, fan_in=9 * channels)
            bias = weights(d, channels, fan_in=100)
            y = d.node("Relu", d.node("Conv", y, kernel, bias, pads=[1] * 4))
        x = d.node("Add", x, y)
    d.node("GlobalAveragePool", d.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))


def transformer(d, width=256, heads=4):
    def linear(x, inputs, outputs):
        product = d.node("MatMul", x, weights(d, inputs, outputs, fan_in=inputs))
        return d.node("Add", product, weights(d, outputs, fan_in=100))

    def split(x, order):
        shape = d.node("Concat", d.node("Shape", x, end=2), d.constant([heads, -1]), axis=0)
        return d.node("Transpose", d.node("Reshape", linear(x, width, width), shape), perm=order)

    def add_and_normalize(x, y):
        scale, bias = (d.constant(np.full(width, value), "float32") for value in (1, 0))
        return d.node("LayerNormalization", d.node("Add", x, y), scale, bias)

    x = d.input([Length("batch", [1, 8]), Length("sequence", [16, 128]), width])
    for _ in range(2):
        scores = d.node("MatMul", split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1]))
        scaled = d.node("Mul", scores, d.constant((width // heads) ** -0.5, "float32"))
        mixed = d.node("MatMul", d.node("Softmax", scaled), split(x, [0, 2, 1, 3]))
        joined = d.node("Transpose", mixed, perm=[0, 2, 1, 3])
        attended = linear(d.node("Reshape", joined, d.node("Shape", x)), width, width)
        x = add_and_normalize(x, attended)
        hidden = d.node("Gelu", linear(x, width, 4 * width))
        x = add_and_normalize(x, linear(hidden, 4 * width, width))


def write_all(folder):
    for fill in (convolutional, transformer):
        write_case(folder / fill.__name__, fill, np.random.default_rng(0))
        # The parser has no precision of its own, so its users convert the file.
        model = onnx.load(folder / fill.__name__ / "model.onnx")
        half = convert_float_to_float16(model, keep_io_types=True)
        onnx.save(half, folder / fill.__name__ / "model_fp16.onnx")
