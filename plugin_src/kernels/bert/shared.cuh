// How Q, K and V lie in shared memory: row after row, with each row's 16-byte chunks permuted so
// that one column of eight rows meets no bank twice.
#pragma once

#include "kernels/bert/traits.cuh"
#include "kernels/ptx/matrix.cuh"

namespace fmha::bert {

constexpr int kRowBytes = kGeometry.rowBytes;
constexpr int kBankBytes = 128;
// Chunks change places within spans of this width.
constexpr int kSpanBytes = kRowBytes % kBankBytes == 0 ? kBankBytes : kRowBytes & -kRowBytes;

extern __shared__ __align__(kBankBytes) unsigned char sharedMemory[];

template <typename T>
__device__ __forceinline__ T& sharedAt(int offset) {
  return *reinterpret_cast<T*>(sharedMemory + offset);
}

__device__ __forceinline__ uint32_t sharedAddress(int offset) {
  return ptx::sharedAddress(sharedMemory) + offset;
}

// The offset of a byte in a tile. The pattern repeats every eight rows.
__device__ __forceinline__ uint32_t placeOf(uint32_t row, uint32_t column) {
  return row * kRowBytes + (column ^ (row % 8 / (kBankBytes / kSpanBytes) * kChunkBytes));
}

// Moves a place, or its address, by a multiple of eight rows and by `columns` bytes. The bits of
// `columns` below kSpanBytes must be clear in the place's own column.
__device__ __forceinline__ uint32_t moved(uint32_t place, int rows, int columns) {
  return (place ^ columns % kSpanBytes) + (rows * kRowBytes + columns / kSpanBytes * kSpanBytes);
}

}  // namespace fmha::bert
