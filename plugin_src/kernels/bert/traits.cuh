// The variant being compiled, and the register fragments that follow from it.
#pragma once

#include "kernels/bert/config.h"
#include "kernels/common/mask.cuh"

#define FMHA_UNROLL _Pragma("unroll")
#define FMHA_ROLLED _Pragma("unroll 1")

namespace fmha::bert {

constexpr Tile kTile = FMHA_TILE;
constexpr Geometry kGeometry = geometryOf(kTile);

constexpr bool kInt8 = kTile.type == DType::kInt8;
constexpr int kElementBytes = sizeOf(kTile.type);
constexpr bool kAllMasks = !(kTile.options & kPaddingOnly);
constexpr bool kAlwaysOffsets = kTile.options & kOffsetsOnly;
constexpr bool kExactSum = hasExactSum(kTile);
// The tensor core sums the rounded probabilities, so those of a row add up to exactly one.
constexpr bool kRoundedSum = kInt8 || !kExactSum;

constexpr int kRowTiles = kGeometry.warpRows / 16;
constexpr int kLaneRows = 2 * kRowTiles;  // see laneRow()
constexpr int kOutTiles = kTile.headSize / kGeometry.parts / 8;
constexpr int kDepthBytes = 32;  // of one mma
constexpr uint32_t kAllLanes = ~0u;

static_assert(kTile.headSize == kTile.vHeadSize && kGeometry.rowBytes % kDepthBytes == 0);
static_assert(kGeometry.rowWarps * kGeometry.warpRows == kTile.rows);
static_assert(kGeometry.rowWarps * kGeometry.splits * kGeometry.parts == kTile.warps);
static_assert(kGeometry.parts == 1 || (kGeometry.splits == 1 && !kInt8));
static_assert(kGeometry.warpKeys * kGeometry.splits == kTile.keys);
static_assert(kGeometry.warpKeys % kMaskWordBits == 0 && kGeometry.residentBlocks > 0);
static_assert(kInt8 || !(kTile.options & kFixedProbScale));

// kTiles tiles of 8 columns, for each 16 of a warp's rows, in the layout of common/mask.cuh.
template <int kTiles>
struct Fragment {
  float values[kRowTiles][4 * kTiles];

  __device__ __forceinline__ float* tile(int rowTile, int n) { return values[rowTile] + 4 * n; }

  // The lane's two adjacent columns of tile n.
  __device__ __forceinline__ float* pair(int row, int n) { return tile(row / 2, n) + row % 2 * 2; }

  // Calls visit(element, lane row, column less laneColumn()) on each.
  template <typename Visit>
  __device__ __forceinline__ void each(Visit visit) {
    FMHA_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      FMHA_UNROLL
      for (int i = 0; i < 4 * kTiles; ++i) visit(values[m][i], 2 * m + halfOf(i), columnOf(i));
    }
  }
};

template <int kCount, typename Visit>
__device__ __forceinline__ void unrolled(Visit visit) {
  FMHA_UNROLL
  for (int i = 0; i < kCount; ++i) visit(i);
}

// Keeps what is computed from `value` inside a rare branch. Moved out of the main loop, it would
// occupy registers for the whole of it.
__device__ __forceinline__ int unhoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

using ptx::kRounder;  // an INT8 accumulator that starts here needs no conversion

using RowValues = float[kLaneRows];

__device__ __forceinline__ int laneIndex() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int laneRow(int row) { return 8 * row + laneIndex() / 4; }
__device__ __forceinline__ int laneColumn() { return 2 * (threadIdx.x % 4); }

}  // namespace fmha::bert
