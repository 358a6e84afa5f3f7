// The two warpgroups of the wide kernel that weigh V, half of its columns each. They also load:
// when a stage is free again, each of their eight warps asks for eight keys.
#pragma once

#include "kernels/common/mask.cuh"
#include "kernels/decode/merge.cuh"
#include "kernels/decode/ring.cuh"

namespace fmha::decode {

class ValueWarp {
 public:
  __device__ __forceinline__ ValueWarp(const WideParams& params, const Segment& segment, int warp)
      : maps_(params), params_(params.common), segment_(segment), warp_(warp) {}

  __device__ __forceinline__ void run(Turn& turn) {
    steps_ = stepsOf(params_, segment_);
    if (ptx::electOne()) ptx::arrive(turn.full());  // the scorers load Q themselves
    outer_.start(params_, segment_, *this);
    Turn ahead = turn;
#pragma unroll 1
    for (int step = 0; step < min(kStages - 1, steps_); ++step) {
      ahead.advance();
      load(step, ahead);
    }
    ptx::wait(turn.ready(), turn.parity);
    refill(kStages - 1, turn);
#pragma unroll
    for (float& value : output_) value = 0;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      ptx::wait(turn.full(), turn.parity);
      ptx::wait(turn.ready(), turn.parity);
      ptx::fenceAsyncProxy();  // for the scorers' writes: here it does not hold them up
      multiply(turn);
      refill(step + kStages, turn);
    }
  }

  __device__ __forceinline__ void storePartial() const {
    const int lane = ptx::laneNow();
    if (warp_ % 4 * 16 >= segment_.rows) return;
    float* first = reinterpret_cast<float*>(sharedMemory) +
                   (warp_ % 4 * 16 + lane / 4) * kPartialPitch + warp_ / 4 * kColumns +
                   lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      *reinterpret_cast<float2*>(first + halfOf(i) * 8 * kPartialPitch + columnOf(i)) = {
          output_[i], output_[i + 1]};
    }
  }

  // A warp has one group of keys in each step.
  __device__ __forceinline__ int keyOfGroup(int step) const {
    return step < steps_ ? keyOf(params_, segment_, step) + warp_ * kPageUnit : kMaxLength;
  }

 private:
  static constexpr int kColumns = kTile.vHeadSize / 2;
  static_assert(kColumns % kPanel == 0);

  // A group past the sequence's end is taken from outside the tensor, which gives zeros.
  __device__ __forceinline__ void load(int step, Turn turn) {
    outer_.reach(params_, segment_, *this, step);
    const int key = keyOfGroup(step);
    const int page = outer_.of(params_, step);
    const int token = ptx::uniform(
        key < segment_.sequence.kvLen ? tokenIndexOf(params_, segment_, key) : -kPageUnit);
    const int head = ptx::uniform(control().role.kvHead);
    const auto loadGroup = [&](const TensorMap& map, uint32_t to) {
      if (!params_.schedule.paired) {
        ptx::loadPanels(to, &map, turn.full(), token, head, page);
      } else if (warp_ % 2 == blockIdx.x % 2) {
        ptx::loadPanelsForPair(to, &map, turn.full(), token, head, page);
      }
    };
    if (ptx::electOne()) {
      ptx::arriveExpecting(turn.full(), kStageBytes / kValueWarps);
      loadGroup(maps_.k, turn.data() + warp_ * kKGroupBytes);
      if (!isLatent(kTile)) loadGroup(maps_.v, turn.data() + kVOffset + warp_ * kVGroupBytes);
    }
    __syncwarp();
  }

  // Gives up the stage, and fills it with this step, if there is one.
  __device__ __forceinline__ void refill(int step, Turn& turn) {
    if (ptx::electOne()) {
      ptx::arrive(turn.empty());
      if (params_.schedule.paired) ptx::arriveRemotely(ptx::inBlock(turn.empty(), ~blockIdx.x % 2));
    }
    if (step < steps_) {
      ptx::wait(turn.empty(), turn.parity);
      load(step, turn);
    }
    turn.advance();
  }

  __device__ __forceinline__ void multiply(Turn turn) {
    const float2 rescale = control().rescale[turn.stage][warp_ % 4 * 8 + ptx::laneNow() / 4];
    if (__any_sync(~0u, rescale.x != 1 || rescale.y != 1)) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) output_[i] *= halfOf(i) ? rescale.y : rescale.x;
    }
    const int column = ptx::uniform(control().role.firstColumn) + warp_ / 4 * kColumns;
    const uint32_t v = turn.data() + kVOffset + column * (kPanelBytes / kPanel);
    ptx::pin(output_);
    ptx::wgmmaFence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      ptx::wgmmaSharedByValues<kType>(
          output_, describe<kKGroupBytes>(turn.data(), kWeightsOffset + key * 2),
          describe<kVGroupBytes>(v, key / kPageUnit * kVGroupBytes), true);
    }
    ptx::wgmmaCommit();
    ptx::wgmmaWait<0>();
    ptx::pin(output_);
  }

  const WideParams& maps_;
  const Params& params_;
  const Segment& segment_;
  const int warp_;
  int steps_;
  OuterIndices outer_;
  float output_[kColumns / 2];
};

}  // namespace fmha::decode
