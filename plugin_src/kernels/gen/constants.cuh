// The constant matrices in shared memory: ones that sum the probabilities, and factors that offset
// scores.
#pragma once

#include "kernels/gen/pipeline.cuh"
#include "kernels/ptx/math.cuh"

namespace fmha::gen {

__device__ __forceinline__ uint4 chunkOfOnes() {
  constexpr uint32_t kWord = kPromotes                  ? 0x38383838
                             : kProbType == DType::kF16 ? 0x3c003c00
                                                        : 0x3f803f80;
  return {kWord, kWord, kWord, kWord};
}

// Where the chunks of ones lie that no copy overwrites. There are kOnesChunks of them.
constexpr bool kSharedOnes = kLayout.outStart > kLayout.onesStart;
constexpr bool kOnesPanel = kSumsByOnes && kTile.vHeadSize > 64 && !kLayout.onesInV;
constexpr int kStageOnes = kPromotes ? kOnes * kKeys / 16 : kKeys;
constexpr int kOnesChunks =
    kPromotes || kOnesPanel ? kStages * kStageOnes : (kLayout.outStart - kLayout.onesStart) / 16;

__device__ __forceinline__ int placeOfOnes(int chunk) {
  if (kSharedOnes) return kLayout.onesStart + chunk * 16;
  const int stage = kLayout.vStart + chunk / kStageOnes * kVBytes, n = chunk % kStageOnes;
  return stage + (kPromotes ? kTile.vHeadSize * kKeys + n * 16
                            : kVBytes - vPanels().panelBytes() + vPanels().place(n, 0));
}

// Every consumer thread calls this, before the block's first barrier.
__device__ __forceinline__ void writeConstants(int thread) {
#pragma unroll
  for (int first = 0; first < kOnesChunks; first += kTile.warps * 32) {
    if (first + thread < kOnesChunks) shared<uint4>(placeOfOnes(first + thread)) = chunkOfOnes();
  }
  if ((kInt8 || kOffsetsScores) && thread < 2 * kFactorBytes / 4) {
    static_assert(16 * 768 * 1024 == ptx::kRounder);
    const float factor = thread < kFactorBytes / 4 ? 768 : 1024;
    shared<uint32_t>(kLayout.factorsStart + thread * 4) =
        kInt8 ? ptx::pack<DType::kF16>(factor, factor) : ~0u;
  }
  if (kOnesChunks > 0) ptx::fenceAsyncProxy();
}

}  // namespace fmha::gen
