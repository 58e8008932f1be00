"""Compiles ONNX, TensorFlow and PyTorch models into NVIDIA TensorRT engines.

    model = trtforge.compile("model.onnx", dims={"batch": (1, 8, 32)}, precision="fp16")
    model.verify()
    model.build().save("model.engine")

Messages go to the loggers below `trtforge`. Every call releases the GIL and stops on Ctrl-C.
"""

import importlib
import site
from pathlib import Path
from types import ModuleType

from trtforge import _native
from trtforge._commands import (
    bench,
    check,
    compile,
    doctor,
    export,
    load,
    main,
    ops,
    trace,
    write_triton_model,
)
from trtforge._converters import Node, Value, converter
from trtforge._devices import DeviceTensor
from trtforge._generative import GenerativeEngine, GenerativeModel
from trtforge._models import CompiledModel, Engine
from trtforge._options import Options
from trtforge._sessions import Session
from trtforge.errors import (
    AccuracyError,
    ConversionError,
    Decline,
    Error,
    FileError,
    InputError,
    MismatchError,
    OptionError,
    RefitError,
    RegressionError,
    TensorRTError,
    UnavailableError,
    VerificationError,
)

__version__ = _native.VERSION
__all__ = [
    "AccuracyError",
    "CompiledModel",
    "ConversionError",
    "Decline",
    "DeviceTensor",
    "Engine",
    "Error",
    "FileError",
    "GenerativeEngine",
    "GenerativeModel",
    "InputError",
    "MismatchError",
    "Node",
    "OptionError",
    "Options",
    "RefitError",
    "RegressionError",
    "Session",
    "TensorRTError",
    "UnavailableError",
    "Value",
    "VerificationError",
    "bench",
    "check",
    "compile",
    "converter",
    "doctor",
    "export",
    "load",
    "main",
    "ops",
    "trace",
    "write_triton_model",
]

# NVIDIA's wheels lie beside this one, whether or not its environment is activated.
_native.set_host_packages(
    [
        Path(__file__).parent.parent,
        *site.getsitepackages(),
        *([site.getusersitepackages()] if site.ENABLE_USER_SITE else []),
    ]
)


def __getattr__(name: str) -> ModuleType:
    # The backend needs the package onnx, which nothing else does.
    if name == "backend":
        return importlib.import_module("trtforge.backend")
    raise AttributeError(f"module 'trtforge' has no attribute {name!r}")
