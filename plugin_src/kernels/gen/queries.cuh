// Block scales on the fly, with one scale for each query: the consumers quantise their own rows of
// Q, which saves writing them to memory and reading them back.
#pragma once

#include "kernels/common/int8_scale.cuh"
#include "kernels/gen/consumer.cuh"
#include "kernels/gen/scales.cuh"

namespace fmha::gen {

// Two lanes share a row, and take its chunks of 16 values in turn.
template <DType kSource>
__device__ __forceinline__ float quantiseRow(const ConsumerWarp& warp, KvTileState first, int row) {
  constexpr int kChunks = kTile.headSize / 32;
  constexpr Panels kPanels = qPanels();
  const AttentionShape& shape = warp.params.shape;
  const QueryTile& queries = first.queries();
  const int column = (warp.lane & 2) * 8;
  const int columns = warp.firstRow(queries) + row < queries.qLen ? shape.headSize - column : 0;
  const auto* from =
      reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(warp.params.buffers.q) +
                                     warp.offsetOf(shape.q, queries, row) + column);
  uint32_t pairs[kChunks * 8];
#pragma unroll
  for (int n = 0; n < 2 * kChunks; ++n) {
    reinterpret_cast<uint4&>(pairs[4 * n]) =
        n / 2 * 32 < columns ? __ldcs(from + n / 2 * 4 + n % 2) : uint4{};
  }
  uint32_t largest = pairs[0];
#pragma unroll
  for (int i = 1; i < kChunks * 8; ++i) largest = ptx::largerOfPairs<kSource>(largest, pairs[i]);
  largest = ptx::largerOfPairs<kSource>(largest, __shfl_xor_sync(~0u, largest, 2));
  const Scale scale = Scale::of(
      ptx::largerMagnitude(ptx::unpack<kSource>(largest, 0), ptx::unpack<kSource>(largest, 1)),
      kLargestInt8);
  const int to = first.qStage() * kQBytes + kPanels.place(warp.slot * kWarpRows + row, column / 16);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const auto word = [&](int n) {
      return scale.fourBytes(
          [&](int j) { return ptx::unpack<kSource>(pairs[8 * chunk + 2 * n + j / 2], j % 2); });
    };
    const int byte = 32 * chunk;
    shared<uint4>((to ^ byte % kPanels.rowBytes) +
                  byte / kPanels.rowBytes * kPanels.panelBytes()) = {word(0), word(1), word(2),
                                                                     word(3)};
  }
  return scale.value;
}

// The scale of one of the warp's rows, which the lanes n and n ^ 2 ask for. Afterwards Q is ready.
__device__ __forceinline__ float prepareQueries(const ConsumerWarp& warp, KvTileState first,
                                                int row) {
  const Params& params = warp.params;
  const AttentionShape& shape = params.shape;
  if (!quantisesQueries(params)) {
    const QueryTile& queries = first.queries();
    const float* scales =
        blockScalesOf(params.buffers.scales.qBlocks, shape.qLen, shape.blocks.qShift, queries.batch,
                      shape.heads, queries.head);
    return __ldg(scales +
                 (min(warp.firstRow(queries) + row, queries.qLen - 1) >> shape.blocks.qShift));
  }
  const float scale = params.sourceOfQ == DType::kF16 ? quantiseRow<DType::kF16>(warp, first, row)
                                                      : quantiseRow<DType::kBF16>(warp, first, row);
  ptx::fenceAsyncProxy();
  ptx::syncNamed<kGroupThreads>(kGroups + 1 + warp.group());  // past those of the ping-pong
  return scale;
}

}  // namespace fmha::gen
