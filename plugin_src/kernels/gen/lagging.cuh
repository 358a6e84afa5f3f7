// The maths for narrow heads, whose softmax takes as long as their products, so that every
// instruction in it counts. Warpgroups overlap each other rather than themselves.
//
// Any reference near a row's largest score serves for its exponentials. So a step uses the one it
// inherits (the first takes a sample), looks for no maximum, and afterwards checks that no weight
// is too large; if one is, it raises the reference and weighs its scores again. The second product
// sums the rounded weights (see SharedLayout), so a row's weights add up to exactly one wherever
// its reference lies.
#pragma once

#include <cfloat>

#include "kernels/common/softmax.cuh"
#include "kernels/gen/epilogue.cuh"
#include "kernels/gen/scoring.cuh"

namespace fmha::gen {

class LaggingMaths {
 public:
  __device__ __forceinline__ explicit LaggingMaths(const MathsWarp& warp) : warp_(warp) {}

  __device__ __forceinline__ void run() {
    warp_.openTurns();
    for (StepState step = warp_.awaitStep(StepState::beforeFirst().next());;) {
      if (step.is(StepState::kNothing)) return;
      const int busyWarps = 4 * step.busyGroups();
      step = warp_.slot < busyWarps ? computeTile(step) : skipTile(step);
      __syncwarp();  // or ptxas takes the whole loop for divergent
      // Groups that a short tile leaves idle go ahead, and take the first rows of the next one.
      warp_.slot += (warp_.slot < busyWarps ? kTile.warps : 0) - busyWarps;
      if (step.is(StepState::kPending)) step = warp_.awaitStep(step);
    }
  }

 private:
  // 2^15, which FP16 can still hold. Weights are not negative, so they compare as integers.
  static constexpr uint32_t kHeaviest = kWeightType == DType::kF16 ? 0x7800 : 0x4700;
  // INT8 needs less precision, and its scores all lie near kRounder.
  static constexpr float kLargest = kLargestFused * (kInt8 ? 16 : 1);
  static constexpr uint32_t kUsualDetours = StepState::kFirst | StepState::kMasked;

  // Each of these two takes a tile's first step and returns the next tile's, perhaps pending.
  __device__ __forceinline__ StepState skipTile(StepState step) {
    warp_.awaitTurn();
    warp_.passTurn();
    for (;; step = warp_.awaitStep(step.next())) {
      warp_.releaseKeys(step);
      warp_.awaitValues(step);
      warp_.awaitTurn();
      warp_.passTurn();
      warp_.releaseValues(step);
      if (step.is(StepState::kLast)) return {step.next().bits | StepState::kPending};
    }
  }

  __device__ __forceinline__ StepState computeTile(StepState step) {
    prepareScores(warp_, step);
    warp_.presetScores(scores_);
    warp_.awaitTurn();
    awaitPreset<0>();
    warp_.startScores(scores_, step);
    warp_.passTurn();
    reference_[0] = reference_[1] = -FLT_MAX;
    StepState next = warp_.peek(step);
    ptx::wgmmaWait<0>();
    for (;;) {
      ptx::pin(scores_);
      warp_.releaseKeys(step);
      weighStep(step);
      ptx::pin(output_);
      ptx::pin(weights_);
      if (step.is(StepState::kLast)) break;
      if (__builtin_expect(next.is(StepState::kPending), false)) {
        warp_.awaitValues(step);
        next = warp_.awaitStep(next);
      }
      prepareScores(warp_, next);
      warp_.awaitTurn();
      warp_.presetScores(scores_);
      warp_.startOutput(output_, weights_, step);
      awaitPreset<1>();
      warp_.startScores(scores_, next);
      warp_.passTurn();
      const StepState afterNext = warp_.peek(next);
      ptx::wgmmaWait<0>();
      ptx::pin(output_);
      ptx::pin(weights_);
      warp_.releaseValues(step);
      step = next;
      next = afterNext;
    }
    if (next.is(StepState::kPending)) warp_.awaitValues(step);
    warp_.awaitTurn();
    warp_.startOutput(output_, weights_, step);
    warp_.passTurn();
    next = warp_.peek(step);
    const QueryTile queries = step.queries();
    ptx::wgmmaWait<0>();
    ptx::pin(output_);
    ptx::pin(weights_);
    warp_.releaseValues(step);
    finishTile(queries);
    return next;
  }

  template <int kPending>
  __device__ __forceinline__ void awaitPreset() {
    if constexpr (kInt8) {
      ptx::wgmmaWait<kPending>();
      ptx::pin(scores_);
    }
  }

  __device__ __forceinline__ float toLog2() const {
    return kTile.scored ? ptx::kLog2e : warp_.params.scaleLog2;
  }
  __device__ __forceinline__ bool isLarge() const { return detours_ != kUsualDetours; }

  __device__ __forceinline__ void weighStep(StepState step) {
    changeScores(scores_, warp_, step);
    bool direct = !(step.bits & detours_);
    if (__builtin_expect(!direct, false) && (step.bits & kUsualDetours) == StepState::kFirst) {
      raise(/*live=*/1);
      direct = !isLarge();
    }
    if (__builtin_expect(!direct || !weigh(kAllWords, reference_), false)) {
      weighWithCare(step);
    }
  }

  __device__ __forceinline__ void weighWithCare(StepState step) {
    const uint32_t live = step.is(StepState::kMasked) ? hideKeys(scores_, warp_, step) : kAllWords;
    // With the true maximum, only a NaN can fail the check.
    bool exact = isLarge() || (step.bits & kUsualDetours) != StepState::kMasked;
    for (;; exact = true) {
      if (exact) {
        const float before[2] = {reference_[0], reference_[1]};
        raise(live);
        if (!step.is(StepState::kFirst)) {
          scaleRows(output_, {ptx::exp2((before[0] - reference_[0]) * toLog2()),
                              ptx::exp2((before[1] - reference_[1]) * toLog2())});
        }
      }
      float subtrahend[2] = {reference_[0], reference_[1]};
      if (isLarge()) {
#pragma unroll
        for (int i = 0; i < kKeys / 2; ++i) scores_[i] -= reference_[halfOf(i)];
        subtrahend[0] = subtrahend[1] = 0;
      }
      if (weigh(live, subtrahend) || exact) return;
    }
  }

  __device__ __forceinline__ void raise(uint32_t live) {
    float tops[2];
    findMaxima(scores_, live, tops);
    reference_[0] = fmaxf(reference_[0], tops[0]);
    reference_[1] = fmaxf(reference_[1], tops[1]);
    const float size = fmaxf(fabsf(reference_[0]), fabsf(reference_[1])) * toLog2();
    detours_ = __any_sync(~0u, size > kLargest) ? ~0u : kUsualDetours;
  }

  // Returns whether all of the warp's weights are light enough.
  __device__ __forceinline__ bool weigh(uint32_t live, const float (&subtrahend)[2]) {
    constexpr int kPairs = kScoresPerWord / 2;
    constexpr uint32_t kBoth = kHeaviest * 0x10001;
    const float offset[2] = {-subtrahend[0] * toLog2(), -subtrahend[1] * toLog2()};
    const auto weight = [&](int i) {
      return ptx::exp2(fmaf(scores_[i], toLog2(), offset[halfOf(i)]));
    };
    uint32_t heaviest = kBoth;
#pragma unroll
    for (int word = 0; word < kStepWords; ++word) {
      const int end = min((word + 1) * kPairs, kKeys / 4);
      if (live >> word & 1) {
#pragma unroll
        for (int i = word * kPairs; i < end; ++i) {
          weights_[i] = ptx::pack<kWeightType>(weight(2 * i), weight(2 * i + 1));
          if (i % 2 == 1) heaviest = __vimax3_u16x2(heaviest, weights_[i - 1], weights_[i]);
        }
      } else {
#pragma unroll
        for (int i = word * kPairs; i < end; ++i) weights_[i] = 0;
      }
    }
    return __all_sync(~0u, heaviest == kBoth);
  }

  __device__ __forceinline__ void finishTile(const QueryTile& queries) {
    const Params& params = warp_.params;
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = output_[kTile.vHeadSize / 2 + 2 * half];
      factors[half] = ptx::reciprocal(sum);
      if (params.buffers.sinks != nullptr) {
        const float reference = reference_[half] - (kInt8 ? ptx::kRounder : 0.f);
        const float sink = fmaf(-reference, kTile.scored ? 1.f : params.shape.scale,
                                __ldg(params.buffers.sinks + queries.head));
        factors[half] = inverseWithSink(sum, sink * ptx::kLog2e);
      }
      if (sum == 0) factors[half] = 0;
    }
    storeRows(output_, factors, warp_, queries);
  }

  MathsWarp warp_;
  float reference_[2];  // a score of each of the lane's rows; finite, so no difference is NaN
  // The flags of steps that cannot go straight to weigh(): all, while a reference exceeds kLargest.
  uint32_t detours_ = kUsualDetours;
  Scores scores_ = {};
  Weights weights_ = {};
  Output output_ = {};
};

}  // namespace fmha::gen
