import numpy as np
from draft import kind


def branches(d, condition, then, otherwise):
    sides = {"then_branch": d.subgraph([], then), "else_branch": d.subgraph([], otherwise)}
    return d.node("If", condition, **sides)


@kind
def conditional(d):
    shape = d.shape()
    x = d.input(shape)
    by_data = d.input([], "bool", lambda _, data_set: data_set)
    by_shape = d.node("Greater", d.node("Size", x), d.constant(d.int(1, 12)))
    condition = d.pick(by_data, by_shape)
    others = [lambda: [d.node("Neg", d.node("Exp", x))], lambda: [x]]
    if condition == by_shape or all(isinstance(length, int) for length in shape[1:]):
        others += [lambda: [d.node("Concat", x, x, axis=0)]] * 2
    y = branches(d, condition, lambda: [d.node("Exp", x)], d.pick(*others))
    d.node("Reshape", y, d.constant([-1]))


def loop(d, count, starts, x, rank, step, outputs=1):
    parameters = [("int64", 0), ("bool", 0), ("float32", rank)]
    return d.node("Loop", count, starts, x, outputs=outputs, body=d.subgraph(parameters, step))


@kind
def counted_loop(d):
    shape = d.shape()
    x, rows = d.input(shape), d.input([d.length(1, 5), *shape])
    count = d.node("Gather", d.node("Shape", rows), d.constant(0))

    def step(number, running, state):
        total = d.node("Tanh", d.node("Add", state, d.node("Gather", rows, number)))
        return [running, total, d.node("Mul", total, x)]

    loop(d, count, d.pick("", d.constant(True, "bool")), x, len(shape), step, outputs=2)


@kind
def while_loop(d):
    shape = d.shape()
    x, limit = d.input(shape, low=1, high=2), d.input([], low=2, high=500)

    def step(_number, _running, state):
        doubled = d.node("Add", state, state)
        return [d.node("Less", d.node("ReduceMax", doubled, keepdims=0), limit), doubled]

    count = d.pick("", d.constant(2**63 - 1), d.constant(3), d.input([], "int64", low=0, high=9))
    loop(d, count, d.input([], "bool"), x, len(shape), step)


@kind
def nested_regions(d):
    shape = d.shape()
    x, rank = d.input(shape), len(shape)

    def outer(number, running, state):
        def inner(_number, running, own):
            return [running, d.node("Sin", d.node("Add", own, state))]

        looped = loop(d, d.constant(d.int(0, 3)), "", x, rank, inner)
        is_early = d.node("Less", number, d.constant(1))
        return [running, branches(d, is_early, lambda: [looped], lambda: [d.node("Cos", looped)])]

    loop(d, d.constant(d.int(1, 3)), "", x, rank, outer)


@kind
def scan(d):
    rows, steps, (axis, output_axis) = d.length(), d.length(), d.ints(2, 0, 2)
    shape = [rows, 6]
    shape.insert(axis, steps)

    def step(state, row):
        total = d.node("Add", state, d.node("Reshape", row, d.constant([0, 2, 3])))
        return [
            d.node("Tanh", d.node("MatMul", total, d.constant(np.eye(3) * 2, "float32"))),
            total,
        ]

    body = d.subgraph([("float32", 3), ("float32", 2)], step)
    layout = {"scan_input_axes": [axis], "scan_output_axes": [output_axis]}
    layout |= {"scan_input_directions": [d.flag()], "scan_output_directions": [d.flag()]}
    operands = d.input([rows, 2, 3]), d.input(shape)
    d.node("Scan", *operands, outputs=2, num_scan_inputs=1, body=body, **layout)


@kind
def scan_into_product(d):
    axis, shape = d.int(0, 2), [2, 6]
    shape.insert(axis, d.length())

    def step(state, row):
        product = d.node("MatMul", d.node("Reshape", row, d.constant([2, 2, 3])), state)
        return [d.node("Tanh", state), product]

    body = d.subgraph([("float32", 3), ("float32", 2)], step)
    operands = d.input([2, 3, 4]), d.input(shape)
    d.node("Scan", *operands, outputs=2, num_scan_inputs=1, body=body, scan_input_axes=[axis])
