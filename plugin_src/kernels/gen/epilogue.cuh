// Writes a warp's 16 finished rows.
#pragma once

#include "kernels/common/softmax.cuh"
#include "kernels/gen/consumer.cuh"
#include "kernels/ptx/tma.cuh"

namespace fmha::gen {

// The rounded output, in the accumulator's order.
using OutputPairs = uint32_t[kTile.vHeadSize / 4];

// One value for each of the lane's rows, in the buffer `lse`.
template <typename Value>
__device__ __forceinline__ void storeForRows(const Value (&values)[2], const ConsumerWarp& warp,
                                             const QueryTile& queries) {
  const AttentionShape& shape = warp.params.shape;
  const int row = warp.firstRow(queries) + warp.lane / 4 + warp.lane % 2 * 8;
  if (warp.lane % 4 >= 2 || row >= queries.qLen || firstColumn() > 0) return;
  const int64_t pair = int64_t{queries.batch} * shape.heads + queries.head;
  reinterpret_cast<Value*>(warp.params.buffers.lse)[pair * shape.qLen + queries.qStart + row] =
      warp.lane % 2 == 0 ? values[0] : values[1];
}

// Counts the sinks in, stores lse, and gives the factors for the output.
template <int kGain>
__device__ __forceinline__ void closeRows(const Softmax<kTile.scoreMod, kGain>& softmax,
                                          const ConsumerWarp& warp, const QueryTile& queries,
                                          float (&normalisers)[2]) {
  const float* sinks = warp.params.buffers.sinks;
  const float sink = sinks != nullptr ? __ldg(sinks + queries.head) : -ptx::kInfinity;
  const decltype(softmax.finish(0, sink)) rows[2] = {softmax.finish(0, sink),
                                                     softmax.finish(1, sink)};
  if (warp.params.buffers.lse != nullptr) storeForRows({rows[0].lse, rows[1].lse}, warp, queries);
  normalisers[0] = rows[0].normaliser;
  normalisers[1] = rows[1].normaliser;
}

__device__ __forceinline__ char* outputRow(const ConsumerWarp& warp, const QueryTile& queries,
                                           int row) {
  return static_cast<char*>(warp.params.buffers.out) +
         warp.offsetOf(warp.params.shape.out, queries, row) * sizeOf(kType);
}

// A warp may neither refill its panels nor exit while TMA reads them.
__device__ __forceinline__ void awaitOutput() {
  if constexpr (kLayout.out.count > 0) ptx::waitStoresRead();
}

// Through the warp's panels, so that whole runs of a row leave together.
__device__ __forceinline__ void storeStaged(const OutputPairs& pairs, const ConsumerWarp& warp,
                                            const QueryTile& queries, int rows) {
  constexpr Panels kPanels = kLayout.out;
  const Params& params = warp.params;
  const int lane = warp.lane;
  // TMA stops at the tensor's end, but not at a sequence's.
  const bool bulk = rows >= kWarpRows || params.buffers.qOffsets == nullptr;
#pragma unroll
  for (int first = 0; first < kTile.vHeadSize; first += 64) {
    const int slot = first / 64 % max(kPanels.count, 1);
    const int panel = kLayout.outStart + warp.index * kPanels.bytes() + slot * kPanels.panelBytes();
    if (slot == 0) {
      awaitOutput();
      __syncwarp();
    }
#pragma unroll
    for (int column = 0; column < 64 && first + column < kTile.vHeadSize; column += 16) {
      const uint32_t* four = pairs + (first + column) / 4;
      const int more = first + column + 8 < kTile.vHeadSize ? 2 : 0;
      ptx::storeMatrices(sharedAt(panel + (kPanels.place(lane % 16, lane / 16) ^ column * 2)),
                         {four[0], four[1], four[more], four[more + 1]});
    }
    ptx::fenceAsyncProxy();
    __syncwarp();
    if (bulk) {
      if (ptx::electOne()) {
        ptx::storeBox(&params.out, sharedAt(panel), firstColumn() + first,
                      queries.qStart + warp.firstRow(queries), queries.head, queries.batch);
      }
    } else if (firstColumn() + first + lane % 8 * 8 < params.shape.vHeadSize) {
      char* out = outputRow(warp, queries, lane / 8) + (firstColumn() + first) * 2 + lane % 8 * 16;
#pragma unroll 1
      for (int row = 0; row < kWarpRows; row += 4) {
        const uint4 chunk = shared<uint4>(panel + kPanels.place(row + lane / 8, lane % 8));
        if (row + lane / 8 < rows) *reinterpret_cast<uint4*>(out) = chunk;
        out += 4 * 2 * params.shape.out.token;
      }
    }
  }
}

// See widenRows() for the order of the columns.
__device__ __forceinline__ void storeInt8(const Output& output, const float (&factors)[2],
                                          const ConsumerWarp& warp, const QueryTile& queries,
                                          int rows) {
  const AttentionShape& shape = warp.params.shape;
  const int column = warp.lane % 4 * 16;
  char* out = outputRow(warp, queries, warp.lane / 4) + column;
#pragma unroll
  for (int part = 0; part < kTile.vHeadSize / 32; ++part) {
    const int half = part % 2, first = part / 2 * 64;
    const float factor = factors[half];
    const auto word = [&](int n) {
      const float* values = output + first / 2 + 8 * n + 2 * half;
      return ptx::packInt8({values[0], values[1], values[4], values[5]}, factor);
    };
    const uint4 chunk{word(0), word(1), word(2), word(3)};
    if (warp.lane / 4 + 8 * half < rows && first + column < shape.vHeadSize) {
      *reinterpret_cast<uint4*>(out + first + 8 * half * shape.out.token) = chunk;
    }
  }
}

// The same beside a V of 16 bits, whose columns are in order.
__device__ __forceinline__ void storeInt8Pairs(const Output& output, const float (&factors)[2],
                                               const ConsumerWarp& warp, const QueryTile& queries,
                                               int rows) {
  const AttentionShape& shape = warp.params.shape;
  char* out = outputRow(warp, queries, warp.lane / 4) + warp.lane % 4 * 4;
#pragma unroll
  for (int part = 0; part < kTile.vHeadSize / 8; ++part) {
    const int half = part % 2, first = part / 2 * 16;
    const float* values = output + first / 2 + 2 * half;
    const uint32_t own = ptx::packInt8({values[0], values[1], values[4], values[5]}, factors[half]);
    const uint32_t low = __shfl_sync(~0u, own, warp.lane % 2 * 2, 4);
    const uint32_t high = __shfl_sync(~0u, own, warp.lane % 2 * 2 + 1, 4);
    if (warp.lane / 4 + 8 * half < rows && first < shape.vHeadSize) {
      *reinterpret_cast<uint32_t*>(out + first + 8 * half * shape.out.token) =
          __byte_perm(low, high, warp.lane & 2 ? 0x7632 : 0x5410);
    }
  }
}

// The result of a KV split, whose buffer is dense and in FP32.
__device__ __forceinline__ void storePartial(const Output& output, const float (&factors)[2],
                                             const ConsumerWarp& warp, const QueryTile& queries,
                                             int rows) {
  const AttentionShape& shape = warp.params.shape;
  const int column = warp.lane % 4 * 2;
  float* out = static_cast<float*>(warp.params.buffers.out) +
               warp.offsetOf(shape.out, queries, warp.lane / 4) + column;
#pragma unroll
  for (int half = 0; half < 2; ++half, out += 8 * shape.vHeadSize) {
#pragma unroll
    for (int first = 0; first < kTile.vHeadSize; first += 8) {
      const float* pair = output + first / 2 + 2 * half;
      if (warp.lane / 4 + 8 * half < rows && first < shape.vHeadSize) {
        *reinterpret_cast<float2*>(out + first) = {pair[0] * factors[half],
                                                   pair[1] * factors[half]};
      }
    }
  }
}

// Stores the lane's two rows of `output`, each times its normaliser and the output's scale.
__device__ __forceinline__ void storeRows(const Output& output, const float (&normalisers)[2],
                                          const ConsumerWarp& warp, const QueryTile& queries) {
  const int rows = queries.qLen - warp.firstRow(queries);
  const float scale = warp.params.shape.outScale;
  const float factors[2] = {normalisers[0] * scale, normalisers[1] * scale};
  if constexpr (kTile.kvType == DType::kInt8) {
    storeInt8(output, factors, warp, queries, rows);
  } else if constexpr (kInt8) {
    storeInt8Pairs(output, factors, warp, queries, rows);
  } else if constexpr (kSplitsKeys) {
    storePartial(output, factors, warp, queries, rows);
  } else {
    OutputPairs pairs;
#pragma unroll
    for (int i = 0; i < kTile.vHeadSize / 4; ++i) {
      pairs[i] =
          ptx::pack<kType>(output[2 * i] * factors[i % 2], output[2 * i + 1] * factors[i % 2]);
    }
    storeStaged(pairs, warp, queries, rows);
  }
}

}  // namespace fmha::gen
