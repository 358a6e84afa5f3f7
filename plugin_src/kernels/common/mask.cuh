// Hides scores. A warp holds 16 rows of scores in the accumulator layout of mma.sync and wgmma:
// score i of lane n is row `n / 4 + 8 * halfOf(i)`, column `2 * (n % 4) + columnOf(i)`.
// Columns are masked in words of 32, which are 16 scores of each lane.
#pragma once

#include "kernels/common/params.h"
#include "kernels/ptx/math.cuh"

namespace fmha {

constexpr int kScoresPerWord = kMaskWordBits / 2;
constexpr uint32_t kAllWords = ~0u;

__device__ constexpr int halfOf(int i) { return i / 2 % 2; }
__device__ constexpr int columnOf(int i) { return i / 4 * 8 + i % 2; }

// Bit columnOf(i) of a row's `bits` says whether score i of the word stays.
template <int kCount>
__device__ __forceinline__ void hideWord(float (&scores)[kCount], int word,
                                         const uint32_t (&bits)[2], bool isLive) {
  const float hidden = isLive ? -ptx::kInfinity : 0.f;
#pragma unroll
  for (int i = 0; i < kScoresPerWord; ++i) {
    if (word * kScoresPerWord + i < kCount && !(bits[halfOf(i)] & 1u << columnOf(i))) {
      scores[word * kScoresPerWord + i] = hidden;
    }
  }
}

// `visibleBits(half, word)` gives the 32 keys of a word for one of this lane's two rows.
// Returns the live words: those in which the warp sees any key. In them a hidden score becomes
// -inf. The others become 0, their final probability, and the softmax skips them.
template <int kCount, typename VisibleBits>
__device__ __forceinline__ uint32_t hideScores(float (&scores)[kCount], int lane,
                                               VisibleBits visibleBits) {
  uint32_t live = 0;
#pragma unroll
  for (int word = 0; word * kScoresPerWord < kCount; ++word) {
    const uint32_t bits[2] = {visibleBits(0, word) >> lane % 4 * 2,
                              visibleBits(1, word) >> lane % 4 * 2};
    const bool isLive = __any_sync(~0u, (bits[0] | bits[1]) != 0);
    live |= uint32_t{isLive} << word;
    hideWord(scores, word, bits, isLive);
  }
  return live;
}

// The 32 keys from `first` on, of one row of FmhaPackMask's bits.
__device__ __forceinline__ uint32_t packedBits(const uint32_t* row, int first, int keys) {
  const int word = static_cast<uint32_t>(first) / kMaskWordBits;
  const int shift = static_cast<uint32_t>(first) % kMaskWordBits;
  const uint32_t low = first < keys ? __ldg(row + word) : 0;
  const uint32_t high = shift != 0 && (word + 1) * kMaskWordBits < keys ? __ldg(row + word + 1) : 0;
  return __funnelshift_r(low, high, shift);
}

}  // namespace fmha
