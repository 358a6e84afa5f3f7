// The online softmax of a lane's rows. mma.sync shares its issue slots with all other work, so
// unlike common/softmax.cuh this one leaves the sums to the tensor core and seldom rescales.
#pragma once

#include <cfloat>

#include "kernels/bert/products.cuh"
#include "kernels/common/score_mod.cuh"
#include "kernels/common/softmax.cuh"

namespace fmha::bert {

template <typename Combine>
__device__ __forceinline__ float acrossRow(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// Scores are raw accumulators, or with score modification final ones.
struct Softmax {
  // A 16-bit probability keeps its precision as it grows, so the maximum may lag by 2 to this
  // power, provided that the row is divided by the sum of rounded probabilities. In FP16 the gain
  // pays for it.
  static constexpr int kRescaleThreshold = !kRoundedSum ? 0 : kTile.type == DType::kF16 ? 5 : 8;
  static constexpr int kGain =
      kTile.type == DType::kF16 ? gainOf(DType::kF16) - kRescaleThreshold : 0;
  // The probability of a row's maximum is 2^kGain, or for INT8 255 units.
  static constexpr float kLog2Top = kInt8 ? 7.99435344f + kLog2ProbUnit : kGain;
  static constexpr float kTop = kInt8 ? 255 * kProbUnit : 1 << kGain;

  float toLog2;
  RowValues maximum;    // starts finite, so no difference is NaN
  RowValues exactSums;  // of this lane's columns
  Fragment<1> roundedSums{};
  bool subtractFirst = true;
  // INT8 with a fixed prob_scale:
  bool secondPass = false;
  RowValues log2Top;

  __device__ __forceinline__ explicit Softmax(const AttentionShape& shape)
      : toLog2((kTile.scoreMod ? 1.f : shape.scale) * ptx::kLog2e) {
    unrolled<kLaneRows>([&](int row) {
      maximum[row] = -FLT_MAX;
      exactSums[row] = 0;
      log2Top[row] = kLog2Top;
    });
  }

  // Brings the maxima up to date. Returns false if they stay, and otherwise the factors for the
  // output and the rounded sums.
  template <int kTiles>
  __device__ __forceinline__ bool raise(Fragment<kTiles>& scores, RowValues& rescale) {
    RowValues highest;
    bool exceeded = false;
    unrolled<kLaneRows>([&](int row) {
      highest[row] = laneMaximum(scores, row);
      exceeded |= (highest[row] - maximum[row]) * toLog2 > kRescaleThreshold;
    });
    if (!kInt8 && !__any_sync(kAllLanes, exceeded)) return false;

    // One FMA both scales a score and subtracts the maximum, unless that is so large that the
    // rounding of their product would show.
    constexpr float kLargest = kInt8 ? 1 << 15 : 1 << 11;
    bool large = false;
    unrolled<kLaneRows>([&](int row) {
      const float top = acrossRow(fmaxf(highest[row], maximum[row]),
                                  [](float a, float b) { return fmaxf(a, b); });
      rescale[row] = ptx::exp2((maximum[row] - top) * toLog2);
      maximum[row] = top;
      exactSums[row] *= rescale[row];
      large |= fabsf(top * toLog2) > kLargest;
    });
    subtractFirst = kExactSum || __any_sync(kAllLanes, large);
    return true;
  }

  // Turns scores into probabilities.
  template <int kTiles>
  __device__ __forceinline__ void exponentiate(Fragment<kTiles>& scores) {
    RowValues offset;
    unrolled<kLaneRows>([&](int row) { offset[row] = fmaf(-maximum[row], toLog2, log2Top[row]); });
    if (kExactSum || subtractFirst) {
      scores.each([&](float& score, int row, int) { score -= maximum[row]; });
      unrolled<kLaneRows>([&](int row) { offset[row] = log2Top[row]; });
    }
    scores.each(
        [&](float& score, int row, int) { score = ptx::exp2(fmaf(score, toLog2, offset[row])); });
    if ((kTile.options & kFixedProbScale) && secondPass) {
      scores.each([](float& prob, int, int) { prob = fminf(prob, 127 * kProbUnit); });
    } else if (kExactSum) {
      scores.each([&](float& prob, int row, int) { exactSums[row] += prob; });
    }
  }

  // The one that the row is divided by, unless the variant keeps both.
  __device__ __forceinline__ float& sumOf(int row) {
    return kExactSum ? exactSums[row] : *roundedSums.pair(row, 0);
  }

  struct Row {
    float sum;    // of the probabilities, relative to the maximum's; 0 if the row saw no key
    float share;  // of the probability that goes to keys rather than to the sink
    float lse;
  };

  // `sinks` points at the head's sink, or is null.
  __device__ __forceinline__ Row close(int row, const float* sink) {
    const float sum =
        kExactSum ? acrossRow(exactSums[row], [](float a, float b) { return a + b; }) * (1 / kTop)
                  : *roundedSums.pair(row, 0) * (kInt8 ? 1.f / 255 : 1 / kTop);
    const float top =
        kTile.scoreMod ? maximum[row] : (maximum[row] - kEmptyAccumulator) * (toLog2 * ptx::kLn2);
    Row result{sum, 1, sum == 0 ? -ptx::kInfinity : top + __logf(sum)};
    if (sink != nullptr) {
      const float score = __ldg(sink);
      if (sum == 0) return {0, 0, score};
      const float relative = score - top;
      result.share = sum * inverseWithSink(sum, relative * ptx::kLog2e);
      result.lse = fmaxf(result.lse, score) +
                   __logf(1 + ptx::exp2(-fabsf(result.lse - score) * ptx::kLog2e));
    }
    return result;
  }

  // With maxima and sums known, the probabilities come normalised, in units of `probScale`.
  __device__ __forceinline__ void startSecondPass(float probScale, const float* sink) {
    unrolled<kLaneRows>([&](int row) {
      const Row closed = close(row, sink);
      if (closed.sum != 0) {
        log2Top[row] = __log2f(__fdividef(closed.share, closed.sum * probScale)) + kLog2ProbUnit;
      }
    });
    secondPass = true;
  }

 private:
  template <int kTiles>
  static __device__ __forceinline__ float laneMaximum(Fragment<kTiles>& scores, int row) {
    if constexpr (kInt8 && !kTile.scoreMod) {
      // Positive or -inf, so they compare as integers, three at a time from SM 90 on.
      int top = INT32_MIN;
      unrolled<kTiles>([&](int n) {
        const float* pair = scores.pair(row, n);
        top = __vimax3_s32(top, __float_as_int(pair[0]), __float_as_int(pair[1]));
      });
      return __int_as_float(top);
    } else {
      float tops[2] = {scores.pair(row, 0)[0], scores.pair(row, 0)[1]};
      unrolled<2 * kTiles - 2>(
          [&](int i) { tops[i % 2] = fmaxf(tops[i % 2], scores.pair(row, i / 2 + 1)[i % 2]); });
      return fmaxf(tops[0], tops[1]);
    }
  }
};

}  // namespace fmha::bert
