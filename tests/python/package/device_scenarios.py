"""Runs one scenario of test_device.py, as a framework with CUDA tensors would."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import trtforge
from device_frameworks import (
    Uploading,
    capture,
    context_of,
    cuda,
    current_context,
    download,
    install_cupy,
    install_torch,
    new_stream,
    on_gpu,
    release_all,
)
from support import WEIGHTS, linear, model, random


def linear_engine():
    return trtforge.compile(linear(), dims={"batch": (1, 2, 8)}).build()


def assert_product(result, x, stream):
    np.testing.assert_allclose(download(result, stream), x @ WEIGHTS, atol=1e-5)


def ordering(stream):
    engine = linear_engine()
    inputs = [random(rows, 32, seed=seed) for seed, rows in enumerate([2, 2, 8, 1, 1])]
    results = [engine.run(Uploading(x, stream), stream=stream)["z"] for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        assert_product(result, x, stream)
    assert_product(engine.run(Uploading(x, stream), stream=stream)["z"], x, new_stream())
    engine.run(Uploading(inputs[0], stream), stream=stream)
    np.testing.assert_allclose(engine(inputs[1])[0], inputs[1] @ WEIGHTS, atol=1e-5)


def current_device(stream):
    x = random(2, 32)
    tensor = Uploading(x, stream)
    with on_gpu(1):
        steps = [
            linear_engine,
            lambda: kept[0].session("gpu:0", cuda_graph=True),
            lambda: [kept[1].run(x) for _ in range(3)],
            lambda: kept[1].run(tensor, stream=stream)["z"],
            lambda: kept[3].__dlpack__(stream=stream),
            lambda: kept[0].run(tensor, stream=stream),
            lambda: kept.clear(),
            gc.collect,
        ]
        kept = []
        for number, step in enumerate(steps):
            kept.append(step())
            assert current_context() == context_of(1).value, f"after step {number}"


def frameworks_own_tensors(stream):
    engine, x = linear_engine(), random(2, 32)
    for install in (install_cupy, install_torch):
        tensor = install(stream)(x)
        result = engine.run(tensor)["z"]
        assert type(result) is type(tensor)
        assert_product(result, x, stream)
    other = new_stream()
    result = engine.run(tensor, stream=other)["z"]
    assert result.stream == tensor.stream == other
    assert_product(result, x, other)
    assert "copied on the GPU" not in Path(os.environ["STAND_IN_LOG"]).read_text()


def in_a_graph(stream):
    engine, tensor_of = linear_engine(), install_torch(stream)
    static, longer = tensor_of(random(2, 32)), tensor_of(random(5, 32))
    engine.run(static)
    with pytest.raises(trtforge.Error, match="same shapes"), capture(stream):
        engine.run(longer)
    with capture(stream) as replay:
        result = engine.run(static)["z"]
    for seed in (1, 2):
        static.upload(x := random(2, 32, seed=seed))
        replay()
        assert_product(result, x, stream)
        assert_product(engine.run(longer)["z"], random(5, 32), stream)


def data_dependent(stream):
    body = "above = Greater(x, limit)\ny = Compress(x, above)"
    source = model("(float[6] x, float limit) => (float[?] y)", body)
    compiled, x = trtforge.compile(source), random(6)
    for limit in np.float32([0, -9, 0.5]):
        result = compiled.run((Uploading(x, stream), limit), stream=stream)["y"]
        np.testing.assert_array_equal(download(result, stream), x[x > limit])


def refusals(stream):
    whole = trtforge.compile(linear(), dims={"batch": (1, 2, 8)})
    split = trtforge.compile(
        linear(), dims={"batch": 2}, fallback=True, keep_out_ops="Relu", min_segment_size=1
    )
    for compiled, tensor, words in [
        (whole, Uploading(random(9, 32), stream), "from 1 to 8"),
        (whole, Uploading(random(2, 32), stream, strides=(1, 2)), "contiguous"),
        (split, Uploading(random(2, 32), stream), "partly on the CPU"),
    ]:
        with pytest.raises(trtforge.InputError, match=words):
            compiled.run(tensor, stream=stream)


def refits(stream):
    # After that of the load and one more, the third refit fails when some weights have changed.
    os.environ["STAND_IN_FAIL"] = "refitCudaEngine:3"
    trtforge.compile(linear(), dims={"batch": 2}, refittable=True).build().save("engine")
    engine, x = trtforge.load("engine"), random(2, 32)
    queued = engine.run(Uploading(x, stream), stream=stream)["z"]
    engine.refit({"w": 2 * WEIGHTS})
    assert_product(queued, x, stream)
    with pytest.raises(trtforge.TensorRTError):
        engine.refit({"w": 3 * WEIGHTS})
    engine.save("refitted")
    for each in (engine, trtforge.load("refitted")):
        assert_product(each.run(Uploading(x, stream), stream=stream)["z"], 2 * x, stream)


cuda.cuInit(0)
cuda.cuCtxSetCurrent(context_of(0))
globals()[sys.argv[1]](new_stream())
gc.collect()
release_all()
