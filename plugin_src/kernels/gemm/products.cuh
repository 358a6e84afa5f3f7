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
    if (kWide && lastPartOf(work) == kParts - 1) step = addInTwos(sums, work);
    for (; step < work.endStep; ++step) {
      addStep(sums, work, [](BlockScales::Factors& factors, int) {
#pragma unroll
        for (float& factor : factors) factor = 1;
      });
    }
  }

 private:
  static constexpr int kCount = sizeof(Sums) / sizeof(float);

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

  template <typename GetFactors>
  __device__ __forceinline__ void addStep(Sums (&sums)[kParts], const Work& work,
                                          GetFactors getFactors) {
    ptx::wait(ring_.full(), ring_.parity);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part > lastPartOf(work)) break;
      Sums products;
      BlockScales::Factors factors;
      start(products, ring_, part);
      getFactors(factors, part);
      ptx::wgmmaWait<0>();
      ptx::pin(products);
      releaseIf(part == lastPartOf(work), ring_);
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        sums[part][n] += products[n] * factors[kWide ? n / 2 % 2 : n / 4 * 2 + n % 2];
      }
      ptx::pin(sums[part]);
    }
    ring_.advance();
  }

  __device__ __forceinline__ void addScaled(Sums (&sums)[kParts], const Work& work) {
    BlockScales scales(params_, work, warp_);
    scales.fetch();
    for (int first = work.firstStep; first < work.endStep; first += BlockScales::kRun) {
      scales.advance();
      const int steps = min(BlockScales::kRun, work.endStep - first);
#pragma unroll 1
      for (int inRun = 0; inRun < steps; ++inRun) {
        addStep(sums, work, [&](BlockScales::Factors& factors, int part) {
          if (inRun == 0 && part == 0) scales.fetch();
          scales.get(factors, inRun, part);
        });
      }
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
