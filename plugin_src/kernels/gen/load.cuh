// Copies tiles of Q, K and V to shared memory.
#pragma once

#include "kernels/common/pages.cuh"
#include "kernels/gen/pipeline.cuh"
#include "kernels/ptx/tma.cuh"

namespace fmha::gen {

constexpr bool kReadsPages = kTile.options & kPaged;

__device__ __forceinline__ bool hasPages(const Params& params) {
  return kReadsPages && (!kScaled || params.buffers.pageTable != nullptr);
}

// Along the axes of K and V.
struct KeyPlace {
  int outer, token;
};

__device__ __forceinline__ KeyPlace placeInTensor(const Params&, const QueryTile& queries,
                                                  int key) {
  return {queries.batch, queries.kvStart + key};
}

__device__ __forceinline__ KeyPlace placeInPool(const Params& params, const QueryTile& queries,
                                                int key) {
  return {pageOf(params.shape.paging, params.buffers.pageTable, queries.kvStart, key),
          tokenInPage(params.shape.paging, key)};
}

__device__ __forceinline__ KeyPlace placeOfKey(const Params& params, const QueryTile& queries,
                                               int key) {
  return hasPages(params) ? placeInPool(params, queries, key) : placeInTensor(params, queries, key);
}

template <DType kStored = kTile.kvType>
__device__ __forceinline__ void loadTile(int offset, Panels panels, const TensorMap& map,
                                         uint32_t barrier, int token, int head, int batch,
                                         int column = 0) {
#pragma unroll
  for (int panel = 0; panel < panels.count; ++panel) {
    ptx::loadBox(sharedAt(offset + panel * panels.panelBytes()), &map, barrier,
                 column + panel * panels.rowBytes / sizeOf(kStored), token, head, batch);
  }
}

// Q or K, whose elements have `kBytes` in memory.
template <int kBytes = sizeOf(kType)>
__device__ __forceinline__ void prefetchTile(const TensorMap& map, int token, int head, int batch) {
#pragma unroll
  for (int column = 0; column < kTile.headSize; column += qPanels().rowBytes / kBytes) {
    ptx::prefetchBox(&map, column, token, head, batch);
  }
}

__device__ __forceinline__ void loadQueries(const Params& params, KvTileState state) {
  const QueryTile& queries = state.queries();
  loadTile<kType>(state.qStage() * kQBytes, qPanels(), params.q, kFull(state.stage()),
                  queries.qStart + queries.firstRow, queries.head, queries.batch);
}

__device__ __forceinline__ void loadBias(const Params& params, KvTileState state, int firstKey) {
  constexpr Panels kPanels = biasPanels();
  const QueryTile& queries = state.queries();
#pragma unroll
  for (int panel = 0; panel < kPanels.count; ++panel) {
    ptx::loadBox(
        sharedAt(kLayout.biasStart + state.stage() * kBiasBytes + panel * kPanels.panelBytes()),
        &params.bias, kFull(state.stage()), firstKey + panel * kPanels.rowBytes / 2,
        queries.firstRow, params.shape.bias.head != 0 ? queries.head : 0, state.biasBatch());
  }
}

// `stage` is the offset of the buffer. With pages, PageBox takes its place.
__device__ __forceinline__ void loadKeyRows(int stage, Panels panels, const TensorMap& map,
                                            KvTileState state, int firstKey, uint32_t barrier,
                                            int column = 0) {
  if constexpr (!kReadsPages) {
    const QueryTile& queries = state.queries();
    loadTile(stage, panels, map, barrier, queries.kvStart + firstKey, queries.kvHead, queries.batch,
             column);
  }
}

// With pages each lane copies one box of a KV tile. It finds it while the stage is still busy.
class PageBox {
 public:
  __device__ __forceinline__ void find(const Params& params, KvTileState state, int firstKey) {
    if constexpr (kReadsPages) {
      const QueryTile& queries = state.queries();
      row_ = ptx::laneNow() * params.boxKeys;
      const int key = firstKey + row_;
      place_.token = -params.boxKeys;  // past the sequence's end it lies outside the tensor: zeros
      if (row_ < kKeys && key < queries.kvLen) place_ = placeOfKey(params, queries, key);
    }
  }

  // The whole warp calls this, once the barrier expects the bytes.
  __device__ __forceinline__ void load(int stage, Panels panels, const TensorMap& map,
                                       KvTileState state, uint32_t barrier, int column = 0) const {
    if constexpr (kReadsPages) {
      __syncwarp();
      if (row_ < kKeys) {
        loadTile(stage + row_ * panels.rowBytes, panels, map, barrier, place_.token,
                 state.queries().kvHead, place_.outer, column);
      }
      __syncwarp();
    }
  }

 private:
  int row_ = 0;
  KeyPlace place_{};
};

}  // namespace fmha::gen
