// The function table of shim.h, for the TensorRT whose headers are on the include path.

#include "add_layer.hpp"
#include "builder.hpp"
#include "execute.hpp"

#if TRTFORGE_ORACLE
#include <NvOnnxParser.h>

#include "read_layer.hpp"
#endif

namespace {

TrtLogger* create_logger(TrtMessageCallback log, void* context) noexcept {
    return reinterpret_cast<TrtLogger*>(static_cast<ILogger*>(new Logger(log, context)));
}

TrtBuilder* create_builder(void* factory, TrtLogger* logger, TrtMessageCallback error, void* context) noexcept {
    auto create = reinterpret_cast<decltype(&createInferBuilder_INTERNAL)>(factory);
    auto owner = std::make_unique<EngineBuilder>(error, context);
    owner->builder.reset(static_cast<IBuilder*>(create(logger, NV_TENSORRT_VERSION)));
    if (!owner->builder) return nullptr;
    owner->builder->setErrorRecorder(&owner->recorder);
    owner->network.reset(owner->builder->createNetworkV2(0));
    if (!owner->network) return nullptr;
    owner->network->setErrorRecorder(&owner->recorder);
    return reinterpret_cast<TrtBuilder*>(owner.release());
}

void destroy_builder(TrtBuilder* owner) noexcept { delete &unwrap(owner); }

void name_network(TrtBuilder* owner, const char* name) noexcept { unwrap(owner).network->setName(name); }

TrtTensor* add_input(TrtBuilder* owner, const TrtTensorInfo* info) noexcept {
    return wrap(unwrap(owner).network->addInput(info->name, Enum{info->data_type}, convert(info->dims)));
}

void name_dimension(TrtTensor* input, int32_t axis, const char* name) noexcept {
    unwrap(input)->setDimensionName(axis, name);
}

void mark_output(TrtBuilder* owner, TrtTensor* tensor, const char* name) noexcept {
    unwrap(tensor)->setName(name);
    unwrap(owner).network->markOutput(*unwrap(tensor));
}

void set_input(TrtLayer* layer, int32_t index, TrtTensor* tensor) noexcept {
    unwrap(layer)->setInput(index, *unwrap(tensor));
}

TrtLayer* add_named_layer(
    TrtBuilder* owner, const TrtLayerParams* params, TrtTensor* const* inputs, int32_t count, const char* name,
    const char* metadata) noexcept {
    // TensorRT crashes on a null tensor.
    const int32_t leading = leading_inputs(Enum{params->kind}, count);
    if (count < leading || std::count(inputs, inputs + leading, nullptr) > 0) return nullptr;
    ILayer* layer = add_layer(unwrap(owner), *params, reinterpret_cast<ITensor* const*>(inputs), count);
    if (!layer) return nullptr;
    layer->setName(name);
    layer->setMetadata(metadata);
    if (layer->getType() == LayerType::kASSERTION) {
        auto& assertion = static_cast<IAssertionLayer&>(*layer);
        assertion.setMessage((assertion.getMessage() + std::string(": ") + name).c_str());
    }
    for (int slot : {0, 1}) {
        const TrtWeights& given = slot == 0 ? params->weights : params->bias;
        if (given.count == 0 || given.values) continue;
        const std::string placeholder = placeholder_name(*layer, slot);
        if (!unwrap(owner).network->setWeightsName(weights_of(*layer)[slot], placeholder.c_str())) return nullptr;
        unwrap(owner).has_placeholders = true;
    }
    if (layer->getType() == LayerType::kATTENTION_OUTPUT) {
        static_cast<IAttentionOutputLayer*>(layer)->getAttention()->setMetadata(metadata);
    }
    for (int32_t index = leading; index < count; ++index) {
        if (inputs[index]) layer->setInput(index, *unwrap(inputs[index]));
    }
    return wrap(layer);
}

bool set_range(const INetworkDefinition& network, IOptimizationProfile& profile, const TrtShapeRange& range) {
    // An input with values that ends up deciding no shape is ordinary data to TensorRT.
    bool decides_shapes = false;
    for (int32_t index = 0; index < network.getNbInputs() && range.value_count > 0; ++index) {
        const ITensor& input = *network.getInput(index);
        decides_shapes |= std::strcmp(input.getName(), range.input) == 0 && input.isShapeTensor();
    }
    const TrtDims shapes[] = {range.min, range.opt, range.max};
    for (int32_t end = 0; end < 3; ++end) {
        const bool is_set = range.value_count == 0
            ? profile.setDimensions(range.input, ENDS[end], convert(shapes[end]))
            : !decides_shapes || profile.setShapeValuesV2(range.input, ENDS[end], range.values[end], range.value_count);
        if (!is_set) return false;
    }
    return true;
}

bool configure(EngineBuilder& owner, IBuilderConfig* config, const TrtBuild* build) {
    if (!owner.builder->setMaxThreads(build->threads)) return false;
    if (!build->tf32) config->clearFlag(BuilderFlag::kTF32);
    config->setProfilingVerbosity(Enum{build->profiling_verbosity});
    if (build->excluded_tactics && !config->setTacticSources(config->getTacticSources() & ~build->excluded_tactics)) {
        return false;
    }
#ifdef TRT_MAJOR_RTX
    if (build->target_count > 0 && !config->setNbComputeCapabilities(build->target_count)) return false;
    for (int32_t index = 0; index < build->target_count; ++index) {
        if (!config->setComputeCapability(Enum{build->targets[index]}, index)) return false;
    }
#endif
    if (build->workspace_bytes >= 0) config->setMemoryPoolLimit(MemoryPoolType::kWORKSPACE, build->workspace_bytes);
    if (build->optimization_level >= 0) config->setBuilderOptimizationLevel(build->optimization_level);
    for (size_t index = 0; index < build->profile_count && build->range_count > 0; ++index) {
        IOptimizationProfile* profile = owner.builder->createOptimizationProfile();
        const TrtShapeRange* ranges = build->ranges + index * build->range_count;
        auto set = [&](const TrtShapeRange& range) { return set_range(*owner.network, *profile, range); };
        if (!profile || !std::all_of(ranges, ranges + build->range_count, set)) return false;
        if (config->addOptimizationProfile(profile) < 0) return false;
    }
    return true;
}

// TensorRT-RTX deprecates the timing cache, whose calls do nothing there.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
TrtBuildStatus build(TrtBuilder* handle, const TrtBuild* build) noexcept {
    EngineBuilder& owner = unwrap(handle);
    ProgressMonitor monitor(*build);
    StreamWriter writer(*build);
    // It must outlive the configuration.
    std::unique_ptr<ITimingCache> timings;
    std::unique_ptr<IBuilderConfig> config(owner.builder->createBuilderConfig());
    if (!config || !configure(owner, config.get(), build)) return TRT_NOT_BUILT;
    config->setProgressMonitor(&monitor);
    if (build->save_timing_cache) {
        const int32_t errors_before = owner.recorder.reported;
        timings.reset(config->createTimingCache(build->timing_cache, build->timing_cache_size));
        const bool is_taken = timings && config->setTimingCache(*timings, false);
        if (!is_taken || owner.recorder.reported > errors_before) return TRT_UNUSABLE_TIMING_CACHE;
    }
    if (owner.has_placeholders) {
        // Only these flags and this call take placeholders.
        config->setFlag(BuilderFlag::kSTRIP_PLAN);
        config->setFlag(BuilderFlag::kREFIT_INDIVIDUAL);
        std::unique_ptr<IHostMemory> plan(owner.builder->buildSerializedNetwork(*owner.network, *config));
        if (!plan || !build->write(build->context, plan->data(), plan->size())) return TRT_NOT_BUILT;
    } else if (!owner.builder->buildSerializedNetworkToStream(*owner.network, *config, writer)) {
        return TRT_NOT_BUILT;
    }
    const ITimingCache* updated = timings ? config->getTimingCache() : nullptr;
    std::unique_ptr<IHostMemory> bytes(updated ? updated->serialize() : nullptr);
    if (bytes && bytes->size() > 0) build->save_timing_cache(build->context, bytes->data(), bytes->size());
    return TRT_BUILT;
}
#pragma GCC diagnostic pop

TrtTensor* tensor(TrtBuilder* owner, TrtLayer* layer, TrtList list, int32_t index) noexcept {
    auto get = [&](auto& of) { return wrap(list == TRT_INPUTS ? of.getInput(index) : of.getOutput(index)); };
    return layer ? get(*unwrap(layer)) : get(*unwrap(owner).network);
}

TrtTensorInfo tensor_info(TrtTensor* tensor) noexcept {
    const ITensor& unwrapped = *unwrap(tensor);
    return {unwrapped.getName(), static_cast<int32_t>(unwrapped.getType()), convert(unwrapped.getDimensions())};
}

#if TRTFORGE_ORACLE
int32_t layer_count(TrtBuilder* owner) noexcept { return unwrap(owner).network->getNbLayers(); }
TrtLayer* layer(TrtBuilder* owner, int32_t index) noexcept { return wrap(unwrap(owner).network->getLayer(index)); }
const char* layer_name(TrtLayer* layer) noexcept { return unwrap(layer)->getName(); }

bool read_params(TrtBuilder* owner, TrtLayer* layer, TrtLayerParams* params) noexcept {
    return read_layer(unwrap(owner), *unwrap(layer), *params);
}

int32_t tensor_count(TrtBuilder* owner, TrtLayer* layer, TrtList list) noexcept {
    auto count = [&](auto& of) { return list == TRT_INPUTS ? of.getNbInputs() : of.getNbOutputs(); };
    return layer ? count(*unwrap(layer)) : count(*unwrap(owner).network);
}

bool parse_onnx(TrtBuilder* handle, void* factory, TrtLogger* logger, const char* path) noexcept {
    EngineBuilder& owner = unwrap(handle);
    auto create = reinterpret_cast<decltype(&createNvOnnxParser_INTERNAL)>(factory);
    auto* parser = static_cast<nvonnxparser::IParser*>(create(owner.network.get(), logger, NV_ONNX_PARSER_VERSION));
    owner.weights_owner = std::shared_ptr<nvonnxparser::IParser>(parser);
    if (!parser) return false;
    const bool parsed = parser->parseFromFile(path, 0);
    for (int index = 0; index < parser->getNbErrors(); ++index) {
        owner.recorder.reportError(ErrorCode::kINVALID_ARGUMENT, parser->getError(index)->desc());
    }
    return parsed;
}
#endif

}  // namespace

extern "C" const TrtApi* TRTFORGE_API() {
    static const TrtApi api = [] {
        TrtApi api{};
        api.create_logger = create_logger;
        api.create_builder = create_builder;
        api.destroy_builder = destroy_builder;
        api.name_network = name_network;
        api.add_input = add_input;
        api.name_dimension = name_dimension;
        api.mark_output = mark_output;
        api.add_layer = add_named_layer;
        api.set_input = set_input;
        api.build = build;
        api.tensor = tensor;
        api.tensor_info = tensor_info;
#if TRTFORGE_ORACLE
        api.layer_count = layer_count;
        api.layer = layer;
        api.layer_name = layer_name;
        api.read_layer = read_params;
        api.tensor_count = tensor_count;
        api.parse_onnx = parse_onnx;
#endif
        api.load_engine = load_engine;
        api.destroy_engine = destroy_engine;
        api.engine_name = engine_name;
        api.port_count = port_count;
        api.port = port;
        api.profile_count = profile_count;
        api.input_range = input_range;
        api.weight_bytes = weight_bytes;
        api.activation_bytes = activation_bytes;
        api.describe_engine = describe_engine;
        api.load_runtime_cache = load_runtime_cache;
        api.save_runtime_cache = save_runtime_cache;
        api.create_context = create_context;
        api.destroy_context = destroy_context;
        api.use_profile = use_profile;
        api.set_input_shape = set_input_shape;
        api.output_shape = output_shape;
        api.max_output_bytes = max_output_bytes;
        api.bind = bind_tensor;
        api.use_allocator = use_allocator;
        api.enqueue = enqueue;
        api.refit = refit;
        return api;
    }();
    return &api;
}
