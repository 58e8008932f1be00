"""ONNX's backend interface. The device `CPU` is trtforge's evaluator, and `CUDA` is TensorRT.

outputs = trtforge.backend.prepare(model, "CPU").run(inputs)
"""

import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import onnx
from onnx.backend import base

import trtforge
from trtforge import _native, _options
from trtforge._tensors import to_numpy


class BackendRep(base.BackendRep):
    """A model that is converted again whenever the shapes of its inputs change."""

    def __init__(self, model: onnx.ModelProto, device: str, options: dict[str, Any]) -> None:
        self._model, self._device, self._options = model.SerializeToString(), device, options
        constants = {tensor.name for tensor in model.graph.initializer}
        self._names = [port.name for port in model.graph.input if port.name not in constants]
        self._last: tuple[Any, trtforge.CompiledModel] | None = None
        ports = [*model.graph.input, *model.graph.output]
        if others := [
            p.name for p in ports if p.type.WhichOneof("value") not in (None, "tensor_type")
        ]:
            raise trtforge.ConversionError(
                f"`{others[0]}` is no tensor, and an engine has no others"
            )

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict or one array. The outputs also go by name."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(self._names):
                raise trtforge.InputError(
                    f"the model has {len(self._names)} inputs, not {len(given)}"
                )
            inputs = dict(zip(self._names, given, strict=True))
        arrays = {name: to_numpy(tensor) for name, tensor in inputs.items()}
        shapes, last = {name: array.shape for name, array in arrays.items()}, self._last
        if last is None or last[0] != shapes:
            last = shapes, trtforge.compile(self._model, example_inputs=arrays, **self._options)
            self._last = last
        outputs = last[1].run(arrays, device=self._device)
        return base.namedtupledict("Outputs", [*outputs])(*outputs.values())


class Backend(base.Backend):
    """Keyword arguments are the options of `trtforge.compile`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        # ONNX's test runner passes its tolerances too.
        options = {key: value for key, value in kwargs.items() if key not in ("atol", "rtol")}
        # Each conversion reads the samples again.
        if isinstance(options.get("calibrate"), Iterator):
            options["calibrate"] = [*options["calibrate"]]
        return BackendRep(model, device, _options.reusable(options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(to_numpy, inputs), strict=True))
        helper, version = onnx.helper, kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = [helper.make_opsetid(node.domain, 1 if node.domain else version)]
        model = helper.make_model(
            helper.make_graph([node], "node", ports, results), opset_imports=opsets
        )
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = device.partition(":")[0].upper()
        return kind == "CPU" or (kind == "CUDA" and _native.has_gpu())


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node


class _Module(ModuleType, Backend):
    """ONNX's tools take a backend as a module or as an instance. This makes the module both."""


sys.modules[__name__].__class__ = _Module
