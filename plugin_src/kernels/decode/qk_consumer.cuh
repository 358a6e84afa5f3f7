// The warpgroup of the wide kernel that turns keys into probabilities. Q stays in its registers,
// which leaves the shared memory, and its bandwidth, to the keys.
#pragma once

#include "kernels/decode/key_mask.cuh"
#include "kernels/decode/merge.cuh"
#include "kernels/decode/producer.cuh"
#include "kernels/decode/score_mod.cuh"
#include "kernels/decode/softmax.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace fmha::decode {

struct AccumulatorOrder {
  static constexpr int kRowStride = 8;
  static __device__ constexpr int half(int i) { return halfOf(i); }
  static __device__ constexpr int key(int i) { return columnOf(i); }
};

class QkConsumer {
 public:
  __device__ __forceinline__ QkConsumer(const WideParams& params, const Segment& segment, int warp)
      : params_(params.common), segment_(segment), warp_(warp), producer_(params, segment, warp) {}

  __device__ __forceinline__ void run(Stage& state) {
    float scale = scoreScaleOf(params_);
    if (kIsQuantised && !kTile.scoreMod) scale = fmaxf(scale, 1e-30f);  // -inf x 0 would be NaN
    const int kvTiles = kvTilesOf(params_, segment_);
    if constexpr (kQkWarpsProduce) producer_.start(kvTiles, state);
    requestQueries(state.data());
    if constexpr (kQkWarpsProduce) producer_.fillOtherStages(state);
    takeQueries(state.data());
    ptx::fenceAsyncProxy();
    __syncwarp();
    ptx::arriveIf(ptx::laneNow() == 0, state.ready());
    uint32_t unannounced = 0;  // the barrier of the last KV tile's probabilities
    state.advance();
    // A reduction leaves its result in a uniform register, and the others are all taken.
    int key = __reduce_max_sync(~0u, keyOf(params_, segment_, 0));
    const KeyRange clear{__reduce_max_sync(~0u, segment_.clear.begin),
                         __reduce_max_sync(~0u, segment_.clear.end)};
#pragma unroll 1
    for (int kvTile = 0; kvTile < kvTiles; ++kvTile, key += params_.schedule.ranks.value * kKeys) {
      const bool masked = isMasked(clear, key);
      const uint32_t visible = masked ? findVisible(key, ptx::laneNow()) : 0;
      // Announced late, P x V runs under the next softmax and not against the next Q x K. But if
      // the keys are late, the stage had better be freed at once.
      bool announces = unannounced != 0 && ptx::laneNow() == 0;
      if (kAnnounceAt == 0 || !__all_sync(~0u, ptx::isComplete(state.full(), state.parity))) {
        ptx::arriveIf(announces, unannounced);
        announces = false;
        ptx::wait(state.full(), state.parity);
      }
      float scores[kKeys / 2];
      multiply(state.data(), scores, [&] { ptx::arriveIf(announces, unannounced); });
      if constexpr (kQkWarpsProduce) producer_.refill<2>(kvTile, state);
      ptx::wgmmaWait<0>();
      ptx::pin(scores);
      const int lane = ptx::laneNow();
      if constexpr (kTile.scoreMod) {
        modifyScores<AccumulatorOrder>(params_, control().role, segment_, scores, scale,
                                       warp_ * 16 + lane / 4, key + lane % 4 * 2);
      }
      float rescale[2];
      if (masked) hide(scores, visible, lane);
      uint32_t words[WideSoftmax::kWords];
      softmax_.update(scores, scale * ptx::kLog2e, words, rescale);
      if (lane % 4 == 0) {
        control().rescale[state.stage][warp_ * 8 + lane / 4] = {rescale[0], rescale[1]};
      }
      ptx::syncNamed<kQkWarps * 32>(kQkGroup);  // no warp still reads K
      storeProbs(state.data() + kProbsOffset, words, lane);
      if (masked && usesTma(kTile)) scrubValues(state.stage, segment_.sequence.kvLen - key);
      __syncwarp();
      unannounced = state.ready();
      state.advance();
    }
    ptx::arriveIf(unannounced != 0 && ptx::laneNow() == 0, unannounced);
  }

  __device__ __forceinline__ void storeStatistics() const {
    const int lane = ptx::laneNow();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto [base, sum] = softmax_.statistics(half);
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      float* row = reinterpret_cast<float*>(sharedMemory) +
                   (warp_ * 16 + half * 8 + lane / 4) * kPartialPitch;
      if (lane % 4 == 0)
        *reinterpret_cast<float2*>(row + kTile.vHeadSize) = {fmaxf(base, kLowest), sum};
    }
  }

 private:
  static constexpr int kHeld = heldColumns(kTile);
  // The column of Q x K. For MLA this saves a fifth of a KV tile; smaller heads gain nothing.
  static constexpr int kAnnounceAt = isLatent(kTile) && !kIsQuantised ? kTile.headSize * 3 / 4 : 0;
  static constexpr int kTailGroupBytes = 8 * (kTile.headSize - kHeld) * 2;

  // The byte of a 16-byte chunk of one of this warp's rows, in the first panel.
  __device__ __forceinline__ uint32_t placeOf(int row, int chunk) const {
    return (warp_ * 2 + row / 8) * kKGroupBytes + placeInPanel(row % 8, chunk);
  }

  __device__ __forceinline__ void requestQueries(uint32_t stage) const {
    const int lane = ptx::laneNow();
#pragma unroll 1
    for (int down = 0; down < 16; down += 32 / kPanelChunks) {
      const int row = down + lane / kPanelChunks, chunk = lane % kPanelChunks;
      const Query query = queryOf(params_, control().role, segment_, warp_ * 16 + row);
      const char* from = static_cast<const char*>(params_.buffers.q) +
                         offsetOf(params_.shape.q, segment_, query) * kValueBytes + chunk * 16;
      const int columns = warp_ * 16 + row < segment_.rows ? params_.shape.headSize : 0;
#pragma unroll
      for (int column = 0; column < kTile.headSize; column += kPanel) {
        const int tailChunk = (column - kHeld) / 8 + chunk;
        const uint32_t to = tailChunk < 0
                                ? stage + placeOf(row, chunk) + column / kPanel * kPanelBytes
                                : qTail() + (warp_ * 2 + row / 8) * kTailGroupBytes +
                                      tailChunk * 128 + row % 8 * 16;
        ptx::copyAsync(to, from + column * kValueBytes, column < columns);
      }
    }
    __syncwarp();
    ptx::commitCopies();
  }

  __device__ __forceinline__ void takeQueries(uint32_t stage) {
    const int lane = ptx::laneNow();
    ptx::waitCopies<0>();
    ptx::fenceAsyncProxy();
    ptx::syncNamed<kQkWarps * 32>(kQkGroup);
#pragma unroll
    for (int column = 0; column < kHeld; column += kDepth) {
      ptx::loadMatrices(q_[column / kDepth],
                        stage + column / kPanel * kPanelBytes +
                            placeOf(lane % 16, column % kPanel / kDepth * 2 + lane / 16));
    }
  }

  // The rest of Q is not swizzled: it lies as 8 x 8 matrices, in groups of eight rows.
  static __device__ __forceinline__ uint32_t qTail() {
    return ptx::sharedAddress(sharedMemory) + kQTailOffset;
  }

  template <typename Announce>
  __device__ __forceinline__ void multiply(uint32_t k, float (&scores)[kKeys / 2],
                                           Announce announce) {
    ptx::wgmmaFence();
#pragma unroll
    for (int column = 0; column < kTile.headSize; column += kDepth) {
      const uint64_t keys =
          describe<kKGroupBytes>(k, column / kPanel * kPanelBytes + column % kPanel * kValueBytes);
      if (column < kHeld) {
        ptx::wgmmaRegistersByKeys<kType>(scores, q_[column / kDepth], keys, column > 0);
      } else {
        const uint32_t low = (qTail() & 0x3ffff) / 16 + (column - kHeld) + (128 / 16 << 16);
        ptx::wgmmaShared<kType>(scores, uint64_t{kTailGroupBytes / 16} << 32 | low, keys, true);
      }
      if (column + kDepth == kAnnounceAt) announce();
    }
    ptx::wgmmaCommit();
  }

  // The four lanes of a pair of rows each find one word of one row.
  __device__ __forceinline__ uint32_t findVisible(int key, int lane) const {
    const uint32_t shown[2] = {keyMaskBits(params_, segment_, key),
                               keyMaskBits(params_, segment_, key + kMaskWordBits)};
    const Query query =
        queryOf(params_, control().role, segment_, warp_ * 16 + lane / 4 + lane % 2 * 8);
    return (lane & 2 ? shown[1] : shown[0]) &
           visibleBits(params_, segment_, query, key + (lane & 2) * 16);
  }

  static __device__ __forceinline__ void hide(float (&scores)[kKeys / 2], uint32_t visible,
                                              int lane) {
#pragma unroll
    for (int word = 0; word < kKeys / kMaskWordBits; ++word) {
      const auto bits = [&](int half) {
        return __shfl_sync(~0u, visible, 2 * word + half, 4) >> lane % 4 * 2;
      };
      hideWord(scores, word, {bits(0), bits(1)}, true);
    }
  }

  __device__ __forceinline__ void storeProbs(uint32_t panel,
                                             const uint32_t (&words)[WideSoftmax::kWords],
                                             int lane) const {
#pragma unroll
    for (int n = 0; n < WideSoftmax::kWords; n += 4) {
      ptx::storeMatrices(panel + placeOf(lane % 16, n / 2 + lane / 16),
                         {words[n], words[n + 1], words[n + 2], words[n + 3]});
    }
  }

  // Zeroes V past the sequence's end, where it may hold NaN. Later groups were never loaded.
  __device__ __forceinline__ void scrubValues(int stage, int keysLeft) const {
    constexpr int kColumns = isLatent(kTile) ? kTile.headSize - kPanel : kTile.vHeadSize;
    constexpr int kChunks = kColumns / kPanel * kPanelBytes / 16;
    if (keysLeft <= 0 || keysLeft >= kKeys) return;
    if (threadIdx.x / kPanelChunks % kPageUnit < keysLeft % kPageUnit) return;
    auto* chunks = reinterpret_cast<uint4*>(sharedMemory + stage * kStageBytes + kVOffset +
                                            keysLeft / kPageUnit * kVGroupBytes);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += kQkWarps * 32) {
      if (kChunks >= kQkWarps * 32 || threadIdx.x < kChunks) chunks[chunk + threadIdx.x] = {};
    }
  }

  const Params& params_;
  const Segment& segment_;
  const int warp_;
  Producer producer_;
  WideSoftmax softmax_;
  uint32_t q_[kHeld / kDepth][4];
};

}  // namespace fmha::decode
