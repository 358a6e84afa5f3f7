// The argument of kv_append.cu.
#pragma once

#include "kernels/common/params.h"

namespace fmha {

constexpr int kAppendThreads = 256;

// A thread copies 16 bytes at a time, or quantises this many values.
constexpr int kAppendChunk = kFp4Block;

// The new tokens of K or of V, and the cache that takes them. Strides count bytes.
struct AppendPart {
  const uint8_t* tokens = nullptr;
  uint8_t* cache = nullptr;
  uint8_t* blockScales = nullptr;  // of an E2M1 cache
  Strides from, to, toScales;
  const float* deviceScale = nullptr;  // a further factor of `scale`
  float scale = 1;
  int32_t chunks = 0;  // of one head of one token
};

struct AppendParams {
  AppendPart k, v;
  const int32_t* kvLengths = nullptr;
  const int32_t* pageTable = nullptr;
  const int32_t* qOffsets = nullptr;
  int32_t batch = 0;
  int32_t tokens = 0;  // new ones: of each sequence, or with offsets of all
  int32_t heads = 0;
  int32_t capacity = 0;  // of one sequence
  DType tokenType = DType::kF16, cacheType = DType::kF16;
  Paging paging;
};

}  // namespace fmha
