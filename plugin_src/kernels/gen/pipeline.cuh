// The variant's constants, and the rings through which its warps hand over work.
//
// Step n uses K and V stage n % kStages, and step record n % (2 * kStages).
//   planned   planner -> V loader   the record is written
//   kFull     planner -> maths      the record is written, and K (with Q, if first) has arrived
//   vLanded   V loader -> scrubber  V has arrived, in a ragged problem
//   vFull     either   -> maths     V is ready
//   kEmpty, vEmpty, qEmpty          every maths warp has finished with the buffer
// When the planner starts on step n, Q x K of step n - 1 - kStages is done, so the query tiles
// of at most kStages + 2 earlier steps are still to be stored: their ring outlasts them.
#pragma once

#include "kernels/gen/config.h"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/matrix.cuh"

namespace fmha::gen {

constexpr Tile kTile = FMHA_TILE;
constexpr SharedLayout kLayout = sharedLayout(kTile);
constexpr DType kType = kTile.type;
constexpr int kRows = kTile.rows;
constexpr int kKeys = kTile.keys;
constexpr int kStages = kTile.stages;
constexpr int kGroups = kTile.warps / 4;
constexpr int kStepWords = ceilDiv(kKeys, kMaskWordBits);
constexpr int kQkPanel = panelColumns(kTile.headSize);
constexpr int kVPanel = panelColumns(kTile.vHeadSize);
constexpr int kQBytes = tileBytes(kRows, kTile.headSize);
constexpr int kKBytes = tileBytes(kKeys, kTile.headSize);
constexpr int kVBytes = tileBytes(kKeys, kTile.vHeadSize);

static_assert(kRows == kTile.warps * kWarpRows && kTile.warps % 4 == 0);
static_assert(kStages == 2 || kStages == 4);
static_assert(kKeys % 16 == 0 && kTile.headSize % 16 == 0 && kTile.vHeadSize % 16 == 0);
static_assert(kStages + 3 <= kQueryTileRing);
static_assert(kStepWords <= kMaxStepWords && kLayout.total <= kSharedLimit);

extern __shared__ __align__(1024) unsigned char sharedMemory[];

__device__ __forceinline__ uint32_t sharedAt(int offset) {
  return ptx::sharedAddress(sharedMemory) + offset;
}

// A step's flags and its place in every ring. It is all that a maths warp remembers of a step, and
// being one word it stays in a uniform register, where wgmma needs its addresses.
struct StepState {
  enum Flag : uint32_t {
    kFirst = 1,    // of its query tile
    kLast = 2,     // likewise
    kMasked = 4,   // some scores are hidden
    kPacked = 8,   // ... by the packed mask
    kNothing = 16  // no step: before the block's first, or after its last
  };
  static constexpr int kTileShift = 5;
  static constexpr int kRecordShift = kStages == 2 ? 30 : 29;  // the top bits, so that it wraps
  uint32_t bits;

  static __device__ __forceinline__ StepState beforeFirst() {
    return {kNothing | ~0u << kRecordShift};
  }
  __device__ __forceinline__ bool is(Flag flag) const { return bits & flag; }
  __device__ __forceinline__ uint32_t record() const { return bits >> kRecordShift; }
  __device__ __forceinline__ uint32_t parity() const { return bits >> 31; }
  __device__ __forceinline__ uint32_t stage() const { return record() % kStages; }
  __device__ __forceinline__ uint32_t tiles() const {
    return (bits >> kTileShift) % kQueryTileRing;
  }
  __device__ __forceinline__ uint32_t qStage() const { return tiles() % kLayout.qStages; }
  __device__ __forceinline__ uint32_t qParity() const { return tiles() / kLayout.qStages % 2; }

  // The place of the following step, with no flags.
  __device__ __forceinline__ StepState next() const {
    constexpr uint32_t kPlace = ~0u << kRecordShift | (kQueryTileRing - 1) << kTileShift;
    return {(bits + (1u << kRecordShift) + (is(kLast) << kTileShift)) & kPlace};
  }

  __device__ __forceinline__ Step& step() const {
    return reinterpret_cast<Step*>(sharedMemory + kLayout.steps)[record()];
  }
  __device__ __forceinline__ QueryTile& queries() const {
    return reinterpret_cast<QueryTile*>(sharedMemory + kLayout.queryTiles)[tiles()];
  }
};

__device__ __forceinline__ uint32_t barrierAt(int n) { return sharedAt(kLayout.barriers + 8 * n); }
__device__ __forceinline__ uint32_t planned(int record) { return barrierAt(record); }
__device__ __forceinline__ uint32_t kFull(int stage) { return barrierAt(2 * kStages + stage); }
__device__ __forceinline__ uint32_t vFull(int stage) { return barrierAt(3 * kStages + stage); }
__device__ __forceinline__ uint32_t vLanded(int stage) { return barrierAt(4 * kStages + stage); }
__device__ __forceinline__ uint32_t kEmpty(int stage) { return barrierAt(5 * kStages + stage); }
__device__ __forceinline__ uint32_t vEmpty(int stage) { return barrierAt(6 * kStages + stage); }
__device__ __forceinline__ uint32_t qEmpty(int stage) { return barrierAt(7 * kStages + stage); }

// One warp calls this, before the block's first barrier.
__device__ __forceinline__ void initBarriers(int lane) {
  static_assert(7 * kStages + kLayout.qStages <= 32);
  if (lane < 7 * kStages + kLayout.qStages) {
    ptx::initBarrier(barrierAt(lane), lane < 5 * kStages ? 1 : kTile.warps);
  }
  ptx::fenceAsyncProxy();
}

}  // namespace fmha::gen
