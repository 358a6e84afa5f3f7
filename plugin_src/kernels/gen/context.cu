// The gen context kernel: persistent and warp-specialised, on TMA and wgmma. The first warpgroup
// plans and loads, and gives most of its registers to the others, which do the maths.
#include <cstddef>
#include <type_traits>

#include "kernels/common/uncovered.cuh"
#include "kernels/gen/lagging.cuh"
#include "kernels/gen/overlapped.cuh"
#include "kernels/gen/planner.cuh"
#include "kernels/gen/promoted.cuh"
#include "kernels/gen/values.cuh"
#include "kernels/ptx/launch.cuh"

namespace fmha::gen {

using Maths = std::conditional_t<kPromotes, PromotedMaths,
                                 std::conditional_t<kLags, LaggingMaths, OverlappedMaths>>;

constexpr int kBlocks = residentBlocks(kTile);
constexpr int kLaunchRegisters = 512 / kBlocks / (kGroups + 1) / 8 * 8;
constexpr int kLoaderRegisters = kGroups * kBlocks == 2 ? 40 : 32;
constexpr int kMathsRegisters =
    (kLaunchRegisters * (kGroups + 1) - kLoaderRegisters) / kGroups / 8 * 8;
constexpr int kArgumentLines = (sizeof(Params) - offsetof(Params, schedule)) / 64;
constexpr bool kSharesRegisters = kGroups * kBlocks > 1;

extern "C" __global__ void __launch_bounds__(threadsOf(kTile), kBlocks)
    FMHA_NAME(const __grid_constant__ Params params) {
  const int warp = ptx::uniform(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;

  if (warp == 0 && ptx::electOne()) {
    ptx::prefetchTensorMap(&params.k);
    ptx::prefetchTensorMap(&params.q);
    ptx::prefetchTensorMap(&params.v);
    if (kBiasBytes > 0) ptx::prefetchTensorMap(&params.bias);
    if (kLayout.out.count > 0) ptx::prefetchTensorMap(&params.out);
  }
  if (warp == 1) initBarriers<0, 3 * kStages>();
  if (warp == 2) initBarriers<3 * kStages, 6 * kStages>();
  if (warp == 3) initBarriers<6 * kStages, kBarriers>();
  if (warp >= 4) {
    ptx::warmArgument<ceilDiv(kArgumentLines, kTile.warps)>(&params.schedule, &params + 1,
                                                            warp - 4);
    writeConstants(threadIdx.x - kGroupThreads);
  }
  ptx::awaitEarlierKernels();
  __syncthreads();

  if (warp < 4) {
    if constexpr (kSharesRegisters) ptx::shrinkRegisters<kLoaderRegisters>();
    if (warp == 0) {
      runPlanner(params);
    } else if (warp == 1) {
      runValueLoader(params);
    } else {
      if (warp == 3 && params.buffers.qOffsets != nullptr) {
        clearUncoveredRows(params.shape, params.buffers, kScaled ? params.shape.outType : kType,
                           lane, 32);
      }
      __syncwarp();  // or ptxas takes the loop that follows for divergent
      if (warp - 2 < kPreparers && preparesValues(params)) runValuePreparer(warp - 2);
    }
  } else {
    if constexpr (kSharesRegisters) ptx::growRegisters<kMathsRegisters>();
    Maths({params, warp - 4, warp - 4, lane}).run();
    awaitOutput();
  }
}

}  // namespace fmha::gen
