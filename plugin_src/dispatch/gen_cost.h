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

// A KeySplit takes at most this much workspace, and none up to this many keys.
constexpr size_t kSplitBytes = 35 << 20;
constexpr int kUnsplitKeys = 1024;

// How the tiles of the last wave are cut; see Schedule.
struct Tail {
  int tiles = 0, items = 0;  // before and after
  int parts = 1;
  int steps = 0, share = 0;  // of a KeySplit, if any
};

Tail tailOf(const Tile& tile, const Problem& problem, const Device& device);

double estimateMicroseconds(const Tile& tile, const Problem& problem, const Device& device);

}  // namespace fmha::gen
