// Copies tiles of Q, K and V to shared memory.
#pragma once

#include "kernels/common/pages.cuh"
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

// `ring` is the offset of the first stage. With pages, PageBox takes its place.
__device__ __forceinline__ void loadKeyRows(int ring, Panels panels, const TensorMap& map,
                                            StepState state, int firstKey, uint32_t barrier) {
  if constexpr (!(kTile.options & kPaged)) {
    const QueryTile& queries = state.queries();
    loadTile(ring + state.stage() * panels.bytes(), panels, map, barrier,
             queries.kvStart + firstKey, queries.kvHead, queries.batch);
  }
}

// With pages each lane copies one box of a step's keys. It finds it while the stage is still busy.
class PageBox {
 public:
  static constexpr bool kUsed = kTile.options & kPaged;

  __device__ __forceinline__ void find(const Params& params, StepState state, int firstKey) {
    if constexpr (kUsed) {
      const QueryTile& queries = state.queries();
      row_ = ptx::laneNow() * params.boxKeys;
      const int key = firstKey + row_;
      token_ = -params.boxKeys;  // past the sequence's end it lies outside the tensor: zeros
      if (row_ < kKeys && key < queries.kvLen) {
        page_ = pageOf(params.shape.paging, params.buffers.pageTable, queries.kvStart, key);
        token_ = tokenInPage(params.shape.paging, key);
      }
    }
  }

  // The whole warp calls this, once the barrier expects the bytes.
  __device__ __forceinline__ void load(int ring, Panels panels, const TensorMap& map,
                                       StepState state, uint32_t barrier) const {
    if constexpr (kUsed) {
      __syncwarp();
      if (row_ < kKeys) {
        loadTile(ring + state.stage() * panels.bytes() + row_ * panels.rowBytes, panels, map,
                 barrier, token_, state.queries().kvHead, page_);
      }
      __syncwarp();
    }
  }

 private:
  int row_ = 0, token_ = 0, page_ = 0;
};

}  // namespace fmha::gen
