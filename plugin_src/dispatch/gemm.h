// The batched GEMM's dispatcher: a pure function from a problem and a device to a launch plan.
#pragma once

#include "dispatch/plan.h"
#include "kernels/gemm/config.h"

namespace fmha::gemm {

struct Problem {
  Shape shape;
  bool ragged = false;
  bool blockScaled = false;  // an operand has block scales
};

// How a tile and a split cut the problem into the items of kernels/gemm/config.h.
struct Items {
  int64_t ofTokens, ofChannels;  // in a batch of the average size
  int64_t most;                  // in all, whatever the offsets say

  static Items of(const Problem& problem, const Tile& tile, bool multicast);
};

// Every plan that can run the problem, cheapest first; an empty one has none. The preference
// counts only if it names a kernel of this family.
std::vector<Plan> candidatePlans(const Problem& problem, const Device& device,
                                 const Preference& preference = {});

// The cheapest plan. Throws Error if there is none.
Plan choosePlan(const Problem& problem, const Device& device, const Preference& preference = {});

Params bind(const Plan& plan, const Problem& problem, const Buffers& buffers);

std::string describe(const Problem& problem);

}  // namespace fmha::gemm
