// Widens a KV tile of an FP8 or FP4 cache: K to the type of Q, and V to FP16. Both are exact, but
// for kShortfall. V's even columns come before the odd ones of each 16, as scaled_output.cuh
// expects.
#pragma once

#include "kernels/common/pages.cuh"
#include "kernels/gen/load.cuh"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/widening.cuh"

namespace fmha::gen {

constexpr bool kFp4 = kTile.kvType == DType::kE2M1;
constexpr int kScaleWordColumns = 4 * kFp4Block;
constexpr int kScaleWords = ceilDiv(kTile.headSize, kScaleWordColumns);  // of one row
constexpr int kHalfPanels = 2 * kScaleWords;  // likewise, once it is widened
static_assert(!kWidens || (kTile.headSize == kTile.vHeadSize && kKeys == 32 * kWideners));

__device__ __forceinline__ int placeOfScales(int record, bool ofValues, int word, int row) {
  return kLayout.scalesStart + (((record * 2 + ofValues) * kScaleWords + word) * kKeys + row) * 4;
}

// A row of FP4 scales is too short for TMA. Those past the sequence's end become zeros. One warp
// does this for every KV tile, so it reads its record once, and looks up all pages together.
__device__ __forceinline__ void loadFp4Scales(const Params& params, KvTileState state) {
  const AttentionShape& shape = params.shape;
  const QueryTile queries = state.queries();
  const int lane = ptx::laneNow(), first = state.record().firstKey + lane;
  const uint32_t to = sharedAt(placeOfScales(state.recordIndex(), false, 0, lane));
  KeyPlace places[kKeys / 32] = {};
  const auto findPlaces = [&](auto placeOf) {
#pragma unroll
    for (int row = 0; row < kKeys; row += 32) {
      places[row / 32] = placeOf(params, queries, min(first + row, queries.kvLen - 1));
    }
  };
  if (queries.kvLen > 0) hasPages(params) ? findPlaces(placeInPool) : findPlaces(placeInTensor);
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const Strides& strides = part == 0 ? shape.blocks.k : shape.blocks.v;
    const void* scales = part == 0 ? params.buffers.scales.kBlocks : params.buffers.scales.vBlocks;
    const char* head = static_cast<const char*>(scales) + queries.kvHead * strides.head;
    const int size = part == 0 ? shape.headSize : shape.vHeadSize;
#pragma unroll
    for (int row = 0; row < kKeys; row += 32) {
      const uint32_t outer = places[row / 32].outer, token = places[row / 32].token;
      const char* from = head + outer * strides.batch + token * strides.token;
#pragma unroll
      for (int word = 0; word < kScaleWords; ++word) {
        ptx::copyWords<4>(to + placeOfScales(0, part, word, row) - kLayout.scalesStart,
                          from + word * 4,
                          (first + row < queries.kvLen) & (word * kScaleWordColumns < size));
      }
    }
  }
}

// Each of these two turns 16 values into pairs of FP16, in the order of K or of V.
template <bool kValues>
__device__ __forceinline__ void widenFp8(const uint4& stored, uint32_t (&pairs)[8]) {
  const uint32_t words[4] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    uint32_t two[2];
    ptx::widenE4M3(kValues ? __byte_perm(words[n], 0, 0x3120) : words[n], two);
    pairs[kValues ? n : 2 * n] = two[0];
    pairs[kValues ? n + 4 : 2 * n + 1] = two[1];
  }
}

template <bool kValues>
__device__ __forceinline__ void widenFp4(const uint2& stored, uint32_t scale,
                                         uint32_t (&pairs)[8]) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    uint32_t x[4];
    ptx::widenE2M1(n == 0 ? stored.x : stored.y, x);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t a = kValues ? x[i] : x[2 * i], b = kValues ? x[i + 2] : x[2 * i + 1];
      pairs[kValues ? 4 * i + 2 * n : 4 * n + i] = __byte_perm(a, b, 0x5410);
      pairs[kValues ? 4 * i + 2 * n + 1 : 4 * n + i + 2] = __byte_perm(a, b, 0x7632);
    }
  }
#pragma unroll
  for (uint32_t& pair : pairs) pair = ptx::multiplyHalves(pair, scale);
}

// 32 values of one row, as they are stored.
struct HalfPanel {
  uint4 chunks[kFp4 ? 1 : 2];
  uint16_t scales;
};

template <bool kValues>
__device__ __forceinline__ void widenBlock(const HalfPanel& stored, int block,
                                           uint32_t (&pairs)[8]) {
  if constexpr (kFp4) {
    uint32_t scales[2];
    ptx::widenE4M3(stored.scales, scales);
    const uint4& both = stored.chunks[0];
    widenFp4<kValues>(block == 0 ? uint2{both.x, both.y} : uint2{both.z, both.w},
                      __byte_perm(scales[0], 0, block == 0 ? 0x1010 : 0x3232), pairs);
  } else {
    widenFp8<kValues>(stored.chunks[block], pairs);
  }
  if constexpr (!kValues && kType == DType::kBF16) {
#pragma unroll
    for (uint32_t& pair : pairs) {
      pair = ptx::pack<DType::kBF16>(ptx::unpack<DType::kF16>(pair, 0),
                                     ptx::unpack<DType::kF16>(pair, 1));
    }
  }
}

// Each lane takes one row. Those past the sequence's end become zeros.
template <bool kValues>
__device__ __forceinline__ void widenKvTile(KvTileState state, int widener) {
  constexpr Panels kFrom = loadedVPanels(), kTo = vPanels();
  const int row = widener * 32 + ptx::laneNow();
  const int from = (kValues ? state.loadedV() : state.loadedK()) + kFrom.place(row, 0);
  const int to = kTo.place(row, 0) + (kValues ? kLayout.vStart + state.stage() * kVBytes
                                              : kLayout.kStart + state.stage() * kKBytes);
  const bool present = kFp4 || row < state.queries().kvLen - state.record().firstKey;
  const auto load = [&](int half) {
    HalfPanel stored{};
    const int byte = half * rowBytesOf(kTile.kvType, 2 * kFp4Block);
    const int source = (from ^ byte % kFrom.rowBytes) + byte / kFrom.rowBytes * kFrom.panelBytes();
#pragma unroll
    for (int chunk = 0; chunk < (kFp4 ? 1 : 2); ++chunk) {
      if (present) stored.chunks[chunk] = shared<uint4>(source ^ chunk * 16);
    }
    if constexpr (kFp4) {
      stored.scales = shared<uint16_t>(placeOfScales(state.recordIndex(), kValues, half / 2, row) +
                                       half % 2 * 2);
    }
    return stored;
  };
  HalfPanel following = load(0);  // a load would not pass the stores before it
#pragma unroll(kProducers > 1 ? kHalfPanels : 1)
  for (int half = 0; half < kHalfPanels; ++half) {
    const HalfPanel stored = following;
    if (half + 1 < kHalfPanels) following = load(half + 1);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      uint32_t pairs[8];
      widenBlock<kValues>(stored, block, pairs);
      const int target = (to ^ (half % 2 * 64 + block * 32)) + half / 2 * kTo.panelBytes();
      shared<uint4>(target) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      shared<uint4>(target ^ 16) = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
  }
}

}  // namespace fmha::gen
