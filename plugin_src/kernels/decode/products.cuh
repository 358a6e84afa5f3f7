// P x V in the wide kernel: what one of its two PV warpgroups sums, for half of V's columns.
#pragma once

#include <type_traits>

#include "kernels/common/softmax.cuh"
#include "kernels/decode/merge.cuh"
#include "kernels/decode/pipeline.cuh"

namespace fmha::decode {

constexpr int kOwnColumns = kTile.vHeadSize / 2;
static_assert(kOwnColumns % kPanel == 0);

// In 16 bits, with both operands in shared memory.
template <DType kOperand>
class PlainProduct {
 public:
  // `v` is the first of the warpgroup's panels.
  __device__ __forceinline__ void add(Stage state, uint32_t v, int warp) {
    const float2 rescale = control().rescale[state.stage][warp * 8 + ptx::laneNow() / 4];
    if (__any_sync(~0u, rescale.x != 1 || rescale.y != 1)) {
#pragma unroll
      for (int i = 0; i < kOwnColumns / 2; ++i) sums_[i] *= halfOf(i) ? rescale.y : rescale.x;
    }
    ptx::pin(sums_);
    ptx::wgmmaFence();
#pragma unroll
    for (int key = 0; key < kKeys; key += kDepth) {
      ptx::wgmmaSharedByValues<kOperand>(
          sums_, describe<kKGroupBytes>(state.data(), kProbsOffset + key * 2),
          describe<kVGroupBytes>(v, key / kPageUnit * kVGroupBytes), true);
    }
    ptx::wgmmaCommit();
  }

  // Until the stage is no longer read.
  __device__ __forceinline__ void await() {
    ptx::wgmmaWait<0>();
    ptx::pin(sums_);
  }

  // As partial rows; `to` is the warpgroup's first column in the first.
  __device__ __forceinline__ void store(float* to, int warp, int rows) const {
    if (warp * 16 >= rows) return;
    const int lane = ptx::laneNow();
    to += (warp * 16 + lane / 4) * kPartialPitch + lane % 4 * 2;
    constexpr float kFactor = kRemovesGain ? 1.f / (1 << gainOf(kType)) : 1;
#pragma unroll
    for (int i = 0; i < kOwnColumns / 2; i += 2) {
      *reinterpret_cast<float2*>(to + halfOf(i) * 8 * kPartialPitch + columnOf(i)) = {
          sums_[i] * kFactor, sums_[i + 1] * kFactor};
    }
  }

 private:
  float sums_[kOwnColumns / 2] = {};
};

// In FP8, whose operands cannot be read transposed. So this is V' x P', and V is transposed on its
// way into registers. There, of each 16 keys, lane n has 2 * (n % 4), the next, and those 8 further
// on: the order in which the QK warps hold them. Its two rows are the columns 2 * (n / 4) and the
// next. The tensor cores keep few bits of a sum, so each KV tile's is added to the total in FP32.
class TransposedProduct {
 public:
  __device__ __forceinline__ void add(Stage state, uint32_t v, int warp) {
    const int lane = ptx::laneNow();
    v += lane / 8 * kVGroupBytes + placeInPanel(lane % 8, warp);
    const auto* rescale =
        reinterpret_cast<const float4*>(control().rescale[state.stage]) + lane % 4;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      uint32_t values[kKeys / 8];
#pragma unroll
      for (int n = 0; n < kKeys / 8; n += 4) {
        uint32_t mixed[4];
        ptx::loadMatricesTransposed(mixed, v + panel * kPanelBytes + n * kVGroupBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[n + i] = __byte_perm(mixed[i & 2], mixed[i | 1], i % 2 ? 0x7531 : 0x6420);
        }
      }
      float product[kRows / 2];
      ptx::pin(values);
      ptx::wgmmaFence();
#pragma unroll
      for (int key = 0; key < kKeys; key += 32) {
        ptx::wgmmaRegistersByKeys<DType::kE4M3>(
            product, values + key / 8, describe<kKGroupBytes>(state.data(), kProbsOffset + key),
            key > 0);
      }
      ptx::wgmmaCommit();
      ptx::wgmmaWait<0>();
      ptx::pin(product);
#pragma unroll
      for (int first = 0; first < kRows / 2; first += 8) {
        const float4 four = rescale[first / 2];
        const float factors[2][2] = {{four.x, four.z}, {four.y, four.w}};
#pragma unroll
        for (int i = first; i < first + 8; ++i) {
          sums_[panel][i] = fmaf(sums_[panel][i], factors[i / 4 % 2][i % 2], product[i]);
        }
      }
      ptx::pin(sums_[panel]);
    }
  }

  __device__ __forceinline__ void await() {}

  __device__ __forceinline__ void store(float* to, int warp, int rows) const {
    const int lane = ptx::laneNow();
    to += lane % 4 * 2 * kPartialPitch + warp * 16 + lane / 4 * 2;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      if (halfOf(i) == 1 || i / 8 * 16 >= rows) continue;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        *reinterpret_cast<float2*>(to + columnOf(i) * kPartialPitch + panel * kPanel) = {
            sums_[panel][i], sums_[panel][i + 2]};
      }
    }
  }

 private:
  static constexpr int kPanels = kOwnColumns / kPanel;

  float sums_[kPanels][kRows / 2] = {};
};

using Product = std::conditional_t<kIsFp8, TransposedProduct, PlainProduct<kType>>;

}  // namespace fmha::decode
