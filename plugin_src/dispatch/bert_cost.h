// The cost model of the mma.sync kernels.
#pragma once

#include "dispatch/problem.h"
#include "dispatch/variant.h"

namespace fmha::bert {

// The estimated time of one launch.
double microseconds(const Variant& variant, const Problem& problem, const Device& device);

}  // namespace fmha::bert
