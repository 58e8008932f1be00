"""Repositories from `trtforge triton`, on the real server at the loopback address."""

import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.grpc as client
import trtforge
from support import WEIGHTS, command, linear, model, on_stand_in, random
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

SERVER = Path(importlib.util.find_spec("pytriton").origin).with_name("tritonserver")
FIXTURES = Path(__file__).parents[2] / "it/data"


@contextmanager
def serving(libraries_of_models=None):
    """A client of a server for the folder `repository`, whose log goes to `server.log`."""
    shutil.copytree(SERVER / "backends", "backends")
    stubs = SERVER / "python_backend_stubs" / sysconfig.get_python_version()
    stub = Path(shutil.copy(stubs / "triton_python_backend_stub", "backends/python"))
    if libraries_of_models:
        # The server's own CUDA runtime must not find the stand-in, so only the models get it.
        real = shlex.quote(str(stub.rename(stub.with_name("real")).resolve()))
        folder = shlex.quote(libraries_of_models)
        paths = f'TRTFORGE_LIBRARY_PATH={folder} LD_LIBRARY_PATH={folder}:"$LD_LIBRARY_PATH"'
        stub.write_text(f'#!/bin/sh\nunset CUDA_VISIBLE_DEVICES\n{paths} exec {real} "$@"\n')
        stub.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    libraries = [SERVER.parents[1] / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    paths = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
    }
    options = [
        *("--model-repository=repository", f"--backend-directory={Path('backends').resolve()}"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}", "--allow-http=false"),
        *("--allow-metrics=false", "--exit-on-error=false", "--disable-auto-complete-config"),
    ]
    with open("server.log", "w") as log:
        program = [SERVER / "bin/tritonserver", *options]
        server = subprocess.Popen(program, env={**os.environ, **paths}, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while "Started GRPCInferenceService" not in (text := Path("server.log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, text
            time.sleep(0.1)
        print(text)
        yield client.InferenceServerClient(f"127.0.0.1:{port}")
    finally:
        server.terminate()
        server.wait()


def infer(server, name, version="", **arrays):
    inputs = [
        client.InferInput(key, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for key, x in arrays.items()
    ]
    return server.infer(name, inputs, model_version=version).as_numpy


def executions(server):
    return {s.name: s.execution_count for s in server.get_inference_statistics().model_stats}


def write(source, name, *options):
    onnx.save(source, f"{name}.onnx")
    written = command("triton", f"{name}.onnx", "-o", "repository", "--device", "cpu", *options)
    assert written.returncode == 0, written.stderr
    return written.stdout


def test_concurrent_requests_are_batched_and_each_gets_its_own_answer():
    assert "up to 16 rows" in write(linear(), "linear", "--dim", "batch=1:4:16")
    centring = model(
        "(float[n, 32] x) => (float[n, 32] z)",
        "m = ReduceMean(x, rows)\nz = Sub(x, m)",
        rows=np.int64([0]),
    )
    assert "not batched, since node `m` may mix" in write(centring, "centring", "--dim", "n=1:4:16")
    with serving() as server, ThreadPoolExecutor(16) as pool:
        inputs = [random(1 + seed % 3, 32, seed=seed) for seed in range(200)]
        for name, right in [
            ("linear", lambda x: x @ WEIGHTS),
            ("centring", lambda x: x - x.mean(0)),
        ]:
            answers = pool.map(lambda x, name=name: infer(server, name, x=x)("z"), inputs)
            for x, answer in zip(inputs, answers, strict=True):
                np.testing.assert_allclose(answer, right(x), atol=1e-5)
        # Triton's statistics can lag behind its last answer.
        deadline = time.monotonic() + 30
        while (runs := executions(server))["centring"] < 200 and time.monotonic() < deadline:
            time.sleep(0.1)
    assert runs["linear"] < runs["centring"] == 200


def test_other_models_and_versions_stay_and_odd_ports_are_served():
    scaled = model(
        "(float[n, t] x, float[n] factor) => (float[n] total)",
        "s = ReduceSum<keepdims=0>(x, last)\ntotal = Mul(s, factor)",
        last=np.int64([1]),
    )
    odd = 'a"} \\ ü\n'
    scaled.graph.input[0].name = scaled.graph.node[0].input[0] = odd
    write(scaled, "scaled", "--dim", "n=1:2:4", "--dim", "t=1:2:4")
    write(model("(float x) => (float y)", "y = Neg(x)"), "scalar")
    write(
        linear(),
        "split",
        "--dim",
        "batch=1:2:4",
        "--fallback",
        "--keep-out-op",
        "Relu",
        "--min-segment-size",
        "1",
    )
    shutil.copytree(FIXTURES / "triton-format-1", "repository/stored")
    write(linear(), "linear", "--dim", "batch=1:2:4")
    with open("repository/linear/config.pbtxt", "a") as config:
        config.write("version_policy { all {} }\n")
    samples = [random(8, 32, seed=seed) for seed in range(8)]
    options = {"dims": {"batch": (1, 2, 4)}, "precision": "int8", "calibrate": samples}
    assert (
        trtforge.write_triton_model("linear.onnx", "repository", device="cpu", **options)["version"]
        == 2
    )

    x, factor = random(2, 32), np.float32([[2], [3]])
    with serving() as server:
        total = infer(server, "scaled", factor=factor, **{odd: x[:, :3]})("total")
        np.testing.assert_allclose(total, x[:, :3].sum(1, keepdims=True) * factor, atol=1e-5)
        with pytest.raises(InferenceServerException, match="must be from 1 to 4"):
            infer(server, "scaled", factor=factor, **{odd: x})
        assert infer(server, "scalar", x=np.float32([4]))("y").tolist() == [-4]
        assert infer(server, "stored", x=np.float32([[4, -1]]))("y").tolist() == [[4, 0]]
        np.testing.assert_allclose(
            infer(server, "split", x=x)("a"), (x @ WEIGHTS).clip(0), atol=1e-5
        )
        errors = [
            abs(infer(server, "linear", version, x=x)("z") - x @ WEIGHTS).max() for version in "12"
        ]
    assert errors[0] < 1e-5 < errors[1] < 0.1


def test_an_engine_is_served_on_the_stand_in():
    onnx.save(linear(), "linear.onnx")
    words = ["triton", "linear.onnx", "-o", "repository", "--dim", "batch=1:2:4"]
    subprocess.run([sys.executable, "-m", "trtforge", *words], env=on_stand_in(), check=True)
    # The server's own CUDA runtime finds no GPU.
    config = Path("repository/linear/config.pbtxt")
    assert "KIND_GPU" in config.read_text()
    config.write_text(config.read_text().replace("KIND_GPU", "KIND_CPU"))
    with serving(on_stand_in()["LD_LIBRARY_PATH"]) as server:
        x = random(3, 32)
        np.testing.assert_allclose(infer(server, "linear", x=x)("z"), x @ WEIGHTS, atol=1e-5)


def test_a_plans_configuration_is_valid_up_to_loading_the_backend():
    Path("repository/plan/1").mkdir(parents=True)
    Path("repository/plan/1/model.plan").touch()
    # An instance on a GPU is refused earlier here, for want of one.
    config = (FIXTURES / "triton-plan.pbtxt").read_text().replace("KIND_GPU", "KIND_CPU")
    Path("repository/plan/config.pbtxt").write_text(config)
    with serving() as server:
        assert (
            "backend library for backend 'tensorrt'"
            in server.get_model_repository_index().models[0].reason
        )
