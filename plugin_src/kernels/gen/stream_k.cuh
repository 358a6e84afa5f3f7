// Merges the partial results of a query tile whose keys several blocks have shared (see StreamK).
// Each warp leaves its rows in the workspace, and the last to do so adds them up, in a fixed order.
#pragma once

#include "kernels/gen/fp8_softmax.cuh"

namespace fmha::gen {

class StreamKMerger {
 public:
  // `tile` counts from the first of the last wave.
  __device__ __forceinline__ StreamKMerger(const ConsumerWarp& warp, int tile)
      : warp_(warp),
        split_(warp.params.schedule.keys),
        tile_(tile),
        first_(split_.share.divide(tile * split_.kvTiles.value)),
        last_(split_.share.divide((tile + 1) * split_.kvTiles.value - 1)) {}

  // Returns whether this warp is the last, and now has the whole result.
  __device__ __forceinline__ bool merge(Output& output, Fp8Softmax& softmax) const {
    float4* own = partialOf(blockIdx.x);
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      own[n * 32] = {output[4 * n], output[4 * n + 1], output[4 * n + 2], output[4 * n + 3]};
    }
    *reinterpret_cast<float2*>(own + kQuads * 32) = softmax.state();
    if (!isLast()) return false;

    float reference = -ptx::kInfinity;
    for (int block = first_; block <= last_; ++block) {
      reference = fmaxf(reference, stateAt(partialOf(block)).x);
    }
    softmax.restart(reference);
#pragma unroll
    for (float& value : output) value = 0;
#pragma unroll 1
    for (int block = first_; block <= last_; ++block) {
      const float4* partial = partialOf(block);
      const float factor = softmax.absorb(stateAt(partial));
      const float factors[2] = {Fp8Softmax::ofRow(factor, 0), Fp8Softmax::ofRow(factor, 1)};
#pragma unroll
      for (int n = 0; n < kQuads; ++n) {
        // Lets only so many loads be in flight as there are registers for.
        if (n % 16 == 0) __syncwarp();
        const float4 quad = __ldcg(partial + n * 32);
        const float values[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          output[4 * n + i] = fmaf(values[i], factors[halfOf(i)], output[4 * n + i]);
        }
      }
    }
    return true;
  }

 private:
  static constexpr int kQuads = kTile.vHeadSize / 8;
  static_assert(!kPromotes || partialBytes(kTile) == kTile.warps * (kQuads + 1) * 32 * 16);

  // This lane's. A block has two slots, the second for a tile that begins within its share.
  __device__ __forceinline__ float4* partialOf(int block) const {
    const int slot = 2 * block + (block * split_.share.value < tile_ * split_.kvTiles.value);
    return static_cast<float4*>(split_.partials) +
           (slot * kTile.warps + warp_.index) * (kQuads + 1) * 32 + ptx::laneNow();
  }

  static __device__ __forceinline__ float2 stateAt(const float4* partial) {
    return __ldcg(reinterpret_cast<const float2*>(partial + kQuads * 32));
  }

  // Each warp has one byte of a counter, which the last leaves at zero.
  __device__ __forceinline__ bool isLast() const {
    uint32_t* counter = split_.counters + tile_ * kGroups + warp_.group();
    const int shift = warp_.index % 4 * 8;
    __threadfence();
    __syncwarp();
    const uint32_t before = ptx::uniform(ptx::laneNow() == 0 ? atomicAdd(counter, 1u << shift) : 0);
    if ((before >> shift & 0xff) != last_ - first_) return false;
    if (ptx::laneNow() == 0) atomicAnd(counter, ~(0xffu << shift));
    __threadfence();
    __syncwarp();
    return true;
  }

  const ConsumerWarp& warp_;
  const StreamK& split_;
  const int tile_, first_, last_;
};

}  // namespace fmha::gen
