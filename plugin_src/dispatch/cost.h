// What the cost models of the families share.
#pragma once

#include <initializer_list>

#include "dispatch/problem.h"

namespace fmha {

constexpr double kClocksPerMicrosecond = 1755;
// Out of an H100's memory, for each multiprocessor. Other GPUs' rates roughly follow their count.
constexpr double kBytesPerMicrosecond = 3.15e6 / 132;

// A problem as the host can know it. Lengths and masks are on the device, so they are guessed.
struct Workload {
  const Problem& problem;
  double pairs;          // of sequence and head
  double queries, keys;  // of one sequence
  bool padded;

  static Workload of(const Problem& problem);

  // The steps of `grain` keys that a tile of `rows` queries takes: on average, and at most.
  double steps(int rows, int grain) const;
  double mostSteps(int rows, int grain) const;

  // To move the tensors once, as far as they do not stay in L2.
  double memoryClocks(const Device& device) const;
};

// The time of work that waits for several resources: a little over the largest of their times.
double jointTime(std::initializer_list<double> times);

}  // namespace fmha
