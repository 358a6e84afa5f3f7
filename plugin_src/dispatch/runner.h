// Runs problems on the current CUDA context, or without one on the stream's. Every method throws
// Error on failure.
#pragma once

#include <memory>

#include "dispatch/problem.h"
#include "dispatch/variant.h"
#include "kernels/common/kv_append.h"

namespace fmha {

// Serves one execution context: its calls never overlap. Constructing one touches no GPU.
// It reads the TRT_FMHA_* variables once.
class AttentionRunner {
 public:
  AttentionRunner();
  ~AttentionRunner();

  // Takes the few bytes of device memory that launches need. Does nothing without a current CUDA
  // context; run() then catches up.
  void attach();

  // Plans for the problem, unless it is the previous one, and launches on `stream` (a CUstream).
  // Launches nothing when the output is empty. It is safe under graph capture.
  void run(const Problem& problem, const AttentionBuffers& buffers, void* stream);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The same for one node of FmhaPackMask or of FmhaKvAppend.
class HelperRunner {
 public:
  HelperRunner();
  ~HelperRunner();

  void run(const PackMaskParams& params, void* stream);
  void run(const AppendParams& params, void* stream);
  void run(QkvAppendParams params, void* stream);  // it fills in how the threads share the heads

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// These load the kernels that a run would need, and so fail if the GPU has none or the driver is
// too old for them. They ignore the TRT_FMHA_* variables, and do nothing without a current context.
void loadKernels(const Problem& problem);
void loadHelper(Family family);

void copyOnDevice(void* to, const void* from, size_t bytes, void* stream);

// The GPU of the current context.
Device currentDevice();

}  // namespace fmha
