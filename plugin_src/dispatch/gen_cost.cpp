#include "dispatch/gen_cost.h"

#include <algorithm>
#include <cmath>

#include "dispatch/cost.h"
#include "kernels/gen/config.h"

namespace fmha::gen {
namespace {

// In clocks, unless named otherwise. Most are fitted: see docs/performance.md.
constexpr double kStartClocks = 6100;
constexpr double kStartPerWarp = 75.8;
constexpr double kLaggingShare = 0.558;  // of the products and the softmax, which overlap
constexpr double kLaggingStep = 80.4;
constexpr double kOverlappedShare = 0.463;
constexpr double kOverlappedStep = 364;
constexpr double kLeastOfProducts = 1.04;  // for the other two schedules
constexpr double kScoresFirstShare = 0.6;
constexpr double kScoresFirstStep = 17.1;
constexpr double kPromotedStep = 600;
constexpr double kBiasTilesFactor = 2.38;
constexpr double kScoredFactor = 3.68;
constexpr double kInt8Factor = 1.19;
constexpr double kMaskedFactor = 0.399;
constexpr double kTileClocksPerColumn = 3.63;
constexpr double kRowClocks = 1.9;         // for TMA to move one row of a panel
constexpr double kShortRowClocks = 2.45;   // likewise, if the head does not fill its panels
constexpr double kAbsentRowClocks = 2.28;  // likewise, to fill it with zeros
constexpr double kPlanStepClocks = 646;
constexpr double kPlanReadClocks = 507;  // for each read of global memory
constexpr double kBiasClocks = 130;
constexpr double kSplitSteps = 5;  // what a KeySplit adds to a share
constexpr double kMergeStepsPerPiece = 0.7;
constexpr double kFewerGroupsShare = 0.75;  // of a whole tile's time, for the promoted maths
constexpr double kUnevenTail = 0.398;       // of a tile

// One warpgroup's work on one step.
struct StepClocks {
  double softmax;
  double alone;   // when no other group hides any of it
  double shared;  // what it takes of a busy multiprocessor
};

StepClocks stepClocks(const Tile& tile, const Problem& problem) {
  const double scores = tile.keys * tile.headSize * sizeOf(tile.type) / 64.0;
  const double values = tile.keys * tile.vHeadSize / (isPromoted(tile) ? 64.0 : 32.0);
  double factor = tile.options & kBiasTiles ? kBiasTilesFactor : tile.scored ? kScoredFactor : 1;
  if (tile.kvType == DType::kInt8) factor *= kInt8Factor;
  const bool copiesBias = problem.bias && !(tile.options & kBiasTiles);
  const double softmax = tile.keys * 4 * factor + (copiesBias ? kBiasClocks : 0);
  const double products = scores + values;
  const double all = products + softmax;
  if (isPromoted(tile)) return {softmax, all + kPromotedStep, (all + kPromotedStep) / 2};
  if (tile.options & kScoresFirst) {
    return {softmax, scores + std::max(values, softmax) + kScoresFirstStep,
            std::max(products, kScoresFirstShare * all)};
  }
  const double shared = tile.options & kLagging ? kLaggingShare * all + kLaggingStep
                                                : kOverlappedShare * all + kOverlappedStep;
  return {softmax, all, std::max(shared, kLeastOfProducts * products)};
}

// For TMA to serve one tile of queries.
double copyClocks(const Tile& tile, const Workload& work, double steps) {
  const SharedLayout layout = sharedLayout(tile);
  const bool isShort =
      work.problem.shape.headSize * sizeOf(tile.type) < layout.k.count * layout.k.rowBytes;
  const double present =
      std::min(steps * tile.keys, work.keys) + std::min<double>(tile.rows, work.queries);
  const double absent = steps * tile.keys + tile.rows - present;
  const double biasRows = steps * layout.bias.count * layout.bias.rows;
  return (layout.loadedK.count + layout.loadedV.count) *
             (present * (isShort ? kShortRowClocks : kRowClocks) + absent * kAbsentRowClocks) +
         biasRows * kRowClocks;
}

// For the planner to publish one tile of queries.
double planClocks(const Problem& problem, double steps) {
  const double reads =
      hasUnevenTiles(problem) + problem.kvLengths + steps * (problem.keyMask + problem.packedMask);
  return steps * kPlanStepClocks + reads * kPlanReadClocks;
}

// Of a whole tile's time, for the last wave with a KeySplit.
double shareOfWave(const Tail& tail) {
  return (tail.share + kSplitSteps + kMergeStepsPerPiece * tail.steps / tail.share) / tail.steps;
}

}  // namespace

bool hasUnevenTiles(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  return shape.windowLeft >= 0 || shape.windowRight >= 0 || shape.chunkSize > 0 ||
         problem.kvLengths || problem.keyMask || problem.packedMask || problem.offsets;
}

bool takesTurns(const Tile& tile, const Problem& problem, const Device& device) {
  const Workload work = Workload::of(problem);
  const bool leavesIdleGroups = work.queries <= tile.rows - kGroupRows &&
                                2 * work.mostSteps(tile.rows, tile.keys) <= tile.stages;
  const bool hasNextTile = work.pairs > device.multiprocessors;
  return !(tile.options & kLagging) || !(leavesIdleGroups && hasNextTile);
}

Tail tailOf(const Tile& tile, const Problem& problem, const Device& device) {
  if (!skipsGroups(tile) || hasUnevenTiles(problem)) return {};
  const int blocks = device.multiprocessors;
  const int tiles = static_cast<int>(problem.pairs() * problem.rowTiles(tile.rows) % blocks);
  if (tiles == 0) return {};
  const int groups = tile.rows / kGroupRows;
  const int parts = ceilDiv(groups, ceilDiv(groups, blocks / tiles));
  const Tail byRows = parts > 1 ? Tail{tiles, tiles * parts, parts} : Tail{};
  if (!isPromoted(tile) || problem.shape.kvLen <= kUnsplitKeys ||
      size_t{2} * blocks * partialBytes(tile) > kSplitBytes) {
    return byRows;
  }
  const int steps = ceilDiv(problem.shape.kvLen, tile.keys);
  const int share = std::max(ceilDiv(tiles * steps, blocks),
                             static_cast<int>(std::sqrt(steps * kMergeStepsPerPiece)));
  const Tail byKeys{tiles, ceilDiv(tiles * steps, share), 1, steps, share};
  return shareOfWave(byKeys) < (parts > 1 ? kFewerGroupsShare : 1) ? byKeys : byRows;
}

double estimateMicroseconds(const Tile& tile, const Problem& problem, const Device& device) {
  const Workload work = Workload::of(problem);
  const StepClocks step = stepClocks(tile, problem);
  const double steps = work.steps(tile.rows, tile.keys);
  const double rowTiles = std::ceil(work.queries / tile.rows);
  const double groups = tile.rows / kGroupRows;
  const double busyGroups =
      skipsGroups(tile) ? std::ceil(work.queries / kGroupRows) / rowTiles : groups;
  const bool masked = hasUnevenTiles(problem) || std::fmod(work.keys, tile.keys) != 0;
  const double perTile =
      kTileClocksPerColumn * tile.vHeadSize + (masked ? kMaskedFactor * step.softmax : 0);

  // The tiles of one multiprocessor. Uneven ones are handed out as blocks become free.
  const double blocks = residentBlocks(tile);
  const double share = work.pairs * rowTiles / device.multiprocessors;
  const bool dynamic = hasUnevenTiles(problem) && share > blocks;
  const double tiles = dynamic ? share + kUnevenTail * blocks : std::ceil(share);
  const double abreast =
      blocks * (takesTurns(tile, problem, device) ? 1 : std::min(groups / busyGroups, 2.0));

  const Tail tail = tailOf(tile, problem, device);
  const double partGroups = std::min(std::ceil(groups / tail.parts), busyGroups);
  const double groupTiles = (tiles - 1) * busyGroups + partGroups;

  const double all = jointTime({groupTiles * (steps * step.shared + perTile),
                                std::max(tiles / abreast, 1.0) * (steps * step.alone + perTile),
                                std::max(tiles / blocks, 1.0) * planClocks(problem, steps),
                                tiles * copyClocks(tile, work, steps), work.memoryClocks(device)});
  const double longest =
      perTile + work.mostSteps(tile.rows, tile.keys) *
                    jointTime({step.alone, (tiles > 1 ? busyGroups : partGroups) * step.shared});
  const double saved = tail.share > 0 ? (1 - shareOfWave(tail)) / tiles : 0;
  const double clocks = std::max(all, longest) * (1 - saved);
  return (kStartClocks + kStartPerWarp * tile.warps + clocks) / kClocksPerMicrosecond;
}

}  // namespace fmha::gen
