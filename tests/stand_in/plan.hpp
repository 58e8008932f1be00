// The stand-in's own plan: a `Plan`, its ports, its placeholders, and the network as network.rs serializes it.
#pragma once

#include <NvInfer.h>

#include <algorithm>

#include "gpu.hpp"
// Made from NvInferImpl.h: for each interface, a class whose methods all end the process.
#include "refusing.hpp"

using namespace nvinfer1;
using namespace stand_in;

constexpr int MOST_PROFILES = 4, MOST_VALUES = 64;

inline bool is_open(const Dims& shape) { return shape.nbDims < 0 || std::count(shape.d, shape.d + shape.nbDims, -1); }

struct Port {
    char name[512];
    DataType type;
    Dims shape;
    bool is_input, decides_shapes;
    // For an output that updates a cache in place, the number of that input. Otherwise -1.
    int aliased = -1;
    Dims shapes[MOST_PROFILES][3];
    int64_t values[MOST_PROFILES][3][MOST_VALUES];
};

struct Placeholder {
    char name[32];
    DataType type;
    int64_t count;
};

struct Plan {
    char magic[4] = {'f', 't', 'r', 't'};
    char name[4096];
    // The metadata of the two layers that every engine claims to have.
    char metadata[2][1024];
    ProfilingVerbosity verbosity;
    // Zero for any GPU.
    int capability;
    int profile_count, port_count, placeholder_count;
    bool has_control_flow;
    size_t network_size;
};

struct HostMemory : IHostMemory, RefusingHostMemory, Counted {
    mutable std::string bytes;
    explicit HostMemory(std::string text) : bytes(text) { mImpl = this; }
    void* data() const noexcept override { return bytes.data(); }
    size_t size() const noexcept override { return bytes.size(); }
};

// A tensor on the host. An error has no shape, and its message as its bytes.
struct Result { Dims shape; std::string bytes; };
using Results = std::vector<Result>;
using Give = void (*)(Results* results, const Dims* shape, const char* bytes, size_t size);
inline void give(Results* results, const Dims* shape, const char* bytes, size_t size) {
    results->push_back({*shape, {bytes, size}});
}

// network.rs defines these.
extern "C" void stand_in_serialize(void* shim_builder, Give, Results*);
extern "C" void stand_in_refit(const char* network, size_t size, const char* name, const void* values, Give, Results*);
using Compute = void(const char* network, size_t size, const Dims* shapes, const void* const* inputs, Give, Results*);
extern "C" Compute stand_in_infer_shapes, stand_in_evaluate;
