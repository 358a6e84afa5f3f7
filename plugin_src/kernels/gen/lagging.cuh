// The maths around the lagging softmax. In each turn a warpgroup starts P x V of one step and Q x K
// of the next, even if that belongs to another tile.
#pragma once

#include "kernels/gen/epilogue.cuh"
#include "kernels/gen/lagging_softmax.cuh"

namespace fmha::gen {

class LaggingMaths {
 public:
  __device__ __forceinline__ explicit LaggingMaths(const MathsWarp& warp) : warp_(warp) {}

  __device__ __forceinline__ void run() {
    OutputCarry carry;
    softmax_.useCarry(carry);
    warp_.openTurns();
    StepState step = warp_.awaitStep(StepState::beforeFirst().next());
    bool hadTurn = false;  // for the tile's first Q x K
    while (!step.is(StepState::kNothing)) {
      if (!hadTurn) startTileOrPass(step, /*hasTurn=*/false);
      step = isBusy(step) ? computeTile(step) : skipTile(step);
      hadTurn = kJoinsTiles;
      __syncwarp();  // or ptxas takes the whole loop for divergent
    }
  }

 private:
  // With one buffer, the next Q comes too late: the output had better be stored meanwhile. INT8
  // would wait for its preset behind P x V.
  static constexpr bool kJoinsTiles = kLayout.qStages > 1 && !kInt8;

  __device__ __forceinline__ bool isBusy(StepState first) const {
    return warp_.slot < 4 * first.busyGroups();
  }

  // Ends the turn.
  __device__ __forceinline__ void startTile(StepState first, bool hasTurn) {
    prepareScores(warp_, first);
    warp_.presetScores(scores_);
    if (!hasTurn) warp_.awaitTurn();
    awaitPreset<0>();
    warp_.startScores(scores_, first);
    warp_.passTurn();
  }

  __device__ __forceinline__ void startTileOrPass(StepState first, bool hasTurn) {
    if (!isBusy(first)) {
      if (!hasTurn) warp_.awaitTurn();
      return warp_.passTurn();
    }
    startTile(first, hasTurn);
    ptx::wgmmaWait<0>();
    ptx::pin(scores_);
  }

  // Groups that a short tile leaves idle go ahead, and take the first rows of the next one.
  __device__ __forceinline__ StepState enterTile(StepState next, int busyWarps) {
    warp_.slot += (warp_.slot < busyWarps ? kTile.warps : 0) - busyWarps;
    return next.is(StepState::kPending) ? warp_.awaitStep(next) : next;
  }

  // Each of these two takes a tile's first step and returns the next tile's.
  __device__ __forceinline__ StepState skipTile(StepState step) {
    const int busyWarps = 4 * step.busyGroups();
    for (;; step = warp_.awaitStep(step.next())) {
      warp_.releaseKeys(step);
      warp_.awaitValues(step);
      warp_.releaseValues(step);
      warp_.awaitTurn();
      if (step.is(StepState::kLast)) break;
      warp_.passTurn();
    }
    if (!kJoinsTiles) warp_.passTurn();
    step = enterTile({step.next().bits | StepState::kPending}, busyWarps);
    if (kJoinsTiles) startTileOrPass(step, /*hasTurn=*/true);
    return step;
  }

  __device__ __forceinline__ StepState computeTile(StepState step) {
    const int busyWarps = 4 * step.busyGroups();
    softmax_.startTile();
    StepState next = warp_.peek(step);
    if constexpr (kTile.options & kScoresFirst) {
      weighStep(step);
      while (!step.is(StepState::kLast)) advanceScoresFirst(step, next);
    } else {
      for (;;) {
        weighStep(step);
        if (step.is(StepState::kLast)) break;
        advanceValuesFirst(step, next);
      }
    }
    if (kTile.options & kScoresFirst || next.is(StepState::kPending)) warp_.awaitValues(step);
    warp_.awaitTurn();
    warp_.startOutput(output_, weights_, step);
    const MathsWarp owner = warp_;
    const auto finish = [&] {
      ptx::pin(output_);
      ptx::pin(weights_);
      const QueryTile queries = step.queries();
      warp_.releaseValues(step);
      if (__builtin_expect(step.leavesCarry(), false)) softmax_.addCarry(warp_.params, output_);
      storeRows(output_,
                {softmax_.normaliser(warp_.params, queries, output_, 0),
                 softmax_.normaliser(warp_.params, queries, output_, 1)},
                owner, queries);
    };
    if constexpr (kJoinsTiles) {
      next = enterTile(next, busyWarps);
      if (isBusy(next)) {
        startTile(next, /*hasTurn=*/true);
        ptx::wgmmaWait<1>();
        finish();
        ptx::wgmmaWait<0>();
        ptx::pin(scores_);
        return next;
      }
    }
    warp_.passTurn();
    if (!kJoinsTiles) next = warp_.peek(step);
    ptx::wgmmaWait<0>();
    finish();
    return kJoinsTiles ? next : enterTile(next, busyWarps);
  }

  // For narrow heads, whose softmax takes as long as their products: three or four warpgroups
  // overlap each other, and need no registers to overlap themselves.
  __device__ __forceinline__ void advanceValuesFirst(StepState& step, StepState& next) {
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

  // For wide heads: the softmax runs under the warpgroup's own P x V, which reads a copy of P.
  __device__ __forceinline__ void advanceScoresFirst(StepState& step, StepState& next) {
    if (__builtin_expect(next.is(StepState::kPending), false)) next = warp_.awaitStep(next);
    prepareScores(warp_, next);
    warp_.awaitTurn();
    warp_.startScores(scores_, next);
    // ptxas would undo a plain copy, and then serialise the products.
    const uint32_t zero = next.bits & StepState::kNothing;
    Weights copy;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) copy[i] = weights_[i] + zero;
    ptx::pin(copy);
    warp_.awaitValues(step);
    warp_.startOutput(output_, copy, step);
    warp_.passTurn();
    const StepState afterNext = warp_.peek(next);
    ptx::wgmmaWait<1>();
    weighStep</*kMayBeFirst=*/false>(next, [&] {
      ptx::wgmmaWait<0>();
      ptx::pin(output_);
      ptx::pin(copy);
      warp_.releaseValues(step);
    });
    step = next;
    next = afterNext;
  }

  __device__ __forceinline__ void weighStep(StepState step) {
    weighStep</*kMayBeFirst=*/true>(step, [] {});
  }

  template <bool kMayBeFirst, typename AwaitOutput>
  __device__ __forceinline__ void weighStep(StepState step, AwaitOutput awaitOutput) {
    ptx::pin(scores_);
    if (kBiasBytes == 0) warp_.releaseKeys(step);
    softmax_.weighStep<kMayBeFirst>(warp_, step, scores_, weights_, output_, awaitOutput);
    ptx::pin(output_);
    ptx::pin(weights_);
  }

  template <int kPending>
  __device__ __forceinline__ void awaitPreset() {
    if constexpr (kInt8) {
      ptx::wgmmaWait<kPending>();
      ptx::pin(scores_);
    }
  }

  MathsWarp warp_;
  LaggingSoftmax softmax_;
  Scores scores_ = {};
  Weights weights_ = {};
  Output output_ = {};
};

}  // namespace fmha::gen
