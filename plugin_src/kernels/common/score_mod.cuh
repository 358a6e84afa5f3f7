// Score modification, in the layout of mask.cuh.
#pragma once

#include "kernels/common/mask.cuh"

namespace fmha {

// Applies the soft cap, if any. Returns the factor that the scores still lack.
template <int kCount>
__device__ __forceinline__ float capScores(float (&scores)[kCount], float scale, float softcap) {
  if (softcap == 0) return scale;
  const float factor = scale * ptx::reciprocal(softcap);
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] = ptx::tanh(scores[i] * factor);
  return softcap;
}

// `distance` is the position of this lane's first row less the key of its first column.
template <int kCount>
__device__ __forceinline__ void addAlibi(float (&scores)[kCount], float slope, int distance) {
  const float first = static_cast<float>(distance);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    scores[i] = fmaf(-slope, fabsf(first + (8 * halfOf(i) - columnOf(i))), scores[i]);
  }
}

// 1 / (sum + 2^sink), for a positive sum and any sink.
__device__ __forceinline__ float inverseWithSink(float sum, float sink) {
  const float shrink = ptx::exp2Subnormal(-fmaxf(sink, 0));
  return shrink * ptx::reciprocal(fmaf(sum, shrink, ptx::exp2(fminf(sink, 0))));
}

}  // namespace fmha
