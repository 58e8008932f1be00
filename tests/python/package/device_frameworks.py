"""What frameworks with CUDA tensors do, on the stand-in. The rules are from their documentation."""

import ctypes
import sys
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int64, c_size_t, c_uint64, c_void_p, py_object
from types import SimpleNamespace

import numpy as np

cuda = ctypes.CDLL("libcuda.so.1")
new_capsule, capsule_pointer = ctypes.pythonapi.PyCapsule_New, ctypes.pythonapi.PyCapsule_GetPointer
new_capsule.restype, new_capsule.argtypes = py_object, [c_void_p, c_char_p, c_void_p]
capsule_pointer.restype, capsule_pointer.argtypes = c_void_p, [py_object, c_char_p]
NAME = b"dltensor"


class Managed(ctypes.Structure):
    _fields_ = [
        ("data", c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("rest", c_void_p * 2),
    ]


def current_context():
    context = c_void_p()
    cuda.cuCtxGetCurrent(byref(context))
    return context.value


def context_of(gpu):
    context = c_void_p()
    cuda.cuDevicePrimaryCtxRetain(byref(context), gpu)
    return context


@contextmanager
def on_gpu(gpu):
    before = current_context()
    cuda.cuCtxSetCurrent(context_of(gpu))
    yield
    cuda.cuCtxSetCurrent(c_void_p(before))


def new_stream():
    stream = c_void_p()
    cuda.cuStreamCreate(byref(stream), 0)
    streams.append(stream)
    return stream.value


def allocate(size):
    address = c_uint64()
    cuda.cuMemAlloc_v2(byref(address), c_size_t(size))
    allocations.append(address)
    return address.value


class Uploading:
    """A float32 tensor on the first GPU, by default unaligned, whose upload is only queued."""

    def __init__(self, array, stream, strides=None, offset=4, address=None):
        self.stream, self.dtype = stream, array.dtype
        lists = [each and (c_int64 * array.ndim)(*each) for each in (array.shape, strides)]
        start = address or allocate(array.nbytes + offset)
        self.managed = Managed(start, (2, 0), array.ndim, (2, 32, 1, 0), *lists, offset)
        if not address:
            self.upload(array)

    def data_ptr(self):
        return self.managed.data + self.managed.byte_offset

    def upload(self, array):
        places = c_uint64(self.data_ptr()), c_void_p(array.ctypes.data)
        cuda.cuMemcpyHtoDAsync_v2(*places, c_size_t(array.nbytes), c_void_p(self.stream))
        uploaded.append(array)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream == self.stream and current_context() == context_of(0).value
        return new_capsule(ctypes.addressof(self.managed), NAME, None)


def download(tensor, stream):
    capsule = tensor.__dlpack__(stream=stream)
    managed = Managed.from_address(capsule_pointer(capsule, NAME))
    array = np.empty(managed.shape[: managed.rank], tensor.dtype)
    places = c_void_p(array.ctypes.data), c_uint64(managed.data)
    cuda.cuMemcpyDtoHAsync_v2(*places, c_size_t(array.nbytes), c_void_p(stream))
    cuda.cuStreamSynchronize(c_void_p(stream))
    return array


@contextmanager
def capture(stream):
    """Gives a function that replays what was queued."""
    graph, executable = c_void_p(), c_void_p()
    cuda.cuStreamBeginCapture_v2(c_void_p(stream), 0)
    try:
        yield lambda: cuda.cuGraphLaunch(executable, c_void_p(stream))
    finally:
        assert cuda.cuStreamEndCapture(c_void_p(stream), byref(graph)) == 0
        cuda.cuGraphInstantiateWithFlags(byref(executable), graph, c_uint64(0))
        cuda.cuGraphDestroy(graph)
        graphs.append(executable)


def install_torch(stream):
    """Its allocator has a pool, so it works during a capture. It knows where it allocated."""
    pool, active = [allocate(4096) for _ in range(32)], [stream]

    class Tensor(Uploading):
        detach = contiguous = lambda self: self

        def record_stream(self, other):
            self.stream = other.cuda_stream

    def empty(shape, dtype, device):
        assert device == "cuda:0"
        return Tensor(np.empty(shape, dtype), active[-1], offset=0, address=pool.pop())

    @contextmanager
    def on_stream(other):
        active.append(other.cuda_stream)
        yield
        active.pop()

    streams = {
        "current_stream": lambda gpu: SimpleNamespace(cuda_stream=active[-1]),
        "default_stream": lambda gpu: SimpleNamespace(cuda_stream=0),
        "ExternalStream": lambda handle, gpu: SimpleNamespace(cuda_stream=handle),
    }
    functions = SimpleNamespace(device=on_gpu, stream=on_stream, **streams)
    sys.modules["torch"] = SimpleNamespace(Tensor=Tensor, empty=empty, float32="f4", cuda=functions)
    return lambda array: Tensor(array, stream, offset=0)


def install_cupy(stream):
    class Array(Uploading):
        __module__ = "cupy"
        data = property(lambda self: SimpleNamespace(ptr=self.data_ptr()))

    def empty(shape, dtype):
        array = np.empty(shape, dtype)
        return Array(array, stream, offset=0, address=allocate(array.nbytes))

    current = SimpleNamespace(ptr=stream)
    functions = SimpleNamespace(Device=on_gpu, get_current_stream=lambda gpu: current)
    sys.modules["cupy"] = SimpleNamespace(empty=empty, cuda=functions)
    return lambda array: Array(array, stream, offset=0)


def release_all():
    """The stand-in fails the process if anything is left."""
    cuda.cuCtxSynchronize()
    for graph in graphs:
        cuda.cuGraphExecDestroy(graph)
    for stream in streams:
        cuda.cuStreamDestroy_v2(stream)
    for address in allocations:
        cuda.cuMemFree_v2(address)


streams, allocations, graphs, uploaded = [], [], [], []
