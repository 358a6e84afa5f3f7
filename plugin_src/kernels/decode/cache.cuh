// Where a group of keys lies, and how a quantised cache becomes FP16.
#pragma once

#include "kernels/decode/tile_scheduler.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/widening.cuh"

namespace fmha::decode {

constexpr bool kIsFp4 = kTile.kvType == DType::kE2M1;

// An operand is the cache's value over this. For FP4 it may be subnormal, and is still exact.
constexpr float kShortfall = kIsFp4 ? ptx::kE2M1Shortfall : kIsQuantised ? ptx::kE4M3Shortfall : 1;

// Four block scales, to two pairs.
__device__ __forceinline__ void widenBlockScales(uint32_t four, uint32_t (&pairs)[2]) {
  constexpr float kGain = ptx::kE4M3Shortfall;
  ptx::widenE4M3(four, pairs);
#pragma unroll
  for (uint32_t& pair : pairs) {
    if (kGain != 1) pair = ptx::multiplyHalves(pair, ptx::pack<DType::kF16>(kGain, kGain));
  }
}

// Eight values, in the order of ptx::widenE2M1().
__device__ __forceinline__ void widenFp4(uint32_t eight, uint32_t scales, uint32_t* pairs) {
  ptx::widenE2M1(eight, pairs);
#pragma unroll
  for (int n = 0; n < 4; ++n) pairs[n] = ptx::multiplyHalves(pairs[n], scales);
}

// K or V, with its block scales.
struct Cache {
  const void *valueTensor, *scaleTensor;
  const Strides &valueStrides, &scaleStrides;
  uint32_t size;

  static __device__ __forceinline__ Cache ofK(const Params& params) {
    const AttentionShape& shape = params.shape;
    return {params.buffers.k, params.buffers.scales.kBlocks, shape.k, shape.blocks.k,
            static_cast<uint32_t>(shape.headSize)};
  }

  // From the block's first column on.
  static __device__ __forceinline__ Cache ofV(const Params& params, const Role& role) {
    constexpr bool kInParts = !isLatent(kTile) && kTile.vHeadSize < kTile.headSize;
    static_assert(!kInParts || (!kIsQuantised && !isWide(kTile)));
    const AttentionShape& shape = params.shape;
    const int first = kInParts ? role.firstColumn : 0;
    return {static_cast<const uint16_t*>(params.buffers.v) + first, params.buffers.scales.vBlocks,
            shape.v, shape.blocks.v, static_cast<uint32_t>(shape.vHeadSize - first)};
  }

  // The rows of a key of the tensor's first group.
  __device__ __forceinline__ const char* values(uint32_t head, uint32_t key) const {
    return static_cast<const char*>(valueTensor) +
           (head * valueStrides.head + key * valueStrides.token) * sizeOf(kTile.kvType);
  }

  __device__ __forceinline__ const char* scales(uint32_t head, uint32_t key) const {
    return static_cast<const char*>(scaleTensor) + head * scaleStrides.head +
           key * scaleStrides.token;
  }
};

// The kPageUnit keys from `first` on, which lie in the page or sequence `outer`.
struct KeyGroup {
  uint32_t outer, token;
  int keysLeft;

  __device__ __forceinline__ KeyGroup(const Params& params, const Segment& segment, int outer,
                                      int first)
      : outer(outer),
        token(tokenIndexOf(params, segment, first)),
        keysLeft(segment.sequence.kvLen - first) {}

  // In bytes, from the tensor's first group.
  __device__ __forceinline__ int64_t offsetIn(const Strides& strides) const {
    return (outer * strides.batch + token * strides.token) * sizeOf(kTile.kvType);
  }
};

}  // namespace fmha::decode
