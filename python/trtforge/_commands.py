"""The command line's verbs as functions."""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, overload

from trtforge import _native, _options
from trtforge._generative import GenerativeModel
from trtforge._models import CompiledModel, Engine, compiled, log_precision, logger, source_of
from trtforge._options import FilePath, Options, Report, device_setting, to_json
from trtforge._sources import is_program_file
from trtforge.errors import RegressionError

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Generates(Protocol):
    generation_config: Any


@overload
def compile(
    model: _Generates, *, example_inputs: Any = None, **options: Unpack[Options]
) -> Any: ...
@overload
def compile(
    model: Any, *, example_inputs: Any = None, **options: Unpack[Options]
) -> CompiledModel: ...
def compile(model: Any, *, example_inputs: Any = None, **options: Unpack[Options]) -> Any:
    """Converts a model, and returns a `CompiledModel`.

    `model` is the path of an ONNX or TensorFlow model or of a `.pt2` file, bytes, an
    `onnx.ModelProto`, a `torch.nn.Module` or an `ExportedProgram`. A dynamic dimension needs a
    range, or else takes its size in `example_inputs`. A module needs those: a tuple of its
    arguments, or a dict of them by name. What comes from PyTorch gives a `torch.nn.Module`.

    A model of transformers with `context` needs none, and gives a `GenerativeModel`.
    """
    if options.get("context") is not None and hasattr(model, "generation_config"):
        return GenerativeModel(model, example_inputs, options)
    return compiled(source_of(model, example_inputs, options))


def check(
    model: Any,
    *,
    example_inputs: Any = None,
    html: FilePath | None = None,
    **options: Unpack[Options],
) -> Report:
    """Converts a model without building it. Nodes that do not convert are reported, not raised."""
    source = source_of(model, example_inputs, options)
    return dict(json.loads(source.native.check(source.settings, html)))


def export(
    model: Any,
    path: FilePath,
    *,
    tensorrt: str = "10.3",
    example_inputs: Any = None,
    **options: Unpack[Options],
) -> Report:
    """Writes the converted model as ONNX that this TensorRT and later ones can build.

    `model` may be a compiled one, as for `check`, `bench` and `write_triton_model`.
    """
    source = source_of(model, example_inputs, options)
    report = dict(json.loads(source.native.export(source.settings, path, tensorrt)))
    log_precision(report["precision"])
    return report


def write_triton_model(
    model: Any,
    repository: FilePath,
    *,
    name: str | None = None,
    device: object = "gpu",
    example_inputs: Any = None,
    **options: Unpack[Options],
) -> Report:
    """Adds a model to a repository for Triton Inference Server, as the next version of `name`."""
    source, where = source_of(model, example_inputs, options), to_json(device_setting(device))
    name = source.name if name is None else name
    report = dict(json.loads(source.native.triton(source.settings, repository, name, where)))
    log_precision(report["precision"])
    if report["earlier_config"]:
        logger.warning("The earlier config.pbtxt is now %s", report["earlier_config"])
    return report


def load(path: FilePath) -> Engine:
    """Opens a saved engine. It can hold code for the GPU, so load only those that you trust."""
    return Engine(_native.Artifact(path))


def bench(
    model: Any,
    *,
    example_inputs: Any = None,
    device: object = "gpu",
    rounds: int = 3,
    iterations: int = 200,
    warm_up: float = 1.0,
    cuda_graph: bool = False,
    costs: Sequence[str] = ("cpu", "wall"),
    baseline: FilePath | None = None,
    threshold: float = 0.1,
    engine_threshold: float = 0.01,
    **options: Unpack[Options],
) -> Report:
    """Times the conversion and the build and, with a GPU, the engine. `model` may be a saved one.

    The results, written with `json.dump`, are a later call's `baseline`. A median that is slower
    than that by more than the share `threshold`, or an engine whose launches, traffic or memory
    grow by more than `engine_threshold`, raises `RegressionError`. `warm_up` is in seconds.
    """
    inputs, options = None, _options.reusable(options)
    if (
        isinstance(model, str | os.PathLike)
        and not is_program_file(model)
        and example_inputs is None
        and "calibrate" not in options
    ):
        path, settings = Path(model), _options.settings(options)
    else:
        source = source_of(model, example_inputs, options)
        path, settings = source.folder / "model.onnx", source.settings
        if isinstance(source.contents, bytes):
            path.write_bytes(source.contents)
        else:
            path = Path(source.contents)
        if source.example_inputs is not None:
            source.write_inputs(inputs := source.folder / "inputs", source.example_inputs)
    benchmark = {
        "rounds": max(rounds, 1),
        "inputs": inputs,
        "session": {"device": device_setting(device), "cuda_graph": cuda_graph},
        "timing": {"schedule": _schedule(warm_up, iterations)},
    }
    limits = None if baseline is None else (baseline, threshold, engine_threshold)
    text, worse = _native.Model.bench(path, settings, to_json(benchmark), list(costs), limits)
    if worse:
        raise RegressionError("\n".join(worse), json.loads(text))
    return dict(json.loads(text))


def _schedule(warm_up: float, iterations: int) -> Report:
    seconds, nanoseconds = divmod(round(warm_up * 1e9), 1_000_000_000)
    return {"warm_up": {"secs": seconds, "nanos": nanoseconds}, "iterations": iterations}


@contextmanager
def trace(path: FilePath) -> Iterator[None]:
    """Records what trtforge and the GPU do meanwhile, in a file for https://ui.perfetto.dev."""
    recording, has_failed = _native.Trace(path), True
    try:
        yield
        has_failed = False
    finally:
        for note in recording.finish(has_failed):
            logger.info("%s", note)


def ops() -> list[Report]:
    """The operators that have a converter."""
    return list(json.loads(_native.ops()))


def doctor() -> str:
    """Which libraries and GPUs were found, and how to get the missing ones."""
    return "\n".join(_native.doctor())


def main() -> NoReturn:
    """Runs the command line, with the converters that Python has registered, and exits."""
    # The command handles Ctrl-C itself.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["trtforge", *sys.argv[1:]]))
