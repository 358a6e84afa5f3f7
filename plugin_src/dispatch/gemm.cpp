#include "dispatch/gemm.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "dispatch/gemm_cost.h"
#include "dispatch/tensor_map.h"

namespace fmha::gemm {
namespace {

bool isForced(const Preference& preference) { return preference.kernel.find("fmha_gemm_") == 0; }

// With the count at 0, as many clusters as run at once.
std::optional<Plan> planOf(const Variant& variant, const Problem& problem, const Device& device,
                           Split split) {
  const Tile& tile = variant.tile;
  const Items items = Items::of(problem, tile, split.multicast);
  const int cluster = split.clusterSize();
  if (sharedBytesOf(tile) > device.sharedPerBlock ||
      (isWide(tile) ? split.ranks > 1 : split.multicast) || items.most * split.ranks > kMaxLength) {
    return std::nullopt;
  }
  if (split.count == 0) split.count = device.multiprocessors * residentBlocks(tile) / cluster;
  if (split.ranks > 1 || split.count > items.most) split.count = static_cast<int>(items.most);
  return Plan{&variant,
              static_cast<unsigned>(split.count * cluster),
              static_cast<unsigned>(threadsOf(tile)),
              static_cast<unsigned>(sharedBytesOf(tile)),
              microseconds(problem, device, tile, split),
              split};
}

std::vector<Split> splitsOf(const Problem& problem, const Preference& preference) {
  if (isForced(preference) && preference.split.count > 0) return {preference.split};
  std::vector<Split> splits{{0, 1, false}, {0, 1, true}};
  const int depthTiles = ceilDiv(problem.shape.depth, kBlock);
  for (int ranks = 2; ranks <= std::min(kMaxRanks, depthTiles); ++ranks)
    splits.push_back({0, ranks});
  return splits;
}

void encode(TensorMap& map, const void* data, int elementBytes, int columns, int rows, int batch,
            const MatrixStrides& strides, int boxRows) {
  encodeMap(map, data, elementBytes,
            {{columns, 1, kPanelBytes / elementBytes},
             {rows, strides.row, boxRows},
             {strides.batch == 0 ? 1 : batch, strides.batch, 1},
             {1, 0, 1}});
}

}  // namespace

Items Items::of(const Problem& problem, const Tile& tile, bool multicast) {
  const Shape& shape = problem.shape;
  const int64_t tokens = tile.rows;
  const int64_t channels = kBlock * (multicast ? 2 : 1);
  const int64_t batch = shape.batch;
  Items items;
  items.ofTokens = ceilDiv<int64_t>(shape.tokens, problem.ragged ? tokens * batch : tokens);
  items.ofChannels = ceilDiv<int64_t>(shape.channels, channels);
  // Besides its batches, a ragged operand may have tokens before the first and after the last.
  const int64_t slots = problem.ragged
                            ? std::min<int64_t>(shape.tokens / tokens + batch + 2, shape.tokens)
                            : items.ofTokens * batch;
  items.most = std::min<int64_t>(slots, int64_t{kMaxLength} + 1) * items.ofChannels;
  return items;
}

std::vector<Plan> candidatePlans(const Problem& problem, const Device& device,
                                 const Preference& preference) {
  std::vector<Plan> plans;
  if (problem.shape.batch < 1 || problem.shape.tokens < 1 || problem.shape.channels < 1)
    return plans;
  const auto splits = splitsOf(problem, preference);
  for (const Variant& variant : variants()) {
    if (variant.family != Family::kGemm || variant.sm != device.sm) continue;
    if (isForced(preference) && preference.kernel != variant.name) continue;
    for (const Split& split : splits) {
      if (const auto plan = planOf(variant, problem, device, split)) plans.push_back(*plan);
    }
  }
  sortByCost(plans);
  return plans;
}

Plan choosePlan(const Problem& problem, const Device& device, const Preference& preference) {
  const std::vector<Plan> plans = candidatePlans(problem, device, preference);
  if (!plans.empty()) return plans.front();
  fail("no kernel runs ", describe(problem), " on SM ", device.sm, ": ",
       device.sm != 90        ? "it needs SM 90 (Hopper). Use MatMul on other GPUs"
       : isForced(preference) ? "unset TRT_FMHA_KERNEL and TRT_FMHA_SPLIT"
                              : "rebuild with 90 in TRT_FMHA_ARCHS, or split a very large batch");
}

Params bind(const Plan& plan, const Problem& problem, const Buffers& buffers) {
  const Tile& tile = plan.variant->tile;
  const Shape& shape = problem.shape;
  const Items items = Items::of(problem, tile, plan.split.multicast);
  const int outBytes = sizeOf(shape.outType);
  Params params{};
  params.shape = shape;
  params.buffers = buffers;

  Schedule& schedule = params.schedule;
  schedule.clusters = plan.split.count;
  schedule.items = static_cast<int32_t>(items.most);
  schedule.ranks = Divisor::of(plan.split.ranks);
  schedule.multicast = plan.split.multicast;
  schedule.depthTiles = ceilDiv(shape.depth, kBlock);
  schedule.tokenItems = Divisor::of(static_cast<int32_t>(items.ofTokens));
  schedule.channelItems = Divisor::of(static_cast<int32_t>(items.ofChannels));
  schedule.alignedOut = shape.outChannelStride == 1 &&
                        (shape.out.row | shape.out.batch) * outBytes % 16 == 0 &&
                        reinterpret_cast<uintptr_t>(buffers.out) % 16 == 0;

  const bool wide = isWide(tile);
  const int leftRows = leftRowsOf(tile) / (plan.split.multicast ? 2 : 1);
  encode(wide ? params.left : params.right, buffers.activations, 1, shape.depth, shape.tokens,
         shape.batch, shape.activations, wide ? leftRows : tile.rows);
  encode(wide ? params.right : params.left, buffers.weights, 1, shape.depth, shape.channels,
         shape.batch, shape.weights, wide ? kBlock : leftRows);
  if (wide && schedule.alignedOut) {
    encode(params.out, buffers.out, outBytes, shape.channels, shape.tokens, shape.batch, shape.out,
           kWarpRows);
  }
  return params;
}

std::string describe(const Problem& problem) {
  const Shape& shape = problem.shape;
  return concat("a GEMM of ", shape.batch, problem.ragged ? " ragged batches with " : " x ",
                shape.tokens, " tokens, ", shape.channels, " channels and the depth ", shape.depth,
                " to ", nameOf(shape.outType));
}

}  // namespace fmha::gemm
