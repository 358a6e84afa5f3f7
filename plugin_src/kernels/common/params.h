// What every attention kernel is told about its problem. Plain data, shared by host and device.
// The meaning of each option is in docs/operators.md.
#pragma once

#include <cstdint>

#include "kernels/common/divisor.h"
#include "kernels/ptx/dtype.h"

#ifdef __CUDACC__
#define FMHA_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FMHA_HOST_DEVICE inline
#endif

namespace fmha {

FMHA_HOST_DEVICE constexpr bool is16Bit(DType type) {
  return type == DType::kF16 || type == DType::kBF16;
}

// Of a stored element, which is what strides count. One of E2M1 is a byte with two values.
FMHA_HOST_DEVICE constexpr int sizeOf(DType type) {
  return type == DType::kF32 ? 4 : is16Bit(type) ? 2 : 1;
}

FMHA_HOST_DEVICE constexpr int rowBytesOf(DType type, int values) {
  return type == DType::kE2M1 ? values / 2 : values * sizeOf(type);
}

// This many neighbours in a row of E2M1 share one E4M3 scale.
constexpr int kFp4Block = 16;

template <typename Int>
FMHA_HOST_DEVICE constexpr Int ceilDiv(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

// In elements. The innermost axis is contiguous.
struct Strides {
  int64_t batch = 0;
  int64_t head = 0;
  int64_t token = 0;
};

// Lengths and window sizes stay below this, so sums of a few of them fit in 32 bits.
constexpr int32_t kMaxLength = 1 << 29;

// In keys, for probabilities of this type: see carry.cuh. It keeps the loss near their rounding.
FMHA_HOST_DEVICE constexpr int accumulationInterval(DType type) {
  return type == DType::kBF16 ? 1 << 16 : 1 << 14;
}

// On the fly, each whole run of this many keys of V is stored as kernels/gen/transpose.cuh would
// turn it. The rest is left as it is, so that V takes no more workspace.
constexpr int kTransposedKeys = 128;

// FmhaPackMask's format.
constexpr int kMaskWordBits = 32;
constexpr int kMaskTile = 64;
enum MaskTileState : int32_t { kTileHidden = 0, kTileMixed = 1, kTileVisible = 2 };

// The tokens of a page are a multiple of this, so an aligned group of them lies in one page.
constexpr int kPageUnit = 8;

// Of a paged cache. Its batch stride is that of pages, and its token stride holds within one.
struct Paging {
  Divisor tokens;           // of one page
  int32_t pages = 0;        // in the pool
  int32_t perSequence = 0;  // the page table's width
};

// Where the scales of blocks lie. For E2M1, `token` is the stride of their rows. For INT8 Q and K
// the tensors are contiguous, and a block is 2^shift tokens of Q or K, or columns of V.
struct BlockLayout {
  Strides k, v, out;
  int32_t qShift = 0, kShift = 0, vShift = 0;
};

// Everything that is known from shapes and attributes.
struct AttentionShape {
  int32_t batch = 0;
  int32_t qLen = 0;   // with offsets: the tokens of all sequences
  int32_t kvLen = 0;  // likewise; with pages: the tokens that a row of the table can name
  int32_t heads = 0;
  int32_t kvHeads = 0;
  int32_t headSize = 0;
  int32_t vHeadSize = 0;

  int32_t bottomRight = 1;
  int32_t windowLeft = -1;   // -1: no limit
  int32_t windowRight = -1;  // -1: no limit; causal is 0
  int32_t chunkSize = 0;

  float scale = 1;  // includes the attributes q_scale and k_scale
  float softcap = 0;
  float probScale = 0;
  float outScale = 1;  // includes the attribute v_scale
  DType biasType = DType::kF32;
  DType outType = DType::kF16;

  Strides q, k, v, out;
  // A broadcast axis has stride 0. For the mask tiles, a `token` is kMaskTile queries.
  Strides bias, maskBits, maskTiles;
  int64_t biasKeyStride = 1;
  int64_t keyMaskBatchStride = 0;
  int64_t treeMaskBatchStride = 0;
  Paging paging;
  BlockLayout blocks;
  // The bias's own lengths, along the axes that it does not broadcast.
  int32_t biasQueries = kMaxLength, biasKeys = kMaxLength;
  // With offsets, a sequence with fewer or more queries is left to another launch.
  int32_t leastQueries = 0, mostQueries = kMaxLength;
};

// Only problems with E4M3 or E2M1 values have any of these.
struct ScaleBuffers {
  const float *q = nullptr, *k = nullptr;    // one value each, a further factor of `scale`
  const float *v = nullptr, *out = nullptr;  // likewise, of `outScale`
  const void *qBlocks = nullptr, *kBlocks = nullptr, *vBlocks = nullptr;
  uint8_t* outBlocks = nullptr;
};

// Device addresses; an absent input is null. q, k, v and out are 16-byte aligned. For a packed
// input, q, k and v point at their own parts.
struct AttentionBuffers {
  const void* q = nullptr;
  const void* k = nullptr;
  const void* v = nullptr;
  void* out = nullptr;
  float* lse = nullptr;
  const int32_t* kvLengths = nullptr;
  const int32_t* keyMask = nullptr;
  const uint32_t* maskBits = nullptr;
  const int32_t* maskTiles = nullptr;
  const void* bias = nullptr;
  const float* alibiSlopes = nullptr;
  const float* sinks = nullptr;
  const int32_t* qOffsets = nullptr;
  const int32_t* kvOffsets = nullptr;  // set whenever qOffsets is, unless the keys are paged
  const int32_t* pageTable = nullptr;
  const uint32_t* treeMask = nullptr;
  void* workspace = nullptr;
  ScaleBuffers scales;
};

constexpr int kPackMaskThreads = 256;

// The mask is [matrices, rows, keys], contiguous.
struct PackMaskParams {
  const int32_t* mask = nullptr;
  uint32_t* bits = nullptr;
  int32_t* tiles = nullptr;
  int64_t matrices = 0;
  int32_t rows = 0;
  int32_t keys = 0;
};

}  // namespace fmha
