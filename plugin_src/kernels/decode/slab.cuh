// The 16 keys of a step of the narrow kernel, of K or of V: their way into shared memory, and from
// there into operands. A quantised cache is widened to FP16 on the second.
#pragma once

#include "kernels/decode/cache.cuh"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/ptx/matrix.cuh"

namespace fmha::decode {

// The values in 16 bits of the cache, and so the registers that one of them widens to.
constexpr int kSpread = kIsFp4 ? 4 : 2 / sizeOf(kTile.kvType);
// The columns in 32 bytes, which one ldmatrix takes. In FP4 they have one word of scales.
constexpr int kSpan = 16 * kSpread;

// Panels of 16 swizzled rows, and then for FP4 each span's 16 words of scales.
template <int kColumns>
class Slab {
 public:
  static constexpr int kBytes = kKeys * cacheRowBytes(kTile.kvType, kColumns);

  __device__ __forceinline__ Slab(uint32_t address, int firstColumn = 0)
      : values_(address + kKeys * rowBytesOf(kTile.kvType, firstColumn)),
        scales_(address + kKeys * kRowBytes + kKeys * firstColumn / kFp4Block) {}

  // Each half of the warp has a group. Keys past the end become zeros: they may hold NaN.
  __device__ __forceinline__ void load(const void* tensor, const Strides& strides, uint32_t size,
                                       const KeyGroup& group) const {
    constexpr int kElementBytes = sizeOf(kTile.kvType);
    const int first = lane() % 16 / kChunks, chunk = lane() % kChunks;
    const char* from = group.rowOf(tensor, strides, first) + chunk * 16;
    const int bytesLeft = size * 2 / kSpread - chunk * 16;
#pragma unroll
    for (int down = 0; down < kPageUnit; down += 16 / kChunks) {
      const int key = first + down;
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += kPanelBytes) {
        ptx::copyAsyncOnce(values_ + byte * kKeys + placeOf(lane() / 16 * kPageUnit + key, chunk),
                           from + down * kElementBytes * strides.token + byte,
                           group.has(key) && byte < bytesLeft);
      }
    }
  }

  __device__ __forceinline__ void loadScales(const void* tensor, const Strides& strides,
                                             uint32_t size, const KeyGroup& group) const {
    const int key = lane() % 16 / 2, first = lane() % 2;
    const char* from = group.rowOf(tensor, strides, key) + first * 4;
    const int spansLeft = group.has(key) ? size / kSpan - first : 0;
#pragma unroll
    for (int span = 0; span < kColumns / kSpan; span += 2) {
      if (span + 1 == kColumns / kSpan && first == 1) break;
      copyWords<4>(scales_ + ((span + first) * kKeys + lane() / 2) * 4, from + span * 4,
                   span < spansLeft);
    }
  }

  // The span that starts at this column, for the first eight keys and for the others. Pair
  // `chunk * kSpread + n` of a lane is from the span's chunk of 16 bytes. It has two of the lane's
  // 2 x kSpread columns of one key or, transposed, column n of its kSpread for two keys.
  template <bool kTransposed>
  __device__ __forceinline__ void fetch(int column, uint32_t (&pairs)[2][2 * kSpread]) const {
    const int byte = rowBytesOf(kTile.kvType, column);
    const uint32_t address = values_ + byte / kPanelBytes * kPanelBytes * kKeys +
                             placeOf(lane() % 16, byte % kPanelBytes / 16 + lane() / 16);
    uint32_t words[4];
    kTransposed ? ptx::loadMatricesTransposed(words, address) : ptx::loadMatrices(words, address);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      [[maybe_unused]] uint32_t scales[2];
      if constexpr (kIsFp4) fetchScales<kTransposed>(column / kSpan * kKeys + half * 8, scales);
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const uint32_t word = words[chunk * 2 + half];
        uint32_t* own = pairs[half] + chunk * kSpread;
        if constexpr (kIsFp4) {
          widenFp4(word, scales[chunk], own);
        } else if constexpr (kIsQuantised) {
          ptx::widenE4M3(kTransposed ? __byte_perm(word, 0, 0x3120) : word, own);
        } else {
          own[0] = word;
        }
      }
    }
  }

 private:
  static constexpr int kRowBytes = rowBytesOf(kTile.kvType, kColumns);
  static constexpr int kPanelBytes = kRowBytes % 128 == 0 ? 128 : kRowBytes % 64 == 0 ? 64 : 32;
  static constexpr int kChunks = kPanelBytes / 16;

  static __device__ __forceinline__ uint32_t lane() { return threadIdx.x % 32; }

  static __device__ __forceinline__ uint32_t placeOf(uint32_t key, uint32_t chunk) {
    return key * kPanelBytes + (chunk ^ key * kChunks / 8 % kChunks) * 16;
  }

  // For each chunk, those of this lane's pairs. The eight keys' words start at `firstWord`.
  template <bool kTransposed>
  __device__ __forceinline__ void fetchScales(int firstWord, uint32_t (&scales)[2]) const {
    const auto* words = static_cast<const uint32_t*>(__cvta_shared_to_generic(scales_)) + firstWord;
    const uint2 keys = kTransposed ? reinterpret_cast<const uint2*>(words)[lane() % 4]
                                   : uint2{words[lane() / 4], words[lane() / 4]};
    const uint32_t block = kTransposed ? lane() / 16 : lane() / 2 % 2;
    widenBlockScales(__byte_perm(keys.x, keys.y, 0x6240 + block * 0x1111), scales);
  }

  uint32_t values_, scales_;
};

}  // namespace fmha::decode
