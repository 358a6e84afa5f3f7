#include "dispatch/cost.h"

#include <algorithm>
#include <cmath>

namespace fmha {
namespace {

constexpr double kPaddedShare = 0.625;  // of a padded batch's keys that are real

// The keys between the ends of the windows and chunks of `rows` queries.
double widestSpan(const AttentionShape& shape, double keys, int rows) {
  if (shape.windowLeft >= 0 && shape.windowRight >= 0) {
    keys = std::min<double>(keys, 0.0 + shape.windowLeft + shape.windowRight + rows);
  }
  return shape.chunkSize > 0 ? std::min<double>(keys, shape.chunkSize + rows) : keys;
}

}  // namespace

Workload Workload::of(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  const double sequences = problem.offsets ? std::max(shape.batch, 1) : 1;
  return {problem, 1.0 * shape.batch * shape.heads, std::max(shape.qLen / sequences, 1.0),
          shape.kvLen / (problem.paged ? 1 : sequences),
          (problem.kvLengths || (problem.keyMask && !problem.offsets)) && shape.batch > 1};
}

double Workload::kvTiles(int rows, int tileKeys) const {
  const AttentionShape& shape = problem.shape;
  double seen = padded ? keys * kPaddedShare : keys;
  if (shape.windowRight >= 0) {
    const double last = shape.bottomRight ? seen : queries;
    seen = std::min(seen, last - (std::min(queries, last) - rows) / 2 + shape.windowRight);
  }
  seen = widestSpan(shape, seen, rows);
  // Where the ends vary, the last KV tile is on average half full.
  return std::clamp(seen / tileKeys + (seen < keys ? 0.5 : 1), 1.0, mostKvTiles(rows, tileKeys));
}

double Workload::mostKvTiles(int rows, int tileKeys) const {
  return std::max(std::ceil(widestSpan(problem.shape, keys, rows) / tileKeys), 1.0);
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
