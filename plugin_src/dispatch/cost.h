// What the cost models of the families share. Their fitted constants are in fitted.h.
#pragma once

#include <initializer_list>

#include "dispatch/fitted.h"
#include "dispatch/problem.h"

namespace fmha {

constexpr double kClocksPerMicrosecond = 1755;
// The peak of an H100's memory, for each multiprocessor. Other GPUs' rates roughly follow their
// count.
constexpr double kMemoryBytesPerMicrosecond = 3.15e6 / 132;

// A problem as the host can know it. Lengths and masks are on the device, so they are guessed.
struct Workload {
  const Problem& problem;
  double batchHeads;     // sequences x heads
  double queries, keys;  // of one sequence
  bool padded;
  bool packed;  // `queries` and `keys` are the means of lengths that vary as those of texts do

  static Workload of(const Problem& problem);

  // The tiles of `rows` queries in one sequence, on average.
  double queryTiles(int rows) const;

  // The KV tiles of `tileKeys` that a tile of `rows` queries takes: on average, and at most.
  double kvTiles(int rows, int tileKeys) const;
  double mostKvTiles(int rows, int tileKeys) const;
  // The latter, for the longest sequence rather than the mean one.
  double longestKvTiles(int rows, int tileKeys) const;

  // To move the tensors once, as far as they do not stay in L2.
  double memoryClocks(const Device& device) const;
};

// The blocks that one multiprocessor has the registers and the shared memory for; at least 1.
int occupancy(int warps, int registersPerThread, int sharedBytes, const Device& device);

// Of this many multiprocessors, those that clusters of more than two blocks can fill. A cluster
// stays within one GPC, which has 16 or 18.
constexpr int inLargeClusters(int multiprocessors) { return multiprocessors * 10 / 11; }

// The time of work that waits for several resources: a little over the largest of their times, and
// the closer to it the larger the exponent.
double jointTime(std::initializer_list<double> times, double exponent = kOverlapExponent);

}  // namespace fmha
