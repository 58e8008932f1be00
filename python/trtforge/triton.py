"""The model for Triton's Python backend. A repository from `trtforge triton` imports it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

import trtforge
from trtforge import _native

FORMAT = 1

Arrays = dict[str, NDArray[Any]]


class TritonPythonModel:
    """Triton calls `initialize` once, and `execute` with the requests that it has batched."""

    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        manifest = json.loads((folder / "trtforge.json").read_text(encoding="utf-8-sig"))
        if manifest["format"] != FORMAT:
            raise trtforge.FileError(f"{folder} has format {manifest['format']}; update trtforge")
        # A configuration that was edited to batch must not mix the rows of a model that has none.
        self._is_batched = manifest["batched"]
        self._scalars = {*manifest["scalars"]}
        path = folder / manifest["file"]
        if manifest["convert"] is None:
            self._session = trtforge.load(path).session(f"gpu:{args['model_instance_device_id']}")
        else:
            settings = json.dumps(manifest["convert"])
            compiled = _native.Model(path, settings).compile(settings, None)
            self._session = trtforge.Session(compiled.session("{}"), None)
        # An exported model keeps the order of its outputs, and not always their names.
        self._output_names = manifest["outputs"]

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [{x.name(): x.as_numpy() for x in request.inputs()} for request in requests]
        if self._is_batched and len(inputs) > 1:
            try:
                return [*map(self._response, self._run_together(inputs))]
            except (trtforge.Error, ValueError):
                # One client's bad request must not fail the others.
                pass
        return [*map(self._answer, inputs)]

    def _run(self, inputs: Arrays) -> Arrays:
        """Triton has no scalars, so a value for each row, or just one, has an extra axis."""
        shaped = {name: x.squeeze(-1) if name in self._scalars else x for name, x in inputs.items()}
        outputs = zip(self._output_names, self._session.run(shaped).values(), strict=True)
        return {name: x[..., None] if x.ndim == self._is_batched else x for name, x in outputs}

    def _run_together(self, inputs: list[Arrays]) -> list[Arrays]:
        first = next(iter(inputs[0]))
        outputs = self._run({name: np.concatenate([x[name] for x in inputs]) for name in inputs[0]})
        ends = np.cumsum([len(x[first]) for x in inputs])
        spans = zip([0, *ends[:-1]], ends, strict=True)
        return [{name: x[start:end] for name, x in outputs.items()} for start, end in spans]

    def _answer(self, inputs: Arrays) -> Any:
        try:
            return self._response(self._run(inputs))
        except trtforge.Error as error:
            is_clients = isinstance(error, trtforge.InputError)
            code = triton.TritonError.INVALID_ARG if is_clients else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))

    @staticmethod
    def _response(outputs: Arrays) -> Any:
        return triton.InferenceResponse([triton.Tensor(name, x) for name, x in outputs.items()])
