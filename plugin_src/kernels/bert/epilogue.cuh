// Merges the results of warps that split the keys, normalises them and writes them out.
#pragma once

#include "kernels/bert/softmax.cuh"

namespace fmha::bert {

// Each warp of a split finishes its own share of the columns.
constexpr int kShareTiles = kOutTiles / kGeometry.splits;
static_assert(kShareTiles * kGeometry.splits == kOutTiles && (!kInt8 || kShareTiles % 2 == 0));
static_assert(kGeometry.splits == 1 || (kRowBytes & (kRowBytes - 1)) == 0, "see moved()");
static_assert(kGeometry.splits == 1 || !(kExactSum && kRoundedSum), "one kind of sum is merged");

__device__ __forceinline__ char* outputRow(const Params& params, const Work& work, int token) {
  return rowAddress(static_cast<char*>(params.buffers.out), params.shape.out, work.batch, work.head,
                    token);
}

__device__ __forceinline__ float& lseOf(const Params& params, const Work& work, int token) {
  const int64_t pair = int64_t{work.batch} * params.shape.heads + work.head;
  return params.buffers.lse[pair * params.shape.qLen + token];
}

__device__ __forceinline__ const float* sinkOf(const Params& params, const Work& work) {
  return kAllMasks && params.buffers.sinks != nullptr ? params.buffers.sinks + work.head : nullptr;
}

// The pipeline must be drained. All warps of the block call this.
__device__ __forceinline__ Fragment<kShareTiles> mergeSplits(Output& output, Softmax& softmax,
                                                             const Work& work) {
  // A lane's four values of one tile; the tile after the last holds its maxima and sums.
  const auto slot = [&](int split, int m, int n) -> float4& {
    const int warp = split * kGeometry.rowWarps + work.rowWarp;
    return sharedAt<float4>(kGeometry.ringStart + warp * kGeometry.partialBytes +
                            ((m * (kOutTiles + 1) + n) * kWarpSize + laneIndex()) * sizeof(float4));
  };
  const auto sumOf = [&](int row) -> float& { return softmax.sumOf(row); };
  unrolled<kRowTiles>([&](int m) {
    unrolled<kOutTiles>([&](int n) {
      const float* tile = output.tile(m, n);
      slot(work.split, m, n) = {tile[0], tile[1], tile[2], tile[3]};
    });
    slot(work.split, m, kOutTiles) = {softmax.maximum[2 * m], softmax.maximum[2 * m + 1],
                                      sumOf(2 * m), sumOf(2 * m + 1)};
  });
  __syncthreads();

  Fragment<kShareTiles> merged{};
  unrolled<kRowTiles>([&](int m) {
    float4 states[kGeometry.splits];
    float upperTop = -FLT_MAX, lowerTop = -FLT_MAX;
    unrolled<kGeometry.splits>([&](int split) {
      states[split] = slot(split, m, kOutTiles);
      upperTop = fmaxf(upperTop, states[split].x);
      lowerTop = fmaxf(lowerTop, states[split].y);
    });
    softmax.maximum[2 * m] = upperTop;
    softmax.maximum[2 * m + 1] = lowerTop;
    sumOf(2 * m) = sumOf(2 * m + 1) = 0;
    unrolled<kGeometry.splits>([&](int split) {
      const float upper = ptx::exp2((states[split].x - upperTop) * softmax.toLog2);
      const float lower = ptx::exp2((states[split].y - lowerTop) * softmax.toLog2);
      sumOf(2 * m) += states[split].z * upper;
      sumOf(2 * m + 1) += states[split].w * lower;
      unrolled<kShareTiles>([&](int n) {
        const float4 part = slot(split, m, work.split * kShareTiles + n);
        float* tile = merged.tile(m, n);
        tile[0] += part.x * upper;
        tile[1] += part.y * upper;
        tile[2] += part.z * lower;
        tile[3] += part.w * lower;
      });
    });
  });
  return merged;
}

// Puts one of the lane's rows, times `factor`, in shared memory. `place` is its first in row 0.
template <int kTiles>
__device__ __forceinline__ void stageRow(Fragment<kTiles>& output, int row, float factor,
                                         uint32_t place) {
  constexpr int kTilesPerChunk = kInt8 ? 2 : 1;
  unrolled<kTiles / kTilesPerChunk>([&](int chunk) {
    const float* pair = output.pair(row, chunk * kTilesPerChunk);
    uint32_t& word = sharedAt<uint32_t>(moved(place, 8 * row, chunk * kChunkBytes));
    if constexpr (kInt8) {
      const float* odd = output.pair(row, 2 * chunk + 1);
      word = ptx::packInt8({pair[0], odd[0], pair[1], odd[1]}, factor);
    } else {
      word = ptx::pack<kTile.type>(pair[0] * factor, pair[1] * factor);
    }
  });
}

// The rows pass through the warp's own part of Q's buffer, to leave in whole chunks.
__device__ __forceinline__ void writeOutput(Fragment<kShareTiles>& output, Softmax& softmax,
                                            const Params& params, const Work& work,
                                            int buffer = 0) {
  const AttentionShape& shape = params.shape;
  constexpr int kChunks = kShareTiles * 8 * kElementBytes / kChunkBytes;
  const int firstByte = work.firstByte + work.split * kChunks * kChunkBytes;
  const int staging = buffer + work.rowWarp * kGeometry.warpRows * kRowBytes;
  const int firstToken = work.sequence.qStart + work.warpRow();
  const int rows = work.sequence.qLen - work.warpRow();

  unrolled<kLaneRows>([&](int row) {
    const Softmax::Row closed = softmax.close(row, sinkOf(params, work));
    const float sum = kRoundedSum ? *softmax.roundedSums.pair(row, 0) : closed.sum * Softmax::kTop;
    float factor = sum == 0 ? 0.f : closed.share * ptx::reciprocal(sum);
    if constexpr (kInt8) factor = softmax.secondPass ? shape.probScale : factor;
    stageRow(output, row, factor * shape.outScale,
             staging + placeOf(laneRow(0), firstByte + 2 * laneColumn()));
    if (kExactSum && params.buffers.lse != nullptr && firstByte == 0 && laneColumn() == 0 &&
        laneRow(row) < rows) {
      lseOf(params, work, firstToken + laneRow(row)) = closed.lse;
    }
  });
  __syncwarp();

  // The lanes cover a power of two of chunks in each row, so that each keeps its column.
  constexpr int kLanesInRow = kChunks > 16  ? 32
                              : kChunks > 8 ? 16
                              : kChunks > 4 ? 8
                              : kChunks > 2 ? 4
                                            : 2;
  constexpr int kRowsAtOnce = kWarpSize / kLanesInRow;
  const int column = laneIndex() % kLanesInRow * kChunkBytes;
  const int topRow = laneIndex() / kLanesInRow;
  if (column >= min(kChunks * kChunkBytes, shape.vHeadSize * kElementBytes - firstByte)) return;
  char* address = outputRow(params, work, firstToken + topRow) + firstByte + column;
  unrolled<kGeometry.warpRows / kRowsAtOnce>([&](int pass) {
    const int row = topRow + pass * kRowsAtOnce;
    const uint32_t place = placeOf(topRow + pass * kRowsAtOnce % 8, firstByte + column);
    const uint4 chunk = sharedAt<uint4>(moved(staging + place, pass * kRowsAtOnce / 8 * 8, 0));
    if (row < rows) {
      *reinterpret_cast<uint4*>(advance(address, pass * kRowsAtOnce, shape.out.token)) = chunk;
    }
  });
}

}  // namespace fmha::bert
