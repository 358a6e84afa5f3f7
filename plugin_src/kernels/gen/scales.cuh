// Reads the scales of the quantised forms.
#pragma once

#include "kernels/gen/pipeline.cuh"
#include "kernels/ptx/widening.cuh"

namespace fmha::gen {

// A widened K or V is the cache's value over this.
constexpr float kShortfall = kTile.kvType == DType::kE2M1 ? ptx::kE2M1Shortfall : 1;

__device__ __forceinline__ float scaleAt(const float* scale) {
  return scale != nullptr ? __ldg(scale) : 1.f;
}

__device__ __forceinline__ bool quantisesQueries(const Params& params) {
  return kBlockScaled && params.sourceOfQ != DType::kInt8;
}

// One head's scales, for blocks of 2^shift out of `size`.
__device__ __forceinline__ const float* blockScalesOf(const void* scales, int size, int shift,
                                                      int batch, int heads, int head) {
  return static_cast<const float*>(scales) +
         (int64_t{batch} * heads + head) * (((size - 1) >> shift) + 1);
}

__device__ __forceinline__ const float* keyScalesOf(const Params& params,
                                                    const QueryTile& queries) {
  const AttentionShape& shape = params.shape;
  return blockScalesOf(params.buffers.scales.kBlocks, shape.kvLen, shape.blocks.kShift,
                       queries.batch, shape.kvHeads, queries.kvHead);
}

// What all of a KV tile's dot products lack. Kernels with score modification apply K's block scales
// key by key, and the others run only where a KV tile lies within one block.
__device__ __forceinline__ float kvTileScale(const Params& params, const QueryTile& queries,
                                             int firstKey) {
  const ScaleBuffers& scales = params.buffers.scales;
  float scale = kTile.scoreMod ? params.shape.scale : params.scaleLog2;
  scale *= scaleAt(scales.q) * scaleAt(scales.k) * kShortfall;
  if (kBlockScaled && !kTile.scoreMod && firstKey < queries.kvLen) {
    scale *= __ldg(keyScalesOf(params, queries) + (firstKey >> params.shape.blocks.kShift));
  }
  return scale;
}

// A hidden score is -inf, which a scale of zero must not turn into NaN. A negative scale would turn
// the maximum into the minimum, so it does give NaN.
__device__ __forceinline__ float keptPositive(float scale) {
  return scale >= 0 ? fmaxf(scale, 1e-30f) : __uint_as_float(0x7fffffff);
}

}  // namespace fmha::gen
