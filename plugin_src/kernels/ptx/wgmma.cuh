// Warpgroup matrix products: 64 rows, 2 x kCount columns, 16 deep, summed in FP32.
#pragma once

#include "kernels/ptx/dtype.h"

namespace fmha::ptx {

// d (+)= A x B', with the summed axis contiguous in both. 8-bit types are 32 deep and allow no
// other order. With INT8, d holds integers. With E4M3, its sums keep only 14 bits.
template <DType kType, int kCount>
__device__ void wgmmaShared(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulate);

// The same for INT8, with bytes that have no sign.
template <DType kType, int kCount>
__device__ void wgmmaUnsigned(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulate);

// d (+)= A x B, with A in four registers, and B's rows (its columns' axis) contiguous.
template <DType kType, int kCount>
__device__ void wgmmaRegisters(float (&d)[kCount], const uint32_t* a, uint64_t b, bool accumulate);

// The first with B as in the second, and the second with B as in the first.
template <DType kType, int kCount>
__device__ void wgmmaSharedByValues(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulate);
template <DType kType, int kCount>
__device__ void wgmmaRegistersByKeys(float (&d)[kCount], const uint32_t* a, uint64_t b,
                                     bool accumulate);

#include "wgmma_widths.inc"  // written by cubins/wgmma.py

// Both arguments are in units of 16 bytes; `panelStride` counts only if the product spans panels.
__device__ constexpr uint32_t matrixAt(uint32_t address, uint32_t panelStride = 1) {
  return address + (panelStride << 16);
}

// Describes a matrixAt() in shared memory that is stored as panels of swizzled rows of kRowBytes.
template <int kRowBytes>
__device__ __forceinline__ uint64_t matrixDescriptor(uint32_t matrix) {
  static_assert(kRowBytes == 128 || kRowBytes == 64);
  constexpr uint32_t kHigh = 8 * kRowBytes / 16 | (kRowBytes == 128 ? 1u : 2u) << 30;
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(matrix), "n"(kHigh));
  return descriptor;
}

// Describes a matrix of any size that repeats the 128 bytes at this address, in units of 16 bytes.
__device__ __forceinline__ uint64_t constantMatrix(uint32_t address) { return address; }

__device__ __forceinline__ void wgmmaFence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

}  // namespace fmha::ptx
