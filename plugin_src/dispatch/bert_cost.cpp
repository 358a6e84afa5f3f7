#include "dispatch/bert_cost.h"

#include <algorithm>
#include <cmath>

#include "dispatch/cost.h"
#include "kernels/bert/config.h"

namespace fmha::bert {
namespace {

constexpr int kWarpSchedulers = 4;   // of a multiprocessor
constexpr int kLeastRegisters = 32;  // with fewer, a multiprocessor runs out of threads first
// An mma.sync takes 16 queries x 8 keys x 32 bytes, and there are two products.
constexpr double kBytesPerMma = 16 * 8 * 32 / 2;

int residentBlocks(const Variant& variant, const Problem& problem, const Device& device) {
  return occupancy(variant.tile.warps, std::max(variant.registers, kLeastRegisters),
                   sharedBytesOf(variant.tile, problem.shape.kvLen), device);
}

}  // namespace

int64_t stridingBlocks(const Variant& variant, const Problem& problem, const Device& device) {
  const AttentionShape& shape = problem.shape;
  const int batch = std::max(shape.batch, 1);
  const int atOnce = device.multiprocessors * residentBlocks(variant, problem, device);
  const int rounds = ceilDiv(batch, std::max(atOnce / shape.heads, 1));
  return int64_t{ceilDiv(batch, rounds)} * shape.heads;
}

double microseconds(const Variant& variant, const Problem& problem, const Device& device) {
  const Tile& tile = variant.tile;
  const Geometry geometry = geometryOf(tile);
  const AttentionShape& shape = problem.shape;
  const Workload work = Workload::of(problem);
  const double blocks = work.queryTiles(tile.rows) * work.batchHeads;
  const int leastKeys = tile.options & kHalfKvTiles ? tile.keys / 2 : tile.keys;
  const int passes = shape.probScale > 0 && tile.type == DType::kInt8 ? 2 : 1;
  const double kvTiles = work.kvTiles(tile.rows, leastKeys) * leastKeys / tile.keys * passes;

  const double scores = geometry.warpRows * geometry.warpKeys / kWarpSize;
  const double mmas = geometry.warpKeys * geometry.rowBytes * geometry.warpRows / kBytesPerMma *
                      (1 + 1.0 / geometry.parts) / 2;
  const double factor = (hasExactSum(tile) ? kExactSumFactor : 1) *
                        (problem.shape.softcap > 0 && !problem.bias ? kSoftcapFactor : 1) *
                        (tile.type == DType::kInt8 ? kInt8Factor : 1);
  const double kvTileClocks = mmas * kMmaClocks + kKvTileClocks + scores * kScoreClocks * factor;
  const double endsClocks = kBlockClocks + (tile.options & kPaddingOnly ? 0 : kMaskClocks) +
                            (geometry.splits > 1 ? kMergeClocks : 0);
  const double warpClocks = kvTiles * kvTileClocks + endsClocks;
  // Absent rows are not loaded, and warps without queries only copy.
  const double queryTiles = work.queryTiles(tile.rows);
  const double busyWarps = work.queryTiles(geometry.warpRows) / queryTiles / geometry.rowWarps;
  double meanWarpClocks = kvTiles * kvTileClocks * busyWarps + endsClocks;
  // K and V, and Q and the output.
  const double keys = std::min(kvTiles * tile.keys, work.keys * passes);
  double bytes = 2 * (keys + work.queries / queryTiles) * geometry.rowBytes;
  double overhang = 0;  // by which the longest sequence's blocks outlast the others
  if (work.packed) {
    meanWarpClocks =
        kvTiles * kvTileClocks * busyWarps * kPackedKvTileFactor + endsClocks * kPackedEndsFactor;
    bytes = 2 * (work.kvTiles(tile.rows, 1) + work.queries / queryTiles) * geometry.rowBytes *
            kPackedLoadFactor;
    overhang = std::max(work.longestKvTiles(tile.rows, tile.keys) - kvTiles, 0.0) * kvTileClocks *
               kPackedOverhangShare;
  }
  // What a block takes of a busy multiprocessor, and how long it lasts on an idle one.
  const double busy =
      std::max(meanWarpClocks * tile.warps / kWarpSchedulers, bytes / kLoadBytesPerClock);
  const double alone =
      std::max(warpClocks, busy) + kvTiles * kKvTileLatencyClocks + kBlockLatencyClocks;

  const double share = std::ceil(blocks / device.multiprocessors);
  const double waves = std::ceil(share / residentBlocks(variant, problem, device));
  // A block that strides loads ahead, and so waits for memory only once.
  const double again = tile.options & kSharedBias ? warpClocks : alone;
  const double clocks = jointTime(
      {(share - 1) * busy + alone, (waves - 1) * again + alone, work.memoryClocks(device)});
  return (clocks + overhang) / kClocksPerMicrosecond;
}

}  // namespace fmha::bert
