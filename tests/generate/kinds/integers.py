import numpy as np
from draft import INTEGERS, kind


@kind
def bitwise(d):
    shape, dtype = d.shape(), d.pick(*INTEGERS, "uint64")
    x, y = d.input(shape, dtype, wild=True), d.weights(d.broadcastable(shape), dtype, wild=True)
    name = d.pick("And", "Or", "Xor", "Not")
    d.node("Bitwise" + name, *([x] if name == "Not" else [x, y]))


@kind
def bit_shift(d):
    shape, dtype = d.shape(), d.pick("uint8", "uint32", "uint64")
    amounts = d.weights(d.broadcastable(shape), dtype, low=0, high=np.iinfo(dtype).bits - 1)
    d.node("BitShift", d.input(shape, dtype, wild=True), amounts, direction=d.pick("LEFT", "RIGHT"))


@kind
def modulo_integers(d):
    shape, dtype = d.shape(), d.pick(*INTEGERS, "uint64")

    def divisors(sizes, _):
        values = d.values(sizes, dtype, wild=True) >> d.int(0, np.iinfo(dtype).bits - 2)
        return np.where((values == 0) | (values == -1), 3, values)

    # ONNX Runtime computes `fmod` of 64-bit integers in float64.
    d.use_reference = True
    d.node("Mod", d.input(shape, dtype, wild=True), d.input(shape, dtype, divisors), fmod=d.flag())


@kind
def modulo_floats(d):
    shape, reach = d.shape(), d.pick(5, 1e4, 1e30)
    d.node("Mod", d.input(shape, low=-reach, high=reach), d.input(shape, wild=True), fmod=1)


@kind
def matmul_of_integers(d):
    inner, dtype = d.length(), d.pick("int32", "int64", "uint32")
    x = d.input([*d.shape(1, 2), inner], dtype, wild=d.chance())
    d.node("MatMul", x, d.weights([inner, d.length()], dtype, wild=d.chance()))
