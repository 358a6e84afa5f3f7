// The sums of a tile. FP8 wgmma keeps too few bits of a long sum, so it starts from zero every one
// or two steps, and its results are added up here in FP32. While one warpgroup does so, the other
// has the tensor cores.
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
    const bool paired = isPaired(params);
    releases_ = lane < (paired ? 2 : 1);
    toLoader_ = ptx::inBlock(sharedAt(0), paired ? lane % 2 : ptx::rankInCluster()) - sharedAt(0);
  }

  __device__ __forceinline__ void addTo(Sums (&sums)[kParts], const Work& work) {
    if (params_.buffers.activationScales != nullptr || params_.buffers.weightScales != nullptr) {
      addScaled(sums, work);
      return;
    }
    int step = work.firstStep;
    if (kTakesTwoSteps && lastPartOf(work) == kParts - 1) step = addInTwos(sums, work);
    for (; step < work.endStep; ++step) {
      addSteps<1>(sums, work, [](BlockScales::Factors& factors, int, int) {
#pragma unroll
        for (float& factor : factors) factor = 1;
      });
    }
  }

 private:
  static constexpr int kCount = sizeof(Sums) / sizeof(float);
  // The smallest tiles wait for memory, and would only hold their few stages longer.
  static constexpr bool kTakesTwoSteps = kTokens >= 64;

  static __device__ __forceinline__ int lastPartOf(const Work& work) {
    return kParts > 1 && work.tokens > kPartRows ? 1 : 0;
  }

  __device__ __forceinline__ void start(Sums& products, const Ring& ring, int part,
                                        bool accumulate = false) const {
    const int row = part * kPartRows + warp_ / 4 * 4 * kWarpRows;
    // In a cluster, an address also holds the block's rank.
    const auto matrixAt = [](uint32_t address) { return ptx::matrixAt(address / 16 & 0x3fff); };
    const uint32_t left = matrixAt(ring.left() + row * kBlock), right = matrixAt(ring.right());
    ptx::wgmmaFence();
#pragma unroll
    for (int column = 0; column < kBlock; column += 32) {
      ptx::wgmmaShared<DType::kE4M3>(products, ptx::matrixDescriptor<kBlock>(left + column / 16),
                                     ptx::matrixDescriptor<kBlock>(right + column / 16),
                                     accumulate || column > 0);
    }
    ptx::wgmmaCommit();
  }

  __device__ __forceinline__ void releaseIf(bool done, const Ring& ring) const {
    ptx::arriveRemotelyIf(releases_ && done, ring.empty() + toLoader_);
  }

  // `getFactors(factors, step, part)` runs while the tensor cores do. With two steps, the first is
  // added under the products of the second.
  template <int kSteps, typename GetFactors>
  __device__ __forceinline__ void addSteps(Sums (&sums)[kParts], const Work& work,
                                           GetFactors getFactors) {
    Ring rings[kSteps];
#pragma unroll
    for (Ring& ring : rings) {
      ring = ring_;
      ring_.advance();
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part > lastPartOf(work)) break;
      Sums products[kSteps];
      BlockScales::Factors factors[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (part == 0) ptx::wait(rings[step].full(), rings[step].parity);
        start(products[step], rings[step], part);
        getFactors(factors[step], step, part);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        step + 1 < kSteps ? ptx::wgmmaWait<1>() : ptx::wgmmaWait<0>();
        ptx::pin(products[step]);
        releaseIf(part == lastPartOf(work), rings[step]);
#pragma unroll
        for (int n = 0; n < kCount; ++n) {
          sums[part][n] += products[step][n] * factors[step][kWide ? n / 2 % 2 : n / 4 * 2 + n % 2];
        }
        ptx::pin(sums[part]);
      }
    }
  }

  __device__ __forceinline__ void addScaled(Sums (&sums)[kParts], const Work& work) {
    BlockScales scales(params_, work, warp_);
    scales.fetch();
    for (int first = work.firstStep; first < work.endStep; first += BlockScales::kRun) {
      scales.advance();
      const int steps = min(BlockScales::kRun, work.endStep - first);
      int done = 0;
      const auto getFactors = [&](BlockScales::Factors& factors, int step, int part) {
        if (step == 0 && part == 0 && done == 0) scales.fetch();
        scales.get(factors, done + step, part);
      };
      if constexpr (kTakesTwoSteps && kParts == 1) {
#pragma unroll 1
        for (; done + 1 < steps; done += 2) addSteps<2>(sums, work, getFactors);
      }
#pragma unroll 1
      for (; done < steps; ++done) addSteps<1>(sums, work, getFactors);
    }
  }

  // Half the additions save a tenth of the time of a large product on an H200. Returns the first
  // step that is left.
  __device__ __forceinline__ int addInTwos(Sums (&sums)[kParts], const Work& work) {
    int step = work.firstStep;
    for (; step + 1 < work.endStep; step += 2, ring_.advance()) {
      const Ring first = ring_;
      ring_.advance();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const bool lastPart = part == kParts - 1;
        Sums products;
        if (part == 0) ptx::wait(first.full(), first.parity);
        start(products, first, part);
        if (part == 0) ptx::wait(ring_.full(), ring_.parity);
        start(products, ring_, part, true);
        if (lastPart) ptx::wgmmaWait<1>();
        if (lastPart) releaseIf(true, first);
        ptx::wgmmaWait<0>();
        ptx::pin(products);
        if (lastPart) releaseIf(true, ring_);
#pragma unroll
        for (int n = 0; n < kCount; ++n) sums[part][n] += products[n];
        ptx::pin(sums[part]);
      }
    }
    return step;
  }

  const Params& params_;
  int warp_;
  bool releases_;
  uint32_t toLoader_;  // from a barrier to the one that this lane arrives on
  Ring ring_;
};

}  // namespace fmha::gemm
