// Copies tiles of Q, K and V to shared memory.
#pragma once

#include "kernels/gen/pipeline.cuh"
#include "kernels/ptx/tma.cuh"

namespace fmha::gen {

__device__ __forceinline__ void loadTile(int offset, Panels panels, const TensorMap& map,
                                         uint32_t barrier, int token, int head, int batch) {
#pragma unroll
  for (int panel = 0; panel < panels.count; ++panel) {
    ptx::loadBox(sharedAt(offset + panel * panels.panelBytes()), &map, barrier,
                 panel * panels.rowBytes / sizeOf(kType), token, head, batch);
  }
}

__device__ __forceinline__ void loadQueries(const Params& params, StepState state) {
  const QueryTile& queries = state.queries();
  loadTile(state.qStage() * kQBytes, qPanels(), params.q, kFull(state.stage()),
           queries.qStart + queries.firstRow, queries.head, queries.batch);
}

// `ring` is the offset of the first stage.
__device__ __forceinline__ void loadKeyRows(int ring, Panels panels, const TensorMap& map,
                                            StepState state, int firstKey, uint32_t barrier) {
  const QueryTile& queries = state.queries();
  loadTile(ring + state.stage() * panels.bytes(), panels, map, barrier, queries.kvStart + firstKey,
           queries.kvHead, queries.batch);
}

}  // namespace fmha::gen
