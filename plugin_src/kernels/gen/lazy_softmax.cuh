// Online softmax with lazy rescaling, which takes the fewest instructions.
//
// Any reference near a row's largest score serves for its exponentials. So a KV tile uses the one
// that it inherits (the first takes a sample), looks for no maximum, and afterwards checks that no
// probability is too large. If one is, it raises the reference, rescales the output and takes its
// exponentials again. The sum is that of the rounded probabilities, so they add up to exactly one
// wherever its reference lies.
#pragma once

#include <cfloat>

#include "kernels/common/softmax.cuh"
#include "kernels/gen/scales.cuh"
#include "kernels/gen/score_mod.cuh"

namespace fmha::gen {

class LazySoftmax {
 public:
  __device__ __forceinline__ void start(const Params& params, OutputCarry& carry) {
    carry_ = &carry;
    if constexpr (kReadsScales) scaleLog2_ = keptPositive(kvTileScale(params, {}, 0));
  }

  __device__ __forceinline__ void startQueryTile() {
    reference_[0] = reference_[1] = -FLT_MAX;
    sum_[0] = sum_[1] = 0;
    outgrewShortCap_ = false;
  }

  // Turns dot products into probabilities. Calls `awaitOutput` once, before it changes the output.
  template <bool kMayBeFirst, typename AwaitOutput>
  __device__ __forceinline__ void update(const ConsumerWarp& warp, KvTileState kvTile,
                                         Scores& scores, Probs& probs, Output& output,
                                         AwaitOutput awaitOutput) {
    const float toLog2 = kTile.scoreMod ? ptx::kLog2e
                         : kReadsScales ? scaleLog2_
                                        : warp.params.scaleLog2;
    bool direct = !(kvTile.bits & slowFlags_);
    constexpr bool kIsFirst = kMayBeFirst && kTile.options & kScoresFirst;
    if (kTile.options & kNoBias && !kIsFirst &&
        __builtin_expect(direct && exponentiateUnmodified(warp, kvTile, scores, probs), true)) {
      awaitOutput();
      return addKvTileSum();
    }
    modifyScores(scores, warp, kvTile);
    if (kMayBeFirst && __builtin_expect(!direct, false) &&
        (kvTile.bits & kUsualSlowFlags) == KvTileState::kFirst) {
      raise</*kSample=*/true>(scores, kAllWords, toLog2);
      direct = !isLarge();
    }
    if (__builtin_expect(direct && exponentiate(scores, kAllWords, reference_, toLog2, probs),
                         true)) {
      awaitOutput();
    } else {
      awaitOutput();
      if (kHasCarry && __builtin_expect(kvTile.is(KvTileState::kCarries), false)) {
        endInterval(kvTile, toLog2, output);
      }
      const uint32_t live =
          kvTile.is(KvTileState::kMasked) ? hideKeys(scores, warp, kvTile) : kAllWords;
      // With the true maximum, only a NaN can fail the check.
      const bool exact = isLarge() || (kvTile.bits & kUsualSlowFlags) != KvTileState::kMasked;
      rescaleAndExponentiate(scores, live, exact, kvTile.is(KvTileState::kFirst), toLog2, probs,
                             output);
    }
    addKvTileSum();
  }

  // The factor for one row of the output.
  __device__ __forceinline__ float normaliser(const Params& params, const QueryTile& queries,
                                              const Output& output, int half) const {
    float sum = sum_[half];
    if constexpr (kSumsByOnes) {
      sum = output[kTile.vHeadSize / 2 + 2 * half];
    } else {
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
    }
    float factor = ptx::reciprocal(sum);
    if (params.buffers.sinks != nullptr) {
      const float reference = reference_[half] - (kInt8 ? ptx::kRounder : 0.f);
      const float scale = kReadsScales ? scaleLog2_ * ptx::kLn2 : params.shape.scale;
      const float sink = fmaf(-reference, kTile.scoreMod ? 1.f : scale,
                              __ldg(params.buffers.sinks + queries.head));
      factor = inverseWithSink(sum, sink * ptx::kLog2e);
    }
    return sum == 0 ? 0 : factor;
  }

  // What combine.cu needs of one row of a KV split: its reference, and its sum.
  __device__ __forceinline__ float2 statistics(const Output& output, int half) const {
    return {reference_[half], output[kSumsByOnes ? kTile.vHeadSize / 2 + 2 * half : 0]};
  }

  // The log-sum-exp of one row, sink included.
  __device__ __forceinline__ float lse(const Params& params, const QueryTile& queries,
                                       int half) const {
    const float* sinks = params.buffers.sinks;
    Softmax</*kScoreMod=*/true> exact;
    const bool seesAny = reference_[half] != -FLT_MAX;
    exact.maximum[0] = seesAny ? reference_[half] * params.shape.scale : -ptx::kInfinity;
    exact.sum[0] = sum_[half];
    return exact.finish(0, sinks != nullptr ? __ldg(sinks + queries.head) : -ptx::kInfinity).lse;
  }

 private:
  static constexpr bool kHasSum = !kSumsByOnes || kSumsExactly;
  // 2^15, which FP16 can still hold. Probabilities are not negative, so they compare as integers.
  static constexpr uint32_t kLargestProb = kProbType == DType::kF16 ? 0x7800 : 0x4700;
  // INT8 needs less precision, and its scores all lie near kRounder.
  static constexpr float kLargest = kLargestFused * (kInt8 ? 16 : 1);
  static constexpr uint32_t kUsualSlowFlags =
      KvTileState::kFirst | KvTileState::kMasked | (kHasCarry ? KvTileState::kCarries : 0);

  // The last KV tile is added to the total, which spares the epilogue any look at the carry.
  __device__ __forceinline__ void endInterval(KvTileState next, float toLog2, Output& output) {
    float sum[2] = {kHasSum ? sum_[0] : 0, kHasSum ? sum_[1] : 0};
    carry_->take(next.is(KvTileState::kCarried), output, reference_, sum, toLog2);
    startQueryTile();
    if (next.is(KvTileState::kLast)) carry_->give(output, reference_, sum_);
  }

  // FP16 has 30 binades for both the scores to come and the tail, and a fixed gain would make
  // peaked rows redo many KV tiles. So the reference is the row's maximum, unless that leaves its
  // usual scores more than 2^7 below. Then it moves towards them by up to 14 whole binades, which
  // keeps the largest probability exact. The usual score is the lowest of the four lanes' maxima
  // over the last 16 live keys. A sample is of those and the first 16.
  template <bool kSample>
  static __device__ __forceinline__ void findReferences(const Scores& scores, uint32_t live,
                                                        float toLog2, float (&references)[2]) {
    float tops[2] = {-ptx::kInfinity, -ptx::kInfinity}, usual[2] = {};
    forLiveScores<kKeys / 2>(live, [&](int i) {
      if (kSample && i >= 8 && i < kKeys / 2 - 8) return;
      const int half = halfOf(i);
      usual[half] = i % 8 == 2 * half ? scores[i] : fmaxf(usual[half], scores[i]);
      if (i % 8 == 5 + 2 * half) tops[half] = i < 8 ? usual[half] : fmaxf(tops[half], usual[half]);
    });
    const float binade = ptx::reciprocal(toLog2);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2) {
        tops[half] = fmaxf(tops[half], __shfl_xor_sync(~0u, tops[half], distance));
        usual[half] = fminf(usual[half], __shfl_xor_sync(~0u, usual[half], distance));
      }
      const float gain = fmaf(tops[half] - usual[half], toLog2, ptx::kRounder - 7) - ptx::kRounder;
      // Rounded up, so that however large the scores, no probability overflows.
      references[half] = fminf(__fmaf_ru(-binade, fminf(gain, 14), tops[half]), tops[half]);
    }
  }

  __device__ __forceinline__ void addKvTileSum() {
    sum_[0] += kvTileSum_[0];
    sum_[1] += kvTileSum_[1];
  }

  __device__ __forceinline__ bool isLarge() const { return slowFlags_ != kUsualSlowFlags; }

  // From the reference `before` to the present one.
  __device__ __forceinline__ void rescale(const float (&before)[2], float toLog2, Output& output) {
    const float factors[2] = {ptx::exp2((before[0] - reference_[0]) * toLog2),
                              ptx::exp2((before[1] - reference_[1]) * toLog2)};
    scaleRows(output, factors);
    sum_[0] *= factors[0];
    sum_[1] *= factors[1];
  }

  __device__ __forceinline__ void rescaleAndExponentiate(Scores& scores, uint32_t live, bool exact,
                                                         bool isFirst, float toLog2, Probs& probs,
                                                         Output& output) {
    for (;; exact = true) {
      if (exact) {
        const float before[2] = {reference_[0], reference_[1]};
        raise</*kSample=*/false>(scores, live, toLog2);
        if (!isFirst) rescale(before, toLog2, output);
      }
      float subtrahend[2] = {reference_[0], reference_[1]};
      if (isLarge()) {
        // Only the large rows change their rounding: one may be garbage of the next sequence.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (fabsf(reference_[half]) * toLog2 > kLargest) subtrahend[half] = 0;
        }
#pragma unroll
        for (int i = 0; i < kKeys / 2; ++i) {
          if (subtrahend[halfOf(i)] == 0) scores[i] -= reference_[halfOf(i)];
        }
      }
      if (exponentiate(scores, live, subtrahend, toLog2, probs) || exact) return;
    }
  }

  template <bool kSample>
  __device__ __forceinline__ void raise(const Scores& scores, uint32_t live, float toLog2) {
    float tops[2];
    if constexpr (kProbType == DType::kF16 && !kInt8) {
      findReferences<kSample>(scores, live, toLog2, tops);
    } else {
      findMaxima(scores, kSample ? 1 : live, tops);
    }
    reference_[0] = fmaxf(reference_[0], tops[0]);
    reference_[1] = fmaxf(reference_[1], tops[1]);
    const float size = fmaxf(fabsf(reference_[0]), fabsf(reference_[1])) * toLog2;
    slowFlags_ = __any_sync(~0u, size > kLargest) ? ~0u : kUsualSlowFlags;
  }

  // Goes straight from dot products to probabilities, so that a soft cap's or ALiBi's arithmetic
  // runs beside the exponentials. Returns false if the scores must be modified first.
  __device__ __forceinline__ bool exponentiateUnmodified(const ConsumerWarp& warp,
                                                         KvTileState kvTile, const Scores& dots,
                                                         Probs& probs) {
    const Params& params = warp.params;
    const float offset[2] = {-reference_[0] * ptx::kLog2e, -reference_[1] * ptx::kLog2e};
    if (params.cap.largestSquare != 0) {
      if (!outgrewShortCap_ && exponentiateCapped(params.shortCap, dots, offset, probs)) {
        return true;
      }
      outgrewShortCap_ = true;
      return exponentiateCapped(params.cap, dots, offset, probs);
    }
    if (params.shape.softcap != 0 || params.buffers.alibiSlopes == nullptr) return false;
    const float slope = __ldg(params.buffers.alibiSlopes + kvTile.queries().head) * ptx::kLog2e;
    const float first = static_cast<float>(distanceOf(warp, kvTile));
    return exponentiate(kAllWords, probs, [&](int i) {
      const float distance = fabsf(first + (8 * halfOf(i) - columnOf(i)));
      return ptx::exp2(fmaf(dots[i], params.scaleLog2, fmaf(-slope, distance, offset[halfOf(i)])));
    });
  }

  template <int kTerms>
  __device__ __forceinline__ bool exponentiateCapped(const CapPolynomial<kTerms>& cap,
                                                     const Scores& dots, const float (&offset)[2],
                                                     Probs& probs) {
    // ptxas would put all polynomials before the first exponential. So each run of scores waits
    // for the probabilities of two runs before, through a product with zero.
    constexpr int kRun = 8;
    int squares[kKeys / 2], largest = 0;
    float second = cap.terms[1];
    const bool isSmall = exponentiate(kAllWords, probs, [&](int i) {
      if (i % kRun == 0 && i >= 2 * kRun) {
        const uint32_t* run = probs + i / 2 - kRun;
        second = fmaf(__uint_as_float(run[0] & run[1] & run[2] & run[3]), 0, second);
      }
      // Or the compiler would keep the squares of one polynomial for the other.
      const float square = kTerms == 3 ? fmaf(dots[i], dots[i], 0) : dots[i] * dots[i];
      squares[i] = __float_as_int(square);
      if (i % 2 == 1) largest = __vimax3_s32(largest, squares[i - 1], squares[i]);
      float factor = fmaf(cap.terms[0], square, second);
#pragma unroll
      for (int n = 2; n < kTerms; ++n) factor = fmaf(factor, square, cap.terms[n]);
      return ptx::exp2(fmaf(dots[i], factor, offset[halfOf(i)]));
    });
    return __all_sync(~0u, largest <= cap.largestSquare) && isSmall;
  }

  __device__ __forceinline__ bool exponentiate(const Scores& scores, uint32_t live,
                                               const float (&subtrahend)[2], float toLog2,
                                               Probs& probs) {
    const float offset[2] = {-subtrahend[0] * toLog2, -subtrahend[1] * toLog2};
    return exponentiate(
        live, probs, [&](int i) { return ptx::exp2(fmaf(scores[i], toLog2, offset[halfOf(i)])); });
  }

  // Returns whether all of the warp's probabilities are small enough.
  template <typename Prob>
  __device__ __forceinline__ bool exponentiate(uint32_t live, Probs& probs, Prob prob) {
    constexpr int kPairs = kScoresPerWord / 2;
    constexpr uint32_t kBoth = kLargestProb * 0x10001;
    uint32_t largest = kBoth;
    kvTileSum_[0] = kvTileSum_[1] = 0;
#pragma unroll
    for (int word = 0; word < kKvTileWords; ++word) {
      const int end = min((word + 1) * kPairs, kKeys / 4);
      if (live >> word & 1) {
#pragma unroll
        for (int i = word * kPairs; i < end; ++i) {
          const float low = prob(2 * i), high = prob(2 * i + 1);
          probs[i] = ptx::pack<kProbType>(low, high);
          if constexpr (kSumsExactly) kvTileSum_[i % 2] += low + high;
          if constexpr (!kSumsByOnes) {
            kvTileSum_[i % 2] += ptx::unpack<kProbType>(probs[i], 0);
            kvTileSum_[i % 2] += ptx::unpack<kProbType>(probs[i], 1);
          } else if (!kHasSum && i % 2 == 1) {
            largest = __vimax3_u16x2(largest, probs[i - 1], probs[i]);
          }
        }
      } else {
#pragma unroll
        for (int i = word * kPairs; i < end; ++i) probs[i] = 0;
      }
    }
    return __all_sync(~0u, kHasSum ? kvTileSum_[0] + kvTileSum_[1] <= 0x1.8p15f : largest == kBoth);
  }

  OutputCarry* carry_;
  float scaleLog2_;     // over a quantised cache, whose scales may be on the device
  float reference_[2];  // a score of each of the lane's rows; finite, so no difference is NaN
  // The flags that keep a KV tile off the fast path: all, while a reference exceeds kLargest.
  uint32_t slowFlags_ = kUsualSlowFlags;
  bool outgrewShortCap_;         // in this query tile
  float sum_[2], kvTileSum_[2];  // of this lane's probabilities, unless the tensor cores sum them
};

}  // namespace fmha::gen
