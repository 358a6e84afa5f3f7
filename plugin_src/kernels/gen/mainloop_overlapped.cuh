// The main loop with an exact running maximum, which always gives lse and takes quantised caches.
//
// A warpgroup starts Q x K of a KV tile together with P x V of the KV tile before, and does the
// softmax while the second product runs. The KV tiles of successive query tiles form one stream, so
// the overlap holds across tiles too, even when each has a single KV tile.
#pragma once

#include "kernels/common/softmax.cuh"
#include "kernels/gen/scaled_output.cuh"
#include "kernels/gen/score_mod.cuh"

namespace fmha::gen {

class OverlappedMainloop {
 public:
  __device__ __forceinline__ explicit OverlappedMainloop(const ConsumerWarp& warp) : warp_(warp) {}

  __device__ __forceinline__ void run() {
    OutputCarry carry;
    warp_.startPingPong();
    KvTileState previous = KvTileState::beforeFirst();
    KvTileState now = warp_.awaitKvTile(previous.next());
    if (now.is(KvTileState::kNothing)) return;
    prepareScores(warp_, now);
    warp_.pingPongWait();
    warp_.startScores(scores_, now);
    warp_.pingPongArrive();
    ptx::wgmmaWait<0>();
    for (;;) {
      RowSoftmax before = softmax_;
      if (now.bits & (KvTileState::kFirst | KvTileState::kCarries)) softmax_ = {};
      float rescale[2];
      ptx::pin(scores_);
      warp_.releaseKeys(now);
      runSoftmax(now, rescale);
      ptx::pin(scores_);

      ptx::wgmmaWait<0>();
      ptx::pin(output_);
      ptx::pin(probs_);
      if (!previous.is(KvTileState::kNothing)) warp_.releaseValues(previous);
      if (previous.is(KvTileState::kLast)) {
        finishQueryTile(previous, before, carry);
      } else if (__builtin_expect(now.is(KvTileState::kCarries), false)) {
        carry.take(now.is(KvTileState::kCarried), output_, before.maximum, before.sum,
                   before.kToLog2);
      } else if (__any_sync(~0u, rescale[0] != 1 || rescale[1] != 1)) {
        scaleRows(output_, rescale);
      }
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        probs_[i] = ptx::pack<kProbType>(scores_[2 * i], scores_[2 * i + 1]);
      }

      previous = now;
      now = warp_.awaitKvTile(previous.next());
      if (!now.is(KvTileState::kNothing)) prepareScores(warp_, now);
      ptx::pin(output_);
      ptx::pin(probs_);
      warp_.pingPongWait();
      if (now.is(KvTileState::kNothing)) break;
      warp_.startScores(scores_, now);
      warp_.awaitValues(previous);
      warp_.startOutput(output_, probs_, previous);
      warp_.pingPongArrive();
      ptx::wgmmaWait<1>();
    }
    warp_.awaitValues(previous);
    warp_.startOutput(output_, probs_, previous);
    warp_.pingPongArrive();
    ptx::wgmmaWait<0>();
    ptx::pin(output_);
    finishQueryTile(previous, softmax_, carry);
  }

 private:
  using RowSoftmax = Softmax<kTile.scoreMod, gainOf(kProbType)>;

  __device__ __forceinline__ void runSoftmax(KvTileState now, float (&rescale)[2]) {
    const float scaleLog2 = kScaled ? now.record().scale : warp_.params.scaleLog2;
    modifyScores(scores_, warp_, now);
    if (now.is(KvTileState::kMasked)) {
      softmax_.update(scores_, scaleLog2, hideKeys(scores_, warp_, now), rescale);
    } else {
      softmax_.update</*kIntegerMax=*/true>(scores_, scaleLog2, kAllWords, rescale);
    }
  }

  __device__ __forceinline__ void finishQueryTile(KvTileState last, RowSoftmax softmax,
                                                  OutputCarry& carry) {
    if (__builtin_expect(last.leavesCarry(), false)) {
      carry.take(/*isFilled=*/true, output_, softmax.maximum, softmax.sum, softmax.kToLog2);
      carry.give(output_, softmax.maximum, softmax.sum);
    }
    if constexpr (kScaled) {
      softmax.removeGain();
      scaleRows(output_, {softmax.kUngained, softmax.kUngained});
    }
    float normalisers[2];
    closeRows(softmax, warp_, last.queries(), normalisers);
    if constexpr (kScaled) {
      storeScaled(output_, normalisers, warp_, last.queries());
    } else {
      storeRows(output_, normalisers, warp_, last.queries());
    }
  }

  const ConsumerWarp warp_;
  RowSoftmax softmax_;
  Scores scores_ = {};
  Probs probs_ = {};
  Output output_ = {};
};

}  // namespace fmha::gen
