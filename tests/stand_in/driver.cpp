// The calls of libcuda and libcupti that trtforge makes, on host memory and a virtual clock.

#include <cupti_activity.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <utility>

#include "gpu.hpp"

using namespace stand_in;

struct CUctx_st { int references = 0; };
struct CUgraph_st : Counted {
    std::vector<Work> work;
    bool is_spoiled = false;
    // The streams that events have drawn into the capture, and that it has not waited for since.
    std::set<CUstream> unjoined;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st : Counted {
    int gpu = current_gpu();
    // Each with the host's time at which it was queued.
    std::deque<std::pair<double, Work>> pending;
    CUgraph capture = nullptr;
};
struct CUevent_st : Counted { unsigned flags; CUstream stream = nullptr; std::shared_ptr<double> time; CUgraph capture = nullptr; };

namespace {

struct Allocation : Counted { size_t size; int gpu; };

// Makes an address non-canonical, so that the host faults on it.
constexpr uintptr_t DEVICE_BIT = uintptr_t{1} << 62;
constexpr int PINNED = -1;

struct State {
    std::recursive_mutex mutex;
    bool is_initialised = false;
    double host_time = 0, gpu_time = 0;
    int live_objects = 0;
    CUctx_st contexts[8];
    std::set<CUstream> streams;
    std::map<uintptr_t, Allocation> allocations;
    std::map<std::string, int> calls;
}& state = *new State;
thread_local CUcontext current = nullptr;
thread_local bool has_begun_capture = false;

std::string variable(const char* name, const char* otherwise) { return getenv(name) ? getenv(name) : otherwise; }

std::vector<int> numbers(const std::string& list) {
    std::vector<int> result;
    std::istringstream text(list);
    for (std::string item; getline(text, item, ',');) result.push_back(stoi(item));
    return result;
}

__attribute__((destructor)) void check_for_leaks() {
    require(state.live_objects == 0, std::to_string(state.live_objects) + " objects were never destroyed");
}

CUstream_st& checked(CUstream stream) {
    require(state.streams.count(stream), "a stream is the default one, or is destroyed");
    require(stream->gpu == current_gpu(), "a stream is of another context than the current one");
    return *stream;
}

uintptr_t allocate(size_t size, int gpu) {
    require(size > 0 && !has_begun_capture, "an allocation is empty, or is made during a capture");
    state.host_time += ALLOCATION;
    // It has the 256-byte alignment that CUDA promises and no more, and is not zeroed.
    char* start = static_cast<char*>(memset(aligned_alloc(512, (size / 512 + 2) * 512), 0xab, size + 256)) + 256;
    const uintptr_t address = uintptr_t(start) | (gpu == PINNED ? 0 : DEVICE_BIT);
    state.allocations[address].size = size;
    state.allocations[address].gpu = gpu;
    return address;
}

void release(uintptr_t address, int gpu) {
    const auto found = state.allocations.find(address);
    require(found != state.allocations.end() && found->second.gpu == gpu, "memory is freed twice, or in another context");
    require(!is_in_use((void*)address, found->second.size), "memory is freed while queued work uses it");
    state.allocations.erase(found);
    free((char*)(address & ~DEVICE_BIT) - 256);
}

}  // namespace

namespace stand_in {

Counted::Counted() { lock(), ++state.live_objects; }
Counted::~Counted() { lock(), --state.live_objects; }
std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(state.mutex); }

void violation(const std::string& what) {
    fprintf(stderr, "stand-in: %s\n", what.c_str());
    _exit(70);
}

void log(const std::string& event) {
    if (const char* path = getenv("STAND_IN_LOG")) std::ofstream(path, std::ios::app) << event << '\n';
}

bool fails(const std::string& call) {
    const std::string wanted = variable("STAND_IN_FAIL", "");
    const bool is_chosen = wanted == call + ":" + std::to_string(++state.calls[call]) || wanted == call;
    if (is_chosen) log("failed " + call);
    return is_chosen;
}

const std::vector<int>& gpus() {
    static const auto& visible = *new std::vector<int>([] {
        const auto all = numbers(variable("STAND_IN_GPUS", "89"));
        auto chosen = numbers(variable("CUDA_VISIBLE_DEVICES", ""));
        for (int& gpu : chosen) gpu = all.at(gpu);
        return getenv("CUDA_VISIBLE_DEVICES") ? chosen : all;
    }());
    return visible;
}

int current_gpu() {
    require(current && current->references > 0, "no live context is current on this thread");
    return current - state.contexts;
}

void queue(CUstream stream, Work work) {
    if (checked(stream).capture) stream->capture->work.push_back(work);
    else stream->pending.emplace_back(state.host_time, work);
}

// Runs a stream's work, or only as far as the event that has this time.
static void run_pending(CUstream stream, const double* event_time) {
    while (!stream->pending.empty() && !(event_time && *event_time >= 0)) {
        const auto [queued_at, work] = std::move(stream->pending.front());
        stream->pending.pop_front();
        state.gpu_time = std::max(state.gpu_time, queued_at) + work.duration;
        work.run();
        state.host_time = std::max(state.host_time, state.gpu_time + HOST_WAIT);
    }
}

void wait(CUstream stream) {
    require(!checked(stream).capture && !has_begun_capture, "the host waits during a capture");
    run_pending(stream, nullptr);
}

bool is_in_use(const void* start, size_t size) {
    for (CUstream stream : state.streams)
        for (auto& [_, work] : stream->pending)
            for (const void* used : work.uses)
                if (uintptr_t(used) - uintptr_t(start) < size) return true;
    return false;
}

bool is_capturing(CUstream stream) { return checked(stream).capture; }
bool spoil_capture(CUstream stream) { return checked(stream).capture && (stream->capture->is_spoiled = true); }

char* device_bytes(const void* address, size_t size) {
    auto found = state.allocations.upper_bound(uintptr_t(address));
    require(found != state.allocations.begin() && (--found)->second.gpu == current_gpu(), "an address is not on this GPU");
    require(uintptr_t(address) + size <= found->first + found->second.size, "an access exceeds its allocation");
    return (char*)(uintptr_t(address) & ~DEVICE_BIT);
}

}  // namespace stand_in

// Defines a call of cuda.h, whose declaration the compiler then checks. A failure is injected only
// into those that can run out of memory.
#define CALL(name, parameters, ...) \
    CUresult name parameters { \
        const auto held = lock(); \
        require(state.is_initialised, #name " is called before cuInit"); \
        __VA_ARGS__; \
        return CUDA_SUCCESS; \
    }
#define MAY_FAIL(name, parameters, ...) CALL(name, parameters, if (fails(#name)) return CUDA_ERROR_OUT_OF_MEMORY; __VA_ARGS__)

CUresult cuDriverGetVersion(int* version) { return *version = stoi(variable("STAND_IN_CUDA", "12090")), CUDA_SUCCESS; }
CUresult cuInit(unsigned) { return (state.is_initialised = !gpus().empty()) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CALL(cuDeviceGetCount, (int* count), *count = gpus().size())
CALL(cuDeviceGet, (CUdevice* device, int number), *device = number; gpus().at(number))
CALL(cuDeviceGetName, (char* name, int size, CUdevice), snprintf(name, size, "Stand-in"))
CALL(cuDeviceTotalMem, (size_t* bytes, CUdevice), *bytes = size_t{8} << 30)
CALL(cuDeviceGetAttribute, (int* value, CUdevice_attribute attribute, CUdevice device),
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? gpus().at(device) / 10
        : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? gpus().at(device) % 10 : 0)

MAY_FAIL(cuDevicePrimaryCtxRetain, (CUcontext* context, CUdevice device), ++(*context = &state.contexts[device])->references)
CALL(cuDevicePrimaryCtxRelease, (CUdevice device), require(state.contexts[device].references-- > 0, "a context is released twice"))
CALL(cuCtxGetCurrent, (CUcontext* context), *context = current)
CALL(cuCtxSetCurrent, (CUcontext context), current = context)
CALL(cuCtxSynchronize, (), for (CUstream stream : state.streams) if (stream->gpu == current_gpu()) wait(stream))

MAY_FAIL(cuMemAlloc, (CUdeviceptr* address, size_t size), *address = allocate(size, current_gpu()))
CALL(cuMemFree, (CUdeviceptr address), release(address, current_gpu()))
MAY_FAIL(cuMemHostAlloc, (void** address, size_t size, unsigned), current_gpu(); *address = (void*)allocate(size, PINNED))
CALL(cuMemFreeHost, (void* address), current_gpu(); release(uintptr_t(address), PINNED))
MAY_FAIL(cuMemcpyHtoDAsync, (CUdeviceptr to, const void* from, size_t size, CUstream stream),
    log("uploaded " + std::to_string(size));
    queue(stream, {COPY, {(void*)to, from}, [=] { memcpy(device_bytes((void*)to, size), from, size); }}))
MAY_FAIL(cuMemcpyDtoHAsync, (void* to, CUdeviceptr from, size_t size, CUstream stream),
    log("downloaded " + std::to_string(size));
    queue(stream, {COPY, {to, (void*)from}, [=] { memcpy(to, device_bytes((void*)from, size), size); }}))
MAY_FAIL(cuMemcpyDtoDAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream),
    log("copied on the GPU");
    queue(stream, {COPY, {(void*)to, (void*)from}, [=] { memcpy(device_bytes((void*)to, size), device_bytes((void*)from, size), size); }}))
MAY_FAIL(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t size, CUstream stream),
    queue(stream, {COPY, {(void*)to}, [=] { memset(device_bytes((void*)to, size), value, size); }}))

MAY_FAIL(cuStreamCreate, (CUstream* stream, unsigned), state.streams.insert(*stream = new CUstream_st))
CALL(cuStreamSynchronize, (CUstream stream), wait(stream))
CALL(cuStreamDestroy, (CUstream stream), wait(stream); state.streams.erase(stream); delete stream)

MAY_FAIL(cuEventCreate, (CUevent* event, unsigned flags), current_gpu(); (*event = new CUevent_st)->flags = flags)
CALL(cuEventDestroy, (CUevent event), delete event)
CALL(cuEventRecord, (CUevent event, CUstream stream),
    event->stream = stream;
    if ((event->capture = checked(stream).capture)) return CUDA_SUCCESS;
    queue(stream, {0, {}, [time = event->time = std::make_shared<double>(-1)] { *time = state.gpu_time; }}))
CALL(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned),
    require(event->capture || !checked(stream).capture, "a capture waits for work outside it");
    if (event->capture) {
        if (event->capture->unjoined.erase(event->stream) == 0) event->capture->unjoined.insert(stream);
        return checked(stream).capture = event->capture, CUDA_SUCCESS;
    }
    queue(stream, {0, {}, [other = event->stream, time = event->time] { if (*time < 0) run_pending(other, time.get()); }}))
CALL(cuEventSynchronize, (CUevent event),
    if (event->time && *event->time < 0 && event->flags & CU_EVENT_BLOCKING_SYNC) log("slept");
    if (event->time && *event->time < 0) wait(event->stream))
CALL(cuEventElapsedTime, (float* milliseconds, CUevent start, CUevent end),
    if (!start->time || !end->time || (start->flags | end->flags) & CU_EVENT_DISABLE_TIMING) return CUDA_ERROR_INVALID_HANDLE;
    if (*start->time < 0 || *end->time < 0) return CUDA_ERROR_NOT_READY;
    *milliseconds = (*end->time - *start->time) / 1e3)

MAY_FAIL(cuStreamBeginCapture, (CUstream stream, CUstreamCaptureMode),
    require(!checked(stream).capture, "a stream is captured twice");
    stream->capture = new CUgraph_st, has_begun_capture = true)
CALL(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus* status),
    *status = checked(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE)
CALL(cuStreamEndCapture, (CUstream stream, CUgraph* graph),
    require(checked(stream).capture && std::exchange(has_begun_capture, false), "this thread began no capture");
    *graph = stream->capture;
    require((*graph)->unjoined.empty(), "a capture ends before it has waited for all its streams");
    for (CUstream other : state.streams) if (other->capture == *graph) other->capture = nullptr;
    if ((*graph)->is_spoiled) return delete std::exchange(*graph, nullptr), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
MAY_FAIL(cuGraphInstantiateWithFlags, (CUgraphExec* executable, CUgraph graph, unsigned long long),
    (*executable = new CUgraphExec_st)->work = graph->work)
CALL(cuGraphLaunch, (CUgraphExec executable, CUstream stream), log("graph"); for (auto& work : executable->work) queue(stream, work))
CALL(cuGraphExecDestroy, (CUgraphExec executable), delete executable)
CALL(cuGraphDestroy, (CUgraph graph), delete graph)

// CUPTI records nothing here. It only takes time to start and to flush.
#define CUPTI(name, parameters, ...) CUptiResult name parameters { const auto held = lock(); __VA_ARGS__; return CUPTI_SUCCESS; }
CUPTI(cuptiActivityRegisterCallbacks, (CUpti_BuffersCallbackRequestFunc, CUpti_BuffersCallbackCompleteFunc))
CUPTI(cuptiActivityEnable, (CUpti_ActivityKind), state.host_time += CUPTI_CALL)
CUPTI(cuptiActivityDisable, (CUpti_ActivityKind))
CUPTI(cuptiActivityFlushAll, (uint32_t), state.host_time += CUPTI_CALL)
CUPTI(cuptiActivityGetNextRecord, (uint8_t*, size_t, CUpti_Activity**), return CUPTI_ERROR_MAX_LIMIT_REACHED)
CUPTI(cuptiActivityGetNumDroppedRecords, (CUcontext, uint32_t, size_t* dropped), *dropped = 0)
CUPTI(cuptiGetTimestamp, (uint64_t* nanoseconds), *nanoseconds = state.host_time * 1e3)
CUPTI(cuptiGetCallbackName, (CUpti_CallbackDomain, uint32_t, const char**))
CUPTI(cuptiGetResultString, (CUptiResult, const char**))
