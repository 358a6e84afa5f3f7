// The softmax for FP8 probabilities, which have little range. Each KV tile gets a reference of its
// own, so that its largest probability is 448 in every row, even far below the row's largest score.
//
// A lane has scores of two rows, but keeps the state of only one: its `own` half.
#pragma once

#include <cfloat>

#include "kernels/common/softmax.cuh"
#include "kernels/gen/epilogue.cuh"
#include "kernels/gen/queries.cuh"
#include "kernels/gen/score_mod.cuh"
#include "kernels/ptx/narrow_floats.cuh"

namespace fmha::gen {

using Fp8Probs = uint32_t[kKeys / 8];

class Fp8Softmax {
 public:
  // Comes before the tile's first Q x K.
  __device__ __forceinline__ Fp8Softmax(const ConsumerWarp& warp, KvTileState first) : warp_(warp) {
    if constexpr (kBlockScaled) rowScale_ = prepareQueries(warp, first, warp.lane / 4 + 8 * own());
  }

  // Turns dot products into probabilities. Does what it can before it calls `awaitScores`. Returns
  // the factor for the own row's output so far.
  template <typename AwaitScores>
  __device__ __forceinline__ float update(Scores& scores, KvTileState kvTile, Fp8Probs& probs,
                                          AwaitScores awaitScores) {
    const float before = reference_;
    if constexpr (kTile.scoreMod) {
      awaitScores();
      if constexpr (kBlockScaled) dequantise(scores, kvTile);
      modifyScores(scores, warp_, kvTile);
    } else {
      const float scale = scaleOf(kvTile), floor = lowestReference();
      // Up to this dot product, the FMA of encode() loses less than a tenth of a code.
      const float limit =
          kvTile.is(KvTileState::kMasked) ? 0 : 16 * kLargestFused * ptx::reciprocal(scale);
      const bool isSmall = kBlockScaled && __all_sync(~0u, kTile.headSize * 128 * 128 < limit);
      awaitScores();
      // Hopper compares three integers in one instruction, but only two floats. As integers, floats
      // keep their order, except that it is reversed among the negative ones.
      const int bits = reduceBits(scores, [](int a, int b) { return max(a, b); });
      const auto encodeFrom = [&](float top) {
        moveReference(top, scale, floor);
        encode(scores, scale, probs);
        return ptx::exp2(before - reference_);
      };
      if constexpr (kBlockScaled) {
        if constexpr (!kOffsetsScores) convert(scores);
        if (__builtin_expect(isSmall, true)) return encodeFrom(__int2float_rn(bits - kScoreOffset));
      } else {
        const float top = __int_as_float(bits);
        if (__builtin_expect(__all_sync(~0u, bits >= 0 && top < limit), true))
          return encodeFrom(top);
        if (!kvTile.is(KvTileState::kMasked)) {
          const int nearestZero = reduceBits(scores, [](int a, int b) { return min(a, b); });
          const float best = bits < 0 ? __int_as_float(nearestZero) : top;
          if (__all_sync(~0u, fabsf(best) < limit)) return encodeFrom(best);
        }
      }
    }
    exponentiate(scores, kvTile, probs);
    return ptx::exp2((before - reference_) * kToLog2);
  }

  // Takes the sums of a KV tile's probabilities, for both rows.
  __device__ __forceinline__ void add(float rescale, float first, float second) {
    sum_ = fmaf(sum_, rescale, own() ? second : first);
  }

  __device__ __forceinline__ float2 state() const { return {reference_, sum_}; }

  __device__ __forceinline__ void restart(float reference) {
    reference_ = reference;
    sum_ = 0;
  }

  // Adds a state() whose reference is not higher. Returns the factor for its output.
  __device__ __forceinline__ float absorb(float2 other) {
    const float factor = ptx::exp2((other.x - reference_) * kToLog2);
    sum_ = fmaf(other.y, factor, sum_);
    return factor;
  }

  __device__ __forceinline__ void finish(const QueryTile& queries, float (&normalisers)[2]) const {
    constexpr float kUnit = kTile.scoreMod ? 1 / ptx::kLargestE4M3 : 1.f;
    Softmax<kTile.scoreMod> softmax;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax.maximum[half] = ofRow(sum_ == 0 ? -ptx::kInfinity : reference_, half);
      softmax.sum[half] = own() == half ? sum_ * (kUnit / 2) : 0;  // two lanes hold it
    }
    closeRows(softmax, warp_, queries, normalisers);
    normalisers[0] *= kUnit;
    normalisers[1] *= kUnit;
  }

  static __device__ __forceinline__ float ofRow(float own, int half) {
    return __shfl_sync(~0u, own, half, 2);
  }

 private:
  static constexpr float kTopExponent = 8.8073549f;  // of 448, the largest probability
  // References are in units of log2, except for final scores, which that factor could overflow.
  static constexpr float kToLog2 = kTile.scoreMod ? ptx::kLog2e : 1.f;
  static constexpr float kLowest = kTile.scoreMod ? -FLT_MAX : -1e38f;
  // The reference follows the scores down only until the sum so far is 2 to this power.
  static constexpr float kLargestSum = 40;

  __device__ __forceinline__ int own() const { return warp_.lane % 2; }

  __device__ __forceinline__ float scaleOf(KvTileState kvTile) const {
    return kBlockScaled ? keptPositive(kvTile.record().scale * rowScale_) : kvTile.record().scale;
  }

  static __device__ __forceinline__ void convert(Scores& scores) {
#pragma unroll
    for (float& score : scores) score = __int2float_rn(__float_as_int(score) - kScoreOffset);
  }

  __device__ __forceinline__ void dequantise(Scores& scores, KvTileState kvTile) const {
    const QueryTile& queries = kvTile.queries();
    const float* scales = keyScalesOf(warp_.params, queries);
    const float rowScales[2] = {ofRow(rowScale_, 0), ofRow(rowScale_, 1)};
    const int first = kvTile.record().firstKey + warp_.lane % 4 * 2;
    convert(scores);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (halfOf(i) == 1) continue;
      const int key = first + columnOf(i);
      const float scale =
          key < queries.kvLen ? __ldg(scales + (key >> warp_.params.shape.blocks.kShift)) : 0;
      scores[i] *= scale * rowScales[0];
      scores[i + 2] *= scale * rowScales[1];
    }
  }

  // Over the own row.
  template <typename Better>
  __device__ __forceinline__ int reduceBits(const Scores& scores, Better better) const {
    int best[4];
#pragma unroll
    for (int chain = 0; chain < 4; ++chain) {
      const auto bits = [&](int n) { return __float_as_int(scores[4 * n + chain]); };
      best[chain] = bits(0);
#pragma unroll
      for (int n = 1; n < kKeys / 8; ++n) best[chain] = better(best[chain], bits(n));
    }
    const int rows[2] = {better(best[0], best[1]), better(best[2], best[3])};
    const int pair =
        better(own() ? rows[1] : rows[0], __shfl_xor_sync(~0u, own() ? rows[0] : rows[1], 1));
    return better(pair, __shfl_xor_sync(~0u, pair, 2));
  }

  __device__ __forceinline__ float lowestReference() const {
    return fmaxf(fmaf(log2(sum_) - kLargestSum, 1 / kToLog2, reference_), kLowest);
  }

  __device__ __forceinline__ void moveReference(float top, float scale, float floor) {
    // Rounded down, so that however large the scores, the largest probability never vanishes.
    if constexpr (!kTile.scoreMod) top = __fmaf_rd(top, scale, -kTopExponent);
    reference_ = fmaxf(top, floor);
  }

  // The bits of an FP8 number are eight times its logarithm, plus kCodeOfOne, to within half an
  // ULP. So a probability needs no exponential, only that line rounded to an integer and kept from
  // going negative, which a conversion to subnormal FP16 does. Its error is 3.2% rather than 2.7%.
  __device__ __forceinline__ void encode(Scores& scores, float scale, Fp8Probs& probs) const {
    constexpr float kUnit = 0x1p-24f, kCodeOfOne = 126 - 8 * kTopExponent;
    float intercept = fmaf(reference_, -8 * kUnit, kCodeOfOne * kUnit);
    float slope = scale * (8 * kUnit);
    if constexpr (kOffsetsScores) {
      intercept = fmaf(slope, -kScoreOffset, intercept);
      slope = slope * 0x1p100f * 0x1p49f;
    }
    const float intercepts[2] = {ofRow(intercept, 0), ofRow(intercept, 1)};
    const float slopes[2] = {scaleOfRow(slope, 0), scaleOfRow(slope, 1)};
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const auto code = [&](int n) {
        return fmaf(scores[keyOf(i, n)], slopes[i % 2], intercepts[i % 2]);
      };
      probs[i] = packPositive(code(0), code(2)) + packPositive(code(1), code(3)) * 256;
    }
  }

  __device__ __forceinline__ void exponentiate(Scores& scores, KvTileState kvTile,
                                               Fp8Probs& probs) {
    if constexpr (kOffsetsScores) convert(scores);
    const uint32_t live =
        kvTile.is(KvTileState::kMasked) ? hideKeys(scores, warp_, kvTile) : kAllWords;
    float tops[2];
    findMaxima(scores, live, tops);
    const float scale = scaleOf(kvTile);
    moveReference(own() ? tops[1] : tops[0], scale, lowestReference());
    const float references[2] = {ofRow(reference_, 0), ofRow(reference_, 1)};
    const float scales[2] = {scaleOfRow(scale, 0), scaleOfRow(scale, 1)};
    forLiveScores<kKeys / 2>(live, [&](int i) {
      const int half = halfOf(i);
      scores[i] =
          ptx::exp2(kTile.scoreMod ? fmaf(scores[i] - references[half], kToLog2, kTopExponent)
                                   : fmaf(scores[i], scales[half], -references[half]));
    });
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      probs[i] = ptx::packE4M3(scores[keyOf(i, 0)], scores[keyOf(i, 1)], scores[keyOf(i, 2)],
                               scores[keyOf(i, 3)]);
    }
  }

  // The score for byte n of a word of probabilities. See transpose.cuh for the order.
  static __device__ constexpr int keyOf(int word, int n) {
    return word / 2 * 8 + word % 2 * 2 + n / 2 * 4 + n % 2;
  }

  static __device__ __forceinline__ float scaleOfRow(float scale, int half) {
    return kBlockScaled ? ofRow(scale, half) : scale;
  }

  static __device__ __forceinline__ float log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  // To FP16, with zero for a negative value.
  static __device__ __forceinline__ uint32_t packPositive(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  const ConsumerWarp& warp_;
  float reference_ =
      kLowest;  // a probability is 2^(score - reference); of a final score, 448 times it
  float sum_ = 0;
  float rowScale_ = 1;  // of Q's block
};

}  // namespace fmha::gen
