// Widens a KV tile of an FP8 or FP4 cache: K to the type of Q, and V to FP16. Both are exact. V's
// even columns come before the odd ones of each 16, as scaled_output.cuh expects.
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
static_assert(!kWidens || (kTile.headSize == kTile.vHeadSize &&
                           kKeys / 32 * kScaleWords % kTransformWarps == 0));

__device__ __forceinline__ int placeOfScales(int stage, bool ofValues, int word, int row) {
  return kLayout.scalesStart + (((stage * 2 + ofValues) * kScaleWords + word) * kKeys + row) * 4;
}

// A row of FP4 scales is too short for TMA. Those past the sequence's end become zeros. One warp
// does this for every KV tile, so it reads its record once, and looks up all pages together.
__device__ __forceinline__ void loadFp4Scales(const Params& params, KvTileState state,
                                              uint32_t barrier) {
  const AttentionShape& shape = params.shape;
  const QueryTile queries = state.queries();
  const int lane = ptx::laneNow(), first = state.record().firstKey + lane;
  const uint32_t to = sharedAt(placeOfScales(state.stage(), false, 0, lane));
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
  ptx::holdForCopies(barrier);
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
  const uint32_t shortfall = ptx::pack<DType::kF16>(ptx::kE2M1Shortfall, ptx::kE2M1Shortfall);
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
  for (uint32_t& pair : pairs) {
    pair = ptx::multiplyHalves(ptx::multiplyHalves(pair, shortfall), scale);
  }
}

// A lane takes one panel of one row at a time. Rows past the sequence's end become zeros.
template <bool kValues>
__device__ __forceinline__ void widenKvTile(KvTileState state, int transformWarp) {
  constexpr Panels kFrom = loadedVPanels(), kTo = vPanels();
  const int from = kValues ? state.loadedV() : state.loadedK();
  const int to = (kValues ? kLayout.vStart : kLayout.kStart) + state.stage() * kTo.bytes();
  const int present = state.queries().kvLen - state.record().firstKey;
#pragma unroll(kProducers)
  for (int first = 0; first < kKeys / 32 * kScaleWords; first += kTransformWarps) {
    const int n = first + transformWarp;
    const int row = n / kScaleWords * 32 + ptx::laneNow(), panel = n % kScaleWords;
    const int byte = panel * rowBytesOf(kTile.kvType, kScaleWordColumns);
    const int source = from + byte / kFrom.rowBytes * kFrom.panelBytes() +
                       kFrom.place(row, byte % kFrom.rowBytes / 16);
    const int target = to + panel * kTo.panelBytes() + kTo.place(row, 0);
    uint32_t scales[2];
    if constexpr (kFp4)
      ptx::widenE4M3(shared<uint32_t>(placeOfScales(state.stage(), kValues, panel, row)), scales);
    uint4 stored[kFp4 ? 2 : 4];
#pragma unroll
    for (int chunk = 0; chunk < (kFp4 ? 2 : 4); ++chunk) {
      stored[chunk] = kFp4 || row < present ? shared<uint4>(source ^ chunk * 16) : uint4{};
    }
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      uint32_t pairs[8];
      if constexpr (kFp4) {
        const uint4& two = stored[block / 2];
        widenFp4<kValues>(block % 2 == 0 ? uint2{two.x, two.y} : uint2{two.z, two.w},
                          __byte_perm(scales[block / 2], 0, block % 2 == 0 ? 0x1010 : 0x3232),
                          pairs);
      } else {
        widenFp8<kValues>(stored[block], pairs);
      }
      if constexpr (!kValues && kType == DType::kBF16) {
#pragma unroll
        for (uint32_t& pair : pairs) {
          pair = ptx::pack<DType::kBF16>(ptx::unpack<DType::kF16>(pair, 0),
                                         ptx::unpack<DType::kF16>(pair, 1));
        }
      }
      shared<uint4>(target ^ block * 32) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      shared<uint4>(target ^ (block * 32 + 16)) = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
  }
}

}  // namespace fmha::gen
