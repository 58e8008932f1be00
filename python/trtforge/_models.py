"""A converted model, and the engine that it builds."""

import copy
import json
import logging
from typing import Any

from trtforge import _tensors
from trtforge._native import Artifact, Compiled
from trtforge._options import FilePath, Options, Report, device_setting, gpu_number, to_json
from trtforge._refit import Change, Refitted
from trtforge._sessions import Runnable
from trtforge._sources import Source
from trtforge._tensors import Tensors
from trtforge.errors import MismatchError, OptionError

logger = logging.getLogger("trtforge")


class Engine(Runnable):
    """A TensorRT engine or, with fallback, an ONNX model that holds engines. It runs on a GPU."""

    _native: Artifact
    _is_refitted = False

    def __init__(self, native: Artifact) -> None:
        super().__init__("gpu")
        self._native = native
        self.report: Report = json.loads(native.report())
        """How it was built: times, size and TensorRT's version."""

    def _refitted(self, change: Change) -> Refitted:
        artifact, native = self._native.refit(change)
        return native, lambda: vars(self).update(_native=artifact, _is_refitted=True)

    def save(self, path: FilePath) -> Report:
        """Writes a file that appears whole or not at all. Returns the report, with its size."""
        return dict(json.loads(self._native.save(path)))

    def inspect(self, device: object = "gpu") -> Report:
        """Loads it onto a GPU, and returns its inputs, outputs, memory and kernels."""
        if (gpu := gpu_number(device)) is None:
            raise OptionError("an engine is inspected on a GPU; CompiledModel.inspect needs none")
        return dict(json.loads(self._native.inspect(gpu)))


class CompiledModel(Runnable):
    """A converted model. It runs on the CPU, is verified there, and builds an engine."""

    _native: Compiled

    def __init__(self, source: Source) -> None:
        super().__init__("cpu")
        self._adopt(source, source.native.compile(source.settings, source.examples))

    def _adopt(self, source: Source, native: Compiled) -> None:
        self._source, self._native = source, native
        description = json.loads(self._native.describe())
        self.inputs: list[Report] = description["inputs"]
        """Each input's name, type, and `min`, `opt` and `max` shapes."""
        self.output_names = self._native.output_names()
        self.precision: Report = description["precision"]
        """What is in 16 bits or quantized, and what was assumed for that."""
        self.split: Report | None = description["split"]
        """What runs where, with fallback."""
        log_precision(self.precision)

    def _refitted(self, change: Change) -> Refitted:
        native, source = self._native.refit(change), copy.copy(self._source)
        source.native, source.is_refitted = native.model(), True
        return native, lambda: self._adopt(source, native)

    @property
    def _is_refitted(self) -> bool:
        return self._source.is_refitted

    def build(self) -> Engine:
        """Builds the engine in a child process, or takes it from the cache. That needs no GPU."""
        return Engine(self._native.build())

    def inspect(self, *, html: FilePath | None = None) -> Report:
        """Builds, and returns the engine's memory and kernels, and what costs speed."""
        return dict(json.loads(self._native.inspect(self._source.native, html)))

    def verify(
        self,
        inputs: Tensors = None,
        expected: Tensors = None,
        *,
        device: object = "cpu",
        tolerance: float | None = None,
        seed: int = 0,
        repro: FilePath | None = None,
    ) -> Report:
        """Compares the results with a reference's, and raises `MismatchError` if they differ.

        The reference is `expected`, or else the PyTorch module before any refit, or else ONNX
        Runtime. Without `inputs`, they are tried at both ends of the ranges. `repro` is a new
        folder for the smallest model that shows a mismatch. Returns the verdict.
        """
        if inputs is None and expected is not None:
            raise OptionError("expected outputs need the inputs that they are for")
        cases = [(inputs, expected)]
        if module := self._source.module:
            each = module.trials(self.inputs) if inputs is None else [module.tensors_of(inputs)]
            has_reference = expected is not None or self._is_refitted
            cases = [(x, expected if has_reference else module.reference(x)) for x in each]
        settings = to_json({"session": {"device": device_setting(device)}, "tolerance": tolerance})
        comparisons = []
        for given, outputs in cases:
            if outputs is not None:
                ordered = _tensors.in_order(outputs, self.output_names, "output")
                outputs = [_tensors.pack(module.as_real(x) if module else x) for x in ordered]
            data = (None if given is None else self._source.pack(given), outputs, seed)
            text, words = self._native.verify(settings, data, repro)
            verdict = json.loads(text)
            comparisons += verdict["comparisons"]
            if verdict["mismatch"]:
                raise MismatchError(words, {**verdict, "comparisons": comparisons})
        return {**verdict, "comparisons": comparisons}


def compiled(source: Source) -> CompiledModel:
    """For a PyTorch module, it is a module too."""
    if source.module:
        from trtforge._modules import CompiledModule

        return CompiledModule(source, source.module)
    return CompiledModel(source)


def source_of(model: Any, example_inputs: Any, options: Options) -> Source:
    """A compiled model brings its options, and is not exported again."""
    if not isinstance(model, CompiledModel):
        return Source(model, example_inputs, options)
    if options or example_inputs is not None:
        raise OptionError("a compiled model keeps its options; for others, give the original")
    return model._source


def log_precision(precision: Report) -> None:
    """What results rest on. An error that nothing has measured is a warning."""
    for item in precision["assumptions"]:
        logger.info("Assumed: %s: %s", item["assumption"], ", ".join(item["names"][:5]))
    if measured := precision.get("measured"):
        logger.info(
            "Measured beside float32 on %s: the worst error is %.1e, with %d nodes widened",
            *(measured["on"].replace("_", " "), measured["error"], len(measured["widened"])),
        )
    if reason := precision.get("not_measured"):
        logger.warning(
            "Not measured, as no generated inputs suit the model (%s); see calibrate=", reason
        )
    match precision.get("quantization"):
        case {"error": None}:
            logger.warning(
                "Quantized without samples, so the error on real inputs is unknown; see calibrate="
            )
        case {"error": error, "max_error": allowed}:
            logger.info("Quantized with an error of %.4f, where %s is allowed", error, allowed)
