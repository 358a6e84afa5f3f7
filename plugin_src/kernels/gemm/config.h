// The GEMM kernel's argument and its use of shared memory, for host and device.
//
// The kernel multiplies activations, whose rows are tokens, by weights, whose rows are channels.
// Only tokens can be ragged. A Tile's `rows` are its tokens and its `keys` its channels.
//
// wgmma takes 64 rows of its left operand, and any multiple of 8 of its right one. A wide tile has
// the tokens on the left. A narrow one swaps the operands, so that it can have as few as 8 tokens.
#pragma once

#include "kernels/common/tensor_map.h"
#include "kernels/common/tile.h"

namespace fmha::gemm {

// The size of a depth tile, the channels of an output tile, and a scale's block.
constexpr int kBlock = 128;
constexpr int kConsumerWarps = 8;
constexpr int kWarpRows = 16;  // of the left operand
constexpr int kPanelBytes = 128;
constexpr int kMaxRanks = 8;
constexpr int kFactors = 3;  // scales of a whole batch: one for each operand, and the output's
constexpr int kSumPitch = kBlock + 4;  // floats of a token, in a narrow tile's staging area

FMHA_HOST_DEVICE constexpr bool isWide(Tile tile) { return tile.rows >= kBlock; }
FMHA_HOST_DEVICE constexpr int leftRowsOf(Tile tile) { return isWide(tile) ? tile.rows : kBlock; }
FMHA_HOST_DEVICE constexpr int rightRowsOf(Tile tile) { return isWide(tile) ? kBlock : tile.rows; }
FMHA_HOST_DEVICE constexpr int stageBytesOf(Tile tile) { return (tile.rows + kBlock) * kBlock; }
FMHA_HOST_DEVICE constexpr int residentBlocks(Tile tile) { return tile.rows < 64 ? 2 : 1; }

// A wide tile has a whole producer warpgroup, whose registers go to the consumers.
FMHA_HOST_DEVICE constexpr int threadsOf(Tile tile) {
  return (kConsumerWarps + (isWide(tile) ? 4 : 1)) * 32;
}

FMHA_HOST_DEVICE constexpr int stagingBytesOf(Tile tile) {
  return isWide(tile) ? kConsumerWarps * kWarpRows * kBlock * 2 : tile.rows * kSumPitch * 4;
}

FMHA_HOST_DEVICE constexpr int sharedBytesOf(Tile tile) {
  return tile.stages * (stageBytesOf(tile) + 16) + stagingBytesOf(tile);
}

// In elements. A tensor that has no batch axis has the stride 0 for it.
struct MatrixStrides {
  int64_t batch = 0, row = 0;
};

struct Shape {
  int32_t batch = 0;
  int32_t tokens = 0;  // of one batch; if they are ragged, of all
  int32_t channels = 0, depth = 0;
  DType outType = DType::kF16;
  float scale = 1;
  MatrixStrides activations, weights, activationScales, weightScales;
  MatrixStrides out, outScales;  // their rows are tokens
  int64_t outChannelStride = 1;
  int32_t factorStrides[kFactors] = {};  // 1 for one value in each batch, 0 for one in all
};

// All but `activations`, `weights` and `out` may be null.
struct Buffers {
  const void *activations = nullptr, *weights = nullptr;
  const float *activationScales = nullptr, *weightScales = nullptr;
  const float* factors[kFactors] = {};
  const int32_t* offsets = nullptr;
  void* out = nullptr;
  float* outScales = nullptr;
};

// A cluster is persistent, and takes items in turn. An item is one tile, or for a pair two wide
// tiles of the same tokens. The ranks of a cluster share out the depth of a narrow tile.
struct Schedule {
  int32_t clusters;
  int32_t items;  // if the tokens are ragged, an upper bound
  Divisor ranks;
  int32_t multicast;
  int32_t depthTiles;
  Divisor tokenItems;    // in one batch, unless the tokens are ragged
  Divisor channelItems;  // in one batch
  int32_t alignedOut;    // the channels are contiguous, and each token starts at 16 bytes
};

// The maps have the axes (column, row, batch, 1).
struct Params {
  TensorMap left, right, out;
  Schedule schedule;
  Shape shape;
  Buffers buffers;
};

}  // namespace fmha::gemm
