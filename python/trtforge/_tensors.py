"""Arrays of any framework, to and from the native module."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtforge._native import ResidentTensor
from trtforge.errors import InputError

Packed: TypeAlias = tuple[str, Sequence[int], bytes] | ResidentTensor
Tensors: TypeAlias = Any
"""A mapping by name, a tuple or a list in the model's order, or just one tensor."""

# DLPack's numbers for devices.
CUDA = 2
_CUDA_MANAGED = 13

_NARROW_TYPES = [
    "bfloat16",
    "int2",
    "int4",
    "uint2",
    "uint4",
    "float4_e2m1fn",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
]


def _driver_name(numpy_name: str) -> str:
    name = numpy_name.replace("_", "")
    return name if name.startswith("float8e4") else name.removesuffix("fn").removesuffix("fnu")


_NUMPY_TYPES = {_driver_name(name): getattr(ml_dtypes, name) for name in _NARROW_TYPES}


def numpy_type(name: str) -> np.dtype[Any]:
    """For the driver's name of a type."""
    dtype: np.dtype[Any] = np.dtype(_NUMPY_TYPES.get(name, name))
    return dtype


def is_torch_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def gpu_of(tensor: Any) -> int | None:
    """The number of the GPU that a tensor is on."""
    kind, number = tensor.__dlpack_device__() if hasattr(tensor, "__dlpack_device__") else (0, 0)
    return number if kind in (CUDA, _CUDA_MANAGED) else None


def to_numpy(tensor: Any) -> NDArray[Any]:
    """A PyTorch tensor is copied from its GPU."""
    if is_torch_tensor(tensor):
        tensor = tensor.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":
            return np.asarray(tensor.float().numpy(), ml_dtypes.bfloat16)
        return np.asarray(tensor.numpy())
    if gpu_of(tensor) is not None:
        raise InputError("this needs tensors on the host, and one is on a GPU")
    is_foreign = hasattr(tensor, "__dlpack__") and not hasattr(tensor, "__array__")
    return np.from_dlpack(tensor) if is_foreign else np.asarray(tensor)


def pack(tensor: Any) -> Packed:
    if isinstance(tensor, ResidentTensor):
        return tensor
    array = to_numpy(tensor)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return _driver_name(array.dtype.name), array.shape, array.tobytes()


def unpack(unpacked: tuple[str, list[int], bytearray]) -> NDArray[Any]:
    name, shape, data = unpacked
    return np.frombuffer(data, numpy_type(name)).reshape(shape)


def in_order(tensors: Tensors, names: Sequence[str], noun: str = "input") -> list[Any]:
    """One tensor for each name."""
    listed = ", ".join(f"`{name}`" for name in names)
    if isinstance(tensors, Mapping):
        if missing := [name for name in names if name not in tensors]:
            raise InputError(f"{noun} `{missing[0]}` is missing; the model's {noun}s are {listed}")
        return [tensors[name] for name in names]
    ordered = list(tensors) if isinstance(tensors, tuple | list) else [tensors]
    if len(ordered) != len(names):
        raise InputError(f"the model's {noun}s are {listed}, and {len(ordered)} were given")
    return ordered
