// The sums of K's columns and the largest magnitudes of V's, over all tiles of a head.
//
// Each tile leaves its own figures in the workspace and counts up. The last to do so combines them,
// in a fixed order, and counts once more; the blocks that store the head wait for that. A
// counter goes on to a later head from where it stands. A block waits only for items that were
// drawn before its own, whose blocks are running, so every wait ends.
#pragma once

#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/counter.cuh"
#include "kernels/quantise/patch.cuh"

namespace fmha::quantise {

class Survey {
 public:
  __device__ __forceinline__ Survey(const Params& params, const Work& work)
      : tiles_(params.operands[kK].tiles.value) {
    const int index = 2 * work.pair + (work.part == kV);
    figures_ = params.surveys + int64_t{index} * (tiles_ + 1) * kColumns;
    counter_ = params.counters + index % kRing;
    start_ = index / kRing * (tiles_ + 1);
  }

  // All threads call it. `scratch` has kDown rows of the tile.
  template <Part kPart>
  __device__ __forceinline__ void add(const Patch& patch, int tile, float* scratch) const {
    const auto own = [&](int j) {
      return kPart == kK ? patch.sumOfColumn(j) : patch.largestOfColumn(j);
    };
#pragma unroll
    for (int j = 0; j < kPatch; j += 4) {
      *reinterpret_cast<float4*>(scratch + threadIdx.x * kPatch + j) = {own(j), own(j + 1),
                                                                        own(j + 2), own(j + 3)};
    }
    __syncthreads();
    bool isLast = false;
    if (threadIdx.x < 32) {
      combineScratch<kPart, kDown>(scratch, figures_ + int64_t{tile} * kColumns);
      if (threadIdx.x == 0) {
        if (start_ > 0) ptx::awaitCount(counter_, start_);
        isLast = ptx::countUp(counter_) == start_ + tiles_ - 1;
      }
    }
    if (__syncthreads_or(isLast)) finish<kPart>(scratch);
  }

  __device__ __forceinline__ float awaitColumn(int column) const {
    ptx::awaitCount(counter_, start_ + tiles_ + 1);
    return __ldcg(figures_ + int64_t{tiles_} * kColumns + column);
  }

 private:
  static constexpr int kQuads = kColumns / 4;

  template <Part kPart>
  static __device__ __forceinline__ float4 combine(float4 a, float4 b) {
    if (kPart == kK) return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    return {ptx::largerMagnitude(a.x, b.x), ptx::largerMagnitude(a.y, b.y),
            ptx::largerMagnitude(a.z, b.z), ptx::largerMagnitude(a.w, b.w)};
  }

  // For the first warp.
  template <Part kPart, int kScratchRows>
  static __device__ __forceinline__ void combineScratch(const float* scratch, float* to) {
    for (int quad = threadIdx.x; quad < kQuads; quad += 32) {
      float4 total{};
#pragma unroll 8
      for (int row = 0; row < kScratchRows; ++row) {
        total =
            combine<kPart>(total, reinterpret_cast<const float4*>(scratch)[row * kQuads + quad]);
      }
      reinterpret_cast<float4*>(to)[quad] = total;
    }
    __syncwarp();
  }

  // The blocks that store the head wait for this, so many loads go side by side.
  template <Part kPart>
  __device__ __forceinline__ void finish(float* scratch) const {
    constexpr int kTogether = 8;
    const auto* quads = reinterpret_cast<const float4*>(figures_);
    const int end = tiles_ * kQuads;
    float4 total{};
#pragma unroll 1
    for (int first = threadIdx.x; first < end; first += kTogether * kThreads) {
      float4 values[kTogether];
#pragma unroll
      for (int n = 0; n < kTogether; ++n) {
        const int at = first + n * kThreads;
        values[n] = at < end ? __ldcg(quads + at) : float4{};
      }
#pragma unroll
      for (const float4& value : values) total = combine<kPart>(total, value);
    }
    reinterpret_cast<float4*>(scratch)[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    combineScratch<kPart, kThreads / kQuads>(scratch, figures_ + int64_t{tiles_} * kColumns);
    if (threadIdx.x == 0) ptx::countUp(counter_);
  }

  int tiles_;
  float* figures_;
  uint32_t* counter_;
  uint32_t start_;
};

// Each block that stores K or V calls it, after its waits. The last one
// leaves all counters at zero.
__device__ __forceinline__ void retire(const Params& params) {
  if (threadIdx.x >= 32) return;
  const uint32_t before = threadIdx.x == 0 ? atomicAdd(params.counters + kRing, 1) : 0;
  if (__shfl_sync(~0u, before, 0) + 1 != params.pairs * params.late.value) return;
  for (int n = ptx::laneNow(); n <= kRing; n += 32) params.counters[n] = 0;
}

}  // namespace fmha::quantise
