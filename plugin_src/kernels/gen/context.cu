// The gen context kernel: persistent and warp-specialised, on TMA and wgmma. The first warpgroup is
// the producer. It gives most of its registers to the others, the consumers, of 64 queries each.
//
// clang-format off
//   Warp  Role                                                           File
//   0     tile scheduler: finds the visible KV tiles, and loads Q and K  tile_scheduler.cuh
//   1     V producer: loads V                                            v_producer.cuh
//   2, 3  transform warps: clean, widen or transpose what was loaded     v_producer.cuh
//   4...  consumers: both products, the softmax and the epilogue         mainloop_*.cuh
//
// With two producer warpgroups (producerGroups()), warps 2 to 7 transform, and consumers follow.
//
// A consumer does this, with the barriers of pipeline.cuh:
//
//   for each query tile:
//     for each of its KV tiles:
//       wait for kFull
//       S = Q x K'                     started in ping-pong order with the other consumers
//       arrive on kEmpty
//       modify and mask S              score_mod.cuh
//       P = 2^(S - reference)          rescales O if the reference moves
//       wait for vFull
//       O += P x V
//       arrive on vEmpty
//     store O / sum of P               epilogue.cuh, scaled_output.cuh
//
// The main loops differ in their softmax, and in which product runs beside it:
//
//   Variants                     Main loop                Softmax             Runs beside it
//   kLazyRescale                 mainloop_lazy.cuh        lazy_softmax.cuh    others' products
//   kLazyRescale | kScoresFirst  mainloop_lazy.cuh        lazy_softmax.cuh    also its own P x V
//   8-bit Q with FP8 V           mainloop_promoted.cuh    fp8_softmax.cuh     others' products
//   all others                   mainloop_overlapped.cuh  common/softmax.cuh  also its own P x V
// clang-format on
//
// The grid has one row, unless its rows share out V's columns (heads above 256) or the keys
// (kKvSplits, which common/combine.cu follows).
#include <cstddef>
#include <type_traits>

#include "kernels/common/uncovered.cuh"
#include "kernels/gen/mainloop_lazy.cuh"
#include "kernels/gen/mainloop_overlapped.cuh"
#include "kernels/gen/mainloop_promoted.cuh"
#include "kernels/gen/tile_scheduler.cuh"
#include "kernels/gen/v_producer.cuh"
#include "kernels/ptx/launch.cuh"

namespace fmha::gen {

using Mainloop = std::conditional_t<kPromotes, PromotedMainloop,
                                    std::conditional_t<kIsLazy, LazyMainloop, OverlappedMainloop>>;

constexpr int kBlocks = residentBlocks(kTile);
constexpr int kLaunchRegisters = 512 / kBlocks / (kGroups + kProducers) / 8 * 8;
constexpr int kProducerRegisters = kProducers > 1 ? 56 : kGroups * kBlocks == 2 ? 40 : 32;
constexpr int kConsumerRegisters =
    (kLaunchRegisters * (kGroups + kProducers) - kProducers * kProducerRegisters) / kGroups / 8 * 8;
constexpr int kArgumentLines = (sizeof(Params) - offsetof(Params, schedule)) / 64;
constexpr bool kSharesRegisters = kGroups * kBlocks > 1;

extern "C" __global__ void __launch_bounds__(threadsOf(kTile), kBlocks)
    FMHA_NAME(const __grid_constant__ Params params) {
  const int warp = ptx::uniform(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;
  const int consumer = warp - 4 * kProducers, transformer = warp - 2;

  if (consumer == 0) prefetchFirstTile(params);
  if (warp == 0 && ptx::electOne()) {
    ptx::prefetchTensorMap(&params.k);
    ptx::prefetchTensorMap(&params.q);
    ptx::prefetchTensorMap(&params.v);
    if (kBiasBytes > 0) ptx::prefetchTensorMap(&params.bias);
    if (kLayout.out.count > 0) ptx::prefetchTensorMap(&params.out);
  }
  // The tile scheduler's first read would go to memory.
  if (warp == 0 && params.buffers.qOffsets != nullptr && lane * 8 <= params.shape.batch) {
    ptx::prefetchToL2(params.buffers.qOffsets + lane * 8);
  }
  if (warp == 1) initBarriers<0, 3 * kStages>();
  if (warp == 2) initBarriers<3 * kStages, 6 * kStages>();
  if (warp == 3) initBarriers<6 * kStages, kBarriers>();
  if (consumer >= 0) {
    ptx::warmArgument<ceilDiv(kArgumentLines, kTile.warps)>(&params.schedule, &params + 1,
                                                            consumer);
    writeConstants(threadIdx.x - kProducers * kGroupThreads);
  }
  ptx::awaitEarlierKernels();

  if (consumer < 0) {
    if constexpr (kSharesRegisters) ptx::shrinkRegisters<kProducerRegisters>();
    if (warp > 0) awaitSetUp();
    if (warp == 0) {
      runTileScheduler(params);
    } else if (warp == 1) {
      runVProducer(params);
    } else {
      if (warp == 3 && params.buffers.qOffsets != nullptr) {
        clearUncoveredRows(params.shape, params.buffers, kScaled ? params.shape.outType : kType,
                           lane, 32);
      }
      __syncwarp();  // or ptxas takes the loop that follows for divergent
      if (transformer >= 0 && transformer < kTransformWarps && transformsV(params)) {
        runTransformWarp(params, transformer);
      }
    }
  } else {
    awaitSetUp();
    if constexpr (kSharesRegisters) ptx::growRegisters<kConsumerRegisters>();
    Mainloop({params, consumer, consumer, lane}).run();
    awaitOutput();
  }
}

}  // namespace fmha::gen
