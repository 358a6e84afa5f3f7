// Which queries a block and each of its warps compute.
#pragma once

#include <type_traits>

#include "kernels/bert/slots.cuh"

namespace fmha::bert {

struct Work {
  int batch;  // index into the tensors, so 0 with offsets
  int index;  // of the sequence: its row of the page table, and its matrix of the bias
  int head, kvHead;
  Sequence sequence;
  int firstRow;  // of the block, within its sequence
  int rowWarp, split;
  int firstByte;  // of the warp's part of a row of V, and of the output

  __device__ __forceinline__ bool empty() const {
    return kAllMasks && (firstRow < 0 || firstRow >= sequence.qLen);
  }
  __device__ __forceinline__ int warpRow() const { return firstRow + rowWarp * kGeometry.warpRows; }
  // Rows past the end stand in for the last one wherever a mask or a bias is read.
  __device__ __forceinline__ int clampRow(int row) const { return min(row, sequence.qLen - 1); }
};

__device__ __forceinline__ Work locateWork(const Params& params) {
  const uint32_t bandPairs = kAllMasks ? params.bandPairs.value : 1;
  const uint32_t bandTile = kAllMasks ? params.bandPairs.divide(blockIdx.x) : blockIdx.x;
  const uint32_t band = params.tiles.divide(bandTile);
  const uint32_t pair = blockIdx.x + (band - bandTile) * bandPairs;
  Work work;
  work.batch = params.heads.divide(pair);
  work.head = pair - work.batch * params.heads.value;
  work.kvHead = params.headsPerKvHead.divide(work.head);
  const int tile = (band + 1) * params.tiles.value - 1 - bandTile;
  Slot slot{work.batch, tile * kTile.rows};
  AttentionBuffers buffers = params.buffers;
  if (!kAllMasks) buffers.qOffsets = buffers.kvOffsets = nullptr;
  if (kAlwaysOffsets) {
    __builtin_assume(buffers.qOffsets != nullptr && buffers.kvOffsets != nullptr);
    work.batch = 0;
  }
  if (buffers.qOffsets != nullptr) slot = locateSlot(params, tile);
  work.sequence = sequenceOf(params.shape, buffers, slot.batch);
  work.index = slot.batch;
  work.firstRow = slot.firstRow;
  // The shuffle tells the compiler that the warp's branches do not diverge.
  const unsigned warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  work.rowWarp = kGeometry.rowWarps < kTile.warps ? warp % kGeometry.rowWarps : warp;
  work.split = kGeometry.splits > 1 ? warp / kGeometry.rowWarps : 0;
  work.firstByte =
      kGeometry.parts > 1 ? warp / kGeometry.rowWarps * kOutTiles * 8 * kElementBytes : 0;
  return work;
}

__device__ __forceinline__ int64_t offsetOf(const Strides& strides, int batch, int head,
                                            int token) {
  return batch * strides.batch + head * strides.head + token * strides.token;
}

using Stride = std::conditional_t<hasWideStrides(kTile), uint64_t, uint32_t>;

// Moves an address in Q, K, V or the output by `count` strides.
template <typename Byte>
__device__ __forceinline__ Byte* advance(Byte* address, uint32_t count, int64_t stride) {
  return address + uint64_t{count} * (static_cast<Stride>(stride) * kElementBytes);
}

template <typename Byte>
__device__ __forceinline__ Byte* rowAddress(Byte* tensor, const Strides& strides, int batch,
                                            int head, int token) {
  return advance(advance(advance(tensor, batch, strides.batch), head, strides.head), token,
                 strides.token);
}

}  // namespace fmha::bert
