// Copies an FP8 or FP4 cache, or INT8's V, into 16 bits, which hold every value exactly. The scales
// of whole tensors are left to attention. A block takes a tile of keys of one head of K or V.
#include "kernels/common/pages.cuh"
#include "kernels/common/widen.h"
#include "kernels/ptx/launch.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/widening.cuh"

namespace fmha {

// Eight values as they are stored.
struct Stored {
  uint2 words;
  uint8_t scale;
};

template <DType kFrom>
__device__ __forceinline__ Stored load(const WidenPart& part, int outer, int head, int token,
                                       int chunk) {
  const auto rowIn = [&](const uint8_t* tensor, const Strides& strides) {
    return tensor + outer * strides.batch + head * strides.head + token * strides.token;
  };
  const uint8_t* row = rowIn(part.values, part.strides);
  if (kFrom != DType::kE2M1) return {__ldcs(reinterpret_cast<const uint2*>(row) + chunk)};
  return {{__ldcs(reinterpret_cast<const uint32_t*>(row) + chunk)},
          __ldg(rowIn(part.blockScales, part.scaleStrides) + chunk * kWidenChunk / kFp4Block)};
}

template <DType kFrom>
__device__ __forceinline__ uint4 widen(const Stored& stored, DType to) {
  uint32_t pairs[4] = {};
  float scale = ptx::kE4M3Shortfall;
  if constexpr (kFrom == DType::kE2M1) {
    ptx::widenE4M3(stored.scale, pairs);
    scale *= ptx::unpack<DType::kF16>(pairs[0], 0) * ptx::kE2M1Shortfall;
    ptx::widenE2M1(stored.words.x, pairs);
  } else if constexpr (kFrom == DType::kE4M3) {
    ptx::widenE4M3(stored.words.x, pairs);
    ptx::widenE4M3(stored.words.y, pairs + 2);
  }
  const auto value = [&](int n) -> float {
    if (kFrom == DType::kInt8) {
      return static_cast<int8_t>((n < 4 ? stored.words.x : stored.words.y) >> n % 4 * 8);
    }
    return scale * (kFrom == DType::kE2M1 ? ptx::unpack<DType::kF16>(pairs[n % 4], n / 4)
                                          : ptx::unpack<DType::kF16>(pairs[n / 2], n % 2));
  };
  const auto pair = [&](int n) {
    return kFrom != DType::kInt8 && to == DType::kBF16
               ? ptx::pack<DType::kBF16>(value(n), value(n + 1))
               : ptx::pack<DType::kF16>(value(n), value(n + 1));
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// A sequence that has no queries here needs no keys.
__device__ __forceinline__ int keysOf(const WidenParams& params, int batch) {
  if (params.buffers.kvOffsets != nullptr) return params.shape.kvLen;
  const Sequence sequence = sequenceOf(params.shape, params.buffers, batch);
  return sequence.qLen > 0 ? sequence.kvLen : 0;
}

// The whole warp calls this.
__device__ __forceinline__ int keysBefore(const WidenParams& params, int batch) {
  int keys = 0;
  for (int n = threadIdx.x % 32; n < batch; n += 32) keys += keysOf(params, n);
  return __reduce_add_sync(~0u, keys);
}

template <DType kFrom>
__device__ __forceinline__ void run(const WidenParams& params) {
  constexpr int kAtOnce = 4;  // chunks whose loads are in flight together
  // The last head goes first, so that the L2 cache is left with what attention reads first.
  const int block = gridDim.x - 1 - blockIdx.x;
  const int pair = params.tiles.divide(block), batch = params.heads.divide(pair);
  const int head = pair - batch * params.heads.value;
  const int firstKey = (block - pair * params.tiles.value) * kWidenKeys;
  const int keys = keysOf(params, batch);
  if (firstKey >= max(keys, 1)) return;
  int64_t firstRow = batch * params.copyRows.batch + head * params.copyRows.head + firstKey;
  if (params.kvOffsets != nullptr) {
    const int start = keysBefore(params, batch);
    firstRow += start;
    if ((head | firstKey | blockIdx.y | threadIdx.x) == 0) {
      if (batch == 0) params.kvOffsets[0] = 0;
      params.kvOffsets[batch + 1] = start + keys;
    }
  }

  const WidenPart& part = blockIdx.y == 0 ? params.v : params.k;
  const Paging& paging = params.shape.paging;
  const int32_t* table = params.buffers.pageTable;
  uint4* copy = static_cast<uint4*>(part.copy) + firstRow * part.chunks.value;
  const int count = min(keys - firstKey, kWidenKeys) * part.chunks.value;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kAtOnce * kWidenThreads) {
    Stored stored[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int index = min(first + n * kWidenThreads, count - 1);
      const int row = part.chunks.divide(index), key = firstKey + row;
      stored[n] = load<kFrom>(part, table != nullptr ? pageOf(paging, table, batch, key) : batch,
                              head, table != nullptr ? tokenInPage(paging, key) : key,
                              index - row * part.chunks.value);
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int index = first + n * kWidenThreads;
      if (index < count) copy[index] = widen<kFrom>(stored[n], params.to);
    }
  }
}

}  // namespace fmha

extern "C" __global__ void __launch_bounds__(fmha::kWidenThreads)
    FMHA_NAME(const __grid_constant__ fmha::WidenParams params) {
  using namespace fmha;
  ptx::awaitEarlierKernels();
  if (params.from == DType::kE4M3) return run<DType::kE4M3>(params);
  params.from == DType::kE2M1 ? run<DType::kE2M1>(params) : run<DType::kInt8>(params);
}
