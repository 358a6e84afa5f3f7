// The main loop where both products are in 8 bits.
//
// The tensor cores keep only 14 bits of FP8 sums. So each KV tile's product with V goes to a fresh
// accumulator, in the registers that its scores have left, and is added to the output in FP32.
// The sums of the rounded probabilities come with it, through the ones that follow V's columns.
// The warpgroups take that step in ping-pong order. With four chunks, two of them may overlap.
#pragma once

#include "kernels/gen/scaled_output.cuh"
#include "kernels/gen/stream_k.cuh"

namespace fmha::gen {

class PromotedMainloop {
 public:
  __device__ __forceinline__ explicit PromotedMainloop(const ConsumerWarp& warp) : warp_(warp) {}

  __device__ __forceinline__ void run() {
    warp_.startPingPong();
    for (KvTileState kvTile = KvTileState::beforeFirst();;) {
      kvTile = warp_.awaitKvTile(kvTile.next());
      if (kvTile.is(KvTileState::kNothing)) return;
      kvTile =
          warp_.group() < kvTile.busyGroups() ? computeQueryTile(kvTile) : skipQueryTile(kvTile);
      __syncwarp();
    }
  }

 private:
  static constexpr int kChunkColumns = 64;
  static constexpr int kChunks = kTile.vHeadSize / kChunkColumns;
  using Chunk = float[kChunkColumns / 2];
  using LastChunk = float[(kChunkColumns + kOnes) / 2];

  // Each of these two takes a query tile's first KV tile and returns its last.
  __device__ __forceinline__ KvTileState skipQueryTile(KvTileState kvTile) const {
    for (;; kvTile = warp_.awaitKvTile(kvTile.next())) {
      warp_.releaseKeys(kvTile);
      warp_.awaitValues(kvTile);
      warp_.releaseValues(kvTile);
      warp_.pingPongWait();
      warp_.pingPongArrive();
      if (kvTile.is(KvTileState::kLast)) return kvTile;
    }
  }

  __device__ __forceinline__ KvTileState computeQueryTile(KvTileState kvTile) {
    Fp8Softmax softmax(warp_, kvTile);
    Scores scores;
    warp_.startScores(scores, kvTile);
#pragma unroll
    for (float& value : output_) value = 0;
    for (;;) {
      prepareScores(warp_, kvTile);
      const float rescale = softmax.update(scores, kvTile, probs_, [&] {
        ptx::wgmmaWait<0>();
        ptx::pin(scores);
        warp_.releaseKeys(kvTile);
      });
      ptx::pin(probs_);
      warp_.awaitValues(kvTile);
      addValues(softmax, rescale, kvTile);
      if (kvTile.is(KvTileState::kLast)) break;
      // Q x K needs only the KV tile's place, so its flags are read while that runs.
      kvTile = kvTile.next();
      warp_.awaitKeys(kvTile);
      ptx::pin(output_);
      warp_.startScores(scores, kvTile);
      kvTile = warp_.flagsOf(kvTile);
    }
    const int sharedTile = ptx::uniform(kvTile.record().sharedTile);
    if (sharedTile < 0 || StreamKMerger(warp_, sharedTile).merge(output_, softmax)) {
      finishQueryTile(softmax, kvTile.queries());
    }
    return kvTile;
  }

  // Each chunk of columns is added while the next one is multiplied.
  __device__ __forceinline__ void addValues(Fp8Softmax& softmax, float rescale,
                                            KvTileState kvTile) {
    LastChunk last;
    Chunk other;
    const auto bufferOf = [&](int chunk) -> Chunk& {
      return (kChunks - 1 - chunk) % 2 == 0 ? reinterpret_cast<Chunk&>(last) : other;
    };
    const auto start = [&](int chunk) {
      // False, but ptxas cannot tell. It would give the chunk new registers, and run out of them.
      const bool keeps = chunk >= 2 && kvTile.is(KvTileState::kNothing);
      chunk == kChunks - 1 ? startChunk(last, chunk, kvTile, keeps)
                           : startChunk(bufferOf(chunk), chunk, kvTile, keeps);
      if (kChunks > 2 && chunk == kChunks - 1) warp_.pingPongArrive();
    };
    warp_.pingPongWait();
    start(0);
    if (kChunks > 1) start(1);
    const float factors[2] = {Fp8Softmax::ofRow(rescale, 0), Fp8Softmax::ofRow(rescale, 1)};
#pragma unroll
    for (int chunk = 0; chunk < kChunks - 1; ++chunk) {
      ptx::wgmmaWait<1>();
      ptx::pin(bufferOf(chunk));
      addChunk(bufferOf(chunk), chunk, factors);
      if (chunk + 2 < kChunks) start(chunk + 2);
    }
    ptx::wgmmaWait<0>();
    ptx::pin(last);
    ptx::pin(probs_);
    warp_.releaseValues(kvTile);
    addChunk(last, kChunks - 1, factors);
    softmax.add(rescale, last[kChunkColumns / 2], last[kChunkColumns / 2 + 2]);
    if (kChunks <= 2) warp_.pingPongArrive();
  }

  template <int kCount>
  __device__ __forceinline__ void startChunk(float (&product)[kCount], int chunk,
                                             KvTileState kvTile, bool keeps) const {
    constexpr int kRowBytes = kLayout.v.rowBytes;
    const uint32_t v = sharedAt(kLayout.vStart + chunk * kChunkColumns * kRowBytes) / 16 +
                       kvTile.stage() * (kVBytes / 16);
    ptx::wgmmaFence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 32) {
      ptx::wgmmaRegistersByKeys<DType::kE4M3>(
          product, probs_ + key / 8, ptx::matrixDescriptor<kRowBytes>(ptx::matrixAt(v + key / 16)),
          key > 0 || keeps);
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

  __device__ __forceinline__ void finishQueryTile(const Fp8Softmax& softmax,
                                                  const QueryTile& queries) {
    float normalisers[2];
    softmax.finish(queries, normalisers);
    storeScaled(output_, normalisers, warp_, queries);
  }

  const ConsumerWarp warp_;
  Fp8Probs probs_;
  Output output_;
};

}  // namespace fmha::gen
