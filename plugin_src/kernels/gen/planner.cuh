// The warp that decides what its block does. It draws query tiles, finds the key tiles that each
// can see, publishes them as steps, and loads Q and K. No other warp knows of the schedule.
#pragma once

#include "kernels/common/carry.cuh"
#include "kernels/common/sequence.cuh"
#include "kernels/gen/loader.cuh"
#include "kernels/gen/scales.cuh"

namespace fmha::gen {

// With offsets the tensors have no batch axis, so `batch` is 0.
__device__ __forceinline__ QueryTile locateTile(const Params& params, int tile) {
  const Schedule& schedule = params.schedule;
  const int section = schedule.sectionTiles.divide(tile);
  const int within = tile - section * schedule.sectionTiles.value;
  const Divisor pairs =
      section == schedule.lastSection ? schedule.lastSectionPairs : schedule.sectionPairs;
  const int fromLast = pairs.divide(within);
  const int pair = section * schedule.sectionPairs.value + within - fromLast * pairs.value;
  const int rowTile = schedule.rowTiles - 1 - fromLast;
  const int batch = schedule.heads.divide(pair);
  const int head = pair - batch * schedule.heads.value;
  Slot slot{batch, rowTile * kRows};
  if (params.buffers.qOffsets != nullptr) {
    slot = locateSlot(params.shape, params.buffers.qOffsets, kRows, rowTile);
  }
  const Sequence sequence = sequenceOf(params.shape, params.buffers, slot.batch);
  return {batch,           head,
          slot.firstRow,   sequence.qLen,
          sequence.qStart, hasPages(params) ? slot.batch : sequence.kvStart,
          sequence.kvLen,  schedule.group.divide(head)};
}

// A key tile with something to see, unless `firstKey` has reached the end.
struct KeyTile {
  int firstKey;
  uint32_t flags;
  uint32_t keyWord;  // lane n holds word n of the key mask
};

// The steps read the key mask one after another, and would each wait for L2.
constexpr int kPrefetchedKeys = 32 * 8;  // a sector for each lane

__device__ __forceinline__ void prefetchKeyMask(const Params& params, const QueryTile& queries,
                                                int firstKey) {
  const int32_t* mask = params.buffers.keyMask + queries.batch * params.shape.keyMaskBatchStride;
  const int key = firstKey + ptx::laneNow() * (kPrefetchedKeys / 32);
  if (key < queries.kvLen) ptx::prefetchToL1(mask + key);
}

// Each of these two says whether its mask leaves any of the tile's keys below `end`.
__device__ __forceinline__ bool readKeyMask(const Params& params, const QueryTile& queries, int end,
                                            KeyTile& tile) {
  const int lane = ptx::laneNow();
  const int32_t* mask = params.buffers.keyMask + queries.batch * params.shape.keyMaskBatchStride +
                        tile.firstKey + lane;
  const int count = min(end - tile.firstKey, kKeys);
  int32_t values[kStepWords];
#pragma unroll
  for (int word = 0; word < kStepWords; ++word) {
    values[word] = word * 32 + lane < count ? __ldg(mask + word * 32) : 0;
  }
  prefetchKeyMask(params, queries, tile.firstKey + kKeys);
  int visible = 0;
#pragma unroll
  for (int word = 0; word < kStepWords; ++word) {
    const uint32_t bits = __ballot_sync(~0u, values[word] != 0);
    visible += __popc(bits);
    if (lane == word) tile.keyWord = bits;
  }
  if (visible < kKeys) tile.flags |= StepState::kMasked;
  return visible > 0;
}

__device__ __forceinline__ bool readMaskTiles(const Params& params, const QueryTile& queries,
                                              int end, KeyTile& tile) {
  static_assert(kRows <= 4 * kMaskTile && kRows % kMaskTile == 0);
  const int lane = ptx::laneNow();
  const Strides& strides = params.shape.maskTiles;
  const int row = queries.firstRow / kMaskTile + lane / 8;
  const int column = tile.firstKey / kMaskTile + lane % 8;
  const bool covered = lane / 8 < kRows / kMaskTile && row * kMaskTile < queries.qLen &&
                       column * kMaskTile < min(tile.firstKey + kKeys, end);
  int state = kTileHidden;
  if (covered) {
    state = __ldg(params.buffers.maskTiles + queries.batch * strides.batch +
                  queries.head * strides.head + row * strides.token + column);
  }
  if (__any_sync(~0u, covered && state != kTileVisible)) {
    tile.flags |= StepState::kMasked | StepState::kByRow | StepState::kPacked;
  }
  return __any_sync(~0u, state != kTileHidden);
}

__device__ __forceinline__ KeyTile findKeyTile(const Params& params, const QueryTile& queries,
                                               int firstKey, int end) {
  for (;; firstKey += kKeys) {
    KeyTile tile{firstKey, 0, ~0u};
    if (firstKey >= end) return tile;
    if (params.buffers.keyMask != nullptr && !readKeyMask(params, queries, end, tile)) continue;
    if (params.buffers.maskTiles == nullptr || readMaskTiles(params, queries, end, tile)) {
      return tile;
    }
  }
}

// There is one draw per tile, so the last one wraps the counter back to zero.
__device__ __forceinline__ int drawTile(const Schedule& schedule, int tile) {
  if (schedule.counter == nullptr) return tile + gridDim.x;
  const uint32_t drawn = ptx::laneNow() == 0 ? atomicInc(schedule.counter, schedule.tiles - 1) : 0;
  return gridDim.x + ptx::uniform(drawn);
}

__device__ __forceinline__ void publish(const Params& params, StepState state, const KeyTile& tile,
                                        int sharedTile) {
  const bool loadsQ = state.is(StepState::kFirst) && !quantisesQueries(params);
  const uint32_t full = kFull(state.stage());
  PageBox box;
  if (!kWidens) box.find(params, state, tile.firstKey);
  const float scale = kScaled ? stepScale(params, state.queries(), tile.firstKey) : 0;
  if (const int lane = ptx::laneNow(); lane < kStepWords) {
    state.step().keyBits[lane] =
        tile.keyWord & rangeBits({0, state.queries().kvLen}, tile.firstKey + lane * kMaskWordBits);
  }
  __syncwarp();
  if (ptx::electOne()) {
    state.step().state = state.bits;
    state.step().firstKey = tile.firstKey;
    if (kPromotes) state.step().sharedTile = sharedTile;
    if (kScaled) state.step().scale = kTile.scored || kBlockScaled ? scale : keptPositive(scale);
    ptx::arrive(planned(state.record()));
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

// For the step at `nextKey`, which follows `step` in the same query tile.
__device__ __forceinline__ uint32_t carryFlags(StepState step, int firstKey, int nextKey) {
  const bool crosses = kHasCarry && (firstKey ^ nextKey) >= accumulationInterval(kWeightType);
  return (crosses ? StepState::kCarries : 0) | (step.leavesCarry() ? StepState::kCarried : 0);
}

// What a block takes of a tile.
struct Part {
  int skippedRows = 0, rows = kRows;
  KeyRange keys = {0, kMaxLength};
  int sharedTile = -1;
};

// Publishes the steps of the query tile at `place`. Returns the place after them.
__device__ __forceinline__ StepState planSteps(const Params& params, StepState place,
                                               const Part& part) {
  const QueryTile& queries = place.queries();
  const int diagonal = diagonalOf(params.shape, {0, queries.qLen, 0, queries.kvLen});
  const int lastRow = min(queries.firstRow + part.rows, queries.qLen) - 1;
  const KeyRange top = visibleKeys(params.shape, queries.firstRow + diagonal, queries.kvLen);
  KeyRange bottom = visibleKeys(params.shape, lastRow + diagonal, queries.kvLen);
  if (kPromotes) bottom.end = min(bottom.end, part.keys.end);
  // A tile is published once the next one is known, and with it whether this one is the last.
  // Rows that see nothing still need their zeros: they get one step, of keys past the end.
  KeyTile tile{(queries.kvLen + 8) & ~7, 0, 0};
  const uint32_t busyGroups = static_cast<uint32_t>(lastRow - queries.firstRow) / kGroupRows + 1;
  place.bits |= StepState::kFirst | busyGroups << StepState::kGroupsShift;
  // Key tiles start so that an aligned bias stays aligned, boxes in pages, and steps in blocks.
  const int grain = kReadsPages ? params.boxKeys : kBlockScaled ? kKeys : 8;
  for (int from = (top.begin & -grain) + part.keys.begin;; from = tile.firstKey + kKeys) {
    const KeyTile next = findKeyTile(params, queries, from, bottom.end);
    const bool last = next.firstKey >= bottom.end;
    if (last || tile.firstKey < bottom.end) {
      place.bits |= tile.flags | (last ? StepState::kLast : 0);
      if (tile.firstKey + kKeys > queries.kvLen) place.bits |= StepState::kMasked;
      if (tile.firstKey < bottom.begin || min(tile.firstKey + kKeys, queries.kvLen) > top.end) {
        place.bits |= StepState::kMasked | StepState::kByRow;
      }
      publish(params, place, tile, part.sharedTile);
      place = {place.next().bits | (last ? 0 : carryFlags(place, tile.firstKey, next.firstKey))};
    }
    if (last) return place;
    tile = next;
  }
}

// Item n of the last wave. Returns its tile; a share of a KeySplit may have a `second` one.
__device__ __forceinline__ int findPart(const Schedule& schedule, int n, bool second, Part& part) {
  const KeySplit& split = schedule.keys;
  if (!kPromotes || split.total == 0) {
    const int tile = schedule.parts.divide(n);
    part.skippedRows = (n - tile * schedule.parts.value) * schedule.partRows;
    part.rows = min(schedule.partRows, kRows - part.skippedRows);
    return tile;
  }
  const int begin = n * split.share.value, end = min(begin + split.share.value, split.total);
  part.sharedTile = split.steps.divide(begin) + second;
  const int first = part.sharedTile * split.steps.value;
  part.keys = {max(begin - first, 0) * kKeys, (end - first) * kKeys};
  return part.sharedTile;
}

__device__ __forceinline__ void runPlanner(const Params& params) {
  const Schedule& schedule = params.schedule;
  StepState place = StepState::beforeFirst().next();
  bool second = false;
  for (int item = blockIdx.x; item < schedule.tiles;
       item = second ? item : drawTile(schedule, item)) {
    Part part;
    int tile = item;
    if (kSkipsGroups && item >= schedule.wholeTiles) {
      tile = schedule.wholeTiles + findPart(schedule, item - schedule.wholeTiles, second, part);
      second = part.sharedTile >= 0 && part.keys.end > schedule.keys.steps.value * kKeys;
    }
    QueryTile queries = locateTile(params, tile);
    queries.firstRow += part.skippedRows;
    if (queries.firstRow < 0 || queries.firstRow >= queries.qLen) continue;
    if (ptx::electOne()) {
      place.queries() = queries;
      if (quantisesQueries(params)) prefetchQueries(params, queries);
    }
    __syncwarp();
    place = planSteps(params, place, part);
  }
  ptx::wait(kEmpty(place.stage()), place.parity() ^ 1);
  if (ptx::electOne()) {
    place.step().state = place.bits | StepState::kNothing;
    ptx::arrive(planned(place.record()));
    ptx::arrive(kFull(place.stage()));
  }
}

}  // namespace fmha::gen
