// The argument of combine.cu.
#pragma once

#include "kernels/common/params.h"

namespace fmha {

constexpr int kCombineWarps = 4;      // of a block; each takes one row
constexpr int kMostKvSplits = 32;     // one for each lane
constexpr int kCombineColumns = 128;  // for each row of the grid

struct CombineParams {
  // [batch, splits, heads, queries, columns]. In 16 bits, they would add a rounding to the result.
  const float* partials = nullptr;
  // [batch, splits, heads, queries, 2]: a dot product, and the sum of the probabilities that have
  // it as their reference. Unlike a log-sum-exp, the pair keeps the sum's bits beside any score.
  const float* statistics = nullptr;
  const float* sinks = nullptr;
  void* out = nullptr;
  Strides outStrides;
  Divisor queries, heads;
  int32_t rows = 0;  // batch x heads x queries
  int32_t splits = 0, columns = 0;
  float scale = 1;           // of the dot products; positive
  DType type = DType::kF16;  // of the output
};

}  // namespace fmha
