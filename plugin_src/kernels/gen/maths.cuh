// A maths warpgroup: 64 queries of every step that the planner publishes.
//
// It starts Q x K of a step together with P x V of the step before, and does the softmax while the
// second product runs. The steps of successive query tiles form one stream, so the overlap holds
// across tiles too, even when each has a single step.
#pragma once

#include "kernels/common/scores.cuh"
#include "kernels/common/sequence.cuh"
#include "kernels/gen/bias.cuh"
#include "kernels/gen/epilogue.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace fmha::gen {

constexpr bool kTakesTurns = kTile.options & kPingPong;
constexpr bool kHasOnes = kTile.options & kSumByProduct;
static_assert(!kHasOnes || kTile.vHeadSize == kVPanel, "the ones must be V's second panel");

// Every thread calls this, before the block's first barrier.
__device__ __forceinline__ void writeOnes() {
  if constexpr (kHasOnes) {
    const uint32_t ones = ptx::pack<kType>(1.f, 1.f);
    if (static_cast<int>(threadIdx.x) < (kLayout.scratch - kLayout.ones) / 16) {
      reinterpret_cast<uint4*>(sharedMemory + kLayout.ones)[threadIdx.x] = {ones, ones, ones, ones};
      ptx::fenceAsyncProxy();
    }
  }
}

class Maths {
 public:
  __device__ __forceinline__ Maths(const Params& params, int warp, int lane)
      : params_(params), warp_(warp), lane_(lane) {}

  __device__ __forceinline__ void run() {
    if (kTakesTurns && group() == kGroups - 1) passTurn();
    StepState previous = StepState::beforeFirst();
    StepState now = awaitStep(previous.next());
    if (now.is(StepState::kNothing)) return;
    awaitTurn();
    startScores(now);
    passTurn();
    ptx::wgmmaWait<0>();
    for (;;) {
      const Softmax<kTile.scored> before = softmax_;
      if (now.is(StepState::kFirst)) softmax_ = {};
      float rescale[2];
      ptx::pin(scores_);
      weighScores(now, rescale);
      ptx::pin(scores_);

      ptx::wgmmaWait<0>();
      ptx::pin(output_);
      ptx::pin(weights_);
      if (!previous.is(StepState::kNothing) && lane_ == 0) ptx::arrive(vEmpty(previous.stage()));
      if (previous.is(StepState::kLast)) {
        finishTile(previous, before);
      } else if (__any_sync(~0u, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
        for (int i = 0; i < kOutputCount; ++i) output_[i] *= rescale[halfOf(i)];
      }
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        weights_[i] = ptx::pack<kType>(scores_[2 * i], scores_[2 * i + 1]);
      }

      previous = now;
      ptx::wait(vFull(previous.stage()), previous.parity());
      now = awaitStep(previous.next());
      ptx::pin(output_);
      ptx::pin(weights_);
      awaitTurn();
      if (now.is(StepState::kNothing)) break;
      startScores(now);
      startOutput(previous);
      passTurn();
      ptx::wgmmaWait<1>();
    }
    startOutput(previous);
    passTurn();
    ptx::wgmmaWait<0>();
    ptx::pin(output_);
    finishTile(previous, softmax_);
  }

 private:
  static constexpr int kOutputCount = kTile.vHeadSize / 2 + (kHasOnes ? 4 : 0);

  __device__ __forceinline__ int group() const { return warp_ / 4; }
  __device__ __forceinline__ int scratch() const {
    return kLayout.scratch + warp_ * kLayout.scratchPerWarp;
  }
  __device__ __forceinline__ bool hasBias() const {
    return kTile.scored && params_.buffers.bias != nullptr;
  }
  __device__ __forceinline__ Bias bias(StepState now) const {
    return {params_, now, warp_, scratch(), lane_};
  }

  // Group g waits on named barrier g + 1, at which the group before it arrives.
  __device__ __forceinline__ void awaitTurn() const {
    if constexpr (kTakesTurns) ptx::syncNamed<2 * kGroupThreads>(group() + 1);
  }
  __device__ __forceinline__ void passTurn() const {
    if constexpr (kTakesTurns) {
      ptx::arriveNamed<2 * kGroupThreads>(group() == kGroups - 1 ? 1 : group() + 2);
    }
  }

  __device__ __forceinline__ StepState awaitStep(StepState place) const {
    ptx::wait(kFull(place.stage()), place.parity());
    const StepState now{ptx::uniform(place.step().state)};
    if (hasBias() && !now.is(StepState::kNothing)) bias(now).startCopy();
    return now;
  }

  __device__ __forceinline__ void startScores(StepState now) {
    constexpr int kRowBytes = kQkPanel * 2;
    const uint32_t q = sharedAt(0) / 16 + now.qStage() * (kQBytes / 16) + group() * (4 * kRowBytes);
    const uint32_t k = sharedAt(kLayout.k) / 16 + now.stage() * (kKBytes / 16);
    ptx::wgmmaFence();
#pragma unroll
    for (int column = 0; column < kTile.headSize; column += 16) {
      const int panel = column / kQkPanel * kRowBytes / 16;
      const int within = column % kQkPanel * 2 / 16;
      ptx::wgmmaShared<kType>(scores_, ptx::matrixDescriptor<kRowBytes>(q + panel * kRows + within),
                              ptx::matrixDescriptor<kRowBytes>(k + panel * kKeys + within),
                              column > 0);
    }
    ptx::wgmmaCommit();
  }

  __device__ __forceinline__ void startOutput(StepState previous) {
    constexpr int kRowBytes = kVPanel * 2;
    const uint32_t v = sharedAt(kLayout.v) / 16 + previous.stage() * (kVBytes / 16);
    ptx::wgmmaFence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const uint32_t rows = v + key * kRowBytes / 16;
      const uint32_t toNextPanel =
          kHasOnes ? sharedAt(kLayout.ones) / 16 - rows : kKeys * kRowBytes / 16;
      ptx::wgmmaRegisters<kType>(output_, weights_ + key / 4,
                                 ptx::matrixDescriptor<kRowBytes>(rows, toNextPanel),
                                 key > 0 || !previous.is(StepState::kFirst));
    }
    ptx::wgmmaCommit();
  }

  // Frees the operands of the finished Q x K, and turns its scores into weights.
  __device__ __forceinline__ void weighScores(StepState now, float (&rescale)[2]) {
    if (lane_ == 0) ptx::arrive(kEmpty(now.stage()));
    if (lane_ == 0 && now.is(StepState::kLast)) ptx::arrive(qEmpty(now.qStage()));
    if constexpr (kTile.scored) changeScores(now);
    if (now.is(StepState::kMasked)) {
      softmax_.update(scores_, params_.scaleLog2, hideKeys(now), rescale);
    } else {
      softmax_.update<kTile.options / kPolynomialUnit, (kTile.options & kIntegerMax) != 0>(
          scores_, params_.scaleLog2, kAllWords, rescale);
    }
  }

  // The first of this lane's two rows.
  __device__ __forceinline__ int rowOf(const QueryTile& queries) const {
    return queries.firstRow + warp_ * kWarpRows + lane_ / 4;
  }
  __device__ __forceinline__ int positionOf(const QueryTile& queries) const {
    return rowOf(queries) + diagonalOf(params_.shape, {0, queries.qLen, 0, queries.kvLen});
  }

  __device__ __forceinline__ void changeScores(StepState now) {
    const float factor = capScores(scores_, params_.shape.scale, params_.shape.softcap);
    if (hasBias()) {
      bias(now).add(scores_, factor);
    } else {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores_[i] *= factor;
    }
    if (params_.buffers.alibiSlopes != nullptr) {
      addAlibi(scores_, __ldg(params_.buffers.alibiSlopes + now.queries().head),
               positionOf(now.queries()) - now.step().firstKey - lane_ % 4 * 2);
    }
  }

  // The four lanes of a row share the work: each finds every fourth word of visible keys.
  __device__ __forceinline__ uint32_t hideKeys(StepState now) {
    constexpr int kRounds = ceilDiv(kStepWords, 4);
    const AttentionShape& shape = params_.shape;
    const QueryTile& queries = now.queries();
    const int firstKey = now.step().firstKey + lane_ % 4 * kMaskWordBits;
    uint32_t bits[2][kRounds];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KeyRange range = visibleKeys(shape, positionOf(queries) + 8 * half, queries.kvLen);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        bits[half][round] =
            now.step().keyBits[round * 4 + lane_ % 4] & rangeBits(range, firstKey + round * 128);
      }
    }
    if (now.is(StepState::kPacked)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Strides& strides = shape.maskBits;
        const uint32_t* row = params_.buffers.maskBits + queries.batch * strides.batch +
                              queries.head * strides.head +
                              min(rowOf(queries) + 8 * half, queries.qLen - 1) * strides.token;
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          bits[half][round] &= packedBits(row, firstKey + round * 128, queries.kvLen);
        }
      }
    }
    return hideScores(scores_, lane_, [&](int half, int word) {
      return __shfl_sync(~0u, bits[half][word / 4], word % 4, 4);
    });
  }

  __device__ __forceinline__ void finishTile(StepState last, Softmax<kTile.scored> softmax) {
    if constexpr (kHasOnes) {  // each of a row's four lanes holds the whole sum
      softmax.sum[0] = output_[kOutputCount - 4] / 4;
      softmax.sum[1] = output_[kOutputCount - 2] / 4;
    }
    storeRows(params_, last.queries(), softmax, output_, warp_, scratch(), lane_);
  }

  const Params& params_;
  const int warp_, lane_;
  Softmax<kTile.scored> softmax_;
  float scores_[kKeys / 2] = {};
  uint32_t weights_[kKeys / 4] = {};
  float output_[kOutputCount] = {};
};

}  // namespace fmha::gen
