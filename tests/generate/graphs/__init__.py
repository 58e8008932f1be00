"""Seeded graphs of many operators, with dynamic shapes and nested control flow."""

import contextlib

import layout
from random_cases import REJECTED

from .data_shapes import ALL_STEPS, DECIDING, DataGraph
from .graph import Graph, Reject, info, model_of, session
from .numeric import NUMERIC_STEPS, NumericGraph
from .steps import STEPS


def write_case(folder, seed, kind):
    g = {"any": Graph, "data": DataGraph, "numeric": NumericGraph}[kind](seed)
    inputs, wanted = list(g.values), g.r.randint(5, 30) + 10 * (kind == "data")
    while len(g.nodes) < wanted:
        steps = {
            "any": STEPS,
            "data": ALL_STEPS if g.nodes else DECIDING,
            "numeric": NUMERIC_STEPS,
        }[kind]
        with contextlib.suppress(Reject):
            g.step(g.r.choices(list(steps), list(steps.values()))[0])
    outputs = [v for v in g.values[len(inputs) :] if not v.is_read or g.r.random() < 0.1]
    ports = [info(v.name, v.dtype, [None] * v.rank) for v in outputs]
    model = model_of(g.nodes, g.inputs, ports, g.constants)
    whole, feeds = session(model), [{v.name: v.at[point] for v in inputs} for point in range(2)]
    layout.save(folder, model, [(list(feed.values()), whole.run(None, feed)) for feed in feeds])


def write_all(folder, first_seed, count, kind="any"):
    folder.mkdir(parents=True)
    for seed in range(first_seed, first_seed + count):
        # ONNX Runtime's shape inference rejects a few whole graphs whose steps it has run.
        with contextlib.suppress(*REJECTED):
            write_case(folder / f"seed_{seed}", seed, kind)
