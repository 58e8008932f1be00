// Engines and their execution contexts.
#pragma once

#include <cstring>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "builder.hpp"

namespace {

constexpr OptProfileSelector ENDS[] = {OptProfileSelector::kMIN, OptProfileSelector::kOPT, OptProfileSelector::kMAX};

// Members are destroyed in reverse order, which is the order that TensorRT requires.
struct Engine {
    Engine(TrtMessageCallback error, void* context) : recorder(error, context) {}

    ErrorRecorder recorder;
    std::unique_ptr<IRuntime> runtime;
    std::unique_ptr<ICudaEngine> engine;
#ifdef TRT_MAJOR_RTX
    std::unique_ptr<IRuntimeCache> cache;
#endif
};

struct Context {
    explicit Context(const TrtContextOptions& options)
        : options(options), recorder(options.error, options.context), timer(options.layer_time, options.context) {}

    TrtContextOptions options;
    ErrorRecorder recorder;
    LayerTimer timer;
    std::map<std::string, OutputAllocator, std::less<>> data_dependent;
    std::unique_ptr<IRuntimeConfig> config;
    std::unique_ptr<IExecutionContext> context;
};

Engine& unwrap(TrtEngine* engine) { return *reinterpret_cast<Engine*>(engine); }
Context& unwrap(TrtContext* context) { return *reinterpret_cast<Context*>(context); }

TrtEngine* load_engine(
    void* factory, TrtLogger* logger, TrtMessageCallback error, void* context, const void* plan, size_t size,
    [[maybe_unused]] uint64_t* invalidity) noexcept {
    auto create_runtime = reinterpret_cast<decltype(&createInferRuntime_INTERNAL)>(factory);
    auto loaded = std::make_unique<Engine>(error, context);
    loaded->runtime.reset(static_cast<IRuntime*>(create_runtime(logger, NV_TENSORRT_VERSION)));
    if (!loaded->runtime) return nullptr;
    loaded->runtime->setErrorRecorder(&loaded->recorder);
    loaded->engine.reset(loaded->runtime->deserializeCudaEngine(plan, size));
#ifdef TRT_MAJOR_RTX
    if (loaded->engine) {
        std::unique_ptr<IRuntimeConfig> config(loaded->engine->createRuntimeConfig());
        if (config) loaded->cache.reset(config->createRuntimeCache());
    } else if (static_cast<int64_t>(size) >= loaded->runtime->getEngineHeaderSize()) {
        loaded->runtime->getEngineValidity(plan, static_cast<int64_t>(size), invalidity);
    }
#endif
    return loaded->engine ? reinterpret_cast<TrtEngine*>(loaded.release()) : nullptr;
}

bool refit(
    TrtEngine* handle, void* factory, TrtLogger* logger, const char* const* names, const TrtWeights* weights,
    size_t count) noexcept {
    auto create = reinterpret_cast<decltype(&createInferRefitter_INTERNAL)>(factory);
    Engine& owner = unwrap(handle);
    std::unique_ptr<IRefitter> refitter(static_cast<IRefitter*>(create(owner.engine.get(), logger, NV_TENSORRT_VERSION)));
    if (!refitter) return false;
    refitter->setErrorRecorder(&owner.recorder);
    // The builder may have dropped a weight that no output needs.
    std::vector<const char*> wanted(std::max(refitter->getAllWeights(0, nullptr), 0));
    refitter->getAllWeights(static_cast<int32_t>(wanted.size()), wanted.data());
    std::map<std::string_view, size_t> places;
    for (size_t index = 0; index < count; ++index) places[names[index]] = index;
    for (const char* name : wanted) {
        const auto found = places.find(name ? name : "");
        if (found == places.end() || !refitter->setNamedWeights(name, convert(weights[found->second]))) return false;
    }
    return !wanted.empty() && refitter->refitCudaEngine();
}

void destroy_engine(TrtEngine* engine) noexcept { delete &unwrap(engine); }
const char* engine_name(TrtEngine* engine) noexcept { return unwrap(engine).engine->getName(); }
int32_t port_count(TrtEngine* engine) noexcept { return unwrap(engine).engine->getNbIOTensors(); }

TrtPort port(TrtEngine* handle, int32_t index) noexcept {
    const ICudaEngine& engine = *unwrap(handle).engine;
    const char* name = engine.getIOTensorName(index);
    TrtPort port{};
    port.info = {name, static_cast<int32_t>(engine.getTensorDataType(name)), convert(engine.getTensorShape(name))};
    port.is_input = engine.getTensorIOMode(name) == TensorIOMode::kINPUT;
    port.on_host = engine.getTensorLocation(name) == TensorLocation::kHOST;
    return port;
}

int32_t profile_count(TrtEngine* engine) noexcept { return unwrap(engine).engine->getNbOptimizationProfiles(); }

TrtShapeRange input_range(TrtEngine* handle, const char* name, int32_t profile) noexcept {
    const ICudaEngine& engine = *unwrap(handle).engine;
    auto shape = [&](int32_t end) { return convert(engine.getProfileShape(name, profile, ENDS[end])); };
    TrtShapeRange range{name, shape(0), shape(1), shape(2), {}, 0};
    if (engine.isShapeInferenceIO(name)) {
        for (int32_t end = 0; end < 3; ++end) range.values[end] = engine.getProfileTensorValuesV2(name, profile, ENDS[end]);
        const Dims shape = engine.getTensorShape(name);
        range.value_count = std::accumulate(shape.d, shape.d + shape.nbDims, int64_t{1}, std::multiplies<>());
    }
    return range;
}

int64_t weight_bytes(TrtEngine* engine) noexcept { return unwrap(engine).engine->getEngineStat(EngineStat::kTOTAL_WEIGHTS_SIZE); }
int64_t activation_bytes(TrtEngine* engine) noexcept { return unwrap(engine).engine->getDeviceMemorySizeV2(); }

bool describe_engine(TrtEngine* engine, bool as_json, TrtWriteCallback write, void* context) noexcept {
    std::unique_ptr<IEngineInspector> inspector(unwrap(engine).engine->createEngineInspector());
    const auto format = as_json ? LayerInformationFormat::kJSON : LayerInformationFormat::kONELINE;
    const char* text = inspector ? inspector->getEngineInformation(format) : nullptr;
    return text && write(context, text, std::strlen(text));
}

#ifdef TRT_MAJOR_RTX
bool load_runtime_cache(TrtEngine* engine, const void* bytes, size_t size) noexcept {
    return unwrap(engine).cache && unwrap(engine).cache->deserialize(bytes, size);
}

bool save_runtime_cache(TrtEngine* engine, TrtWriteCallback write, void* context) noexcept {
    std::unique_ptr<IHostMemory> bytes(unwrap(engine).cache ? unwrap(engine).cache->serialize() : nullptr);
    return bytes && bytes->data() && write(context, bytes->data(), bytes->size());
}
#else
bool load_runtime_cache(TrtEngine*, const void*, size_t) noexcept { return false; }
bool save_runtime_cache(TrtEngine*, TrtWriteCallback, void*) noexcept { return false; }
#endif

TrtContext* create_context(TrtEngine* handle, const TrtContextOptions* options) noexcept {
    Engine& engine = unwrap(handle);
    auto created = std::make_unique<Context>(*options);
    created->config.reset(engine.engine->createRuntimeConfig());
    if (!created->config) return nullptr;
#ifdef TRT_MAJOR_RTX
    if (engine.cache && !created->config->setRuntimeCache(*engine.cache)) return nullptr;
    if (options->cuda_graph && !created->config->setCudaGraphStrategy(CudaGraphStrategy::kWHOLE_GRAPH_CAPTURE)) {
        return nullptr;
    }
    if (options->specialize_eagerly) {
        created->config->setDynamicShapesKernelSpecializationStrategy(DynamicShapesKernelSpecializationStrategy::kEAGER);
    }
#endif
    created->context.reset(engine.engine->createExecutionContext(created->config.get()));
    if (!created->context) return nullptr;
    created->context->setErrorRecorder(&created->recorder);
    if (!options->detailed_markers && engine.engine->getProfilingVerbosity() == ProfilingVerbosity::kDETAILED) {
        created->context->setNvtxVerbosity(ProfilingVerbosity::kLAYER_NAMES_ONLY);
    }
    if (options->layer_time) created->context->setProfiler(&created->timer);
    return reinterpret_cast<TrtContext*>(created.release());
}

void destroy_context(TrtContext* context) noexcept { delete &unwrap(context); }

bool use_profile(TrtContext* context, int32_t profile, void* stream) noexcept {
    return unwrap(context).context->setOptimizationProfileAsync(profile, static_cast<cudaStream_t>(stream));
}

bool set_input_shape(TrtContext* handle, const char* name, const TrtDims* shape) noexcept {
    for (auto& output : unwrap(handle).data_dependent) output.second.shape.nbDims = -1;
    return unwrap(handle).context->setInputShape(name, convert(*shape));
}

TrtDims output_shape(TrtContext* handle, const char* name) noexcept {
    Context& state = unwrap(handle);
    auto found = state.data_dependent.find(name);
    const bool was_told = found != state.data_dependent.end() && found->second.shape.nbDims >= 0;
    return convert(was_told ? found->second.shape : state.context->getTensorShape(name));
}

int64_t max_output_bytes(TrtContext* context, const char* name) noexcept {
    return unwrap(context).context->getMaxOutputSize(name);
}

bool bind_tensor(TrtContext* context, const char* name, uint64_t address) noexcept {
    return unwrap(context).context->setTensorAddress(name, reinterpret_cast<void*>(address));
}

bool use_allocator(TrtContext* handle, const char* name) noexcept {
    Context& state = unwrap(handle);
    auto entry = state.data_dependent.try_emplace(name, state.options.allocate, state.options.context).first;
    return state.context->setOutputAllocator(name, &entry->second);
}

bool enqueue(TrtContext* context, void* stream) noexcept {
    return unwrap(context).context->enqueueV3(static_cast<cudaStream_t>(stream));
}

}  // namespace
