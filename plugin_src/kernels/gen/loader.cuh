// Copies tiles of Q, K and V to shared memory.
#pragma once

#include "kernels/gen/pipeline.cuh"
#include "kernels/ptx/tma.cuh"

namespace fmha::gen {

template <int kTileRows, int kSize>
__device__ __forceinline__ void loadTile(uint32_t destination, const TensorMap& map,
                                         uint32_t barrier, int token, int head, int batch) {
  constexpr int kPanel = panelColumns(kSize);
#pragma unroll
  for (int column = 0; column < kSize; column += kPanel) {
    ptx::loadBox(destination + column * kTileRows * 2, &map, barrier, column, token, head, batch);
  }
}

__device__ __forceinline__ void loadQueries(const Params& params, StepState state) {
  const QueryTile& queries = state.queries();
  loadTile<kRows, kTile.headSize>(sharedAt(state.qStage() * kQBytes), params.q,
                                  kFull(state.stage()), queries.qStart + queries.firstRow,
                                  queries.head, queries.batch);
}

template <int kSize>
__device__ __forceinline__ void loadKeyRows(const TensorMap& map, StepState state, int firstKey,
                                            uint32_t destination, uint32_t barrier) {
  const QueryTile& queries = state.queries();
  loadTile<kKeys, kSize>(destination, map, barrier, queries.kvStart + firstKey, queries.kvHead,
                         queries.batch);
}

// V has a warp of its own, so that a full ring of V never holds back the next K.
__device__ __forceinline__ void runValueLoader(const Params& params) {
  uint32_t lap = 1;
  for (StepState state = StepState::beforeFirst();;) {
    state = state.next();
    lap ^= state.record() == 0;
    ptx::wait(planned(state.record()), lap);
    state.bits = ptx::uniform(state.step().state);
    const bool ends = state.is(StepState::kNothing);
    if (ends && !params.ragged) return;
    const uint32_t barrier = params.ragged ? vLanded(state.stage()) : vFull(state.stage());
    ptx::wait(vEmpty(state.stage()), state.parity() ^ 1);
    if (ptx::electOne()) {
      ptx::arriveExpecting(barrier, ends ? 0 : kVBytes);
      if (!ends) {
        loadKeyRows<kTile.vHeadSize>(params.v, state, state.step().firstKey,
                                     sharedAt(kLayout.v + state.stage() * kVBytes), barrier);
      }
    }
    if (ends) return;
    __syncwarp();
  }
}

// Zeroes the rows of V past a sequence's end: they may hold NaN, which a zero weight would keep.
// TMA could do so through a map that starts before the tensor, but it then faults on that address.
__device__ __forceinline__ void runScrubber() {
  constexpr int kRowChunks = kVPanel * 2 / 16;
  for (StepState state = StepState::beforeFirst();;) {
    state = state.next();
    ptx::wait(vLanded(state.stage()), state.parity());
    state.bits = ptx::uniform(state.step().state);
    if (state.is(StepState::kNothing)) return;
    const int kept = min(max(state.queries().kvLen - state.step().firstKey, 0), kKeys);
    auto* chunks = reinterpret_cast<uint4*>(sharedMemory + kLayout.v + state.stage() * kVBytes);
    for (int chunk = kept * kRowChunks + ptx::laneNow(); chunk < kKeys * kRowChunks; chunk += 32) {
#pragma unroll
      for (int panel = 0; panel * kVPanel < kTile.vHeadSize; ++panel) {
        chunks[panel * kKeys * kRowChunks + chunk] = {};
      }
    }
    if (kept < kKeys) ptx::fenceAsyncProxy();
    __syncwarp();
    if (ptx::electOne()) ptx::arrive(vFull(state.stage()));
  }
}

}  // namespace fmha::gen
