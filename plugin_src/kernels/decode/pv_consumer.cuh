// The two warpgroups of the wide kernel that multiply P by V, half of its columns each. Unless the
// QK warps are, they are also the producers: each of their warps loads eight keys of a free stage.
#pragma once

#include "kernels/decode/producer.cuh"
#include "kernels/decode/products.cuh"

namespace fmha::decode {

class PvConsumer {
 public:
  __device__ __forceinline__ PvConsumer(const WideParams& params, const Segment& segment, int warp)
      : params_(params.common), segment_(segment), warp_(warp), producer_(params, segment, warp) {}

  __device__ __forceinline__ void run(Stage& state) {
    const int kvTiles = kvTilesOf(params_, segment_);
    if constexpr (!kQkWarpsProduce) {
      producer_.start(kvTiles, state);
      producer_.fillOtherStages(state);
    }
    producer_.widen<1>(0, state.next());
    ptx::wait(state.ready(), state.parity);
    leave(-1, state);
    producer_.widen<1>(1, state.next());
    product_ = {};
#pragma unroll 1
    for (int kvTile = 0; kvTile < kvTiles; ++kvTile) {
      ptx::wait(state.full(), state.parity);
      ptx::wait(state.ready(), state.parity);
      ptx::fenceAsyncProxy();  // for the QK warps' writes: here it does not hold them up
      const int column = ptx::uniform(control().role.firstColumn) + warp_ / 4 * kOwnColumns;
      product_.add(state, state.data() + kVOffset + column * (kPanelBytes / kPanel), warp_ % 4);
      producer_.widen<0>(kvTile + 2, state.previous());
      product_.await();
      leave(kvTile, state);
    }
  }

  __device__ __forceinline__ void storePartial() const {
    product_.store(reinterpret_cast<float*>(sharedMemory) + warp_ / 4 * kOwnColumns, warp_ % 4,
                   segment_.rows);
  }

 private:
  // With stages to spare, one is filled a KV tile later, when no warp has to wait for the others.
  __device__ __forceinline__ void leave(int kvTile, Stage& state) {
    if (ptx::electOne()) {
      ptx::arrive(state.empty());
      if (params_.schedule.multicast)
        ptx::arriveRemotely(ptx::inBlock(state.empty(), ~blockIdx.x % 2));
    }
    if constexpr (!kQkWarpsProduce) producer_.refill<(kStages > 3)>(kvTile, state);
    state.advance();
  }

  const Params& params_;
  const Segment& segment_;
  const int warp_;
  Producer producer_;
  Product product_;
};

}  // namespace fmha::decode
