// Turns a tile of FP8 V, so that the keys are contiguous, as 8-bit wgmma needs them.
//
// Within each 16, the keys get the order 0 1 8 9 2 3 10 11 ..., in which a lane already holds P,
// and the even columns come before the odd ones, which leaves it four adjacent outputs.
#pragma once

#include "kernels/gen/pipeline.cuh"

namespace fmha::gen {

constexpr int kKeysPerTransformWarp = kKeys / kTransformWarps;

class Transposer {
 public:
  __device__ __forceinline__ explicit Transposer(int transformWarp) {
    const int lane = ptx::laneNow(), key = transformWarp * kKeysPerTransformWarp;
    source_ = sharedAt(loadedVPanels().place(key + lane, 0));
    target_ = sharedAt(vPanels().place(lane % 16, key / 16 + lane / 16));
  }

  // Both are offsets of stages.
  __device__ __forceinline__ void run(int from, int to) const {
    constexpr Panels kFrom = loadedVPanels(), kTo = vPanels();
    constexpr int kGroupsOfKeys = ceilDiv(kKeysPerTransformWarp, 32);
    constexpr int kTogether = kGroups > 2 ? 2 : 4;  // loads in flight, as registers allow
    const auto keyOf = [](int block) { return block % kGroupsOfKeys * 32; };
    const auto columnOf = [](int block) {
      const int n = block / kGroupsOfKeys;  // panel by panel, which share a swizzled address
      return n / kLayout.loadedV.count * 16 + n % kLayout.loadedV.count * kLayout.loadedV.rowBytes;
    };
#pragma unroll
    for (int first = 0; first < kGroupsOfKeys * kTile.vHeadSize / 16; first += kTogether) {
      uint32_t octets[kTogether][4];  // each has two keys of two columns
#pragma unroll
      for (int n = 0; n < kTogether; ++n) {
        const int key = keyOf(first + n), column = columnOf(first + n);
        ptx::loadMatricesTransposed(octets[n], ((source_ + from) ^ column % kFrom.rowBytes) +
                                                   column / kFrom.rowBytes * kFrom.panelBytes() +
                                                   key * kFrom.rowBytes);
      }
#pragma unroll
      for (int n = 0; n < kTogether; ++n) {
        const uint32_t (&x)[4] = octets[n];
        ptx::storeMatrices(((target_ + to) ^ keyOf(first + n)) + columnOf(first + n) * kTo.rowBytes,
                           {__byte_perm(x[0], x[1], 0x6420), __byte_perm(x[0], x[1], 0x7531),
                            __byte_perm(x[2], x[3], 0x6420), __byte_perm(x[2], x[3], 0x7531)});
      }
    }
  }

 private:
  uint32_t source_, target_;  // this lane's rows of the first 32 keys and 16 columns
};

}  // namespace fmha::gen
