// The 16 keys of a KV tile of the narrow kernel, of K or of V: their way into shared memory, and
// from there into operands. A quantised cache is widened to FP16 on the second.
#pragma once

#include "kernels/decode/cache.cuh"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/ptx/matrix.cuh"

namespace fmha::decode {

// ptxas may give a hinted copy with a partly uniform address an illegal encoding. So the hint stays
// out of the PTX, which a driver compiles unseen, and a slab's address passes through varying().
__device__ __forceinline__ void copyKeys(uint32_t to, const void* from, bool present) {
  __CUDA_ARCH__ >= 900 ? ptx::copyAsyncOnce(to, from, present) : ptx::copyAsync(to, from, present);
}

// Blocks have one axis, which ptxas cannot know.
__device__ __forceinline__ uint32_t varying(uint32_t value) { return value ^ threadIdx.y; }

// The values in 16 bits of the cache, and so the registers that one of them widens to.
constexpr int kSpread = kIsFp4 ? 4 : 2 / sizeOf(kTile.kvType);
// The columns in 32 bytes, which one ldmatrix takes. In FP4 they have one word of scales.
constexpr int kSpan = 16 * kSpread;

// The compiler would rather compute these again at every KV tile than give them a register.
__device__ __forceinline__ uint32_t kept(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ const char* kept(const char* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// A pair of one of the pair's values.
__device__ __forceinline__ uint32_t repeatHalf(uint32_t pair, int index) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[index]));
  return pair;
}

// A slab has panels of 16 swizzled rows, and then for FP4 each span's 16 words of scales.
template <int kColumns>
struct Slab {
  static constexpr int kBytes = kKeys * cacheRowBytes(kTile.kvType, kColumns);
  static constexpr int kRowBytes = rowBytesOf(kTile.kvType, kColumns);
  static constexpr int kScalesAt = kKeys * kRowBytes;
  static constexpr int kPanelBytes = kRowBytes % 128 == 0 ? 128 : kRowBytes % 64 == 0 ? 64 : 32;
  static constexpr int kChunks = kPanelBytes / 16;
  static_assert(kBytes % kPanelBytes == 0);

  static __device__ constexpr uint32_t swizzleOf(uint32_t key) {
    return key * kChunks / 8 % kChunks * 16;
  }

  static __device__ __forceinline__ uint32_t placeOf(uint32_t key, uint32_t chunk) {
    return key * kPanelBytes + (chunk * 16 ^ swizzleOf(key));
  }
};

// Each half of a warp loads one group of keys. Keys past the end become zeros: they may hold NaN.
template <int kColumns>
class SlabLoader : Slab<kColumns> {
  using Base = Slab<kColumns>;
  using Base::kChunks, Base::kPanelBytes;

 public:
  __device__ __forceinline__ SlabLoader(const Cache& cache, uint32_t head, uint32_t lane)
      : cache_(cache),
        first_(lane % 16 / kChunks),
        scaledKey_(lane % 16 / 2),
        to_(kept(Base::placeOf(lane / 16 * kPageUnit + first_, lane % kChunks))),
        bytesLeft_(kept(cache.size * 2 / kSpread - lane % kChunks * 16)),
        from_(kept(cache.values(head, first_) + lane % kChunks * 16)) {
    if constexpr (kIsFp4) {
      scalesTo_ = kept(Base::kScalesAt + (lane % 2 * kKeys + lane / 2) * 4);
      spansLeft_ = kept(cache.size / kSpan - lane % 2);
      scalesFrom_ = kept(cache.scales(head, scaledKey_) + lane % 2 * 4);
    }
  }

  __device__ __forceinline__ void load(uint32_t slab, const KeyGroup& group) const {
    const char* from = from_ + group.offsetIn(cache_.valueStrides);
#pragma unroll
    for (int down = 0; down < kPageUnit; down += 16 / kChunks) {
      const uint32_t to = ((varying(slab) + to_) ^ Base::swizzleOf(down)) + down * kPanelBytes;
      const bool present = down < group.keysLeft - first_;
#pragma unroll
      for (int byte = 0; byte < Base::kRowBytes; byte += kPanelBytes) {
        copyKeys(to + byte * kKeys, from + byte, present && byte < bytesLeft_);
      }
      from += 16 / kChunks * sizeOf(kTile.kvType) * cache_.valueStrides.token;
    }
    if constexpr (kIsFp4) loadScales(slab, group);
  }

 private:
  __device__ __forceinline__ void loadScales(uint32_t slab, const KeyGroup& group) const {
    const char* from = scalesFrom_ + group.offsetIn(cache_.scaleStrides);
#pragma unroll
    for (int span = 0; span < kColumns / kSpan; span += 2) {
      if (span + 1 == kColumns / kSpan && threadIdx.x % 2 == 1) break;
      ptx::copyWords<4>(slab + scalesTo_ + span * kKeys * 4, from + span * 4,
                        scaledKey_ < group.keysLeft && span < spansLeft_);
    }
  }

  const Cache cache_;
  const int first_, scaledKey_;  // this lane's keys in its group
  const uint32_t to_;
  const int bytesLeft_;
  const char* const from_;
  uint32_t scalesTo_;
  int spansLeft_;
  const char* scalesFrom_;
};

// Reads the columns from `firstColumn` on.
template <int kColumns, bool kTransposed>
class SlabReader : Slab<kColumns> {
  using Base = Slab<kColumns>;
  using Base::kPanelBytes;

 public:
  __device__ __forceinline__ SlabReader(uint32_t firstColumn, uint32_t lane)
      : values_(kept(kKeys * firstColumn * 2 / kSpread + Base::placeOf(lane % 16, lane / 16))) {
    if constexpr (kIsFp4) {
      scales_ = kept(Base::kScalesAt + kKeys * firstColumn / kFp4Block +
                     (kTransposed ? lane % 4 * 8 : lane / 4 * 4));
      selector_ = kept(0x6240 + (kTransposed ? lane / 16 : lane / 2 % 2) * 0x1111);
    }
  }

  // The span that starts at this column, for the first eight keys and for the others. Pair
  // `chunk * kSpread + n` of a lane is from the span's chunk of 16 bytes. It has two of the lane's
  // 2 x kSpread columns of one key or, transposed, column n of its kSpread for two keys.
  __device__ __forceinline__ void fetch(uint32_t slab, int column,
                                        uint32_t (&pairs)[2][2 * kSpread]) const {
    const int byte = rowBytesOf(kTile.kvType, column);
    const uint32_t address =
        ((slab + values_) ^ byte % kPanelBytes) + byte / kPanelBytes * kPanelBytes * kKeys;
    uint32_t words[4];
    kTransposed ? ptx::loadMatricesTransposed(words, address) : ptx::loadMatrices(words, address);
    [[maybe_unused]] uint32_t scales[2][2];
    if constexpr (kIsFp4) fetchScales(slab + scales_ + column / kSpan * kKeys * 4, scales);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      uint32_t* own = pairs[n % 2] + n / 2 * kSpread;
      if constexpr (kIsFp4) {
        widenFp4(words[n], scales[n % 2][n / 2], own);
      } else if constexpr (kIsQuantised) {
        ptx::widenE4M3(kTransposed ? __byte_perm(words[n], 0, 0x3120) : words[n], own);
      } else {
        own[0] = words[n];
      }
    }
  }

 private:
  // Those of this lane's pairs, for each half of the keys and each chunk.
  __device__ __forceinline__ void fetchScales(uint32_t address, uint32_t (&scales)[2][2]) const {
    const auto* words = static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
    if constexpr (kTransposed) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 keys = *reinterpret_cast<const uint2*>(words + half * 8);
        widenBlockScales(__byte_perm(keys.x, keys.y, selector_), scales[half]);
      }
    } else {
      uint32_t both[2];
      widenBlockScales(__byte_perm(words[0], words[8], selector_), both);
#pragma unroll
      for (int n = 0; n < 4; ++n) scales[n % 2][n / 2] = repeatHalf(both[n / 2], n % 2);
    }
  }

  const uint32_t values_;
  uint32_t scales_, selector_;
};

}  // namespace fmha::decode
