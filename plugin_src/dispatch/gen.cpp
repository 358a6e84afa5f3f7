// Plans and arguments for the gen context kernel.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <new>

#include "dispatch/cost.h"
#include "dispatch/family.h"
#include "dispatch/gen_cost.h"
#include "dispatch/tensor_map.h"
#include "kernels/gen/config.h"

namespace fmha::gen {
namespace {

// Tiles of equal length go head by head. Causal ones go longest first, over as many heads as keep
// their keys in L2, of which a block can use about half.
int headsPerSection(const Problem& problem, const Device& device) {
  const AttentionShape& shape = problem.shape;
  if (shape.windowRight < 0 || problem.offsets) return 1;
  const int64_t group = shape.heads / shape.kvHeads;
  const int64_t kvBatchHeads = problem.batchHeads() / group;
  const int64_t bytes =
      int64_t{shape.kvLen + 1} * rowBytesOf(problem.kvType, shape.headSize + shape.vHeadSize);
  const int64_t sections =
      ceilDiv(kvBatchHeads, std::max<int64_t>(device.l2Bytes * 2 / 5 / bytes, 1));
  return static_cast<int>(ceilDiv(kvBatchHeads, sections) * group);
}

// See packed_order.cuh. Each class costs every block a walk through the batch, and a large batch
// ends evenly anyway.
void orderPacked(const Plan& plan, const Problem& problem, Schedule& schedule) {
  constexpr int kMostClasses = 3, kMostSteps = 20;
  constexpr double kClassShare = 0.7;  // of the mean length
  const double keys = Workload::of(problem).keys;
  const int runs = ceilDiv(problem.shape.batch, kRun);
  schedule.runs = Divisor::of(runs);
  schedule.classes = std::clamp(kMostSteps / runs, 1, kMostClasses);
  schedule.classedSequences =
      ceilDiv<int>(plan.blocks, problem.shape.heads);  // a head for each block
  schedule.classKeys = Divisor::of(static_cast<int>(keys * kClassShare) + 1);
}

Schedule scheduleOf(const Plan& plan, const Problem& problem, const Device& device,
                    uint32_t* counter, void* workspace) {
  const AttentionShape& shape = problem.shape;
  const int batchHeads = static_cast<int>(problem.batchHeads());
  const int perSection = headsPerSection(problem, device);
  Schedule schedule{};
  schedule.rowTiles = static_cast<int>(problem.queryTiles(plan.variant->tile.rows));
  schedule.tiles = shape.batch == 0 ? 0 : batchHeads * schedule.rowTiles;
  if (schedule.tiles == 0) return schedule;
  const Tail tail = tailOf(plan.variant->tile, problem, device);
  schedule.wholeTiles = schedule.tiles - tail.tiles;
  schedule.tiles = schedule.wholeTiles + tail.items;
  if (tail.share > 0) {
    schedule.keys = {tail.tiles * tail.kvTiles, Divisor::of(tail.kvTiles), Divisor::of(tail.share),
                     alignedWorkspace(workspace), counter};
  }
  schedule.partRows = ceilDiv(plan.variant->tile.rows / kGroupRows, tail.parts) * kGroupRows;
  schedule.parts = Divisor::of(tail.parts);
  schedule.lastSection = (batchHeads - 1) / perSection;
  schedule.sectionTiles = Divisor::of(perSection * schedule.rowTiles);
  schedule.sectionPairs = Divisor::of(perSection);
  schedule.lastSectionPairs = Divisor::of(batchHeads - schedule.lastSection * perSection);
  schedule.heads = Divisor::of(shape.heads);
  schedule.group = Divisor::of(shape.heads / shape.kvHeads);
  if (hasUnevenTiles(problem) && schedule.tiles > static_cast<int>(plan.blocks)) {
    schedule.counter = counter;
    // That hides the counter's latency, but deals longer tiles less evenly.
    constexpr int kMostKeysToDrawAhead = 128;
    schedule.drawsAhead = Workload::of(problem).keys <= kMostKeysToDrawAhead;
  }
  if (problem.offsets) orderPacked(plan, problem, schedule);
  return schedule;
}

struct Operand {
  const void* data;
  Strides strides;
  int batch, heads, tokens, size;
  Panels panels;
};

// See Params for the axes.
void encode(TensorMap& map, int bytes, const Operand& operand) {
  encodeMap(map, operand.data, bytes,
            {{operand.size, 1, operand.panels.rowBytes / bytes},
             {operand.tokens, operand.strides.token, operand.panels.rows},
             {operand.heads, operand.strides.head, 1},
             {operand.batch, operand.strides.batch, 1}});
}

int64_t biasBytes(const AttentionShape& shape) {
  const int64_t last = (shape.batch - 1) * shape.bias.batch + (shape.heads - 1) * shape.bias.head +
                       (shape.biasQueries - 1) * shape.bias.token +
                       (shape.biasKeys - 1) * shape.biasKeyStride;
  return (last + 1) * sizeOf(shape.biasType);
}

bool isBiasAligned(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  return problem.bias && !problem.biasMisaligned && shape.biasType != DType::kF32 &&
         shape.biasKeyStride == 1 &&
         (shape.bias.batch | shape.bias.head | shape.bias.token) % 8 == 0;
}

bool fitsBiasTiles(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  const bool isEmpty = shape.batch == 0 || shape.biasQueries == 0;  // and may have no address
  return isBiasAligned(problem) && shape.bias.token != 0 && !isEmpty;
}

template <int kTerms>
CapPolynomial<kTerms> capPolynomialOf(const AttentionShape& shape) {
  constexpr int kLargestExponent = 120;  // of a term, which FP32 must hold
  if (shape.softcap == 0) return {};
  const double square = std::pow(double{shape.scale} / shape.softcap, 2);
  CapPolynomial<kTerms> cap{};
  for (int n = 0; n < kTerms; ++n) {
    const double term =
        cap.tanhTerm(n) * std::pow(square, kTerms - 1 - n) * shape.scale / std::log(2.0);
    if (!(std::abs(std::log2(std::abs(term))) < kLargestExponent)) return {};
    cap.terms[n] = static_cast<float>(term);
  }
  const auto largest = static_cast<float>(cap.kReach * cap.kReach / square);
  std::memcpy(&cap.largestSquare, &largest, sizeof largest);
  return cap;
}

}  // namespace

std::optional<Plan> plan(const Variant& variant, const Problem& problem, const Device& device) {
  const Tile& tile = variant.tile;
  if (problem.lse && tile.options & kLazyRescale && !(tile.options & kExactSum))
    return std::nullopt;
  if (problem.bias && tile.options & kNoBias) return std::nullopt;
  if (tile.options & kDeviceScales && !problem.deviceScales) return std::nullopt;
  if (problem.type == DType::kInt8 && problem.shape.probScale > 0) return std::nullopt;
  if (problem.isBlockScaled() && !tile.scoreMod && 1 << problem.shape.blocks.kShift < tile.keys) {
    return std::nullopt;
  }
  if (tile.options & kBiasTiles && !fitsBiasTiles(problem)) return std::nullopt;
  if (tile.options & kPaged ? !problem.paged && is16Bit(tile.kvType) : problem.paged) {
    return std::nullopt;
  }
  double tiles = static_cast<double>(problem.batchHeads()) * problem.queryTiles(tile.rows);
  if (tiles > std::numeric_limits<int32_t>::max() / 2) return std::nullopt;
  const Tail tail = tailOf(tile, problem, device);
  tiles += tail.items - tail.tiles;
  const int parts = partsOf(tile, problem, device);
  if (tile.options & kKvSplits && parts < 2) return std::nullopt;
  const int most = std::max(device.multiprocessors * residentBlocks(tile) / parts, 1);
  return Plan{&variant,
              static_cast<unsigned>(std::clamp<double>(tiles, 1, most)),
              static_cast<unsigned>(threadsOf(tile)),
              static_cast<unsigned>(sharedLayout(tile).total),
              microseconds(tile, problem, device),
              {},
              static_cast<unsigned>(parts)};
}

void bind(const Plan& plan, const Problem& problem, const Device& device,
          const AttentionBuffers& buffers, uint32_t* counter, KernelArgument& argument) {
  static_assert(sizeof(Params) <= sizeof argument.bytes);
  const Tile& tile = plan.variant->tile;
  const AttentionShape& shape = problem.shape;
  Params& params = *new (argument.bytes) Params{};
  params.shape = shape;
  params.buffers = buffers;
  params.schedule = scheduleOf(plan, problem, device, counter, buffers.workspace);
  params.biasAligned = isBiasAligned(problem);
  if (problem.bias) params.biasEnd = static_cast<const char*>(buffers.bias) + biasBytes(shape);
  params.sourceOfQ = problem.sourceOfQ;
  params.pingPong = usesPingPong(tile, problem, device);
  params.scaleLog2 = static_cast<float>(shape.scale / std::log(2.0));
  if (!problem.alibi) {
    params.shortCap = capPolynomialOf<3>(shape);
    params.cap = capPolynomialOf<5>(shape);
  }

  // With no keys, K and V may be null. Their maps then stand on Q, and only zero fill is loaded.
  const bool hasKeys = shape.kvLen > 0;
  const int batch = problem.offsets ? 1 : shape.batch;
  params.ragged = problem.kvLengths || problem.offsets;
  const int multiples = (problem.paged ? shape.paging.tokens.value : 0) | tile.keys;
  params.boxKeys = multiples & -multiples;
  const SharedLayout layout = sharedLayout(tile);
  const auto encodeQueryRows = [&](TensorMap& map, const void* data, const Strides& strides,
                                   int size, Panels panels) {
    encode(map, sizeOf(problem.isBlockScaled() ? problem.sourceOfQ : tile.type),
           {data, strides, batch, shape.heads, shape.qLen, size, panels});
  };
  const auto encodeKeyRows = [&](TensorMap& map, const void* data, const Strides& strides,
                                 DType type, int size, Panels panels) {
    const int bytes = sizeOf(type);
    size = rowBytesOf(type, size) / bytes;
    if (tile.options & kPaged) panels.rows = params.boxKeys;
    if (problem.paged && hasKeys) {
      const Paging& paging = shape.paging;
      return encode(
          map, bytes,
          {data, strides, paging.pages, shape.kvHeads, paging.tokens.value, size, panels});
    }
    encode(map, bytes,
           {hasKeys ? data : buffers.q, hasKeys ? strides : shape.q, batch, shape.kvHeads,
            shape.kvLen, size, panels});
  };
  encodeQueryRows(params.q, buffers.q, shape.q, shape.headSize, layout.q);
  encodeKeyRows(params.k, buffers.k, shape.k, keyTypeOf(tile), shape.headSize, layout.loadedK);
  encodeKeyRows(params.v, buffers.v, shape.v, tile.kvType, shape.vHeadSize, layout.loadedV);
  if (problem.transposedV) params.transposedKeys = shape.kvLen & -kTransposedKeys;
  if (params.transposedKeys > 0) {
    encodeMap(params.transposedV, buffers.v, 1,
              {{kTransposedKeys, 1, tile.keys},
               {shape.vHeadSize, kTransposedKeys, tile.vHeadSize},
               {shape.kvLen / kTransposedKeys, int64_t{kTransposedKeys} * shape.vHeadSize, 1},
               {int64_t{shape.batch} * shape.kvHeads, shape.v.head, 1}});
  }
  if (layout.bias.count > 0) {
    encode(
        params.bias, 2,
        {buffers.bias, shape.bias, shape.bias.batch != 0 ? shape.batch : 1,
         shape.bias.head != 0 ? shape.heads : 1, shape.biasQueries, shape.biasKeys, layout.bias});
  }
  if (layout.out.count > 0) {
    encodeQueryRows(params.out, buffers.out, shape.out, shape.vHeadSize, layout.out);
  }
}

size_t workspaceBytes(const Problem& problem) {
  const bool promotes = problem.type == DType::kE4M3 || problem.isBlockScaled();
  return promotes && !hasUnevenTiles(problem) && problem.shape.kvLen > kUnsplitKeys
             ? kSplitBytes + kWorkspaceAlignment
             : 0;
}

}  // namespace fmha::gen
