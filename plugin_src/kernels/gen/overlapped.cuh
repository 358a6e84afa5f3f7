// The maths for wide heads, whose products take longer than their softmax.
//
// A warpgroup starts Q x K of a step together with P x V of the step before, and does the softmax
// while the second product runs. The steps of successive query tiles form one stream, so the
// overlap holds across tiles too, even when each has a single step.
#pragma once

#include "kernels/common/softmax.cuh"
#include "kernels/gen/scaled_output.cuh"
#include "kernels/gen/scoring.cuh"

namespace fmha::gen {

class OverlappedMaths {
 public:
  __device__ __forceinline__ explicit OverlappedMaths(const MathsWarp& warp) : warp_(warp) {}

  __device__ __forceinline__ void run() {
    OutputCarry carry;
    warp_.openTurns();
    StepState previous = StepState::beforeFirst();
    StepState now = warp_.awaitStep(previous.next());
    if (now.is(StepState::kNothing)) return;
    prepareScores(warp_, now);
    warp_.awaitTurn();
    warp_.startScores(scores_, now);
    warp_.passTurn();
    ptx::wgmmaWait<0>();
    for (;;) {
      RowSoftmax before = softmax_;
      if (now.bits & (StepState::kFirst | StepState::kCarries)) softmax_ = {};
      float rescale[2];
      ptx::pin(scores_);
      warp_.releaseKeys(now);
      weighScores(now, rescale);
      ptx::pin(scores_);

      ptx::wgmmaWait<0>();
      ptx::pin(output_);
      ptx::pin(weights_);
      if (!previous.is(StepState::kNothing)) warp_.releaseValues(previous);
      if (previous.is(StepState::kLast)) {
        finishTile(previous, before, carry);
      } else if (__builtin_expect(now.is(StepState::kCarries), false)) {
        carry.take(now.is(StepState::kCarried), output_, before.maximum, before.sum,
                   before.kToLog2);
      } else if (__any_sync(~0u, rescale[0] != 1 || rescale[1] != 1)) {
        scaleRows(output_, rescale);
      }
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        weights_[i] = ptx::pack<kWeightType>(scores_[2 * i], scores_[2 * i + 1]);
      }

      previous = now;
      now = warp_.awaitStep(previous.next());
      if (!now.is(StepState::kNothing)) prepareScores(warp_, now);
      ptx::pin(output_);
      ptx::pin(weights_);
      warp_.awaitTurn();
      if (now.is(StepState::kNothing)) break;
      warp_.startScores(scores_, now);
      warp_.awaitValues(previous);
      warp_.startOutput(output_, weights_, previous);
      warp_.passTurn();
      ptx::wgmmaWait<1>();
    }
    warp_.awaitValues(previous);
    warp_.startOutput(output_, weights_, previous);
    warp_.passTurn();
    ptx::wgmmaWait<0>();
    ptx::pin(output_);
    finishTile(previous, softmax_, carry);
  }

 private:
  using RowSoftmax = Softmax<kTile.scored, gainOf(kWeightType)>;

  __device__ __forceinline__ void weighScores(StepState now, float (&rescale)[2]) {
    const float scaleLog2 = kScaled ? now.step().scale : warp_.params.scaleLog2;
    changeScores(scores_, warp_, now);
    if (now.is(StepState::kMasked)) {
      softmax_.update(scores_, scaleLog2, hideKeys(scores_, warp_, now), rescale);
    } else {
      softmax_.update</*kIntegerMax=*/true>(scores_, scaleLog2, kAllWords, rescale);
    }
  }

  __device__ __forceinline__ void finishTile(StepState last, RowSoftmax softmax,
                                             OutputCarry& carry) {
    if (__builtin_expect(last.leavesCarry(), false)) {
      carry.take(/*isFilled=*/true, output_, softmax.maximum, softmax.sum, softmax.kToLog2);
      carry.give(output_, softmax.maximum, softmax.sum);
    }
    float normalisers[2];
    closeRows(softmax, warp_, last.queries(), normalisers);
    if constexpr (kScaled) {
      storeScaled(output_, normalisers, warp_, last.queries());
    } else {
      storeRows(output_, normalisers, warp_, last.queries());
    }
  }

  const MathsWarp warp_;
  RowSoftmax softmax_;
  Scores scores_ = {};
  Weights weights_ = {};
  Output output_ = {};
};

}  // namespace fmha::gen
