// Where a group of keys lies, and how a quantised cache becomes FP16.
#pragma once

#include "kernels/decode/walk.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/widening.cuh"

namespace fmha::decode {

constexpr bool kIsFp4 = kTile.kvType == DType::kE2M1;

// Block scales are multiplied by this, the most that FP16 allows, so every product is exact.
constexpr float kBlockScaleGain = 128;
// An operand is the cache's value over this.
constexpr float kShortfall = kIsFp4         ? ptx::kE2M1Shortfall / kBlockScaleGain
                             : kIsQuantised ? ptx::kE4M3Shortfall
                                            : 1;

// Four block scales, to two pairs.
__device__ __forceinline__ void widenBlockScales(uint32_t four, uint32_t (&pairs)[2]) {
  constexpr float kGain = kBlockScaleGain * ptx::kE4M3Shortfall;
  ptx::widenE4M3(four, pairs);
#pragma unroll
  for (uint32_t& pair : pairs) {
    pair = ptx::multiplyHalves(pair, ptx::pack<DType::kF16>(kGain, kGain));
  }
}

// Eight values, in the order of ptx::widenE2M1().
__device__ __forceinline__ void widenFp4(uint32_t eight, uint32_t scales, uint32_t* pairs) {
  ptx::widenE2M1(eight, pairs);
#pragma unroll
  for (int n = 0; n < 4; ++n) pairs[n] = ptx::multiplyHalves(pairs[n], scales);
}

// The kPageUnit keys from `first` on, which lie in the page or sequence `outer`.
class KeyGroup {
 public:
  __device__ __forceinline__ KeyGroup(const Params& params, const Segment& segment, int head,
                                      int outer, int first)
      : outer_(outer),
        head_(head),
        token_(tokenIndexOf(params, segment, first)),
        keysLeft_(segment.sequence.kvLen - first) {}

  __device__ __forceinline__ bool has(int key) const { return key < keysLeft_; }

  // In K or V, or in their block scales.
  __device__ __forceinline__ const char* rowOf(const void* tensor, const Strides& strides,
                                               uint32_t key) const {
    return static_cast<const char*>(tensor) +
           (outer_ * strides.batch + head_ * strides.head + (token_ + key) * strides.token) *
               sizeOf(kTile.kvType);
  }

 private:
  uint32_t outer_, head_, token_;
  int keysLeft_;
};

// cp.async for 4 or 8 bytes. If `present` is false, writes zeros and reads nothing.
template <int kBytes>
__device__ __forceinline__ void copyWords(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
               "r"(present ? kBytes : 0)
               : "memory");
}

}  // namespace fmha::decode
