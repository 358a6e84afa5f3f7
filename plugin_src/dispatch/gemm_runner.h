// Runs batched GEMMs on the current CUDA context, or without one on the stream's.
#pragma once

#include <memory>

#include "dispatch/gemm.h"

namespace fmha::gemm {

// Serves one execution context: its calls never overlap. Constructing one touches no GPU.
// It reads the TRT_FMHA_* variables once.
class Runner {
 public:
  Runner();
  ~Runner();

  // Plans for the problem, unless it is the previous one, and launches on `stream` (a CUstream).
  // It is safe under graph capture. Throws Error.
  void run(const Problem& problem, const Buffers& buffers, void* stream);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// See loadKernels() in runner.h.
void loadKernel(const Problem& problem);

}  // namespace fmha::gemm
