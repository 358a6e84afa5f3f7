// The order in which the query tiles of a variable-length batch are drawn. It is (sequence from
// the last, head, tile from the last), as L2 still holds the tokens that were written last. But the
// first sequences fall into a few classes by their keys, and the shorter classes are put off, so
// that the blocks end together. Unlike the slots of bert/slots.cuh, every item has work.
#pragma once

#include "kernels/common/sequence.cuh"
#include "kernels/gen/pipeline.cuh"

namespace fmha::gen {

struct TilePlace {
  int sequence, head, firstRow;
};

// A warp walks once through the batch for each class, a run of 32 sequences at each step. The items
// that it is asked for only grow, so it never turns back.
class PackedOrder {
 public:
  // Returns false past the last item.
  __device__ __forceinline__ bool locate(const Params& params, int item, TilePlace& place) {
    const Schedule& schedule = params.schedule;
    const int wanted = schedule.heads.divide(item);
#pragma unroll 1
    for (; step_ < schedule.classes * schedule.runs.value; ++step_) {
      const int pass = schedule.runs.divide(step_);
      const int last = params.shape.batch - 1 - (step_ - pass * schedule.runs.value) * kRun;
      const int tiles = tilesOf(params, last - ptx::laneNow(), schedule.classes - 1 - pass);
      // Only offsets that are out of order can have more tiles than there are slots.
      const int end = min(passed_ + __reduce_add_sync(~0u, tiles), schedule.rowTiles);
      if (wanted < end) {
        const int first = passed_ + sumOfLowerLanes(tiles);
        const int owner = __popc(__ballot_sync(~0u, first + tiles <= wanted));
        const uint32_t own = __shfl_sync(~0u, tiles, owner);
        const uint32_t within = item - __shfl_sync(~0u, first, owner) * schedule.heads.value;
        place = {last - owner, static_cast<int>(within / own),
                 static_cast<int>(own - 1 - within % own) * kRows};
        return true;
      }
      passed_ = end;
    }
    // There is one draw for each item, and the host does not know how many that makes.
    const bool isLastDraw = item == gridDim.x + passed_ * schedule.heads.value - 1;
    if (isLastDraw && schedule.counter != nullptr) *counterOf(schedule) = 0;
    return false;
  }

 private:
  static __device__ __forceinline__ int tilesOf(const Params& params, int index, int lengthClass) {
    const Sequence sequence = sequenceOf(params.shape, params.buffers, max(index, 0));
    const Schedule& schedule = params.schedule;
    const int keys = index < schedule.classedSequences ? sequence.kvLen : kMaxLength;
    const int own = min(schedule.classKeys.divide(keys), schedule.classes - 1);
    return index >= 0 && own == lengthClass ? ceilDiv<uint32_t>(sequence.qLen, kRows) : 0;
  }

  static __device__ __forceinline__ int sumOfLowerLanes(int value) {
    int sum = value;
#pragma unroll
    for (int distance = 1; distance < kRun; distance *= 2) {
      const int lower = __shfl_up_sync(~0u, sum, distance);
      if (ptx::laneNow() >= distance) sum += lower;
    }
    return sum - value;
  }

  int step_ = 0;
  int passed_ = 0;  // the query tiles of one head in the steps before
};

}  // namespace fmha::gen
