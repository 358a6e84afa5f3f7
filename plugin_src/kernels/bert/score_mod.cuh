// Score modification: the scale, the soft cap, the bias and ALiBi.
#pragma once

#include "kernels/bert/products.cuh"
#include "kernels/common/score_mod.cuh"

namespace fmha::bert {

__device__ __forceinline__ float2 loadBiasPair(const float* address) {
  return __ldg(reinterpret_cast<const float2*>(address));
}

__device__ __forceinline__ float2 loadBiasPair(const uint16_t* address) {
  const uint32_t pair = __ldg(reinterpret_cast<const uint32_t*>(address));
  return {ptx::unpack<kTile.type>(pair, 0), ptx::unpack<kTile.type>(pair, 1)};
}

__device__ __forceinline__ float loadBias(const float* address) { return __ldg(address); }

__device__ __forceinline__ float loadBias(const uint16_t* address) {
  return ptx::unpack<kTile.type>(__ldg(address), 0);
}

// scores = scores x factor + bias. Keys past the end are hidden afterwards, whatever they get.
template <typename Element, int kTiles>
__device__ __forceinline__ void addBias(Fragment<kTiles>& scores, float factor,
                                        const Params& params, const Work& work, int key) {
  const AttentionShape& shape = params.shape;
  const Element* rows[kLaneRows];
  unrolled<kLaneRows>([&](int row) {
    rows[row] = static_cast<const Element*>(params.buffers.bias) +
                offsetOf(shape.bias, work.index, work.head,
                         work.clampRow(unhoisted(work.warpRow()) + laneRow(row)));
  });
  const int first = key + laneColumn();
  if (params.biasInPairs && key + 8 * kTiles <= shape.biasKeys) {
    unrolled<kLaneRows>([&](int row) {
      unrolled<kTiles>([&](int n) {
        const float2 bias = loadBiasPair(rows[row] + first + 8 * n);
        float* pair = scores.pair(row, n);
        pair[0] = fmaf(pair[0], factor, bias.x);
        pair[1] = fmaf(pair[1], factor, bias.y);
      });
    });
  } else {
    const int last = shape.biasKeyStride == 0 ? 0 : shape.biasKeys - 1;
    scores.each([&](float& score, int row, int column) {
      score = fmaf(score, factor, loadBias(rows[row] + min(first + column, last)));
    });
  }
}

template <int kTiles>
__device__ __forceinline__ void modifyScores(Fragment<kTiles>& scores, const Params& params,
                                             const Work& work, int key) {
  const AttentionShape& shape = params.shape;
  if constexpr (kInt8) scores.each([](float& score, int, int) { score -= kRounder; });
  float factor;
  unrolled<kRowTiles>(
      [&](int m) { factor = capScores(scores.values[m], shape.scale, shape.softcap); });
  if (params.buffers.bias == nullptr) {
    scores.each([&](float& score, int, int) { score *= factor; });
  } else if (kInt8 || shape.biasType == DType::kF32) {
    addBias<float>(scores, factor, params, work, key);
  } else {
    addBias<uint16_t>(scores, factor, params, work, key);
  }
  if (params.buffers.alibiSlopes != nullptr) {
    const float slope = __ldg(params.buffers.alibiSlopes + work.head);
    const int distance = work.warpRow() + diagonalOf(shape, work.sequence) - key - laneColumn();
    unrolled<kRowTiles>(
        [&](int m) { addAlibi(scores.values[m], slope, distance + laneRow(2 * m)); });
  }
}

}  // namespace fmha::bert
