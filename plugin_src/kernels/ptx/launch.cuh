// The start of a kernel.
#pragma once

#include <cstdint>

namespace fmha::ptx {

// The first read of each line of a kernel's argument takes hundreds of clocks. One warp would meet
// them one after another; here each takes `kLines` of them, side by side. The branch keeps the
// reads.
template <int kLines = 1>
__device__ __forceinline__ void warmArgument(const void* begin, const void* end, int warp) {
  constexpr int kLineWords = 16;
  const int* words = static_cast<const int*>(begin);
  const int last = static_cast<int>(static_cast<const int*>(end) - words) - 1;
  int mixed = 0;
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    mixed ^= words[min((warp * kLines + line) * kLineWords, last)];
  }
  if (mixed == INT32_MIN + 1) __nanosleep(1);
}

// Lets the next kernel start up while this one still waits for the one before it.
__device__ __forceinline__ void startNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For a hint that is read before awaitEarlierKernels(). The value may be out of date, and so it
// must not stay in L1.
__device__ __forceinline__ int32_t loadEarly(const int32_t* address) {
  int32_t value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

// Every thread calls this before it touches global memory. It also lets the next kernel start up,
// which waits in the same way. In an ordinary launch it does nothing.
__device__ __forceinline__ void awaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace fmha::ptx
