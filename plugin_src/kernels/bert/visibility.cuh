// Which keys a block loads, which KV tiles a warp computes, and which scores it hides.
#pragma once

#include "kernels/bert/work.cuh"

namespace fmha::bert {

// Gathers, from the lanes of a warp, the smallest range that holds some keys, and their number.
struct Extent {
  KeyRange range{kMaxLength, 0};
  int count = 0;

  __device__ __forceinline__ void add(int begin, int end) {
    range = {min(range.begin, begin), max(range.end, end)};
    count += end - begin;
  }

  __device__ __forceinline__ void gather() {
#if __CUDA_ARCH__ >= 800
    range = {__reduce_min_sync(kAllLanes, range.begin), __reduce_max_sync(kAllLanes, range.end)};
    count = __reduce_add_sync(kAllLanes, count);
#else
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      range = {min(range.begin, __shfl_xor_sync(kAllLanes, range.begin, distance)),
               max(range.end, __shfl_xor_sync(kAllLanes, range.end, distance))};
      count += __shfl_xor_sync(kAllLanes, count, distance);
    }
#endif
  }
};

__device__ __forceinline__ KeyRange intersection(KeyRange a, KeyRange b) {
  return {max(a.begin, b.begin), min(a.end, b.end)};
}

class Visibility {
 public:
  __device__ __forceinline__ Visibility(const Params& params, const Work& work)
      : shape_(params.shape), buffers_(params.buffers), work_(work) {
    const int lastRow = work.firstRow + kTile.rows - 1;
    block_ = {keysOf(work.firstRow).begin, keysOf(lastRow).end};
    if (hasPackedMask()) trimToMaskTiles(work.clampRow(lastRow));
    firstKey_ = block_.begin / kMaskTile * kMaskTile;
  }

  // The block's KV tiles start at firstKey() and stop before endKey().
  __device__ __forceinline__ int firstKey() const { return firstKey_; }
  __device__ __forceinline__ int endKey() const { return block_.end; }

  // The rest of the set-up, which can run under the first loads. It may lower endKey().
  __device__ __forceinline__ void refine() {
    const KeyRange top = keysOf(work_.warpRow());
    const KeyRange bottom = keysOf(work_.warpRow() + kGeometry.warpRows - 1);
    if (buffers_.keyMask != nullptr) trimToKeyMask();
    someRows_ = intersection(block_, {top.begin, bottom.end});
    allRows_ = intersection(block_, {bottom.begin, top.end});
    if (work_.warpRow() >= work_.sequence.qLen) someRows_.end = 0;
    if (holes_) allRows_.end = 0;
  }

  // The warp sees no key from here on.
  __device__ __forceinline__ int warpEndKey() const { return someRows_.end; }

  // How much the warp sees of its keys from `key` on.
  __device__ __forceinline__ MaskTileState stateOf(int key) const {
    const int end = key + kGeometry.warpKeys;
    if (key >= someRows_.end || end <= someRows_.begin) return kTileHidden;
    bool whole = key >= allRows_.begin && end <= allRows_.end;
    if (hasPackedMask()) {
      // A warp's rows lie in one mask tile, and its keys in at most two.
      static_assert(kGeometry.warpKeys <= 2 * kMaskTile);
      const int32_t* states = maskTileRow(work_.warpRow());
      const int first = __ldg(states + static_cast<unsigned>(key) / kMaskTile);
      const int last = __ldg(states + (min(end, someRows_.end) - 1u) / kMaskTile);
      if (__all_sync(kAllLanes, (first | last) == kTileHidden)) return kTileHidden;
      whole = __all_sync(kAllLanes, whole && (first & last) == kTileVisible);
    }
    return whole ? kTileVisible : kTileMixed;
  }

  template <int kTiles>
  __device__ __forceinline__ void hide(Fragment<kTiles>& scores, int key) const {
    constexpr int kWords = 8 * kTiles / kMaskWordBits;
    uint32_t bits[kLaneRows][kWords];
    if (holes_) {
      unrolled<kWords>([&](int word) {
        const int laneKey = key + word * kMaskWordBits + laneIndex();
        bits[0][word] = __ballot_sync(kAllLanes, keyIsShown(laneKey));
      });
    } else {
      unrolled<kWords>(
          [&](int word) { bits[0][word] = rangeBits(someRows_, key + word * kMaskWordBits); });
    }
    unrolled<kLaneRows * kWords>(
        [&](int i) { bits[i / kWords][i % kWords] = bits[0][i % kWords]; });
    if (kAllMasks && (shape_.windowLeft >= 0 || shape_.windowRight >= 0 || shape_.chunkSize > 0)) {
      unrolled<kLaneRows>([&](int row) {
        const KeyRange range = keysOf(rowInLoop(row));
        unrolled<kWords>(
            [&](int word) { bits[row][word] &= rangeBits(range, key + word * kMaskWordBits); });
      });
    }
    if (hasPackedMask()) {
      unrolled<kLaneRows>([&](int row) {
        const uint32_t* words =
            buffers_.maskBits +
            offsetOf(shape_.maskBits, work_.batch, work_.head, work_.clampRow(rowInLoop(row))) +
            static_cast<unsigned>(key) / kMaskWordBits;
        // A word past the mask's end has no bit left.
        unrolled<kWords>([&](int word) {
          if (bits[row][word] != 0) bits[row][word] &= __ldg(words + word);
        });
      });
    }
    unrolled<kRowTiles * kWords>([&](int i) {
      const int m = i / kWords, word = i % kWords;
      hideWord(scores.values[m], word,
               {bits[2 * m][word] >> laneColumn(), bits[2 * m + 1][word] >> laneColumn()}, true);
    });
  }

 private:
  __device__ __forceinline__ bool hasPackedMask() const {
    return kAllMasks && !kAlwaysOffsets && buffers_.maskBits != nullptr;
  }

  __device__ __forceinline__ int rowInLoop(int row) const {
    return unhoisted(work_.warpRow()) + laneRow(row);
  }

  __device__ __forceinline__ KeyRange keysOf(int row) const {
    if (!kAllMasks) return {0, work_.sequence.kvLen};
    return visibleKeys(shape_, work_.clampRow(row) + diagonalOf(shape_, work_.sequence),
                       work_.sequence.kvLen);
  }

  __device__ __forceinline__ const int32_t* maskTileRow(int row) const {
    return buffers_.maskTiles + offsetOf(shape_.maskTiles, unhoisted(work_.batch), work_.head,
                                         static_cast<unsigned>(row) / kMaskTile);
  }

  __device__ __forceinline__ bool keyIsShown(int key) const {
    const int32_t* mask = keyMaskOf(shape_, buffers_, work_.batch, work_.sequence.kvStart);
    return key < block_.end && __ldg(mask + key) != 0;
  }

  // Hidden tiles between visible ones are still loaded, though not computed.
  __device__ __forceinline__ void trimToMaskTiles(int lastRow) {
    Extent live;
    FMHA_ROLLED
    for (int row = work_.firstRow / kMaskTile * kMaskTile; row <= lastRow; row += kMaskTile) {
      const int32_t* states = maskTileRow(row);
      FMHA_ROLLED
      for (int tile = block_.begin / kMaskTile + laneIndex(); tile * kMaskTile < block_.end;
           tile += kWarpSize) {
        if (__ldg(states + tile) != kTileHidden) live.add(tile * kMaskTile, (tile + 1) * kMaskTile);
      }
    }
    live.gather();
    block_ = intersection(block_, live.range);
  }

  // A mask that only pads becomes a range, and costs nothing further.
  __device__ __forceinline__ void trimToKeyMask() {
    constexpr int kLoadsInFlight = 8;
    Extent shown;
    FMHA_ROLLED
    for (int first = block_.begin; first < block_.end; first += kLoadsInFlight * kWarpSize) {
      unrolled<kLoadsInFlight>([&](int i) {
        const int key = first + i * kWarpSize + laneIndex();
        if (keyIsShown(key)) shown.add(key, key + 1);
      });
    }
    shown.gather();
    block_ = shown.range;
    holes_ = shown.count < block_.end - block_.begin;
  }

  const AttentionShape& shape_;
  const AttentionBuffers& buffers_;
  const Work& work_;
  int firstKey_;
  KeyRange block_;               // holds every key that a row of the block sees
  KeyRange someRows_, allRows_;  // of the warp, before the packed mask
  bool holes_ = false;           // the key mask hides keys inside block_
};

}  // namespace fmha::bert
