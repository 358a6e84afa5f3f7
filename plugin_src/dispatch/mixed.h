// A paged batch in which some sequences prefill while others decode. A context kernel would walk
// alone through a decoding sequence's whole cache, and a decode kernel would read a prompt's keys
// again for every few queries. The lengths are on the device, so one of each is launched, and each
// leaves out the other's sequences.
#pragma once

#include "dispatch/plan.h"

namespace fmha {

// The sequences that one launch computes.
struct Share {
  Problem problem;
  Plan plan;
};

// One share with the cheapest plan, or two if the batch may be mixed. Throws as choosePlan() does.
std::vector<Share> chooseShares(const Problem& problem, const Device& device,
                                const Preference& preference = {});

}  // namespace fmha
