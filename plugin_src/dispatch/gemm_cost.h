#pragma once

#include "dispatch/gemm.h"

namespace fmha::gemm {

// The estimated time of one launch. Ragged batches are taken to be of about equal sizes.
double microseconds(const Problem& problem, const Device& device, const Tile& tile,
                    const Split& split);

}  // namespace fmha::gemm
