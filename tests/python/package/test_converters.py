"""Python functions as converters. They stay registered, so each test has its own operator."""

import numpy as np
import onnxruntime
import pytest
import trtforge
from support import model, random

X = random(2, 4)


def of(line, outputs="float[2, 4] y"):
    return model(f"(float[2, 4] x) => ({outputs})", line)


@trtforge.converter("com.example::Snake")
def snake(op, x, *, frequency=1.0):
    return x + op.Sin(x * frequency) ** 2 / frequency


def test_a_custom_operator_runs_builds_and_exports():
    source, expected = of("y = com.example.Snake<frequency=3.0>(x)"), X + np.sin(3 * X) ** 2 / 3
    compiled = trtforge.compile(source)
    np.testing.assert_allclose(compiled(X), expected, atol=1e-6)
    assert compiled.build().report["layers"] > 3
    trtforge.export(source, "portable.onnx")
    portable = onnxruntime.InferenceSession("portable.onnx").run(None, {"x": X})[0]
    np.testing.assert_allclose(portable, expected, atol=1e-6)


def test_what_the_function_does_not_take_declines_the_node():
    for line, words in [("<phase=1.0>(x)", "`phase`"), ("(x, x)", "too many positional")]:
        with pytest.raises(trtforge.ConversionError, match=words):
            trtforge.compile(of(f"y = com.example.Snake{line}"))


def test_a_higher_priority_is_tried_first_and_may_decline():
    @trtforge.converter("Softsign", priority=2)
    def capped(op, x):
        if x.shape[0] is None:
            raise trtforge.Decline("it is dynamic")
        return op.Clip(x, 0, 0.5)

    np.testing.assert_array_equal(trtforge.compile(of("y = Softsign(x)"))(X), X.clip(0, 0.5))
    dynamic = model("(float[n, 4] x) => (float[n, 4] y)", "y = Softsign(x)")
    built_in = trtforge.compile(dynamic, dims={"n": (1, 2, 3)})
    np.testing.assert_allclose(built_in(X), X / (1 + abs(X)), atol=1e-6)
    with pytest.raises(trtforge.OptionError, match="another priority"):
        trtforge.converter("Softsign")(capped)


def test_outputs_attributes_and_constants_cross():
    @trtforge.converter("com.example::Best")
    def best(op, x, count, *, offsets):
        assert count.constant.tolist() == [2]
        values, indices = op.TopK(offsets + x, count, axis=-1, outputs=2)
        return op.ReduceSum(values, [1], keepdims=False), indices + 1

    lines = """k = Constant<value=int64[1] {2}>()
        y, i = com.example.Best<offsets=float[4] {0, 0, 20, 10}>(x, k)"""
    total, places = trtforge.compile(of(lines, "float[2] y, int64[2, 2] i"))(X)
    np.testing.assert_allclose(total, X[:, 2:].sum(1) + 30, atol=1e-5)
    assert places.tolist() == [[3, 4]] * 2


def test_a_bug_names_the_node_and_keeps_its_traceback():
    kept = []

    def define(divisor):
        @trtforge.converter("com.example::Buggy")
        def buggy(op, x):
            kept.append(x)
            return x * (1 / divisor)

    define(0)
    with pytest.raises(trtforge.ConversionError, match="`y`") as raised:
        trtforge.compile(of("y = com.example.Buggy(x)"))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    with pytest.raises(RuntimeError, match="has returned"):
        kept[0] + kept[0]
    define(2)
    np.testing.assert_array_equal(trtforge.compile(of("y = com.example.Buggy(x)"))(X), X / 2)
