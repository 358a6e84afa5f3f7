// The cost model of the gen context kernel.
#pragma once

#include "dispatch/problem.h"
#include "kernels/common/tile.h"

namespace fmha::gen {

// Whether query tiles may differ in their number of steps.
bool hasUnevenTiles(const Problem& problem);

// Whether the warpgroups should start their products in a fixed order, which keeps one's softmax
// beside another's products. It also keeps an idle group from going ahead to the next tile.
bool takesTurns(const Tile& tile, const Problem& problem, const Device& device);

// See Schedule.
struct Tail {
  int tiles = 0, parts = 1;
};

Tail tailOf(const Tile& tile, const Problem& problem, const Device& device);

double estimateMicroseconds(const Tile& tile, const Problem& problem, const Device& device);

}  // namespace fmha::gen
