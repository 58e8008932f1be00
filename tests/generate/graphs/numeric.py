"""Steps on rows of numbers, for graphs that 16 bits get wrong unless they are chosen with care."""

import numpy as np
from onnx import TensorProto as T

from .graph import BOOL, FLOAT, INT64, Graph, Value, info

WIDTH, TABLE_ROWS = 32, 256


class NumericGraph(Graph):
    """Takes features, token ids, a mask to add and a mask to multiply by."""

    def __init__(self, seed):
        super().__init__(seed)
        self.points, self.values, self.inputs = [{"n": 8}, {"n": 24}], [], []
        rng, fill = self.rng, self.r.choice([-1e4, -1e9, np.finfo(FLOAT).min])
        size = self.r.choice([0.1, 1, 1, 1, 4, 30])

        def kept(n):
            return (rng.random((n, WIDTH)) < 0.7) | (np.arange(WIDTH) == 0)

        makers = {
            "x": lambda n: self.data(FLOAT, [n, WIDTH]) * np.float32(size),
            "ids": lambda n: rng.integers(0, TABLE_ROWS, n),
            "bias": lambda n: np.where(kept(n), 0, fill).astype(FLOAT),
            "mask": lambda n: kept(n).astype(INT64),
        }
        self.given = {}
        for name, make in makers.items():
            at = [make(point["n"]) for point in self.points]
            noisy = [self.shaken(array) for array in at] if name == "x" else at
            self.given[name] = Value(name, at, noisy, False)
            self.values.append(self.given[name])
            self.inputs.append(info(name, at[0].dtype, ["n", WIDTH][: at[0].ndim]))

    def rows(self):
        return self.pick(FLOAT, like=lambda v: v.name != "bias" and v.at[0].shape[1:] == (WIDTH,))

    def weights(self, *shape, gains=(0.02, 0.3, 1, 1, 1, 3, 40)):
        gain = self.r.choice(gains) / np.sqrt(shape[0] if len(shape) > 1 else 1)
        return self.const(self.data(FLOAT, shape) * gain, FLOAT)

    def real(self, *choices):
        return self.const(self.r.choice(choices), FLOAT)


def dense(g):
    product = g.op("MatMul", g.rows(), g.weights(WIDTH, WIDTH))
    return g.op("Add", product, g.weights(WIDTH)) if g.r.random() < 0.6 else product


def activation(g):
    return g.op(
        g.r.choice(["Relu", "Tanh", "Sigmoid", "Gelu", "Softplus", "Elu", "Abs", "Sin", "Cos"]),
        g.rows(),
    )


def arithmetic(g):
    other = g.rows() if g.r.random() < 0.6 else g.real(1e-6, 1e-3, 0.5, 7, 300, 1e4)
    return g.op(g.r.choice(["Add", "Add", "Sub", "Mul", "Mul", "Max"]), g.rows(), other)


def exponential(g):
    return g.op("Exp", g.op("Mul", g.rows(), g.real(1, 1, -1, 0.1)))


def logarithm(g):
    x, way = g.rows(), g.r.randrange(5)
    if way == 0:
        x = g.op("Sigmoid", x)
    elif way == 1:
        x = g.op("Add", g.op("Abs", x), g.real(1e-6, 1e-2, 1))
    elif way == 2:
        mixing = g.const(np.abs(g.data(FLOAT, [WIDTH, WIDTH])) ** 8, FLOAT)
        x = g.op("MatMul", g.op("Softmax", x), mixing)
    elif way == 3:
        x = g.op("CumSum", g.op("Softmax", x), g.const(1))
    else:
        x = g.op("Add", g.op("Mul", x, x), g.real(1e-8, 1e-3))
    return g.op(g.r.choice(["Log", "Log", "Log", "Sqrt", "Reciprocal"]), x)


def inverse(g):
    limit = g.r.choice([0.9, 0.9999])
    clipped = g.op("Clip", g.op("Tanh", g.rows()), g.real(-limit), g.real(limit))
    return g.op(g.r.choice(["Atanh", "Asin", "Acos"]), clipped)


def lookup(g):
    table = g.data(FLOAT, [TABLE_ROWS, WIDTH]) * g.r.choice([1e-6, 0.02, 1, 1, 3000])
    return g.op("Gather", g.const(table, FLOAT), g.given["ids"])


def masked(g):
    x, way = g.rows(), g.r.randrange(3)
    if way == 0:
        return g.op("Mul", x, g.op("Cast", g.given["mask"], to=T.FLOAT))
    if way == 1:
        x = g.op("Add", x, g.given["bias"])
    else:
        x = g.op("Where", g.op("Cast", g.given["mask"], to=T.BOOL), x, g.real(-1e4, -1e9))
    if g.r.random() < 0.5:
        return g.op("Softmax", x)
    logs = g.op("LogSoftmax", x)
    return g.op("Mul", g.op("Exp", logs), logs)


def normalization(g):
    x = g.rows()
    if g.r.random() < 0.5:
        return g.op("LayerNormalization", x, g.weights(WIDTH, gains=[1]), g.weights(WIDTH))
    return g.op("LpNormalization", x)


def attention(g):
    query, key = (g.op("MatMul", g.rows(), g.weights(WIDTH, WIDTH, gains=[0.3, 1])) for _ in "qk")
    scores = g.op("MatMul", query, g.op("Transpose", key))
    return g.op("MatMul", g.op("Softmax", g.op("Mul", scores, g.real(WIDTH**-0.5))), g.rows())


def step(g):
    x, way = g.rows(), g.r.randrange(3)
    if way == 0:
        return g.op("Cast", g.op("Mul", x, g.real(1, 100)), to=T.INT64)
    if way == 1:
        return g.op(g.r.choice(["Floor", "Round", "Sign"]), x)
    return g.op("Where", g.op("Greater", x, g.real(0, 0.3)), g.rows(), g.real(0, 2))


def loop(g):
    i, go, state = (g.fresh("b") for _ in range(3))
    first, kind = g.rows(), g.r.choice(["Softmax", "Tanh", "Add"])

    def body():
        product = g.op("MatMul", state, g.weights(WIDTH, WIDTH, gains=[0.3, 1, 8]))
        return [(go, BOOL), (g.op(kind, product, *[state] * (kind == "Add")), FLOAT)]

    graph = g.subgraph([info(i, INT64, []), info(go, BOOL, []), info(state, FLOAT)], body)
    return g.op("Loop", g.const(g.r.randint(1, 3)), g.const(True, BOOL), first, body=graph)


NUMERIC_STEPS = {
    dense: 10,
    activation: 4,
    arithmetic: 4,
    exponential: 2,
    logarithm: 2,
    inverse: 0.5,
    lookup: 1.5,
    masked: 2,
    normalization: 2,
    attention: 1,
    step: 0.7,
    loop: 0.7,
}
