#include "dispatch/bert_cost.h"

#include <algorithm>
#include <cmath>

#include "kernels/bert/config.h"

namespace fmha::bert {
namespace {

constexpr int kSchedulers = 4;  // of a multiprocessor
constexpr int kRegisters = 64 * 1024;
constexpr int kReservedSharedBytes = 1024;

// Fitted to an H100. Other GPUs differ in all of them, but they rank the variants alike.
constexpr double kClocksPerMicrosecond = 1755;
constexpr double kLaunchMicroseconds = 1.2;
constexpr double kMmaClocks = 6.4;
constexpr double kMatrixLoadClocks = 4;
constexpr double kScoreClocks = 5;
constexpr double kStepClocks = 80;
constexpr double kStepLatency = 250;
constexpr double kBlockClocks = 400;
constexpr double kBlockLatency = 1500;
constexpr double kLoadBytesPerClock = 40;
constexpr double kMemoryBytesPerClock = 12.5;  // for each multiprocessor

// The keys that an average tile of queries walks.
double keysWalked(const Tile& tile, const Problem& problem, double queries, double keys) {
  const AttentionShape& shape = problem.shape;
  double walked = keys;
  if (shape.windowRight >= 0) {
    const double lastPosition = shape.bottomRight ? keys : queries;
    walked = lastPosition - std::min(queries, lastPosition) / 2 + shape.windowRight + tile.rows / 2;
    if (shape.windowLeft >= 0) {
      walked = std::min<double>(walked, shape.windowLeft + shape.windowRight + tile.rows);
    }
  }
  if (shape.chunkSize > 0) walked = std::min<double>(walked, shape.chunkSize + tile.rows);
  walked = std::min(walked, keys);
  // Lengths and masks are on the device; a padded batch is commonly about two thirds full.
  const bool padded = (problem.kvLengths || problem.keyMask) && shape.batch > 1;
  return padded ? walked * 2 / 3 : walked;
}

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
  const double sequences = problem.offsets ? std::max(shape.batch, 1) : 1;
  const double queries = shape.qLen / sequences;
  const double keys = shape.kvLen / sequences;
  const double blocks = std::ceil(queries / tile.rows) * shape.batch * shape.heads;
  const double grain = tile.options & kHalfSteps ? tile.keys / 2 : tile.keys;
  const double steps = std::ceil(keysWalked(tile, problem, queries, keys) / grain) * grain /
                       tile.keys * (shape.probScale > 0 && tile.type == DType::kInt8 ? 2 : 1);

  const double scores = geometry.warpRows * geometry.warpKeys / kWarpSize;
  const double matrixLoads = geometry.warpKeys * geometry.rowBytes / 256.0;
  const double mmas = matrixLoads * geometry.warpRows / 8;
  const double step = mmas * kMmaClocks + matrixLoads * kMatrixLoadClocks + kStepClocks +
                      scores * kScoreClocks * (hasExactSum(tile) ? 2 : 1);
  const double warp = steps * step + kBlockClocks;
  const double loaded = (2 * steps * tile.keys + 2 * tile.rows) * geometry.rowBytes;
  const double busy = std::max(warp * tile.warps / kSchedulers, loaded / kLoadBytesPerClock);
  const double alone = std::max(warp, busy) + steps * kStepLatency + kBlockLatency;

  const double rounds = std::ceil(blocks / device.multiprocessors);
  const double waves =
      std::ceil(rounds / residentBlocks(variant, sharedBytesOf(tile, shape.kvLen), device));
  const double bytes = shape.batch * (queries * shape.heads + keys * shape.kvHeads) *
                       (shape.headSize + shape.vHeadSize) * sizeOf(tile.type);
  const double memory =
      bytes > device.l2Bytes * 0.6 ? bytes / kMemoryBytesPerClock / device.multiprocessors : 0;
  const double clocks = std::max({(rounds - 1) * busy + alone, waves * alone, memory});
  return kLaunchMicroseconds + clocks / kClocksPerMicrosecond;
}

}  // namespace fmha::bert
