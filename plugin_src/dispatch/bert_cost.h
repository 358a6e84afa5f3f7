// The cost model of the mma.sync kernels.
#pragma once

#include "dispatch/problem.h"
#include "dispatch/variant.h"

namespace fmha::bert {

// With kSharedBias: for each head as many as run at once, less those that would save no round.
int64_t stridingBlocks(const Variant& variant, const Problem& problem, const Device& device);

// The estimated time of one launch.
double microseconds(const Variant& variant, const Problem& problem, const Device& device);

}  // namespace fmha::bert
