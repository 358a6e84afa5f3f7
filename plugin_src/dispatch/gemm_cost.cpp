#include "dispatch/gemm_cost.h"

#include <algorithm>
#include <cmath>

#include "dispatch/cost.h"

namespace fmha::gemm {
namespace {

// Times are in microseconds, and were fitted to random shapes on an H200, whose multiprocessors are
// an H100's.
constexpr double kBlockBytesPerMicrosecond = 125e3;  // the most that one multiprocessor takes in

// A cluster stays within one group of about 16 multiprocessors, so large ones leave some idle.
double concurrentBlocks(const Device& device, int ranks, int resident) {
  if (ranks <= 2) return device.multiprocessors * resident;
  return std::max(16 * resident / ranks * device.multiprocessors * 10 / 176, 1) * ranks;
}

// A wide tile is bound by the tensor cores, and a narrow one by the latency of its products.
double stepTime(const Problem& problem, const Tile& tile, bool paired) {
  if (!isWide(tile)) return 0.173 + (problem.blockScaled ? 0.0017 : 0.0005) * tile.rows;
  return (0.022 + 0.00233 * tile.rows + 0.076 * problem.blockScaled) * (paired ? 0.99 : 1);
}

// To find a tile and its first scales, to add up the ranks' shares, and to store it.
double tileTime(const Problem& problem, const Tile& tile, int ranks) {
  return 0.37 + (isWide(tile) ? 0.0037 : 0.0095) * tile.rows + 0.38 * problem.blockScaled +
         0.3 * problem.ragged + (ranks > 1 ? 1.37 + 0.006 * tile.rows : 0);
}

}  // namespace

double microseconds(const Problem& problem, const Device& device, const Tile& tile,
                    const Split& split) {
  const Shape& shape = problem.shape;
  const Items items = Items::of(problem, tile, split.paired);
  // With fewer tokens than batches, some batches are empty.
  const double batches = problem.ragged ? std::min(shape.batch, shape.tokens) : shape.batch;
  const double blocks = batches * items.ofTokens * items.ofChannels * split.clusterSize();
  const double steps = ceilDiv(ceilDiv(shape.depth, kBlock), split.ranks);
  const auto turnsWith = [&](int resident) {
    return std::ceil(blocks / concurrentBlocks(device, split.ranks, resident));
  };
  const double turns = turnsWith(residentBlocks(tile));

  const double maths = turns * steps * stepTime(problem, tile, split.paired);
  const double loading = turnsWith(1) * steps * stageBytesOf(tile) / kBlockBytesPerMicrosecond;
  const double weightBytes =
      (shape.weights.batch == 0 ? 1 : batches) * shape.channels * shape.depth;
  const double memory = weightBytes / (kBytesPerMicrosecond * device.multiprocessors);
  return 2.2 + 0.3 * split.paired + jointTime({std::max(maths, loading), memory}) +
         turns * tileTime(problem, tile, split.ranks);
}

}  // namespace fmha::gemm
