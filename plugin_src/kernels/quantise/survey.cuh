// The sums of K's columns and the largest magnitudes of V's, over all tiles of a head.
//
// Each tile leaves its own figures in the workspace and counts up. The last to do so combines them,
// in the order of the tiles, and counts once more; the blocks that store the head wait for that. A
// counter goes on to a later head from where it stands. No block waits for a later one, and the GPU
// starts blocks in order, so every wait ends.
#pragma once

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
    if (threadIdx.x >= 32) return;
    combineRows<kPart>(figures_ + int64_t{tile} * kColumns, kDown,
                       [&](int64_t at) { return *reinterpret_cast<const float4*>(scratch + at); });
    if (start_ > 0) ptx::awaitCount(counter_, start_);
    if (countUpAsWarp() != start_ + tiles_ - 1) return;
    combineRows<kPart>(figures_ + int64_t{tiles_} * kColumns, tiles_, [&](int64_t at) {
      return __ldcg(reinterpret_cast<const float4*>(figures_ + at));
    });
    countUpAsWarp();
  }

  __device__ __forceinline__ float awaitColumn(int column) const {
    ptx::awaitCount(counter_, start_ + tiles_ + 1);
    return __ldcg(figures_ + int64_t{tiles_} * kColumns + column);
  }

 private:
  template <Part kPart>
  static __device__ __forceinline__ float4 combine(float4 a, float4 b) {
    if (kPart == kK) return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    return {larger(a.x, b.x), larger(a.y, b.y), larger(a.z, b.z), larger(a.w, b.w)};
  }

  template <Part kPart, typename Load>
  static __device__ __forceinline__ void combineRows(float* to, int rows, Load load) {
    constexpr int kTogether = 10;
    for (int column = threadIdx.x * 4; column < kColumns; column += 32 * 4) {
      float4 total{};
#pragma unroll 1
      for (int first = 0; first < rows; first += kTogether) {
        float4 values[kTogether];
#pragma unroll
        for (int n = 0; n < kTogether; ++n) {
          values[n] = first + n < rows ? load(int64_t{first + n} * kColumns + column) : float4{};
        }
#pragma unroll
        for (const float4& value : values) total = combine<kPart>(total, value);
      }
      *reinterpret_cast<float4*>(to + column) = total;
    }
  }

  __device__ __forceinline__ uint32_t countUpAsWarp() const {
    __syncwarp();
    const uint32_t before = threadIdx.x == 0 ? ptx::countUp(counter_) : 0;
    __syncwarp();
    return __shfl_sync(~0u, before, 0);
  }

  int tiles_;
  float* figures_;
  uint32_t* counter_;
  uint32_t start_;
};

// The first warp of each block that stores K or V calls it, after the block's waits. The last one
// leaves all counters at zero.
__device__ __forceinline__ void retire(const Params& params) {
  const uint32_t before = threadIdx.x == 0 ? atomicAdd(params.counters + kRing, 1) : 0;
  if (__shfl_sync(~0u, before, 0) + 1 != params.pairs * params.late.value) return;
  for (int n = threadIdx.x; n <= kRing; n += 32) params.counters[n] = 0;
}

}  // namespace fmha::quantise
