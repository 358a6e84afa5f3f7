// Merges partial results: those of a split through its shared memory, and then those of several
// splits through the workspace, by whichever finishes last. The order of the terms is fixed.
#pragma once

#include "kernels/decode/inbox.cuh"

namespace fmha::decode {

// Ends a segment. Each rank takes every `ranks`th row; `kWarps` of its warps call the methods.
template <int kWarps>
class Merger {
 public:
  // This warp's rows between the segments of a long run of keys: see common/carry.cuh.
  using Carries = Partial::Stored[ceilDiv(kRows, kWarps)];

  __device__ __forceinline__ Merger(const Params& params, const Role& role, const Segment& segment,
                                    int warp)
      : params_(params),
        role_(role),
        segment_(segment),
        warp_(warp),
        outScale_(outScaleOf(params)) {}

  // `partialOf(row)` gives this block's result for a row. `parity` changes with each segment.
  template <typename PartialOf>
  __device__ __forceinline__ void deliver(const Inbox& inbox, uint32_t parity, Carries& carries,
                                          PartialOf partialOf) const {
    inbox.exchange<kWarps>(segment_.rows, warp_, parity, partialOf);
    forRows([&](int row) {
      Partial partial = inbox.merge(row, partialOf);
      if (kHasCarry && __builtin_expect(segment_.resumes || segment_.pauses, false)) {
        Partial::Stored& carry = carries[params_.schedule.ranks.divide(row) / kWarps];
        if (segment_.resumes) partial = partial.plus(carry);
        if (segment_.pauses) return partial.keep(carry);
      }
      if (segment_.splits == 1) return partial.finish(params_, role_, segment_, row, outScale_);
      partial.store(slotOf(role_.split, row), columns());
    });
  }

  // `sync` is a barrier of the calling warps, and `isLast` a word of shared memory.
  template <typename Sync>
  __device__ __forceinline__ void mergeSplits(uint32_t& isLast, Sync sync) const {
    if (segment_.splits == 1 || (kHasCarry && segment_.pauses)) return;
    const Schedule& schedule = params_.schedule;
    sync();
    if (warp_ == 0 && threadIdx.x % 32 == 0) {
      const int blocksPerSplit = schedule.headSlices.value * schedule.ranks.value;
      uint32_t* counter =
          schedule.counters + (blockIdx.x - (role_.split - segment_.firstSplit) * blocksPerSplit);
      uint32_t earlier;  // the last to arrive wraps the counter back to zero
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(earlier)
                   : "l"(counter), "r"(segment_.splits - 1)
                   : "memory");
      isLast = earlier == segment_.splits - 1;
    }
    sync();
    if (!isLast) return;
    forRows([&](int row) {
      Partial::merge(segment_.splits, [&](int n) {
        return Partial::load(slotOf(segment_.firstSplit + n, row), columns());
      }).finish(params_, role_, segment_, row, outScale_);
    });
  }

 private:
  template <typename Visit>
  __device__ __forceinline__ void forRows(Visit visit) const {
    const int ranks = params_.schedule.ranks.value;
#pragma unroll 1
    for (int row = warp_ * ranks + role_.rank; row < segment_.rows; row += kWarps * ranks) {
      visit(row);
    }
  }

  __device__ __forceinline__ int columns() const {
    return min(params_.shape.vHeadSize, kTile.vHeadSize);
  }

  // A split shares two sequences at most: one that it starts, and one that another split started.
  __device__ __forceinline__ float* slotOf(int split, int row) const {
    const int slot = (split * params_.schedule.headSlices.value + role_.headSlice) * 2 +
                     (split == segment_.firstSplit);
    return static_cast<float*>(params_.buffers.workspace) +
           (slot * kRows + row) * (columns() + kRowStatistics);
  }

  const Params& params_;
  const Role& role_;
  const Segment& segment_;
  const int warp_;
  const float outScale_;
};

}  // namespace fmha::decode
