#include "dispatch/gen_cost.h"

#include <algorithm>
#include <cmath>

#include "kernels/gen/config.h"

namespace fmha::gen {

bool hasUnevenTiles(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  return shape.windowLeft >= 0 || shape.windowRight >= 0 || shape.chunkSize > 0 ||
         problem.kvLengths || problem.keyMask || problem.packedMask || problem.offsets;
}

bool takesTurns(const Tile& tile, const Problem& problem) {
  return !(tile.options & kLagging) || problem.shape.kvLen > 2 * tile.keys;
}

double estimateMicroseconds(const Tile& tile, const Problem& problem, const Device& device) {
  const AttentionShape& shape = problem.shape;
  const double tiles = double(shape.batch) * shape.heads * ceilDiv(shape.qLen, tile.rows);
  const double steps = ceilDiv(shape.kvLen, tile.keys);
  const double clocks = tile.rows * tile.keys * (tile.headSize + tile.vHeadSize + 64) / 2048.0;
  return 3 + std::ceil(tiles / device.multiprocessors) * steps * clocks / 1700 *
                 (tile.scored ? 1.4 : 1);
}

}  // namespace fmha::gen
