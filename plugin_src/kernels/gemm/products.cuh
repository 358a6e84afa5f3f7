// The sums of a tile. FP8 wgmma keeps too few bits of a long sum, so it starts from zero every one
// or two depth tiles, and its results are added up here in FP32. While one warpgroup does so, the
// other has the tensor cores.
#pragma once

#include "kernels/gemm/scales.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace fmha::gemm {

class Products {
 public:
  __device__ __forceinline__ Products(const Params& params, int warp)
      : params_(params), warp_(warp) {
    const int lane = threadIdx.x % 32;
    const bool multicast = multicasts(params);
    releases_ = lane < (multicast ? 2 : 1);
    toProducer_ =
        ptx::inBlock(sharedAt(0), multicast ? lane % 2 : ptx::rankInCluster()) - sharedAt(0);
  }

  __device__ __forceinline__ void addTo(Sums (&sums)[kParts], const Work& work) {
    if (params_.buffers.activationScales != nullptr || params_.buffers.weightScales != nullptr) {
      addScaled(sums, work);
      return;
    }
    int depthTile = work.firstDepthTile;
    if (kTakesTwoDepthTiles && lastPartOf(work) == kParts - 1) depthTile = addInTwos(sums, work);
    for (; depthTile < work.endDepthTile; ++depthTile) {
      addDepthTiles<1>(sums, work, [](BlockScales::Factors& factors, int, int) {
#pragma unroll
        for (float& factor : factors) factor = 1;
      });
    }
  }

 private:
  static constexpr int kCount = sizeof(Sums) / sizeof(float);
  // The smallest tiles wait for memory, and would only hold their few stages longer.
  static constexpr bool kTakesTwoDepthTiles = kTokens >= 64;

  static __device__ __forceinline__ int lastPartOf(const Work& work) {
    return kParts > 1 && work.tokens > kPartRows ? 1 : 0;
  }

  __device__ __forceinline__ void start(Sums& products, const Stage& state, int part,
                                        bool accumulate = false) const {
    const int row = part * kPartRows + warp_ / 4 * 4 * kWarpRows;
    // In a cluster, an address also holds the block's rank.
    const auto matrixAt = [](uint32_t address) { return ptx::matrixAt(address / 16 & 0x3fff); };
    const uint32_t left = matrixAt(state.left() + row * kBlock), right = matrixAt(state.right());
    ptx::wgmmaFence();
#pragma unroll
    for (int column = 0; column < kBlock; column += 32) {
      ptx::wgmmaShared<DType::kE4M3>(products, ptx::matrixDescriptor<kBlock>(left + column / 16),
                                     ptx::matrixDescriptor<kBlock>(right + column / 16),
                                     accumulate || column > 0);
    }
    ptx::wgmmaCommit();
  }

  __device__ __forceinline__ void releaseIf(bool done, const Stage& state) const {
    ptx::arriveRemotelyIf(releases_ && done, state.empty() + toProducer_);
  }

  // `getFactors(factors, depthTile, part)` runs while the tensor cores do. With two depth tiles,
  // the first is added under the products of the second.
  template <int kDepthTiles, typename GetFactors>
  __device__ __forceinline__ void addDepthTiles(Sums (&sums)[kParts], const Work& work,
                                                GetFactors getFactors) {
    Stage states[kDepthTiles];
#pragma unroll
    for (Stage& state : states) {
      state = state_;
      state_.advance();
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part > lastPartOf(work)) break;
      Sums products[kDepthTiles];
      BlockScales::Factors factors[kDepthTiles];
#pragma unroll
      for (int depthTile = 0; depthTile < kDepthTiles; ++depthTile) {
        if (part == 0) ptx::wait(states[depthTile].full(), states[depthTile].parity);
        start(products[depthTile], states[depthTile], part);
        getFactors(factors[depthTile], depthTile, part);
      }
#pragma unroll
      for (int depthTile = 0; depthTile < kDepthTiles; ++depthTile) {
        depthTile + 1 < kDepthTiles ? ptx::wgmmaWait<1>() : ptx::wgmmaWait<0>();
        ptx::pin(products[depthTile]);
        releaseIf(part == lastPartOf(work), states[depthTile]);
#pragma unroll
        for (int n = 0; n < kCount; ++n) {
          sums[part][n] +=
              products[depthTile][n] * factors[depthTile][kWide ? n / 2 % 2 : n / 4 * 2 + n % 2];
        }
        ptx::pin(sums[part]);
      }
    }
  }

  __device__ __forceinline__ void addScaled(Sums (&sums)[kParts], const Work& work) {
    BlockScales scales(params_, work, warp_);
    scales.fetch();
    for (int first = work.firstDepthTile; first < work.endDepthTile; first += BlockScales::kRun) {
      scales.advance();
      const int depthTiles = min(BlockScales::kRun, work.endDepthTile - first);
      int done = 0;
      const auto getFactors = [&](BlockScales::Factors& factors, int depthTile, int part) {
        if (depthTile == 0 && part == 0 && done == 0) scales.fetch();
        scales.get(factors, done + depthTile, part);
      };
      if constexpr (kTakesTwoDepthTiles && kParts == 1) {
#pragma unroll 1
        for (; done + 1 < depthTiles; done += 2) addDepthTiles<2>(sums, work, getFactors);
      }
#pragma unroll 1
      for (; done < depthTiles; ++done) addDepthTiles<1>(sums, work, getFactors);
    }
  }

  // Half the additions save a tenth of the time of a large product on an H200. Returns the first
  // depth tile that is left.
  __device__ __forceinline__ int addInTwos(Sums (&sums)[kParts], const Work& work) {
    int depthTile = work.firstDepthTile;
    for (; depthTile + 1 < work.endDepthTile; depthTile += 2, state_.advance()) {
      const Stage first = state_;
      state_.advance();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const bool lastPart = part == kParts - 1;
        Sums products;
        if (part == 0) ptx::wait(first.full(), first.parity);
        start(products, first, part);
        if (part == 0) ptx::wait(state_.full(), state_.parity);
        start(products, state_, part, true);
        if (lastPart) ptx::wgmmaWait<1>();
        if (lastPart) releaseIf(true, first);
        ptx::wgmmaWait<0>();
        ptx::pin(products);
        if (lastPart) releaseIf(true, state_);
#pragma unroll
        for (int n = 0; n < kCount; ++n) sums[part][n] += products[n];
        ptx::pin(sums[part]);
      }
    }
    return depthTile;
  }

  const Params& params_;
  int warp_;
  bool releases_;
  uint32_t toProducer_;  // from a barrier to the one that this lane arrives on
  Stage state_;
};

}  // namespace fmha::gemm
