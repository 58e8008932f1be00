"""Tensors on a GPU. The caller's framework allocates the outputs, so its own rules protect them."""

import sys
from collections.abc import Sequence
from typing import Any

from trtforge import _native
from trtforge._tensors import CUDA, is_torch_tensor, numpy_type

# DLPack's number for the default stream, which the frameworks call 0.
_DEFAULT_STREAM = 1


def _handle(stream: Any) -> int:
    return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)) or _DEFAULT_STREAM)


class DeviceTensor:
    """A result on a GPU. `from_dlpack` of PyTorch, CuPy or JAX takes it without a copy."""

    def __init__(self, dtype: str, shape: list[int], gpu: int, stream: int) -> None:
        self._native, self._gpu = _native.DeviceTensor(dtype, shape, gpu, stream), gpu
        self.dtype = numpy_type(dtype)
        self.shape = tuple(shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._gpu

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceTensor is shared, and never copied")
        return self._native.export(None if stream == -1 else _handle(stream))

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype}{list(self.shape)}, gpu={self._gpu})"


class Framework:
    """Any producer of DLPack, for one call on one GPU. `stream` defaults to its current one."""

    def __init__(self, gpu: int, stream: Any) -> None:
        self.gpu = gpu
        self.stream = _handle(self._current_stream() if stream is None else stream)

    def _current_stream(self) -> Any:
        return None

    def capsule(self, tensor: Any) -> Any:
        """The tensor, ready for the stream. Its producer records events on the current device."""
        return _native.on_gpu(self.gpu, lambda: tensor.__dlpack__(stream=self.stream))

    def empty(self, dtype: str, shape: list[int]) -> tuple[Any, int]:
        """A new tensor for use on the stream, and its address."""
        tensor = DeviceTensor(dtype, shape, self.gpu, self.stream)
        return tensor, tensor._native.address()


class _PyTorch(Framework):
    def _current_stream(self) -> Any:
        return sys.modules["torch"].cuda.current_stream(self.gpu)

    def _stream_object(self) -> Any:
        cuda = sys.modules["torch"].cuda
        known = (self._current_stream(), cuda.default_stream(self.gpu))
        same = next((stream for stream in known if _handle(stream) == self.stream), None)
        return cuda.ExternalStream(self.stream, self.gpu) if same is None else same

    def capsule(self, tensor: Any) -> Any:
        if not is_torch_tensor(tensor):
            return super().capsule(tensor)
        with sys.modules["torch"].cuda.device(self.gpu):
            tensor = tensor.detach().contiguous()
            if self.stream != _handle(self._current_stream()):
                tensor.record_stream(self._stream_object())
            return tensor.__dlpack__(stream=self.stream)

    def empty(self, dtype: str, shape: list[int]) -> tuple[Any, int]:
        torch = sys.modules["torch"]
        with torch.cuda.device(self.gpu), torch.cuda.stream(self._stream_object()):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=f"cuda:{self.gpu}")
        return tensor, tensor.data_ptr()


class _CuPy(Framework):
    def _current_stream(self) -> Any:
        return sys.modules["cupy"].cuda.get_current_stream(self.gpu)

    def empty(self, dtype: str, shape: list[int]) -> tuple[Any, int]:
        cupy = sys.modules["cupy"]
        # CuPy's pool keeps each stream's memory apart, and its older versions have no bfloat16.
        if dtype == "bfloat16" or self.stream != _handle(self._current_stream()):
            return super().empty(dtype, shape)
        with cupy.cuda.Device(self.gpu):
            array = cupy.empty(shape, dtype)
        return array, array.data.ptr


def framework_of(tensors: Sequence[Any], gpu: int, stream: Any) -> Framework:
    if any(map(is_torch_tensor, tensors)):
        return _PyTorch(gpu, stream)
    is_cupy = any(type(tensor).__module__.startswith("cupy") for tensor in tensors)
    return (_CuPy if is_cupy else Framework)(gpu, stream)
