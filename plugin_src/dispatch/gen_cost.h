// The cost model of the gen context kernel.
#pragma once

#include "dispatch/problem.h"
#include "kernels/common/tile.h"

namespace fmha::gen {

// Whether query tiles may differ in their number of KV tiles.
bool hasUnevenTiles(const Problem& problem);

// Whether the consumers should start their MMAs in a fixed order, which keeps one's softmax beside
// another's MMAs. It also keeps an idle consumer from going ahead to the next query tile.
bool usesPingPong(const Tile& tile, const Problem& problem, const Device& device);

// Stream-K takes at most this much workspace, and none up to this many keys.
constexpr size_t kSplitBytes = 35 << 20;
constexpr int kUnsplitKeys = 1024;

// How the tiles of the last wave are cut; see Schedule.
struct Tail {
  int tiles = 0, items = 0;  // before and after
  int parts = 1;
  int kvTiles = 0, share = 0;  // with stream-K: the KV tiles of a query tile, and of a block
};

Tail tailOf(const Tile& tile, const Problem& problem, const Device& device);

// The rows of the grid: parts of V's columns, or KV splits.
int partsOf(const Tile& tile, const Problem& problem, const Device& device);

// The estimated time of one launch.
double microseconds(const Tile& tile, const Problem& problem, const Device& device);

}  // namespace fmha::gen
