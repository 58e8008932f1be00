// From a layer's parameters to TensorRT's add and set calls.
#pragma once

#include "builder.hpp"

namespace {

// Converts to whichever enumeration a call takes.
struct Enum {
    int32_t number;

    template <typename E, typename = std::enable_if_t<std::is_enum_v<E>>>
    operator E() const {
        return static_cast<E>(number);
    }
};

template <typename Layer, typename Configure>
ILayer* with(Layer* layer, Configure configure) {
    if (layer) configure(*layer);
    return layer;
}

template <typename Layer>
void set_window(Layer& layer, const TrtLayerParams& p) {
    layer.setStrideNd(convert(p.stride));
    layer.setPrePadding(convert(p.before));
    layer.setPostPadding(convert(p.after));
    layer.setPaddingMode(Enum{p.mode});
}

Permutation permutation(const TrtDims& order) {
    Permutation result{};
    for (int32_t axis = 0; axis < Dims::MAX_DIMS; ++axis) {
        result.order[axis] = axis < order.rank ? static_cast<int32_t>(order.lengths[axis]) : axis;
    }
    return result;
}

// How many inputs the call that adds the layer takes. The others are set afterwards.
int32_t leading_inputs(LayerType kind, int32_t count) {
    switch (kind) {
    case LayerType::kCONSTANT:
    case LayerType::kFILL: return 0;
    case LayerType::kCONDITIONAL_OUTPUT:
    case LayerType::kCUMULATIVE:
    case LayerType::kDEQUANTIZE:
    case LayerType::kELEMENTWISE:
    case LayerType::kGATHER:
    case LayerType::kGRID_SAMPLE:
    case LayerType::kMATRIX_MULTIPLY:
    case LayerType::kPARAMETRIC_RELU:
    case LayerType::kQUANTIZE:
    case LayerType::kREVERSE_SEQUENCE: return 2;
    case LayerType::kKVCACHE_UPDATE:
    case LayerType::kONE_HOT:
    case LayerType::kROTARY_EMBEDDING:
    case LayerType::kNORMALIZATION:
    case LayerType::kSCATTER:
    case LayerType::kSELECT: return 3;
    case LayerType::kATTENTION_INPUT: return std::max(count, 3);
    case LayerType::kCONCATENATION: return count;
    default: return 1;
    }
}

ILayer* add_boundary_layer(EngineBuilder& owner, const TrtLayerParams& p, ITensor* const* x) {
    INetworkDefinition& network = *owner.network;
    auto loop = [&](auto add) -> ILayer* {
        ILoop* found = owner.loops.get(p.region, [&] { return network.addLoop(); });
        return found ? add(*found) : nullptr;
    };
    auto conditional = [&](auto add) -> ILayer* {
        IIfConditional* found = owner.conditionals.get(p.region, [&] { return network.addIfConditional(); });
        return found ? add(*found) : nullptr;
    };
    switch (static_cast<LayerType>(p.kind)) {
    case LayerType::kCONDITION: return conditional([&](auto& c) { return c.setCondition(*x[0]); });
    case LayerType::kCONDITIONAL_INPUT: return conditional([&](auto& c) { return c.addInput(*x[0]); });
    case LayerType::kCONDITIONAL_OUTPUT: return conditional([&](auto& c) { return c.addOutput(*x[0], *x[1]); });
    case LayerType::kITERATOR: return loop([&](auto& l) { return l.addIterator(*x[0], p.axis, p.reverse); });
    case LayerType::kLOOP_OUTPUT:
        return loop([&](auto& l) { return l.addLoopOutput(*x[0], Enum{p.operation}, p.axis); });
    case LayerType::kRECURRENCE: return loop([&](auto& l) { return l.addRecurrence(*x[0]); });
    case LayerType::kTRIP_LIMIT: return loop([&](auto& l) { return l.addTripLimit(*x[0], Enum{p.operation}); });
    default: return nullptr;
    }
}

// Attention is not one layer in TensorRT, but a pair. The second stands for it.
ILayer* add_attention(INetworkDefinition& network, const TrtLayerParams& p, ITensor* const* x, int32_t count) {
    IAttention* attention =
        network.addAttentionV2(*x[0], *x[1], *x[2], AttentionNormalizationOp::kSOFTMAX, Enum{p.operation});
    // Unless it may be decomposed, a type or size that has no fused kernel does not build.
    if (!attention || !attention->setDecomposable(true) || (count > 3 && !attention->setMask(*x[3]))) return nullptr;
    return network.getLayer(network.getNbLayers() - 1);
}

ILayer* add_layer(EngineBuilder& owner, const TrtLayerParams& p, ITensor* const* x, int32_t count) {
    INetworkDefinition& n = *owner.network;
    const Enum operation{p.operation}, mode{p.mode}, data_type{p.data_type};
    auto convolution = [&](auto& l) {
        set_window(l, p);
        l.setDilationNd(convert(p.dilation));
        l.setNbGroups(p.groups);
    };
    auto quantization = [&](auto& l) {
        if (p.axis >= 0) l.setAxis(p.axis);
    };
    switch (static_cast<LayerType>(p.kind)) {
    case LayerType::kACTIVATION:
        return with(n.addActivation(*x[0], operation), [&](auto& l) {
            l.setAlpha(p.alpha);
            l.setBeta(p.beta);
        });
    case LayerType::kASSERTION: return n.addAssertion(*x[0], "the inputs' dimensions do not fit together");
    case LayerType::kATTENTION_INPUT: return add_attention(n, p, x, count);
    case LayerType::kCAST: return n.addCast(*x[0], data_type);
    case LayerType::kCONCATENATION: return with(n.addConcatenation(x, count), [&](auto& l) { l.setAxis(p.axis); });
    case LayerType::kCONSTANT: return n.addConstant(convert(p.size), convert(p.weights));
    case LayerType::kCONVOLUTION:
        return with(
            n.addConvolutionNd(*x[0], p.count, convert(p.size), convert(p.weights), convert(p.bias)), convolution);
    case LayerType::kCUMULATIVE:
        return n.addCumulative(*x[0], *x[1], CumulativeOperation::kSUM, p.exclusive, p.reverse);
    case LayerType::kDECONVOLUTION:
        return with(
            n.addDeconvolutionNd(*x[0], p.count, convert(p.size), convert(p.weights), convert(p.bias)), convolution);
    case LayerType::kDEQUANTIZE: return with(n.addDequantize(*x[0], *x[1], data_type), quantization);
    // The builder refuses `addDynamicQuantizeV2` with the second scale that NVFP4 has.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    case LayerType::kDYNAMIC_QUANTIZE:
        return n.addDynamicQuantize(*x[0], p.axis, static_cast<int32_t>(p.count), DataType::kFP4, DataType::kFP8);
#pragma GCC diagnostic pop
    case LayerType::kELEMENTWISE: return n.addElementWise(*x[0], *x[1], operation);
    case LayerType::kFILL: return n.addFill(Dims{0, {}}, operation, data_type);
    case LayerType::kGATHER:
        return with(n.addGatherV2(*x[0], *x[1], operation), [&](auto& l) {
            if (l.getMode() != GatherMode::kND) l.setGatherAxis(p.axis);
            l.setNbElementWiseDims(static_cast<int32_t>(p.count));
        });
    case LayerType::kGRID_SAMPLE:
        return with(n.addGridSample(*x[0], *x[1]), [&](auto& l) {
            l.setInterpolationMode(operation);
            l.setAlignCorners(p.align_corners);
            l.setSampleMode(mode);
        });
    case LayerType::kIDENTITY: return n.addIdentity(*x[0]);
    case LayerType::kKVCACHE_UPDATE: return n.addKVCacheUpdate(*x[0], *x[1], *x[2], KVCacheMode::kLINEAR);
    case LayerType::kLRN: return n.addLRN(*x[0], p.count, p.alpha, p.beta, p.gamma);
    case LayerType::kMATRIX_MULTIPLY: return n.addMatrixMultiply(*x[0], operation, *x[1], mode);
    case LayerType::kNORMALIZATION:
        return with(n.addNormalizationV2(*x[0], *x[1], *x[2], p.axes), [&](auto& l) {
            l.setEpsilon(p.alpha);
            l.setNbGroups(p.groups);
        });
    case LayerType::kONE_HOT: return n.addOneHot(*x[0], *x[1], *x[2], p.axis);
    case LayerType::kPARAMETRIC_RELU: return n.addParametricReLU(*x[0], *x[1]);
    case LayerType::kPOOLING:
        return with(n.addPoolingNd(*x[0], operation, convert(p.size)), [&](auto& l) {
            set_window(l, p);
            l.setAverageCountExcludesPadding(p.exclusive);
        });
    case LayerType::kQUANTIZE: return with(n.addQuantize(*x[0], *x[1], data_type), quantization);
    case LayerType::kREDUCE: return n.addReduce(*x[0], operation, p.axes, p.keep_dims);
    case LayerType::kRESIZE:
        return with(n.addResize(*x[0]), [&](auto& l) {
            if (p.size.rank >= 0) l.setOutputDimensions(convert(p.size));
            if (p.scale_count > 0) l.setScales(p.scales, p.scale_count);
            l.setResizeMode(operation);
            l.setCoordinateTransformation(mode);
            l.setSelectorForSinglePixel(Enum{p.selector});
            l.setNearestRounding(Enum{p.rounding});
            l.setCubicCoeff(p.alpha);
            l.setExcludeOutside(p.exclusive);
        });
    case LayerType::kREVERSE_SEQUENCE:
        return with(n.addReverseSequence(*x[0], *x[1]), [&](auto& l) {
            l.setBatchAxis(p.batch_axis);
            l.setSequenceAxis(p.axis);
        });
    case LayerType::kROTARY_EMBEDDING:
        return n.addRotaryEmbedding(*x[0], *x[1], *x[2], p.interleaved, static_cast<int32_t>(p.count));
    case LayerType::kSCALE: {
        const ScaleMode each = std::max(p.weights.count, p.bias.count) > 1 ? ScaleMode::kCHANNEL : ScaleMode::kUNIFORM;
        return n.addScaleNd(*x[0], each, convert(p.bias), convert(p.weights), Weights{x[0]->getType(), nullptr, 0}, p.axis);
    }
    case LayerType::kSCATTER:
        return with(n.addScatter(*x[0], *x[1], *x[2], operation), [&](auto& l) { l.setAxis(p.axis); });
    case LayerType::kSELECT: return n.addSelect(*x[0], *x[1], *x[2]);
    case LayerType::kSHAPE: return n.addShape(*x[0]);
    case LayerType::kSHUFFLE:
        return with(n.addShuffle(*x[0]), [&](auto& l) {
            l.setFirstTranspose(permutation(p.before));
            if (p.size.rank >= 0) l.setReshapeDimensions(convert(p.size));
            l.setSecondTranspose(permutation(p.after));
            l.setZeroIsPlaceholder(p.zero_is_placeholder);
        });
    case LayerType::kSLICE: {
        // A vector that an input replaces still has to be valid here.
        auto vector = [&](const TrtDims& given) {
            return given.rank >= 0 ? convert(given) : Dims{x[0]->getDimensions().nbDims, {}};
        };
        return with(n.addSlice(*x[0], vector(p.start), vector(p.size), vector(p.stride)), [&](auto& l) {
            l.setMode(mode);
        });
    }
    case LayerType::kSOFTMAX: return with(n.addSoftMax(*x[0]), [&](auto& l) { l.setAxes(p.axes); });
    case LayerType::kTOPK: return n.addTopK(*x[0], operation, static_cast<int32_t>(p.count), p.axes, data_type);
    case LayerType::kUNARY: return n.addUnary(*x[0], operation);
    default: return add_boundary_layer(owner, p, x);
    }
}

}  // namespace
