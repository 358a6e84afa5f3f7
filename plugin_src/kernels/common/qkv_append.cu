// FmhaKvAppend for a packed projection. It normalises and rotates each head of Q and K, gives out
// Q, and writes K and V into the cache. A thread takes eight values of one head, and asks for all
// that it needs at once, because a decoding step's time is that of waiting for memory.
#include "kernels/common/new_tokens.cuh"
#include "kernels/ptx/launch.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/narrow_floats.cuh"

namespace fmha {

using Chunk = float[kQkvChunk];

// Those from `first` on of a row of `size` floats, and zeros past its end.
__device__ __forceinline__ void loadFloats(const float* row, int first, int size, Chunk& x) {
#pragma unroll
  for (int i = 0; i < kQkvChunk; i += kRotaryMultiple) {
    float4 four{};
    if (first + i < size) four = __ldg(reinterpret_cast<const float4*>(row + first + i));
    x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
  }
}

__device__ __forceinline__ void unpack(uint4 words, DType type, Chunk& x) {
  const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
#pragma unroll
  for (int i = 0; i < kQkvChunk; ++i) {
    x[i] = type == DType::kBF16 ? ptx::unpack<DType::kBF16>(pairs[i / 2], i % 2)
                                : ptx::unpack<DType::kF16>(pairs[i / 2], i % 2);
  }
}

__device__ __forceinline__ uint4 pack(const Chunk& x, [[maybe_unused]] DType type) {
  const auto pair = [&](int i) {
#if __CUDA_ARCH__ >= 800
    if (type == DType::kBF16) return ptx::pack<DType::kBF16>(x[i], x[i + 1]);
#endif
    return ptx::pack<DType::kF16>(x[i], x[i + 1]);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// The factor of the RMS norm. The whole warp calls this.
__device__ __forceinline__ float inverseRms(const QkvAppendParams& params, const Chunk& x) {
  float sum = 0;
#pragma unroll
  for (const float value : x) sum = fmaf(value, value, sum);
  for (int distance = 1; distance < 1 << params.laneShift; distance *= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
  }
  return rsqrtf(sum / (params.q.chunks * kQkvChunk) + params.epsilon);
}

// Turns the first `size` values of a head, of which this lane has those from `first` on. The whole
// warp calls this.
__device__ __forceinline__ void rotate(bool interleaved, int first, int size, const Chunk& cos,
                                       const Chunk& sin, Chunk& x) {
  __shared__ float2 pairs[kAppendThreads * kQkvChunk / 2];
  float2* own = pairs + threadIdx.x * kQkvChunk / 2;
#pragma unroll
  for (int i = 0; i < kQkvChunk; i += 2) own[i / 2] = {x[i], x[i + 1]};
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kQkvChunk; i += 2) {
    const bool turns = first + i < size, leads = first + i < size / 2;
    const float2 far = own[i / 2 + (!turns ? 0 : leads ? size / 4 : -size / 4)];
    const float partners[] = {interleaved ? -x[i + 1]
                              : leads     ? -far.x
                                          : far.x,
                              interleaved ? x[i]
                              : leads     ? -far.y
                                          : far.y};
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      x[i + n] = turns ? fmaf(partners[n], sin[i + n], x[i + n] * cos[i + n]) : x[i + n];
    }
  }
}

__device__ __forceinline__ void run(const QkvAppendParams& params) {
  const AppendParams& append = params.append;
  const int token = params.blocksPerToken.divide(blockIdx.x);
  const int thread =
      (blockIdx.x - token * params.blocksPerToken.value) * kAppendThreads + threadIdx.x;
  const int slot = thread >> params.laneShift, chunk = thread - (slot << params.laneShift);
  const bool isQ = slot < params.qHeads, isV = slot >= params.qHeads + append.heads;
  const int head = slot - (isQ ? 0 : params.qHeads) - (isV ? append.heads : 0);
  const AppendPart& part = isQ ? params.q : isV ? append.v : append.k;
  const bool works = chunk < part.chunks && (!isV || head < append.heads);
  const float* weights = isQ ? params.qNorm : isV ? nullptr : params.kNorm;
  const int first = chunk * kQkvChunk, turned = isV ? 0 : params.rotarySize;
  const int batch = params.tokens.divide(token);
  const int64_t tableRow = int64_t{token} * params.rotarySize;
  Move move{batch, token - batch * append.tokens, 0, 0};
  const uint8_t* from = rowOf(part.tokens, part.from, move.fromBatch, head, move.fromToken);

  ptx::awaitEarlierKernels();
  // While all sequences decode, a token's number is that of its sequence.
  prefetchTable(append.paging, append.pageTable, append.qOffsets != nullptr ? token : batch,
                append.batch);
  const uint4 given = works && !params.wide ? reinterpret_cast<const uint4*>(from)[chunk] : uint4{};
  Chunk x, gains, cos, sin;
  loadFloats(reinterpret_cast<const float*>(from), first,
             works && params.wide ? part.chunks * kQkvChunk : 0, x);
  loadFloats(weights, first, weights != nullptr ? part.chunks * kQkvChunk : 0, gains);
  loadFloats(params.cos + tableRow, first, turned, cos);
  loadFloats(params.sin + tableRow, first, turned, sin);
  const float scale = part.deviceScale == nullptr ? part.scale : part.scale * *part.deviceScale;
  const bool placed = __all_sync(~0u, isQ) || findPlace(append, move);

  if (!params.wide) unpack(given, append.tokenType, x);
  if (params.qNorm != nullptr || params.kNorm != nullptr) {
    const float factor = inverseRms(params, x);
#pragma unroll
    for (int i = 0; i < kQkvChunk; ++i) x[i] *= weights != nullptr ? factor * gains[i] : 1;
  }
  if (params.rotarySize > 0) rotate(params.interleaved, first, turned, cos, sin, x);
  const uint4 result =
      params.wide || weights != nullptr || turned > 0 ? pack(x, append.tokenType) : given;

  if (!works || !(isQ || placed)) return;
  uint8_t* to = rowOf(part.cache, part.to, isQ ? move.fromBatch : move.toBatch, head,
                      isQ ? move.fromToken : move.toToken);
  if (isQ || append.cacheType == append.tokenType) {
    reinterpret_cast<uint4*>(to)[chunk] = result;
    return;
  }
  unpack(result, append.tokenType, x);
  const auto word = [&](int i) {
    return ptx::packE4M3(x[i] / scale, x[i + 1] / scale, x[i + 2] / scale, x[i + 3] / scale);
  };
  reinterpret_cast<uint2*>(to)[chunk] = {word(0), word(4)};
}

}  // namespace fmha

extern "C" __global__ void __launch_bounds__(fmha::kAppendThreads, 3)
    FMHA_NAME(const __grid_constant__ fmha::QkvAppendParams params) {
  using namespace fmha;
  ptx::startNextKernel();
  ptx::warmArgument(&params, &params + 1, threadIdx.x / 32);
  run(params);
}
