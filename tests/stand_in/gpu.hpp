// The simulated GPU that the stand-in's driver and runtime share. docs/testing.md describes both.
#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace stand_in {

// Microseconds on the virtual clock. Tests expect these figures.
constexpr double KERNEL = 20, FALLBACK_KERNEL = 200, DETAILED_PROFILING = 7, COPY = 5;
constexpr double HOST_WAIT = 50, ALLOCATION = 1000, CUPTI_CALL = 10000;

struct Work {
    double duration;
    // The memory and objects that must stay alive until it has run.
    std::vector<const void*> uses;
    std::function<void()> run;
};

// Every entry point holds this.
std::unique_lock<std::recursive_mutex> lock();
// Ends the process, for what the headers forbid or leave undefined.
[[noreturn]] void violation(const std::string& what);
inline void require(bool holds, const std::string& what) { holds ? void() : violation(what); }
// Appends a line to the file in STAND_IN_LOG.
void log(const std::string& event);
// STAND_IN_FAIL=NAME:N makes the Nth call of that name fail, and NAME alone every call.
bool fails(const std::string& call);

// The compute capability of each GPU: STAND_IN_GPUS, narrowed by CUDA_VISIBLE_DEVICES.
const std::vector<int>& gpus();
int current_gpu();
// Work runs only when the host waits for it, so that a missing wait gives wrong results.
void queue(CUstream stream, Work work);
void wait(CUstream stream);
bool is_in_use(const void* start, size_t size = 1);
bool is_capturing(CUstream stream);
// If the stream is being captured, spoils the capture and returns true.
bool spoil_capture(CUstream stream);
// The bytes behind a device address, which the host cannot dereference itself.
char* device_bytes(const void* address, size_t size);

// Objects that are still alive when the process ends are a violation.
struct Counted {
    Counted();
    Counted(const Counted&) = delete;
    ~Counted();
};

}  // namespace stand_in
