// Copies tiles of Q, K and V to shared memory.
#pragma once

#include "kernels/gen/pipeline.cuh"
#include "kernels/ptx/tma.cuh"

namespace fmha::gen {

template <int kTileRows, int kSize>
__device__ __forceinline__ void loadTile(uint32_t destination, const TensorMap& map,
                                         uint32_t barrier, int token, int end, int head,
                                         int batch) {
  constexpr int kPanel = panelColumns(kSize);
#pragma unroll
  for (int column = 0; column < kSize; column += kPanel) {
    ptx::loadBox(destination + column * kTileRows * 2, &map, barrier, column, token, end, head,
                 batch);
  }
}

__device__ __forceinline__ void loadQueries(const Params& params, StepState state) {
  const QueryTile& queries = state.queries();
  loadTile<kRows, kTile.headSize>(sharedAt(state.qStage() * kQBytes), params.q, kFull(state.stage()),
                                  queries.qStart + queries.firstRow, 0, queries.head, queries.batch);
}

template <int kSize>
__device__ __forceinline__ void loadKeyRows(const Params& params, const TensorMap& map,
                                            StepState state, int firstKey, uint32_t destination,
                                            uint32_t barrier) {
  const QueryTile& queries = state.queries();
  loadTile<kKeys, kSize>(destination, map, barrier, firstKey + params.shape.kvLen - queries.kvLen,
                         params.ragged ? queries.kvStart + queries.kvLen : 0, queries.kvHead,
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
    if (state.is(StepState::kNothing)) return;
    ptx::wait(vEmpty(state.stage()), state.parity() ^ 1);
    if (ptx::electOne()) {
      ptx::arriveExpecting(vFull(state.stage()), kVBytes);
      loadKeyRows<kTile.vHeadSize>(params, params.v, state, state.step().firstKey,
                                   sharedAt(kLayout.v + state.stage() * kVBytes),
                                   vFull(state.stage()));
    }
    __syncwarp();
  }
}

}  // namespace fmha::gen
