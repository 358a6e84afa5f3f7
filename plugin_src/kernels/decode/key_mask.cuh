// Reads the key mask, so that KV tiles which it hides are not loaded. A whole warp makes each call.
#pragma once

#include "kernels/decode/tile_scheduler.cuh"

namespace fmha::decode {

// A key past the sequence's end is hidden.
__device__ __forceinline__ int32_t keyMaskAt(const Params& params, const Segment& segment,
                                             int key) {
  const Sequence& sequence = segment.sequence;
  const int32_t* mask = keyMaskOf(params.shape, params.buffers, segment.batch, sequence.kvStart);
  return key < sequence.kvLen ? __ldg(mask + key) : 0;
}

// Which of the 32 keys from `first` on it shows.
__device__ __forceinline__ uint32_t keyMaskBits(const Params& params, const Segment& segment,
                                                int first) {
  if (params.buffers.keyMask == nullptr) return ~0u;
  return __ballot_sync(~0u, keyMaskAt(params, segment, first + threadIdx.x % 32) != 0);
}

// How many KV tiles in a row it hides, up to `most`, from the one at `first` on or backwards.
__device__ __forceinline__ int hiddenKvTiles(const Params& params, const Segment& segment,
                                             int first, int step, int most) {
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int count = 0; count < most; count += kAtOnce) {
    uint32_t shown = 0;
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
#pragma unroll
      for (int word = 0; word < kKeys / 32; ++word) {
        const int key = first + min(count + n, most) * step + word * 32 + threadIdx.x % 32;
        shown |= (keyMaskAt(params, segment, key) != 0) << n;
      }
    }
    if (shown = __reduce_or_sync(~0u, shown); shown != 0) return count + __ffs(shown) - 1;
  }
  return most;
}

// The wide kernel drops the hidden KV tiles at both ends of a segment, but keeps one.
__device__ __forceinline__ void trimToKeyMask(const Params& params, Segment& segment) {
  if (params.buffers.keyMask == nullptr) return;
  const int last = segment.firstKey + (segment.kvTiles - 1) * kKeys;
  const int before = hiddenKvTiles(params, segment, segment.firstKey, kKeys, segment.kvTiles - 1);
  segment.firstKey += before * kKeys;
  segment.kvTiles -= before;
  segment.kvTiles -= hiddenKvTiles(params, segment, last, -kKeys, segment.kvTiles - 1);
}

// A warp of the narrow kernel skips any of its KV tiles. It reads the mask for a round of them at
// once, and keeps two rounds, because its loads run ahead of its products.
class KeyMaskWindow {
 public:
  static constexpr int kTileKeys = 16;
  static constexpr uint32_t kAll = (1u << kTileKeys) - 1;

  // Called for each of the warp's `kvTiles` in order, with its first key and the step to the next.
  __device__ __forceinline__ void reach(const Params& params, const Segment& segment, int kvTile,
                                        int kvTiles, int key, int step) {
    if (params.buffers.keyMask == nullptr || kvTile % kRound != 0) return;
    const int lane = threadIdx.x % 32, half = lane / kTileKeys;
    int32_t values[kRound / 2];
#pragma unroll
    for (int pair = 0; pair < kRound / 2; ++pair) {
      const int ahead = 2 * pair + half;
      const int own = kvTile + ahead < kvTiles ? key + ahead * step + lane % kTileKeys : kMaxLength;
      values[pair] = keyMaskAt(params, segment, own);
    }
#pragma unroll
    for (int pair = 0; pair < kRound / 2; ++pair) {
      const uint32_t bits = __ballot_sync(~0u, values[pair] != 0);
      if (lane == (kvTile / 2 + pair) % 32) pair_ = bits;
    }
  }

  // The keys of a KV tile that are shown.
  __device__ __forceinline__ uint32_t of(const Params& params, uint32_t kvTile) const {
    if (params.buffers.keyMask == nullptr) return kAll;
    return __shfl_sync(~0u, pair_, kvTile / 2) >> kvTile % 2 * kTileKeys & kAll;
  }

 private:
  static constexpr int kRound = 32;
  uint32_t pair_ = 0;  // of KV tiles
};

}  // namespace fmha::decode
