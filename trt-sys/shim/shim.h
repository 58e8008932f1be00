// The C interface to TensorRT's C++ API. After a change, run `cargo xtask bindings`.
//
// Enumerations cross as TensorRT's own numbers. Strings that come back belong to TensorRT.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct TrtLogger TrtLogger;
typedef struct TrtBuilder TrtBuilder;
typedef struct TrtLayer TrtLayer;
typedef struct TrtTensor TrtTensor;
typedef struct TrtEngine TrtEngine;
typedef struct TrtContext TrtContext;

typedef struct TrtDims {
    // Negative if there are none, or TensorRT could not compute them.
    int32_t rank;
    int64_t lengths[8];
} TrtDims;

typedef struct TrtWeights {
    int32_t data_type;
    const void* values;
    int64_t count;
} TrtWeights;

// The parameters of any layer. Each kind uses the fields that its TensorRT class has.
typedef struct TrtLayerParams {
    int32_t kind;
    // The layer's main enumeration: its operation, function or mode.
    int32_t operation;
    // The right operand's operation, a padding or sample mode, or a coordinate transformation.
    int32_t mode;
    int32_t data_type;
    int32_t axis;
    int32_t batch_axis;
    uint32_t axes;
    // Output channels, batch axes, k, or the width of a window or a rotation.
    int64_t count;
    int64_t groups;
    // A loop's or conditional's number.
    uint32_t region;
    float alpha;
    float beta;
    float gamma;
    int32_t rounding;
    int32_t selector;
    bool keep_dims;
    bool exclusive;
    bool reverse;
    bool align_corners;
    bool interleaved;
    bool zero_is_placeholder;
    TrtDims start;
    // A shape, or a window's size.
    TrtDims size;
    TrtDims stride;
    TrtDims dilation;
    // Padding, or the transposes around a reshape.
    TrtDims before;
    TrtDims after;
    int32_t scale_count;
    float scales[8];
    TrtWeights weights;
    TrtWeights bias;
} TrtLayerParams;

typedef struct TrtTensorInfo {
    const char* name;
    int32_t data_type;
    TrtDims dims;
} TrtTensorInfo;

typedef struct TrtShapeRange {
    const char* input;
    TrtDims min;
    TrtDims opt;
    TrtDims max;
    // For an input that decides shapes, its least, usual and greatest elements. Otherwise null.
    const int64_t* values[3];
    int32_t value_count;
} TrtShapeRange;

// Callbacks may come from any thread, and must not unwind.
typedef void (*TrtMessageCallback)(void* context, int32_t code, const char* message);

// Takes the next part of some output. False stops it.
typedef bool (*TrtWriteCallback)(void* context, const void* bytes, size_t count);
typedef void (*TrtLayerTimeCallback)(void* context, const char* layer, float milliseconds);
// Returns device memory of at least this size for an output whose shape depends on data, or zero.
typedef uint64_t (*TrtAllocateCallback)(void* context, const char* output, uint64_t size);

typedef struct TrtBuild {
    bool tf32;
    int32_t profiling_verbosity;
    // A mask of the tactic sources to turn off.
    uint32_t excluded_tactics;
    // Unless `save_timing_cache` is null, the build starts from these bytes, and passes it the new ones.
    const void* timing_cache;
    size_t timing_cache_size;
    TrtWriteCallback save_timing_cache;
    // Compute capabilities, for TensorRT-RTX.
    const int32_t* targets;
    int32_t target_count;
    int32_t threads;
    // Each of these two is negative for TensorRT's default.
    int64_t workspace_bytes;
    int32_t optimization_level;
    // `range_count` of them for each profile.
    const TrtShapeRange* ranges;
    size_t range_count;
    size_t profile_count;
    void* context;
    void (*phase_start)(void* context, const char* phase, const char* parent, int32_t steps);
    // False cancels the build.
    bool (*step_complete)(void* context, const char* phase, int32_t step);
    void (*phase_finish)(void* context, const char* phase);
    TrtWriteCallback write;
} TrtBuild;

typedef enum TrtBuildStatus { TRT_BUILT, TRT_NOT_BUILT, TRT_UNUSABLE_TIMING_CACHE } TrtBuildStatus;

typedef struct TrtContextOptions {
    // These two count on TensorRT-RTX only.
    bool cuda_graph;
    bool specialize_eagerly;
    bool detailed_markers;
    void* context;
    TrtMessageCallback error;
    TrtAllocateCallback allocate;
    // May be null.
    TrtLayerTimeCallback layer_time;
} TrtContextOptions;

// An input or output of an engine.
typedef struct TrtPort {
    TrtTensorInfo info;
    bool is_input;
    bool on_host;
} TrtPort;

typedef enum TrtList { TRT_INPUTS, TRT_OUTPUTS } TrtList;

typedef struct TrtApi {
    // A logger is never freed, since TensorRT may keep it as its global one.
    TrtLogger* (*create_logger)(TrtMessageCallback log, void* context);
    // A builder and its network. `factory` is the library's createInferBuilder_INTERNAL.
    TrtBuilder* (*create_builder)(void* factory, TrtLogger* logger, TrtMessageCallback error, void* context);
    void (*destroy_builder)(TrtBuilder* builder);

    void (*name_network)(TrtBuilder* builder, const char* name);
    TrtTensor* (*add_input)(TrtBuilder* builder, const TrtTensorInfo* info);
    void (*name_dimension)(TrtTensor* input, int32_t axis, const char* name);
    void (*mark_output)(TrtBuilder* builder, TrtTensor* tensor, const char* name);
    // Null if TensorRT refuses the layer, or a required input is null. Weights with a count and no values are a
    // placeholder. It is named after the end of `name` from its last `#`, with `.0`, or `.1` for a bias.
    TrtLayer* (*add_layer)(
        TrtBuilder* builder, const TrtLayerParams* params, TrtTensor* const* inputs, int32_t count, const char* name,
        const char* metadata);
    void (*set_input)(TrtLayer* layer, int32_t index, TrtTensor* tensor);
    TrtBuildStatus (*build)(TrtBuilder* builder, const TrtBuild* build);

    // These five read a network back. They are null unless the crate has the feature `oracle`.
    int32_t (*layer_count)(TrtBuilder* builder);
    TrtLayer* (*layer)(TrtBuilder* builder, int32_t index);
    const char* (*layer_name)(TrtLayer* layer);
    // Sets the fields that the layer uses. False if the shim does not know its kind.
    bool (*read_layer)(TrtBuilder* builder, TrtLayer* layer, TrtLayerParams* params);
    // These two list a layer's tensors, or the network's if `layer` is null.
    int32_t (*tensor_count)(TrtBuilder* builder, TrtLayer* layer, TrtList list);
    TrtTensor* (*tensor)(TrtBuilder* builder, TrtLayer* layer, TrtList list, int32_t index);
    TrtTensorInfo (*tensor_info)(TrtTensor* tensor);
    // Fills the network with NVIDIA's parser. Null unless the crate has the feature `oracle`.
    bool (*parse_onnx)(TrtBuilder* builder, void* factory, TrtLogger* logger, const char* path);

    // `factory` is createInferRuntime_INTERNAL. `invalidity` gets TensorRT-RTX's reasons, as a mask.
    TrtEngine* (*load_engine)(
        void* factory, TrtLogger* logger, TrtMessageCallback error, void* context, const void* plan, size_t size,
        uint64_t* invalidity);
    void (*destroy_engine)(TrtEngine* engine);
    const char* (*engine_name)(TrtEngine* engine);
    int32_t (*port_count)(TrtEngine* engine);
    TrtPort (*port)(TrtEngine* engine, int32_t index);
    int32_t (*profile_count)(TrtEngine* engine);
    TrtShapeRange (*input_range)(TrtEngine* engine, const char* name, int32_t profile);
    // Negative if TensorRT does not know.
    int64_t (*weight_bytes)(TrtEngine* engine);
    int64_t (*activation_bytes)(TrtEngine* engine);
    // The engine inspector's JSON, or else its line for each layer.
    bool (*describe_engine)(TrtEngine* engine, bool as_json, TrtWriteCallback write, void* context);
    // Both are false on TensorRT 11, which has no runtime cache.
    bool (*load_runtime_cache)(TrtEngine* engine, const void* bytes, size_t size);
    bool (*save_runtime_cache)(TrtEngine* engine, TrtWriteCallback write, void* context);

    TrtContext* (*create_context)(TrtEngine* engine, const TrtContextOptions* options);
    void (*destroy_context)(TrtContext* context);
    bool (*use_profile)(TrtContext* context, int32_t profile, void* stream);
    bool (*set_input_shape)(TrtContext* context, const char* name, const TrtDims* shape);
    // A dimension that depends on data is -1 until the engine has run.
    TrtDims (*output_shape)(TrtContext* context, const char* name);
    int64_t (*max_output_bytes)(TrtContext* context, const char* name);
    bool (*bind)(TrtContext* context, const char* name, uint64_t address);
    // From now on, the output's memory comes from `allocate`, in each call.
    bool (*use_allocator)(TrtContext* context, const char* name);
    bool (*enqueue)(TrtContext* context, void* stream);
    // `factory` is createInferRefitter_INTERNAL.
    bool (*refit)(
        TrtEngine* engine, void* factory, TrtLogger* logger, const char* const* names, const TrtWeights* weights,
        size_t count);
} TrtApi;

const TrtApi* trtforge_api_rtx(void);
const TrtApi* trtforge_api_enterprise(void);

#ifdef __cplusplus
}
#endif
