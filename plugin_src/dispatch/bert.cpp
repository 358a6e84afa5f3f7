// Plans and binds the mma.sync kernels of kernels/bert.
#include <algorithm>
#include <cstring>
#include <limits>

#include "dispatch/bert_cost.h"
#include "dispatch/cost.h"
#include "dispatch/family.h"
#include "kernels/bert/config.h"

namespace fmha::bert {
namespace {

bool needsWideStrides(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  int64_t widest = 0;
  for (const Strides& strides : {shape.q, shape.k, shape.v, shape.out}) {
    widest = std::max({widest, strides.batch, strides.head, strides.token});
  }
  return widest > std::numeric_limits<uint32_t>::max() / sizeOf(problem.type);
}

bool sharesBias(const Tile& tile, const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  return problem.bias && shape.bias.batch == 0 && shape.qLen <= tile.rows && shape.kvLen > 0 &&
         shape.kvLen <= tile.keys && !problem.kvLengths && !problem.keyMask && !problem.alibi &&
         shape.softcap == 0;
}

bool hasFeatures(const Tile& tile, const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  const bool fixedProbScale = problem.type == DType::kInt8 && shape.probScale > 0;
  const bool paddingOnly = !problem.packedMask && !problem.offsets && !problem.sinks &&
                           shape.windowLeft < 0 && shape.windowRight < 0 && shape.chunkSize == 0;
  if (tile.options & kOffsetsOnly && !problem.offsets) return false;
  if (tile.options & kSharedBias && !sharesBias(tile, problem)) return false;
  if (problem.paged && !hasPages(tile)) return false;
  if (is16Bit(tile.type) && !hasCarry(tile) && shape.kvLen > accumulationInterval(tile.type)) {
    return false;
  }
  return (!problem.lse || hasExactSum(tile)) &&
         (!fixedProbScale || (tile.options & kFixedProbScale)) &&
         (paddingOnly || !(tile.options & kPaddingOnly)) &&
         (hasWideStrides(tile) || !needsWideStrides(problem));
}

// See Params. Bands pay where tiles differ in length, and with offsets, where a token's heads would
// otherwise be read at distant times.
int32_t headsPerBand(const Problem& problem, const Device& device) {
  constexpr int64_t kMostHeads = 64;
  const AttentionShape& shape = problem.shape;
  if (shape.windowRight < 0 && !problem.offsets) return 1;
  const int64_t kvBytes = static_cast<int64_t>(Workload::of(problem).keys) *
                          (shape.headSize + shape.vHeadSize) * sizeOf(problem.type);
  const int64_t cachedKvHeads = device.l2Bytes / 3 / std::max<int64_t>(kvBytes, 1);
  int64_t heads = std::clamp<int64_t>(cachedKvHeads * (shape.heads / shape.kvHeads), 1, kMostHeads);
  while (problem.batchHeads() % heads != 0) --heads;
  return static_cast<int32_t>(heads);
}

bool biasInPairs(const AttentionShape& shape, const void* bias) {
  const Strides& strides = shape.bias;
  return shape.biasKeyStride == 1 && (strides.batch | strides.head | strides.token) % 2 == 0 &&
         reinterpret_cast<uintptr_t>(bias) % (2 * sizeOf(shape.biasType)) == 0;
}

}  // namespace

std::optional<Plan> plan(const Variant& variant, const Problem& problem, const Device& device) {
  const Tile& tile = variant.tile;
  if (!hasFeatures(tile, problem)) return std::nullopt;
  const int64_t tiles = problem.queryTiles(tile.rows);
  if (tiles > 0 && problem.batchHeads() > std::numeric_limits<int32_t>::max() / tiles) {
    return std::nullopt;
  }
  const Geometry geometry = geometryOf(tile);
  const int64_t blocks = tile.options & kSharedBias ? stridingBlocks(variant, problem, device)
                                                    : tiles * problem.batchHeads();
  return Plan{&variant, static_cast<unsigned>(blocks), static_cast<unsigned>(geometry.threads),
              static_cast<unsigned>(sharedBytesOf(tile, problem.shape.kvLen)),
              microseconds(variant, problem, device)};
}

void bind(const Plan& plan, const Problem& problem, const Device& device,
          const AttentionBuffers& buffers, uint32_t*, KernelArgument& argument) {
  const AttentionShape& shape = problem.shape;
  const auto tiles = static_cast<int32_t>(problem.queryTiles(plan.variant->tile.rows));
  const Params params{Divisor::of(headsPerBand(problem, device)),
                      Divisor::of(tiles),
                      Divisor::of(shape.heads),
                      Divisor::of(shape.heads / shape.kvHeads),
                      buffers,
                      shape,
                      biasInPairs(shape, buffers.bias),
                      static_cast<float>(shape.batch) / static_cast<float>(tiles)};
  static_assert(sizeof params <= sizeof argument.bytes);
  std::memcpy(argument.bytes, &params, sizeof params);
}

}  // namespace fmha::bert
