// A libcuda.so.1 for machines without a GPU. It has two H100s whose memory is the CPU's, runs no
// kernel, records what is asked of it, and refuses what the real one refuses: a handle of another
// context, and allocating or waiting while a graph is captured.
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int kInvalidContext = 201, kInvalidHandle = 400, kLaunchFailed = 719;
constexpr int kInvalidValue = 1, kInvalidImage = 200;
constexpr int kCaptureUnsupported = 900, kRelaxedCapture = 2;
constexpr size_t kArgumentBytes = 1536;

struct Context {
  int device;
  unsigned long long id;
};

struct Function {
  unsigned long long context;
  std::string name;
};

struct Allocation {
  size_t bytes;
  bool cleared;  // only the kernels' counters are
};

struct LaunchConfig {
  unsigned grid[3], block[3], sharedBytes;
  void* stream;
  void* attributes;
  unsigned attributeCount;
};

std::mutex mutex;
Context primaries[] = {{0, 1}, {1, 2}};
std::deque<Function> functions;
std::map<uintptr_t, Allocation> allocations;
std::string calls;
void* capturedStream = nullptr;
bool launchesFail = false, loadsFail = false;
int sm = 90;
int cudaVersion = 13000;
std::atomic<int> tensorMaps = 0;
thread_local std::vector<Context*> stack{nullptr};
thread_local int captureMode = 0;

template <typename Action>
int record(const char* function, Action action) {
  const std::lock_guard lock(mutex);
  if (stack.back() == nullptr) return kInvalidContext;
  if (capturedStream != nullptr && captureMode != kRelaxedCapture) return kCaptureUnsupported;
  calls += std::string(R"({"call":")") + function + "\"}\n";
  action();
  return 0;
}

// The first address in a kernel's argument that lies among the counters, or 0.
uintptr_t counterIn(const void* argument) {
  for (size_t offset = 0; offset < kArgumentBytes; offset += sizeof(uintptr_t)) {
    uintptr_t word;
    std::memcpy(&word, static_cast<const char*>(argument) + offset, sizeof word);
    for (const auto& [start, allocation] : allocations) {
      if (allocation.cleared && word - start < allocation.bytes) return word;
    }
  }
  return 0;
}

int launch(const Function* function, const LaunchConfig& config, void** arguments) {
  const std::lock_guard lock(mutex);
  if (stack.back() == nullptr || function->context != stack.back()->id) return kInvalidHandle;
  if (launchesFail) return kLaunchFailed;
  const bool isGen = function->name.find("_gen_") != std::string::npos;
  calls += R"({"call":"launch","context":)" + std::to_string(function->context) + R"(,"stream":)" +
           std::to_string(reinterpret_cast<uintptr_t>(config.stream)) + R"(,"kernel":")" +
           function->name + R"(","attributes":)" + std::to_string(config.attributeCount) +
           R"(,"counter":)" + std::to_string(isGen ? counterIn(arguments[0]) : 0) + "}\n";
  return 0;
}

template <typename Value>
int give(Value* place, Value value) {
  *place = value;
  return 0;
}

}  // namespace

extern "C" {

// The tests' controls.

const char* fakeTakeCalls() {
  static std::string taken;
  const std::lock_guard lock(mutex);
  taken = std::move(calls);
  calls.clear();
  return taken.c_str();
}

int fakeAllocations() { return static_cast<int>(allocations.size()); }
int fakeTakeTensorMaps() { return tensorMaps.exchange(0); }
void fakeCapture(void* stream) { capturedStream = stream; }
void fakeFailLaunches(int fail) { launchesFail = fail; }
void fakeFailLoads(int fail) { loadsFail = fail; }

// For contexts that are made from now on.
void fakeSetSm(int value) { sm = value; }
void fakeSetCuda(int version) { cudaVersion = version; }

// As after cudaDeviceReset: a new context at the old one's address.
void fakeReset(int device) { primaries[device].id += 2; }

// The driver.

int cuGetProcAddress_v2(const char* name, void** address, int version, uint64_t, int*) {
  *address = nullptr;
  if (version > cudaVersion) return kInvalidValue;
  void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *address = dlsym(self, (std::string(name) + "_v2").c_str());
  if (*address == nullptr) *address = dlsym(self, name);
  return 0;
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return give(version, cudaVersion); }
int cuGetErrorString(int, const char** text) { return give(text, "refused"); }
int cuDeviceGetCount(int* count) { return give(count, 2); }
int cuDeviceGet(int* device, int index) { return give(device, index); }
int cuDeviceGetName(char* name, int bytes, int) { return std::snprintf(name, bytes, "Fake") < 0; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  // Multiprocessors, L2, compute capability, and shared memory per multiprocessor and per block.
  std::map<int, int> values{{16, 132},     {38, 50 << 20}, {75, sm / 10},
                            {76, sm % 10}, {81, 233472},   {97, 232448}};
  return give(value, values[attribute]);
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  return give(context, &primaries[device]);
}

int cuCtxGetCurrent(Context** context) { return give(context, stack.back()); }
int cuCtxSetCurrent(Context* context) { return give(&stack.back(), context); }
int cuCtxPushCurrent_v2(Context* context) { return give(&stack.emplace_back(), context); }

int cuCtxPopCurrent_v2(Context** context) {
  *context = stack.back();
  stack.pop_back();
  return 0;
}

int cuCtxGetDevice(int* device) {
  return stack.back() ? give(device, stack.back()->device) : kInvalidContext;
}

int cuCtxGetId(Context*, unsigned long long* id) {
  return stack.back() ? give(id, stack.back()->id) : kInvalidContext;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, captureMode);
  return 0;
}

int cuStreamIsCapturing(void* stream, int* status) {
  return give(status, int{stream != nullptr && stream == capturedStream});
}

int cuCtxSynchronize() {
  return record("synchronize", [] {});
}

int cuStreamSynchronize(void*) { return cuCtxSynchronize(); }
int cuStreamCreate(void** stream, unsigned) { return give<void*>(stream, &calls); }
int cuStreamDestroy_v2(void*) { return 0; }

// A default stream is the current context's, and an odd handle stands for one of the second GPU.
int cuStreamGetCtx(uintptr_t stream, Context** context) {
  *context = stream <= 2 ? stack.back() : &primaries[stream % 2];
  return *context ? 0 : kInvalidContext;
}

int cuEventCreate(void** event, unsigned) { return give<void*>(event, &calls); }
int cuEventRecord(void*, void*) { return 0; }
int cuEventSynchronize(void*) { return cuCtxSynchronize(); }
int cuEventElapsedTime(float* milliseconds, void*, void*) { return give(milliseconds, 1.0f); }
int cuEventDestroy_v2(void*) { return 0; }

int cuMemAlloc_v2(void** memory, size_t bytes) {
  return record("allocate", [&] {
    *memory = std::calloc(bytes, 1);
    allocations[reinterpret_cast<uintptr_t>(*memory)] = {bytes, false};
  });
}

int cuMemFree_v2(void* memory) {
  return record("free", [&] {
    allocations.erase(reinterpret_cast<uintptr_t>(memory));
    std::free(memory);
  });
}

int cuMemsetD8Async(uintptr_t memory, unsigned char, size_t, void*) {
  const std::lock_guard lock(mutex);
  if (allocations.count(memory) != 0) allocations[memory].cleared = true;
  return 0;
}

int cuMemcpyHtoD_v2(void* target, const void* source, size_t bytes) {
  return record("copy", [&] { std::memcpy(target, source, bytes); });
}

int cuMemcpyDtoH_v2(void* target, const void* source, size_t bytes) {
  return cuMemcpyHtoD_v2(target, source, bytes);
}

int cuMemcpyDtoDAsync_v2(void* target, const void* source, size_t bytes, void*) {
  if (stack.back() == nullptr) return kInvalidContext;
  std::memcpy(target, source, bytes);
  return 0;
}

int cuModuleLoadData(Context** module, const void*) {
  if (loadsFail) return kInvalidImage;
  return record("load", [&] { *module = stack.back(); });
}

int cuModuleGetFunction(Function** function, Context* module, const char* name) {
  const std::lock_guard lock(mutex);
  return give(function, &functions.emplace_back(Function{module->id, name}));
}

int cuFuncSetAttribute() { return 0; }

int cuTensorMapEncodeTiled() {
  ++tensorMaps;
  return 0;
}

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments, void**) {
  return launch(function, *config, arguments);
}

}  // extern "C"
