"""A random graph in the making.

Each step proposes a few nodes, and runs them on ONNX Runtime at both data sets' sizes and at both
ends of the profile. A step is dropped if it fails anywhere, grows too large or is unstable: a copy
of every value carries a little noise, and both copies must agree.
"""

import random
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto as T
from onnx import helper, numpy_helper

OPSET, LARGEST, NOISE = 21, 4000, 3e-6
I64_MAX, I64_MIN = 2**63 - 1, -(2**63)
FLOAT, INT64, INT32, BOOL = (np.dtype(t) for t in (np.float32, np.int64, np.int32, np.bool_))
NARROW = [np.dtype(t) for t in (np.uint8, np.int8, np.int16)]


class Reject(Exception):
    pass


@dataclass
class Value:
    name: str
    at: list  # The array at each point.
    noisy: list  # The same at the data sets' points, with noise.
    from_shapes: bool
    is_read: bool = False

    dtype = property(lambda self: self.at[0].dtype)
    rank = property(lambda self: self.at[0].ndim)

    def length(self, axis):
        """The axis's length, or None if it varies."""
        lengths = {array.shape[axis] for array in self.at}
        return lengths.pop() if len(lengths) == 1 else None

    def shortest(self, axis):
        return min(array.shape[axis] for array in self.at)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def info(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, code(dtype), shape)


def model_of(nodes, inputs, outputs, constants):
    graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)


def session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_mem_reuse = 1, 4, False
    return ort.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def is_stable(a, b):
    if a.shape != b.shape or a.dtype != FLOAT:
        return np.array_equal(a, b)
    sizes = np.abs(a[a != 0])
    return np.allclose(a, b, rtol=2e-4, atol=2e-4 * (np.median(sizes) if sizes.size else 1e-3))


class Graph:
    def __init__(self, seed):
        self.r, self.rng, self.count = random.Random(seed), np.random.default_rng(seed), 0
        self.nodes, self.constants, self.values, self.inputs = [], [], [], []
        r = self.r
        lows = {name: r.choice([1, 1, 1, 2, 2, 3, 4] + [0] * (seed % 5 == 0) * 4) for name in "nmk"}
        highs = {name: low + r.randint(1, 6) for name, low in lows.items()}
        flips = {name: r.random() < 0.35 for name in lows}
        points = [
            {n: (highs if flips[n] != end else lows)[n] for n in lows} for end in (False, True)
        ]
        self.points = points + [lows, highs] * (len(set(flips.values())) > 1)
        for number in range(r.randint(1, 3)):
            dtype = FLOAT if number == 0 else r.choice([FLOAT, FLOAT, INT64, INT32, BOOL])
            dims = [
                r.choice(["n", "n", "m", "m", "k", 1, 2, 3, 4, 6]) for _ in range(r.randint(1, 4))
            ]
            dims[0] = r.choice("nm") if number == 0 and not set(dims) & set("nmk") else dims[0]
            at = [self.data(dtype, [point.get(d, d) for d in dims]) for point in self.points]
            self.values.append(Value(f"x{number}", at, [self.shaken(a) for a in at[:2]], False))
            declared = [None if isinstance(d, str) and r.random() < 0.15 else d for d in dims]
            self.inputs.append(info(f"x{number}", dtype, declared))

    def data(self, dtype, shape):
        if dtype == FLOAT:
            return np.asarray(self.rng.standard_normal(shape), FLOAT)
        return np.asarray(
            self.rng.random(shape) < 0.5 if dtype == BOOL else self.rng.integers(-9, 10, shape)
        ).astype(dtype)

    def shaken(self, array):
        return (
            np.asarray(array * (1 + NOISE * self.rng.uniform(-1, 1, array.shape)), FLOAT)
            if array.dtype == FLOAT
            else array
        )

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    # What a step proposes with.

    def pick(self, *dtypes, rank=(0, 9), like=None):
        fitting = [
            v
            for v in self.values
            if (not dtypes or v.dtype in dtypes) and rank[0] <= v.rank <= rank[1]
        ]
        fitting = [v for v in fitting if like is None or like(v)]
        if not fitting:
            raise Reject
        weights = [(1 + index) * (1 if v.is_read else 4) for index, v in enumerate(fitting)]
        return self.r.choices(fitting, weights)[0]

    def const(self, value, dtype=INT64):
        self.new_constants.append(
            numpy_helper.from_array(np.asarray(value, dtype), self.fresh("c"))
        )
        return self.new_constants[-1].name

    def op(self, kind, *inputs, outputs=1, **attributes):
        self.reads.update({v.name: v for v in inputs if isinstance(v, Value)})
        names = [self.fresh("t") for _ in range(outputs)]
        reads = [v.name if isinstance(v, Value) else v for v in inputs]
        self.new_nodes.append(
            helper.make_node(kind, reads, names, name=f"{kind}_{names[0]}", **attributes)
        )
        return names[0] if outputs == 1 else names

    def subgraph(self, inputs, body):
        outer, self.new_nodes = self.new_nodes, []
        outputs = [info(self.op("Identity", name), dtype) for name, dtype in body()]
        nodes, self.new_nodes = self.new_nodes, outer
        return helper.make_graph(nodes, self.fresh("g"), inputs, outputs)

    def axis(self, x):
        return self.r.randrange(-x.rank, x.rank)

    def length_of(self, x, axis):
        axis %= x.rank
        if self.r.random() < 0.5:
            return self.op("Shape", x, start=axis, end=axis + 1)
        return self.op(
            "Gather", self.op("Shape", x), self.const([axis - self.r.choice([0, x.rank])])
        )

    def number(self, low, high):
        """An int64 vector of one element: a constant, a length, or arithmetic on lengths."""
        known = [
            v
            for v in self.values
            if v.from_shapes and v.dtype == INT64 and all(a.shape == (1,) for a in v.at)
        ]
        way = self.r.random()
        if way < 0.35:
            return self.const([self.r.randint(low, high)])
        if way < 0.6 and known:
            return self.r.choice(known)
        x = self.pick(rank=(1, 9))
        return self.arithmetic(self.length_of(x, self.axis(x)), self.r.randint(0, 2))

    def arithmetic(self, n, depth):
        r = self.r
        for _ in range(depth):
            kind = r.choice(
                [
                    "Add",
                    "Sub",
                    "Sub",
                    "Mul",
                    "Div",
                    "Div",
                    "Mod",
                    "Mod",
                    "Min",
                    "Max",
                    "Neg",
                    "Abs",
                    "float",
                    "Where",
                ]
            )
            y = self.pick(rank=(1, 9))
            other = (
                self.const([r.choice([-3, -2, -1, 1, 2, 2, 3, 4, 5])])
                if r.random() < 0.7
                else self.length_of(y, self.axis(y))
            )
            if kind in ("Neg", "Abs"):
                n = self.op(kind, n)
            elif kind == "float":
                scaled = self.op(
                    r.choice(["Mul", "Div"]),
                    self.op("Cast", n, to=T.FLOAT),
                    self.const(r.choice([0.5, 2, 1.5, 0.25, 4]), FLOAT),
                )
                n = self.op(
                    "Cast",
                    self.op(r.choice(["Floor", "Ceil", "Round", "Identity"]), scaled),
                    to=T.INT64,
                )
            elif kind == "Where":
                n = self.op(
                    "Where",
                    self.op(r.choice(["Less", "Equal", "GreaterOrEqual"]), n, other),
                    self.const([r.randint(-1, 4)]),
                    n,
                )
            elif kind in ("Div", "Mod"):
                n = self.op(kind, n, self.nonzero(other, INT64))
            else:
                n = self.op(kind, *r.sample([n, other], 2))
        return n

    def nonzero(self, divisor, dtype):
        """ONNX Runtime may trap on a division by zero."""
        known = next((c for c in self.new_constants if c.name == divisor), None)
        if known is not None and numpy_helper.to_array(known).all():
            return divisor
        return self.op(
            "Add",
            divisor,
            self.op("Cast", self.op("Not", self.op("Cast", divisor, to=T.BOOL)), to=code(dtype)),
        )

    def scalar(self, vector):
        return self.op("Squeeze", vector, self.const([0]))

    def partner(self, x, dtype=None):
        """A value or a constant that broadcasts with `x`."""

        def fits(v):
            return all(
                p == q or 1 in (p, q)
                for a, b in zip(x.at, v.at, strict=False)
                for p, q in zip(a.shape[::-1], b.shape[::-1], strict=False)
            )

        dtype = dtype or x.dtype
        if self.r.random() < 0.7 and any(v.dtype == dtype and fits(v) for v in self.values):
            return self.pick(dtype, like=fits)
        shape = [
            self.r.choice([1, x.length(axis) or 1])
            for axis in range(self.r.randint(0, x.rank), x.rank)
        ]
        return self.const(self.data(dtype, shape), dtype)

    def same_shape(self, x, name, depth=0):
        """A few nodes that keep the shape of `name`, which is that of the float `x`."""
        r = self.r
        way = r.choice([*range(6), *[6, 6, 7, 7, 8, 9] * (depth < 3)])
        if way == 0:
            return self.op("Tanh", self.op("Add", name, x))
        if way == 1:
            return self.op("Mul", name, self.const(r.choice([0.5, -0.75, 1.25]), FLOAT))
        if way == 2 and x.rank:
            return self.op(
                "Slice",
                name,
                self.const([-1]),
                self.const([I64_MIN]),
                self.const([self.axis(x)]),
                self.const([-1]),
            )
        if way == 3 and x.rank:
            return self.op(
                "Add", name, self.op("ReduceSum", self.op("Sin", name), self.const([self.axis(x)]))
            )
        if way == 4:
            return self.op(
                "Add", name, self.op("Cast", self.scalar(self.number(-2, 2)), to=T.FLOAT)
            )
        if way == 6:
            return self.branch(
                lambda: self.same_shape(x, name, depth + 1),
                lambda: self.same_shape(x, name, depth + 1),
            )
        if way == 7:
            return self.loop(x, name, depth + 1)[0]
        if way == 8:
            return self.same_shape(x, self.same_shape(x, name, depth + 1), depth + 1)
        if way == 9:
            earlier = self.op("ReduceSum", self.pick(FLOAT), keepdims=0)
            return self.op("Add", name, self.op("Sin", earlier))
        return self.op("Sigmoid", name)

    def condition(self):
        if self.r.random() < 0.5:
            return self.op(
                self.r.choice(["Less", "Greater", "Equal"]),
                self.number(1, 4),
                self.const([self.r.randint(1, 4)]),
            )
        return self.op(
            "Greater", self.op("ReduceSum", self.pick(FLOAT), keepdims=0), self.const(0, FLOAT)
        )

    def branch(self, then, otherwise):
        condition = self.condition()
        sides = [self.subgraph([], lambda f=f: [(f(), FLOAT)]) for f in (then, otherwise)]
        return self.op("If", condition, then_branch=sides[0], else_branch=sides[1])

    def loop(self, x, first, depth):
        r, (i, go, state) = self.r, (self.fresh("b") for _ in range(3))
        count = self.scalar(self.op("Min", self.number(0, 3), self.const([4])))
        ends_early, scans = r.random() < 0.3, depth == 0 and r.random() < 0.5

        def body():
            after = self.same_shape(x, state, depth)
            if r.random() < 0.4:
                after = self.op("Add", after, self.op("Cast", i, to=T.FLOAT))
            more = (
                self.op("Less", self.op("ReduceSum", after, keepdims=0), self.const(1, FLOAT))
                if ends_early
                else go
            )
            return [(more, BOOL), (after, FLOAT)] + [(self.op("Neg", after), FLOAT)] * (
                scans and not ends_early
            )

        graph = self.subgraph([info(i, INT64, []), info(go, BOOL, []), info(state, FLOAT)], body)
        outputs = self.op(
            "Loop", count, self.const(True, BOOL), first, outputs=len(graph.output) - 1, body=graph
        )
        return [outputs] if isinstance(outputs, str) else outputs

    def step(self, propose):
        self.new_nodes, self.new_constants, self.reads = [], [], {}
        results = propose(self)
        results, reads = (
            [results] if isinstance(results, str) else results,
            list(self.reads.values()),
        )
        inputs = [info(v.name, v.dtype, [None] * v.rank) for v in reads]
        try:
            own = session(
                model_of(
                    self.new_nodes,
                    inputs,
                    [onnx.ValueInfoProto(name=n) for n in results],
                    self.new_constants,
                )
            )
            at = [own.run(None, {v.name: v.at[p] for v in reads}) for p in range(len(self.points))]
            noisy = [own.run(None, {v.name: v.noisy[p] for v in reads}) for p in range(2)]
        except Exception as error:
            raise Reject from error
        from_shapes = propose.__name__ in ("lengths", "shape_vector") or all(
            v.from_shapes for v in reads
        )
        made = []
        for index, name in enumerate(results):
            arrays, shaken = [run[index] for run in at], [self.shaken(run[index]) for run in noisy]
            is_tame = all(
                a.size <= LARGEST
                and a.ndim == arrays[0].ndim <= 6
                and np.all(np.abs(a.astype(float)) < 1e5)
                for a in arrays
            )
            if not (
                is_tame and any(a.size for a in arrays) and all(map(is_stable, arrays, shaken))
            ):
                raise Reject
            made.append(Value(name, arrays, shaken, from_shapes))
        for value in reads:
            value.is_read = True
        self.values += made
        self.nodes += self.new_nodes
        self.constants += self.new_constants
