#include "dispatch/gemm_cost.h"

#include <algorithm>
#include <cmath>

#include "dispatch/cost.h"

namespace fmha::gemm {
namespace {

double concurrentBlocks(const Device& device, int ranks, int resident) {
  if (ranks <= 2) return device.multiprocessors * resident;
  constexpr int kMultiprocessorsPerGpc = 16;
  const int clustersPerGpc = kMultiprocessorsPerGpc * resident / ranks;
  const int clusters =
      inLargeClusters(clustersPerGpc * device.multiprocessors) / kMultiprocessorsPerGpc;
  return std::max(clusters, 1) * ranks;
}

// For each K tile.
double mainLoopMicroseconds(const Problem& problem, const Tile& tile, bool multicast) {
  if (!isWide(tile)) {
    return kNarrowKTileMicroseconds +
           (problem.blockScaled ? kNarrowScaledMicrosecondsPerToken : kNarrowMicrosecondsPerToken) *
               tile.rows;
  }
  return (kWideKTileMicroseconds + kWideMicrosecondsPerToken * tile.rows +
          kWideScaledKTileMicroseconds * problem.blockScaled) *
         (multicast ? kWideMulticastFactor : 1);
}

// The prologue and epilogue of one output tile.
double endsMicroseconds(const Problem& problem, const Tile& tile, int ranks) {
  return kEndsMicroseconds +
         (isWide(tile) ? kWideEndsMicrosecondsPerToken : kNarrowEndsMicrosecondsPerToken) *
             tile.rows +
         kScaledEndsMicroseconds * problem.blockScaled + kRaggedEndsMicroseconds * problem.ragged +
         (ranks > 1 ? kSplitKMicroseconds + kSplitKMicrosecondsPerToken * tile.rows : 0);
}

}  // namespace

double microseconds(const Problem& problem, const Device& device, const Tile& tile,
                    const Split& split) {
  const Shape& shape = problem.shape;
  const Items items = Items::of(problem, tile, split.multicast);
  // With fewer tokens than batches, some batches are empty.
  const double batches = problem.ragged ? std::min(shape.batch, shape.tokens) : shape.batch;
  const double blocks = batches * items.ofTokens * items.ofChannels * split.clusterSize();
  const double depthTiles = ceilDiv(ceilDiv(shape.depth, kBlock), split.ranks);
  const auto wavesWith = [&](int resident) {
    return std::ceil(blocks / concurrentBlocks(device, split.ranks, resident));
  };
  const double waves = wavesWith(residentBlocks(tile));

  const double mmas = waves * depthTiles * mainLoopMicroseconds(problem, tile, split.multicast);
  const double loading = wavesWith(1) * depthTiles * stageBytesOf(tile) / kLoadBytesPerMicrosecond;
  const double weightBytes =
      (shape.weights.batch == 0 ? 1 : batches) * shape.channels * shape.depth;
  const double memory = weightBytes / (kMemoryBytesPerMicrosecond * device.multiprocessors);
  return kLaunchMicroseconds + kMulticastLaunchMicroseconds * split.multicast +
         jointTime({std::max(mmas, loading), memory}) +
         waves * endsMicroseconds(problem, tile, split.ranks);
}

}  // namespace fmha::gemm
