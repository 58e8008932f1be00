// TensorRT's runtime behind its public interfaces. It is compiled for TensorRT-RTX and for TensorRT 11.

#include <cstring>
#include <iomanip>
#include <map>
#include <numeric>
#include <optional>
#include <sstream>
#include <utility>

#include "plan.hpp"

namespace {

const char* const LAYERS[] = {"first layer", "second layer"};
const char* const DETAILS[] = {
    R"(, "LayerType": "gemm", "Inputs": [{"Dimensions": [2, 3], "Datatype": "Float"}], "Outputs": [{"Dimensions": [2], "Datatype": "Float"}])",
    R"(, "LayerType": "Reformat", "Inputs": [{"Dimensions": [2], "Datatype": "Float"}], "Outputs": [{"Dimensions": [2], "Datatype": "Half"}])",
};
constexpr Dims NO_DIMS{-1, {}};

int64_t volume(const Dims& shape) { return std::accumulate(shape.d, shape.d + shape.nbDims, int64_t{1}, std::multiplies<>()); }

size_t size_of(DataType type, const Dims& shape) {
    using enum DataType;
    return volume(shape) * (type == kINT64 ? 8 : type == kFLOAT || type == kINT32 ? 4 : type == kHALF || type == kBF16 ? 2 : 1);
}

// An object that must outlive those that were made from it, or that use it.
struct Owner : Counted {
    mutable int dependents = 0;
    ~Owner() { lock(), require(dependents == 0, "an object is destroyed before one that depends on it"); }
};

template <typename T>
struct Dependency {
    const T* owner;
    Dependency(const T& on) : owner(&on) { lock(), ++owner->dependents; }
    Dependency(const Dependency&) = delete;
    ~Dependency() { lock(), --owner->dependents; }
    const T* operator->() const { return owner; }
};

struct Reporter {
    IErrorRecorder* recorder = nullptr;
    bool error(const std::string& message) const { return recorder->reportError(ErrorCode::kINVALID_ARGUMENT, message.c_str()), false; }
    bool runs_out(const char* call) const { return fails(call) && !error("out of memory"); }
};

#ifdef TRT_MAJOR_RTX
struct Cache : IRuntimeCache, RefusingRuntimeCache, Owner {
    const std::string heading = "kernels for SM " + std::to_string(gpus()[current_gpu()]) + "\n";
    mutable std::string kernels;
    Cache() { mImpl = this; }
    IHostMemory* serialize() const noexcept override { return new HostMemory(heading + kernels); }
    bool deserialize(const void* blob, size_t size) noexcept override {
        const std::string text(static_cast<const char*>(blob), size);
        return text.starts_with(heading) && (kernels = text.substr(heading.size()), true);
    }
};
#endif

struct Config : IRuntimeConfig, RefusingRuntimeConfig, Owner {
    Config() { mImpl = this; }
#ifdef TRT_MAJOR_RTX
    std::optional<Dependency<Cache>> cache;
    bool is_eager = false, captures = false;
    IRuntimeCache* createRuntimeCache() const noexcept override { return new Cache; }
    bool setRuntimeCache(const IRuntimeCache& given) noexcept override { return cache.emplace(static_cast<const Cache&>(given)), true; }
    bool setCudaGraphStrategy(CudaGraphStrategy strategy) noexcept override { return captures = strategy != CudaGraphStrategy::kDISABLED, true; }
    void setDynamicShapesKernelSpecializationStrategy(DynamicShapesKernelSpecializationStrategy strategy) noexcept override {
        is_eager = strategy == DynamicShapesKernelSpecializationStrategy::kEAGER;
    }
#endif
};

struct Inspector : IEngineInspector, RefusingEngineInspector, Counted {
    const Plan& plan;
    mutable std::string text;
    explicit Inspector(const Plan& of) : plan(of) { mImpl = this; }
    const char* getEngineInformation(LayerInformationFormat format) const noexcept override {
        std::ostringstream layers[2];
        for (int index : {0, 1}) {
            if (plan.verbosity != ProfilingVerbosity::kDETAILED) layers[index] << std::quoted(LAYERS[index]);
            else layers[index] << "{\"Name\": " << std::quoted(LAYERS[index]) << DETAILS[index] << ", \"Metadata\": " << std::quoted(plan.metadata[index]) << "}";
        }
        const std::string list = plan.verbosity == ProfilingVerbosity::kNONE ? "" : layers[0].str() + ",\n" + layers[1].str();
        return (text = format == LayerInformationFormat::kJSON ? "{\"Layers\": [" + list + "]}" : list).c_str();
    }
};

struct Engine : ICudaEngine, RefusingCudaEngine, Owner, Reporter {
    const Dependency<Owner> runtime;
    const int gpu = current_gpu();
    Plan plan;
    std::vector<Port> ports;
    std::vector<Placeholder> placeholders;
    // As it was built, and with the weights that it has now.
    std::string built, network;
    bool has_weights;

    Engine(const Owner& parent, const char* blob) : runtime(parent) {
        mImpl = this;
        memcpy(&plan, blob, sizeof plan);
        ports.resize(plan.port_count);
        memcpy(ports.data(), blob + sizeof plan, ports.size() * sizeof(Port));
        const char* rest = blob + sizeof plan + ports.size() * sizeof(Port);
        placeholders.resize(plan.placeholder_count), has_weights = placeholders.empty();
        std::copy_n(rest, placeholders.size() * sizeof(Placeholder), reinterpret_cast<char*>(placeholders.data()));
        network = built.assign(rest + placeholders.size() * sizeof(Placeholder), plan.network_size);
        log("loaded on GPU " + std::to_string(gpu));
    }
    size_t index(const char* name) const {
        const auto found = std::ranges::find_if(ports, [&](const Port& port) { return !strcmp(port.name, name); });
        require(found != ports.end(), std::string("the engine has no tensor ") + name);
        return found - ports.begin();
    }
    const Port& port(const char* name) const { return ports[index(name)]; }
    const char* getName() const noexcept override { return plan.name; }
    int32_t getNbIOTensors() const noexcept override { return ports.size(); }
    ProfilingVerbosity getProfilingVerbosity() const noexcept override { return plan.verbosity; }
    int32_t getNbOptimizationProfiles() const noexcept override { return plan.profile_count; }
    const char* getIOTensorName(int32_t index) const noexcept override { return ports.at(index).name; }
    DataType getTensorDataType(const char* name) const noexcept override { return port(name).type; }
    Dims getTensorShape(const char* name) const noexcept override { return port(name).shape; }
    TensorIOMode getTensorIOMode(const char* name) const noexcept override { return port(name).is_input ? TensorIOMode::kINPUT : TensorIOMode::kOUTPUT; }
    TensorLocation getTensorLocation(const char* name) const noexcept override { return port(name).decides_shapes ? TensorLocation::kHOST : TensorLocation::kDEVICE; }
    bool isShapeInferenceIO(const char* name) const noexcept override { return port(name).decides_shapes; }
    Dims getProfileShape(const char* name, int32_t profile, OptProfileSelector end) const noexcept override { return port(name).shapes[profile][int(end)]; }
    const int64_t* getProfileTensorValuesV2(const char* name, int32_t profile, OptProfileSelector end) const noexcept override {
        return port(name).values[profile][int(end)];
    }
    int64_t getEngineStat(EngineStat stat) const noexcept override { return stat == EngineStat::kTOTAL_WEIGHTS_SIZE ? 2000 : -1; }
    int64_t getDeviceMemorySizeV2() const noexcept override { return 3000; }
    IEngineInspector* createEngineInspector() const noexcept override { return new Inspector(plan); }
    IRuntimeConfig* createRuntimeConfig() noexcept override { return new Config; }
    IExecutionContext* createExecutionContextWithRuntimeConfig(IRuntimeConfig* config) noexcept override;
};

struct Context : IExecutionContext, RefusingExecutionContext, Counted, Reporter {
    struct Binding { Dims shape; void* address; IOutputAllocator* allocator; };
    const Dependency<Engine> engine;
    const Dependency<Config> config;
    std::vector<Binding> bindings;
    int profile = 0;
    IProfiler* profiler = nullptr;
    ProfilingVerbosity markers = engine->plan.verbosity;
    // The profile, shapes and shape values of the last enqueue, and all those that have kernels.
    std::string last_setup, compiled;
    // A graph is replayed only while these addresses stay too.
    std::vector<const void*> last_uses;

    Context(const Engine& of, const Config& with) : engine(of), config(with) {
        mImpl = this, recorder = of.recorder;
        for (const Port& port : of.ports) bindings.push_back({port.shape});
    }
    ~Context() override { lock(), require(!is_in_use(this), "a context is destroyed while its work is queued"); }
    const ICudaEngine& getEngine() const noexcept override { return *engine.owner; }
    bool setNvtxVerbosity(ProfilingVerbosity given) noexcept override {
        require(engine->plan.verbosity == ProfilingVerbosity::kDETAILED, "the markers' verbosity is raised above the engine's");
        return markers = given, true;
    }
    void setErrorRecorder(IErrorRecorder* given) noexcept override { recorder = given; }
    void setProfiler(IProfiler* given) noexcept override { profiler = given; }
    bool setOutputAllocator(const char* name, IOutputAllocator* given) noexcept override { return bindings[engine->index(name)].allocator = given, true; }
    int64_t getMaxOutputSize(const char* name) const noexcept override { return is_open(getTensorShape(name)) ? 1 << 20 : size_of(engine->port(name).type, getTensorShape(name)); }

    bool setOptimizationProfileAsync(int32_t number, cudaStream_t stream) noexcept override {
        lock(), queue(stream, {0, {this}, [] {}});
        // The header wants the shapes to be set after the profile.
        for (size_t index = 0; index < bindings.size(); ++index) bindings[index].shape = engine->ports[index].shape;
        return number < engine->plan.profile_count ? (profile = number, true) : error("there is no such profile");
    }

    bool setInputShape(const char* name, const Dims& shape) noexcept override {
        const auto& [min, _, max] = engine->port(name).shapes[profile];
        bool fits = engine->port(name).is_input && shape.nbDims == min.nbDims;
        for (int axis = 0; axis < min.nbDims; ++axis) fits &= min.d[axis] <= shape.d[axis] && shape.d[axis] <= max.d[axis];
        return fits ? (bindings[engine->index(name)].shape = shape, true) : error("the shape is outside the profile");
    }

    bool setTensorAddress(const char* name, void* address) noexcept override {
        return uintptr_t(address) % 256 == 0 ? (bindings[engine->index(name)].address = address, true) : error("the address is not aligned to 256 bytes");
    }

    // The elements of an input that decides shapes are copied when the call is made.
    struct Call { std::vector<Binding> bindings; std::vector<std::string> values; };
    std::optional<Call> call() const {
        Call call{bindings, {}};
        for (size_t index = 0; engine->ports[index].is_input; ++index) {
            const auto& [port, binding] = std::tie(engine->ports[index], bindings[index]);
            if (is_open(binding.shape) || (port.decides_shapes && !binding.address)) return std::nullopt;
            call.values.emplace_back((const char*)binding.address, port.decides_shapes ? size_of(port.type, binding.shape) : 0);
            for (int at = 0; port.decides_shapes && at < volume(binding.shape); ++at) {
                const int64_t value = port.type == DataType::kINT64 ? ((int64_t*)binding.address)[at] : ((int32_t*)binding.address)[at];
                require(port.values[profile][0][at] <= value && value <= port.values[profile][2][at], "a shape value is outside the profile");
            }
        }
        return call;
    }

    // One result for each port, of which the inputs' are empty. After an error there are none.
    Results compute(Compute function, const Call& call) const {
        std::vector<Dims> shapes;
        std::vector<const void*> inputs;
        for (size_t index = 0; index < call.values.size(); ++index) {
            const auto& [port, binding] = std::tie(engine->ports[index], call.bindings[index]);
            shapes.push_back(binding.shape);
            inputs.push_back(port.decides_shapes ? call.values[index].data()
                : function == stand_in_evaluate ? device_bytes(binding.address, size_of(port.type, binding.shape)) : nullptr);
        }
        Results results(inputs.size());
        function(engine->network.data(), engine->network.size(), shapes.data(), inputs.data(), give, &results);
        return results.back().shape.nbDims < 0 ? (error(results.back().bytes), Results{}) : results;
    }

    Dims getTensorShape(const char* name) const noexcept override {
        const auto known = call();
        if (engine->port(name).is_input || !known) return bindings[engine->index(name)].shape;
        const Results shapes = compute(stand_in_infer_shapes, *known);
        return shapes.empty() ? NO_DIMS : shapes[engine->index(name)].shape;
    }

    double kernel_time([[maybe_unused]] const std::string& setup) {
        const double extra = markers == ProfilingVerbosity::kDETAILED ? DETAILED_PROFILING : 0;
#ifdef TRT_MAJOR_RTX
        std::string& kernels = config->cache ? (*config->cache)->kernels : compiled;
        if (kernels.find(setup) == std::string::npos) {
            // The worst case of the lazy strategy: the background never finishes.
            const auto varies = [&](const Port& port) { return port.decides_shapes || volume(port.shapes[profile][0]) != volume(port.shapes[profile][2]); };
            if (!config->is_eager && std::ranges::any_of(engine->ports, varies)) return FALLBACK_KERNEL + extra;
            kernels += setup, log("compiled");
        }
        if (config->captures) log("graph");
#endif
        return KERNEL + extra;
    }

    bool enqueueV3(cudaStream_t stream) noexcept override {
        const auto held = lock();
        require(current_gpu() == engine->gpu, "an engine runs in another context than it was loaded in");
        if (runs_out("enqueueV3")) return false;
        auto now = call();
        if (!now) return error("an input has no shape, or no values");
        Results results = compute(stand_in_infer_shapes, *now);
        require(engine->has_weights, "a stripped engine runs without all its weights");
        std::vector<const void*> uses{this, engine.owner};
        std::string setup = engine->built + std::to_string(profile);
        for (size_t index = 0; index < results.size(); ++index) {
            const Binding& binding = bindings[index];
            if (!binding.allocator && (!binding.address || is_open(results[index].shape))) return error("a tensor has no address, or needs an allocator");
            if (index < now->values.size()) setup += std::string((char*)binding.shape.d, 8 * binding.shape.nbDims) + now->values[index];
            const int aliased = engine->ports[index].aliased;
            require(aliased < 0 || (!binding.allocator && binding.address == bindings[aliased].address), "a cache's output does not have its input's address");
            if (!engine->ports[index].decides_shapes) uses.push_back(binding.address);
        }
        setup = std::to_string(std::hash<std::string>()(setup)) + "\n";
        const bool waits = std::ranges::any_of(results, is_open, &Result::shape), is_new = std::exchange(last_setup, setup) != setup;
        if ((waits || is_new || profiler || engine->plan.has_control_flow) && spoil_capture(stream)) return error("this call cannot be captured");
        if (waits) wait(stream), results = compute(stand_in_evaluate, *now);
        for (size_t index = now->values.size(); index < results.size(); ++index) {
            auto& [_, address, allocator] = now->bindings[index];
            if (!allocator) continue;
            const Port& port = engine->ports[index];
            address = allocator->reallocateOutputAsync(port.name, address, std::max<size_t>(size_of(port.type, results[index].shape), 1), 256, stream);
            if (!address) return error("the output allocator gave no memory");
            allocator->notifyShape(port.name, results[index].shape);
            uses.push_back(address);
        }
        if (results.empty()) return false;
        const double time = kernel_time(setup);
        if (std::exchange(last_uses, uses) != uses || is_new) log("new shapes or addresses");
        queue(stream, {time, uses, [this, call = *now, setup, is_captured = is_capturing(stream)] {
            require(!is_captured || setup == last_setup, "a graph runs after the shapes of its context have changed");
            const Results outputs = compute(stand_in_evaluate, call);
            require(!outputs.empty(), "the network computes something undefined");
            for (size_t index = call.values.size(); index < outputs.size(); ++index) {
                outputs[index].bytes.copy(device_bytes(call.bindings[index].address, outputs[index].bytes.size()), std::string::npos);
            }
        }});
        if (profiler) wait(stream), profiler->reportLayerTime(LAYERS[0], time / 4e3), profiler->reportLayerTime(LAYERS[1], 3 * time / 4e3);
        return true;
    }
};

IExecutionContext* Engine::createExecutionContextWithRuntimeConfig(IRuntimeConfig* config) noexcept {
    const auto held = lock();
    require(current_gpu() == gpu, "a context is made on another GPU than its engine's");
    return runs_out("createExecutionContext") ? nullptr : new Context(*this, *static_cast<Config*>(config));
}

struct Refitter : IRefitter, RefusingRefitter, Counted, Reporter {
    Engine& engine;
    const Dependency<Engine> dependency{engine};
    // The bytes are read only by the refit itself.
    std::map<std::string, const void*> given;

    explicit Refitter(Engine& of) : engine(of) { mImpl = this; }
    void setErrorRecorder(IErrorRecorder* to) noexcept override { recorder = to; }
    int32_t getAllWeights(int32_t size, const char** names) noexcept override {
        for (int index = 0; index < std::min(size, engine.plan.placeholder_count); ++index) names[index] = engine.placeholders[index].name;
        return engine.plan.placeholder_count;
    }
    bool setNamedWeights(const char* name, Weights weights) noexcept override {
        const auto fits = [&](const Placeholder& own) { return !strcmp(own.name, name) && own.type == weights.type && own.count == weights.count; };
        return std::ranges::any_of(engine.placeholders, fits) && weights.values ? (given[name] = weights.values, true) : error("no such weights");
    }
    bool refitCudaEngine() noexcept override {
        const auto held = lock();
        require(current_gpu() == engine.gpu && !is_in_use(&engine), "an engine is refitted in another context, or while its work is queued");
        if (given.size() < engine.placeholders.size()) return error("weights are missing");
        engine.has_weights = false;
        for (const auto& [name, values] : given) {
            Results changed;
            stand_in_refit(engine.network.data(), engine.network.size(), name.c_str(), values, give, &changed);
            engine.network = changed[0].bytes;
            // By the header, a failure may leave some weights changed.
            if (name == given.begin()->first && runs_out("refitCudaEngine")) return false;
        }
        return log("refitted"), engine.has_weights = true;
    }
};

struct Runtime : IRuntime, RefusingRuntime, Owner, Reporter {
    Runtime() { mImpl = this; }
    void setErrorRecorder(IErrorRecorder* given) noexcept override { recorder = given; }

    // As a mask of TensorRT-RTX's EngineInvalidityDiagnostics.
    static uint64_t invalidity(const void* blob, size_t size) {
        Plan plan{};
        memcpy(&plan, blob, std::min(size, sizeof plan));
        if (size != sizeof plan + plan.port_count * sizeof(Port) + plan.placeholder_count * sizeof(Placeholder) + plan.network_size) return 1 << 5;
        return plan.capability && plan.capability != gpus()[current_gpu()] ? 1 << 1 : 0;
    }

    ICudaEngine* deserializeCudaEngine(const void* blob, size_t size) noexcept override {
        const auto held = lock();
        if (runs_out("deserializeCudaEngine") || (invalidity(blob, size) && !error("the plan is not valid here"))) return nullptr;
        auto* engine = new Engine(*this, static_cast<const char*>(blob));
        return engine->recorder = recorder, engine;
    }
#ifdef TRT_MAJOR_RTX
    int64_t getEngineHeaderSize() const noexcept override { return sizeof(Plan); }
    EngineValidity getEngineValidity(const void* blob, int64_t size, uint64_t* diagnostics) const noexcept override {
        return (*diagnostics = invalidity(blob, size)) ? EngineValidity::kINVALID : EngineValidity::kVALID;
    }
#endif
};

}  // namespace

int32_t getInferLibVersion() noexcept { return NV_TENSORRT_VERSION; }

void* createInferRuntime_INTERNAL(void*, int32_t version) noexcept {
    require(version == NV_TENSORRT_VERSION, "the shim is of another version");
    return static_cast<IRuntime*>(new Runtime);
}

void* createInferRefitter_INTERNAL(void* engine, void*, int32_t version) noexcept {
    require(version == NV_TENSORRT_VERSION, "the shim is of another version");
    return static_cast<IRefitter*>(new Refitter(*static_cast<Engine*>(static_cast<ICudaEngine*>(engine))));
}
