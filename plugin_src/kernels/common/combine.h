// The argument of combine.cu.
#pragma once

#include "kernels/common/params.h"

namespace fmha {

constexpr int kCombineWarps = 4;      // of a block; each takes one row
constexpr int kMostKvSplits = 32;     // one for each lane
constexpr int kCombineColumns = 128;  // the most that a row may have

struct CombineParams {
  const void* partials = nullptr;  // [batch, splits, heads, queries, columns], of `type`
  const float* lse = nullptr;      // [batch, splits, heads, queries]
  const float* sinks = nullptr;
  void* out = nullptr;
  Strides outStrides;
  Divisor queries, heads;
  int32_t rows = 0;  // batch x heads x queries
  int32_t splits = 0, columns = 0;
  DType type = DType::kF16;
};

}  // namespace fmha
