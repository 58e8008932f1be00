// From TensorRT's getters to a layer's parameters.
#pragma once

#include "builder.hpp"

namespace {

TrtWeights convert(const Weights& from) { return {static_cast<int32_t>(from.type), from.values, from.count}; }

template <typename E>
int32_t number(E enumerator) {
    return static_cast<int32_t>(enumerator);
}

template <typename Layer, typename Read>
bool as(ILayer& layer, Read read) {
    read(static_cast<Layer&>(layer));
    return true;
}

bool has_input(const ILayer& layer, int32_t index) { return index < layer.getNbInputs() && layer.getInput(index); }

TrtDims order(const Permutation& permutation) {
    TrtDims result{Dims::MAX_DIMS, {}};
    std::copy_n(permutation.order, Dims::MAX_DIMS, result.lengths);
    return result;
}

template <typename Layer>
void get_window(Layer& layer, TrtLayerParams& p) {
    p.stride = convert(layer.getStrideNd());
    p.before = convert(layer.getPrePadding());
    p.after = convert(layer.getPostPadding());
    p.mode = number(layer.getPaddingMode());
}

bool read_boundary_layer(EngineBuilder& owner, ILayer& layer, TrtLayerParams& p) {
    auto loop = [&](ILoopBoundaryLayer& l) { p.region = owner.loops.number_of(l.getLoop(), owner.unused_region); };
    switch (layer.getType()) {
    case LayerType::kCONDITION:
    case LayerType::kCONDITIONAL_INPUT:
    case LayerType::kCONDITIONAL_OUTPUT:
        return as<IIfConditionalBoundaryLayer>(layer, [&](auto& l) {
            p.region = owner.conditionals.number_of(l.getConditional(), owner.unused_region);
        });
    case LayerType::kITERATOR:
        return as<IIteratorLayer>(layer, [&](auto& l) {
            loop(l);
            p.axis = l.getAxis();
            p.reverse = l.getReverse();
        });
    case LayerType::kLOOP_OUTPUT:
        return as<ILoopOutputLayer>(layer, [&](auto& l) {
            loop(l);
            p.operation = number(l.getLoopOutput());
            p.axis = l.getAxis();
        });
    case LayerType::kRECURRENCE: return as<IRecurrenceLayer>(layer, loop);
    case LayerType::kTRIP_LIMIT:
        return as<ITripLimitLayer>(layer, [&](auto& l) {
            loop(l);
            p.operation = number(l.getTripLimit());
        });
    default: return false;
    }
}

// Getters of a parameter that an input replaces give filler or log errors, so they are skipped.
bool read_layer(EngineBuilder& owner, ILayer& layer, TrtLayerParams& p) {
    p.kind = number(layer.getType());
    auto convolution = [&](auto& l) {
        get_window(l, p);
        p.size = convert(l.getKernelSizeNd());
        p.dilation = convert(l.getDilationNd());
        p.count = l.getNbOutputMaps();
        p.groups = l.getNbGroups();
        p.weights = convert(l.getKernelWeights());
        p.bias = convert(l.getBiasWeights());
    };
    auto quantization = [&](auto& l) {
        p.axis = l.getAxis();
        p.data_type = number(l.getToType());
    };
    switch (layer.getType()) {
    case LayerType::kASSERTION:
    case LayerType::kATTENTION_OUTPUT:
    case LayerType::kIDENTITY:
    case LayerType::kKVCACHE_UPDATE:
    case LayerType::kSQUEEZE:
    case LayerType::kUNSQUEEZE:
    case LayerType::kPARAMETRIC_RELU:
    case LayerType::kSELECT:
    case LayerType::kSHAPE: return true;
    case LayerType::kACTIVATION:
        return as<IActivationLayer>(layer, [&](auto& l) {
            p.operation = number(l.getActivationType());
            p.alpha = l.getAlpha();
            p.beta = l.getBeta();
        });
    case LayerType::kATTENTION_INPUT: {
        IAttention& attention = *static_cast<IAttentionInputLayer&>(layer).getAttention();
        p.operation = number(attention.getCausalKind());
        return attention.getNormalizationOperation() == AttentionNormalizationOp::kSOFTMAX;
    }
    case LayerType::kCAST: return as<ICastLayer>(layer, [&](auto& l) { p.data_type = number(l.getToType()); });
    case LayerType::kCONCATENATION: return as<IConcatenationLayer>(layer, [&](auto& l) { p.axis = l.getAxis(); });
    case LayerType::kCONSTANT:
        return as<IConstantLayer>(layer, [&](auto& l) {
            p.size = convert(l.getDimensions());
            p.weights = convert(l.getWeights());
        });
    case LayerType::kCONVOLUTION: return as<IConvolutionLayer>(layer, convolution);
    case LayerType::kCUMULATIVE:
        return as<ICumulativeLayer>(layer, [&](auto& l) {
            p.exclusive = l.getExclusive();
            p.reverse = l.getReverse();
        });
    case LayerType::kDECONVOLUTION: return as<IDeconvolutionLayer>(layer, convolution);
    case LayerType::kDEQUANTIZE: return as<IDequantizeLayer>(layer, quantization);
    // These are the getters for `addDynamicQuantize`, which `add_layer` has to use.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    case LayerType::kDYNAMIC_QUANTIZE:
        return as<IDynamicQuantizeLayer>(layer, [&](auto& l) { p.axis = l.getAxis(), p.count = l.getBlockSize(); });
#pragma GCC diagnostic pop
    case LayerType::kELEMENTWISE:
        return as<IElementWiseLayer>(layer, [&](auto& l) { p.operation = number(l.getOperation()); });
    case LayerType::kFILL:
        return as<IFillLayer>(layer, [&](auto& l) {
            p.operation = number(l.getOperation());
            p.data_type = number(l.getToType());
            if (!has_input(l, 0)) p.size = convert(l.getDimensions());
            if (has_input(l, 1)) return;
            p.alpha = l.isAlphaBetaInt64() ? l.getAlphaInt64() : l.getAlpha();
            p.beta = l.isAlphaBetaInt64() ? l.getBetaInt64() : l.getBeta();
        });
    case LayerType::kGATHER:
        return as<IGatherLayer>(layer, [&](auto& l) {
            p.operation = number(l.getMode());
            if (l.getMode() != GatherMode::kND) p.axis = l.getGatherAxis();
            p.count = l.getNbElementWiseDims();
        });
    case LayerType::kGRID_SAMPLE:
        return as<IGridSampleLayer>(layer, [&](auto& l) {
            p.operation = number(l.getInterpolationMode());
            p.align_corners = l.getAlignCorners();
            p.mode = number(l.getSampleMode());
        });
    case LayerType::kLRN:
        return as<ILRNLayer>(layer, [&](auto& l) {
            p.count = l.getWindowSize();
            p.alpha = l.getAlpha();
            p.beta = l.getBeta();
            p.gamma = l.getK();
        });
    case LayerType::kMATRIX_MULTIPLY:
        return as<IMatrixMultiplyLayer>(layer, [&](auto& l) {
            p.operation = number(l.getOperation(0));
            p.mode = number(l.getOperation(1));
        });
    case LayerType::kNORMALIZATION:
        return as<INormalizationLayer>(layer, [&](auto& l) {
            p.axes = l.getAxes();
            p.alpha = l.getEpsilon();
            p.groups = l.getNbGroups();
        });
    case LayerType::kONE_HOT: return as<IOneHotLayer>(layer, [&](auto& l) { p.axis = l.getAxis(); });
    case LayerType::kPOOLING:
        return as<IPoolingLayer>(layer, [&](auto& l) {
            get_window(l, p);
            p.operation = number(l.getPoolingType());
            p.size = convert(l.getWindowSizeNd());
            p.exclusive = l.getAverageCountExcludesPadding();
        });
    case LayerType::kQUANTIZE: return as<IQuantizeLayer>(layer, quantization);
    case LayerType::kREDUCE:
        return as<IReduceLayer>(layer, [&](auto& l) {
            p.operation = number(l.getOperation());
            p.axes = l.getReduceAxes();
            p.keep_dims = l.getKeepDimensions();
        });
    case LayerType::kRESIZE:
        return as<IResizeLayer>(layer, [&](auto& l) {
            p.scale_count = has_input(l, 1) ? 0 : std::clamp(l.getScales(0, nullptr), 0, Dims::MAX_DIMS);
            if (p.scale_count > 0) {
                l.getScales(p.scale_count, p.scales);
            } else if (!has_input(l, 1)) {
                p.size = convert(l.getOutputDimensions());
            }
            p.operation = number(l.getResizeMode());
            p.mode = number(l.getCoordinateTransformation());
            p.selector = number(l.getSelectorForSinglePixel());
            p.rounding = number(l.getNearestRounding());
            p.alpha = l.getCubicCoeff();
            p.exclusive = l.getExcludeOutside();
        });
    case LayerType::kREVERSE_SEQUENCE:
        return as<IReverseSequenceLayer>(layer, [&](auto& l) {
            p.batch_axis = l.getBatchAxis();
            p.axis = l.getSequenceAxis();
        });
    case LayerType::kROTARY_EMBEDDING:
        return as<IRotaryEmbeddingLayer>(layer, [&](auto& l) {
            p.interleaved = l.getInterleaved();
            p.count = l.getRotaryEmbeddingDim();
        });
    case LayerType::kSCALE: {
        auto& scale = static_cast<IScaleLayer&>(layer);
        p.axis = scale.getChannelAxis();
        p.weights = convert(scale.getScale());
        p.bias = convert(scale.getShift());
        return scale.getMode() != ScaleMode::kELEMENTWISE && scale.getPower().count == 0;
    }
    case LayerType::kSCATTER:
        return as<IScatterLayer>(layer, [&](auto& l) {
            p.operation = number(l.getMode());
            p.axis = l.getAxis();
        });
    case LayerType::kSHUFFLE:
        return as<IShuffleLayer>(layer, [&](auto& l) {
            p.before = order(l.getFirstTranspose());
            if (!has_input(l, 1)) p.size = convert(l.getReshapeDimensions());
            p.after = order(l.getSecondTranspose());
            p.zero_is_placeholder = l.getZeroIsPlaceholder();
        });
    case LayerType::kSLICE:
        return as<ISliceLayer>(layer, [&](auto& l) {
            if (!has_input(l, 1)) p.start = convert(l.getStart());
            if (!has_input(l, 2)) p.size = convert(l.getSize());
            if (!has_input(l, 3)) p.stride = convert(l.getStride());
            // A slice of some axes lists them here, unless they are an input.
            if (!has_input(l, 5)) p.before = convert(l.getAxes());
            p.mode = number(l.getMode());
        });
    case LayerType::kSOFTMAX: return as<ISoftMaxLayer>(layer, [&](auto& l) { p.axes = l.getAxes(); });
    case LayerType::kTOPK:
        return as<ITopKLayer>(layer, [&](auto& l) {
            p.operation = number(l.getOperation());
            if (!has_input(l, 1)) p.count = l.getK();
            p.axes = l.getReduceAxes();
            p.data_type = number(l.getIndicesType());
        });
    case LayerType::kUNARY: return as<IUnaryLayer>(layer, [&](auto& l) { p.operation = number(l.getOperation()); });
    default: return read_boundary_layer(owner, layer, p);
    }
}

}  // namespace
