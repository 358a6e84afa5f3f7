// A block reads the lengths, then the page table, and only then can ask for keys. To spare one
// trip, it first brings both into L1, for the sequence that it probably starts with.
#pragma once

#include "kernels/decode/walk.cuh"

namespace fmha::decode {

class Warming {
 public:
  // Each thread takes 32 bytes of the page table.
  __device__ __forceinline__ Warming(const Params& params, const Role& role) {
    const Schedule& schedule = params.schedule;
    const AttentionBuffers& buffers = params.buffers;
    const uint32_t team = role.team, batches = params.shape.batch;
    const uint32_t batch = schedule.balanced ? schedule.teams.divide(team * batches) : team;
    const uint32_t width = params.shape.paging.perSequence, entry = threadIdx.x * 8;
    if (buffers.kvLengths != nullptr && batch < batches) length_ = __ldg(buffers.kvLengths + batch);
    if (buffers.pageTable != nullptr && batch < batches && entry < width) {
      page_ = __ldg(buffers.pageTable + uint64_t{batch} * width + entry);
    }
  }

  // The branch keeps the reads.
  __device__ __forceinline__ void await() const {
    if ((length_ ^ page_) == INT32_MIN + 1) __nanosleep(1);
  }

 private:
  int length_ = 0, page_ = 0;
};

}  // namespace fmha::decode
