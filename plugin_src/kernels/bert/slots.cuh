// A variable-length batch is cut into `tokens / rows + batch` slots of one query tile each, with no
// prefix sum: sequence n owns the slots from `offsets[n] / rows + n` on, which is always enough.
// A slot whose first row is negative or past its sequence's end has no work.
#pragma once

#include "kernels/bert/traits.cuh"
#include "kernels/common/sequence.cuh"

namespace fmha::bert {

struct Slot {
  int batch, firstRow;
};

// Beside other blocks' copies, each dependent load takes about as long as a short sequence's whole
// attention. So the lanes try 32 sequences at once: first those around the place where equal
// lengths would put the slot, and if it is not there, evenly spaced ones.
__device__ __forceinline__ Slot locateSlot(const Params& params, int slot) {
  const AttentionShape& shape = params.shape;
  const auto firstSlot = [&](int n) -> int {
    const uint32_t offset = clampedLoad(params.buffers.qOffsets + n, shape.qLen);
    return offset / kTile.rows + n;
  };
  const int guess = slot * params.sequencesPerSlot;
  int first = max(min(guess - kWarpSize / 2, shape.batch - kWarpSize), 0), step = 1;
  int low = 0;
  FMHA_ROLLED
  for (int high = shape.batch; high - low > 1;) {
    const int n = first + laneIndex() * step;
    const int count = __popc(__ballot_sync(kAllLanes, n < high && firstSlot(n) <= slot));
    if (count > 0) low = first + (count - 1) * step;
    if (count < kWarpSize) high = min(high, first + count * step);
    step = ceilDiv<uint32_t>(high - low, kWarpSize);
    first = low + step;
  }
  return {low, min(slot - firstSlot(low), shape.qLen / kTile.rows + 1) * kTile.rows};
}

}  // namespace fmha::bert
