// From a step's dot products to the scores that the softmax takes.
#pragma once

#include "kernels/common/scores.cuh"
#include "kernels/common/sequence.cuh"
#include "kernels/gen/bias.cuh"

namespace fmha::gen {

// Of the first of this lane's two rows.
__device__ __forceinline__ int positionOf(const MathsWarp& warp, const QueryTile& queries) {
  return warp.firstRow(queries) + warp.lane / 4 +
         diagonalOf(warp.params.shape, {0, queries.qLen, 0, queries.kvLen});
}

// Starts to fetch what changeScores() will need.
__device__ __forceinline__ void prepareScores(const MathsWarp& warp, StepState step) {
  if (kLayout.biasPerWarp > 0 && warp.params.buffers.bias != nullptr) Bias(warp, step).startCopy();
}

__device__ __forceinline__ void changeScores(Scores& scores, const MathsWarp& warp,
                                             StepState step) {
  static_assert(!(kInt8 && kTile.scored));
  if constexpr (kTile.scored) {
    const Params& params = warp.params;
    const float factor =
        capScores(scores, kScaled ? step.step().scale : params.shape.scale, params.shape.softcap);
    if constexpr (kBiasBytes > 0) {
      addBiasTile(scores, factor, warp, step);
      __syncwarp();
      warp.releaseKeys(step);
    } else if (params.buffers.bias != nullptr) {
      Bias(warp, step).add(scores, factor);
    } else {
#pragma unroll
      for (float& score : scores) score *= factor;
    }
    if (params.buffers.alibiSlopes != nullptr) {
      addAlibi(scores, __ldg(params.buffers.alibiSlopes + step.queries().head),
               positionOf(warp, step.queries()) - step.step().firstKey - warp.lane % 4 * 2);
    }
  }
}

// The four lanes of a row share the work: each finds every fourth word of visible keys.
__device__ __forceinline__ uint32_t hideByRow(Scores& scores, const MathsWarp& warp,
                                              StepState step) {
  constexpr int kRounds = ceilDiv(kStepWords, 4);
  const AttentionShape& shape = warp.params.shape;
  const QueryTile& queries = step.queries();
  const int firstKey = step.step().firstKey + warp.lane % 4 * kMaskWordBits;
  uint32_t bits[2][kRounds];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const KeyRange range = visibleKeys(shape, positionOf(warp, queries) + 8 * half, queries.kvLen);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      bits[half][round] =
          step.step().keyBits[round * 4 + warp.lane % 4] & rangeBits(range, firstKey + round * 128);
    }
  }
  if (step.is(StepState::kPacked)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Strides& strides = shape.maskBits;
      const int row = min(warp.firstRow(queries) + warp.lane / 4 + 8 * half, queries.qLen - 1);
      const uint32_t* words = warp.params.buffers.maskBits + queries.batch * strides.batch +
                              queries.head * strides.head + row * strides.token;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        bits[half][round] &= packedBits(words, firstKey + round * 128, queries.kvLen);
      }
    }
  }
  return hideScores(scores, warp.lane, [&](int half, int word) {
    return __shfl_sync(~0u, bits[half][word / 4], word % 4, 4);
  });
}

// Padding hides the same keys from every row, and seldom cuts more than one word.
__device__ __forceinline__ uint32_t hideByKey(Scores& scores, const MathsWarp& warp,
                                              StepState step) {
  uint32_t live = 0;
#pragma unroll
  for (int word = 0; word < kStepWords; ++word) {
    const uint32_t bits = step.step().keyBits[word];
    live |= uint32_t{bits != 0} << word;
    if (__all_sync(~0u, bits == ~0u || (kLags && bits == 0))) continue;
    const uint32_t mine = bits >> warp.lane % 4 * 2;
    hideWord(scores, word, {mine, mine}, bits != 0);
  }
  return ptx::uniform(live);
}

// For a masked step. Returns the live words, as hideScores() does.
__device__ __forceinline__ uint32_t hideKeys(Scores& scores, const MathsWarp& warp,
                                             StepState step) {
  return step.is(StepState::kByRow) ? hideByRow(scores, warp, step) : hideByKey(scores, warp, step);
}

}  // namespace fmha::gen
