// FmhaKvAppend: a block copies or quantises one new token of K and V, all heads, into the cache.
#include "kernels/common/new_tokens.cuh"
#include "kernels/ptx/launch.cuh"
#include "kernels/ptx/narrow_floats.cuh"

namespace fmha {

using Chunk = float[kAppendChunk];

__device__ __forceinline__ void loadChunk(const uint4* from, DType type, float scale, Chunk& x) {
  const uint4 low = from[0], high = from[1];
  const uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < kAppendChunk; ++i) {
    const float value = type == DType::kBF16 ? ptx::unpack<DType::kBF16>(pairs[i / 2], i % 2)
                                             : ptx::unpack<DType::kF16>(pairs[i / 2], i % 2);
    x[i] = value / scale;
  }
}

__device__ __forceinline__ uint4 toE4M3(const Chunk& x) {
  const auto word = [&](int i) { return ptx::packE4M3(x[i], x[i + 1], x[i + 2], x[i + 3]); };
  return {word(0), word(4), word(8), word(12)};
}

__device__ __forceinline__ uint2 toE2M1(const Chunk& x, uint8_t& blockScale) {
  float largest = 0;
#pragma unroll
  for (const float value : x) largest = ptx::largerMagnitude(largest, value);
  const auto scale = ptx::Fp4Scale::of(largest);
  blockScale = scale.code;
  uint32_t words[2] = {};
  if (!(scale.value > 0)) return {};
#pragma unroll
  for (int i = 0; i < kAppendChunk; i += 2) {
    words[i / 8] |= ptx::packE2M1(x[i] / scale.value, x[i + 1] / scale.value) << i % 8 * 4;
  }
  return {words[0], words[1]};
}

__device__ __forceinline__ void writeChunk(const AppendParams& params, const AppendPart& part,
                                           const Move& move, int head, int chunk) {
  const auto* from = reinterpret_cast<const uint4*>(
      rowOf(part.tokens, part.from, move.fromBatch, head, move.fromToken));
  uint8_t* to = rowOf(part.cache, part.to, move.toBatch, head, move.toToken);
  if (params.tokenType == params.cacheType) {
    reinterpret_cast<uint4*>(to)[chunk] = from[chunk];
    return;
  }
  Chunk x;
  const float scale = part.deviceScale == nullptr ? part.scale : part.scale * *part.deviceScale;
  loadChunk(from + 2 * chunk, params.tokenType, scale, x);
  if (params.cacheType == DType::kE4M3) {
    reinterpret_cast<uint4*>(to)[chunk] = toE4M3(x);
  } else {
    uint8_t* scales = rowOf(part.blockScales, part.toScales, move.toBatch, head, move.toToken);
    reinterpret_cast<uint2*>(to)[chunk] = toE2M1(x, scales[chunk]);
  }
}

}  // namespace fmha

extern "C" __global__ void __launch_bounds__(fmha::kAppendThreads)
    FMHA_NAME(const __grid_constant__ fmha::AppendParams params) {
  using namespace fmha;
  ptx::awaitEarlierKernels();
  const int chunks = params.k.chunks + params.v.chunks;
  for (int64_t index = blockIdx.x; index < newTokensOf(params); index += gridDim.x) {
    Move move{static_cast<int>(index / params.tokens), static_cast<int>(index % params.tokens)};
    if (!findPlace(params, move)) continue;
#pragma unroll 1
    for (int item = threadIdx.x; item < params.heads * chunks; item += kAppendThreads) {
      const int chunk = item % chunks;
      const bool isKey = chunk < params.k.chunks;
      writeChunk(params, isKey ? params.k : params.v, move, item / chunks,
                 isKey ? chunk : chunk - params.k.chunks);
    }
  }
}
