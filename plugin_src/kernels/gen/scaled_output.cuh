// Writes the rows of the quantised forms, whose output may have any type. V's columns were
// reordered so that a lane holds four adjacent ones of each 16; they go straight to memory.
#pragma once

#include "kernels/gen/epilogue.cuh"
#include "kernels/gen/scales.cuh"
#include "kernels/ptx/narrow_floats.cuh"

namespace fmha::gen {

// Of a lane's four columns in one row.
__device__ constexpr int indexOf(int block, int half, int column) {
  return 8 * block + 2 * half + column % 2 * 4 + column / 2;
}

template <DType kOut>
__device__ __forceinline__ void storeAs(const Output& output, const ConsumerWarp& warp,
                                        const QueryTile& queries) {
  const AttentionShape& shape = warp.params.shape;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp.lane / 4 + 8 * half;
    const bool present = warp.firstRow(queries) + row < queries.qLen;
    char* out = static_cast<char*>(warp.params.buffers.out) + rowBytesOf(kOut, warp.lane % 4 * 4) +
                warp.offsetOf(shape.out, queries, row) * sizeOf(kOut);
#pragma unroll
    for (int block = 0; block < kTile.vHeadSize / 16; ++block) {
      const auto x = [&](int column) { return output[indexOf(block, half, column)]; };
      const auto store = [&](void* to, auto value) {
        if (present && block * 16 < shape.vHeadSize) static_cast<decltype(value)*>(to)[0] = value;
      };
      char* to = out + rowBytesOf(kOut, block * 16);
      if constexpr (is16Bit(kOut)) {
        store(to, uint2{ptx::pack<kOut>(x(0), x(1)), ptx::pack<kOut>(x(2), x(3))});
      } else if constexpr (kOut == DType::kE4M3) {
        store(to, ptx::packE4M3(x(0), x(1), x(2), x(3)));
      } else {
        using ptx::largerMagnitude;
        float largest = largerMagnitude(largerMagnitude(x(0), x(1)), largerMagnitude(x(2), x(3)));
        largest = largerMagnitude(largest, __shfl_xor_sync(~0u, largest, 1));
        largest = largerMagnitude(largest, __shfl_xor_sync(~0u, largest, 2));
        const auto scale = ptx::Fp4Scale::of(largest);
        const auto pair = [&](int n) {
          return ptx::packE2M1(scale.divide(x(n)), scale.divide(x(n + 1)));
        };
        store(to, static_cast<uint16_t>(pair(0) | pair(2) << 8));
        store(warp.params.buffers.scales.outBlocks + block +
                  warp.offsetOf(shape.blocks.out, queries, row),
              static_cast<uint8_t>(scale.code));
      }
    }
  }
}

__device__ __forceinline__ void scaleColumns(Output& output, const ConsumerWarp& warp,
                                             const QueryTile& queries) {
  const AttentionShape& shape = warp.params.shape;
  const float* scales =
      blockScalesOf(warp.params.buffers.scales.vBlocks, shape.vHeadSize, shape.blocks.vShift,
                    queries.batch, shape.kvHeads, queries.kvHead);
#pragma unroll
  for (int block = 0; block < kTile.vHeadSize / 16; ++block) {
    if (block * 16 >= shape.vHeadSize) break;
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const float scale =
          __ldg(scales + ((block * 16 + warp.lane % 4 * 4 + column) >> shape.blocks.vShift));
      output[indexOf(block, 0, column)] *= scale;
      output[indexOf(block, 1, column)] *= scale;
    }
  }
}

// Stores the lane's two rows, each times its normaliser and the scales of V and the output.
__device__ __forceinline__ void storeScaled(Output& output, const float (&normalisers)[2],
                                            const ConsumerWarp& warp, const QueryTile& queries) {
  const Params& params = warp.params;
  const ScaleBuffers& scales = params.buffers.scales;
  const float factor = params.shape.outScale * scaleAt(scales.v) * scaleAt(scales.out) * kShortfall;
  scaleRows(output, {normalisers[0] * factor, normalisers[1] * factor});
  if constexpr (kBlockScaled) scaleColumns(output, warp, queries);
  switch (params.shape.outType) {
    case DType::kF16:
      return storeAs<DType::kF16>(output, warp, queries);
    case DType::kBF16:
      return storeAs<DType::kBF16>(output, warp, queries);
    case DType::kE4M3:
      return storeAs<DType::kE4M3>(output, warp, queries);
    default:
      return storeAs<DType::kE2M1>(output, warp, queries);
  }
}

}  // namespace fmha::gen
