// The warp that decides what its block does. It draws query tiles, finds the KV tiles that each can
// see, publishes a record of each, and loads Q and K. No other warp knows of the schedule.
#pragma once

#include "kernels/common/sequence.cuh"
#include "kernels/gen/load.cuh"
#include "kernels/gen/packed_order.cuh"
#include "kernels/gen/scales.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace fmha::gen {

__device__ __forceinline__ TilePlace locateTile(const Schedule& schedule, int tile) {
  const int section = schedule.sectionTiles.divide(tile);
  const int within = tile - section * schedule.sectionTiles.value;
  const Divisor pairs =
      section == schedule.lastSection ? schedule.lastSectionPairs : schedule.sectionPairs;
  const int fromLast = pairs.divide(within);
  const int pair = section * schedule.sectionPairs.value + within - fromLast * pairs.value;
  const int rowTile = schedule.rowTiles - 1 - fromLast;
  const int batch = schedule.heads.divide(pair);
  return {batch, pair - batch * schedule.heads.value, rowTile * kRows};
}

// The tile scheduler takes over a microsecond to reach its first load, while memory would idle. So
// another warp fetches what that load will most likely ask for into L2.
__device__ __forceinline__ void prefetchFirstTile(const Params& params) {
  const Schedule& schedule = params.schedule;
  if (kReadsPages || kSplitsKeys || kBlockScaled || params.buffers.qOffsets != nullptr ||
      blockIdx.x >= schedule.wholeTiles) {
    return;
  }
  const TilePlace at = locateTile(schedule, blockIdx.x);
  if (!ptx::electOne()) return;
  if (params.shape.windowLeft < 0 && params.shape.chunkSize == 0) {
    prefetchTile(params.k, 0, schedule.group.divide(at.head), at.sequence);
  }
  prefetchTile(params.q, at.firstRow, at.head, at.sequence);
}

// With offsets the tensors have no batch axis, so `batch` is 0.
__device__ __forceinline__ QueryTile queriesAt(const Params& params, const TilePlace& at) {
  const Sequence sequence = sequenceOf(params.shape, params.buffers, at.sequence);
  return {params.buffers.qOffsets != nullptr ? 0 : at.sequence,
          at.head,
          at.firstRow,
          sequence.qLen,
          sequence.qStart,
          hasPages(params) ? at.sequence : sequence.kvStart,
          sequence.kvLen,
          params.schedule.group.divide(at.head)};
}

// A KV tile with something to see, unless `firstKey` has reached the end.
struct Candidate {
  int firstKey;
  uint32_t flags;
  uint32_t keyWord;  // lane n holds word n of the key mask
};

// The key mask is read one KV tile after another, and each would wait for L2.
constexpr int kPrefetchedKeys = 32 * 8;  // a sector for each lane

__device__ __forceinline__ const int32_t* keyMaskOf(const Params& params,
                                                    const QueryTile& queries) {
  return keyMaskOf(params.shape, params.buffers, queries.batch,
                   hasPages(params) ? 0 : queries.kvStart);
}

__device__ __forceinline__ void prefetchKeyMask(const Params& params, const QueryTile& queries,
                                                int firstKey) {
  const int32_t* mask = keyMaskOf(params, queries);
  const int key = firstKey + ptx::laneNow() * (kPrefetchedKeys / 32);
  if (key < queries.kvLen) ptx::prefetchToL1(mask + key);
}

// Says whether the key mask leaves any of the tile's keys below `end`.
__device__ __forceinline__ bool readKeyMask(const Params& params, const QueryTile& queries, int end,
                                            Candidate& tile) {
  const int lane = ptx::laneNow();
  const int32_t* mask = keyMaskOf(params, queries) + tile.firstKey + lane;
  const int count = min(end - tile.firstKey, kKeys);
  int32_t values[kKvTileWords];
#pragma unroll
  for (int word = 0; word < kKvTileWords; ++word) {
    values[word] = word * 32 + lane < count ? __ldg(mask + word * 32) : 0;
  }
  prefetchKeyMask(params, queries, tile.firstKey + kKeys);
  int visible = 0;
#pragma unroll
  for (int word = 0; word < kKvTileWords; ++word) {
    const uint32_t bits = __ballot_sync(~0u, values[word] != 0);
    visible += __popc(bits);
    if (lane == word) tile.keyWord = bits;
  }
  if (visible < kKeys) tile.flags |= KvTileState::kMasked;
  return visible > 0;
}

// The states of 32 neighbouring tiles of the packed mask, for all rows of one query tile.
class MaskTileWindow {
 public:
  // How many whole KV tiles from this one on the mask hides, as far as one look can tell.
  __device__ __forceinline__ int hiddenKvTiles(const Params& params, const QueryTile& queries,
                                               int end, Candidate& tile) {
    const int first = tile.firstKey >> kShift;
    const int last = min(tile.firstKey + kKeys, end) - 1 >> kShift;
    if (first < first_ || last >= first_ + 32) load(params, queries, first);
    const int skipped = first - first_;
    const uint32_t own = (2u << last - first) - 1;
    if (partial_ >> skipped & own) {
      tile.flags |= KvTileState::kMasked | KvTileState::kByRow | KvTileState::kPacked;
    }
    if (shown_ >> skipped & own) return 0;
    const int hidden = min(__clz(__brev(shown_ >> skipped)), 32 - skipped);
    return max((first + hidden) * kMaskTile - tile.firstKey, kKeys) / kKeys;
  }

 private:
  static constexpr int kShift = 6;
  static_assert(1 << kShift == kMaskTile && kRows % kMaskTile == 0);

  __device__ __forceinline__ void load(const Params& params, const QueryTile& queries, int first) {
    const Strides& strides = params.shape.maskTiles;
    const int column = min(first + ptx::laneNow(), params.shape.kvLen - 1 >> kShift);
    const int32_t* states = params.buffers.maskTiles + queries.batch * strides.batch +
                            queries.head * strides.head + column;
    uint32_t any = 0;  // a bit for each state
#pragma unroll
    for (int row = 0; row < kRows; row += kMaskTile) {
      any |= 1 << __ldg(states +
                        (min(queries.firstRow + row, queries.qLen - 1) >> kShift) * strides.token);
    }
    first_ = first;
    shown_ = __ballot_sync(~0u, any != 1 << kTileHidden);
    partial_ = __ballot_sync(~0u, any != 1 << kTileVisible);
  }

  int first_ = kMaxLength;
  uint32_t shown_, partial_;  // a bit for each: it shows some keys, and it hides some
};

__device__ __forceinline__ Candidate findCandidate(const Params& params, const QueryTile& queries,
                                                   int firstKey, int end, MaskTileWindow& window) {
  for (int hidden;; firstKey += hidden * kKeys) {
    Candidate tile{firstKey, 0, ~0u};
    if (firstKey >= end) return tile;
    hidden =
        params.buffers.maskTiles != nullptr ? window.hiddenKvTiles(params, queries, end, tile) : 0;
    if (params.buffers.keyMask != nullptr && hidden == 0) {
      hidden = !readKeyMask(params, queries, end, tile);
    }
    if (hidden == 0) return tile;
  }
}

// There is one draw per tile, so the last one wraps the counter back to zero. With offsets there
// may be fewer, and PackedOrder clears it.
__device__ __forceinline__ uint32_t draw(const Schedule& schedule) {
  return ptx::laneNow() == 0 ? atomicInc(counterOf(schedule), schedule.tiles - 1) : 0;
}

__device__ __forceinline__ int nextItem(const Schedule& schedule, int item, uint32_t drawnAhead) {
  if (schedule.counter == nullptr) return item + gridDim.x;
  return gridDim.x + ptx::uniform(schedule.drawsAhead ? drawnAhead : draw(schedule));
}

// Returns what KvTileState says of them.
__device__ __forceinline__ uint32_t recordKeyBits(KvTileState state, const Candidate& tile) {
  const int lane = ptx::laneNow();
  const bool has = lane < kKvTileWords;
  const uint32_t bits =
      tile.keyWord & rangeBits({0, state.queries().kvLen}, tile.firstKey + lane * kMaskWordBits);
  if (has) state.record().keyBits[lane] = bits;
  return __ballot_sync(~0u, has && bits != 0) << KvTileState::kLiveShift |
         __ballot_sync(~0u, has && bits != ~0u) << KvTileState::kCutShift;
}

__device__ __forceinline__ void publish(const Params& params, KvTileState state,
                                        const Candidate& tile, int sharedTile) {
  const bool loadsQ = state.is(KvTileState::kFirst) && !quantisesQueries(params);
  const uint32_t full = kFull(state.stage());
  PageBox box;
  if (!kWidens) box.find(params, state, tile.firstKey);
  const float scale = kScaled ? kvTileScale(params, state.queries(), tile.firstKey) : 0;
  if (state.is(KvTileState::kMasked)) state.bits |= recordKeyBits(state, tile);
  __syncwarp();
  if (state.is(KvTileState::kOpens)) awaitSetUp();
  if (ptx::electOne()) {
    state.record().state = state.bits;
    state.record().firstKey = tile.firstKey;
    if (kPromotes) state.record().sharedTile = sharedTile;
    if (kScaled)
      state.record().scale = kTile.scoreMod || kBlockScaled ? scale : keptPositive(scale);
    ptx::arrive(scheduled(state.recordIndex()));
  }
  ptx::wait(kEmpty(state.stage()), state.parity() ^ 1);
  if (ptx::electOne()) {
    ptx::arriveExpecting(full, (kWidens ? 0 : kKBytes) + kBiasBytes + (loadsQ ? kQBytes : 0));
    loadKeyRows(state.loadedK(), loadedKPanels(), params.k, state, tile.firstKey, full);
  }
  if (!kWidens) box.load(state.loadedK(), loadedKPanels(), params.k, state, full);
  if (loadsQ) {
    ptx::wait(qEmpty(state.qStage()), state.qParity() ^ 1);
    if (ptx::electOne()) loadQueries(params, state);
  }
  if (kBiasBytes > 0 && ptx::electOne()) loadBias(params, state, tile.firstKey);
  __syncwarp();
}

// For the KV tile at `nextKey`, which follows `kvTile` in the same query tile.
__device__ __forceinline__ uint32_t carryFlags(KvTileState kvTile, int firstKey, int nextKey) {
  const bool crosses = kHasCarry && (firstKey ^ nextKey) >= accumulationInterval(kProbType);
  return (crosses ? KvTileState::kCarries : 0) | (kvTile.leavesCarry() ? KvTileState::kCarried : 0);
}

// What a block takes of a tile.
struct Part {
  int skippedRows = 0, rows = kRows;
  KeyRange keys = {0, kMaxLength};
  int sharedTile = -1;
};

// Publishes the KV tiles of the query tile at `place`. Returns the place after them.
__device__ __forceinline__ KvTileState scheduleKvTiles(const Params& params, KvTileState place,
                                                       const Part& part) {
  const QueryTile& queries = place.queries();
  const int diagonal = diagonalOf(params.shape, {0, queries.qLen, 0, queries.kvLen});
  const int lastRow = min(queries.firstRow + part.rows, queries.qLen) - 1;
  const KeyRange top = visibleKeys(params.shape, queries.firstRow + diagonal, queries.kvLen);
  KeyRange bottom = visibleKeys(params.shape, lastRow + diagonal, queries.kvLen);
  if (kPromotes) bottom.end = min(bottom.end, part.keys.end);
  // A tile is published once the next one is known, and with it whether this one is the last.
  // Rows that see nothing still need their zeros: they get one KV tile, of keys past the end.
  Candidate tile{(queries.kvLen + 8) & ~7, 0, 0};
  const uint32_t busyGroups = static_cast<uint32_t>(lastRow - queries.firstRow) / kGroupRows + 1;
  place.bits |= KvTileState::kFirst | busyGroups << KvTileState::kGroupsShift;
  // KV tiles start so that an aligned bias stays aligned, boxes in pages, and keys in one scale.
  const int grain = kReadsPages ? params.boxKeys : kBlockScaled ? kKeys : 8;
  int begin = (top.begin & -grain) + part.keys.begin;
  if constexpr (kSplitsKeys) {
    const int share = ceilDiv<uint32_t>(max(bottom.end - begin, 0), gridDim.y * kKeys) * kKeys;
    begin += blockIdx.y * share;
    bottom.end = min(bottom.end, begin + share);
  }
  // ALiBi lifts the scores towards the diagonal, and each rise would redo a KV tile. So the walk
  // starts there, and takes the keys before it last.
  int from = begin, end = bottom.end;
  if (kIsLazy && kTile.scoreMod && params.buffers.alibiSlopes != nullptr) {
    from += max(min(queries.firstRow + diagonal, end - 1) - begin, 0) / kKeys * kKeys;
  }
  MaskTileWindow window;
  for (int pivot = from;;) {
    const Candidate next = findCandidate(params, queries, from, end, window);
    const bool last = next.firstKey >= end;
    if (kIsLazy && kTile.scoreMod && last && pivot > begin) {
      end = pivot;
      from = pivot = begin;
      continue;
    }
    if (last || tile.firstKey < bottom.end) {
      place.bits |= tile.flags | (last ? KvTileState::kLast : 0);
      if (kHasCarry && kIsLazy && last && place.is(KvTileState::kCarried)) {
        place.bits |= KvTileState::kCarries;
      }
      if (tile.firstKey + kKeys > queries.kvLen) place.bits |= KvTileState::kMasked;
      if (tile.firstKey < bottom.begin || min(tile.firstKey + kKeys, queries.kvLen) > top.end) {
        place.bits |= KvTileState::kMasked | KvTileState::kByRow;
      }
      publish(params, place, tile, part.sharedTile);
      place = {place.next().bits | (last ? 0 : carryFlags(place, tile.firstKey, next.firstKey))};
    }
    if (last) return place;
    tile = next;
    from = next.firstKey + kKeys;
  }
}

// Item n of the last wave. Returns its tile; a share of stream-K may have a `second` one.
__device__ __forceinline__ int findPart(const Schedule& schedule, int n, bool second, Part& part) {
  const StreamK& split = schedule.keys;
  if (!kPromotes || split.total == 0) {
    const int tile = schedule.parts.divide(n);
    part.skippedRows = (n - tile * schedule.parts.value) * schedule.partRows;
    part.rows = min(schedule.partRows, kRows - part.skippedRows);
    return tile;
  }
  const int begin = n * split.share.value, end = min(begin + split.share.value, split.total);
  part.sharedTile = split.kvTiles.divide(begin) + second;
  const int first = part.sharedTile * split.kvTiles.value;
  part.keys = {max(begin - first, 0) * kKeys, (end - first) * kKeys};
  return part.sharedTile;
}

__device__ __forceinline__ void runTileScheduler(const Params& params) {
  const Schedule& schedule = params.schedule;
  KvTileState place{KvTileState::beforeFirst().next().bits | KvTileState::kOpens};
  bool second = false;
  PackedOrder packed;
  uint32_t drawnAhead = 0;
  for (int item = blockIdx.x;; item = second ? item : nextItem(schedule, item, drawnAhead)) {
    Part part;
    TilePlace at;
    if (!kBlockScaled && params.buffers.qOffsets != nullptr) {
      if (!packed.locate(params, item, at)) break;
    } else {
      if (item >= schedule.tiles) break;
      int tile = item;
      if (kSkipsGroups && item >= schedule.wholeTiles) {
        tile = schedule.wholeTiles + findPart(schedule, item - schedule.wholeTiles, second, part);
        second = part.sharedTile >= 0 && part.keys.end > schedule.keys.kvTiles.value * kKeys;
      }
      at = locateTile(schedule, tile);
      at.firstRow += part.skippedRows;
    }
    const QueryTile queries = queriesAt(params, at);
    // Loads return in order, so those above must not wait behind this.
    if (schedule.drawsAhead) drawnAhead = draw(schedule);
    if (queries.firstRow >= queries.qLen) continue;
    if (ptx::electOne()) {
      place.queries() = queries;
      if (kTile.scoreMod) place.biasBatch() = params.shape.bias.batch != 0 ? at.sequence : 0;
      if (quantisesQueries(params)) {  // the consumers read them, in 16 bits
        prefetchTile<2>(params.q, queries.firstRow, queries.head, queries.batch);
      }
    }
    __syncwarp();
    place = scheduleKvTiles(params, place, part);
  }
  if (place.is(KvTileState::kOpens)) awaitSetUp();
  ptx::wait(kEmpty(place.stage()), place.parity() ^ 1);
  if (ptx::electOne()) {
    place.record().state = place.bits | KvTileState::kNothing;
    ptx::arrive(scheduled(place.recordIndex()));
    ptx::arrive(kFull(place.stage()));
  }
}

}  // namespace fmha::gen
