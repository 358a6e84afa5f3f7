#include "dispatch/quantise.h"

#include <array>
#include <cmath>
#include <limits>
#include <new>

#include "base/error.h"
#include "kernels/quantise/config.h"

namespace fmha::quantise {
namespace {

static_assert(kDraws < kCounters);

// Byte offsets in the workspace. They are real numbers, as the bounds of dynamic shapes may give
// more than 64 bits hold.
struct Places {
  std::array<double, 3> stored, scales;
  double surveys, end;
};

int storedQueryHeads(const AttentionShape& shape) {
  return shape.blocks.qShift == 0 ? 0 : shape.heads;
}

// Without addresses and tiles.
std::array<Operand, 3> operandsOf(const AttentionShape& s) {
  return {{{nullptr,
            s.q,
            nullptr,
            nullptr,
            storedQueryHeads(s),
            s.qLen,
            s.headSize,
            s.blocks.qShift,
            {}},
           {nullptr, s.k, nullptr, nullptr, s.kvHeads, s.kvLen, s.headSize, s.blocks.kShift, {}},
           {nullptr, s.v, nullptr, nullptr, s.kvHeads, s.kvLen, s.vHeadSize, s.blocks.vShift, {}}}};
}

int tilesOf(int tokens, int rows) { return std::max(ceilDiv(tokens, rows), 1); }

Places placesOf(const AttentionShape& shape) {
  Places places{};
  const auto take = [&](int heads, double bytesOfHead) {
    const double start = places.end;
    places.end +=
        std::ceil(bytesOfHead * heads * shape.batch / kWorkspaceAlignment) * kWorkspaceAlignment;
    return start;
  };
  const std::array<Operand, 3> operands = operandsOf(shape);
  for (size_t n = 0; n < operands.size(); ++n) {
    const Operand& operand = operands[n];
    const int blocks = ceilDiv(n < 2 ? operand.tokens : operand.size, 1 << operand.shift);
    places.stored[n] = take(operand.heads, 1.0 * operand.tokens * operand.size);
    places.scales[n] = take(operand.heads, 4.0 * blocks);
  }
  const int rows = tilesOf(shape.kvLen, 1 << kMostTokenShift) + 1;
  places.surveys = take(2 * shape.kvHeads, 4.0 * rows * kMostColumns);
  return places;
}

// The blocks for one sequence and key head; see Params.
int64_t lateBlocks(const AttentionShape& shape, const Tile& tile) {
  return 2 * tilesOf(shape.kvLen, tile.rows);
}

int64_t earlyBlocks(const AttentionShape& shape, const Tile& tile) {
  const int64_t group = storedQueryHeads(shape) / shape.kvHeads;
  return lateBlocks(shape, tile) + group * tilesOf(shape.qLen, tile.rows);
}

}  // namespace

Problem blockScaled(const Problem& problem) {
  Problem left = problem;
  left.quantize = false;
  left.transposedV = true;
  left.type = DType::kInt8;
  left.kvType = DType::kE4M3;
  const auto stridesOf = [](const Operand& operand) {
    const int64_t head = int64_t{std::max(operand.tokens, 1)} * operand.size;
    return Strides{operand.heads * head, head, operand.size};
  };
  const auto [q, k, v] = operandsOf(problem.shape);
  if (q.heads > 0) {
    left.shape.q = stridesOf(q);
  } else {
    left.sourceOfQ = problem.type;
  }
  left.shape.k = stridesOf(k);
  left.shape.v = stridesOf(v);
  return left;
}

size_t workspaceBytes(const Problem& problem) {
  return static_cast<size_t>(std::min(placesOf(problem.shape).end, 0x1p60)) + kWorkspaceAlignment +
         gen::workspaceBytes(blockScaled(problem));
}

Plan plan(const Problem& problem, const Device& device) {
  const AttentionShape& shape = problem.shape;
  const Variant* best = nullptr;
  for (const Variant* variant : imagesFor(device)) {
    const Tile& tile = variant->tile;
    if (variant->family == Family::kQuantise && tile.type == problem.type &&
        tile.headSize >= std::max(shape.headSize, shape.vHeadSize) &&
        (best == nullptr || tile.headSize < best->tile.headSize)) {
      best = variant;
    }
  }
  if (best == nullptr) {
    fail("no kernel quantises ", describe(problem), " on SM ", device.sm,
         ": rebuild with all kernels for SM 90, and use such a GPU");
  }
  const int64_t perPair = earlyBlocks(shape, best->tile) + lateBlocks(shape, best->tile);
  const int64_t pairs = int64_t{shape.batch} * shape.kvHeads;
  if (pairs > std::numeric_limits<int32_t>::max() / perPair) {
    fail(describe(problem), " is too large for one launch: split the batch");
  }
  return {best, static_cast<unsigned>(pairs * perPair), best->tile.warps * 32u};
}

AttentionBuffers bind(const Plan& plan, const Problem& problem, const Device& device,
                      const AttentionBuffers& buffers, uint32_t* counter,
                      KernelArgument& argument) {
  static_assert(sizeof(Params) <= sizeof argument.bytes);
  const AttentionShape& shape = problem.shape;
  const Tile& tile = plan.variant->tile;
  char* const workspace = alignedWorkspace(buffers.workspace);
  const auto at = [&](double offset) { return workspace + static_cast<size_t>(offset); };
  const Places places = placesOf(shape);
  Params& params = *new (argument.bytes) Params{};
  const void* const inputs[] = {buffers.q, buffers.k, buffers.v};
  const std::array<Operand, 3> operands = operandsOf(shape);
  for (size_t n = 0; n < operands.size(); ++n) {
    Operand& operand = params.operands[n] = operands[n];
    operand.data = static_cast<const uint16_t*>(inputs[n]);
    operand.stored = reinterpret_cast<uint8_t*>(at(places.stored[n]));
    operand.scales = reinterpret_cast<float*>(at(places.scales[n]));
    operand.tiles = Divisor::of(tilesOf(operand.tokens, tile.rows));
  }
  params.kvLengths = buffers.kvLengths;
  params.surveys = reinterpret_cast<float*>(at(places.surveys));
  params.counters = counter;
  params.draws = counter + kDraws;
  params.pairs = shape.batch * shape.kvHeads;
  params.kvHeads = Divisor::of(shape.kvHeads);
  params.early = Divisor::of(static_cast<int32_t>(earlyBlocks(shape, tile)));
  params.late = Divisor::of(static_cast<int32_t>(lateBlocks(shape, tile)));
  params.whole = Divisor::of(params.early.value + params.late.value);
  params.centres = shape.softcap == 0 && !problem.sinks && !problem.lse;
  // A survey is complete once about this many further blocks have started.
  const int64_t distance = device.multiprocessors * (kResidentThreads / plan.threads) * 3 / 2;
  params.lag = static_cast<int32_t>(
      std::min<int64_t>(ceilDiv<int64_t>(distance, params.whole.value), params.pairs));

  AttentionBuffers left = buffers;
  const auto& [q, k, v] = params.operands;
  if (q.heads > 0) left.q = q.stored;
  left.k = k.stored;
  left.v = v.stored;
  left.scales.qBlocks = q.scales;
  left.scales.kBlocks = k.scales;
  left.scales.vBlocks = v.scales;
  left.workspace = at(places.end);
  return left;
}

}  // namespace fmha::quantise
