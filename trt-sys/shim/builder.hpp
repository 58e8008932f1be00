// A builder with its network, and conversions between the C types and TensorRT's.
#pragma once

#include <NvInfer.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <string>

#include "callbacks.hpp"
#include "shim.h"

// Everything has internal linkage, since this is compiled twice into one program.
namespace {

using namespace nvinfer1;

template <typename Region>
class Regions {
public:
    template <typename Create>
    Region* get(uint32_t number, Create create) {
        Region*& region = regions_[number];
        return region = region ? region : create();
    }

    // A region that the shim did not make gets a number that no other has.
    uint32_t number_of(Region* region, uint32_t& unused) {
        for (auto [number, known] : regions_) {
            if (known == region) return number;
        }
        regions_[--unused] = region;
        return unused;
    }

private:
    std::map<uint32_t, Region*> regions_;
};

// Members are destroyed in reverse order, so the recorder outlives its users.
struct EngineBuilder {
    EngineBuilder(TrtMessageCallback error, void* context) : recorder(error, context) {}

    ErrorRecorder recorder;
    std::unique_ptr<IBuilder> builder;
    std::unique_ptr<INetworkDefinition> network;
    std::shared_ptr<void> weights_owner;
    Regions<ILoop> loops;
    Regions<IIfConditional> conditionals;
    uint32_t unused_region = UINT32_MAX;
    bool has_placeholders = false;
};

EngineBuilder& unwrap(TrtBuilder* owner) { return *reinterpret_cast<EngineBuilder*>(owner); }
ILayer* unwrap(TrtLayer* layer) { return reinterpret_cast<ILayer*>(layer); }
ITensor* unwrap(TrtTensor* tensor) { return reinterpret_cast<ITensor*>(tensor); }
TrtLayer* wrap(ILayer* layer) { return reinterpret_cast<TrtLayer*>(layer); }
TrtTensor* wrap(ITensor* tensor) { return reinterpret_cast<TrtTensor*>(tensor); }

// A layer's weights and bias as TensorRT holds them, which for a placeholder is what names it.
inline std::array<Weights, 2> weights_of(const ILayer& layer) {
    auto both = [](auto& of) { return std::array{of.getKernelWeights(), of.getBiasWeights()}; };
    switch (layer.getType()) {
    case LayerType::kCONSTANT: return {static_cast<const IConstantLayer&>(layer).getWeights(), {}};
    case LayerType::kCONVOLUTION: return both(static_cast<const IConvolutionLayer&>(layer));
    case LayerType::kDECONVOLUTION: return both(static_cast<const IDeconvolutionLayer&>(layer));
    case LayerType::kSCALE: {
        auto& scale = static_cast<const IScaleLayer&>(layer);
        return {scale.getScale(), scale.getShift()};
    }
    default: return {};
    }
}

inline std::string placeholder_name(const ILayer& layer, int slot) {
    const char* number = std::strrchr(layer.getName(), '#');
    return (number ? number : "") + ("." + std::to_string(slot));
}

Dims convert(const TrtDims& from) {
    Dims to{from.rank, {}};
    std::copy_n(from.lengths, Dims::MAX_DIMS, to.d);
    return to;
}

TrtDims convert(const Dims& from) {
    TrtDims to{from.nbDims, {}};
    std::copy_n(from.d, std::clamp(from.nbDims, 0, Dims::MAX_DIMS), to.lengths);
    return to;
}

Weights convert(const TrtWeights& from) { return {static_cast<DataType>(from.data_type), from.values, from.count}; }

}  // namespace
