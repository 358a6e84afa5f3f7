// The two warpgroups of the wide kernel that weigh V, half of its columns each. Unless the scorers
// do, they also load: when a stage is free again, each of their eight warps asks for eight keys.
#pragma once

#include "kernels/decode/loader.cuh"
#include "kernels/decode/products.cuh"

namespace fmha::decode {

class ValueWarp {
 public:
  __device__ __forceinline__ ValueWarp(const WideParams& params, const Segment& segment, int warp)
      : params_(params.common), segment_(segment), warp_(warp), loader_(params, segment, warp) {}

  __device__ __forceinline__ void run(Turn& turn) {
    const int steps = stepsOf(params_, segment_);
    if constexpr (!kScorersLoad) {
      loader_.start(steps, turn);
      loader_.fillOtherStages(turn);
    }
    loader_.widen<1>(0, turn.next());
    ptx::wait(turn.ready(), turn.parity);
    leave(-1, turn);
    loader_.widen<1>(1, turn.next());
    product_ = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ptx::wait(turn.full(), turn.parity);
      ptx::wait(turn.ready(), turn.parity);
      ptx::fenceAsyncProxy();  // for the scorers' writes: here it does not hold them up
      const int column = ptx::uniform(control().role.firstColumn) + warp_ / 4 * kOwnColumns;
      product_.add(turn, turn.data() + kVOffset + column * (kPanelBytes / kPanel), warp_ % 4);
      loader_.widen<0>(step + 2, turn.previous());
      product_.await();
      leave(step, turn);
    }
  }

  __device__ __forceinline__ void storePartial() const {
    product_.store(reinterpret_cast<float*>(sharedMemory) + warp_ / 4 * kOwnColumns, warp_ % 4,
                   segment_.rows);
  }

 private:
  // With stages to spare, one is filled a step later, when no warp has to wait for the others.
  __device__ __forceinline__ void leave(int step, Turn& turn) {
    if (ptx::electOne()) {
      ptx::arrive(turn.empty());
      if (params_.schedule.paired) ptx::arriveRemotely(ptx::inBlock(turn.empty(), ~blockIdx.x % 2));
    }
    if constexpr (!kScorersLoad) loader_.refill<(kStages > 3)>(step, turn);
    turn.advance();
  }

  const Params& params_;
  const Segment& segment_;
  const int warp_;
  Loader loader_;
  Product product_;
};

}  // namespace fmha::decode
