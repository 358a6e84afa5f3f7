// Score modification and masks, for rows that differ in head as well as in token.
#pragma once

#include "kernels/common/score_mod.cuh"
#include "kernels/decode/cache.cuh"

namespace fmha::decode {

// Which of the 32 keys from `first` on are shown to a query by every mask but the key mask.
__device__ __forceinline__ uint32_t visibleBits(const Params& params, const Segment& segment,
                                                Query query, int first) {
  const AttentionShape& shape = params.shape;
  const AttentionBuffers& buffers = params.buffers;
  const Sequence& sequence = segment.sequence;
  uint32_t bits = rangeBits(
      visibleKeys(shape, query.token + diagonalOf(shape, sequence), sequence.kvLen), first);
  if (buffers.maskBits != nullptr) {
    bits &= packedBits(buffers.maskBits + offsetOf(shape.maskBits, segment, query), first,
                       sequence.kvLen);
  }
  const int older = sequence.kvLen - sequence.qLen - first;  // keys before the tree's first
  if (buffers.treeMask != nullptr && older < kMaskWordBits) {
    const uint32_t* row = buffers.treeMask + segment.batch * shape.treeMaskBatchStride +
                          int64_t{query.token} * ceilDiv(shape.qLen, kMaskWordBits);
    bits &= __funnelshift_l(~0u, packedBits(row, max(-older, 0), shape.qLen), max(older, 0));
  }
  return bits;
}

__device__ __forceinline__ float scoreScaleOf(const Params& params) {
  if (!kIsQuantised) return params.shape.scale;
  return scaleOf(params.shape.scale, params.buffers.scales.q, params.buffers.scales.k) * kShortfall;
}

// Turns dot products into final scores. Score i is of the row `row + Order::kRowStride *
// Order::half(i)` and of the key `key + Order::key(i)`.
template <typename Order, int kCount>
__device__ __forceinline__ void modifyScores(const Params& params, const Role& role,
                                             const Segment& segment, float (&scores)[kCount],
                                             float scale, int row, int key) {
  const AttentionShape& shape = params.shape;
  const AttentionBuffers& buffers = params.buffers;
  const float factor = capScores(scores, scale, shape.softcap);
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] = __fmul_rn(scores[i], factor);
  if (buffers.bias == nullptr && buffers.alibiSlopes == nullptr) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Query query = queryOf(params, role, segment, row + Order::kRowStride * half);
    if (buffers.bias != nullptr && segment.sequence.kvLen > 0) {
      const int64_t first = segment.batch * shape.bias.batch + query.head * shape.bias.head +
                            query.token * shape.bias.token;
      // With no branch between them, the loads overlap. Keys past the end are hidden afterwards.
      const int last = shape.biasKeyStride == 0 ? 0 : segment.sequence.kvLen - 1;
      const auto add = [&](const auto* bias, auto widen) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (Order::half(i) != half) continue;
          scores[i] += widen(__ldg(bias + first + min(key + Order::key(i), last)));
        }
      };
      if (shape.biasType == DType::kF32) {
        add(static_cast<const float*>(buffers.bias), [](float value) { return value; });
      } else {
        const bool isBf16 = (kIsQuantised ? shape.biasType : kType) == DType::kBF16;
        add(static_cast<const uint16_t*>(buffers.bias), [&](uint32_t bits) {
          return isBf16 ? ptx::unpack<DType::kBF16>(bits, 0) : ptx::unpack<DType::kF16>(bits, 0);
        });
      }
    }
    if (buffers.alibiSlopes != nullptr) {
      const float slope = __ldg(buffers.alibiSlopes + query.head);
      const float distance = query.token + diagonalOf(shape, segment.sequence) - key;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (Order::half(i) != half) continue;
        scores[i] = fmaf(-slope, fabsf(distance - Order::key(i)), scores[i]);
      }
    }
  }
}

}  // namespace fmha::decode
