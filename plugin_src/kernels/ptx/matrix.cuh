// Shared memory by its 32-bit address, and 8 x 8 matrices of 16-bit values in and out of it.
// For the matrices, lane n gives the address of row n % 8 of matrix n / 8.
#pragma once

#include <cstdint>

namespace fmha::ptx {

__device__ __forceinline__ uint32_t sharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void loadMatrices(uint32_t (&values)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(values[0]), "=r"(values[1]), "=r"(values[2]), "=r"(values[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void loadMatricesTransposed(uint32_t (&values)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(values[0]), "=r"(values[1]), "=r"(values[2]), "=r"(values[3])
               : "r"(address)
               : "memory");
}

// Of one matrix in registers.
__device__ __forceinline__ uint32_t transposeMatrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ void storeMatrices(uint32_t address, const uint32_t (&values)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3])
               : "memory");
}
#endif

}  // namespace fmha::ptx
