// The online softmax of a lane's two rows, in the layout of mask.cuh.
#pragma once

#include "kernels/common/mask.cuh"

namespace fmha {

// One FMA both scales a score and subtracts the maximum, unless that is so large, in units of log2,
// that the rounding of their product would show.
constexpr float kLargestFused = 1 << 11;

// FP16 loses bits below 2^-14, which is where a long tail lies after a dominant key. So a row's
// largest probability is not 1 but 2 to this power, which the final division takes out again.
__device__ constexpr int gainOf(DType type) { return type == DType::kF16 ? 15 : 0; }

template <int kCount, typename Visit>
__device__ __forceinline__ void forLiveScores(uint32_t live, Visit visit) {
#pragma unroll
  for (int word = 0; word * kScoresPerWord < kCount; ++word) {
    if (!(live >> word & 1)) continue;
#pragma unroll
    for (int i = 0; i < kScoresPerWord; ++i) {
      if (word * kScoresPerWord + i < kCount) visit(word * kScoresPerWord + i);
    }
  }
}

template <int kCount>
__device__ __forceinline__ void findMaxima(const float (&scores)[kCount], uint32_t live,
                                           float (&tops)[2]) {
  float highest[4] = {-ptx::kInfinity, -ptx::kInfinity, -ptx::kInfinity, -ptx::kInfinity};
  forLiveScores<kCount>(
      live, [&](int i) { highest[i % 4] = i < 4 ? scores[i] : fmaxf(highest[i % 4], scores[i]); });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float top = fmaxf(highest[2 * half], highest[2 * half + 1]);
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
    tops[half] = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
  }
}

template <int kCount>
__device__ __forceinline__ void scaleRows(float (&values)[kCount], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= factors[halfOf(i)];
}

// Plain scores are raw dot products: one FMA scales them and subtracts the maximum, which is kept
// in units of log2. `kScoreMod` ones are final and may be as low as -3.4e38, where that product
// would overflow, so the maximum is subtracted first and kept in natural units.
template <bool kScoreMod, int kGain = 0>
struct Softmax {
  static constexpr float kToLog2 = kScoreMod ? ptx::kLog2e : 1.f;
  float maximum[2] = {-ptx::kInfinity, -ptx::kInfinity};  // less the gain
  float sum[2] = {0, 0};                                  // of this lane's columns

  // Turns the scores of the `live` words into probabilities, and gives the factors for the output
  // so far. With `kIntegerMax` every word must be live.
  template <bool kIntegerMax = false, int kCount>
  __device__ __forceinline__ void update(float (&scores)[kCount], float scaleLog2, uint32_t live,
                                         float (&rescale)[2]) {
    float tops[2];
    if (!kIntegerMax || !findMaximaAsIntegers(scores, scaleLog2, tops)) {
      findMaxima(scores, live, tops);
      if (!kScoreMod &&
          __any_sync(~0u, isLarge(tops[0], scaleLog2) || isLarge(tops[1], scaleLog2))) {
        scaleRows(scores, {scaleLog2, scaleLog2});
        tops[0] *= scaleLog2;
        tops[1] *= scaleLog2;
        scaleLog2 = 1;
      }
    }
    float base[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = kScoreMod ? tops[half] : __fmul_rn(tops[half], scaleLog2);
      // Rounded up, so that however large the scores, no probability overflows.
      if constexpr (kGain != 0) top = __fadd_ru(top, kLowered);
      top = fmaxf(maximum[half], top);
      base[half] = top == -ptx::kInfinity ? 0.f : top;
      rescale[half] = ptx::exp2((maximum[half] - base[half]) * kToLog2);
      maximum[half] = top;
      sum[half] *= rescale[half];
    }
    forLiveScores<kCount>(live, [&](int i) {
      const float exponent = kScoreMod ? (scores[i] - base[halfOf(i)]) * kToLog2
                                       : fmaf(scores[i], scaleLog2, -base[halfOf(i)]);
      scores[i] = ptx::exp2(exponent);
      sum[halfOf(i)] += scores[i];
    });
  }

  // What the output must be multiplied by after removeGain().
  static constexpr float kUngained = 1.f / (1 << kGain);

  // For an output with FP32's range: beside a large sink, the normaliser would be subnormal.
  __device__ __forceinline__ void removeGain() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      maximum[half] -= kLowered;
      sum[half] *= kUngained;
    }
  }

  struct Row {
    float normaliser;  // the factor for the output: 0 if the row saw no key
    float lse;
  };

  // Closes one row. `sink` is a score with no value; -inf for none.
  __device__ __forceinline__ Row finish(int half, float sink) const {
    float total = sum[half];
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    float top = maximum[half];
    float share = 1;
    if (sink != -ptx::kInfinity) {
      const float sinkScore = kScoreMod ? sink : fmaxf(__fmul_rn(sink, ptx::kLog2e), -3.4e38f);
      top = fmaxf(top, sinkScore);
      share = ptx::exp2Subnormal((maximum[half] - top) * kToLog2);
      total = fmaf(total, share, ptx::exp2((sinkScore - top) * kToLog2));
    }
    return {total == 0 ? 0.f : share * ptx::reciprocal(total),
            fmaf(top, kScoreMod ? 1.f : ptx::kLn2, __logf(total))};
  }

 private:
  static constexpr float kLowered = -kGain / kToLog2;  // the `maximum` of a score of zero

  static __device__ __forceinline__ bool isLarge(float top, float scaleLog2) {
    return fabsf(top) * scaleLog2 > kLargestFused && top != -ptx::kInfinity;
  }

  // Hopper takes the largest of three integers in one instruction, but of two floats only. As
  // integers, floats keep their order unless both are negative. So the result serves if the row's
  // maximum, new or old, is not negative. Returns whether that holds in the whole warp.
  template <int kCount>
  __device__ __forceinline__ bool findMaximaAsIntegers(const float (&scores)[kCount],
                                                       float scaleLog2, float (&tops)[2]) const {
    const auto bits = [&](int i) { return __float_as_int(scores[i]); };
    bool serves = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int top = max(bits(2 * half), bits(2 * half + 1));
#pragma unroll
      for (int i = 4 + 2 * half; i < kCount; i += 4) top = max(max(top, bits(i)), bits(i + 1));
      top = max(top, __shfl_xor_sync(~0u, top, 1));
      top = max(top, __shfl_xor_sync(~0u, top, 2));
      tops[half] = __int_as_float(top);
      serves &= top >= 0 ? kScoreMod || tops[half] * scaleLog2 <= kLargestFused
                         : maximum[half] >= kLowered;
    }
    return __all_sync(~0u, serves);
  }
};

}  // namespace fmha
