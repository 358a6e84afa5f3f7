// The batched FP8 GEMM: persistent and warp-specialised, on TMA and wgmma. Two warpgroups do the
// maths, and the warp after them loads.
#include "kernels/gemm/output.cuh"
#include "kernels/gemm/products.cuh"
#include "kernels/ptx/launch.cuh"

namespace fmha::gemm {

__device__ __forceinline__ void runLoader(const Params& params) {
  const bool paired = isPaired(params);
  Ring ring;
  Work work;
  for (Walk walk(params); walk.next(work);) {
    const int2 activations{work.token, params.shape.activations.batch == 0 ? 0 : work.batch};
    const int2 weights{work.channel, params.shape.weights.batch == 0 ? 0 : work.batch};
    const int2 left = kWide ? activations : weights, right = kWide ? weights : activations;
#pragma unroll 1
    for (int step = work.firstStep; step < work.endStep; ++step, ring.advance()) {
      ptx::wait(ring.empty(), ring.parity ^ 1);
      if (ptx::electOne()) {
        const int column = step * kBlock;
        ptx::arriveExpecting(ring.full(), kStageBytes);
        if (paired) {
          const int half = ptx::rankInCluster() * kLeftRows / 2;
          ptx::loadBoxForPair(ring.left() + half * kBlock, &params.left, ring.full(), column,
                              left.x + half, left.y, 0);
        } else {
          ptx::loadBox(ring.left(), &params.left, ring.full(), column, left.x, left.y, 0);
        }
        ptx::loadBox(ring.right(), &params.right, ring.full(), column, right.x, right.y, 0);
      }
    }
  }
  // The block must outlive the other one's arrivals on its barriers.
  for (int n = 0; paired && n < kStages; ++n, ring.advance()) {
    ptx::wait(ring.empty(), ring.parity ^ 1);
  }
}

__device__ __forceinline__ void runMaths(const Params& params, int warp) {
  Products products(params, warp);
  Work work;
  for (Walk walk(params); walk.next(work);) {
    const BatchScales scales(params, work);
    Sums sums[kParts] = {};
    products.addTo(sums, work);
    const Output output(params, work, scales.times(params.shape.scale), warp);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if constexpr (kWide) {
        output.storeWide(sums[part], part);
      } else {
        output.storeNarrow(sums[part]);
      }
    }
  }
  if constexpr (kWide) ptx::waitStoresRead();
}

extern "C" __global__ void __launch_bounds__(threadsOf(kTile), residentBlocks(kTile))
    FMHA_NAME(const __grid_constant__ Params params) {
  const int warp = ptx::uniform(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;
  const bool loads = warp == kMathsWarps;

  if (warp == 0 && lane < kStages) {
    const Ring ring{{lane}};
    ptx::initBarrier(ring.full(), 1);
    ptx::initBarrier(ring.empty(), isPaired(params) ? 2 * kMathsWarps : kMathsWarps);
    ptx::fenceNewBarriers();
    ptx::fenceAsyncProxy();
  }
  if (loads && ptx::electOne()) {
    ptx::prefetchTensorMap(&params.left);
    ptx::prefetchTensorMap(&params.right);
    if (kWide && params.schedule.alignedOut) ptx::prefetchTensorMap(&params.out);
  }
  if (warp > 0) ptx::warmArgument(&params.schedule, &params + 1, warp - 1);
  ptx::awaitEarlierKernels();
  __syncthreads();
  if (isPaired(params)) {
    ptx::releaseInCluster();
    ptx::waitInCluster();
  }

  if (warp < kMathsWarps) {
    if constexpr (kWide) ptx::growRegisters<232>();
    runMaths(params, warp);
  } else {
    if constexpr (kWide) ptx::shrinkRegisters<40>();
    if (loads) runLoader(params);
  }
}

}  // namespace fmha::gemm
