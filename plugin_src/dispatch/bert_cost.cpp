#include "dispatch/bert_cost.h"

#include <algorithm>
#include <cmath>

#include "dispatch/cost.h"
#include "kernels/bert/config.h"

namespace fmha::bert {
namespace {

constexpr int kSchedulers = 4;  // of a multiprocessor
constexpr int kRegisters = 64 * 1024;
constexpr int kReservedSharedBytes = 1024;

// Fitted to an H100. Other GPUs differ in all of them, but they rank the variants alike.
constexpr double kMmaClocks = 6.85;
constexpr double kScoreClocks = 4.58;
constexpr double kStepClocks = 155;
constexpr double kStepLatency = 110;
constexpr double kBlockClocks = 383;
constexpr double kBlockLatency = 3150;
constexpr double kLoadBytesPerClock = 35;
constexpr double kExactSumFactor = 5.56;
constexpr double kInt8Factor = 1.17;
constexpr double kMaskClocks = 370;
constexpr double kMergeClocks = 52.4;

int residentBlocks(const Variant& variant, int sharedBytes, const Device& device) {
  const int registers =
      std::max((variant.registers + 7) / 8 * 8, 32) * variant.tile.warps * kWarpSize;
  return std::max(1, std::min(kRegisters / registers, device.sharedPerMultiprocessor /
                                                          (sharedBytes + kReservedSharedBytes)));
}

}  // namespace

double microseconds(const Variant& variant, const Problem& problem, const Device& device) {
  const Tile& tile = variant.tile;
  const Geometry geometry = geometryOf(tile);
  const AttentionShape& shape = problem.shape;
  const Workload work = Workload::of(problem);
  const double blocks = std::ceil(work.queries / tile.rows) * work.pairs;
  const int grain = tile.options & kHalfSteps ? tile.keys / 2 : tile.keys;
  const int passes = shape.probScale > 0 && tile.type == DType::kInt8 ? 2 : 1;
  const double steps = work.steps(tile.rows, grain) * grain / tile.keys * passes;

  const double scores = geometry.warpRows * geometry.warpKeys / kWarpSize;
  const double mmas = geometry.warpKeys * geometry.rowBytes * geometry.warpRows / 2048.0;
  const double step = mmas * kMmaClocks + kStepClocks +
                      scores * kScoreClocks * (hasExactSum(tile) ? kExactSumFactor : 1) *
                          (tile.type == DType::kInt8 ? kInt8Factor : 1);
  const double warp = steps * step + kBlockClocks +
                      (tile.options & kPaddingOnly ? 0 : kMaskClocks) +
                      (geometry.splits > 1 ? kMergeClocks : 0);
  const double loaded = (2 * steps * tile.keys + 2 * tile.rows) * geometry.rowBytes;
  const double busy = std::max(warp * tile.warps / kSchedulers, loaded / kLoadBytesPerClock);
  const double alone = std::max(warp, busy) + steps * kStepLatency + kBlockLatency;

  const double rounds = std::ceil(blocks / device.multiprocessors);
  const double waves =
      std::ceil(rounds / residentBlocks(variant, sharedBytesOf(tile, shape.kvLen), device));
  const double clocks =
      jointTime({(rounds - 1) * busy + alone, waves * alone, work.memoryClocks(device)});
  return clocks / kClocksPerMicrosecond;
}

}  // namespace fmha::bert
