// Brings a quantised latent cache into the wide kernel's 16-bit stages. A lane has 16 columns of
// one key in each panel. They are copied into the row that they will fill, and widened in place.
#pragma once

#include "kernels/decode/cache.cuh"
#include "kernels/decode/pipeline.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace fmha::decode {

class Widener {
 public:
  // For the group of keys at this address.
  __device__ __forceinline__ explicit Widener(uint32_t group)
      : lane_(ptx::laneNow()), group_(group) {}

  // Keys past the end become zeros: they may hold NaN.
  __device__ __forceinline__ void load(const Cache& cache, int head, const KeyGroup& group) const {
    const int key = lane_ / 4, columns = key < group.keysLeft ? cache.size : 0;
    const char* values = cache.values(head, key) + group.offsetIn(cache.valueStrides) +
                         lane_ % 4 * rowBytesOf(kTile.kvType, 16);
    const char* scales = cache.scales(head, key) + group.offsetIn(cache.scaleStrides);
#pragma unroll
    for (int column = 0; column < kTile.headSize; column += kPanel) {
      const int offset = column / kPanel * kPanelBytes;
      if constexpr (kIsFp4) {
        ptx::copyWords<8>(storedAt(0) + offset, values + column / 2, column < columns);
        ptx::copyWords<4>(storedAt(1) + offset, scales + column / kFp4Block, column < columns);
      } else {
        ptx::copyAsync(storedAt(0) + offset, values + column, column < columns);
      }
    }
  }

  __device__ __forceinline__ void widen() const {
    const uint32_t first = group_ + placeInPanel(lane_ / 4, lane_ % 4 * 2);
#pragma unroll 3
    for (int offset = 0; offset < kKGroupBytes; offset += kPanelBytes) {
      uint4 stored;
      if constexpr (kIsFp4) {
        const uint2 values = at<uint2>(storedAt(0) + offset);
        stored = {values.x, values.y, at<uint32_t>(storedAt(1) + offset)};
      } else {
        stored = at<uint4>(storedAt(0) + offset);
      }
      __syncwarp();
      at<uint4>(first + offset) = eightOf(stored, 0);
      at<uint4>((first ^ 16) + offset) = eightOf(stored, 1);
    }
  }

 private:
  template <typename Value>
  static __device__ __forceinline__ Value& at(uint32_t address) {
    return *static_cast<Value*>(__cvta_shared_to_generic(address));
  }

  // Of this lane's values (0) or scales (1). A key's lie side by side, and in other banks than the
  // next key's.
  __device__ __forceinline__ uint32_t storedAt(int part) const {
    constexpr int kBytes = rowBytesOf(kTile.kvType, 16);
    return group_ + lane_ / 4 * 128 + (lane_ + 4 * part) * kBytes % 128;
  }

  __device__ __forceinline__ uint4 eightOf(uint4 stored, int half) const {
    uint32_t pairs[4];
    if constexpr (kIsFp4) {
      uint32_t scales[2], mixed[4];
      widenBlockScales(__byte_perm(stored.z, 0, lane_ % 4 * 0x1111), scales);
      widenFp4(half ? stored.y : stored.x, scales[0], mixed);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        pairs[n] = __byte_perm(mixed[n % 2 * 2], mixed[n % 2 * 2 + 1], n < 2 ? 0x5410 : 0x7632);
      }
    } else {
      ptx::widenE4M3(half ? stored.z : stored.x, pairs);
      ptx::widenE4M3(half ? stored.w : stored.y, pairs + 2);
    }
    if constexpr (kType == DType::kBF16) {
#pragma unroll
      for (uint32_t& pair : pairs) {
        pair =
            ptx::pack<kType>(ptx::unpack<DType::kF16>(pair, 0), ptx::unpack<DType::kF16>(pair, 1));
      }
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  const uint32_t lane_, group_;
};

}  // namespace fmha::decode
