// The online softmax of the wide kernel, in the layout of common/mask.cuh.
#pragma once

#include <type_traits>

#include "kernels/common/softmax.cuh"
#include "kernels/decode/output.cuh"
#include "kernels/ptx/narrow_floats.cuh"
#include "kernels/ptx/widening.cuh"

namespace fmha::decode {

// Gives P as stmatrix takes it: word 2 * chunk + half is of a row's chunk of 16 bytes.
class HalfSoftmax {
 public:
  static constexpr int kWords = kKeys / 4;

  __device__ __forceinline__ void update(float (&scores)[kKeys / 2], float scaleLog2,
                                         uint32_t (&words)[kWords], float (&rescale)[2]) {
    softmax_.update(scores, scaleLog2, kAllWords, rescale);
#pragma unroll
    for (int n = 0; n < kWords; ++n) words[n] = ptx::pack<kType>(scores[2 * n], scores[2 * n + 1]);
  }

  // The score of a probability of 1, and this lane's sum of probabilities.
  __device__ __forceinline__ float2 statistics(int half) const {
    auto softmax = softmax_;
    if constexpr (kRemovesGain) softmax.removeGain();
    return {softmax.maximum[half] * (kTile.scoreMod ? 1.f : ptx::kLn2), softmax.sum[half]};
  }

 private:
  Softmax<kTile.scoreMod, gainOf(kType)> softmax_;
};

// FP8 has little range, so each KV tile's probabilities are relative to its own maximum,
// and the sums so far follow that. A probability is then rounded alike however many keys come
// before it, and however they are split.
class Fp8Softmax {
 public:
  static constexpr int kWords = kKeys / 8;

  __device__ __forceinline__ void update(float (&scores)[kKeys / 2], float scaleLog2,
                                         uint32_t (&words)[kWords], float (&rescale)[2]) {
    Softmax<kTile.scoreMod> own{{highest_[0] - kDeepest, highest_[1] - kDeepest}};
    own.update(scores, scaleLog2, kAllWords, rescale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float base = own.maximum[half];
      rescale[half] = base == -ptx::kInfinity ? 0 : ptx::exp2((base_[half] - base) * own.kToLog2);
      base_[half] = base;
      highest_[half] = fmaxf(highest_[half], base);
      uint32_t sum = 0;
#pragma unroll
      for (int n = half; n < kWords; n += 2) {
        const float* four = scores + n / 2 * 8 + half * 2;
        words[n] =
            ptx::packE4M3(four[0] * kGain, four[1] * kGain, four[4] * kGain, four[5] * kGain);
        uint32_t rounded[2];
        ptx::widenE4M3(words[n], rounded);
        const uint32_t both = ptx::addHalves(rounded[0], rounded[1]);
        sum = n == half ? both : ptx::addHalves(sum, both);
      }
      sum_[half] = fmaf(sum_[half], rescale[half],
                        ptx::unpack<DType::kF16>(sum, 0) + ptx::unpack<DType::kF16>(sum, 1));
    }
  }

  __device__ __forceinline__ float2 statistics(int half) const {
    return {base_[half] * (kTile.scoreMod ? 1.f : ptx::kLn2), sum_[half] / kGain};
  }

 private:
  static constexpr float kGain = kFp8ProbGain;
  static constexpr float kDeepest = 32;  // below the highest score, so that the sums stay finite

  float base_[2] = {-ptx::kInfinity, -ptx::kInfinity};
  float highest_[2] = {-ptx::kInfinity, -ptx::kInfinity};
  float sum_[2] = {};
};

using WideSoftmax = std::conditional_t<kIsFp8, Fp8Softmax, HalfSoftmax>;

}  // namespace fmha::decode
