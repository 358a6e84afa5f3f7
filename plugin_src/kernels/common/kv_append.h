// The argument of kv_append.cu.
#pragma once

#include "kernels/common/params.h"

namespace fmha {

constexpr int kAppendThreads = 256;

// The new tokens of K or of V, and the cache that takes them. Strides count 16-byte chunks.
struct AppendPart {
  const void* tokens = nullptr;
  void* cache = nullptr;
  Strides from, to;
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
  Paging paging;
};

}  // namespace fmha
