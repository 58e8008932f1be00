"""Small models, and the installed command."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper


def model(signature, body, **constants):
    """From ONNX's text format."""
    header = '<ir_version: 10, opset_import: ["": 20, "com.example": 1]>'
    parsed = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    parsed.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items())
    return parsed


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


WEIGHTS = random(32, 32, seed=1) / 4


def linear():
    signature = "(float[batch, 32] x) => (float[batch, 32] z, float[batch, 32] a)"
    return model(signature, "z = MatMul(x, w)\na = Relu(z)", w=WEIGHTS)


def command(*words):
    program = Path(sys.executable).with_name("trtforge")
    return subprocess.run([program, *words], capture_output=True, text=True, check=False)


def python(script):
    """In a process of its own, which can import this module."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), "RAYON_NUM_THREADS": "2"}
    words = [sys.executable, "-c", script]
    return subprocess.run(words, env=environment, capture_output=True, timeout=120, check=False)


def on_stand_in():
    """The environment in which a process takes `tests/stand_in` for a GPU."""
    libraries = str(Path(os.environ["TRTFORGE_STAND_IN"], "rtx"))
    paths = {"LD_LIBRARY_PATH": libraries, "TRTFORGE_LIBRARY_PATH": libraries}
    environment = {**os.environ, **paths, "PYTHONPATH": str(Path(__file__).parent)}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return environment
