// The decode kernels' argument and their use of shared memory, for host and device.
//
// A row is one query of one head. The rows of a key head are numbered token by token and cut into
// tiles. A head slice is a key head, a part of V's columns and a tile of rows. All head slices go
// through the keys in lockstep, so that what they share is read from memory once. In each, the KV
// tiles of the whole batch are dealt to KV splits. A split is a cluster of blocks, its ranks, which
// take its KV tiles in rotation.
#pragma once

#include "kernels/common/tensor_map.h"
#include "kernels/common/tile.h"

namespace fmha::decode {

// Tile::options. The build reads these values, so that the rows in cubins/ can name them.
constexpr int kWide = 1;    // wide.cu, for many rows; otherwise narrow.cu
constexpr int kLatent = 2;  // V is the start of K, and is not loaded

constexpr int kMaxRanks = 8;
constexpr int kMostGuessedSequences = 32;  // a lane checks each
constexpr int kMaxBlocksThatSplit = 1024;  // each has a counter
constexpr int kWorkspaceRows = 9216;  // splits x head slices x rows of a tile; each is there twice
constexpr int kRowStatistics = 4;     // floats after a partial row: maximum, sum, padding
constexpr int kPanel = 64;            // columns in a swizzled row of the wide kernel

FMHA_HOST_DEVICE constexpr bool isWide(Tile tile) { return tile.options & kWide; }
FMHA_HOST_DEVICE constexpr bool isLatent(Tile tile) { return tile.options & kLatent; }

// Over a quantised cache the narrow kernel works in FP16, and converts Q of any type to that.
FMHA_HOST_DEVICE constexpr bool takesQueries(Tile tile, DType type) {
  if (isWide(tile) || is16Bit(tile.kvType)) return type == tile.type;
  return is16Bit(type) || type == tile.kvType;
}

// With their block scales.
FMHA_HOST_DEVICE constexpr int cacheRowBytes(DType type, int values) {
  return rowBytesOf(type, values) + (type == DType::kE2M1 ? values / kFp4Block : 0);
}

// The wide kernel widens a quantised cache as it loads, unless Q has the same type.
FMHA_HOST_DEVICE constexpr bool usesTma(Tile tile) {
  return isWide(tile) && tile.type == tile.kvType;
}

FMHA_HOST_DEVICE constexpr int loadedColumns(Tile tile) {
  return tile.headSize + (isLatent(tile) ? 0 : tile.vHeadSize);
}

FMHA_HOST_DEVICE constexpr int stageBytes(Tile tile) {
  return tile.keys * cacheRowBytes(isWide(tile) ? tile.type : tile.kvType, loadedColumns(tile));
}

// The wide kernel holds this many columns of Q in registers, and the rest in shared memory. A
// latent head of 16 bits fills both to the last word.
FMHA_HOST_DEVICE constexpr int heldColumns(Tile tile) {
  return is16Bit(tile.type) && tile.headSize > 496 ? 496 : tile.headSize;
}

FMHA_HOST_DEVICE constexpr int controlBytes(Tile tile) { return tile.stages * 280 + 184; }

// In a cluster, a block of the narrow kernel also receives each rank's part of its own rows.
FMHA_HOST_DEVICE constexpr int sharedBytesOf(Tile tile, int ranks = 1) {
  if (!isWide(tile)) {
    const int inboxRows = ranks == 1 ? 0 : ceilDiv(tile.rows, ranks) * ranks;
    return tile.warps * tile.stages * stageBytes(tile) + 16 +
           inboxRows * (tile.vHeadSize + kRowStatistics) * 4;
  }
  const int tailColumns = tile.headSize - heldColumns(tile);
  return tile.stages * stageBytes(tile) + tile.rows * tailColumns * 2 + controlBytes(tile);
}

// Block index = (split x head slices + head slice) x ranks + rank, and
// head slice = (key head x parts + part) x tiles + tile.
struct Schedule {
  // With offsets `tiles` is 1, and the splits share out the tiles of rows too.
  Divisor ranks, headSlices, tiles, parts;
  Divisor group;  // query heads of one key head
  Divisor splits;
  int32_t streamK;         // splits get equal shares of the KV tiles, not whole sequences
  int32_t guesses;         // the shares are found while earlier kernels run: see findShare()
  int32_t margin;          // KV tiles charged for starting a sequence, and for ending it
  int32_t leastShare;      // with fewer KV tiles than this for each, some splits stay idle
  int32_t multicast;       // a cluster is two tiles, and each key is loaded for both at once
  int32_t streams;         // so few head slices share a key that L2 need not keep it
  int32_t lastOuterIndex;  // of K and V: the last page, or sequence
  uint32_t* counters;      // one for each block
};

constexpr int kPieceBytes = 16384;

// What head_start.cuh fetches. Unit = (index in the page table x batch + sequence) x pieces +
// piece.
struct HeadStart {
  struct Pool {
    const char* data;
    int32_t pageBytes;
  };
  Pool pools[2];  // K and V
  Divisor pieces, batch;
  int32_t piecesOfK, units;
};

struct Params {
  Schedule schedule;
  HeadStart headStart;
  AttentionBuffers buffers;
  AttentionShape shape;
  DType qType;
  int32_t modifiesScores;  // by a soft cap, a bias or ALiBi
};

// The maps have the axes (column of a panel, token, panel, head, batch or page).
struct WideParams {
  TensorMap k, v;
  Params common;
};

}  // namespace fmha::decode
