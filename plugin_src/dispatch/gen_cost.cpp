#include "dispatch/gen_cost.h"

#include <algorithm>
#include <cmath>

#include "dispatch/cost.h"
#include "dispatch/kv_splits.h"
#include "dispatch/widening.h"
#include "kernels/gen/config.h"

namespace fmha::gen {
namespace {

// For one consumer warpgroup's 64 queries.
constexpr double kMmaBytesPerClock = 64;    // of K or V
constexpr double kSoftmaxClocksPerKey = 4;  // at 16 exponentials a clock

// These decide how the last wave is cut, which the timings do not vary.
constexpr double kSplitKvTiles = 5;  // what stream-K adds to a block's share
constexpr double kCombineKvTilesPerSplit = 0.7;
constexpr double kFewerConsumersShare = 0.75;  // of a whole query tile's time, in 8 bits

// One consumer warpgroup's work on one KV tile.
struct KvTileClocks {
  double softmax;
  double alone;   // when no other consumer hides any of it
  double shared;  // what it takes of a busy multiprocessor
};

KvTileClocks kvTileClocks(const Tile& tile, const Problem& problem) {
  const double qk = tile.keys * tile.headSize * sizeOf(tile.type) / kMmaBytesPerClock;
  const int valueBytes = sizeOf(isPromoted(tile) ? DType::kE4M3 : DType::kF16);
  const double pv = tile.keys * tile.vHeadSize * valueBytes / kMmaBytesPerClock;
  double factor = tile.options & kBiasTiles ? kTmaBiasFactor : tile.scoreMod ? kScoreModFactor : 1;
  if (problem.shape.softcap > 0) factor *= kSoftcapFactor;
  if (tile.options & kNoBias) factor = kNoBiasFactor;
  if (tile.options & kExactSum) factor *= kExactSumFactor;
  if (isInt8(tile)) factor *= kInt8Factor;
  const bool copiesBias = problem.bias && !(tile.options & kBiasTiles);
  const double softmax =
      tile.keys * kSoftmaxClocksPerKey * factor + (copiesBias ? kBiasCopyClocks : 0);
  const double mmas = qk + pv;
  const double all = mmas + softmax;
  if (isPromoted(tile)) {
    const double alone = all + kPromotedKvTileClocks;
    return {softmax, alone, alone / 2};  // two consumers overlap
  }
  if (tile.options & kScoresFirst) {
    const double preset = isInt8(tile) ? kPresetClocks : 0;
    return {softmax, qk + std::max(pv, softmax) + kQkFirstKvTileClocks + preset,
            std::max(mmas, kQkFirstShare * all) + preset};
  }
  const double shared = tile.options & kLazyRescale ? kLazyShare * all + kLazyKvTileClocks
                                                    : kExactShare * all + kExactKvTileClocks;
  return {softmax, all, std::max(shared, kLeastMmaFactor * mmas)};
}

double wideningFactor(const Tile& tile) {
  if (widens(tile)) return tile.kvType == DType::kE2M1 ? kFp4WideningFactor : kFp8WideningFactor;
  const bool isWide = tile.vHeadSize > widening::kNarrowInt8HeadSize;
  return tile.kvType == DType::kInt8 && isWide ? kInt8WideningFactor : 1;
}

// For the producer's copies of one query tile.
double tmaClocks(const Tile& tile, const Workload& work, double kvTiles) {
  const SharedLayout layout = sharedLayout(tile);
  const bool isShort =
      work.problem.shape.headSize * sizeOf(tile.type) < layout.k.count * layout.k.rowBytes;
  const double present =
      std::min(kvTiles * tile.keys, work.keys) + std::min<double>(tile.rows, work.queries);
  const double absent = kvTiles * tile.keys + tile.rows - present;
  const double biasRows = kvTiles * layout.bias.count * layout.bias.rows;
  return (layout.loadedK.count + layout.loadedV.count) *
             (present * (isShort ? kTmaShortRowClocks : kTmaRowClocks) +
              absent * kTmaZeroRowClocks) +
         biasRows * kTmaRowClocks;
}

// For the tile scheduler to publish one query tile.
double schedulerClocks(const Problem& problem, double kvTiles) {
  const double reads = hasUnevenTiles(problem) + problem.kvLengths +
                       kvTiles * (problem.keyMask + problem.packedMask);
  return kvTiles * kSchedulerKvTileClocks + reads * kSchedulerReadClocks;
}

// Of a whole query tile's time, for the last wave with stream-K.
double shareOfWave(const Tail& tail) {
  return (tail.share + kSplitKvTiles + kCombineKvTilesPerSplit * tail.kvTiles / tail.share) /
         tail.kvTiles;
}

}  // namespace

bool hasUnevenTiles(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  return shape.windowLeft >= 0 || shape.windowRight >= 0 || shape.chunkSize > 0 ||
         problem.kvLengths || problem.keyMask || problem.packedMask || problem.offsets;
}

bool usesPingPong(const Tile& tile, const Problem& problem, const Device& device) {
  const Workload work = Workload::of(problem);
  const bool leavesIdleConsumers = work.queries <= tile.rows - kGroupRows &&
                                   2 * work.mostKvTiles(tile.rows, tile.keys) <= tile.stages;
  const bool hasNextTile = work.batchHeads > device.multiprocessors;
  return !(tile.options & kLazyRescale) || !(leavesIdleConsumers && hasNextTile);
}

Tail tailOf(const Tile& tile, const Problem& problem, const Device& device) {
  if (!skipsGroups(tile) || tile.options & kKvSplits || hasUnevenTiles(problem)) return {};
  const int blocks = device.multiprocessors;
  const int tiles = static_cast<int>(problem.batchHeads() * problem.queryTiles(tile.rows) % blocks);
  if (tiles == 0) return {};
  const int consumers = tile.rows / kGroupRows;
  const int parts = ceilDiv(consumers, ceilDiv(consumers, blocks / tiles));
  const Tail byRows = parts > 1 ? Tail{tiles, tiles * parts, parts} : Tail{};
  if (!isPromoted(tile) || problem.shape.kvLen <= kUnsplitKeys ||
      size_t{2} * blocks * partialBytes(tile) > kSplitBytes) {
    return byRows;
  }
  const int kvTiles = ceilDiv(problem.shape.kvLen, tile.keys);
  const int share = std::max(ceilDiv(tiles * kvTiles, blocks),
                             static_cast<int>(std::sqrt(kvTiles * kCombineKvTilesPerSplit)));
  const Tail byKeys{tiles, ceilDiv(tiles * kvTiles, share), 1, kvTiles, share};
  return shareOfWave(byKeys) < (parts > 1 ? kFewerConsumersShare : 1) ? byKeys : byRows;
}

int partsOf(const Tile& tile, const Problem& problem, const Device& device) {
  if (tile.options & kKvSplits) return kvSplitsOf(tile, problem, device);
  return ceilDiv(problem.shape.vHeadSize, tile.vHeadSize);
}

double microseconds(const Tile& tile, const Problem& problem, const Device& device) {
  const Workload work = Workload::of(problem);
  const int parts = partsOf(tile, problem, device), splits = tile.options & kKvSplits ? parts : 1;
  const double kvTiles = work.kvTiles(tile.rows, tile.keys) / splits;
  KvTileClocks kvTile = kvTileClocks(tile, problem);
  kvTile.alone *= wideningFactor(tile);
  kvTile.shared *= wideningFactor(tile);
  if (work.packed) {
    // The last KV tile is part empty, which counts the more the fewer there are.
    const double filled = kvTiles / (kvTiles + kPackedEmptyKvTiles);
    kvTile.alone = kvTile.alone * filled + kPackedKvTileClocks;
    kvTile.shared *= filled;
  }
  const double queryTiles = work.queryTiles(tile.rows);
  const double consumers = tile.rows / kGroupRows;
  const double busyConsumers =
      skipsGroups(tile) ? work.queryTiles(kGroupRows) / queryTiles : consumers;
  const bool masked = hasUnevenTiles(problem) || std::fmod(work.keys, tile.keys) != 0;
  const double diagonal =
      problem.shape.windowRight >= 0 ? std::min(1.0 * tile.rows / tile.keys, kvTiles) : 0;
  const double ends = kEpilogueClocksPerColumn * tile.vHeadSize +
                      (masked * kMaskShare + diagonal * kDiagonalShare) * kvTile.softmax;

  // The query tiles of one multiprocessor. Uneven ones are handed out as blocks become free.
  const double blocks = residentBlocks(tile);
  const double share = work.batchHeads * queryTiles * parts / device.multiprocessors;
  const bool dynamic = hasUnevenTiles(problem) && share > blocks;
  const double tiles = dynamic ? share + kUnevenTailShare * blocks : std::ceil(share);
  const double abreast =
      blocks * (usesPingPong(tile, problem, device) ? 1 : std::min(consumers / busyConsumers, 2.0));

  const Tail tail = tailOf(tile, problem, device);
  const double partConsumers = std::min(std::ceil(consumers / tail.parts), busyConsumers);
  const double consumerTiles = (tiles - 1) * busyConsumers + partConsumers;

  const double all = jointTime({consumerTiles * (kvTiles * kvTile.shared + ends),
                                std::max(tiles / abreast, 1.0) * (kvTiles * kvTile.alone + ends),
                                std::max(tiles / blocks, 1.0) * schedulerClocks(problem, kvTiles),
                                tiles * tmaClocks(tile, work, kvTiles), work.memoryClocks(device)});
  const double longest =
      ends +
      work.longestKvTiles(tile.rows, tile.keys) / splits *
          jointTime({kvTile.alone, (tiles > 1 ? busyConsumers : partConsumers) * kvTile.shared});
  const double saved = tail.share > 0 ? (1 - shareOfWave(tail)) / tiles : 0;
  const double clocks = std::max(all, longest) * (1 - saved);
  const double start = kLaunchClocks + kLaunchClocksPerWarp * tile.warps +
                       (work.packed ? kPackedLaunchClocks : 0) + (splits > 1 ? kCombineClocks : 0);
  return (start + clocks) / kClocksPerMicrosecond;
}

}  // namespace fmha::gen
