// The variant's constants, and the rings through which its warps hand over work.
//
// KV tile n uses K and V stage n % kStages, and record n % (2 * kStages).
//
// clang-format off
//   Barrier    From            To               Says that
//   scheduled  tile scheduler  V producer       the record is written
//   kFull      tile scheduler  consumers        so it is, and K, any bias and any Q are in
//   vLanded    V producer      transform warps  V is in, and needs transforming
//   vFull      either of them  consumers        V is ready, and any first buffer is free again
//   kEmpty     consumers       tile scheduler   every consumer warp has finished with this K
//   qEmpty     consumers       tile scheduler   ... with this Q
//   vEmpty     consumers       V's writer       ... with this V
// clang-format on
//
// A cache that is widened brings K with V, and the warps that widen K arrive on kFull too.
//
// When the tile scheduler starts on KV tile n, Q x K of KV tile n - 1 - kStages is done. So record
// n is free, and the query tiles of at most kStages + 2 earlier KV tiles are still to be stored:
// their ring outlasts them.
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
constexpr int kProducers = producerGroups(kTile);
constexpr int kKvTileWords = ceilDiv(kKeys, kMaskWordBits);
constexpr int kQBytes = kLayout.q.bytes();
constexpr int kKBytes = kLayout.k.bytes();
constexpr int kVBytes = kLayout.v.bytes();
constexpr int kBiasBytes = kLayout.bias.bytes();
constexpr bool kIsLazy = kTile.options & kLazyRescale;
constexpr bool kSumsByOnes = sumsByOnes(kTile);
constexpr bool kSumsExactly = kTile.options & kExactSum;
constexpr bool kSplitsKeys = kTile.options & kKvSplits;
constexpr bool kSkipsGroups = skipsGroups(kTile);
constexpr bool kPromotes = isPromoted(kTile);
constexpr bool kInt8 = isInt8(kTile);
constexpr bool kWidens = widens(kTile);
constexpr bool kBlockScaled = kPromotes && kType == DType::kInt8;
constexpr bool kOffsetsScores = offsetsScores(kTile);
constexpr bool kScaled = kTile.kvType == DType::kE4M3 || kTile.kvType == DType::kE2M1;
constexpr bool kReadsScales = kScaled || kTile.options & kDeviceScales;
constexpr DType kProbType = kInt8 || kWidens ? DType::kF16 : kType;  // and V's, once transformed
constexpr bool kHasCarry = is16Bit(kType);
// See v_producer.cuh. Of a cache that is widened, one half of these warps takes K and the other V.
constexpr int kTransformWarps = is16Bit(kTile.kvType) ? 1 : 4 * kProducers - 2;
constexpr int kWideners = kTransformWarps / 2;

// Device code may copy a constant, but not call its methods with run-time arguments.
__device__ constexpr Panels qPanels() { return kLayout.q; }
__device__ constexpr Panels loadedKPanels() { return kLayout.loadedK; }
__device__ constexpr Panels loadedVPanels() { return kLayout.loadedV; }
__device__ constexpr Panels vPanels() { return kLayout.v; }
__device__ constexpr Panels biasPanels() { return kLayout.bias; }

static_assert(kRows == kTile.warps * kWarpRows && kTile.warps % 4 == 0);
static_assert(kStages == 2 || kStages == 4);
static_assert(kKeys % 16 == 0 && kTile.headSize % 16 == 0 && kTile.vHeadSize % 8 == 0);
static_assert(kStages + 3 <= kQueryTileRing);
static_assert(kKvTileWords <= kMaxKvTileWords && kLayout.total <= sharedLimit(kTile));
static_assert(kIsLazy || !kInt8);
static_assert(sizeOf(keyTypeOf(kTile)) == sizeOf(kTile.kvType) || kLayout.k.count == 1,
              "see loadTile()");
static_assert(!(kTile.options & kDeviceScales) ||
              (kIsLazy && !kTile.scoreMod && !kSumsExactly && !kSplitsKeys));
static_assert(!kSplitsKeys || (kSumsByOnes && !kInt8 && !kTile.scoreMod));
static_assert(!splitsColumns(kTile) || (is16Bit(kTile.kvType) && !kSkipsGroups));
static_assert(!kSumsExactly || (kSumsByOnes && !kInt8 && !kTile.scoreMod));

extern __shared__ __align__(1024) unsigned char sharedMemory[];

__device__ __forceinline__ uint32_t sharedAt(int offset) {
  return ptx::sharedAddress(sharedMemory) + offset;
}

template <typename T>
__device__ __forceinline__ T& shared(int offset) {
  return *reinterpret_cast<T*>(sharedMemory + offset);
}

// This block's first, of V and the output.
__device__ __forceinline__ int firstColumn() {
  return splitsColumns(kTile) ? blockIdx.y * kTile.vHeadSize : 0;
}

__device__ __forceinline__ uint32_t* counterOf(const Schedule& schedule) {
  return schedule.counter + (splitsColumns(kTile) ? blockIdx.y : 0);
}

// A KV tile's flags and its place in every ring. It is all that a consumer warp remembers of it,
// and being one word it stays in a uniform register, where wgmma needs its addresses.
struct KvTileState {
  enum Flag : uint32_t {
    kFirst = 1,          // of its query tile
    kLast = 2,           // likewise
    kMasked = 4,         // some scores are hidden
    kByRow = 8,          // ... not alike in every row
    kPacked = 16,        // ... by the packed mask
    kNothing = 32,       // no KV tile: before the block's first, or after its last
    kPending = 64,       // only the place is known: the KV tile has yet to be awaited
    kCarries = 1 << 10,  // starts an accumulation interval: the output so far goes to the carry
    kCarried = 1 << 11,  // an earlier KV tile of its query tile did
    kOpens = 1 << 12     // the block's first, before which the barriers may not be ready
  };
  static constexpr int kTileShift = 7;
  static constexpr int kGroupsShift = 16;
  static constexpr int kLiveShift = 19, kCutShift = 24;
  static_assert(kKvTileWords <= kCutShift - kLiveShift);
  static constexpr int kRecordShift = kStages == 2 ? 30 : 29;  // the top bits, so that it wraps
  uint32_t bits;

  static __device__ __forceinline__ KvTileState beforeFirst() {
    return {kNothing | ~0u << kRecordShift};
  }
  __device__ __forceinline__ bool is(Flag flag) const { return bits & flag; }
  __device__ __forceinline__ bool leavesCarry() const {
    return kHasCarry && bits & (kCarries | kCarried);
  }
  __device__ __forceinline__ uint32_t recordIndex() const { return bits >> kRecordShift; }
  __device__ __forceinline__ uint32_t parity() const { return bits >> 31; }
  __device__ __forceinline__ uint32_t stage() const { return recordIndex() % kStages; }
  __device__ __forceinline__ uint32_t tiles() const {
    return (bits >> kTileShift) % kQueryTileRing;
  }
  // In a query tile's first KV tile: the warpgroups that have any of its rows.
  __device__ __forceinline__ int busyGroups() const { return (bits >> kGroupsShift) % 8; }
  // In a masked KV tile, a bit for each word of its keyBits: it shows some key, and it hides some.
  __device__ __forceinline__ uint32_t liveWords() const { return bits >> kLiveShift; }
  __device__ __forceinline__ uint32_t cutWords() const { return bits >> kCutShift; }
  __device__ __forceinline__ uint32_t qStage() const { return tiles() % kLayout.qStages; }
  __device__ __forceinline__ uint32_t qParity() const { return tiles() / kLayout.qStages % 2; }

  // Offsets of the buffers that TMA fills.
  __device__ __forceinline__ int loadedK() const {
    return kLayout.loadedKStart + stage() * loadedKPanels().bytes();
  }
  __device__ __forceinline__ int loadedV() const {
    return kLayout.loadedVStart +
           stage() * (is16Bit(kTile.kvType) ? kVBytes : loadedVPanels().bytes());
  }

  // The place of the following KV tile, with no flags.
  __device__ __forceinline__ KvTileState next() const {
    constexpr uint32_t kPlace = ~0u << kRecordShift | (kQueryTileRing - 1) << kTileShift;
    return {(bits + (1u << kRecordShift) + (is(kLast) << kTileShift)) & kPlace};
  }

  __device__ __forceinline__ KvTileRecord& record() const {
    return reinterpret_cast<KvTileRecord*>(sharedMemory + kLayout.recordsStart)[recordIndex()];
  }
  __device__ __forceinline__ QueryTile& queries() const {
    return reinterpret_cast<QueryTile*>(sharedMemory + kLayout.queryTilesStart)[tiles()];
  }
  // The query tile's index along the bias's first axis, which counts sequences with offsets too.
  __device__ __forceinline__ int32_t& biasBatch() const {
    return reinterpret_cast<int32_t*>(sharedMemory + kLayout.biasBatchesStart)[tiles()];
  }
};

__device__ __forceinline__ uint32_t barrierAt(int n) {
  return sharedAt(kLayout.barriersStart + 8 * n);
}
__device__ __forceinline__ uint32_t scheduled(int record) { return barrierAt(record); }
__device__ __forceinline__ uint32_t kFull(int stage) { return barrierAt(2 * kStages + stage); }
__device__ __forceinline__ uint32_t vFull(int stage) { return barrierAt(3 * kStages + stage); }
__device__ __forceinline__ uint32_t vLanded(int stage) { return barrierAt(4 * kStages + stage); }
__device__ __forceinline__ uint32_t kEmpty(int stage) { return barrierAt(5 * kStages + stage); }
__device__ __forceinline__ uint32_t vEmpty(int stage) { return barrierAt(6 * kStages + stage); }
__device__ __forceinline__ uint32_t qEmpty(int stage) { return barrierAt(7 * kStages + stage); }

constexpr int kBarriers = 7 * kStages + kLayout.qStages;

// Every warp calls this once, before it uses a barrier. The tile scheduler does so only when it has
// found its first KV tile.
__device__ __forceinline__ void awaitSetUp() { __barrier_sync(0); }

// One lane does them all: shared among lanes, each would cost a fence.
template <int kBegin, int kEnd>
__device__ __forceinline__ void initBarriers() {
  if (!ptx::electOne()) return;
#pragma unroll
  for (int n = kBegin; n < kEnd; ++n) {
    const int producers[] = {1, 1, kWidens ? 1 + kWideners : 1, kTransformWarps, kWidens ? 2 : 1};
    ptx::initBarrier(barrierAt(n), n < 5 * kStages ? producers[n / kStages] : kTile.warps);
  }
  ptx::fenceAsyncProxy();
}

}  // namespace fmha::gen
