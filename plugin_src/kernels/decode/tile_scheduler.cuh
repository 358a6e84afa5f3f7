// Finds a split's work from the lengths on the device, as in stream-K: the KV tiles of all
// sequences lie end to end on one line, cut into equal shares. Every warp gets the same answer.
#pragma once

#include "kernels/common/pages.cuh"
#include "kernels/decode/config.h"

namespace fmha::decode {

constexpr Tile kTile = FMHA_TILE;
constexpr DType kType = kTile.type;
constexpr bool kIsQuantised = !is16Bit(kTile.kvType);
constexpr bool kIsFp8 = kType == DType::kE4M3;  // both products are
constexpr bool kHasCarry = !kIsFp8;             // FP8 adds each KV tile's product in FP32
constexpr int kRows = kTile.rows;
constexpr int kKeys = kTile.keys;
constexpr int kStages = kTile.stages;

extern __shared__ __align__(1024) unsigned char sharedMemory[];

// This block's place in the grid.
struct Role {
  int split, headSlice, rank, kvHead, firstColumn, tile;
};

__device__ __forceinline__ Role roleOf(const Schedule& schedule) {
  const int cluster = schedule.ranks.divide(blockIdx.x);
  const int split = schedule.headSlices.divide(cluster);
  const int headSlice = cluster - split * schedule.headSlices.value;
  const int part = schedule.tiles.divide(headSlice);
  const int kvHead = schedule.parts.divide(part);
  return {split,
          headSlice,
          static_cast<int>(blockIdx.x) - cluster * schedule.ranks.value,
          kvHead,
          (part - kvHead * schedule.parts.value) * kTile.vHeadSize,
          headSlice - part * schedule.tiles.value};
}

// One tile of rows against the split's share of one sequence's keys.
struct Segment {
  int batch;
  Sequence sequence;
  int firstRow, rows;
  int firstKey, kvTiles;
  KeyRange clear;          // keys that every row sees
  int firstSplit, splits;  // that share the sequence
  // The share is longer than an accumulation interval, and has a segment before this one, or after.
  bool resumes, pauses;
};

__device__ __forceinline__ bool isMasked(KeyRange clear, int firstKey) {
  return firstKey < clear.begin || firstKey + kKeys > clear.end;
}

// The query of a tile's row. Rows past the end repeat the last one.
struct Query {
  int token, head;
};

__device__ __forceinline__ Query queryOf(const Params& params, const Role& role,
                                         const Segment& segment, int row) {
  const Divisor& group = params.schedule.group;
  row = segment.firstRow + min(row, segment.rows - 1);
  const int token = group.divide(row);
  return {token, (role.kvHead - token) * group.value + row};
}

// In elements, for Q or the output. With offsets their batch stride is 0.
__device__ __forceinline__ int64_t offsetOf(const Strides& strides, const Segment& segment,
                                            Query query) {
  return segment.batch * strides.batch + query.head * strides.head +
         (segment.sequence.qStart + query.token) * strides.token;
}

// The product of a scale and of up to two more on the device.
__device__ __forceinline__ float scaleOf(float scale, const float* first, const float* second) {
  return scale * (first != nullptr ? __ldg(first) : 1) * (second != nullptr ? __ldg(second) : 1);
}

// The outer indices of K and V, pages or sequences, for a run of key groups that a warp loads in
// order. Each lane looks one up, a whole round of 32 before it is needed.
class OuterIndices {
 public:
  // `producer.keyOfGroup(n)` is the first key of group n, or kMaxLength if there is no such group.
  template <typename Producer>
  __device__ __forceinline__ void start(const Params& params, const Segment& segment,
                                        const Producer& producer) {
    now_ = inPool(params, find(params, segment, producer.keyOfGroup(threadIdx.x % 32)));
    next_ = find(params, segment, producer.keyOfGroup(threadIdx.x % 32 + 32));
  }

  // Called before group n is read.
  template <typename Producer>
  __device__ __forceinline__ void reach(const Params& params, const Segment& segment,
                                        const Producer& producer, int n) {
    if (n % 32 != 0 || n == 0) return;
    now_ = inPool(params, next_);
    next_ = find(params, segment, producer.keyOfGroup(n + 32 + threadIdx.x % 32));
  }

  __device__ __forceinline__ int of(int n) const { return __shfl_sync(~0u, now_, n); }

 private:
  // Garbage stays inside.
  static __device__ __forceinline__ int inPool(const Params& params, int index) {
    return min(max(index, 0), params.schedule.lastOuterIndex);
  }

  static __device__ __forceinline__ int find(const Params& params, const Segment& segment,
                                             int key) {
    const int32_t* table = params.buffers.pageTable;
    int index = segment.batch;
    if (table != nullptr && key < segment.sequence.kvLen) {
      index = __ldg(entryOf(params.shape.paging, table, segment.batch, key));
    }
    return index;
  }

  int now_, next_;
};

// A key's index along the tokens of K and V. Without pages, the host gives a page endless tokens.
__device__ __forceinline__ int tokenIndexOf(const Params& params, const Segment& segment, int key) {
  return segment.sequence.kvStart + tokenInPage(params.shape.paging, key);
}

// All lanes of a warp call each method.
class TileScheduler {
 public:
  __device__ __forceinline__ void start(const Params& params, int split) {
    start(params, split,
          [&](int batch) { return sequenceOf(params.shape, params.buffers, batch); });
  }

  // Lane n reads the sequences n, n + 32 and so on through `read`.
  template <typename Read>
  __device__ __forceinline__ void start(const Params& params, int split, Read read) {
    const Schedule& schedule = params.schedule;
    batch_ = split;
    tile_ = splits_ = position_ = begin_ = total_ = done_ = 0;
    end_ = INT32_MAX;
    if (!schedule.streamK) return;

    const int lane = threadIdx.x % 32;
    int firstSpan = 0;
#pragma unroll 1
    for (int first = (params.shape.batch - 1) & -32; first >= 0; first -= 32) {
      firstSpan = spanOf(params, first + lane, read);
      total_ += firstSpan;
    }
    total_ = __reduce_add_sync(~0u, total_);
    splits_ = schedule.splits.value;
    if (total_ >= splits_ * schedule.leastShare) {
      cut(split, [&](int number) { return schedule.splits.divide(number); });
    } else {
      splits_ = max(total_ / schedule.leastShare, 1);
      if (splits_ > params.shape.batch) splits_ -= splits_ % params.shape.batch;
      cut(split, [&](uint32_t number) { return number / splits_; });
      if (split >= splits_) end_ = 0;
    }
    batch_ = 0;
    if (split >= splits_) return;
    for (int through = firstSpan; params.shape.batch > 1 && begin_ > 0;) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(~0u, through, distance);
        if (lane >= distance) through += earlier;
      }
      const bool passed = position_ + through <= begin_;
      const int count = __popc(__ballot_sync(~0u, passed));
      position_ += __reduce_max_sync(~0u, passed ? through : 0);
      batch_ += count;
      if (count < 32) break;
      through = spanOf(params, batch_ + lane, read);
    }
  }

  // False when the split has no more work.
  __device__ __forceinline__ bool next(const Params& params, const Role& role, Segment& segment) {
    const Schedule& schedule = params.schedule;
    while (batch_ < params.shape.batch && position_ < end_) {
      const int batch = batch_, tile = tile_, position = position_;
      const Extent extent = extentOf(params, sequenceOf(params.shape, params.buffers, batch));
      if (++tile_ >= extent.tiles) {
        tile_ = 0;
        batch_ += schedule.streamK ? 1 : schedule.splits.value;
      }
      if (extent.tiles == 0) continue;
      const int first = position_ + schedule.margin, last = first + extent.kvTiles;
      if (schedule.streamK) position_ = last + schedule.margin;
      const int from = max(first, begin_), to = min(last, end_);
      if (from >= to) continue;
      segment.batch = batch;
      segment.sequence = extent.sequence;
      segment.firstRow = (role.tile + tile) * kRows;
      segment.rows = min(extent.sequence.qLen * schedule.group.value - segment.firstRow, kRows);
      segment.firstKey = extent.firstKey + (from + done_ - first) * kKeys;
      segment.kvTiles = to - from - done_;
      const int most = kIntervalKvTiles * schedule.ranks.value;
      segment.resumes = done_ > 0;
      segment.pauses = kHasCarry && segment.kvTiles > most;
      done_ = segment.pauses ? done_ + most : 0;
      if (segment.pauses) {
        segment.kvTiles = most;
        batch_ = batch;
        tile_ = tile;
        position_ = position;
      }
      segment.clear = extent.clear;
      segment.firstSplit = from > first ? splitAt(first) : role.split;
      segment.splits = (to < last ? splitAt(last - 1) : role.split) - segment.firstSplit + 1;
      return true;
    }
    return false;
  }

 private:
  // Of one block. The warps of the narrow kernel each have accumulators of their own.
  static constexpr int kIntervalKvTiles =
      accumulationInterval(kType) / kKeys * (isWide(kTile) ? 1 : kTile.warps);

  struct Extent {
    Sequence sequence;
    KeyRange clear;
    int firstKey, kvTiles, tiles;
  };

  // Rows that see nothing still need their zeros, so there is always a KV tile.
  static __device__ __forceinline__ Extent extentOf(const Params& params,
                                                    const Sequence& sequence) {
    const AttentionShape& shape = params.shape;
    const AttentionBuffers& buffers = params.buffers;
    const int diagonal = diagonalOf(shape, sequence);
    const KeyRange top = visibleKeys(shape, diagonal, sequence.kvLen);
    const KeyRange bottom = visibleKeys(shape, diagonal + sequence.qLen - 1, sequence.kvLen);
    KeyRange clear{bottom.begin, top.end};
    if (buffers.treeMask != nullptr) clear.end = min(clear.end, sequence.kvLen - sequence.qLen);
    // The narrow kernel looks at the key mask by itself.
    if ((isWide(kTile) && buffers.keyMask != nullptr) || buffers.maskBits != nullptr) clear.end = 0;
    const int firstKey = top.begin & -kKeys;
    const int rows = sequence.qLen * params.schedule.group.value;
    return {sequence, clear, firstKey, max(ceilDiv(bottom.end - firstKey, kKeys), 1),
            buffers.qOffsets != nullptr ? ceilDiv(rows, kRows) : 1};
  }

  template <typename Read>
  static __device__ __forceinline__ int spanOf(const Params& params, int batch, Read read) {
    if (batch >= params.shape.batch) return 0;
    const Extent extent = extentOf(params, read(batch));
    return extent.tiles * (extent.kvTiles + 2 * params.schedule.margin);
  }

  // A split begins at split x total / splits, rounded down. No share is empty, so the splits of a
  // sequence are all those between its first and its last.
  template <typename BySplits>
  __device__ __forceinline__ void cut(int split, BySplits bySplits) {
    const int share = bySplits(total_), rest = total_ - share * splits_;
    begin_ = split * share + bySplits(split * rest);
    end_ = (split + 1) * share + bySplits((split + 1) * rest);
  }

  // The last split whose cut is not past the position. The estimate is off by one at most.
  __device__ __forceinline__ int splitAt(int position) const {
    const int64_t bound = int64_t{position + 1} * splits_;
    const int split = __float2int_rn(__fdividef((position + 1.f) * splits_, total_));
    return int64_t{split} * total_ < bound ? split : split - 1;
  }

  int batch_, tile_, splits_, position_, begin_, end_, total_;
  int done_;  // KV tiles of a paused share
};

}  // namespace fmha::decode
