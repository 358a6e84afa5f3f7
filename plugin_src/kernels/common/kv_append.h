// The arguments of kv_append.cu and qkv_append.cu.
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

inline Strides inBytes(const Strides& strides, DType type) {
  const int bytes = sizeOf(type);
  return {strides.batch * bytes, strides.head * bytes, strides.token * bytes};
}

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

FMHA_HOST_DEVICE int64_t newTokensOf(const AppendParams& params) {
  return int64_t{params.qOffsets != nullptr ? 1 : params.batch} * params.tokens;
}

// A thread of qkv_append.cu takes this many values, and a head lies within one warp.
constexpr int kQkvChunk = 8;
constexpr int kQkvMostHeadSize = 32 * kQkvChunk;
constexpr int kRotaryMultiple = 4;

struct QkvAppendParams {
  AppendParams append;
  AppendPart q;                                    // its `cache` is the output
  const float *qNorm = nullptr, *kNorm = nullptr;  // the weights of each head's RMS norm
  const float *cos = nullptr, *sin = nullptr;      // [tokens, rotarySize]
  float epsilon = 0;
  int32_t qHeads = 0;
  int32_t rotarySize = 0;
  int32_t interleaved = 0;
  int32_t wide = 0;        // the projection is FP32, and its results have the tokenType FP16
  Divisor tokens;          // as in `append`
  int32_t laneShift = 0;   // a head has 2^laneShift lanes
  Divisor blocksPerToken;  // which together take all its heads of Q, K and V
};

}  // namespace fmha
