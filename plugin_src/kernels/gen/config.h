// The gen context kernel's argument and its use of shared memory, for host and device.
#pragma once

#include "kernels/common/divisor.h"
#include "kernels/common/tensor_map.h"
#include "kernels/common/tile.h"

namespace fmha::gen {

// Tile::options. cubins/gen_rows.py repeats them.
enum Option : int {
  kLagging = 1,    // the maths of lagging.cuh, which gives no lse, rather than of overlapped.cuh
  kTwoBlocks = 2,  // share a multiprocessor
  kPaged = 4,      // reads K and V from pages, and only so
};

constexpr int kGroupThreads = 128;
constexpr int kGroupRows = 64;
constexpr int kWarpRows = 16;
constexpr int kMaxStepWords = 8;
constexpr int kFactorBytes = 128;  // see MathsWarp::presetScores()

FMHA_HOST_DEVICE constexpr int residentBlocks(Tile tile) {
  return tile.options & kTwoBlocks ? 2 : 1;
}
FMHA_HOST_DEVICE constexpr int sharedLimit(Tile tile) {
  return (228 / residentBlocks(tile) - 1) * 1024;
}

// A matrix in shared memory: side by side, panels of swizzled rows. TMA zero-fills the last one.
struct Panels {
  int rows, count, rowBytes;

  static FMHA_HOST_DEVICE constexpr Panels of(int rows, int bytes) {
    const int rowBytes =
        bytes > 64 ? 128 : 64;  // TMA takes as long for a narrow row as for a wide one
    return {rows, ceilDiv(bytes, rowBytes), rowBytes};
  }
  FMHA_HOST_DEVICE constexpr int panelBytes() const { return rows * rowBytes; }
  FMHA_HOST_DEVICE constexpr int bytes() const { return count * panelBytes(); }

  // Where a row's 16-byte chunk lies in its panel.
  FMHA_HOST_DEVICE constexpr uint32_t place(uint32_t row, uint32_t chunk) const {
    return row * rowBytes + (chunk ^ row % 8 / (128 / rowBytes)) * 16;
  }
};

// What the steps of one tile of queries share.
struct alignas(16) QueryTile {
  int32_t batch, head, firstRow, qLen;
  int32_t qStart, kvStart, kvLen, kvHead;  // with pages, kvStart is the row of their table
};
constexpr int kQueryTileRing = 8;

// One tile of queries against one tile of keys, as the planner describes it to the other warps.
struct alignas(16) Step {
  uint32_t keyBits[kMaxStepWords];  // from firstKey on: the keys that length and key mask leave
  uint32_t state;                   // a StepState
  int32_t firstKey;
};

FMHA_HOST_DEVICE constexpr int biasPitch(int keys, int elementBytes) {
  return keys * elementBytes + 16;
}

struct SharedLayout {
  Panels q, k;
  Panels loadedV, v;  // as TMA writes it and as wgmma reads it; one buffer, but for INT8
  Panels out;         // of one warp; with no panel, the output goes straight out
  int qStages;
  int biasPerWarp;
  // The lagging maths sums the weights by eight columns of ones that follow V's. They lie in V's
  // last panel if that has room, or else make a second one that all keys share.
  bool onesInV;
  int kStart, loadedVStart, vStart, onesStart, outStart, biasStart;
  int factorsStart, queryTilesStart, stepsStart, barriersStart, total;
};

FMHA_HOST_DEVICE constexpr SharedLayout sharedLayout(Tile tile, int qStages, int outPanels) {
  const int bytes = sizeOf(tile.type);
  const bool lags = tile.options & kLagging;
  SharedLayout s{};
  s.q = Panels::of(tile.rows, tile.headSize * bytes);
  s.k = Panels::of(tile.keys, tile.headSize * bytes);
  s.loadedV = Panels::of(tile.keys, tile.vHeadSize * bytes);
  s.v = Panels::of(tile.keys, tile.vHeadSize * 2);
  s.out = {kWarpRows, outPanels, 128};
  s.qStages = qStages;
  s.biasPerWarp = tile.scored ? kWarpRows * biasPitch(tile.keys, 4) : 0;
  s.onesInV = lags && tile.vHeadSize * 2 % s.v.rowBytes != 0;
  s.kStart = qStages * s.q.bytes();
  s.loadedVStart = s.kStart + tile.stages * s.k.bytes();
  s.vStart = s.loadedVStart + (bytes == 1 ? tile.stages * s.loadedV.bytes() : 0);
  s.onesStart = s.vStart + tile.stages * s.v.bytes();
  s.outStart = s.onesStart + (lags && !s.onesInV ? 16 * s.v.rowBytes : 0);
  s.biasStart = s.outStart + tile.warps * s.out.bytes();
  s.factorsStart = s.biasStart + tile.warps * s.biasPerWarp;
  // compute-sanitizer checks a factor as if it were stored in full.
  s.queryTilesStart = s.factorsStart + (bytes == 1 ? kFactorBytes + tile.keys * 32 : 0);
  s.stepsStart = s.queryTilesStart + kQueryTileRing * static_cast<int>(sizeof(QueryTile));
  s.barriersStart = s.stepsStart + 2 * tile.stages * static_cast<int>(sizeof(Step));
  s.total = s.barriersStart + (7 * tile.stages + qStages) * 8;
  return s;
}

// The roomiest layout that fits.
FMHA_HOST_DEVICE constexpr SharedLayout sharedLayout(Tile tile) {
  const int whole = tile.type == DType::kInt8 ? 0 : ceilDiv(tile.vHeadSize, 64);
  for (int qStages = tile.stages; qStages > 0; qStages /= 2) {
    for (int outPanels = whole; outPanels >= (whole > 0); --outPanels) {
      const SharedLayout layout = sharedLayout(tile, qStages, outPanels);
      if (layout.total <= sharedLimit(tile)) return layout;
    }
  }
  return sharedLayout(tile, 1, 0);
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

// The maps have the axes (column, token, head, batch).
struct Params {
  TensorMap q, k, v, out;
  Schedule schedule;
  int32_t ragged;       // a sequence's keys may end before the tensor does
  int32_t biasAligned;  // 16-bit, and every row starts on 16 bytes
  int32_t takesTurns;   // warpgroups start their products in a fixed order
  float scaleLog2;
  const char* biasEnd;
  int32_t boxKeys;  // of one copy from a page: a power of two that divides page and tile
  AttentionBuffers buffers;
  AttentionShape shape;
};

}  // namespace fmha::gen
