#include "dispatch/decode_cost.h"

#include <algorithm>
#include <cmath>

#include "dispatch/cost.h"
#include "kernels/decode/config.h"

namespace fmha::decode {
namespace {

// Fitted on an H100.
constexpr double kCacheBytesPerMicrosecond = 5.5e6 / 132;  // as kBytesPerMicrosecond, out of L2
constexpr double kBlockBytesPerMicrosecond = 68e3;  // the most that one multiprocessor takes in

int64_t sequencesOf(const Problem& problem) { return std::max(problem.shape.batch, 1); }

int64_t queriesOf(const Problem& problem) {
  const int64_t queries = problem.shape.qLen;
  return problem.offsets ? ceilDiv(queries, sequencesOf(problem)) : queries;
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

// Two limits that are nearly equal cost more than either.
double softMaximum(double a, double b) {
  const auto eighthPower = [](double x) { return x * x * x * x * x * x * x * x; };
  return std::sqrt(std::sqrt(std::sqrt(eighthPower(a) + eighthPower(b))));
}

}  // namespace

Work::Work(const Variant& variant, const Problem& problem, const Device& device)
    : variant_(variant), tile_(variant.tile), problem_(problem), device_(device) {
  const AttentionShape& shape = problem.shape;
  const int64_t rows = std::max<int64_t>(queriesOf(problem) * (shape.heads / shape.kvHeads), 1);
  const int rowTiles = static_cast<int>(ceilDiv<int64_t>(rows, tile_.rows));
  parts = ceilDiv(shape.vHeadSize, tile_.vHeadSize);
  tiles = problem.offsets ? 1 : rowTiles;
  lanes = int64_t{shape.kvHeads} * parts * tiles;
  runs = sequencesOf(problem) * (problem.offsets ? rowTiles : 1);
  steps_ = std::max(ceilDiv(static_cast<int>(visibleKeysOf(problem)), tile_.keys), 1);
  rows_ = static_cast<int>(std::min<int64_t>(rows, tile_.rows));
  reading_ = readingMicroseconds(problem, device);
}

bool Work::allows(const Split& split) const {
  const int64_t clusters = split.teams * lanes;
  if (split.ranks > 1 && variant_.sm != 90) return false;
  if (split.paired && (!usesTma(tile_) || tiles * parts % 2 != 0)) return false;
  if (sharedBytesOf(tile_, split.ranks) > device_.sharedPerBlock) return false;
  if (!isBalanced(split)) return clusters * split.ranks <= kMaxLength;
  return clusters * split.ranks <= kMaxBlocksThatSplit && clusters * tile_.rows <= kWorkspaceRows;
}

bool Work::isBalanced(const Split& split) const {
  const AttentionShape& shape = problem_.shape;
  if (split.teams == 1 || shape.kvLen <= kUnsplitKeys || shape.batch == 0) return false;
  if (!problem_.kvLengths && !problem_.offsets && shape.batch % split.teams == 0) return false;
  // The kernel counts steps in 32 bits, and garbage offsets may give each sequence every query.
  const double rows = 1.0 * shape.qLen * (shape.heads / shape.kvHeads);
  const double mostTiles = problem_.offsets ? std::ceil(rows / tile_.rows) : 1;
  return shape.batch * mostTiles * (shape.kvLen / tile_.keys + 1 + overheadSteps(split)) < 2e9;
}

int Work::overheadSteps(const Split& split) const {
  return (isWide(tile_) ? 4 : 2 * tile_.warps) * split.ranks;
}

std::vector<Split> Work::likelySplits() const {
  const int64_t batch = sequencesOf(problem_);
  std::vector<Split> splits;
  const auto add = [&](int ranks, bool paired) {
    if (!allows({1, ranks, paired})) return;
    int64_t most = std::max<int64_t>(concurrentBlocks(ranks) / (lanes * ranks), 1);
    if (problem_.shape.kvLen <= kUnsplitKeys) most = std::min(most, batch);
    for (; most > 0; most = ranks > 2 && most <= 8 ? most - 1 : most / 2) {
      // With equal lengths, a multiple or a divisor of the batch cuts fewer sequences.
      const int64_t aligned =
          most >= batch ? most / batch * batch : ceilDiv(batch, ceilDiv(batch, most));
      splits.push_back({static_cast<int>(aligned), ranks, paired});
      if (aligned != most) splits.push_back({static_cast<int>(most), ranks, paired});
    }
  };
  add(1, true);
  for (int ranks = 1; ranks <= kMaxRanks; ranks *= 2) add(ranks, false);
  return splits;
}

double Work::microseconds(const Split& split) const {
  const bool cuts = isBalanced(split) && runs % split.teams != 0;
  const double share = static_cast<double>(runs) / split.teams;
  const double segments = std::ceil(share) + (cuts && split.teams % runs != 0);
  const double steps = std::ceil((cuts ? share : segments) * steps_ / split.ranks);
  const int64_t blocks = lanes * split.teams * split.ranks;
  const double waves = ceilDiv(blocks, concurrentBlocks(split.ranks));

  const double terms = std::max(1 / share, 2.0);
  const double partialBytes = 4.0 * ceilDiv(rows_, split.ranks) * tile_.vHeadSize;
  const double merging = cuts ? 1.5 + 0.03 * terms + (terms + 1) * partialBytes / 60e3 : 0;
  return 2.4 + streamingMicroseconds(split, waves * steps, blocks / waves) +
         waves * segments * segmentMicroseconds(split, blocks / waves) + merging;
}

double Work::idleBytes(const Split& split) const {
  if (isWide(tile_) && 2 * reading_ < microseconds(split)) return 0;  // it would only delay Q
  const double idle = (isWide(tile_) ? 1.75 : 0.9) + 0.75 * isBalanced(split);
  return idle * kBytesPerMicrosecond * device_.multiprocessors;
}

// A cluster stays within one group of 16 or 18 multiprocessors, so large ones leave some idle, and
// two of them that land on the same ones halve each other's bandwidth.
int64_t Work::concurrentBlocks(int ranks) const {
  if (ranks > 2) return std::max(device_.multiprocessors * 10 / 11 / ranks, 1) * ranks;
  if (ranks == 2) return device_.multiprocessors;
  constexpr int kReservedBytes = 1024, kRegisters = 65536;
  const int byShared = device_.sharedPerMultiprocessor / (sharedBytesOf(tile_) + kReservedBytes);
  const int byRegisters = kRegisters / (ceilDiv(variant_.registers, 8) * 8 * tile_.warps * 32);
  return int64_t{device_.multiprocessors} * std::max(std::min(byShared, byRegisters), 1);
}

// For each block's steps: by its maths, by what its multiprocessor can load, by L2 or by memory.
double Work::streamingMicroseconds(const Split& split, double steps, double blocksAtOnce) const {
  const double sharing = std::max(blocksAtOnce / device_.multiprocessors, 1.0);
  const int width = loadedColumns(tile_);
  const double bytes = tile_.keys * cacheRowBytes(tile_.kvType, width);
  const int worked = is16Bit(tile_.kvType) ? width : tile_.headSize + tile_.vHeadSize;
  const bool fp4 = tile_.kvType == DType::kE2M1;
  const double wideColumn = usesTma(tile_) ? 0.00145 : fp4 ? 0.0042 : 0.0028;
  const double warpStep = (0.17 + 0.3 * worked / 256 + 0.024 * tile_.rows) * (fp4 ? 1.4 : 1);
  const double maths = isWide(tile_) ? 0.62 + wideColumn * tile_.headSize
                                     : warpStep * std::max(sharing / 8, 1.0 / tile_.warps);
  // Few blocks are spread evenly over the GPU only as clusters.
  const bool bunched = split.ranks == 1 && 2 * blocksAtOnce < device_.multiprocessors;
  const double step =
      std::max(maths, bytes / kBlockBytesPerMicrosecond * (bunched ? 1.35 : sharing));
  const double loaded = bytes * runs * steps_ * lanes / (1 + split.paired);
  // Lanes with a multiprocessor each stay in step, and L2 serves their equal requests together.
  const double sharedRate =
      (sharing > 1 && tiles * parts > 1 ? 1 : 1.6) * cacheBytesPerMicrosecond();
  return softMaximum(steps * step, softMaximum(reading_, loaded / sharedRate));
}

// To fill the ring, and to merge within the team.
double Work::segmentMicroseconds(const Split& split, double blocksAtOnce) const {
  const bool clusters = split.ranks > 1;
  if (!isWide(tile_)) {
    const double converting = is16Bit(tile_.kvType) ? 0 : 0.005 * std::max(tile_.headSize - 128, 0);
    return 0.08 * tile_.warps + 0.12 * tile_.rows + converting +
           clusters * (0.4 + 0.08 * split.ranks);
  }
  const double partialBytes = 4.0 * rows_ * tile_.vHeadSize;
  return 1 + 3 * blocksAtOnce * stageBytes(tile_) / cacheBytesPerMicrosecond() +
         partialBytes / 35e3 + clusters * (1 + partialBytes / 90e3) + 1.5 * split.paired;
}

double Work::cacheBytesPerMicrosecond() const {
  return kCacheBytesPerMicrosecond * device_.multiprocessors;
}

bool hasFewQueries(const Problem& problem, const Device& device) {
  constexpr int kContextRows = 128;
  const double tiles = 1.0 * problem.pairs() * problem.rowTiles(kContextRows);
  return queriesOf(problem) <= 32 || tiles < device.multiprocessors;
}

double readingMicroseconds(const Problem& problem, const Device& device) {
  const AttentionShape& shape = problem.shape;
  const int width = shape.headSize + (problem.latent ? 0 : shape.vHeadSize);
  const double bytes = cacheRowBytes(problem.kvType, width);
  return bytes * sequencesOf(problem) * visibleKeysOf(problem) * shape.kvHeads /
         (kBytesPerMicrosecond * device.multiprocessors);
}

}  // namespace fmha::decode
