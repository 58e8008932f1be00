// TensorRT's headers need only these two opaque handles, so building needs no CUDA toolkit.
#pragma once

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
