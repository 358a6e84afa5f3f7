// Merges the results of KV splits, each a finished attention over its share of the keys. A
// warp takes one row. Lane n has the weight of split n, and four of the columns.
#include <cfloat>

#include "kernels/common/combine.h"
#include "kernels/common/score_mod.cuh"
#include "kernels/ptx/launch.cuh"
#include "kernels/ptx/math.cuh"

namespace fmha {

static_assert(kMostKvSplits == 32 && kCombineColumns == 32 * 4);

// Of this lane's split in the whole row.
__device__ __forceinline__ float shareOf(const CombineParams& params, float2 statistics, int head) {
  const float reference = statistics.y == 0 ? -FLT_MAX : statistics.x;
  float top = reference;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
  }
  const float weight = statistics.y * ptx::exp2((reference - top) * params.scale * ptx::kLog2e);
  float total = weight;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    total += __shfl_xor_sync(~0u, total, distance);
  }
  if (total == 0) return 0;
  if (params.sinks == nullptr) return weight * ptx::reciprocal(total);
  const float sink = fmaf(-top, params.scale, params.sinks[head]);
  return weight * inverseWithSink(total, sink * ptx::kLog2e);
}

template <DType kType>
__device__ __forceinline__ void combineRow(const CombineParams& params, int row) {
  constexpr int kAtOnce = 8;  // splits whose loads are in flight together
  const int lane = threadIdx.x % 32;
  const int pair = params.queries.divide(row), query = row - pair * params.queries.value;
  const int batch = params.heads.divide(pair), head = pair - batch * params.heads.value;
  const int pitch = params.heads.value * params.queries.value;
  const int first = row + batch * (params.splits - 1) * pitch;
  const int own = blockIdx.y * kCombineColumns + lane * 4, column = min(own, params.columns - 4);

  const auto* statistics = reinterpret_cast<const float2*>(params.statistics) + first;
  const float share =
      shareOf(params, lane < params.splits ? statistics[lane * pitch] : float2{}, head);
  float sums[4] = {};
  for (int done = 0; done < params.splits; done += kAtOnce) {
    float4 values[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const float* at = params.partials + (first + (done + n) * pitch) * params.columns + column;
      values[n] = done + n < params.splits ? *reinterpret_cast<const float4*>(at) : float4{};
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const float factor = __shfl_sync(~0u, share, done + n);
      sums[0] = fmaf(values[n].x, factor, sums[0]);
      sums[1] = fmaf(values[n].y, factor, sums[1]);
      sums[2] = fmaf(values[n].z, factor, sums[2]);
      sums[3] = fmaf(values[n].w, factor, sums[3]);
    }
  }
  if (column != own) return;
  const Strides& strides = params.outStrides;
  const int64_t at = batch * strides.batch + head * strides.head + query * strides.token + column;
  static_cast<uint2*>(params.out)[at / 4] = {ptx::pack<kType>(sums[0], sums[1]),
                                             ptx::pack<kType>(sums[2], sums[3])};
}

}  // namespace fmha

extern "C" __global__ void __launch_bounds__(fmha::kCombineWarps * 32)
    FMHA_NAME(const __grid_constant__ fmha::CombineParams params) {
  using namespace fmha;
  const int row = blockIdx.x * kCombineWarps + threadIdx.x / 32;
  ptx::awaitEarlierKernels();
  if (row >= params.rows) return;
  params.type == DType::kBF16 ? combineRow<DType::kBF16>(params, row)
                              : combineRow<DType::kF16>(params, row);
}
