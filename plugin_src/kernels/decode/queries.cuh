// Eight rows of Q as the second operand of the narrow kernel's K x Q'. Lane n holds a quarter of
// row n / 4, in the order that slab.cuh gives K's columns.
#pragma once

#include "kernels/decode/slab.cuh"

namespace fmha::decode {

class QueryOctet {
 public:
  __device__ __forceinline__ void load(const Params& params, int64_t offset) {
    const int first = threadIdx.x % 4 * 2 * kSpread;
    const bool isFp8 = kSpread == 2 && params.qType == DType::kE4M3;
    const char* from =
        static_cast<const char*>(params.buffers.q) + (offset + first) * (isFp8 ? 1 : 2);
#pragma unroll
    for (int n = 0; n < kPairs; n += kSpread) {
      Chunk chunk{};
      if (n * 8 < params.shape.headSize) {
        if (isFp8) {
          chunk.pairs[0] = __ldg(reinterpret_cast<const uint32_t*>(from + n * 8));
        } else {
          chunk = *reinterpret_cast<const Chunk*>(from + n * 16);
        }
      }
#pragma unroll
      for (int i = 0; i < kSpread; ++i) pairs_[n + i] = chunk.pairs[i];
    }
  }

  // To FP16, for a quantised cache. Returns the factor that this lane's row then lacks.
  __device__ __forceinline__ float convert(DType type) {
    float lacking = 1;
    if (type == DType::kBF16) {
      lacking = convertBf16();
    } else if (kSpread == 2 && type == DType::kE4M3) {
#pragma unroll
      for (int n = 0; n < kPairs; n += 2) ptx::widenE4M3(pairs_[n], pairs_ + n);
      lacking = ptx::kE4M3Shortfall;
    }
    if constexpr (kIsFp4) {
#pragma unroll
      for (int n = 0; n < kPairs; n += 4) {
        const uint32_t old[4] = {pairs_[n], pairs_[n + 1], pairs_[n + 2], pairs_[n + 3]};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs_[n + i] = __byte_perm(old[i / 2], old[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
        }
      }
    }
    return lacking;
  }

  __device__ __forceinline__ uint32_t operator[](int n) const { return pairs_[n]; }

 private:
  static constexpr int kPairs = kTile.headSize / 8;

  struct alignas(4 * kSpread) Chunk {
    uint32_t pairs[kSpread];
  };

  // A power of two takes the row's largest value to the top of FP16's range. So nothing overflows,
  // and every value of at least 2^-32 times the largest stays exact.
  __device__ __forceinline__ float convertBf16() {
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t pair : pairs_) largest = max(max(largest, pair << 1), pair << 17);
    largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = max(largest, __shfl_xor_sync(~0u, largest, 2));
    const int exponent = max(static_cast<int>(largest >> 24) - 15, 1);  // with FP32's bias
    const float factor = __int_as_float((254 - exponent) << 23);
#pragma unroll
    for (uint32_t& pair : pairs_) {
      pair = ptx::pack<DType::kF16>(ptx::unpack<DType::kBF16>(pair, 0) * factor,
                                    ptx::unpack<DType::kBF16>(pair, 1) * factor);
    }
    return __int_as_float(exponent << 23);
  }

  uint32_t pairs_[kPairs];
};

}  // namespace fmha::decode
