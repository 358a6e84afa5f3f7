#include "dispatch/decode_cost.h"

#include <algorithm>
#include <cmath>

#include "dispatch/cost.h"
#include "kernels/decode/config.h"

namespace fmha::decode {
namespace {

constexpr double kSharpOverlapExponent = 8;  // for jointTime(): the stages hide nearly all waiting
constexpr int kNarrowWarpsAtFullSpeed = 8;   // on one multiprocessor
constexpr int kNarrowFreeColumns = 128;      // of Q, whose conversion the first loads hide

// These go into the kernel's schedule, which the timings do not vary.
constexpr int kWideOverheadKvTiles = 4;
constexpr int kNarrowOverheadKvTilesPerWarp = 2;
constexpr double kWideIdleMicroseconds = 1.75;  // before a block asks for its first keys
constexpr double kNarrowIdleMicroseconds = 0.9;
constexpr double kStreamKIdleMicroseconds = 0.75;  // more, to find its share

constexpr double kMostKvTiles = 2e9;  // the kernel counts them in 32 bits

int64_t sequencesOf(const Problem& problem) { return std::max(problem.shape.batch, 1); }

int64_t queriesOf(const Problem& problem) {
  const int64_t queries = problem.shape.qLen;
  if (!problem.offsets) return queries;
  // Beside prompts that another launch takes, most sequences have one query.
  const int64_t mean = ceilDiv(queries, sequencesOf(problem));
  return mean > problem.shape.mostQueries ? 1 : mean;
}

int64_t visibleKeysOf(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  int64_t keys = shape.kvLen / (problem.offsets && !problem.paged ? sequencesOf(problem) : 1);
  if (shape.windowLeft >= 0 && (shape.bottomRight || shape.windowRight >= 0)) {
    keys = std::min(keys, shape.windowLeft + std::max(shape.windowRight, 0) + queriesOf(problem));
  }
  if (shape.chunkSize > 0) keys = std::min(keys, shape.chunkSize + queriesOf(problem));
  return keys;
}

}  // namespace

Work::Work(const Variant& variant, const Problem& problem, const Device& device)
    : variant_(variant), tile_(variant.tile), problem_(problem), device_(device) {
  const AttentionShape& shape = problem.shape;
  const int64_t rows = std::max<int64_t>(queriesOf(problem) * (shape.heads / shape.kvHeads), 1);
  const int queryTiles = static_cast<int>(ceilDiv<int64_t>(rows, tile_.rows));
  parts = ceilDiv(shape.vHeadSize, tile_.vHeadSize);
  tiles = problem.offsets ? 1 : queryTiles;
  headSlices = int64_t{shape.kvHeads} * parts * tiles;
  runs = sequencesOf(problem) * (problem.offsets ? queryTiles : 1);
  kvTiles_ = std::max(ceilDiv(static_cast<int>(visibleKeysOf(problem)), tile_.keys), 1);
  rows_ = static_cast<int>(std::min<int64_t>(rows, tile_.rows));
  reading_ = readingMicroseconds(problem, device);
}

bool Work::allows(const Split& split) const {
  const int64_t clusters = split.count * headSlices;
  if (split.ranks > 1 && variant_.sm != 90) return false;
  if (split.multicast && (!usesTma(tile_) || tiles * parts % 2 != 0)) return false;
  if (sharedBytesOf(tile_, split.ranks) > device_.sharedPerBlock) return false;
  if (!isStreamK(split)) return clusters * split.ranks <= kMaxLength;
  return clusters * split.ranks <= kMaxBlocksThatSplit && clusters * tile_.rows <= kWorkspaceRows;
}

bool Work::isStreamK(const Split& split) const {
  const AttentionShape& shape = problem_.shape;
  if (split.count == 1 || shape.kvLen <= kUnsplitKeys || shape.batch == 0) return false;
  if (!problem_.kvLengths && !problem_.offsets && shape.batch % split.count == 0) return false;
  // Garbage offsets may give each sequence every query.
  const double rows = 1.0 * std::min(shape.qLen, shape.mostQueries) * (shape.heads / shape.kvHeads);
  const double mostTiles = problem_.offsets ? std::ceil(rows / tile_.rows) : 1;
  return shape.batch * mostTiles * (shape.kvLen / tile_.keys + 1 + overheadKvTiles(split)) <
         kMostKvTiles;
}

int Work::overheadKvTiles(const Split& split) const {
  return (isWide(tile_) ? kWideOverheadKvTiles : kNarrowOverheadKvTilesPerWarp * tile_.warps) *
         split.ranks;
}

std::vector<Split> Work::likelySplits() const {
  const int64_t batch = sequencesOf(problem_);
  std::vector<Split> splits;
  const auto add = [&](int ranks, bool multicast) {
    if (!allows({1, ranks, multicast})) return;
    int64_t most = std::max<int64_t>(concurrentBlocks(ranks) / (headSlices * ranks), 1);
    if (problem_.shape.kvLen <= kUnsplitKeys) most = std::min(most, batch);
    constexpr int kFewSplits = 8;  // below which each count of large clusters is tried
    for (; most > 0; most = ranks > 2 && most <= kFewSplits ? most - 1 : most / 2) {
      // With equal lengths, a multiple or a divisor of the batch cuts fewer sequences.
      const int64_t aligned =
          most >= batch ? most / batch * batch : ceilDiv(batch, ceilDiv(batch, most));
      splits.push_back({static_cast<int>(aligned), ranks, multicast});
      if (aligned != most) splits.push_back({static_cast<int>(most), ranks, multicast});
    }
  };
  add(1, true);
  for (int ranks = 1; ranks <= kMaxRanks; ranks *= 2) add(ranks, false);
  return splits;
}

double Work::microseconds(const Split& split) const {
  const bool cuts = isStreamK(split) && runs % split.count != 0;
  const double share = static_cast<double>(runs) / split.count;
  const double segments = std::ceil(share) + (cuts && split.count % runs != 0);
  const double kvTiles = std::ceil((cuts ? share : segments) * kvTiles_ / split.ranks);
  const int64_t blocks = headSlices * split.count * split.ranks;
  const double waves = ceilDiv(blocks, concurrentBlocks(split.ranks));

  const double terms = std::max(1 / share, 2.0);
  const double bytes = partialBytes(ceilDiv(rows_, split.ranks));
  const double combining = cuts ? kCombineMicroseconds + kCombineMicrosecondsPerSplit * terms +
                                      (terms + 1) * bytes / kCombineBytesPerMicrosecond
                                : 0;
  const double restarts = isWide(tile_) ? 0 : (waves * segments - 1) * kNarrowRestartMicroseconds;
  const bool uneven = Workload::of(problem_).packed && queriesOf(problem_) > kFewQueries;
  return kLaunchMicroseconds + (uneven ? kUnevenQueriesMicroseconds : 0) +
         mainLoopMicroseconds(split, waves * kvTiles, blocks / waves) +
         waves * segments * endsMicroseconds(split, blocks / waves) + restarts + combining;
}

double Work::idleBytes(const Split& split) const {
  if (isWide(tile_) && 2 * reading_ < microseconds(split)) return 0;  // it would only delay Q
  const double idle = (isWide(tile_) ? kWideIdleMicroseconds : kNarrowIdleMicroseconds) +
                      kStreamKIdleMicroseconds * isStreamK(split);
  return idle * kMemoryBytesPerMicrosecond * device_.multiprocessors;
}

// Two clusters that land on the same multiprocessors halve each other's bandwidth.
int64_t Work::concurrentBlocks(int ranks) const {
  if (ranks > 2) return std::max(inLargeClusters(device_.multiprocessors) / ranks, 1) * ranks;
  if (ranks == 2) return device_.multiprocessors;
  return int64_t{device_.multiprocessors} *
         occupancy(tile_.warps, variant_.registers, sharedBytesOf(tile_), device_);
}

// Of one block's MMAs and softmax, beside `sharing` - 1 other blocks on its multiprocessor.
double Work::kvTileMicroseconds(double sharing) const {
  const bool fp4 = tile_.kvType == DType::kE2M1;
  const double bias = problem_.bias * kBiasRowMicroseconds * (isWide(tile_) ? 2 : tile_.rows / 4);
  if (isWide(tile_)) {
    const double perColumn = usesTma(tile_) ? kWideTmaMicrosecondsPerColumn
                             : fp4          ? kWideFp4MicrosecondsPerColumn
                                            : kWideFp8MicrosecondsPerColumn;
    return kWideKvTileMicroseconds + perColumn * tile_.headSize + bias;
  }
  const int columns =
      is16Bit(tile_.kvType) ? loadedColumns(tile_) : tile_.headSize + tile_.vHeadSize;
  const double ofWarp = (kNarrowKvTileMicroseconds + kNarrowMicrosecondsPerColumn * columns +
                         kNarrowMicrosecondsPerRow * tile_.rows) *
                        (fp4 ? kNarrowFp4Factor : 1);
  return (ofWarp + bias) * std::max(sharing / kNarrowWarpsAtFullSpeed, 1.0 / tile_.warps);
}

// For each block's KV tiles: by its compute, by what its multiprocessor can load, by L2 or by
// memory.
double Work::mainLoopMicroseconds(const Split& split, double kvTiles, double blocksAtOnce) const {
  const double sharing = std::max(blocksAtOnce / device_.multiprocessors, 1.0);
  const double bytes = tile_.keys * cacheRowBytes(tile_.kvType, loadedColumns(tile_));
  // Few blocks are spread evenly over the GPU only as clusters.
  const bool bunched = split.ranks == 1 && 2 * blocksAtOnce < device_.multiprocessors;
  const double kvTile =
      std::max(kvTileMicroseconds(sharing),
               bytes / kLoadBytesPerMicrosecond * (bunched ? kBunchedLoadFactor : sharing));
  const double loaded = bytes * runs * kvTiles_ * headSlices / (1 + split.multicast);
  // Head slices with a multiprocessor each stay in lockstep.
  const double l2Rate =
      (sharing > 1 && tiles * parts > 1 ? 1 : kLockstepL2Factor) * l2BytesPerMicrosecond();
  return jointTime({kvTiles * kvTile, reading_, loaded / l2Rate}, kMainLoopExponent);
}

// A block's prologue and epilogue for one sequence: to fill the stages, and to merge the ranks.
double Work::endsMicroseconds(const Split& split, double blocksAtOnce) const {
  const bool clusters = split.ranks > 1;
  if (!isWide(tile_)) {
    const int converted =
        is16Bit(tile_.kvType) ? 0 : std::max(tile_.headSize - kNarrowFreeColumns, 0);
    return kNarrowEndsMicrosecondsPerWarp * tile_.warps +
           kNarrowEndsMicrosecondsPerRow * tile_.rows +
           kNarrowEndsMicrosecondsPerColumn * converted +
           clusters *
               (kNarrowClusterMicroseconds + kNarrowClusterMicrosecondsPerRank * split.ranks);
  }
  const double bytes = partialBytes(rows_);
  return kWideEndsMicroseconds +
         kWideFillStages * blocksAtOnce * stageBytes(tile_) / l2BytesPerMicrosecond() +
         bytes / kWideStoreBytesPerMicrosecond +
         clusters * (kWideClusterMicroseconds + bytes / kWideClusterBytesPerMicrosecond) +
         kWideMulticastMicroseconds * split.multicast;
}

double Work::partialBytes(int rows) const { return 1.0 * sizeof(float) * rows * tile_.vHeadSize; }

double Work::l2BytesPerMicrosecond() const {
  return kL2BytesPerMicrosecond * device_.multiprocessors;
}

bool hasFewQueries(const Problem& problem, const Device& device) {
  const double tiles = 1.0 * problem.batchHeads() * problem.queryTiles(kContextRows);
  return queriesOf(problem) <= kFewQueries || tiles < device.multiprocessors;
}

double readingMicroseconds(const Problem& problem, const Device& device) {
  const AttentionShape& shape = problem.shape;
  const int width = shape.headSize + (problem.latent ? 0 : shape.vHeadSize);
  const double bytes = cacheRowBytes(problem.kvType, width);
  return bytes * sequencesOf(problem) * visibleKeysOf(problem) * shape.kvHeads /
         (kMemoryBytesPerMicrosecond * device.multiprocessors);
}

double besideReading(double microseconds, double reading) {
  reading *= kContextReadingFactor;
  return jointTime({microseconds, reading}, kSharpOverlapExponent) +
         std::min({microseconds, reading, kUnhiddenMicroseconds});
}

}  // namespace fmha::decode
