// The gen context kernel: persistent and warp-specialised, on TMA and wgmma. The first warpgroup
// plans and loads, and gives most of its registers to the others, which do the maths.
#include "kernels/common/uncovered.cuh"
#include "kernels/gen/maths.cuh"
#include "kernels/gen/planner.cuh"

extern "C" __global__ void __launch_bounds__(fmha::gen::threadsOf(fmha::gen::kTile), 1)
    FMHA_NAME(const __grid_constant__ fmha::gen::Params params) {
  using namespace fmha;
  using namespace fmha::gen;
  constexpr int kLoaderRegisters = kGroups == 2 ? 40 : 32;
  constexpr int kMathsRegisters = kGroups == 2 ? 232 : kGroups == 3 ? 160 : 112;
  const int warp = ptx::uniform(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;

  if (warp == 0) {
    initBarriers(lane);
  } else if (warp == 1 && ptx::electOne()) {
    ptx::prefetchTensorMap(&params.k);
    ptx::prefetchTensorMap(&params.q);
    ptx::prefetchTensorMap(&params.v);
  }
  writeOnes();
  __syncthreads();

  if (warp < 4) {
    if constexpr (kGroups > 1) ptx::shrinkRegisters<kLoaderRegisters>();
    if (warp == 0) {
      runPlanner(params);
    } else if (warp == 1) {
      runValueLoader(params);
    } else if (warp == 2) {
      if (params.ragged) runScrubber();
    } else if (params.buffers.qOffsets != nullptr) {
      clearUncoveredRows(params.shape, params.buffers, sizeOf(kType), lane, 32);
    }
  } else {
    if constexpr (kGroups > 1) ptx::growRegisters<kMathsRegisters>();
    Maths(params, warp - 4, lane).run();
  }
}
