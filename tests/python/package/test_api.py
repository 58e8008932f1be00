"""The package's verbs, tensors and errors."""

import json
import logging
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import trtforge
from support import WEIGHTS, command, linear, model, random

BATCH = {"dims": {"batch": (1, 4, 8)}}


@pytest.mark.parametrize("form", [lambda m: m, lambda m: m.SerializeToString(), str, Path])
def test_a_model_in_any_form_gives_its_outputs_in_order(form):
    onnx.save(linear(), "model.onnx")
    compiled = trtforge.compile(form("model.onnx" if isinstance(form, type) else linear()), **BATCH)
    x = random(3, 32)
    outputs = compiled.run({"x": x}, device="cpu")
    assert list(outputs) == ["z", "a"]
    np.testing.assert_allclose(outputs["z"], x @ WEIGHTS, atol=1e-5)
    assert compiled.inputs[0]["shape"]["max"] == [8, 32]


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_arrays_in_any_layout_give_the_same():
    compiled, x = trtforge.compile(linear(), **BATCH), random(4, 32)
    expected = compiled(x)[1]
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    for same in (np.asfortranarray(x), x.astype(">f4"), x.astype(float), strided, OnlyDlpack(x)):
        np.testing.assert_array_equal(compiled(x=same)[1], expected)
    assert expected.flags.writeable


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_types_that_numpy_lacks_go_in_and_come_out(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    text = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
    copy = model(
        f"({text}[3] x) => ({text}[3] y, float[3] f)", "y = Identity(x)\nf = Cast<to=1>(x)"
    )
    numbers = [3, 0, 1 if name == "uint4" else -2]
    same, floats = trtforge.compile(copy)(np.array(numbers).astype(dtype))
    assert (same.dtype, same.astype(int).tolist(), floats.tolist()) == (dtype, numbers, numbers)


def test_the_engine_is_the_one_that_the_command_builds():
    onnx.save(linear(), "model.onnx")
    compiled = trtforge.compile("model.onnx", precision="fp16", targets="sm89", **BATCH)
    assert len(compiled.verify()["comparisons"]) >= 2
    report = compiled.build().save("python.engine")
    options = ["--dim", "batch=1:4:8", "--precision", "fp16", "--target", "sm89"]
    built = command("build", "model.onnx", "-o", "command.engine", *options)
    assert "from the cache" in built.stdout, built.stderr
    assert Path("python.engine").read_bytes() == Path("command.engine").read_bytes()
    assert trtforge.load("python.engine").report["engine_bytes"] == report["engine_bytes"]
    with pytest.raises(trtforge.FileError):
        compiled.build().save("model.onnx")


def test_the_other_verbs_report_as_the_command_does():
    onnx.save(linear(), "model.onnx")
    printed = json.loads(command("check", "model.onnx", "--json").stdout)
    assert trtforge.check("model.onnx") == printed
    # Other tests register converters in this process.
    registered = {each["op"] for each in trtforge.ops() if "com.example" not in each["op"]}
    assert registered == {each["op"] for each in json.loads(command("ops", "--json").stdout)}
    assert trtforge.doctor() + "\n" == command("doctor").stdout
    assert "TensorRT     found" in trtforge.doctor()
    assert trtforge.export(linear(), "portable.onnx", precision="fp16")["opset"] >= 19
    onnx.checker.check_model("portable.onnx")
    with trtforge.trace("trace.json"):
        two = trtforge.compile(linear(), profiles=[{"dims": {"batch": 1}}, BATCH])
        assert len(two.inspect(html="page.html")["engines"][0]["profiles"]) == 2
    assert "convert model" in Path("trace.json").read_text()
    assert command("--no-such-option").returncode == 2


def test_a_benchmark_fails_on_a_better_baseline():
    results = trtforge.bench(linear(), rounds=1, **BATCH)
    assert results["timings"]["build"]["count"] == 1
    results["totals"]["weight_bytes"] //= 2
    Path("baseline.json").write_text(json.dumps(results))
    with pytest.raises(trtforge.RegressionError, match="weight"):
        trtforge.bench(linear(), rounds=1, baseline="baseline.json", **BATCH)


def test_a_mismatch_raises_with_its_verdict():
    compiled, x = trtforge.compile(linear(), **BATCH), random(2, 32)
    z = x @ WEIGHTS
    compiled.verify(x, {"z": z, "a": z.clip(0)})
    with pytest.raises(trtforge.MismatchError, match="`a`") as raised:
        compiled.verify(x, (z, z))
    assert pickle.loads(pickle.dumps(raised.value)).report["mismatch"]


def test_calibration_takes_a_generator(caplog):
    samples = (random(8, 32, seed=seed) for seed in range(8))
    with caplog.at_level(logging.INFO, "trtforge"):
        compiled = trtforge.compile(linear(), precision="int8", calibrate=samples, **BATCH)
    assert "calibrating on 6 samples" in caplog.text
    assert 0 < compiled.precision["quantization"]["error"] < 0.05
    assert len(compiled.verify()["comparisons"]) == 2
    with pytest.raises(trtforge.InputError, match="used up"):
        trtforge.compile(linear(), precision="int8", calibrate=samples, **BATCH)


def test_a_generator_is_as_good_an_option_as_a_list():
    def report(kind):
        options = {"precision": "fp16", "fp32_ops": kind(["MatMul"]), "targets": kind(["sm89"])}
        return trtforge.compile(linear(), cache=False, **options, **BATCH).precision

    assert (
        report(iter)
        == report(list)
        != trtforge.compile(linear(), precision="fp16", **BATCH).precision
    )


def test_no_output_replaces_an_input():
    onnx.save(linear(), "model.onnx")
    np.save("samples.npy", random(64, 32))
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    options = {"precision": "int8", "calibrate": "samples.npy", **BATCH}

    def traced(path):
        with trtforge.trace(path):
            trtforge.compile("model.onnx", **options)

    for path, contents in before.items():
        for write in [
            traced,
            lambda path: trtforge.export("model.onnx", path, **options),
            lambda path: trtforge.check("model.onnx", html=path, **options),
            lambda path: trtforge.compile("model.onnx", **options).inspect(html=path),
            lambda path: trtforge.compile("model.onnx", **options).build().save(path),
        ]:
            with pytest.raises(trtforge.FileError, match=path.name):
                write(path)
            assert path.read_bytes() == contents


def test_what_is_finished_needs_neither_its_files_nor_its_directory(monkeypatch):
    onnx.save(linear(), "model.onnx")
    np.save("samples.npy", random(64, 32))
    compiled = trtforge.compile("model.onnx", precision="int8", calibrate="samples.npy", **BATCH)
    engine = compiled.build()
    monkeypatch.chdir("cache")
    compiled.verify()
    Path("../model.onnx").write_bytes(b"the next epoch")
    assert engine.save("engine")["engine_bytes"] == Path("engine").stat().st_size


def test_a_run_outside_a_declared_range_is_an_error():
    model = trtforge.compile(linear(), precision="fp16", input_ranges={"x": (0, 1)}, **BATCH)
    assert model.precision["measured"]["error"] < 1e-2
    with pytest.raises(trtforge.InputError, match="from 0 to 1"):
        model.run({"x": np.full((1, 32), 2, np.float32)}, device="cpu")


def test_export_tells_what_the_precision_did(caplog):
    with caplog.at_level(logging.INFO, "trtforge"):
        report = trtforge.export(linear(), "out.onnx", precision="int8", weights_only=True)
    assert report["precision"]["quantization"] and "real inputs is unknown" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({}, trtforge.OptionError, "give dims="),
        ({"dims": 5}, trtforge.OptionError, "dims must be a dict"),
        ({**BATCH, "workspace": "1G"}, trtforge.OptionError, "workspace must be a number"),
        ({"dim": {}}, trtforge.OptionError, "no option `dim`"),
        ({"dims": {"batch": (1, 8)}}, trtforge.OptionError, "must be a number or"),
        ({"dims": {"other": 1}}, trtforge.OptionError, "a dimension `other`"),
        ({**BATCH, "precision": "fp64"}, trtforge.OptionError, "`fp16`"),
        ({**BATCH, "precision": "int8"}, trtforge.OptionError, "calibrate="),
        ({**BATCH, "keep_out_ops": "Relu"}, trtforge.OptionError, "fallback=True"),
        ({"example_inputs": {"y": 1}}, trtforge.InputError, "`x` is missing"),
        ({"example_inputs": np.array(["text"])}, trtforge.InputError, "type str"),
        ({"model": "missing.onnx"}, trtforge.FileError, "missing.onnx"),
        ({"model": b""}, trtforge.FileError, "empty"),
        ({"model": 3}, trtforge.OptionError, "not int"),
        (
            {"model": model("(float[2] x) => (float[2] y)", "y = com.example.Unknown(x)")},
            trtforge.ConversionError,
            "fallback=True",
        ),
    ],
)
def test_an_error_names_its_cause(arguments, kind, words):
    with pytest.raises(kind, match=words):
        trtforge.compile(**{"model": linear(), **arguments})


def test_importing_loads_no_framework():
    script = "import sys, trtforge; sys.exit(bool({'torch', 'onnx'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_stub_is_that_of_the_native_module():
    checked = [sys.executable, "-m", "mypy.stubtest", "--ignore-disjoint-bases", "trtforge._native"]
    subprocess.run(checked, check=True)
