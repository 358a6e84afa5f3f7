// The two arguments of the dispatcher: what to compute, and on what.
#pragma once

#include <string>

#include "kernels/common/params.h"

namespace fmha {

struct Problem {
  DType type = DType::kF16;
  AttentionShape shape;
  // Which optional inputs are present.
  bool kvLengths = false;
  bool keyMask = false;
  bool packedMask = false;
  bool bias = false;
  bool alibi = false;
  bool sinks = false;
  bool offsets = false;
  bool lse = false;
  bool paged = false;
  bool treeMask = false;
  bool latent = false;  // V is the first columns of K
};

struct Device {
  int sm = 0;  // 90 for compute capability 9.0
  int multiprocessors = 0;
  int sharedPerBlock = 0;  // bytes, with opt-in
  int sharedPerMultiprocessor = 0;
  int64_t l2Bytes = 0;
};

// A typical GPU of this SM, for questions asked without one. Throws Error below SM 75.
Device typicalDevice(int sm);

const char* nameOf(DType type);
std::string describe(const Problem& problem);

}  // namespace fmha
