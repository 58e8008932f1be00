// Lets the real TensorRT-RTX take the layers, and then writes a plan that the stand-in's runtime reads.

#include <dlfcn.h>

#include <cstring>
#include <list>

#include "builder.hpp"
#include "plan.hpp"

namespace {

Port describe(const ITensor& tensor, bool is_input, const std::vector<IOptimizationProfile*>& profiles) {
    Port port{{}, tensor.getType(), tensor.getDimensions(), is_input, is_input && tensor.isShapeTensor()};
    snprintf(port.name, sizeof port.name, "%s", tensor.getName());
    for (size_t number = 0; number < std::max<size_t>(profiles.size(), 1) && is_input; ++number) {
        for (int end = 0; end < 3; ++end) {
            port.shapes[number][end] = is_open(port.shape) ? profiles.at(number)->getDimensions(port.name, OptProfileSelector(end)) : port.shape;
            if (!port.decides_shapes) continue;
            const int64_t* values = profiles.empty() ? nullptr : profiles[number]->getShapeValuesV2(port.name, OptProfileSelector(end));
            require(values, std::string(port.name) + " decides shapes, and has no range of values");
            std::copy_n(values, profiles[number]->getNbShapeValues(port.name), port.values[number][end]);
        }
    }
    return port;
}

// Gives each placeholder zeros, since the network is read back.
std::vector<Placeholder> fill_placeholders(INetworkDefinition& network, std::list<std::vector<float>>& zeros) {
    std::vector<Placeholder> found;
    for (int index = 0; index < network.getNbLayers(); ++index) {
        ILayer& layer = *network.getLayer(index);
        for (int slot : {0, 1}) {
            Weights weights = weights_of(layer)[slot];
            const std::string name = placeholder_name(layer, slot);
            if (weights.count == 0 || !network.areWeightsMarkedRefittable(name.c_str())) continue;
            snprintf(found.emplace_back(Placeholder{{}, weights.type, weights.count}).name, sizeof found[0].name, "%s", name.c_str());
            weights.values = zeros.emplace_back(weights.count).data();
            const auto set = [&](auto& of) { slot ? of.setBiasWeights(weights) : of.setKernelWeights(weights); };
            if (layer.getType() == LayerType::kCONSTANT) static_cast<IConstantLayer&>(layer).setWeights(weights);
            else if (layer.getType() == LayerType::kCONVOLUTION) set(static_cast<IConvolutionLayer&>(layer));
            else if (layer.getType() == LayerType::kDECONVOLUTION) set(static_cast<IDeconvolutionLayer&>(layer));
            else slot ? static_cast<IScaleLayer&>(layer).setShift(weights) : static_cast<IScaleLayer&>(layer).setScale(weights);
        }
    }
    return found;
}

struct Builder : IBuilder, RefusingBuilder {
    std::unique_ptr<IBuilder> real;
    std::vector<IOptimizationProfile*> profiles;

    explicit Builder(void* builder) : real(static_cast<IBuilder*>(builder)) { mImpl = this; }
    IBuilderConfig* createBuilderConfig() noexcept override { return profiles.clear(), real->createBuilderConfig(); }
    INetworkDefinition* createNetworkV2(NetworkDefinitionCreationFlags flags) noexcept override { return real->createNetworkV2(flags); }
    // A configuration has no getter for its profiles.
    IOptimizationProfile* createOptimizationProfile() noexcept override { return profiles.emplace_back(real->createOptimizationProfile()); }
    void setErrorRecorder(IErrorRecorder* recorder) noexcept override { real->setErrorRecorder(recorder); }
    bool setMaxThreads(int32_t count) noexcept override { return real->setMaxThreads(count); }

    bool buildSerializedNetworkToStream(INetworkDefinition& network, IBuilderConfig& config, IStreamWriter& writer) noexcept override {
        require(!config.getFlag(BuilderFlag::kSTRIP_PLAN), "placeholders need buildSerializedNetwork");
        const std::unique_ptr<IHostMemory> plan(buildSerializedNetwork(network, config));
        return plan && writer.write(plan->data(), plan->size()) == int64_t(plan->size());
    }

    IHostMemory* buildSerializedNetwork(INetworkDefinition& network, IBuilderConfig& config) noexcept override {
        const auto held = lock();
        const bool is_for_current = config.getNbComputeCapabilities() > 0 && config.getComputeCapability(0) == ComputeCapability::kCURRENT;
        if (is_for_current && fails("buildForCurrent")) return nullptr;
        require(profiles.size() <= MOST_PROFILES, "there are more profiles than a plan holds");
        log("built with tactics " + std::to_string(config.getTacticSources()));
        Plan plan{};
        snprintf(plan.name, sizeof plan.name, "%s", network.getName());
        plan.verbosity = config.getProfilingVerbosity();
        plan.capability = is_for_current ? gpus().at(0) : 0;
        plan.profile_count = std::max<int>(profiles.size(), 1);
        for (int index = 0; index < network.getNbLayers(); ++index) {
            const ILayer& layer = *network.getLayer(index);
            plan.has_control_flow |= layer.getType() == LayerType::kTRIP_LIMIT || layer.getType() == LayerType::kCONDITION;
            snprintf(plan.metadata[index > 0], sizeof plan.metadata[0], "%s", layer.getMetadata());
        }
        std::vector<Port> ports;
        for (int index = 0; index < network.getNbInputs(); ++index) ports.push_back(describe(*network.getInput(index), true, profiles));
        for (int index = 0; index < network.getNbOutputs(); ++index) ports.push_back(describe(*network.getOutput(index), false, profiles));
        for (int index = 0; index < network.getNbLayers(); ++index) {
            const ILayer& layer = *network.getLayer(index);
            if (layer.getType() != LayerType::kKVCACHE_UPDATE) continue;
            const auto port = [&](const ITensor* of) { return std::ranges::find_if(ports, [&](const Port& port) { return !strcmp(port.name, of->getName()); }); };
            require(layer.getInput(0)->isNetworkInput() && layer.getOutput(0)->isNetworkOutput(), "a cache is not an input and an output");
            port(layer.getOutput(0))->aliased = port(layer.getInput(0)) - ports.begin();
        }
        std::list<std::vector<float>> zeros;
        const bool is_stripped = config.getFlag(BuilderFlag::kSTRIP_PLAN) && config.getFlag(BuilderFlag::kREFIT_INDIVIDUAL);
        const auto placeholders = is_stripped ? fill_placeholders(network, zeros) : std::vector<Placeholder>();
        plan.port_count = ports.size(), plan.placeholder_count = placeholders.size();

        // The shim reads a network back only out of its own builder, which borrows this one.
        EngineBuilder borrower(nullptr, nullptr);
        Results serialized;
        borrower.network.reset(&network);
        stand_in_serialize(&borrower, give, &serialized);
        borrower.network.release();
        plan.network_size = serialized[0].bytes.size();
        const auto bytes = [](const auto* first, size_t count) { return std::string(reinterpret_cast<const char*>(first), count * sizeof *first); };
        return new HostMemory(bytes(&plan, 1) + bytes(ports.data(), ports.size()) + bytes(placeholders.data(), placeholders.size()) + serialized[0].bytes);
    }
};

}  // namespace

void* createInferBuilder_INTERNAL(void* logger, int32_t version) noexcept {
    static void* const create = dlsym(dlopen(REAL_TENSORRT, RTLD_NOW), "createInferBuilder_INTERNAL");
    void* real = reinterpret_cast<decltype(&createInferBuilder_INTERNAL)>(create)(logger, version);
    return real ? static_cast<IBuilder*>(new Builder(real)) : nullptr;
}
