"""Runs one scenario of test_device.py, as a framework with CUDA tensors would."""

import ctypes
import gc
import sys
from ctypes import POINTER, byref, c_char_p, c_int64, c_size_t, c_uint64, c_void_p, py_object

import numpy as np
import pytest
import trtforge
from support import WEIGHTS, linear, model, random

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


def new_stream():
    stream = c_void_p()
    cuda.cuStreamCreate(byref(stream), 0)
    streams.append(stream)
    return stream.value


class Uploading:
    """A float32 tensor at an unaligned address, whose upload is only queued."""

    def __init__(self, array, stream, strides=None):
        self.array, self.stream, address = array, stream, c_uint64()
        cuda.cuMemAlloc_v2(byref(address), c_size_t(array.nbytes + 4))
        allocations.append(address)
        start, size = c_uint64(address.value + 4), c_size_t(array.nbytes)
        cuda.cuMemcpyHtoDAsync_v2(start, c_void_p(array.ctypes.data), size, c_void_p(stream))
        lists = [each and (c_int64 * array.ndim)(*each) for each in (array.shape, strides)]
        self.managed = Managed(address.value, (2, 0), array.ndim, (2, 32, 1, 0), *lists, 4)
        alive.append(self)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream == self.stream
        return new_capsule(ctypes.addressof(self.managed), NAME, None)


def download(tensor, stream):
    capsule = tensor.__dlpack__(stream=stream)
    managed = Managed.from_address(capsule_pointer(capsule, NAME))
    array = np.empty(managed.shape[: managed.rank], tensor.dtype)
    places = c_void_p(array.ctypes.data), c_uint64(managed.data)
    cuda.cuMemcpyDtoHAsync_v2(*places, c_size_t(array.nbytes), c_void_p(stream))
    cuda.cuStreamSynchronize(c_void_p(stream))
    return array, managed.data


def ordering(stream):
    engine = trtforge.compile(linear(), dims={"batch": (1, 2, 8)}).build()
    inputs = [random(rows, 32, seed=seed) for seed, rows in enumerate([2, 2, 8, 1, 1])]
    results = [engine.run(Uploading(x, stream), stream=stream)["z"] for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(download(result, stream)[0], x @ WEIGHTS, atol=1e-5)

    def address_of_a_run(consumer):
        array, address = download(engine.run(Uploading(x, stream), stream=stream)["z"], consumer)
        np.testing.assert_allclose(array, x @ WEIGHTS, atol=1e-5)
        return address

    assert len({address_of_a_run(stream) for _ in range(8)}) <= 4
    address_of_a_run(new_stream())
    engine.run(Uploading(inputs[0], stream), stream=stream)
    np.testing.assert_allclose(engine(inputs[1])[0], inputs[1] @ WEIGHTS, atol=1e-5)


def data_dependent(stream):
    body = "above = Greater(x, limit)\ny = Compress(x, above)"
    source = model("(float[6] x, float limit) => (float[?] y)", body)
    compiled, x = trtforge.compile(source), random(6)
    for limit in np.float32([0, -9, 0.5]):
        result = compiled.run((Uploading(x, stream), limit), stream=stream)["y"]
        np.testing.assert_array_equal(download(result, stream)[0], x[x > limit])


def refusals(stream):
    whole = trtforge.compile(linear(), dims={"batch": (1, 2, 8)})
    split = trtforge.compile(
        linear(), dims={"batch": 2}, fallback=True, keep_out_ops="Relu", min_segment_size=1
    )
    for compiled, tensor, words in [
        (whole, Uploading(random(9, 32), stream), "from 1 to 8"),
        (whole, Uploading(random(2, 32), stream, strides=(1, 2)), "contiguous"),
        (split, Uploading(random(2, 32), stream), "partly on the CPU"),
    ]:
        with pytest.raises(trtforge.InputError, match=words):
            compiled.run(tensor, stream=stream)


streams, allocations, alive, context = [], [], [], c_void_p()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
cuda.cuCtxSetCurrent(context)
globals()[sys.argv[1]](new_stream())
# The stand-in fails the process if anything is left.
cuda.cuCtxSynchronize()
gc.collect()
for stream in streams:
    cuda.cuStreamDestroy_v2(stream)
for address in allocations:
    cuda.cuMemFree_v2(address)
