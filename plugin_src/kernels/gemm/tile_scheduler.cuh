// The tiles of one block. Every warp works them out for itself.
#pragma once

#include "kernels/gemm/pipeline.cuh"
#include "kernels/ptx/multicast.cuh"

namespace fmha::gemm {

struct Work {
  int batch;
  int token, channel;  // the first of each; a pair's second block may have no channels
  int tokens;          // from `token` to the end of the batch
  int firstDepthTile, endDepthTile;
};

class TileScheduler {
 public:
  __device__ __forceinline__ explicit TileScheduler(const Params& params)
      : params_(params),
        item_(multicasts(params) ? blockIdx.x / 2 : params.schedule.ranks.divide(blockIdx.x)) {}

  // The whole warp calls this. False at the end.
  __device__ __forceinline__ bool next(Work& work) {
    const Schedule& schedule = params_.schedule;
    if (item_ >= schedule.items) return false;
    const int slot = schedule.channelItems.divide(item_);
    Batch batch;
    if (params_.buffers.offsets == nullptr) {
      const int index = schedule.tokenItems.divide(slot);
      batch = {index, 0, params_.shape.tokens, index * schedule.tokenItems.value};
    } else if (!findRagged(slot, batch)) {
      return false;
    }

    // Bands of tokens cross all the channels, so that the tiles in flight share operands in L2.
    constexpr int kBand = 8;
    const int band = (slot - batch.firstSlot) / kBand * kBand;
    const uint32_t height = min(kBand, slotsOf(batch.end - batch.begin) - band);
    const uint32_t inBand = item_ - (batch.firstSlot + band) * schedule.channelItems.value;
    const int tokenTile = band + inBand % height, channelItem = inBand / height;
    const int rank = ptx::rankInCluster();
    work.batch = max(min(batch.index, params_.shape.batch - 1), 0);
    work.token = batch.begin + tokenTile * kTokens;
    work.channel = (multicasts(params_) ? 2 * channelItem + rank : channelItem) * kBlock;
    work.tokens = batch.end - work.token;
    const int depthTiles = work.batch == batch.index ? schedule.depthTiles : 0;
    work.firstDepthTile = kWide ? 0 : schedule.ranks.divide(depthTiles * rank);
    work.endDepthTile = kWide ? depthTiles : schedule.ranks.divide(depthTiles * (rank + 1));
    item_ += schedule.clusters;
    return true;
  }

 private:
  // A slot is the tokens of one tile.
  struct Batch {
    int index, begin, end, firstSlot;
  };

  static __device__ __forceinline__ int slotsOf(uint32_t tokens) {
    return ceilDiv<uint32_t>(tokens, kTokens);
  }

  __device__ __forceinline__ int offsetOf(int index) const {
    const Shape& shape = params_.shape;
    if (index < 0) return 0;
    if (index > shape.batch) return shape.tokens;
    return min(max(__ldg(params_.buffers.offsets + index), 0), shape.tokens);
  }

  // Searches 32 batches at a time, onwards from the last find. The tokens before the first offset
  // and after the last count as the batches -1 and `batch`, which have no depth and so give zeros.
  __device__ __forceinline__ bool findRagged(int slot, Batch& batch) {
    const int lane = ptx::laneNow();
    for (; firstBatch_ <= params_.shape.batch; firstBatch_ += 32) {
      const int begin = offsetOf(firstBatch_ + lane);
      const int end = max(offsetOf(firstBatch_ + lane + 1), begin);
      const uint32_t own = slotsOf(end - begin);
      uint32_t through = own;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const uint32_t earlier = __shfl_up_sync(~0u, through, distance);
        if (lane >= distance) through += earlier;
      }
      through += firstSlot_;
      if (const uint32_t later = __ballot_sync(~0u, through > slot); later != 0) {
        const int found = __ffs(later) - 1;
        batch = {firstBatch_ + found, __shfl_sync(~0u, begin, found), __shfl_sync(~0u, end, found),
                 static_cast<int>(__shfl_sync(~0u, through - own, found))};
        return true;
      }
      firstSlot_ = __shfl_sync(~0u, through, 31);
    }
    return false;
  }

  const Params& params_;
  int item_;
  int firstBatch_ = -1;
  uint32_t firstSlot_ = 0;
};

}  // namespace fmha::gemm
