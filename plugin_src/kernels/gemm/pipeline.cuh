// The variant's traits, and the ring of stages through which the operands reach the consumers.
#pragma once

#include "kernels/common/pipeline_state.cuh"
#include "kernels/gemm/config.h"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/matrix.cuh"

namespace fmha::gemm {

constexpr Tile kTile = FMHA_TILE;
constexpr bool kWide = isWide(kTile);
constexpr int kTokens = kTile.rows;
constexpr int kStages = kTile.stages;
constexpr int kStageBytes = stageBytesOf(kTile);
constexpr int kLeftRows = leftRowsOf(kTile);
constexpr int kConsumerThreads = kConsumerWarps * 32;

// A part is what the consumers multiply at once: kPartRows of the left operand by the right one.
constexpr int kPartRows = kConsumerWarps * kWarpRows;
constexpr int kParts = kLeftRows / kPartRows;
using Sums = float[rightRowsOf(kTile) / 2];

__device__ __forceinline__ bool multicasts(const Params& params) {
  return kWide && params.schedule.multicast;
}

extern __shared__ __align__(1024) unsigned char sharedMemory[];

constexpr int kStagingOffset = kStages * kStageBytes;
constexpr int kBarriersOffset = kStagingOffset + stagingBytesOf(kTile);

__device__ __forceinline__ uint32_t sharedAt(int offset) {
  return ptx::sharedAddress(sharedMemory) + offset;
}

__device__ __forceinline__ float* stagedFloats() {
  return reinterpret_cast<float*>(sharedMemory + kStagingOffset);
}

__device__ __forceinline__ void syncConsumers() { ptx::syncNamed<kConsumerThreads>(1); }

// A stage is `full` once its bytes are there, and `empty` once every consumer warp has read them:
// in a pair, those of both blocks, as each producer writes half of the activations to both.
struct Stage : PipelineState<Stage, kStages> {
  __device__ __forceinline__ uint32_t left() const { return sharedAt(stage * kStageBytes); }
  __device__ __forceinline__ uint32_t right() const { return left() + kLeftRows * kBlock; }
  __device__ __forceinline__ uint32_t full() const {
    return sharedAt(kBarriersOffset + stage * 16);
  }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }
};

}  // namespace fmha::gemm
