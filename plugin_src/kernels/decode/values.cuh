// The two warpgroups of the wide kernel that weigh V, half of its columns each. They also load:
// when a stage is free again, each of their eight warps asks for eight keys.
#pragma once

#include "kernels/decode/products.cuh"
#include "kernels/decode/widener.cuh"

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
    for (int step = 0; step < kStages - 1; ++step) {
      ahead.advance();
      if (step < steps_) load(step, ahead);
      if (!usesTma(kTile)) ptx::commitCopies();
    }
    widen<1>(0, turn.next());
    ptx::wait(turn.ready(), turn.parity);
    refill(kStages - 1, turn);
    widen<1>(1, turn.next());
    product_ = {};
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      ptx::wait(turn.full(), turn.parity);
      ptx::wait(turn.ready(), turn.parity);
      ptx::fenceAsyncProxy();  // for the scorers' writes: here it does not hold them up
      const int column = ptx::uniform(control().role.firstColumn) + warp_ / 4 * kOwnColumns;
      product_.add(turn, turn.data() + kVOffset + column * (kPanelBytes / kPanel), warp_ % 4);
      widen<0>(step + 2, turn.previous());
      product_.await();
      refill(step + kStages, turn);
    }
  }

  __device__ __forceinline__ void storePartial() const {
    product_.store(reinterpret_cast<float*>(sharedMemory) + warp_ / 4 * kOwnColumns, warp_ % 4,
                   segment_.rows);
  }

  // A warp has one group of keys in each step.
  __device__ __forceinline__ int keyOfGroup(int step) const {
    return step < steps_ ? keyOf(params_, segment_, step) + warp_ * kPageUnit : kMaxLength;
  }

 private:
  // With stages to spare, one is filled a step later, when no warp has to wait for the others.
  static constexpr int kLag = kStages > 3;
  static_assert(usesTma(kTile) || (isLatent(kTile) && kStages == 3));

  __device__ __forceinline__ void load(int step, Turn turn) {
    outer_.reach(params_, segment_, *this, step);
    const int key = keyOfGroup(step);
    const int page = outer_.of(step);
    if (usesTma(kTile)) return loadBoxes(key, page, turn);
    Widener(turn.data() + warp_ * kKGroupBytes)
        .load(Cache::ofK(params_), control().role.kvHead, KeyGroup(params_, segment_, page, key));
  }

  // A group past the sequence's end is taken from outside the tensor, which gives zeros.
  __device__ __forceinline__ void loadBoxes(int key, int page, Turn turn) {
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

  // Gives up the stage, which this step will fill, if there is one.
  __device__ __forceinline__ void refill(int step, Turn& turn) {
    if (ptx::electOne()) {
      ptx::arrive(turn.empty());
      if (params_.schedule.paired) ptx::arriveRemotely(ptx::inBlock(turn.empty(), ~blockIdx.x % 2));
    }
    if (step - kLag < steps_ && step - kLag >= kStages - 1) {
      const Turn free = kLag == 0 ? turn : turn.previous();
      ptx::wait(free.empty(), free.parity);
      load(step - kLag, free);
    }
    if (!usesTma(kTile)) ptx::commitCopies();
    turn.advance();
  }

  // This many later steps have been asked for.
  template <int kPending>
  __device__ __forceinline__ void widen(int step, Turn turn) const {
    if (usesTma(kTile) || step >= steps_) return;
    ptx::waitCopies<kPending>();
    Widener(turn.data() + warp_ * kKGroupBytes).widen();
    ptx::fenceAsyncProxy();
    __syncwarp();
    ptx::arriveIf(ptx::laneNow() == 0, turn.full());
  }

  const WideParams& maps_;
  const Params& params_;
  const Segment& segment_;
  const int warp_;
  int steps_;
  OuterIndices outer_;
  Product product_;
};

}  // namespace fmha::decode
