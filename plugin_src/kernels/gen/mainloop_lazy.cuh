// The main loop around lazy_softmax.cuh. In ping-pong order, each warpgroup starts P x V of one KV
// tile and Q x K of the next, even if that belongs to another query tile.
#pragma once

#include "kernels/gen/lazy_softmax.cuh"
#include "kernels/gen/scaled_output.cuh"

namespace fmha::gen {

class LazyMainloop {
 public:
  __device__ __forceinline__ explicit LazyMainloop(const ConsumerWarp& warp) : warp_(warp) {}

  __device__ __forceinline__ void run() {
    OutputCarry carry;
    softmax_.start(warp_.params, carry);
    warp_.startPingPong();
    KvTileState kvTile = warp_.awaitKvTile(KvTileState::beforeFirst().next());
    bool waited = false;  // in the ping-pong, for the query tile's first Q x K
    while (!kvTile.is(KvTileState::kNothing)) {
      if (!waited) startQueryTileOrIdle(kvTile, /*hasWaited=*/false);
      kvTile = isBusy(kvTile) ? computeQueryTile(kvTile) : skipQueryTile(kvTile);
      waited = kJoinsTiles;
      __syncwarp();  // or ptxas takes the whole loop for divergent
    }
  }

 private:
  // With one buffer, the next Q comes too late: the output had better be stored meanwhile. INT8
  // would wait for its preset behind P x V.
  static constexpr bool kJoinsTiles = kLayout.qStages > 1 && !kInt8;

  __device__ __forceinline__ bool isBusy(KvTileState first) const {
    return warp_.slot < 4 * first.busyGroups();
  }

  // Starts its first Q x K, and lets the next warpgroup go.
  __device__ __forceinline__ void startQueryTile(KvTileState first, bool hasWaited) {
    prepareScores(warp_, first);
    warp_.presetScores(scores_);
    if (!hasWaited) warp_.pingPongWait();
    awaitPreset<0>();
    warp_.startScores(scores_, first);
    warp_.pingPongArrive();
  }

  __device__ __forceinline__ void startQueryTileOrIdle(KvTileState first, bool hasWaited) {
    if (!isBusy(first)) {
      if (!hasWaited) warp_.pingPongWait();
      return warp_.pingPongArrive();
    }
    startQueryTile(first, hasWaited);
    ptx::wgmmaWait<0>();
    ptx::pin(scores_);
  }

  // Groups that a short tile leaves idle go ahead, and take the first rows of the next one.
  __device__ __forceinline__ KvTileState enterQueryTile(KvTileState next, int busyWarps) {
    warp_.slot += (warp_.slot < busyWarps ? kTile.warps : 0) - busyWarps;
    return next.is(KvTileState::kPending) ? warp_.awaitKvTile(next) : next;
  }

  // Each of these two takes a query tile's first KV tile and returns the next query tile's.
  __device__ __forceinline__ KvTileState skipQueryTile(KvTileState kvTile) {
    const int busyWarps = 4 * kvTile.busyGroups();
    for (;; kvTile = warp_.awaitKvTile(kvTile.next())) {
      warp_.releaseKeys(kvTile);
      warp_.awaitValues(kvTile);
      warp_.releaseValues(kvTile);
      warp_.pingPongWait();
      if (kvTile.is(KvTileState::kLast)) break;
      warp_.pingPongArrive();
    }
    if (!kJoinsTiles) warp_.pingPongArrive();
    kvTile = enterQueryTile({kvTile.next().bits | KvTileState::kPending}, busyWarps);
    if (kJoinsTiles) startQueryTileOrIdle(kvTile, /*hasWaited=*/true);
    return kvTile;
  }

  __device__ __forceinline__ KvTileState computeQueryTile(KvTileState kvTile) {
    const int busyWarps = 4 * kvTile.busyGroups();
    softmax_.startQueryTile();
    KvTileState next = warp_.peek(kvTile);
    if constexpr (kTile.options & kScoresFirst) {
      runSoftmax(kvTile);
      while (!kvTile.is(KvTileState::kLast)) advanceScoresFirst(kvTile, next);
    } else {
      for (;;) {
        runSoftmax(kvTile);
        if (kvTile.is(KvTileState::kLast)) break;
        advanceValuesFirst(kvTile, next);
      }
    }
    if (kTile.options & kScoresFirst || next.is(KvTileState::kPending)) warp_.awaitValues(kvTile);
    warp_.pingPongWait();
    warp_.startOutput(output_, probs_, kvTile);
    const ConsumerWarp owner = warp_;
    const auto finish = [&] {
      ptx::pin(output_);
      ptx::pin(probs_);
      QueryTile queries = kvTile.queries();
      warp_.releaseValues(kvTile);
      if constexpr (kSplitsKeys) {
        queries.batch = queries.batch * gridDim.y + blockIdx.y;
        storeForRows({softmax_.statistics(output_, 0), softmax_.statistics(output_, 1)}, owner,
                     queries);
      }
      if (kSumsExactly && warp_.params.buffers.lse != nullptr) {
        storeForRows(
            {softmax_.lse(warp_.params, queries, 0), softmax_.lse(warp_.params, queries, 1)}, owner,
            queries);
      }
      const float normalisers[2] = {softmax_.normaliser(warp_.params, queries, output_, 0),
                                    softmax_.normaliser(warp_.params, queries, output_, 1)};
      if constexpr (kScaled) {
        scaleRows(output_, normalisers);  // times a small scale, they might vanish
        storeScaled(output_, {1, 1}, owner, queries);
      } else if constexpr (kReadsScales) {
        const ScaleBuffers& scales = warp_.params.buffers.scales;
        const float factor = scaleAt(scales.v) * scaleAt(scales.out);
        scaleRows(output_, normalisers);
        storeRows(output_, {factor, factor}, owner, queries);
      } else {
        storeRows(output_, normalisers, owner, queries);
      }
    };
    if constexpr (kJoinsTiles) {
      next = enterQueryTile(next, busyWarps);
      if (isBusy(next)) {
        startQueryTile(next, /*hasWaited=*/true);
        ptx::wgmmaWait<1>();
        finish();
        ptx::wgmmaWait<0>();
        ptx::pin(scores_);
        return next;
      }
    }
    warp_.pingPongArrive();
    if (!kJoinsTiles) next = warp_.peek(kvTile);
    ptx::wgmmaWait<0>();
    finish();
    return kJoinsTiles ? next : enterQueryTile(next, busyWarps);
  }

  // For narrow heads, whose softmax takes as long as their products: three or four warpgroups
  // overlap each other, and need no registers to overlap themselves.
  __device__ __forceinline__ void advanceValuesFirst(KvTileState& kvTile, KvTileState& next) {
    if (__builtin_expect(next.is(KvTileState::kPending), false)) {
      warp_.awaitValues(kvTile);
      next = warp_.awaitKvTile(next);
    }
    prepareScores(warp_, next);
    warp_.pingPongWait();
    warp_.presetScores(scores_);
    warp_.startOutput(output_, probs_, kvTile);
    awaitPreset<1>();
    warp_.startScores(scores_, next);
    warp_.pingPongArrive();
    const KvTileState afterNext = warp_.peek(next);
    ptx::wgmmaWait<0>();
    ptx::pin(output_);
    ptx::pin(probs_);
    warp_.releaseValues(kvTile);
    kvTile = next;
    next = afterNext;
  }

  // For wide heads: the softmax runs under the warpgroup's own P x V, which reads a copy of P.
  __device__ __forceinline__ void advanceScoresFirst(KvTileState& kvTile, KvTileState& next) {
    if (__builtin_expect(next.is(KvTileState::kPending), false)) next = warp_.awaitKvTile(next);
    prepareScores(warp_, next);
    warp_.presetScores(scores_);
    warp_.pingPongWait();
    awaitPreset<0>();
    warp_.startScores(scores_, next);
    // ptxas would undo a plain copy, and then serialise the products.
    const uint32_t zero = next.bits & KvTileState::kNothing;
    Probs copy;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) copy[i] = probs_[i] + zero;
    ptx::pin(copy);
    warp_.awaitValues(kvTile);
    warp_.startOutput(output_, copy, kvTile);
    warp_.pingPongArrive();
    const KvTileState afterNext = warp_.peek(next);
    ptx::wgmmaWait<1>();
    runSoftmax</*kMayBeFirst=*/false>(next, [&] {
      ptx::wgmmaWait<0>();
      ptx::pin(output_);
      ptx::pin(copy);
      warp_.releaseValues(kvTile);
    });
    kvTile = next;
    next = afterNext;
  }

  __device__ __forceinline__ void runSoftmax(KvTileState kvTile) {
    runSoftmax</*kMayBeFirst=*/true>(kvTile, [] {});
  }

  template <bool kMayBeFirst, typename AwaitOutput>
  __device__ __forceinline__ void runSoftmax(KvTileState kvTile, AwaitOutput awaitOutput) {
    ptx::pin(scores_);
    if (kBiasBytes == 0) warp_.releaseKeys(kvTile);
    softmax_.update<kMayBeFirst>(warp_, kvTile, scores_, probs_, output_, awaitOutput);
    ptx::pin(output_);
    ptx::pin(probs_);
  }

  template <int kPending>
  __device__ __forceinline__ void awaitPreset() {
    if constexpr (kInt8) {
      ptx::wgmmaWait<kPending>();
      ptx::pin(scores_);
    }
  }

  ConsumerWarp warp_;
  LazySoftmax softmax_;
  Scores scores_ = {};
  Probs probs_ = {};
  Output output_ = {};
};

}  // namespace fmha::gen
