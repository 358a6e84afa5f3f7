#include "dispatch/cost.h"

#include <algorithm>
#include <cmath>
#include <iterator>

namespace fmha {
namespace {

constexpr double kPaddedShare = 0.625;  // of a padded batch's keys that are real
// The mean lengths of the quarters of a packed batch, as multiples of the whole batch's.
constexpr double kQuarters[] = {0.45, 0.75, 1.05, 1.75};

// The keys between the ends of the windows and chunks of `rows` queries.
double widestSpan(const AttentionShape& shape, double keys, int rows) {
  if (shape.windowLeft >= 0 && shape.windowRight >= 0) {
    keys = std::min<double>(keys, 0.0 + shape.windowLeft + shape.windowRight + rows);
  }
  return shape.chunkSize > 0 ? std::min<double>(keys, shape.chunkSize + rows) : keys;
}

// The keys that a tile of `rows` queries sees, on average.
double keysSeen(const AttentionShape& shape, double queries, double keys, int rows) {
  if (shape.windowRight >= 0) {
    const double last = shape.bottomRight ? keys : queries;
    keys = std::min(keys, last - (std::min(queries, last) - rows) / 2 + shape.windowRight);
  }
  return widestSpan(shape, keys, rows);
}

// Where the ends vary, the last tile is on average half full.
double tilesOfVaried(double length, int size) { return std::max(length / size + 0.5, 1.0); }

}  // namespace

Workload Workload::of(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  const double sequences = problem.offsets ? std::max(shape.batch, 1) : 1;
  return {problem,
          1.0 * shape.batch * shape.heads,
          std::max(shape.qLen / sequences, 1.0),
          shape.kvLen / (problem.paged ? 1 : sequences),
          (problem.kvLengths || problem.joinedPages || (problem.keyMask && !problem.offsets)) &&
              shape.batch > 1,
          problem.offsets && !problem.paged && !problem.joinedPages && shape.batch > 1};
}

double Workload::queryTiles(int rows) const {
  if (!packed) return std::ceil(queries / rows);
  double tiles = 0;
  for (const double share : kQuarters) tiles += tilesOfVaried(queries * share, rows);
  return tiles / std::size(kQuarters);
}

double Workload::kvTiles(int rows, int tileKeys) const {
  const AttentionShape& shape = problem.shape;
  if (packed) {
    double pairs = 0;
    for (const double share : kQuarters) {
      pairs += tilesOfVaried(queries * share, rows) *
               tilesOfVaried(keysSeen(shape, queries * share, keys * share, rows), tileKeys);
    }
    return pairs / std::size(kQuarters) / queryTiles(rows);
  }
  const double seen = keysSeen(shape, queries, padded ? keys * kPaddedShare : keys, rows);
  const double most = mostKvTiles(rows, tileKeys);
  return seen < keys ? std::min(tilesOfVaried(seen, tileKeys), most) : most;
}

double Workload::mostKvTiles(int rows, int tileKeys) const {
  return std::max(std::ceil(widestSpan(problem.shape, keys, rows) / tileKeys), 1.0);
}

double Workload::longestKvTiles(int rows, int tileKeys) const {
  if (!packed) return mostKvTiles(rows, tileKeys);
  const double longest = std::min<double>(keys * kPackedLongestFactor, problem.shape.kvLen);
  return tilesOfVaried(widestSpan(problem.shape, longest, rows), tileKeys);
}

double Workload::memoryClocks(const Device& device) const {
  const AttentionShape& shape = problem.shape;
  const double rows = queries * shape.heads + keys * (padded ? kPaddedShare : 1) * shape.kvHeads;
  const double bytes =
      shape.batch * rows * (shape.headSize + shape.vHeadSize) * sizeOf(problem.type);
  const double missed = std::clamp(2 * bytes / device.l2Bytes - 1, 0.0, 1.0);
  return bytes * missed / kMemoryBytesPerClock / device.multiprocessors;
}

int occupancy(int warps, int registersPerThread, int sharedBytes, const Device& device) {
  constexpr int kRegisters = 64 * 1024, kRegistersPerAllocation = 8, kThreadsPerWarp = 32;
  constexpr int kReservedBytesPerBlock = 1024;
  const int allocated =
      ceilDiv(registersPerThread, kRegistersPerAllocation) * kRegistersPerAllocation;
  const int byRegisters = kRegisters / (allocated * warps * kThreadsPerWarp);
  const int byShared = device.sharedPerMultiprocessor / (sharedBytes + kReservedBytesPerBlock);
  return std::max(std::min(byRegisters, byShared), 1);
}

double jointTime(std::initializer_list<double> times, double exponent) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, exponent);
  return std::pow(sum, 1 / exponent);
}

}  // namespace fmha
