// Where a sequence lies in its tensors, and which keys its queries may see. Every value that is
// read from the device is clamped here, so garbage lengths and offsets stay inside the tensors.
#pragma once

#include "kernels/common/params.h"
#include "kernels/ptx/launch.cuh"

namespace fmha {

struct Sequence {
  int qStart, qLen;    // qStart and kvStart are 0 without offsets
  int kvStart, kvLen;  // keys from kvLen on are hidden
};

// A half-open range of keys; empty when end <= begin.
struct KeyRange {
  int begin, end;
};

__device__ __forceinline__ int within(int value, int limit) { return min(max(value, 0), limit); }

__device__ __forceinline__ int clampedLoad(const int32_t* address, int limit) {
  return within(__ldg(address), limit);
}

// With `kEarly` it may be called before ptx::awaitEarlierKernels(), for a guess.
template <bool kEarly = false>
__device__ __forceinline__ Sequence sequenceOf(const AttentionShape& shape,
                                               const AttentionBuffers& buffers, int batch) {
  const auto load = [](const int32_t* at) { return kEarly ? ptx::loadEarly(at) : __ldg(at); };
  Sequence sequence{0, shape.qLen, 0, shape.kvLen};
  if (buffers.kvLengths != nullptr) sequence.kvLen = load(buffers.kvLengths + batch);
  if (buffers.qOffsets != nullptr) {
    sequence.qStart = within(load(buffers.qOffsets + batch), shape.qLen);
    const int count = within(load(buffers.qOffsets + batch + 1), shape.qLen) - sequence.qStart;
    sequence.qLen = count >= shape.leastQueries && count <= shape.mostQueries ? count : 0;
  }
  if (buffers.kvOffsets != nullptr) {
    sequence.kvStart = within(load(buffers.kvOffsets + batch), shape.kvLen);
    sequence.kvLen = within(load(buffers.kvOffsets + batch + 1), shape.kvLen) - sequence.kvStart;
    // One that is longer than the bias has no keys, so nothing is read outside the bias.
    if (sequence.qLen > shape.biasQueries || sequence.kvLen > shape.biasKeys) sequence.kvLen = 0;
  }
  sequence.kvLen = within(sequence.kvLen, shape.kvLen);  // last, so that the loads overlap
  return sequence;
}

// A sequence's part of the key mask. With offsets that has one row, for all packed keys.
__device__ __forceinline__ const int32_t* keyMaskOf(const AttentionShape& shape,
                                                    const AttentionBuffers& buffers, int batch,
                                                    int kvStart) {
  return buffers.keyMask + (batch * shape.keyMaskBatchStride + kvStart);
}

// What to add to a query's index to get its position among the keys.
__device__ __forceinline__ int diagonalOf(const AttentionShape& shape, const Sequence& sequence) {
  return shape.bottomRight ? sequence.kvLen - sequence.qLen : 0;
}

// The keys that length, window and chunk leave to a query. Both ends grow with the position, so
// a tile's first and last rows bound it.
__device__ __forceinline__ KeyRange visibleKeys(const AttentionShape& shape, int position,
                                                int kvLen) {
  KeyRange range{0, kvLen};
  if (shape.windowLeft >= 0) range.begin = max(position - shape.windowLeft, 0);
  if (shape.windowRight >= 0) range.end = min(position + shape.windowRight + 1, kvLen);
  if (shape.chunkSize > 0) {
    const int chunk = position < 0 ? -shape.chunkSize : position - position % shape.chunkSize;
    range.begin = max(range.begin, chunk);
    range.end = min(range.end, chunk + shape.chunkSize);
  }
  return range;
}

// Bit n is set if key `first + n` lies in the range.
__device__ __forceinline__ uint32_t rangeBits(KeyRange range, int first) {
  const uint32_t fromBegin = __funnelshift_lc(0u, ~0u, max(range.begin - first, 0));
  const uint32_t fromEnd = __funnelshift_lc(0u, ~0u, max(range.end - first, 0));
  return fromBegin & ~fromEnd;
}

}  // namespace fmha
