// What the host and the bert kernel agree on: the options, the geometry and the parameter.
#pragma once

#include "kernels/common/divisor.h"
#include "kernels/common/tile.h"

namespace fmha::bert {

// Tile::options. The build reads these values, so that the rows in cubins/ can name them.
enum Option : int {
  kTallWarps = 1,    // a warp takes 32 queries rather than 16, and so reads K and V half as often
  kHeldQueries = 2,  // Q stays in registers
  kHalfKvTiles = 4,  // a last KV tile that is at most half full costs half
  kFixedProbScale = 8,  // INT8: can round the probabilities to prob_scale, in a second pass
  kPaddingOnly = 16,    // has lengths and the key mask, but no other mask, offsets or sinks
  kResidentUnit = 32,   // times the blocks for which a multiprocessor must have registers
  kOffsetsOnly = 1024,  // for short sequences of a variable-length batch, and no other problem
  kSharedBias = 2048,   // shared_bias.cu, likewise for short sequences with one bias for all
};

constexpr int kWarpSize = 32;
constexpr int kChunkBytes = 16;        // of one copy, and of one row of an ldmatrix
constexpr int kMostWarpColumns = 256;  // of the output, for which a warp has registers

// How a tile is shared among the warps and laid out in shared memory.
struct Geometry {
  int threads;
  int warpRows;  // queries of one warp
  int rowWarps;  // warps with different queries
  int splits;    // warps with the same queries, which share out each KV tile's keys
  int parts;     // warps with the same queries and keys, which share out V's columns
  int warpKeys;  // keys of one warp in one KV tile
  int rowBytes;
  int tileBytes;     // of one KV tile's K, or V
  int ringStart;     // Q comes first; the output later takes its place
  int partialBytes;  // of one warp's result, which overwrites the ring if the keys are split
  int residentBlocks;
};

FMHA_HOST_DEVICE constexpr Geometry geometryOf(const Tile& tile) {
  Geometry g{};
  g.threads = tile.warps * kWarpSize;
  g.warpRows = tile.options & kTallWarps ? 32 : 16;
  g.rowWarps = tile.rows / g.warpRows;
  g.parts = ceilDiv(tile.headSize, kMostWarpColumns);
  g.splits = tile.warps / g.rowWarps / g.parts;
  g.warpKeys = tile.keys / g.splits;
  g.rowBytes = tile.headSize * sizeOf(tile.type);
  g.tileBytes = tile.keys * g.rowBytes;
  g.ringStart = tile.rows * g.rowBytes;
  // Each of a row's four lanes adds a maximum and a sum to its outputs.
  g.partialBytes = g.splits > 1 ? g.warpRows * (tile.headSize + 8) * sizeOf(DType::kF32) : 0;
  g.residentBlocks = tile.options % kOffsetsOnly / kResidentUnit;
  return g;
}

// With kSharedBias, a stage holds Q, K and V of one sequence.
FMHA_HOST_DEVICE constexpr int sequenceBytes(const Geometry& g) {
  return g.ringStart + 2 * g.tileBytes;
}

// Short sequences leave the ring's later stages unused, which makes room for more blocks.
constexpr int sharedBytesOf(const Tile& tile, int keys) {
  const Geometry g = geometryOf(tile);
  if (tile.options & kSharedBias) return tile.stages * sequenceBytes(g);
  const int kvTiles = (keys + tile.keys - 1) / tile.keys;
  const int ringBytes = 2 * (kvTiles < tile.stages ? kvTiles : tile.stages) * g.tileBytes;
  const int mergeBytes = tile.warps * g.partialBytes;
  return g.ringStart + (ringBytes > mergeBytes ? ringBytes : mergeBytes);
}

FMHA_HOST_DEVICE constexpr bool isGeneral(const Tile& tile) {
  return tile.scoreMod && !(tile.options & kSharedBias);
}

// Whether the variant also sums the probabilities before they are rounded, as `lse` needs.
FMHA_HOST_DEVICE constexpr bool hasExactSum(const Tile& tile) {
  return isGeneral(tile) || (tile.options & kFixedProbScale);
}

// Whether the variant takes any stride; the others need those of Q, K, V and the output to be
// below 4 GiB, which halves their address arithmetic.
FMHA_HOST_DEVICE constexpr bool hasWideStrides(const Tile& tile) { return isGeneral(tile); }

// Whether the variant has common/carry.cuh. Without it, one of 16 bits takes rows of one
// accumulation interval only. The encoder variants for heads of 64 would lose 2 to 14% on an H100,
// and others of that size take the long rows.
FMHA_HOST_DEVICE constexpr bool hasCarry(const Tile& tile) {
  return is16Bit(tile.type) && !(tile.options & kPaddingOnly && tile.headSize == 64);
}

// Whether the variant reads paged caches.
FMHA_HOST_DEVICE constexpr bool hasPages(const Tile& tile) {
  return isGeneral(tile) && tile.type != DType::kInt8;
}

// Blocks are numbered by (band, tile of queries from the last, pair). A band is a few adjacent
// (batch, head) pairs whose K and V share the cache; within it the tiles that a causal mask leaves
// longest start first. With offsets, a "tile" is a slot and the batch is 1.
struct Params {
  Divisor bandPairs, tiles, heads, headsPerKvHead;
  AttentionBuffers buffers;
  AttentionShape shape;
  bool biasInPairs;  // every even key's bias is aligned for one load with the next key's
  float sequencesPerSlot;
};

}  // namespace fmha::bert
