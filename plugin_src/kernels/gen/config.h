// The gen context kernel's argument and its use of shared memory, for host and device.
#pragma once

#include "kernels/common/divisor.h"
#include "kernels/common/tile.h"

namespace fmha::gen {

// Tile::options. cubins/gen_rows.py repeats them.
constexpr int kPingPong = 1;        // warpgroups take turns to start their products
constexpr int kIntegerMax = 2;      // see Softmax
constexpr int kSumByProduct = 4;    // a column of ones beside V makes the row sums
constexpr int kPolynomialUnit = 8;  // times n: one exponential in n is a polynomial

constexpr int kSharedLimit = 227 * 1024;
constexpr int kGroupThreads = 128;
constexpr int kWarpRows = 16;
constexpr int kMaxStepWords = 8;

// A tile of Q, K or V is stored as panels of this many columns; TMA zero-fills the last one.
FMHA_HOST_DEVICE constexpr int panelColumns(int size) {
  return ceilDiv(size, 64) * 2 == ceilDiv(size, 32) ? 64 : 32;
}

FMHA_HOST_DEVICE constexpr int tileBytes(int rows, int size) {
  return rows * ceilDiv(size, panelColumns(size)) * panelColumns(size) * 2;
}

// What the steps of one tile of queries share.
struct alignas(16) QueryTile {
  int32_t batch, head, firstRow, qLen;
  int32_t qStart, kvStart, kvLen, kvHead;
};
constexpr int kQueryTileRing = 8;

// One tile of queries against one tile of keys, as the planner describes it to the other warps.
struct Step {
  uint32_t state;  // a StepState
  int32_t firstKey;
  uint32_t keyBits[kMaxStepWords];  // the key mask from firstKey on; all ones without one
};

// Byte offsets.
struct SharedLayout {
  int qStages;
  int scratchPerWarp;  // for the bias and for the output; 0 if the output goes straight out
  int k, v, ones, scratch, queryTiles, steps, barriers, total;
};

constexpr int kOutputPitch = 64 * 2 + 16;
FMHA_HOST_DEVICE constexpr int biasPitch(int keys, int elementBytes) {
  return keys * elementBytes + 16;
}

FMHA_HOST_DEVICE constexpr SharedLayout sharedLayout(Tile tile, int qStages, int scratchPerWarp) {
  SharedLayout layout{qStages, scratchPerWarp, 0, 0, 0, 0, 0, 0, 0, 0};
  layout.k = qStages * tileBytes(tile.rows, tile.headSize);
  layout.v = layout.k + tile.stages * tileBytes(tile.keys, tile.headSize);
  layout.ones = layout.v + tile.stages * tileBytes(tile.keys, tile.vHeadSize);
  layout.scratch = layout.ones + (tile.options & kSumByProduct ? tileBytes(16, tile.vHeadSize) : 0);
  layout.queryTiles = layout.scratch + tile.warps * scratchPerWarp;
  layout.steps = layout.queryTiles + kQueryTileRing * static_cast<int>(sizeof(QueryTile));
  layout.barriers = layout.steps + 2 * tile.stages * static_cast<int>(sizeof(Step));
  layout.total = layout.barriers + (7 * tile.stages + qStages) * 8;
  return layout;
}

// The roomiest layout that fits.
FMHA_HOST_DEVICE constexpr SharedLayout sharedLayout(Tile tile) {
  const int scratch = kWarpRows * (tile.scored ? biasPitch(tile.keys, 4) : kOutputPitch);
  for (int qStages = 2; qStages > 0; --qStages) {
    const SharedLayout layout = sharedLayout(tile, qStages, scratch);
    if (layout.total <= kSharedLimit) return layout;
  }
  return sharedLayout(tile, 1, tile.scored ? scratch : 0);
}

FMHA_HOST_DEVICE constexpr int threadsOf(Tile tile) { return tile.warps * 32 + kGroupThreads; }

// Query tiles are numbered section by section. A section is a run of (sequence, head) pairs whose
// keys fit in L2 together; within it the last, longest tiles of every pair come first.
struct Schedule {
  int32_t tiles;
  int32_t rowTiles;  // of one pair; with offsets, the slots of the whole batch
  int32_t lastSection;
  Divisor sectionTiles, sectionPairs, lastSectionPairs, heads, group;
  uint32_t* counter;  // hands out tiles; null if each block strides through them
};

struct alignas(64) TensorMap {
  unsigned char opaque[128];
};

// The maps have the axes (column, token, head, batch).
struct Params {
  TensorMap q, k, v;
  AttentionShape shape;
  AttentionBuffers buffers;
  Schedule schedule;
  int32_t ragged;       // a sequence's keys may end before the tensor does
  int32_t biasAligned;  // 16-bit, and every row starts on 16 bytes
  float scaleLog2;
};

}  // namespace fmha::gen
