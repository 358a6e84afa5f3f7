#include "dispatch/gen_cost.h"

#include <algorithm>
#include <cmath>

#include "dispatch/cost.h"
#include "kernels/gen/config.h"

namespace fmha::gen {
namespace {

// In clocks, unless named otherwise. Fitted: see docs/performance.md.
constexpr double kStartClocks = 5840;
constexpr double kStartPerWarp = 89.3;
constexpr double kLaggingBusier = 0.893;  // times the busier of tensor cores and exponentials
constexpr double kLaggingIdler = 0.172;   // times the other
constexpr double kLaggingStep = 84.8;
constexpr double kLaggingLatency = 34.1;
constexpr double kOverlappedBusier = 0.471;
constexpr double kOverlappedIdler = 0.402;
constexpr double kOverlappedStep = 321;
constexpr double kOverlappedLatency = 19;
constexpr double kSerialShare = 0.988;  // of a step's work, when no other group hides it
constexpr double kScoredFactor = 2.55;
constexpr double kInt8Factor = 1.04;
constexpr double kMaskedFactor = 0.306;
constexpr double kTileClocks = 13.6;
constexpr double kTileClocksPerColumn = 3.75;
constexpr double kTileLatency = 55.3;
constexpr double kRowClocks = 1.5;         // for TMA to move one row of a panel
constexpr double kShortRowClocks = 2.53;   // likewise, if the head does not fill its panels
constexpr double kAbsentRowClocks = 2.22;  // likewise, to fill it with zeros
constexpr double kPlanTileClocks = 33.4;
constexpr double kPlanStepClocks = 573;
constexpr double kPlanReadClocks = 495;  // for each read of global memory
constexpr double kBiasClocks = 310;
constexpr double kUnevenTail = 0.418;  // of a tile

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

double estimateMicroseconds(const Tile& tile, const Problem& problem, const Device& device) {
  const Workload work = Workload::of(problem);
  const bool lags = tile.options & kLagging;
  const bool int8 = tile.type == DType::kInt8;
  const double rowTiles = std::ceil(work.queries / tile.rows);
  const double tiles = std::max(work.pairs * rowTiles, 1.0);
  const double steps = work.steps(tile.rows, tile.keys);
  const double groups = tile.rows / kGroupRows;
  const double busyGroups =
      lags ? std::ceil(work.queries / kGroupRows) / std::max(rowTiles, 1.0) : groups;

  // One warpgroup's step.
  const double products = tile.keys * (tile.headSize * (int8 ? 0.5 : 1) + tile.vHeadSize) / 32;
  const double softmax = tile.keys * 4 *
                             (tile.scored ? kScoredFactor
                              : int8      ? kInt8Factor
                                          : 1) +
                         (problem.bias ? kBiasClocks : 0);
  const double busier = std::max(products, softmax), idler = std::min(products, softmax);
  const double step = lags
                          ? kLaggingBusier * busier + kLaggingIdler * idler + kLaggingStep
                          : kOverlappedBusier * busier + kOverlappedIdler * idler + kOverlappedStep;
  const double stepAlone =
      kSerialShare * (products + softmax) + (lags ? kLaggingLatency : kOverlappedLatency);

  // One tile: what it takes of the multiprocessor, and how long it takes however idle that is.
  const bool masked = hasUnevenTiles(problem) || std::fmod(work.keys, tile.keys) != 0;
  const double extra =
      kTileClocks + kTileClocksPerColumn * tile.vHeadSize + (masked ? kMaskedFactor * softmax : 0);
  const double maths = busyGroups * (steps * step + extra);
  const double alone = steps * stepAlone + extra + kTileLatency;
  const SharedLayout layout = sharedLayout(tile);
  const bool shortRows =
      problem.shape.headSize * sizeOf(tile.type) < layout.k.count * layout.k.rowBytes;
  const int panels = layout.k.count + layout.loadedV.count;
  const double rowsMoved =
      (std::min(steps * tile.keys, work.keys) + std::min<double>(tile.rows, work.queries)) * panels;
  const double rowsAbsent = (steps * tile.keys + tile.rows) * panels - rowsMoved;
  const double loads =
      rowsMoved * (shortRows ? kShortRowClocks : kRowClocks) + rowsAbsent * kAbsentRowClocks;
  const double reads =
      hasUnevenTiles(problem) + problem.kvLengths + steps * (problem.keyMask + problem.packedMask);
  const double planning = kPlanTileClocks + steps * kPlanStepClocks + reads * kPlanReadClocks;

  // Uneven tiles are handed out as blocks become free.
  const double resident = residentBlocks(tile);
  const double share = tiles / device.multiprocessors;
  const bool dynamic = hasUnevenTiles(problem) && share > resident;
  const double rounds = dynamic ? share + kUnevenTail * resident : std::ceil(share);
  const double abreast =
      resident * (takesTurns(tile, problem, device) ? 1 : std::min(groups / busyGroups, 2.0));
  const double longest =
      work.mostSteps(tile.rows, tile.keys) * softMax({stepAlone, busyGroups * step}) + extra +
      kTileLatency;
  const double clocks =
      std::max(softMax({rounds * maths, rounds * loads, std::max(rounds / resident, 1.0) * planning,
                        std::max(rounds / abreast, 1.0) * alone, work.memoryClocks(device)}),
               longest);
  return (kStartClocks + kStartPerWarp * tile.warps + clocks) / kClocksPerMicrosecond;
}

}  // namespace fmha::gen
