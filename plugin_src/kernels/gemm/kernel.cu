// The batched FP8 GEMM: persistent and warp-specialised, on TMA and wgmma. Warps 0 to 7 are the
// consumers, and warp 8 is the producer. Each follows tile_scheduler.cuh for itself.
//
// clang-format off
//   for each output tile:
//     for each depth tile:
//       producer                        consumers
//       wait for empty                  wait for full
//       load both operands              multiply into a fresh accumulator    products.cuh
//                                       arrive on empty
//                                       add that to the sums, times scales   scales.cuh
//     the consumers scale and store the sums                                 output.cuh
//
// All variants take this loop:
//
//   Tile    Left operand  A cluster                          Stores
//   wide    activations   shares them by multicast           by TMA, while the next tile starts
//   narrow  weights       splits the depth among its ranks   after adding up the ranks' sums
// clang-format on
#include "kernels/gemm/output.cuh"
#include "kernels/gemm/products.cuh"
#include "kernels/ptx/launch.cuh"

namespace fmha::gemm {

__device__ __forceinline__ void runProducer(const Params& params) {
  const bool multicast = multicasts(params);
  Stage state;
  Work work;
  for (TileScheduler scheduler(params); scheduler.next(work);) {
    const int2 activations{work.token, params.shape.activations.batch == 0 ? 0 : work.batch};
    const int2 weights{work.channel, params.shape.weights.batch == 0 ? 0 : work.batch};
    const int2 left = kWide ? activations : weights, right = kWide ? weights : activations;
#pragma unroll 1
    for (int depthTile = work.firstDepthTile; depthTile < work.endDepthTile;
         ++depthTile, state.advance()) {
      ptx::wait(state.empty(), state.parity ^ 1);
      if (ptx::electOne()) {
        const int column = depthTile * kBlock;
        ptx::arriveExpecting(state.full(), kStageBytes);
        if (multicast) {
          const int half = ptx::rankInCluster() * kLeftRows / 2;
          ptx::loadBoxForPair(state.left() + half * kBlock, &params.left, state.full(), column,
                              left.x + half, left.y, 0);
        } else {
          ptx::loadBox(state.left(), &params.left, state.full(), column, left.x, left.y, 0);
        }
        ptx::loadBox(state.right(), &params.right, state.full(), column, right.x, right.y, 0);
      }
    }
  }
  // The block must outlive the other one's arrivals on its barriers.
  for (int n = 0; multicast && n < kStages; ++n, state.advance()) {
    ptx::wait(state.empty(), state.parity ^ 1);
  }
}

__device__ __forceinline__ void runConsumer(const Params& params, int warp) {
  Products products(params, warp);
  Work work;
  for (TileScheduler scheduler(params); scheduler.next(work);) {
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
  const bool loads = warp == kConsumerWarps;

  if (warp == 0 && lane < kStages) {
    const Stage state{{lane}};
    ptx::initBarrier(state.full(), 1);
    ptx::initBarrier(state.empty(), multicasts(params) ? 2 * kConsumerWarps : kConsumerWarps);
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
  if (multicasts(params)) {
    ptx::releaseInCluster();
    ptx::waitInCluster();
  }

  if (warp < kConsumerWarps) {
    if constexpr (kWide) ptx::growRegisters<232>();
    runConsumer(params, warp);
  } else {
    if constexpr (kWide) ptx::shrinkRegisters<40>();
    if (loads) runProducer(params);
  }
}

}  // namespace fmha::gemm
