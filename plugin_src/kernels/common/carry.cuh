// Two-level accumulation for long rows.
//
// The tensor cores cut each product to 25 bits below the accumulator's exponent, towards zero. Over
// n keys that loses up to n x 2^-26 of the accumulator: 2e-3 for 131,072 keys after a dominant one.
// So after each interval of keys a thread adds its result to a carry in local memory, in ordinary
// FP32, and starts its softmax afresh. Rows no longer than the interval never touch the carry.
#pragma once

#include <cfloat>

#include "kernels/common/mask.cuh"

namespace fmha {

// A lane's two rows, in the layout of mask.cuh. A row's `output` and `sum` are those of the
// probabilities 2^((score - reference) x toLog2). It must be a variable of its own: as a member it
// would take the whole object to local memory.
template <int kCount>
class Carry {
 public:
  // Adds a result to the carry, which is undefined unless `isFilled`. Leaves zeros in the output
  // and the sums.
  __device__ __forceinline__ void take(bool isFilled, float (&output)[kCount],
                                       const float* reference, float* sum, float toLog2) {
    float4* quads = quads_ + unknownZero();
    const float4 old = isFilled ? quads[kCount / 4] : float4{-ptx::kInfinity, -ptx::kInfinity};
    float highest[2], total[2], earlier[2], later[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      highest[half] = fmaxf(half ? old.y : old.x, reference[half]);
      const float top = fmaxf(highest[half], -FLT_MAX);
      earlier[half] = ptx::exp2(((half ? old.y : old.x) - top) * toLog2);
      later[half] = ptx::exp2((reference[half] - top) * toLog2);
      total[half] = fmaf(half ? old.w : old.z, earlier[half], sum[half] * later[half]);
      sum[half] = 0;
    }
    quads[kCount / 4] = {highest[0], highest[1], total[0], total[1]};
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      __syncwarp();  // or ptxas starts more loads than there are registers for
      const float4 quad = isFilled ? quads[first / 4] : float4{};
      float values[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = fmaf(output[first + i], later[halfOf(i)], values[i] * earlier[halfOf(i)]);
        output[first + i] = 0;
      }
      quads[first / 4] = {values[0], values[1], values[2], values[3]};
    }
  }

  // The total of all that it has taken.
  __device__ __forceinline__ void give(float (&output)[kCount], float* reference,
                                       float* sum) const {
    const float4* quads = quads_ + unknownZero();
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 quad = quads[i / 4];
      output[i] = quad.x, output[i + 1] = quad.y, output[i + 2] = quad.z, output[i + 3] = quad.w;
    }
    const float4 state = quads[kCount / 4];
    reference[0] = state.x, reference[1] = state.y, sum[0] = state.z, sum[1] = state.w;
  }

 private:
  // Grids have no third axis. An index that the compiler cannot know keeps the carry out of
  // registers.
  static __device__ __forceinline__ uint32_t unknownZero() {
    uint32_t zero;
    asm volatile("mov.u32 %0, %%ctaid.z;" : "=r"(zero));
    return zero;
  }

  float4 quads_[kCount / 4 + 1];
};

}  // namespace fmha
