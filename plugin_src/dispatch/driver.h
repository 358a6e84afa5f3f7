// The CUDA driver, opened on first use so that the library loads on a machine without one.
#pragma once

#include <cuda.h>

namespace fmha {

// All of these are in CUDA 12.0, the oldest that a build may serve.
// cuda.h maps some names to versioned ones; members and symbols both follow that mapping.
#define FMHA_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent)             \
  X(cuCtxGetDevice)              \
  X(cuCtxGetId)                  \
  X(cuCtxPopCurrent)             \
  X(cuCtxPushCurrent)            \
  X(cuDeviceGetAttribute)        \
  X(cuDriverGetVersion)          \
  X(cuFuncSetAttribute)          \
  X(cuGetErrorString)            \
  X(cuLaunchKernelEx)            \
  X(cuMemAlloc)                  \
  X(cuMemcpyDtoDAsync)           \
  X(cuMemsetD8Async)             \
  X(cuModuleGetFunction)         \
  X(cuModuleLoadData)            \
  X(cuStreamCreate)              \
  X(cuStreamDestroy)             \
  X(cuStreamGetCtx)              \
  X(cuStreamSynchronize)         \
  X(cuTensorMapEncodeTiled)      \
  X(cuThreadExchangeStreamCaptureMode)

struct Driver {
#define FMHA_DECLARE(name) decltype(&::name) name = nullptr;
  FMHA_DRIVER_FUNCTIONS(FMHA_DECLARE)
#undef FMHA_DECLARE
};

// Throws Error if the driver is missing or too old.
const Driver& driver();

// Whether there is a driver, of whatever age, and this thread has a context.
bool hasCurrentContext();

// Throws Error unless `result` is success. `action` completes "could not ...".
void check(CUresult result, const char* action);

// While it lives, a thread without a context has that of `stream`. One that has a context keeps it.
class StreamContext {
 public:
  explicit StreamContext(void* stream);
  ~StreamContext();
  StreamContext(const StreamContext&) = delete;
  StreamContext& operator=(const StreamContext&) = delete;

 private:
  CUcontext pushed_ = nullptr;
};

// While it lives, this thread may load modules and allocate although a graph is being captured.
class CaptureExemption {
 public:
  CaptureExemption() { exchange_(&mode_); }
  ~CaptureExemption() { exchange_(&mode_); }
  CaptureExemption(const CaptureExemption&) = delete;
  CaptureExemption& operator=(const CaptureExemption&) = delete;

 private:
  decltype(Driver::cuThreadExchangeStreamCaptureMode) exchange_ =
      driver().cuThreadExchangeStreamCaptureMode;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace fmha
