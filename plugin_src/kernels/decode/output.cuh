// Writes finished rows, in the type that the problem asks for.
#pragma once

#include "kernels/decode/cache.cuh"
#include "kernels/ptx/narrow_floats.cuh"

namespace fmha::decode {

// FP8 probabilities, and so the partial sums of V, are this much too large.
constexpr float kFp8ProbGain = 256;

// The wide kernel's FP16 probabilities have a gain, and over a quantised cache it may write BF16.
constexpr bool kRemovesGain = kIsQuantised && kType == DType::kF16;

__device__ __forceinline__ DType outTypeOf(const Params& params) {
  return kIsQuantised ? params.shape.outType : kType;
}

__device__ __forceinline__ float outScaleOf(const Params& params) {
  if (!kIsQuantised) return 1;
  return scaleOf(params.shape.outScale, params.buffers.scales.v, params.buffers.scales.out) *
         (kIsFp8 ? 1 / kFp8ProbGain : kShortfall);
}

class OutputRow {
 public:
  __device__ __forceinline__ OutputRow(const Params& params, const Segment& segment, Query query)
      : type_(outTypeOf(params)),
        values_(static_cast<char*>(params.buffers.out) +
                offsetOf(params.shape.out, segment, query) * sizeOf(type_)),
        scales_(params.buffers.scales.outBlocks +
                offsetOf(params.shape.blocks.out, segment, query)) {}

  // Four columns. Four neighbouring lanes write 16 neighbouring columns together.
  __device__ __forceinline__ void store(uint32_t column, float4 v) const {
    if (type_ == DType::kF16) return storeHalves<DType::kF16>(column, v);
    if (type_ == DType::kBF16) return storeHalves<DType::kBF16>(column, v);
    if (type_ == DType::kE2M1) return storeFp4(column, v);
    *reinterpret_cast<uint32_t*>(values_ + column) = ptx::packE4M3(v.x, v.y, v.z, v.w);
  }

 private:
  template <DType kHalf>
  __device__ __forceinline__ void storeHalves(uint32_t column, float4 v) const {
    *reinterpret_cast<uint2*>(values_ + column * 2) = {ptx::pack<kHalf>(v.x, v.y),
                                                       ptx::pack<kHalf>(v.z, v.w)};
  }

  __device__ __forceinline__ void storeFp4(uint32_t column, float4 v) const {
    const uint32_t neighbours = 0xfu << (threadIdx.x & 28);
    float largest =
        ptx::largerMagnitude(ptx::largerMagnitude(v.x, v.y), ptx::largerMagnitude(v.z, v.w));
    largest = ptx::largerMagnitude(largest, __shfl_xor_sync(neighbours, largest, 1));
    largest = ptx::largerMagnitude(largest, __shfl_xor_sync(neighbours, largest, 2));
    const auto scale = ptx::Fp4Scale::of(largest);
    *reinterpret_cast<uint16_t*>(values_ + column / 2) =
        ptx::packE2M1(scale.divide(v.x), scale.divide(v.y)) |
        ptx::packE2M1(scale.divide(v.z), scale.divide(v.w)) << 8;
    if (column % kFp4Block == 0) scales_[column / kFp4Block] = scale.code;
  }

  DType type_;
  char* values_;
  uint8_t* scales_;
};

}  // namespace fmha::decode
