// Writes a warp's 16 finished rows.
#pragma once

#include "kernels/common/softmax.cuh"
#include "kernels/gen/pipeline.cuh"

namespace fmha::gen {

__device__ __forceinline__ float* lseAt(const Params& params, const QueryTile& queries, int row) {
  return params.buffers.lse +
         (int64_t{queries.batch} * params.shape.heads + queries.head) * params.shape.qLen +
         queries.qStart + row;
}

// `pairs` holds the rounded output in the accumulator's order. It passes through the warp's
// scratch, 64 columns at a time, so that each store writes whole runs of a row.
__device__ __forceinline__ void storeStaged(const uint32_t (&pairs)[kTile.vHeadSize / 4],
                                            uint16_t* out, int64_t rowStride, int rows, int columns,
                                            int scratch, int lane) {
  constexpr int kLanesPerRow = kTile.vHeadSize <= 32 ? 4 : 8;
  constexpr int kRowsPerStore = 32 / kLanesPerRow;
  const int row = lane / kLanesPerRow;
  const int column = lane % kLanesPerRow * 8;
  out += row * rowStride + column;
#pragma unroll
  for (int first = 0; first < kTile.vHeadSize; first += 64) {
    __syncwarp();
#pragma unroll
    for (int offset = 0; offset < 64 && first + offset < kTile.vHeadSize; offset += 16) {
      const uint32_t* four = pairs + (first + offset) / 4;
      ptx::storeMatrices(sharedAt(scratch + lane % 16 * kOutputPitch + lane / 16 * 16 + offset * 2),
                         {four[0], four[1], four[2], four[3]});
    }
    __syncwarp();
#pragma unroll
    for (int down = 0; down < kWarpRows; down += kRowsPerStore) {
      const uint4 values = *reinterpret_cast<const uint4*>(
          sharedMemory + scratch + (row + down) * kOutputPitch + column * 2);
      if (row + down < rows && first + column < columns) {
        *reinterpret_cast<uint4*>(out + down * rowStride + first) = values;
      }
    }
  }
}

__device__ __forceinline__ void storeDirect(const uint32_t (&pairs)[kTile.vHeadSize / 4],
                                            uint16_t* out, int64_t rowStride, int rows, int columns,
                                            int lane) {
  out += lane / 4 * rowStride + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < kTile.vHeadSize / 4; ++i) {
    if (lane / 4 + i % 2 * 8 < rows && i / 2 * 8 < columns) {
      *reinterpret_cast<uint32_t*>(out + i % 2 * 8 * rowStride + i / 2 * 8) = pairs[i];
    }
  }
}

template <int kCount>
__device__ __forceinline__ void storeRows(const Params& params, const QueryTile& queries,
                                          const Softmax<kTile.scored>& softmax,
                                          const float (&output)[kCount], int warp, int scratch,
                                          int lane) {
  const AttentionShape& shape = params.shape;
  const AttentionBuffers& buffers = params.buffers;
  const int firstRow = queries.firstRow + warp * kWarpRows;
  const int rows = queries.qLen - firstRow;
  const float sink =
      buffers.sinks != nullptr ? __ldg(buffers.sinks + queries.head) : -ptx::kInfinity;
  float normaliser[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto closed = softmax.finish(half, sink);
    const int row = lane / 4 + 8 * half;
    normaliser[half] = closed.normaliser;
    if (buffers.lse != nullptr && lane % 4 == 0 && row < rows) {
      *lseAt(params, queries, firstRow + row) = closed.lse;
    }
  }
  uint32_t pairs[kTile.vHeadSize / 4];
#pragma unroll
  for (int i = 0; i < kTile.vHeadSize / 4; ++i) {
    pairs[i] =
        ptx::pack<kType>(output[2 * i] * normaliser[i % 2], output[2 * i + 1] * normaliser[i % 2]);
  }
  uint16_t* out = static_cast<uint16_t*>(buffers.out) + queries.batch * shape.out.batch +
                  queries.head * shape.out.head + (queries.qStart + firstRow) * shape.out.token;
  if constexpr (kLayout.scratchPerWarp > 0) {
    storeStaged(pairs, out, shape.out.token, rows, shape.vHeadSize, scratch, lane);
  } else {
    storeDirect(pairs, out, shape.out.token, rows, shape.vHeadSize, lane);
  }
}

}  // namespace fmha::gen
