// A block reads the lengths, then the page table and Q, and only then can ask for keys. These calls
// fetch the second while it waits for the first, for the sequence that it probably starts with.
#pragma once

#include "kernels/decode/walk.cuh"
#include "kernels/ptx/tma.cuh"

namespace fmha::decode {

// Right unless the teams' shares are of uneven lengths. It may be past the batch.
__device__ __forceinline__ int likelySequence(const Params& params, const Role& role) {
  const Schedule& schedule = params.schedule;
  const uint32_t team = role.team;
  return schedule.balanced ? schedule.teams.divide(team * params.shape.batch) : team;
}

// Each thread takes 32 bytes.
__device__ __forceinline__ void warmPageTable(const Params& params, const Role& role, int thread) {
  const int batch = likelySequence(params, role), width = params.shape.paging.perSequence;
  if (params.buffers.pageTable == nullptr || batch >= params.shape.batch) return;
  if (width > 0 && thread * 8 < width + 7) {
    ptx::prefetchToL1(params.buffers.pageTable + int64_t{batch} * width +
                      min(thread * 8, width - 1));
  }
}

// Each thread takes one row.
__device__ __forceinline__ void warmQueries(const Params& params, const Role& role, int row) {
  const AttentionShape& shape = params.shape;
  Segment segment{likelySequence(params, role)};
  segment.firstRow = role.tile * kRows;
  segment.rows = min(shape.qLen * params.schedule.group.value - segment.firstRow, kRows);
  if (params.buffers.qOffsets != nullptr || segment.batch >= shape.batch) return;
  if (row >= segment.rows) return;
  const char* from =
      static_cast<const char*>(params.buffers.q) +
      offsetOf(shape.q, segment, queryOf(params, role, segment, row)) * sizeOf(kType);
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from),
               "r"(shape.headSize * sizeOf(kType)));
}

}  // namespace fmha::decode
