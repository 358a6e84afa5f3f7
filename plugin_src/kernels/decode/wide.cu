// Decoding for many rows, and MLA, on TMA and wgmma. One warpgroup scores a step while two others
// weigh the values of the step before. At a segment's end the stages hold the partial result.
#include "kernels/common/uncovered.cuh"
#include "kernels/decode/head_start.cuh"
#include "kernels/decode/scorer.cuh"
#include "kernels/decode/values.cuh"
#include "kernels/ptx/launch.cuh"
#include "kernels/ptx/tma.cuh"

namespace fmha::decode {

constexpr int kPartialBytes = kRows * kPartialPitch * 4;
static_assert(kPartialBytes + (kRows + kMaxRanks) * kLetterBytes <= kStages * kStageBytes);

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
  inbox.awaitTeam();
}

// Each thread starts with 168 registers. A latent head needs them shared out otherwise.
constexpr int kScorerRegisters = kIsFp8 ? 136 : 184;
constexpr int kValueRegisters = (3 * 168 - kScorerRegisters) / 2;

template <int kRegisters>
__device__ __forceinline__ void keepRegisters() {
  if constexpr (isLatent(kTile) && kRegisters > 168) ptx::growRegisters<kRegisters>();
  if constexpr (isLatent(kTile) && kRegisters < 168) ptx::shrinkRegisters<kRegisters>();
}

// One warp calls this.
__device__ __forceinline__ void findSegment(const Params& params, Walk walk, const Role& role,
                                            int slot) {
  Segment segment{};
  walk.next(params, role, segment);
  __syncwarp();
  if (threadIdx.x == 0) {
    control().walk = walk;
    control().segments[slot] = segment;
  }
  __syncwarp();
}

// Between segments, the pair has finished with every stage and the next segment is known.
__device__ __forceinline__ void leaveSegment(const Schedule& schedule) {
  ptx::fenceAsyncProxy();
  syncBlock();
  if (!schedule.paired) return;
  ptx::releaseInCluster();
  ptx::waitInCluster();
}

__device__ __forceinline__ void runScorers(const WideParams& wide, int warp) {
  const Params& params = wide.common;
  Turn turn;
  for (int slot = 0; __any_sync(~0u, control().segments[slot].steps > 0); slot ^= 1) {
    Scorer scorer(wide, control().segments[slot], warp);
    scorer.run(turn);
    gatherPartial(params.schedule, slot, [&] { scorer.storeStatistics(); });
    if (warp == 0) findSegment(params, control().walk, control().role, slot ^ 1);
    leaveSegment(params.schedule);
  }
  if (params.buffers.qOffsets != nullptr) {
    clearUncoveredRows(params.shape, params.buffers, outTypeOf(params), threadIdx.x,
                       kScorerWarps * 32);
  }
}

__device__ __forceinline__ void runValueWarps(const WideParams& wide, int warp) {
  const Params& params = wide.common;
  Merger<kValueWarps>::Carries carries;
  Turn turn;
  for (int slot = 0; __any_sync(~0u, control().segments[slot].steps > 0); slot ^= 1) {
    ValueWarp values(wide, control().segments[slot], warp);
    values.run(turn);
    gatherPartial(params.schedule, slot, [&] { values.storePartial(); });
    const Role role = control().role;
    const Segment segment = control().segments[slot];
    const Merger<kValueWarps> merger(params, role, segment, warp);
    merger.deliver(inboxOf(params.schedule, role.rank), slot, carries, [](int row) {
      const auto* rows = reinterpret_cast<const float*>(sharedMemory);
      return Partial::load(rows + row * kPartialPitch, kTile.vHeadSize);
    });
    merger.mergeTeams(control().isLast, [] { ptx::syncNamed<kValueWarps * 32>(kValueGroups); });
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
    const Turn turn{{stage}};
    ptx::initBarrier(turn.full(), kLoaderWarps);
    ptx::initBarrier(turn.ready(), kScorerWarps);
    ptx::initBarrier(turn.empty(), params.schedule.paired ? 2 * kValueWarps : kValueWarps);
    if (stage == 0) inboxOf(params.schedule, 0).prepare();
    ptx::fenceNewBarriers();
  } else if (usesTma(kTile) && threadIdx.x == 64) {
    ptx::prefetchTensorMap(&wide.k);
    if (!isLatent(kTile)) ptx::prefetchTensorMap(&wide.v);
  }
  ptx::awaitEarlierKernels();
  if (warp == 3) fetchFirstPages(params);
  if (warp == 0) {
    const Role role = roleOf(params.schedule);
    Walk walk;
    walk.start(params, role.team);
    findSegment(params, walk, role, 0);
    if (threadIdx.x == 0) control().role = role;
  }
  __syncthreads();
  if (params.schedule.paired) {
    ptx::releaseInCluster();
    ptx::waitInCluster();
  }

  if (warp < kScorerWarps) {
    keepRegisters<kScorerRegisters>();
    runScorers(wide, warp);
  } else {
    keepRegisters<kValueRegisters>();
    runValueWarps(wide, warp - kScorerWarps);
  }
}
