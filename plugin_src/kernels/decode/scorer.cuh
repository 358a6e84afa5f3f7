// The warpgroup of the wide kernel that turns keys into weights. Q stays in its registers, which
// leaves the shared memory, and its bandwidth, to the keys.
#pragma once

#include "kernels/common/softmax.cuh"
#include "kernels/decode/merge.cuh"
#include "kernels/decode/ring.cuh"
#include "kernels/decode/scoring.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace fmha::decode {

struct AccumulatorOrder {
  static constexpr int kRowStep = 8;
  static __device__ constexpr int half(int i) { return halfOf(i); }
  static __device__ constexpr int key(int i) { return columnOf(i); }
};

class Scorer {
 public:
  __device__ __forceinline__ Scorer(const Params& params, const Segment& segment, int warp)
      : params_(params), segment_(segment), warp_(warp) {}

  __device__ __forceinline__ void run(Turn& turn) {
    takeQueries(turn.data());
    ptx::fenceAsyncProxy();
    __syncwarp();
    ptx::arriveIf(ptx::laneNow() == 0, turn.ready());
    uint32_t unannounced = 0;  // the barrier of the last step's weights
    turn.advance();
    const int steps = stepsOf(params_, segment_);
    // A reduction leaves its result in a uniform register, and the others are all taken.
    int key = __reduce_max_sync(~0u, keyOf(params_, segment_, 0));
    const KeyRange clear{__reduce_max_sync(~0u, segment_.clear.begin),
                         __reduce_max_sync(~0u, segment_.clear.end)};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, key += params_.schedule.ranks.value * kKeys) {
      const bool masked = isMasked(clear, key);
      const uint32_t visible = masked ? findVisible(key, ptx::laneNow()) : 0;
      // Announced late, P x V runs under the next softmax and not against the next Q x K. But if
      // the keys are late, the stage had better be freed at once.
      bool announces = unannounced != 0 && ptx::laneNow() == 0;
      if (kAnnounceAt == 0 || !__all_sync(~0u, ptx::isComplete(turn.full(), turn.parity))) {
        ptx::arriveIf(announces, unannounced);
        announces = false;
        ptx::wait(turn.full(), turn.parity);
      }
      float scores[kKeys / 2];
      multiply(turn.data(), scores, [&] { ptx::arriveIf(announces, unannounced); });
      const int lane = ptx::laneNow();
      if constexpr (kTile.scored) {
        finishScores<AccumulatorOrder>(params_, control().role, segment_, scores,
                                       params_.shape.scale, warp_ * 16 + lane / 4, key + lane % 4 * 2);
      }
      float rescale[2];
      if (masked) hide(scores, visible, lane);
      softmax_.update(scores, params_.shape.scale * ptx::kLog2e, kAllWords, rescale);
      if (lane % 4 == 0) {
        control().rescale[turn.stage][warp_ * 8 + lane / 4] = {rescale[0], rescale[1]};
      }
      ptx::syncNamed<kScorerWarps * 32>(kScorers);  // no warp still reads K
      storeWeights(turn.data() + kWeightsOffset, scores, lane);
      if (masked) scrubValues(turn.stage, segment_.sequence.kvLen - key);
      __syncwarp();
      unannounced = turn.ready();
      turn.advance();
    }
    ptx::arriveIf(unannounced != 0 && ptx::laneNow() == 0, unannounced);
  }

  __device__ __forceinline__ void storeStatistics() const {
    const int lane = ptx::laneNow();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = softmax_.sum[half];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      float* row = reinterpret_cast<float*>(sharedMemory) +
                   (warp_ * 16 + half * 8 + lane / 4) * kPartialPitch;
      if (lane % 4 == 0) {
        *reinterpret_cast<float2*>(row + kTile.vHeadSize) = {
            softmax_.maximum[half] * (kTile.scored ? 1.f : ptx::kLn2), sum};
      }
    }
  }

 private:
  static constexpr int kHeld = kTile.headSize < kHeldColumns ? kTile.headSize : kHeldColumns;
  // The column of Q x K. For MLA this saves a fifth of a step; smaller heads gain nothing.
  static constexpr int kAnnounceAt = isLatent(kTile) ? kTile.headSize * 3 / 4 : 0;
  static constexpr int kTailGroupBytes = 8 * (kTile.headSize - kHeld) * 2;

  // The byte of a 16-byte chunk of one of this warp's rows, in the first panel.
  __device__ __forceinline__ uint32_t placeOf(int row, int chunk, int groupBytes) const {
    return (warp_ * 2 + row / 8) * groupBytes + row % 8 * 128 + (chunk ^ row % 8) * 16;
  }

  __device__ __forceinline__ void takeQueries(uint32_t stage) {
    const int lane = ptx::laneNow();
#pragma unroll 1
    for (int down = 0; down < 16; down += 4) {
      const int row = down + lane / 8;
      const Query query = queryOf(params_, control().role, segment_, warp_ * 16 + row);
      const uint16_t* from = static_cast<const uint16_t*>(params_.buffers.q) +
                             offsetOf(params_.shape.q, segment_, query) + lane % 8 * 8;
      const int columns = warp_ * 16 + row < segment_.rows ? params_.shape.headSize : 0;
#pragma unroll
      for (int column = 0; column < kTile.headSize; column += kPanel) {
        const int tailChunk = (column - kHeld) / 8 + lane % 8;
        const uint32_t to = tailChunk < 0 ? stage + placeOf(row, lane % 8, kKGroupBytes) +
                                                column / kPanel * kPanelBytes
                                          : qTail() + (warp_ * 2 + row / 8) * kTailGroupBytes +
                                                tailChunk * 128 + row % 8 * 16;
        ptx::copyAsync(to, from + column, column < columns);
      }
    }
    __syncwarp();
    ptx::commitCopies();
    ptx::waitCopies<0>();
    ptx::fenceAsyncProxy();
    ptx::syncNamed<kScorerWarps * 32>(kScorers);
#pragma unroll
    for (int column = 0; column < kHeld; column += 16) {
      ptx::loadMatrices(q_[column / 16],
                        stage + column / kPanel * kPanelBytes +
                            placeOf(lane % 16, column % kPanel / 8 + lane / 16, kKGroupBytes));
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
    for (int column = 0; column < kTile.headSize; column += 16) {
      const uint64_t keys =
          describe<kKGroupBytes>(k, column / kPanel * kPanelBytes + column % kPanel * 2);
      if (column < kHeld) {
        ptx::wgmmaRegistersByKeys<kType>(scores, q_[column / 16], keys, column > 0);
      } else {
        const uint32_t low = (qTail() & 0x3ffff) / 16 + (column - kHeld) + (128 / 16 << 16);
        ptx::wgmmaShared<kType>(scores, uint64_t{kTailGroupBytes / 16} << 32 | low, keys, true);
      }
      if (column + 16 == kAnnounceAt) announce();
    }
    ptx::wgmmaCommit();
    ptx::wgmmaWait<0>();
    ptx::pin(scores);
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
    for (int source = 0; source < 4; ++source) {
      const uint32_t bits = __shfl_sync(~0u, visible, source, 4) >> lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < kScoresPerWord; ++i) {
        if (halfOf(i) == source % 2 && !(bits & 1u << columnOf(i))) {
          scores[source / 2 * kScoresPerWord + i] = -ptx::kInfinity;
        }
      }
    }
  }

  __device__ __forceinline__ void storeWeights(uint32_t panel, const float (&scores)[kKeys / 2],
                                               int lane) const {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const auto pair = [&](int n) {
        return ptx::pack<kType>(scores[key / 2 + 2 * n], scores[key / 2 + 2 * n + 1]);
      };
      ptx::storeMatrices(panel + placeOf(lane % 16, key / 8 + lane / 16, kKGroupBytes),
                         {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  // Zeroes V past the sequence's end, where it may hold NaN. Later groups were never loaded.
  __device__ __forceinline__ void scrubValues(int stage, int keysLeft) const {
    constexpr int kColumns = isLatent(kTile) ? kTile.headSize - kPanel : kTile.vHeadSize;
    if (keysLeft <= 0 || keysLeft >= kKeys || threadIdx.x / 8 % 8 < keysLeft % kPageUnit) return;
    auto* chunks = reinterpret_cast<uint4*>(sharedMemory + stage * kStageBytes + kVOffset +
                                            keysLeft / kPageUnit * kVGroupBytes);
#pragma unroll
    for (int chunk = 0; chunk < kColumns; chunk += kScorerWarps * 32) {
      chunks[chunk + threadIdx.x] = {};
    }
  }

  const Params& params_;
  const Segment& segment_;
  const int warp_;
  Softmax<kTile.scored> softmax_;
  uint32_t q_[kHeld / 16][4];
};

}  // namespace fmha::decode
