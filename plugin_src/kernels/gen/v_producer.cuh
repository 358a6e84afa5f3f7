// The warps that bring V to the consumers: one loads it, and others transform it where needed.
#pragma once

#include "kernels/gen/constants.cuh"
#include "kernels/gen/load.cuh"
#include "kernels/gen/transpose.cuh"
#include "kernels/gen/widen.cuh"
#include "kernels/ptx/math.cuh"

namespace fmha::gen {

__device__ __forceinline__ bool transformsV(const Params& params) {
  return !is16Bit(kTile.kvType) || kLayout.onesInV || params.ragged;
}

// Such a V goes straight to where the consumers read it. The quantiser has zeroed what lies past
// the sequence's end.
__device__ __forceinline__ bool isTransposed(const Params& params, KvTileState state) {
  static_assert(!kBlockScaled || (kTransposedKeys % kKeys == 0 && kBiasBytes == 0));
  return kBlockScaled &&
         state.record().firstKey < min(params.transposedKeys, state.queries().kvLen);
}

__device__ __forceinline__ void loadTransposed(const Params& params, KvTileState state,
                                               uint32_t barrier) {
  const QueryTile& queries = state.queries();
  const uint32_t key = state.record().firstKey;
  ptx::loadBox(sharedAt(kLayout.vStart + state.stage() * kVBytes), &params.transposedV, barrier,
               key % kTransposedKeys, 0, key / kTransposedKeys,
               queries.batch * params.shape.kvHeads + queries.kvHead);
}

// V has a warp of its own, so that a full ring of V never holds back the next K.
__device__ __forceinline__ void runVProducer(const Params& params) {
  uint32_t lap = 1;
  for (KvTileState state = KvTileState::beforeFirst();;) {
    state = state.next();
    lap ^= state.recordIndex() == 0;
    ptx::wait(scheduled(state.recordIndex()), lap);
    state.bits = ptx::uniform(state.record().state);
    const bool ends = state.is(KvTileState::kNothing);
    if (ends && !transformsV(params)) return;
    const uint32_t barrier = transformsV(params) ? vLanded(state.stage()) : vFull(state.stage());
    PageBox box;
    if (!ends) box.find(params, state, state.record().firstKey);
    if constexpr (kFp4) {
      if (!ends) loadFp4Scales(params, state);
    }
    const bool transposed = !ends && isTransposed(params, state);
    ptx::wait(is16Bit(kTile.kvType) || transposed ? vEmpty(state.stage()) : vFull(state.stage()),
              state.parity() ^ 1);
    if (ptx::electOne()) {
      ptx::arriveExpecting(barrier, ends ? 0 : (1 + kWidens) * loadedVPanels().bytes());
      if (transposed) {
        loadTransposed(params, state, barrier);
      } else if (!ends) {
        loadKeyRows(state.loadedV(), loadedVPanels(), params.v, state, state.record().firstKey,
                    barrier, firstColumn());
      }
    }
    if (!ends) {
      if (kWidens) box.load(state.loadedK(), loadedKPanels(), params.k, state, barrier);
      box.load(state.loadedV(), loadedVPanels(), params.v, state, barrier, firstColumn());
      if constexpr (kFp4) ptx::holdForCopies(barrier);
      __syncwarp();
    }
    if (kWidens) ptx::arriveIf(ptx::electOne(), barrier);
    if (ends) return;
  }
}

// Zeroes the rows past a sequence's end: they may hold NaN, which a zero probability would keep.
// TMA could do so through a map that starts before the tensor, but it then faults on that address.
__device__ __forceinline__ void scrubRows(int tile, KvTileState state, int transformWarp) {
  constexpr Panels kPanels = loadedVPanels();
  const int end = (transformWarp + 1) * kKeysPerTransformWarp;
  const int kept =
      min(max(state.queries().kvLen - state.record().firstKey, end - kKeysPerTransformWarp), end);
  for (int offset = kept * kPanels.rowBytes + ptx::laneNow() * 16; offset < end * kPanels.rowBytes;
       offset += 32 * 16) {
#pragma unroll
    for (int panel = 0; panel < kPanels.count; ++panel) {
      shared<uint4>(tile + panel * kPanels.panelBytes() + offset) = {};
    }
  }
}

__device__ __forceinline__ void appendOnes(int tile) {
  constexpr Panels kPanels = vPanels();
  const int lane = ptx::laneNow();
  const int first = tile + kPanels.bytes() - kPanels.panelBytes() +
                    kPanels.place(lane, kTile.vHeadSize * 2 % kPanels.rowBytes / 16);
#pragma unroll
  for (int row = 0; row < kKeys; row += 32) {
    if (row + lane < kKeys) shared<uint4>(first + row * kPanels.rowBytes) = chunkOfOnes();
  }
}

// wgmma cannot transpose 8-bit operands, so V becomes FP16: under the exponent of 1024, a byte
// counts in ones. Its offset must go here, as the tensor cores' sums of it would drift.
// Column 16t + 2n + e moves to 8n + 2t + e, which leaves each consumer lane with 16 adjacent
// columns.
__device__ __forceinline__ void widenRows(int from, int to, int transformWarp) {
  constexpr int kPanels = ceilDiv(kTile.vHeadSize, 64);
  constexpr int kStep = ceilDiv(kTransformWarps, kPanels) * 16;  // each warp keeps to one panel
  static_assert(
      kTile.kvType != DType::kInt8 ||
      (kTile.vHeadSize % 64 == 0 && kTransformWarps % kPanels == 0 && kKeys % kStep == 0));
  const uint32_t lane = ptx::laneNow(), panel = transformWarp % kPanels;
  const int firstRow = transformWarp / kPanels * 16 + lane / 2;
  from += loadedVPanels().place(firstRow, panel * 4) + lane % 2 * 8;
  to += panel * vPanels().panelBytes() + vPanels().place(firstRow, lane % 2 * 4);
#pragma unroll
  for (int row = 0; row < kKeys; row += kStep) {
    uint2 parts[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      parts[t] = shared<uint2>((from ^ t * 16) + row * loadedVPanels().rowBytes);
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const auto pair = [&](int t) {
        const uint32_t raised = (n < 2 ? parts[t].x : parts[t].y) ^ 0x80808080;
        return ptx::subtractHalves(__byte_perm(raised, 0x64, n % 2 == 0 ? 0x4140 : 0x4342),
                                   0x64806480);
      };
      shared<uint4>((to ^ n * 16) + row * vPanels().rowBytes) = {pair(0), pair(1), pair(2),
                                                                 pair(3)};
    }
  }
}

__device__ __forceinline__ void announce(uint32_t barrier) {
  ptx::fenceAsyncProxy();
  __syncwarp();
  ptx::arriveIf(ptx::electOne(), barrier);
}

__device__ __forceinline__ void runTransformWarp(const Params& params, int transformWarp) {
  const Transposer transposer(transformWarp);
  for (KvTileState state = KvTileState::beforeFirst();;) {
    state = state.next();
    ptx::wait(vLanded(state.stage()), state.parity());
    state.bits = ptx::uniform(state.record().state);
    if constexpr (kWidens) {
      if (transformWarp < kWideners) {
        ptx::wait(kEmpty(state.stage()), state.parity() ^ 1);
        if (!state.is(KvTileState::kNothing)) widenKvTile</*kValues=*/false>(state, transformWarp);
        announce(kFull(state.stage()));
        if (state.is(KvTileState::kNothing)) return;
        ptx::arriveIf(ptx::electOne(), vFull(state.stage()));
        continue;
      }
    }
    if (state.is(KvTileState::kNothing)) return;
    const int tile = kLayout.vStart + state.stage() * kVBytes;
    const int loaded = state.loadedV();
    if constexpr (kTile.kvType == DType::kInt8) {
      ptx::wait(vEmpty(state.stage()), state.parity() ^ 1);
      widenRows(loaded, tile, transformWarp);
    } else if constexpr (kWidens) {
      ptx::wait(vEmpty(state.stage()), state.parity() ^ 1);
      widenKvTile</*kValues=*/true>(state, transformWarp - kWideners);
    } else if constexpr (kPromotes) {
      if (!isTransposed(params, state)) {
        if (state.is(KvTileState::kMasked)) scrubRows(loaded, state, transformWarp);
        __syncwarp();
        ptx::wait(vEmpty(state.stage()), state.parity() ^ 1);
        transposer.run(loaded, tile);
      }
    } else {
      scrubRows(tile, state, 0);
      __syncwarp();
      if constexpr (kLayout.onesInV) appendOnes(tile);
    }
    announce(vFull(state.stage()));
  }
}

}  // namespace fmha::gen
