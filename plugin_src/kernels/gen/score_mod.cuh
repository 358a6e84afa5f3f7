// Score modification and masks: from a KV tile's dot products to the scores that the softmax takes.
#pragma once

#include "kernels/common/score_mod.cuh"
#include "kernels/common/sequence.cuh"
#include "kernels/gen/bias.cuh"

namespace fmha::gen {

// Of the first of this lane's two rows.
__device__ __forceinline__ int positionOf(const ConsumerWarp& warp, const QueryTile& queries) {
  return warp.firstRow(queries) + warp.lane / 4 +
         diagonalOf(warp.params.shape, {0, queries.qLen, 0, queries.kvLen});
}

// Starts to fetch what modifyScores() will need.
__device__ __forceinline__ void prepareScores(const ConsumerWarp& warp, KvTileState kvTile) {
  if (kLayout.biasPerWarp > 0 && warp.params.buffers.bias != nullptr)
    Bias(warp, kvTile).startCopy();
}

// As capScores(), but scores within the reach of CapPolynomial take that. Each score's result
// depends on it alone.
__device__ __forceinline__ float capByPolynomial(Scores& scores, float scale, float softcap) {
  if (softcap == 0) return scale;
  constexpr int kTerms = 5;
  using Polynomial = CapPolynomial<kTerms>;
  constexpr float kReach = Polynomial::kReach;
  const float factor = scale * ptx::reciprocal(softcap);
  const auto near = [&](float x) {
    float ratio = Polynomial::tanhTerm(0);
#pragma unroll
    for (int n = 1; n < kTerms; ++n) ratio = fmaf(ratio, x * x, Polynomial::tanhTerm(n));
    return __fmul_rn(x, ratio);
  };
  float largest[4] = {};
#pragma unroll
  for (int i = 0; i < kKeys / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(scores[i]));
  const float top = fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
  if (__builtin_expect(__all_sync(~0u, fabsf(top * factor) <= kReach), true)) {
#pragma unroll
    for (float& score : scores) score = near(score * factor);
  } else {
#pragma unroll
    for (float& score : scores) {
      const float x = score * factor;
      const float inverse = ptx::reciprocal(ptx::exp2(x * (2 * ptx::kLog2e)) + 1);
      score = fabsf(x) <= kReach ? near(x) : fmaf(-2.f, inverse, 1.f);
    }
  }
  return softcap;
}

// The position of this lane's first row, less the key of its first column.
__device__ __forceinline__ int distanceOf(const ConsumerWarp& warp, KvTileState kvTile) {
  return positionOf(warp, kvTile.queries()) - kvTile.record().firstKey - warp.lane % 4 * 2;
}

__device__ __forceinline__ void modifyScores(Scores& scores, const ConsumerWarp& warp,
                                             KvTileState kvTile) {
  static_assert(!(kInt8 && kTile.scoreMod));
  if constexpr (kTile.scoreMod) {
    const Params& params = warp.params;
    const float scale = kScaled ? kvTile.record().scale : params.shape.scale;
    const float factor = kTile.options & kNoBias
                             ? capByPolynomial(scores, scale, params.shape.softcap)
                             : capScores(scores, scale, params.shape.softcap);
    if constexpr (kBiasBytes > 0) {
      addBiasTile(scores, factor, warp, kvTile);
      __syncwarp();
      warp.releaseKeys(kvTile);
    } else if (kLayout.biasPerWarp > 0 && params.buffers.bias != nullptr) {
      Bias(warp, kvTile).add(scores, factor);
    } else {
#pragma unroll
      for (float& score : scores) score *= factor;
    }
    if (params.buffers.alibiSlopes != nullptr) {
      addAlibi(scores, __ldg(params.buffers.alibiSlopes + kvTile.queries().head),
               distanceOf(warp, kvTile));
    }
  }
}

// The four lanes of a row share the work: each finds every fourth word of visible keys.
__device__ __forceinline__ uint32_t hideByRow(Scores& scores, const ConsumerWarp& warp,
                                              KvTileState kvTile) {
  constexpr int kRounds = ceilDiv(kKvTileWords, 4);
  const AttentionShape& shape = warp.params.shape;
  const QueryTile& queries = kvTile.queries();
  const int firstKey = kvTile.record().firstKey + warp.lane % 4 * kMaskWordBits;
  uint32_t bits[2][kRounds];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const KeyRange range = visibleKeys(shape, positionOf(warp, queries) + 8 * half, queries.kvLen);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      bits[half][round] = kvTile.record().keyBits[round * 4 + warp.lane % 4] &
                          rangeBits(range, firstKey + round * 128);
    }
  }
  if (kvTile.is(KvTileState::kPacked)) {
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
__device__ __forceinline__ uint32_t hideByKey(Scores& scores, const ConsumerWarp& warp,
                                              KvTileState kvTile) {
  const uint32_t live = kvTile.liveWords(), changed = kvTile.cutWords() & (kIsLazy ? live : ~0u);
#pragma unroll
  for (int word = 0; word < kKvTileWords; ++word) {
    if (!(changed >> word & 1)) continue;
    const uint32_t mine = kvTile.record().keyBits[word] >> warp.lane % 4 * 2;
    hideWord(scores, word, {mine, mine}, live >> word & 1);
  }
  return live;
}

// For a masked KV tile. Returns the live words, as hideScores() does.
__device__ __forceinline__ uint32_t hideKeys(Scores& scores, const ConsumerWarp& warp,
                                             KvTileState kvTile) {
  return kvTile.is(KvTileState::kByRow) ? hideByRow(scores, warp, kvTile)
                                        : hideByKey(scores, warp, kvTile);
}

}  // namespace fmha::gen
