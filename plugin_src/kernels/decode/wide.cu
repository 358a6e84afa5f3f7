// Decoding for many rows, and MLA, on TMA and wgmma. All variants with kWide take this loop.
//
// clang-format off
//   Warps    Role                                                        File
//   0 to 3   QK consumer: holds Q in registers, and turns K into P       qk_consumer.cuh
//   4 to 11  PV consumers: each warpgroup has half of V's columns        pv_consumer.cuh
//   either   producers: the QK warps for MLA in FP8, else the PV warps   producer.cuh
//
// The two roles work on successive KV tiles, with the barriers of pipeline.cuh:
//
//   for each segment of this block's split:                              tile_scheduler.cuh
//     for each of this rank's KV tiles:
//       QK warps                        PV warps
//       wait for full                   wait for full and ready
//       S = Q x K', modified, masked    O = O x rescale + P x V
//       P = online softmax of S         arrive on empty
//       store P, arrive on ready        refill the stage
//     store the partial result over the stages
//     merge the ranks, then the splits, and store the rows               merge.cuh
//
//   Variants                   Loads                    Softmax      P x V
//   16 bits                    TMA                      HalfSoftmax  PlainProduct
//   16-bit Q, quantised cache  cp.async, then widened   HalfSoftmax  PlainProduct
//   FP8                        TMA                      Fp8Softmax   TransposedProduct
// clang-format on
#include "kernels/common/uncovered.cuh"
#include "kernels/decode/head_start.cuh"
#include "kernels/decode/key_mask.cuh"
#include "kernels/decode/pv_consumer.cuh"
#include "kernels/decode/qk_consumer.cuh"
#include "kernels/ptx/launch.cuh"
#include "kernels/ptx/tma.cuh"

namespace fmha::decode {

constexpr int kPartialBytes = kRows * kPartialPitch * 4;
static_assert(kPartialBytes + (kRows + kMaxRanks) * kMessageBytes <= kStages * kStageBytes);

__device__ __forceinline__ Inbox inboxOf(const Schedule& schedule, int rank) {
  return {schedule, rank, control().inbox, sharedMemory + kPartialBytes};
}

// Once the whole block has finished with the stages, each warp stores its part of the result.
template <typename Store>
__device__ __forceinline__ void gatherPartial(const Schedule& schedule, int slot, Store store) {
  syncBlock();
  const Inbox inbox = inboxOf(schedule, control().role.rank);
  inbox.open(control().segments[slot].rows);
  store();
  syncBlock();
  inbox.awaitCluster();
}

// Each thread starts with 168 registers. A latent head needs them shared out otherwise.
constexpr int kQkRegisters = kIsFp8 ? 136 : 184;
constexpr int kPvRegisters = (3 * 168 - kQkRegisters) / 2;

template <int kRegisters>
__device__ __forceinline__ void keepRegisters() {
  if constexpr (isLatent(kTile) && kRegisters > 168) ptx::growRegisters<kRegisters>();
  if constexpr (isLatent(kTile) && kRegisters < 168) ptx::shrinkRegisters<kRegisters>();
}

// One warp calls this.
__device__ __forceinline__ void findSegment(const Params& params, TileScheduler scheduler,
                                            const Role& role, int slot) {
  Segment segment{};
  if (scheduler.next(params, role, segment)) trimToKeyMask(params, segment);
  __syncwarp();
  if (threadIdx.x == 0) {
    control().scheduler = scheduler;
    control().segments[slot] = segment;
  }
  __syncwarp();
}

// Between segments, the pair has finished with every stage and the next segment is known.
__device__ __forceinline__ void leaveSegment(const Schedule& schedule) {
  ptx::fenceAsyncProxy();
  syncBlock();
  if (!schedule.multicast) return;
  ptx::releaseInCluster();
  ptx::waitInCluster();
}

__device__ __forceinline__ void runQkConsumer(const WideParams& wide, int warp) {
  const Params& params = wide.common;
  Stage state;
  for (int slot = 0; __any_sync(~0u, control().segments[slot].kvTiles > 0); slot ^= 1) {
    QkConsumer consumer(wide, control().segments[slot], warp);
    consumer.run(state);
    gatherPartial(params.schedule, slot, [&] { consumer.storeStatistics(); });
    if (warp == 0) findSegment(params, control().scheduler, control().role, slot ^ 1);
    leaveSegment(params.schedule);
  }
  if (params.buffers.qOffsets != nullptr) {
    clearUncoveredRows(params.shape, params.buffers, outTypeOf(params), threadIdx.x, kQkWarps * 32);
  }
}

__device__ __forceinline__ void runPvConsumers(const WideParams& wide, int warp) {
  const Params& params = wide.common;
  Merger<kPvWarps>::Carries carries;
  Stage state;
  for (int slot = 0; __any_sync(~0u, control().segments[slot].kvTiles > 0); slot ^= 1) {
    PvConsumer consumer(wide, control().segments[slot], warp);
    consumer.run(state);
    gatherPartial(params.schedule, slot, [&] { consumer.storePartial(); });
    const Role role = control().role;
    const Segment segment = control().segments[slot];
    const Merger<kPvWarps> merger(params, role, segment, warp);
    merger.deliver(inboxOf(params.schedule, role.rank), slot, carries, [](int row) {
      const auto* rows = reinterpret_cast<const float*>(sharedMemory);
      return Partial::load(rows + row * kPartialPitch, kTile.vHeadSize);
    });
    merger.mergeSplits(control().isLast, [] { ptx::syncNamed<kPvWarps * 32>(kPvGroups); });
    leaveSegment(params.schedule);
  }
}

}  // namespace fmha::decode

extern "C" __global__ void __launch_bounds__(fmha::decode::kTile.warps * 32, 1)
    FMHA_NAME(const __grid_constant__ fmha::decode::WideParams wide) {
  using namespace fmha;
  using namespace fmha::decode;
  const Params& params = wide.common;
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp > 3)
    ptx::warmArgument<ceilDiv<int>(sizeof params, 64 * 8)>(&params, &params + 1, warp - 4);
  if (const int stage = threadIdx.x - 32; stage >= 0 && stage < kStages) {
    const Stage state{{stage}};
    ptx::initBarrier(state.full(), kProducerWarps);
    ptx::initBarrier(state.ready(), kQkWarps);
    ptx::initBarrier(state.empty(), params.schedule.multicast ? 2 * kPvWarps : kPvWarps);
    if (stage == 0) inboxOf(params.schedule, 0).prepare();
    ptx::fenceNewBarriers();
  } else if (usesTma(kTile) && threadIdx.x == 64) {
    ptx::prefetchTensorMap(&wide.k);
    if (!isLatent(kTile)) ptx::prefetchTensorMap(&wide.v);
  }
  if (warp == 3) {
    FirstPages firstPages;
    firstPages.find(params);
    firstPages.fetch(params);
  }
  ptx::awaitEarlierKernels();
  if (warp == 0) {
    const Role role = roleOf(params.schedule);
    TileScheduler scheduler;
    scheduler.start(params, role.split);
    findSegment(params, scheduler, role, 0);
    if (threadIdx.x == 0) control().role = role;
  }
  __syncthreads();
  if (params.schedule.multicast) {
    ptx::releaseInCluster();
    ptx::waitInCluster();
  }

  if (warp < kQkWarps) {
    keepRegisters<kQkRegisters>();
    runQkConsumer(wide, warp);
  } else {
    keepRegisters<kPvRegisters>();
    runPvConsumers(wide, warp - kQkWarps);
  }
}
