// The argument of widen.cu.
#pragma once

#include "kernels/common/params.h"

namespace fmha {

constexpr int kWidenThreads = 256;
constexpr int kWidenKeys = 64;  // of a block
constexpr int kWidenChunk = 8;  // values that a thread takes at a time

// K or V. Its copy is [batch, heads, keys, size], with a batch of 1 if there are offsets.
struct WidenPart {
  const uint8_t *values, *blockScales;
  Strides strides, scaleStrides;
  void* copy;
  Divisor chunks;  // of one row
};

// Block index, from the last = (sequence x heads + head) x tiles + tile. Row 0 of the grid takes V.
struct WidenParams {
  WidenPart v, k;
  AttentionShape shape;
  AttentionBuffers buffers;
  int32_t* kvOffsets;  // for pages beside offsets, whose copies lie end to end; otherwise null
  Strides copyRows;    // of both copies, in rows
  Divisor tiles, heads;
  DType from, to;
};

}  // namespace fmha
