// Warp-level matrix products on one 16 x 8 accumulator tile, 32 bytes deep. Turing has only the
// shallower shapes, so it takes two or four instructions on the same fragments.
#pragma once

#include <cstdint>

#include "kernels/ptx/dtype.h"

namespace fmha::ptx {

#define FMHA_MMA_DEEP(shapeAndTypes, constraint)                               \
  asm("mma.sync.aligned." shapeAndTypes                                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
      : constraint(c[0]), constraint(c[1]), constraint(c[2]), constraint(c[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// c[0..3] += a x b for FP16 or BF16 operands.
template <DType kType>
__device__ __forceinline__ void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kType == DType::kF16) {
    FMHA_MMA_DEEP("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    FMHA_MMA_DEEP("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
#else
  static_assert(kType == DType::kF16, "BF16 needs SM 80");
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

#define FMHA_MMA_SHALLOW(types)                                                    \
  asm("mma.sync.aligned.m8n8k16.row.col." types " {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(c[part % 2 * 2]), "+r"(c[part % 2 * 2 + 1])                           \
      : "r"(a[part]), "r"(part < 2 ? b0 : b1))

// c += a x b for 8-bit operands; b is signed.
template <bool kSignedA>
__device__ __forceinline__ void mmaInt8(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                        uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kSignedA) {
    FMHA_MMA_DEEP("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else {
    FMHA_MMA_DEEP("m16n8k32.row.col.s32.u8.s8.s32", "+r");
  }
#else
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    if constexpr (kSignedA) {
      FMHA_MMA_SHALLOW("s32.s8.s8.s32");
    } else {
      FMHA_MMA_SHALLOW("s32.u8.s8.s32");
    }
  }
#endif
}

#undef FMHA_MMA_DEEP
#undef FMHA_MMA_SHALLOW

}  // namespace fmha::ptx
