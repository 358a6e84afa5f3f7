// Quantises Q, K and V on the fly; config.h has the order of the blocks. There is no main loop, and
// all warps do the same: a block loads one tile into registers (patch.cuh), and then does one job.
//
// clang-format off
//   Job       Waits for      Does
//   survey K  nothing        sums its columns                          survey.cuh
//   survey V  nothing        finds its columns' largest magnitudes     survey.cuh
//   store Q   nothing        INT8, with scales by token
//   store K   K's survey     subtracts the means; INT8, with scales by token
//   store V   V's survey     E4M3, with scales by column; transposed
// clang-format on
#include "kernels/ptx/launch.cuh"
#include "kernels/ptx/narrow_floats.cuh"
#include "kernels/quantise/survey.cuh"

namespace fmha::quantise {

// The padding spreads the threads that read a row each over the banks.
constexpr int kRowPitch = kAcross + 1;

struct Shared {
  alignas(16) float scratch[kRows * kRowPitch];
  alignas(16) Scale scales[kRows > kColumns ? kRows : kColumns];
  alignas(16) float means[kColumns];
  float ofWarps[kTile.warps];
  uint32_t item;
  Work work;  // for after the loads, whose values leave it no registers
};

// All threads call it. The first kCount bring a magnitude each, and each 2^shift of those share a
// scale, which goes to `shared` for each, and to `stored` if that is given and they begin below
// `present`.
template <int kCount>
__device__ __forceinline__ void shareScales(float magnitude, int shift, float range, float* stored,
                                            int present, Shared& shared) {
  const int index = threadIdx.x, size = min(1 << shift, kCount);
  if (index < kCount) {
#pragma unroll 1
    for (int distance = 1; distance < min(size, 32); distance *= 2) {
      magnitude = ptx::largerMagnitude(magnitude, __shfl_xor_sync(~0u, magnitude, distance));
    }
  }
  if (size > 32) {
    if (index % 32 == 0) shared.ofWarps[index / 32] = magnitude;
    __syncthreads();
#pragma unroll 1
    for (int distance = 1; distance < size / 32; ++distance) {
      magnitude = ptx::largerMagnitude(magnitude, shared.ofWarps[index / 32 ^ distance]);
    }
  }
  if (index < kCount) {
    const Scale scale = shared.scales[index] = Scale::of(magnitude, range);
    if (stored != nullptr && index < present && (index & (size - 1)) == 0) {
      stored[index >> shift] = scale.value;
    }
  }
  __syncthreads();
}

// The scales of one head, of an operand that has `count` tokens or columns.
__device__ __forceinline__ float* scalesOf(const Operand& operand, const Work& work, int count) {
  const int blocks = ((count - 1) >> operand.shift) + 1;
  return operand.scales + (int64_t{work.batch} * operand.heads + work.head) * blocks;
}

// `valueAt(i, j)` is an entry of the patch, and `largestOf(i)` the largest magnitude of a row.
template <typename ValueAt, typename LargestOf>
__device__ __forceinline__ void storeInt8(const Operand& operand, Patch& patch, Shared& shared,
                                          ValueAt valueAt, LargestOf largestOf) {
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    shared.scratch[(patch.row + i) * kRowPitch + patch.column / kPatch] = largestOf(i);
  }
  __syncthreads();
  float largest = 0;
  if (threadIdx.x < kRows) {
#pragma unroll
    for (int n = 0; n < kAcross; ++n) {
      largest = ptx::largerMagnitude(largest, shared.scratch[threadIdx.x * kRowPitch + n]);
    }
  }
  patch.forgetValues();
  const Work& work = shared.work;
  const int first = work.tile * kRows;
  shareScales<kRows>(largest, operand.shift, kLargestInt8,
                     scalesOf(operand, work, operand.tokens) + (first >> operand.shift),
                     operand.tokens - first, shared);
  patch.store(operand, work, [&](int i) {
    const Scale scale = shared.scales[patch.row + i];
    const auto word = [&](int first) {
      return scale.fourBytes([&](int j) { return valueAt(i, first + j); });
    };
    return i < patch.counted ? uint2{word(0), word(4)} : uint2{};
  });
}

__device__ __forceinline__ void storeK(const Params& params, const Work& work, Patch& patch,
                                       int length, Shared& shared) {
  if (threadIdx.x < kColumns) {
    shared.means[threadIdx.x] =
        params.centres ? Survey(params, work).awaitColumn(threadIdx.x) / max(length, 1) : 0;
  }
  __syncthreads();
  const auto centred = [&](int i, int j) {
    return patch.at(i, j) - shared.means[patch.column + j];
  };
  storeInt8(params.operands[kK], patch, shared, centred, [&](int i) {
    float largest = centred(i, 0);
#pragma unroll
    for (int j = 1; j < kPatch; ++j) largest = ptx::largerMagnitude(largest, centred(i, j));
    return i < patch.counted ? largest : 0;
  });
}

__device__ __forceinline__ void storeV(const Params& params, const Work& work, int length,
                                       Shared& shared) {
  const Operand& v = params.operands[kV];
  PatchIn<TransposedOrder> patch;
  patch.load<true>(v, work, length);
  const float largest = threadIdx.x < kColumns ? Survey(params, work).awaitColumn(threadIdx.x) : 0;
  shareScales<kColumns>(largest, v.shift, ptx::kLargestE4M3,
                        work.tile == 0 ? scalesOf(v, work, v.size) : nullptr, v.size, shared);
  const auto at = [&](int i, int j) {
    return shared.scales[patch.column + j].divide(patch.at(i, j));
  };
  const auto pack = [](auto x) {
    return uint2{ptx::packE4M3(x(0), x(1), x(2), x(3)), ptx::packE4M3(x(4), x(5), x(6), x(7))};
  };
  patch.forgetValues();
  if (shared.work.tile * kRows + patch.row < (v.tokens & -kTransposedKeys)) {
    patch.storeTransposed(v, shared.work,
                          [&](int j) { return pack([&](int i) { return at(i, j); }); });
  } else {
    patch.store(v, shared.work, [&](int i) { return pack([&](int j) { return at(i, j); }); });
  }
}

__device__ __forceinline__ void run(const Params& params) {
  __shared__ Shared shared;
  ptx::awaitEarlierKernels();
  if (threadIdx.x == 0) shared.item = atomicInc(params.draws, gridDim.x - 1);
  // Blocks start nearly in order, so some block is about to draw the item of this one's index.
  prefetch(params, workOf(params, blockIdx.x));
  __syncthreads();
  const Work work = workOf(params, __shfl_sync(~0u, shared.item, 0));
  if (threadIdx.x == 0) shared.work = work;
  const Operand& operand = params.operands[work.part];
  const int length = lengthOf(params, work);
  Patch patch;
  if (work.surveys) {
    if (work.part == kK && !params.centres) return;
    patch.load<false>(operand, work, length);
    const Survey survey(params, work);
    return work.part == kK ? survey.add<kK>(patch, work.tile, shared.scratch)
                           : survey.add<kV>(patch, work.tile, shared.scratch);
  }
  if (work.part == kV) {
    storeV(params, work, length, shared);
    return retire(params);
  }
  patch.load<true>(operand, work, length);
  if (work.part == kQ) {
    return storeInt8(
        operand, patch, shared, [&](int i, int j) { return patch.at(i, j); },
        [&](int i) { return patch.largestOfRow(i); });
  }
  storeK(params, work, patch, length, shared);
  retire(params);
}

}  // namespace fmha::quantise

extern "C" __global__ void __launch_bounds__(fmha::quantise::kThreads,
                                             fmha::quantise::kResidentThreads /
                                                 fmha::quantise::kThreads)
    FMHA_NAME(const __grid_constant__ fmha::quantise::Params params) {
  fmha::quantise::run(params);
}
