// The shared memory of the wide kernel.
//
// A stage holds K and then V, each as groups of eight keys, and each group as swizzled panels of 64
// columns: one TMA box, which never crosses a page. Once Q x K is done, P takes the place of K's
// last panel, which is no part of a latent V. A segment's first stage carries Q.
//
// clang-format off
//   Barrier  From       To         Says that
//   full     producers  all        K and V have arrived
//   ready    QK warps   PV warps   P and the rescale factors are written, or Q is taken
//   empty    PV warps   producers  P x V is done; with multicast, in both blocks
// clang-format on
#pragma once

#include "kernels/common/pipeline_state.cuh"
#include "kernels/decode/tile_scheduler.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/matrix.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace fmha::decode {

constexpr int kQkWarps = 4;
constexpr int kPvWarps = 8;
// For a latent head in FP8 the PV warps have the most to do.
constexpr bool kQkWarpsProduce = kIsFp8 && isLatent(kTile);
constexpr int kProducerWarps = kQkWarpsProduce ? kQkWarps : kPvWarps;
constexpr int kValueBytes = sizeOf(kType);
constexpr int kDepth = 32 / kValueBytes;  // of one wgmma
constexpr int kPanelChunks = kPanel * kValueBytes / 16;
constexpr int kPanelBytes = kPageUnit * kPanel * kValueBytes;
constexpr int kKGroupBytes = kTile.headSize / kPanel * kPanelBytes;
constexpr int kVGroupBytes =
    isLatent(kTile) ? kKGroupBytes : kTile.vHeadSize / kPanel * kPanelBytes;
constexpr int kVOffset = isLatent(kTile) ? 0 : kKeys / kPageUnit * kKGroupBytes;
constexpr int kProbsOffset = kKGroupBytes - kPanelBytes;
constexpr int kStageBytes = stageBytes(kTile);
constexpr int kQTailOffset = kStages * kStageBytes;
static_assert(kRows == 64 && kKeys == kPvWarps * kPageUnit);
static_assert(kTile.warps == kQkWarps + kPvWarps);

enum NamedBarrier { kWholeBlock = 1, kQkGroup, kPvGroups };

struct Control {
  float2 rescale[kStages][kRows / 2];  // of the rows n and n + 8 of each 16
  uint64_t full[kStages], ready[kStages], empty[kStages], inbox;
  TileScheduler scheduler;
  Role role;
  Segment segments[2];  // the next is found while this one is merged; no KV tiles: none is left
  uint32_t isLast;
};
static_assert(sizeof(Control) <= controlBytes(kTile));

__device__ __forceinline__ Control& control() {
  return *reinterpret_cast<Control*>(sharedMemory + sharedBytesOf(kTile) - controlBytes(kTile));
}

struct Stage : PipelineState<Stage, kStages> {
  __device__ __forceinline__ uint32_t data() const {
    return ptx::sharedAddress(sharedMemory) + stage * kStageBytes;
  }
  __device__ __forceinline__ uint32_t full() const { return at(control().full); }
  __device__ __forceinline__ uint32_t ready() const { return at(control().ready); }
  __device__ __forceinline__ uint32_t empty() const { return at(control().empty); }

 private:
  __device__ __forceinline__ uint32_t at(const uint64_t* barriers) const {
    return ptx::sharedAddress(barriers) + stage * 8;
  }
};

// This block's KV tiles of a segment, and the first key of one.
__device__ __forceinline__ int kvTilesOf(const Params& params, const Segment& segment) {
  const Divisor& ranks = params.schedule.ranks;
  return __reduce_max_sync(~0u,
                           ranks.divide(segment.kvTiles - control().role.rank + ranks.value - 1));
}

__device__ __forceinline__ int keyOf(const Params& params, const Segment& segment, int kvTile) {
  return segment.firstKey + (kvTile * params.schedule.ranks.value + control().role.rank) * kKeys;
}

// The byte of a 16-byte chunk of one of a panel's eight rows.
__device__ __forceinline__ uint32_t placeInPanel(uint32_t row, uint32_t chunk) {
  return (row * kPanelChunks + (chunk ^ row * kPanelChunks / 8)) * 16;
}

// For wgmma: rows in groups of eight, `kGroupBytes` apart, and panels side by side.
template <int kGroupBytes>
__device__ __forceinline__ uint64_t describe(uint32_t address, int offset) {
  constexpr uint64_t kSwizzle = uint64_t{8 / kPanelChunks} << 62;  // of 128 or 64 bytes
  return kSwizzle | uint64_t{kGroupBytes / 16} << 32 |
         ((address & 0x3ffff) / 16 + (offset / 16 + (kPanelBytes / 16 << 16)));
}

__device__ __forceinline__ void syncBlock() { ptx::syncNamed<kTile.warps * 32>(kWholeBlock); }

}  // namespace fmha::decode
