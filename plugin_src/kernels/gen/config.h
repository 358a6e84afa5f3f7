// The gen context kernel's argument and its use of shared memory, for host and device.
#pragma once

#include "kernels/common/divisor.h"
#include "kernels/common/tensor_map.h"
#include "kernels/common/tile.h"

namespace fmha::gen {

// Tile::options. The build reads these values, so that the rows in cubins/ can name them.
enum Option : int {
  kLazyRescale = 1,     // takes mainloop_lazy.cuh, which gives lse only with kExactSum
  kTwoBlocks = 2,       // share a multiprocessor
  kPaged = 4,           // reads K and V from pages; if they have 16 bits, only so
  kScoresFirst = 8,     // of the lazy main loop: Q x K before P x V, for two warpgroups
  kBiasTiles = 16,      // has a bias that TMA can load with K: see fitsBiasTiles()
  kNoBias = 32,         // modifies scores only by a soft cap or ALiBi, so it has room for more keys
  kExactSum = 64,       // of the lazy main loop: also adds up the unrounded probabilities, for lse
  kKvSplits = 128,      // of the lazy main loop: each row of the grid takes a share of the keys
  kDeviceScales = 256,  // of the lazy main loop: reads the scale inputs, for a copy of a cache
};

constexpr int kGroupThreads = 128;
constexpr int kGroupRows = 64;
constexpr int kWarpRows = 16;
constexpr int kMaxKvTileWords = 8;
constexpr int kOnes = 8;           // columns of them that follow V's, to sum the probabilities
constexpr int kFactorBytes = 128;  // see ConsumerWarp::presetScores()

// Both products are in 8 bits: see mainloop_promoted.cuh.
FMHA_HOST_DEVICE constexpr bool isPromoted(Tile tile) {
  return sizeOf(tile.type) == 1 && tile.kvType == DType::kE4M3;
}

FMHA_HOST_DEVICE constexpr DType keyTypeOf(Tile tile) {
  return tile.type == DType::kInt8 ? tile.type : tile.kvType;
}

// Without block scales. V is INT8 too, or its copy in FP16.
FMHA_HOST_DEVICE constexpr bool isInt8(Tile tile) {
  return tile.type == DType::kInt8 && !isPromoted(tile);
}

// See kScoreOffset, which is too small for wider heads.
FMHA_HOST_DEVICE constexpr bool offsetsScores(Tile tile) {
  return isPromoted(tile) && tile.type == DType::kInt8 && !tile.scoreMod && tile.headSize <= 128;
}

// 16-bit queries over an FP8 or FP4 cache: see widen.cuh.
FMHA_HOST_DEVICE constexpr bool widens(Tile tile) {
  return is16Bit(tile.type) && !is16Bit(tile.kvType);
}

// The lazy main loop lets the tensor cores sum P, if a product can have more columns.
FMHA_HOST_DEVICE constexpr bool sumsByOnes(Tile tile) {
  return tile.options & kLazyRescale && tile.vHeadSize < 256;
}

// A warpgroup has registers for 256 of V's columns. Each row of the grid then takes so many.
FMHA_HOST_DEVICE constexpr bool splitsColumns(Tile tile) { return tile.headSize > 256; }

// Warpgroups that have none of a tile's rows skip it.
FMHA_HOST_DEVICE constexpr bool skipsGroups(Tile tile) {
  return tile.rows > kGroupRows && (tile.options & kLazyRescale || isPromoted(tile));
}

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

// What the KV tiles of one tile of queries share.
struct alignas(16) QueryTile {
  int32_t batch, head, firstRow, qLen;
  int32_t qStart, kvStart, kvLen, kvHead;  // with pages, kvStart is the row of their table
};
constexpr int kQueryTileRing = 8;

// A KV tile of one query tile, as the tile scheduler describes it to the other warps.
struct alignas(16) KvTileRecord {
  uint32_t keyBits[kMaxKvTileWords];  // if it is masked: the keys that length and key mask leave
  uint32_t state;                     // a KvTileState
  int32_t firstKey;
  float scale;         // of the quantised forms: see kvTileScale()
  int32_t sharedTile;  // with stream-K, which query tile of the last wave this is; otherwise -1
};

FMHA_HOST_DEVICE constexpr int biasPitch(int keys, int elementBytes) {
  return keys * elementBytes + 16;
}

struct SharedLayout {
  Panels q;
  Panels loadedK, k, loadedV, v;  // as TMA writes them and as wgmma reads them; often one buffer
  Panels out;                     // of one warp; 8-bit forms and KV splits store from registers
  Panels bias;                    // of one stage, with kBiasTiles
  int qStages;
  int biasPerWarp;  // otherwise
  // For the lazy main loop, the ones lie in V's last panel if that has room, or else in a further
  // one. If that is the second, all keys and stages share it.
  bool onesInV;
  int loadedKStart, kStart, loadedVStart, vStart, onesStart, outStart, biasStart;
  int scalesStart, factorsStart, queryTilesStart, biasBatchesStart, recordsStart, barriersStart,
      total;
};

FMHA_HOST_DEVICE constexpr SharedLayout sharedLayout(Tile tile, int qStages, int outPanels) {
  const int bytes = sizeOf(tile.type);
  const bool hasOnes = sumsByOnes(tile);
  SharedLayout s{};
  s.q = Panels::of(tile.rows, tile.headSize * bytes);
  s.k = Panels::of(tile.keys, tile.headSize * bytes);
  s.loadedK = Panels::of(tile.keys, rowBytesOf(keyTypeOf(tile), tile.headSize));
  s.loadedV = Panels::of(tile.keys, rowBytesOf(tile.kvType, tile.vHeadSize));
  s.v = isPromoted(tile) ? Panels::of(tile.vHeadSize + kOnes, tile.keys)
                         : Panels::of(tile.keys, tile.vHeadSize * 2);
  s.out = {kWarpRows, outPanels, 128};
  s.qStages = qStages;
  s.bias = Panels::of(tile.rows, tile.options & kBiasTiles ? tile.keys * 2 : 0);
  const bool copiesBias = tile.scoreMod && !(tile.options & (kBiasTiles | kNoBias));
  s.biasPerWarp = copiesBias ? kWarpRows * biasPitch(tile.keys, 4) : 0;
  s.onesInV = hasOnes && tile.vHeadSize * 2 % s.v.rowBytes != 0;
  s.loadedKStart = qStages * s.q.bytes();
  s.kStart = s.loadedKStart + (widens(tile) ? tile.stages * s.loadedK.bytes() : 0);
  s.loadedVStart = s.kStart + tile.stages * s.k.bytes();
  if (hasOnes && tile.vHeadSize > 64 && !s.onesInV) ++s.v.count;
  s.vStart = s.loadedVStart + (is16Bit(tile.kvType) ? 0 : tile.stages * s.loadedV.bytes());
  s.onesStart = s.vStart + tile.stages * s.v.bytes();
  s.outStart = s.onesStart + (hasOnes && !s.onesInV && s.v.count == 1 ? 16 * s.v.rowBytes : 0);
  s.biasStart = s.outStart + tile.warps * s.out.bytes();
  s.scalesStart = s.biasStart + tile.warps * s.biasPerWarp + tile.stages * s.bias.bytes();
  const int scaleBytes = tile.kvType == DType::kE2M1 ? 2 * tile.headSize / kFp4Block : 0;
  s.factorsStart = s.scalesStart + 2 * tile.stages * tile.keys * scaleBytes;  // for each record
  // compute-sanitizer checks a factor as if it were stored in full.
  s.queryTilesStart =
      s.factorsStart + (isInt8(tile) || offsetsScores(tile) ? kFactorBytes + tile.keys * 32 : 0);
  s.biasBatchesStart = s.queryTilesStart + kQueryTileRing * static_cast<int>(sizeof(QueryTile));
  s.recordsStart = s.biasBatchesStart + (tile.scoreMod ? kQueryTileRing * 4 : 0);
  s.barriersStart = s.recordsStart + 2 * tile.stages * static_cast<int>(sizeof(KvTileRecord));
  s.total = s.barriersStart + (7 * tile.stages + qStages) * 8;
  return s;
}

// The roomiest layout that fits.
FMHA_HOST_DEVICE constexpr SharedLayout sharedLayout(Tile tile) {
  const bool staged = is16Bit(keyTypeOf(tile)) && !(tile.options & kKvSplits);
  const int whole = staged ? ceilDiv(tile.vHeadSize, 64) : 0;
  for (int qStages = tile.stages; qStages > 0; qStages /= 2) {
    for (int outPanels = whole; outPanels >= (whole > 0); --outPanels) {
      const SharedLayout layout = sharedLayout(tile, qStages, outPanels);
      if (layout.total <= sharedLimit(tile)) return layout;
    }
  }
  return sharedLayout(tile, 1, whole);  // too large
}

// Two warps could not widen a cache as fast as it is used, so a further warpgroup helps. With wider
// heads, the consumers cannot spare it the registers.
FMHA_HOST_DEVICE constexpr int producerGroups(Tile tile) {
  return widens(tile) && tile.vHeadSize <= 128 ? 2 : 1;
}

FMHA_HOST_DEVICE constexpr int threadsOf(Tile tile) {
  return tile.warps * 32 + producerGroups(tile) * kGroupThreads;
}

// In the promoted main loop, the KV tiles of the last wave may lie end to end and be dealt to the
// blocks in equal shares, which are shorter than a query tile's. stream_k.cuh merges the results.
struct StreamK {
  int32_t total;           // of the KV tiles; 0 for no split
  Divisor kvTiles, share;  // of a query tile, and of a block
  void* partials;
  uint32_t* counters;
};

// One block's part of the output, and the state of its softmax.
FMHA_HOST_DEVICE constexpr int partialBytes(Tile tile) {
  return tile.rows * (tile.vHeadSize + 8) * 4;
}

constexpr int kRun = 32;  // sequences that the tile scheduler looks at together, one in each lane

// Query tiles are numbered section by section. A section is a run of (sequence, head) pairs whose
// keys fit in L2 together; within it the last, longest tiles of every pair come first.
// The tiles of a last wave that would leave many blocks idle are cut into parts: of whole
// warpgroups, or by stream-K.
struct Schedule {
  int32_t tiles;  // each part counts as one
  int32_t wholeTiles, partRows;
  int32_t rowTiles;  // of one pair; with offsets, the slots of the whole batch
  int32_t lastSection;
  Divisor parts, sectionTiles, sectionPairs, lastSectionPairs, heads, group;
  uint32_t* counter;  // hands out the tiles of each row of the grid; null if blocks stride
  StreamK keys;
  int32_t drawsAhead;  // the next tile is drawn while this one is published
  // With offsets: see packed_order.cuh. The last class has no upper end.
  int32_t classes, classedSequences;
  Divisor classKeys, runs;
};

// Within a share of the soft cap, a polynomial has a relative error of 7e-7, and spares the
// special-function unit two thirds of its work. Terms go from the highest power down.
template <int kTerms>
struct CapPolynomial {
  static_assert(kTerms == 3 || kTerms == 5);
  static constexpr float kReach = kTerms == 3 ? 0.265f : 0.75f;

  // Of tanh(x) / x, in powers of x^2.
  static FMHA_HOST_DEVICE constexpr float tanhTerm(int n) {
    constexpr float kThree[] = {0.128225315f, -0.333223706f, 1};
    constexpr float kFive[] = {0.0131058376f, -0.0502779558f, 0.132682368f, -0.333296686f, 1};
    return kTerms == 3 ? kThree[n] : kFive[n];
  }

  // The same for a dot product, with its scale, and in units of log2.
  float terms[kTerms];
  int32_t largestSquare;  // of a dot product within reach, as bits; 0 if the terms are not set
};

// The maps have the axes (column or key, token, head, batch).
struct Params {
  TensorMap q, k, v, out;
  union {
    TensorMap bias;
    TensorMap transposedV;  // with the axes (key, column, run of keys, sequence and head)
  };
  Schedule schedule;
  int32_t ragged;          // a sequence's keys may end before the tensor does
  int32_t biasAligned;     // 16-bit, and every row starts on 16 bytes
  int32_t pingPong;        // warpgroups start their products in a fixed order
  int32_t transposedKeys;  // of each head's V: see kTransposedKeys
  DType sourceOfQ;         // see Problem
  float scaleLog2;
  CapPolynomial<3> shortCap;
  CapPolynomial<5> cap;
  const char* biasEnd;
  int32_t boxKeys;  // of one copy from a page: a power of two that divides page and tile
  AttentionBuffers buffers;
  AttentionShape shape;
};

}  // namespace fmha::gen
