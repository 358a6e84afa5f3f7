// The cost model of the gen context kernel.
#pragma once

#include "dispatch/problem.h"
#include "kernels/common/tile.h"

namespace fmha::gen {

// Whether query tiles may differ in their number of steps.
bool hasUnevenTiles(const Problem& problem);

double estimateMicroseconds(const Tile& tile, const Problem& problem, const Device& device);

}  // namespace fmha::gen
