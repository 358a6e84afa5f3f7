// The maths where both products are in 8 bits.
//
// The tensor cores keep only 14 bits of FP8 sums. So each step's product with V goes to a fresh
// accumulator, in the registers that its scores have left, and is added to the output in FP32.
// The sums of the rounded weights come with it, through the ones that follow V's columns.
#pragma once

#include "kernels/gen/pieces.cuh"
#include "kernels/gen/scaled_output.cuh"

namespace fmha::gen {

class PromotedMaths {
 public:
  __device__ __forceinline__ explicit PromotedMaths(const MathsWarp& warp) : warp_(warp) {}

  __device__ __forceinline__ void run() {
    for (StepState step = StepState::beforeFirst();;) {
      step = warp_.awaitStep(step.next());
      if (step.is(StepState::kNothing)) return;
      step = warp_.group() < step.busyGroups() ? computeTile(step) : skipTile(step);
      __syncwarp();
    }
  }

 private:
  static constexpr int kChunkColumns = 64;
  static constexpr int kChunks = kTile.vHeadSize / kChunkColumns;
  using Chunk = float[kChunkColumns / 2];
  using LastChunk = float[(kChunkColumns + kOnes) / 2];

  // Each of these two takes a tile's first step and returns its last.
  __device__ __forceinline__ StepState skipTile(StepState step) const {
    for (;; step = warp_.awaitStep(step.next())) {
      warp_.releaseKeys(step);
      warp_.awaitValues(step);
      warp_.releaseValues(step);
      if (step.is(StepState::kLast)) return step;
    }
  }

  __device__ __forceinline__ StepState computeTile(StepState step) {
    StepSoftmax softmax(warp_, step);
    Scores scores;
    warp_.startScores(scores, step);
#pragma unroll
    for (float& value : output_) value = 0;
    for (;;) {
      prepareScores(warp_, step);
      const float rescale = softmax.weigh(scores, step, weights_, [&] {
        ptx::wgmmaWait<0>();
        ptx::pin(scores);
        warp_.releaseKeys(step);
      });
      ptx::pin(weights_);
      warp_.awaitValues(step);
      addValues(softmax, rescale, step);
      if (step.is(StepState::kLast)) break;
      // Q x K needs only the step's place, so its flags are read while that runs.
      step = step.next();
      warp_.awaitKeys(step);
      ptx::pin(output_);
      warp_.startScores(scores, step);
      step = warp_.flagsOf(step);
    }
    const int sharedTile = ptx::uniform(step.step().sharedTile);
    if (sharedTile < 0 || Pieces(warp_, sharedTile).merge(output_, softmax)) {
      finishTile(softmax, step.queries());
    }
    return step;
  }

  // Each chunk of columns is added while the next one is multiplied.
  __device__ __forceinline__ void addValues(StepSoftmax& softmax, float rescale, StepState step) {
    LastChunk last;
    Chunk other;
    const auto bufferOf = [&](int chunk) -> Chunk& {
      return (kChunks - 1 - chunk) % 2 == 0 ? reinterpret_cast<Chunk&>(last) : other;
    };
    const auto start = [&](int chunk) {
      // False, but ptxas cannot tell. It would give the chunk new registers, and run out of them.
      const bool keeps = chunk >= 2 && step.is(StepState::kNothing);
      chunk == kChunks - 1 ? startChunk(last, chunk, step, keeps)
                           : startChunk(bufferOf(chunk), chunk, step, keeps);
    };
    start(0);
    if (kChunks > 1) start(1);
    const float factors[2] = {StepSoftmax::ofRow(rescale, 0), StepSoftmax::ofRow(rescale, 1)};
#pragma unroll
    for (int chunk = 0; chunk < kChunks - 1; ++chunk) {
      ptx::wgmmaWait<1>();
      ptx::pin(bufferOf(chunk));
      addChunk(bufferOf(chunk), chunk, factors);
      if (chunk + 2 < kChunks) start(chunk + 2);
    }
    ptx::wgmmaWait<0>();
    ptx::pin(last);
    ptx::pin(weights_);
    warp_.releaseValues(step);
    addChunk(last, kChunks - 1, factors);
    softmax.add(rescale, last[kChunkColumns / 2], last[kChunkColumns / 2 + 2]);
  }

  template <int kCount>
  __device__ __forceinline__ void startChunk(float (&product)[kCount], int chunk, StepState step,
                                             bool keeps) const {
    constexpr int kRowBytes = kLayout.v.rowBytes;
    const uint32_t v = sharedAt(kLayout.vStart + chunk * kChunkColumns * kRowBytes) / 16 +
                       step.stage() * (kVBytes / 16);
    ptx::wgmmaFence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 32) {
      ptx::wgmmaRegistersByKeys<DType::kE4M3>(
          product, weights_ + key / 8,
          ptx::matrixDescriptor<kRowBytes>(ptx::matrixAt(v + key / 16)), key > 0 || keeps);
    }
    ptx::wgmmaCommit();
  }

  __device__ __forceinline__ void addChunk(const float* product, int chunk,
                                           const float (&factors)[2]) {
    float* output = output_ + chunk * kChunkColumns / 2;
#pragma unroll
    for (int i = 0; i < kChunkColumns / 2; ++i) {
      output[i] = fmaf(output[i], factors[halfOf(i)], product[i]);
      asm volatile("" : "+f"(output[i]));
    }
  }

  __device__ __forceinline__ void finishTile(const StepSoftmax& softmax, const QueryTile& queries) {
    float normalisers[2];
    softmax.finish(queries, normalisers);
    storeScaled(output_, normalisers, warp_, queries);
  }

  const MathsWarp warp_;
  Fp8Weights weights_;
  Output output_;
};

}  // namespace fmha::gen
