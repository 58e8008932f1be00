"""PyTorch's ONNX exporter, with its failures as trtforge's errors."""

import json
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from trtforge.errors import ConversionError, Error, UnavailableError

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def cause_of(error: BaseException) -> str:
    """The first paragraph of the error that the exporter wraps in its advice."""
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    text = _COLOUR.sub("", str(error)).strip().partition("\n\n")[0]
    return f"{text} ({type(error).__name__})" if text else type(error).__name__


def _translations() -> dict[Any, Callable[..., Any]]:
    """The exporter lacks these, since ONNX itself has no inverse."""
    import onnxscript

    op, runtime = onnxscript.opset18, onnxscript.values.Opset("com.microsoft", 1)
    inverse = onnxscript.values.Op(runtime, "Inverse", _inverse_schema())

    def inv(a: Any) -> Any:
        return inverse(a)

    def solve(a: Any, b: Any, left: bool = True) -> Any:
        # As in PyTorch, a shape that fits a batch of vectors is one.
        if not (len(b.shape) == 1 or [*b.shape] == [*a.shape][:-1]):
            return op.MatMul(inverse(a), b) if left else op.MatMul(b, inverse(a))
        last = op.Constant(value_ints=[-1])
        return op.Squeeze(op.MatMul(inverse(a), op.Unsqueeze(b, last)), last)

    aten = torch.ops.aten
    return {
        aten.inverse.default: inv,
        aten.linalg_inv.default: inv,
        aten.linalg_solve.default: solve,
    }


def _inverse_schema() -> Any:
    from onnx.defs import OpSchema

    ports = [[OpSchema.FormalParameter(name, "T")] for name in "XY"]
    types = [("T", [f"tensor({name})" for name in ("float16", "bfloat16", "float", "double")], "")]
    return OpSchema(
        "Inverse", "com.microsoft", 1, inputs=ports[0], outputs=ports[1], type_constraints=types
    )


class FromDynamo(torch.nn.Module):  # type: ignore[misc]
    """A part of `torch.compile`'s graph. The exporter's second try, with Dynamo, would empty the
    caches of `torch.compile`, which would then start anew in each call."""


class Wrapper(torch.nn.Module):  # type: ignore[misc]
    """Calls the user's `model`, whose own names a refit goes by."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


def _named_tensors(module: Any) -> list[tuple[str, Any]]:
    every = {"remove_duplicate": False}
    return [*module.named_parameters(**every), *module.named_buffers(**every)]


def record_names(model: Any, exported: Any, own: Any) -> None:
    """Notes in the ONNX model which initializer each of the user's weights became. Tied weights
    have one between them, and unused ones have none."""
    initializers = model.graph.initializers
    first: dict[int, str] = {}
    for name, tensor in _named_tensors(exported):
        is_used = name in initializers and initializers[name].uses()
        if is_used and first.setdefault(id(tensor), name) != name:
            initializers[name].replace_all_uses_with(initializers[first[id(tensor)]])
    own = own.model if isinstance(own, Wrapper) else own
    names = {name: first.get(id(tensor)) for name, tensor in _named_tensors(own)}
    model.metadata_props["trtforge.names"] = json.dumps(names)


def _without_dynamo(module: Any, tensors: list[Any], shapes: Any) -> Any:
    dynamic = shapes and ([dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in shapes[0]],)
    return torch.export.export(module, (tensors,), dynamic_shapes=dynamic, strict=False)


def export(module: Any, tensors: list[Any], **options: Any) -> Any:
    """The `ONNXProgram` of a module that takes a list of tensors."""
    try:
        with warnings.catch_warnings():
            # Two inputs may well share a dimension.
            warnings.filterwarnings("ignore", "# The axis name")
            if any(isinstance(part, FromDynamo) for part in module.children()):
                module = _without_dynamo(module, tensors, options["dynamic_shapes"])
            return torch.onnx.export(
                module,
                (tensors,),
                dynamo=True,
                custom_translation_table=_translations(),
                # Its optimizer takes minutes for a deep model, and the passes do the same.
                optimize=False,
                verbose=False,
                **options,
            )
    except ImportError as error:
        raise UnavailableError(
            f"{error}; PyTorch's exporter needs `pip install onnxscript`"
        ) from error
    except Error:
        raise
    except Exception as error:
        raise ConversionError(f"PyTorch cannot export the module: {cause_of(error)}") from error
